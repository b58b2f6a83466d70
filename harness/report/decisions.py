"""Presents the row that was chosen under --max-latency, in words and as a chart."""

from dataclasses import replace

from harness.report import answers, cells, charts
from harness.results.decision import Candidate, Decision


def _setting(candidate: Candidate) -> str:
    """Name the candidate's backend, precision, batch size and number of threads."""
    row = candidate.row
    batch = f", batch {row.batch}" if row.batch else ""
    return f"{answers.credited(replace(row, case=''))}, {row.precision}{batch}, {cells.count(row.threads, 'thread')}"


def _tail_latency(candidate: Candidate) -> str:
    """Format the candidate's tail latency, which is its p90 or else its slowest call."""
    name = "p90" if candidate.row.p90_ms else f"the slowest of {candidate.calls} calls"
    return f"{name} {cells.figure(candidate.tail_ms)} ms"


def title(decision: Decision) -> str:
    """Name the model, the size of its input and the latency limit."""
    parts = decision.model, (decision.size or "").replace("x", "×"), (decision.dims or "").replace("=", " ")
    return f"{', '.join(filter(None, parts))}, within {decision.limit_ms:g} ms"


def headline(decision: Decision) -> str:
    return _setting(decision.best) if decision.best else "Nothing fits"


def sentence(decision: Decision) -> str:
    """Say which candidate has the most throughput within the limit, or which comes nearest if none fits."""
    if (best := decision.best) is None:
        if not decision.candidates:
            return "nothing fits, since no backend was shown to be correct"
        nearest = min(decision.candidates, key=lambda candidate: candidate.tail_ms)
        return f"nothing fits; the nearest is {_setting(nearest)} ({_tail_latency(nearest)})"
    text = (
        f"{_setting(best)} has the most throughput, {cells.figure(best.throughput)} examples/s ({_tail_latency(best)})"
    )
    return text + "".join(f"; {_setting(candidate)} is within 5% of that" for candidate in decision.close[:2])


def chart(decision: Decision) -> charts.Scatter | None:
    """Chart throughput against p90. A candidate has no label if another beats it on both measures."""
    points = []
    for candidate in decision.candidates:
        is_beaten = any(
            rival.tail_ms < candidate.tail_ms and rival.throughput > candidate.throughput
            for rival in decision.candidates
        )
        row = candidate.row
        label = f"{row.backend} {row.precision} b{row.batch or 1} t{row.threads}"
        points.append(
            charts.Point(label, candidate.tail_ms, candidate.throughput, not is_beaten, candidate is decision.best)
        )
    return charts.throughput_against_p90(points, decision.limit_ms) if points else None
