"""Words, tables and the chart for the search of `tune`, for the terminal and the run's page."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness.core import manifest
from harness.core.rows import Row
from harness.core.tuning import Attempt, Candidate, LayerHarm, Tuning
from harness.report import answers, cells
from harness.report.charts import Point, Scatter
from harness.results.runs import Run

TEXT_HEADINGS = ("#", "candidate", "examples", "status")
FIGURE_HEADINGS = ("error (of allowed)", "ms", "took s")


def name(candidate: Candidate) -> str:
    """Describe a candidate, as in "onnxruntime in int8 (layers, 3 modules in fp32)"."""
    mix = candidate.mix
    details = [
        mix.int8_method,
        f"{mix.calibration} ranges" if mix.calibration else None,
        f"{cells.count(len(mix.keep_float), 'module')} in fp32" if mix.keep_float else None,
    ]
    listed = ", ".join(filter(None, details))
    return f"{candidate.backend} in {candidate.precision}" + (f" ({listed})" if listed else "")


def _error(attempt: Attempt) -> str:
    if attempt.error is None or attempt.error_budget is None:
        return cells.MISSING
    return f"{100 * attempt.error:.3g}% of {100 * attempt.error_budget:.3g}%"


def progress_line(number: int, attempt: Attempt) -> str:
    """Return the line that reports an attempt as it ends."""
    facts = [
        f"{attempt.status} on the {attempt.step}'s examples",
        attempt.reason if attempt.error is None else f"error {_error(attempt)}",
        f"{cells.figure(attempt.ms)} ms" if attempt.ms else None,
    ]
    return f"{number}. {name(attempt.candidate)}: {', '.join(filter(None, facts))}"


def table(tuning: Tuning) -> list[tuple[str, ...]]:
    """Return the cells under `TEXT_HEADINGS` and `FIGURE_HEADINGS` for each attempt."""
    return [
        (
            *(str(number), name(attempt.candidate), attempt.step, attempt.status),
            *(_error(attempt), cells.figure(attempt.ms), cells.figure(attempt.seconds)),
        )
        for number, attempt in enumerate(tuning.attempts, 1)
    ]


def chart(tuning: Tuning) -> Scatter | None:
    """Chart the error of each candidate of the search against its time."""
    points = [
        Point(
            f"{number}. {name(attempt.candidate)}",
            attempt.ms,
            attempt.relative_error,
            hollow=not attempt.is_ok,
            chosen=attempt.candidate == tuning.chosen,
            label=str(number),
        )
        for number, attempt in enumerate(tuning.attempts, 1)
        if attempt.ms and attempt.relative_error is not None
    ]
    return Scatter(points, "time of a call (ms)", "error over allowed error", y_limit=1) if points else None


def harmful_layers(layers: Sequence[LayerHarm], precision: str) -> str | None:
    """Name the layers that overflow, or else those that do the most harm. Return None if there are no layers."""
    if overflowing := [layer.module for layer in layers if layer.overflows]:
        return f"These layers overflow in {precision}: {', '.join(overflowing)}."
    shares = ", ".join(f"{layer.module} ({layer.harm:.0%})" for layer in layers if round(layer.harm, 2))
    return f"These layers cause the largest shares of the error of {precision}: {shares}." if shares else None


def tuned_row(run: Run) -> Row | None:
    """Return the row of the candidate that the search chose, or None if it chose none."""
    return next((row for row in run.rows if row.precision != "fp32"), None) if run.manifest.tuning else None


def beats_fp32(run: Run) -> bool:
    """Return whether the chosen candidate is `ok`, and its interval shows it to be faster than every row in fp32."""
    leaders = answers.leaders(run.rows)
    return bool(leaders) and leaders == [tuned_row(run)] and len(run.rows) > 1


class Answer(NamedTuple):
    headline: str
    sentence: str


def _why_not_faster(run: Run, tuning: Tuning) -> str:
    """Return a clause that says why no candidate was shown to beat fp32."""
    if obstacle := tuning.obstacle:
        if obstacle.examples_needed:
            return f"the examples are too few to show any precision right; give about {obstacle.examples_needed:,}"
        return f"no precision can be shown to be right. {str(obstacle.reason).removesuffix('.')}"
    if (row := tuned_row(run)) and tuning.chosen:
        ending = "was not shown to be faster" if row.status == "ok" else f"is {row.status} in the final run"
        return f"{name(tuning.chosen)} passed its verdict, but {ending}"
    if judged := next((attempt for attempt in tuning.attempts if attempt.step == "verdict"), None):
        more = f"; about {judged.examples_needed:,} examples would decide it" if judged.examples_needed else ""
        return f"{name(judged.candidate)} is {judged.status} on the examples that the search never saw{more}"
    return "no candidate was both right and faster on the search's examples"


def answer(run: Run) -> Answer | None:
    """Return the result of the search, or None if the run is no finished `tune`."""
    if not (tuning := run.manifest.tuning) or not run.manifest.finished:
        return None
    if not beats_fp32(run) or not tuning.chosen:
        return Answer("No gain over fp32 was shown", f"nothing was shown to beat fp32: {_why_not_faster(run, tuning)}")
    sentence = f"{name(tuning.chosen)} is the fastest build that is ok"
    rivals = [row for row in answers.in_order(run.rows) if row.stands_in_for and row.vs_fastest]
    if rivals and (rival := rivals[0]).vs_fastest and rival.vs_fastest_low and rival.vs_fastest_high:
        ratio, low, high = (
            answers.ratio(1 / end) for end in (rival.vs_fastest, rival.vs_fastest_high, rival.vs_fastest_low)
        )
        sentence += f", {ratio}× {rival.label} (95% interval {low} to {high})"
    return Answer(name(tuning.chosen), sentence)


def remarks(tuning: Tuning) -> Iterator[str]:
    """Yield sentences on the kept layers, on the examples of each step, and on the time of the search."""
    if tuning.chosen and tuning.chosen.mix.keep_float:
        yield f"These modules stay in fp32: {', '.join(tuning.chosen.mix.keep_float)}."
    counts = tuning.examples
    yield (
        f"Of your examples, {counts['calibration']:,} calibrated, {counts['search']:,} guided the search, and "
        f"{counts['verdict']:,} others gave the verdict. The search took {tuning.seconds:,.0f} s."
    )
    if tuning.out_of_time:
        yield f"Its budget of {tuning.budget_s:g} s ended it early, so a larger --budget may find a faster build."


def as_json(run: Run) -> dict[str, Any]:
    """Return the record of the search, with whether its result beats fp32."""
    return {**manifest.as_json(run.manifest.tuning), "beats_fp32": beats_fp32(run)}
