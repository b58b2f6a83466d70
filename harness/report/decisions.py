"""Presents the row that was chosen under --max-latency, in words and as a chart."""

from dataclasses import replace

from harness.report import answers, cells, charts
from harness.results.decision import Candidate, Decision


def setting(candidate: Candidate) -> str:
    """Name the candidate's backend, precision, batch size and number of threads."""
    row = candidate.row
    batch = f", batch {row.batch}" if row.batch else ""
    return f"{answers.credited(replace(row, case=''))}, {row.precision}{batch}, {cells.count(row.threads, 'thread')}"


def tail_latency(candidate: Candidate) -> str:
    """Format the candidate's tail latency, which is its p90 or else its slowest call."""
    name = "p90" if candidate.row.p90_ms else f"the slowest of {candidate.calls} calls"
    return f"{name} {cells.figure(candidate.tail_ms)} ms"


def title(decision: Decision) -> str:
    """Name the model, the size of its input and the latency limit."""
    parts = decision.model, (decision.size or "").replace("x", "×"), (decision.dims or "").replace("=", " ")
    return f"{', '.join(filter(None, parts))}, within {decision.limit_ms:g} ms"


def headline(decision: Decision) -> str:
    if decision.disturbed:
        return "Could not tell"
    return setting(decision.best) if decision.best else "Nothing fits"


def sentence(decision: Decision) -> str:
    """Say which candidate has the most throughput within the limit, or which comes nearest if none fits."""
    if disturbed := decision.disturbed:
        backends = ", ".join(dict.fromkeys(candidate.row.backend for candidate in disturbed))
        return f"could not tell which setting is best, since the timing of {backends} was disturbed"
    if (best := decision.best) is None:
        if not decision.candidates:
            return "nothing fits, since no backend was shown to be correct"
        nearest = min(decision.candidates, key=lambda candidate: candidate.tail_ms)
        return f"nothing fits; the nearest is {setting(nearest)} ({tail_latency(nearest)})"
    text = f"{setting(best)} has the most throughput, {cells.figure(best.throughput)} examples/s ({tail_latency(best)})"
    return text + "".join(f"; {setting(candidate)} is within 5% of that" for candidate in decision.close[:2])


def card(decision: Decision) -> tuple[str, ...]:
    """Return the arguments of the macro `answer` for this choice."""
    return title(decision), "", headline(decision), sentence(decision)


def _label(candidate: Candidate, decision: Decision) -> str:
    """Name the candidate's backend, and those of its settings in which the candidates differ."""
    patterns = {"precision": "{}", "batch": "b{}", "threads": "t{}"}
    varied = (name for name in patterns if len({getattr(rival.row, name) for rival in decision.candidates}) > 1)
    return " ".join([candidate.row.backend, *(patterns[name].format(getattr(candidate.row, name)) for name in varied)])


def chart(decision: Decision) -> charts.Scatter | None:
    """Chart throughput against p90. A candidate is hollow if another beats it on both measures."""
    points = []
    for candidate in () if decision.disturbed else decision.candidates:
        is_beaten = any(
            rival.tail_ms < candidate.tail_ms and rival.throughput > candidate.throughput
            for rival in decision.candidates
        )
        is_chosen = candidate is decision.best
        points.append(
            charts.Point(_label(candidate, decision), candidate.tail_ms, candidate.throughput, is_beaten, is_chosen)
        )
    return charts.throughput_against_p90(points, decision.limit_ms) if points else None
