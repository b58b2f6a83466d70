"""States the result of a run in sentences: which backend won each model, or what a calibration measured."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from harness.core.rows import BASELINE, UNTIMED, Row
from harness.results.runs import Run


def place(row: Row) -> tuple[int, float, bool, float]:
    """Return a key that sorts a model's rows by status, with the correct rows first, and then from fast to slow."""
    order = ("ok", "unverified", "built", "wrong", "failed")
    status_order = order.index(row.status) if row.status in order else len(order)
    slowness = -row.speedup if row.speedup else row.latency_ms
    return status_order, row.rank or math.inf, row.vs_fastest != 1, slowness or 0.0


def in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=place)


def by_model(run: Run) -> dict[str, list[Row]]:
    """Return each model's rows, sorted by `place` and keyed by the model's title."""
    models = (model.title for model in run.manifest.plan.models)
    return {model: in_order(row for row in run.rows if row.title == model) for model in models}


def interval(row: Row) -> str:
    """Format the confidence interval of the row's speed-up. Return "" if the row has no interval."""
    if row.speedup_low is None or row.speedup_high is None:
        return ""
    return f"{ratio(row.speedup_low)} to {ratio(row.speedup_high)}"


def ratio(value: float) -> str:
    """Format a ratio with two decimals, or with two significant digits if it is below 0.1."""
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def baseline(row: Row) -> str:
    """Return the name of the backend against which this row's speed-up is measured."""
    return row.baseline_label or BASELINE


def _names(rows: Sequence[Row], name: Callable[[Row], str] = attrgetter("label")) -> str:
    """Join the rows' names as in "a, b and c"."""
    *leading, last = map(name, rows)
    return f"{', '.join(leading)} and {last}" if leading else last


def credited(row: Row) -> str:
    """Return the row's label, and mention torchderby's kernels if the row used them.

    TVM is far slower without those kernels, so the bare name would mislead the reader.
    """
    return f"{row.label} with torchderby's kernels" if row.has_our_kernels else row.label


def _names_with_verb(rows: Sequence[Row]) -> str:
    """Return the subject and verb of a sentence about the rows, as in "a is" or "a and b are"."""
    return f"{_names(rows)} {'is' if len(rows) == 1 else 'are'}"


def _speedup_text(row: Row) -> str:
    """Format the row's speed-up as in "1.50× eager (95% interval 1.40 to 1.60)"."""
    return f"{ratio(row.speedup or 0)}× {baseline(row)} (95% interval {interval(row)})"


def _why_no_verdict(run: Run) -> str:
    """Return a clause that says why the run has no verdict on speed. Return "" if its verb times nothing."""
    if run.manifest.kind in UNTIMED:
        return ""
    if run.manifest.plan.quick:
        return "; a quick run gives no verdict on speed"
    if not run.manifest.finished:
        return "; the run stopped before a verdict on speed"
    return "; there is no verdict on speed without the baseline's time"


def is_settled(leaders: Sequence[Row]) -> bool:
    """Return whether these rows, which all rank first, are a single winner or were shown to be equally fast."""
    if len(leaders) < 2:
        return True
    from harness.results.stats.intervals import Speedup  # SciPy is slow to import

    return all(Speedup(1, row.vs_fastest_low, row.vs_fastest_high).verdict == "same" for row in leaders[1:])


def _describe_leaders(leaders: Sequence[Row]) -> str:
    """Describe several rows that are not clearly slower than the first: a tie, or an order that is not settled."""
    best, *rivals = leaders
    gaps = ", ".join(
        f"{row.label} is {ratio(row.vs_fastest_low or 0)} to {ratio(row.vs_fastest_high or 0)}× {best.label}"
        for row in rivals
    )
    speedup = "" if best.case == best.baseline or not best.speedup else f", {_speedup_text(best)}"
    if is_settled(leaders):
        return f"{_names(leaders, credited)} are correct and tie for first{speedup}; {gaps}"
    return f"the fastest is not settled; {credited(best)} is correct and leads{speedup}, but {gaps}"


def _describe_winner(judged: Sequence[Row]) -> str:
    """Say which of the correct rows that have a verdict is the fastest, or why the run cannot tell."""
    if len(judged) == 1:
        return f"only {credited(judged[0])} is correct"
    ranked = [row for row in judged if row.rank is not None]
    unranked = [row for row in judged if row.rank is None]
    if len(ranked) < 2:
        return f"{_names_with_verb(judged)} correct, but the timing was too disturbed to say which is fastest"
    return _describe_ranking(ranked) + (
        f"; {_names_with_verb(unranked)} correct, but could not be timed" if unranked else ""
    )


def _describe_ranking(ranked: Sequence[Row]) -> str:
    """Name the winner, or describe the tie, among two or more rows that are sorted by rank."""
    best, *runners_up = ranked
    if tied := [row for row in runners_up if row.rank == best.rank]:
        return _describe_leaders([best, *tied])
    if best.case == best.baseline:
        return f"{best.label} is fastest and correct; next is {runners_up[0].label}, {_speedup_text(runners_up[0])}"
    return f"{credited(best)} is fastest and correct, {_speedup_text(best)}"


def answer(run: Run, rows: Sequence[Row]) -> str:
    """Sum up a model's rows: which backend won, and which were only built, were wrong or failed."""
    correct = [row for row in rows if row.status == "ok"]
    if not rows:
        return "the run stopped before this model"
    if all(row.status == "unavailable" for row in rows):
        return "no backend can run it here"
    if not correct:
        lead = "no backend was shown to be correct"
    elif judged := [row for row in correct if row.verdict]:
        lead = _describe_winner(judged)
    else:
        lead = f"{_names_with_verb(correct)} correct{_why_no_verdict(run)}"
    built, wrong, failed = ([row for row in rows if row.status == status] for status in ("built", "wrong", "failed"))
    clauses = [lead]
    if built:
        clauses.append(f"{_names(built)} built it")
    if wrong:
        clauses.append(f"{_names_with_verb(wrong)} wrong")
    if failed:
        clauses.append(f"{_names(failed)} failed")
    return "; ".join(clauses)


def sentences(run: Run) -> list[str]:
    """Return the run's answer, with a line for each model or for each result of a calibration."""
    if run.manifest.kind == "calibrate":
        return calibration_sentences(run)
    return [f"{model}: {answer(run, rows)}" for model, rows in by_model(run).items()]


def leaders(rows: Sequence[Row]) -> list[Row]:
    """Return the correct rows that rank first. There are several in a tie, or if the order is not settled."""
    return [row for row in rows if row.status == "ok" and row.rank == 1]


def winners(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that were shown to be the fastest. `rows` must be sorted as `by_model` sorts them."""
    return first if is_settled(first := leaders(rows)) else []


def is_disturbed(rows: Sequence[Row]) -> bool:
    """Return whether disturbed timing kept a model's rows from being ranked."""
    return not leaders(rows) and any(row.time_withheld for row in rows)


def headline(rows: Sequence[Row]) -> str:
    """Name the winner in a few words. `rows` must be sorted as `by_model` sorts them."""
    if not (first := leaders(rows)):
        if is_disturbed(rows):
            return "Could not tell: the timing was disturbed"
        return "No verdict on speed" if any(row.status == "ok" for row in rows) else "No correct backend"
    if len(first) > 1:
        return f"{_names(first, credited)} tie" if is_settled(first) else f"Not settled: {credited(first[0])} leads"
    best = first[0]
    return credited(best) + ("" if best.case == best.baseline else f", {ratio(best.speedup or 0)}× {baseline(best)}")


# Each level at which timings vary, with its plural. A row has a `noise_LEVEL` field for each.
_LEVELS = {"call": "calls", "round": "rounds", "process": "processes"}


def _root_mean_square(values: Iterable[float]) -> float:
    return math.sqrt(statistics.fmean(value**2 for value in values))


def calibration_figures(run: Run) -> dict[str, Any]:
    """Return the results of a calibration, as fractions.

    A calibration times the baseline against an identical copy and a slowed copy. Every figure except `slowdown` is None
    unless both copies have a confidence interval.
    """
    figures = dict.fromkeys(("noise_floor", "smallest_change", *(f"noise_{level}" for level in _LEVELS)))
    copies = run.rows[1:]
    half_widths = [row.speedup_high / row.speedup - 1 for row in copies if row.speedup and row.speedup_high]
    if len(half_widths) == 2:
        from harness.results.stats.intervals import smallest_change  # SciPy is slow to import

        figures = {
            "noise_floor": _root_mean_square(half_widths),
            "smallest_change": smallest_change(_root_mean_square(half_widths)),
        }
        figures |= {
            f"noise_{level}": _root_mean_square(getattr(row, f"noise_{level}") for row in copies) for level in _LEVELS
        }
    return {"slowdown": run.manifest.plan.slowdown, **figures}


def calibration_sentences(run: Run) -> list[str]:
    """Describe the change that was measured in each copy of the baseline, and the noise of the measurements."""
    figures = calibration_figures(run)
    if figures["noise_floor"] is None:
        return ["The calibration has no result, since the timing was disturbed or did not finish."]
    lines = []
    true_changes = {"Against itself": 0.0, f"Slowed by {100 * figures['slowdown']:g}%": figures["slowdown"]}
    for (label, true_change), row in zip(true_changes.items(), run.rows[1:], strict=True):
        change, low, high = (1 / (ratio or 1) - 1 for ratio in (row.speedup, row.speedup_high, row.speedup_low))
        missed = "" if low <= true_change <= high else "; this misses the true change, as 1 interval in 20 should"
        lines.append(f"{label}: {change:+.1%} time ({low:+.1%} to {high:+.1%}), {row.verdict or 'no verdict'}{missed}")
    noise_by_level = ", ".join(f"{figures[f'noise_{level}']:.1%} from {name}" for level, name in _LEVELS.items())
    return [
        *lines,
        f"Scatter of one round's ratio: {noise_by_level}",
        f"Noise floor: ±{figures['noise_floor']:.1%}, the half-width of a 95% interval",
        f"Smallest change that such a run detects nine times in ten: {figures['smallest_change']:.1%}",
    ]


def findings(run: Run) -> list[Row]:
    """Return the rows that make a check fail. An unavailable backend counts only if the user named it."""
    named_cases = {(model.name, backend) for model in run.manifest.plan.models for backend in model.named_backends}
    faulty = (row for row in run.rows if row.status not in ("ok", "built"))
    return [row for row in faulty if row.status != "unavailable" or (row.model, row.backend) in named_cases]
