"""The choice under --max-latency, in words and as a chart."""

from dataclasses import replace

from harness.report import answers, cells, charts
from harness.results.decision import Candidate, Decision


def _setting(one: Candidate) -> str:
    row = one.row
    batch = f", batch {row.batch}" if row.batch else ""
    return f"{answers.credited(replace(row, case=''))}, {row.precision}{batch}, {cells.count(row.threads, 'thread')}"


def _tail(one: Candidate) -> str:
    name = "p90" if one.row.p90_ms else f"the slowest of {one.calls} calls"
    return f"{name} {cells.figure(one.tail_ms)} ms"


def title(decision: Decision) -> str:
    parts = decision.model, (decision.size or "").replace("x", "×"), (decision.dims or "").replace("=", " ")
    return f"{', '.join(filter(None, parts))}, within {decision.limit_ms:g} ms"


def headline(decision: Decision) -> str:
    return _setting(decision.best) if decision.best else "Nothing fits"


def sentence(decision: Decision) -> str:
    if (best := decision.best) is None:
        if not decision.candidates:
            return "nothing fits, since no backend was shown to be correct"
        nearest = min(decision.candidates, key=lambda one: one.tail_ms)
        return f"nothing fits; the nearest is {_setting(nearest)} ({_tail(nearest)})"
    text = f"{_setting(best)} has the most throughput, {cells.figure(best.throughput)} examples/s ({_tail(best)})"
    return text + "".join(f"; {_setting(one)} is within 5% of that" for one in decision.close[:2])


def chart(decision: Decision) -> charts.Scatter | None:
    """Throughput against p90. Only the rows that no other beats on both have a label."""
    points = []
    for one in decision.candidates:
        is_beaten = any(
            other.tail_ms < one.tail_ms and other.throughput > one.throughput for other in decision.candidates
        )
        row = one.row
        label = f"{row.backend} {row.precision} b{row.batch or 1} t{row.threads}"
        points.append(charts.Point(label, one.tail_ms, one.throughput, not is_beaten, one is decision.best))
    return charts.scatter(points, decision.limit_ms) if points else None
