"""A run's answer in sentences: who won each model, by how much and how sure that is, or what a calibration found."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from harness.core.rows import BASELINE, UNTIMED, Row
from harness.results.runs import Run


def place(row: Row) -> tuple[int, float, bool, float]:
    """A key that sorts one model's rows: the correct ones first, fastest first."""
    order = ("ok", "unverified", "built", "wrong", "failed")
    rank = order.index(row.status) if row.status in order else len(order)
    slowness = -row.speedup if row.speedup else row.latency_ms
    return rank, row.rank or math.inf, row.vs_fastest != 1, slowness or 0.0


def by_model(run: Run) -> dict[str, list[Row]]:
    """Each model's rows, in the order of `place`."""
    models = (model.title for model in run.manifest.plan.models)
    return {model: sorted((row for row in run.rows if row.title == model), key=place) for model in models}


def interval(row: Row) -> str:
    if row.speedup_low is None or row.speedup_high is None:
        return ""
    return f"{ratio(row.speedup_low)} to {ratio(row.speedup_high)}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def baseline(row: Row) -> str:
    """The name of the backend that this row's speed-up is over."""
    return row.baseline_label or BASELINE


def _names(rows: Sequence[Row], name: Callable[[Row], str] = attrgetter("label")) -> str:
    *others, last = map(name, rows)
    return f"{', '.join(others)} and {last}" if others else last


def credited(row: Row) -> str:
    """TVM as it ships is far slower, so it must not get the credit alone."""
    return f"{row.label} with torchderby's kernels" if row.has_our_kernels else row.label


def _are(rows: Sequence[Row]) -> str:
    return f"{_names(rows)} {'is' if len(rows) == 1 else 'are'}"


def _figures(row: Row) -> str:
    return f"{ratio(row.speedup or 0)}× {baseline(row)} ({interval(row)})"


def _no_verdict(run: Run) -> str:
    if run.manifest.kind in UNTIMED:
        return ""
    if run.manifest.plan.quick:
        return "; a quick run gives no verdict on speed"
    if not run.manifest.finished:
        return "; the run stopped before a verdict on speed"
    return "; there is no verdict on speed without the baseline's time"


def _tie(leaders: Sequence[Row]) -> str:
    """With the intervals, since a tie may mean that they are alike or that the run could not tell."""
    from harness.results.stats.intervals import Speedup  # SciPy is slow to import

    best, *others = leaders
    spans = [(row.label, row.vs_fastest_low or 0, row.vs_fastest_high or 0) for row in others]
    alike = all(Speedup(1, low, high).verdict == "same" for _, low, high in spans)
    figures = [f"{name} is {ratio(low)} to {ratio(high)}× {best.label}" for name, low, high in spans]
    if best.case != best.baseline:
        figures.insert(0, f"{best.label} is {_figures(best)}")
    caveat = "" if alike else ", as far as this run can tell"
    return f"{_names(leaders, credited)} are correct and tie for first{caveat}: {', '.join(figures)}"


def _winner(judged: Sequence[Row]) -> str:
    if len(judged) == 1:
        return f"only {credited(judged[0])} is correct"
    ranked = [row for row in judged if row.rank is not None]
    unranked = [row for row in judged if row.rank is None]
    if len(ranked) < 2:
        return f"{_are(judged)} correct, but the timing was too disturbed to say which is fastest"
    return _fastest(ranked) + (f"; {_are(unranked)} correct, but could not be timed" if unranked else "")


def _fastest(ranked: Sequence[Row]) -> str:
    best, *others = ranked
    if tied := [row for row in others if row.rank == best.rank]:
        return _tie([best, *tied])
    if best.case == best.baseline:
        return f"{best.label} is fastest and correct; next is {others[0].label}, {_figures(others[0])}"
    return f"{credited(best)} is fastest and correct, {_figures(best)}"


def answer(run: Run, rows: Sequence[Row]) -> str:
    correct = [row for row in rows if row.status == "ok"]
    if not rows:
        return "the run stopped before this model"
    if all(row.status == "unavailable" for row in rows):
        return "no backend can run it here"
    if not correct:
        lead = "no backend was shown to be correct"
    elif judged := [row for row in correct if row.verdict]:
        lead = _winner(judged)
    else:
        lead = f"{_are(correct)} correct{_no_verdict(run)}"
    built, wrong, failed = ([row for row in rows if row.status == status] for status in ("built", "wrong", "failed"))
    clauses = [lead]
    if built:
        clauses.append(f"{_names(built)} built it")
    if wrong:
        clauses.append(f"{_are(wrong)} wrong")
    if failed:
        clauses.append(f"{_names(failed)} failed")
    return "; ".join(clauses)


def sentences(run: Run) -> list[str]:
    if run.manifest.kind == "calibrate":
        return calibration_sentences(run)
    return [f"{model}: {answer(run, rows)}" for model, rows in by_model(run).items()]


def leaders(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status == "ok" and row.rank == 1]


def headline(rows: Sequence[Row]) -> str:
    """The answer at a glance, for rows in the order of `by_model`."""
    if not (first := leaders(rows)):
        return "No verdict on speed" if any(row.status == "ok" for row in rows) else "No correct backend"
    if len(first) > 1:
        return f"{_names(first, credited)} tie"
    best = first[0]
    return credited(best) + ("" if best.case == best.baseline else f", {ratio(best.speedup or 0)}× {baseline(best)}")


_LEVELS = {"call": "calls", "round": "rounds", "process": "processes"}


def _rms(values: Iterable[float]) -> float:
    return math.sqrt(statistics.fmean(value**2 for value in values))


def calibration_figures(run: Run) -> dict[str, Any]:
    """As fractions. All but `slowdown` are None unless both copies have an interval."""
    found = dict.fromkeys(("noise_floor", "smallest_change", *(f"noise_{level}" for level in _LEVELS)))
    rows = run.rows[1:]
    widths = [row.speedup_high / row.speedup - 1 for row in rows if row.speedup and row.speedup_high]
    if len(widths) == 2:
        from harness.results.stats.intervals import smallest_change  # SciPy is slow to import

        found = {"noise_floor": _rms(widths), "smallest_change": smallest_change(_rms(widths))}
        found |= {f"noise_{level}": _rms(getattr(row, f"noise_{level}") for row in rows) for level in _LEVELS}
    return {"slowdown": run.manifest.plan.slowdown, **found}


def calibration_sentences(run: Run) -> list[str]:
    found = calibration_figures(run)
    if found["noise_floor"] is None:
        return ["There is no calibration, since the timing was disturbed or did not end."]
    lines = []
    tests = {"Against itself": 0.0, f"Slowed by {100 * found['slowdown']:g}%": found["slowdown"]}
    for (label, truth), row in zip(tests.items(), run.rows[1:], strict=True):
        change, least, most = (1 / (ratio or 1) - 1 for ratio in (row.speedup, row.speedup_high, row.speedup_low))
        missed = "" if least <= truth <= most else "; the interval misses the truth, as one in twenty should"
        lines.append(
            f"{label}: {change:+.1%} time ({least:+.1%} to {most:+.1%}), {row.verdict or 'no verdict'}{missed}"
        )
    scatter = ", ".join(f"{found[f'noise_{level}']:.1%} from {name}" for level, name in _LEVELS.items())
    return [
        *lines,
        f"Scatter of one round's ratio: {scatter}",
        f"Noise floor: ±{found['noise_floor']:.1%}, the half-width of a 95% interval",
        f"Smallest change that such a run detects nine times in ten: {found['smallest_change']:.1%}",
    ]


def findings(run: Run) -> list[Row]:
    """The rows that make a check fail. An unavailable backend counts only if the user named it."""
    named = {(model.name, backend) for model in run.manifest.plan.models for backend in model.named_backends}
    faulty = (row for row in run.rows if row.status not in ("ok", "built"))
    return [row for row in faulty if row.status != "unavailable" or (row.model, row.backend) in named]
