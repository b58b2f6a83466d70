"""Describes the result of `bisect` in sentences and in a table."""

from packaging.version import Version

from harness.core.bisection import Bisection, BisectionStep
from harness.report import cells
from harness.report.changes import percent

HEADINGS = ("step", "candidate", "reports", "status", "side", "time over the good end (95%)")


def _interval(step: BisectionStep) -> str:
    """Format the step's change in time as a percentage, with its confidence interval."""
    if step.low is None or step.high is None:
        return cells.MISSING
    return f"{percent(step.ratio)} ({percent(step.low)} to {percent(step.high)})"


def table(bisection: Bisection) -> list[tuple[str, ...]]:
    """Return the cells under `HEADINGS` for each step, in the order of the candidates."""
    steps = sorted(enumerate(bisection.steps, 1), key=lambda pair: bisection.candidates.index(pair[1].candidate))
    return [
        (str(number), step.candidate, step.version or cells.MISSING, step.status, step.side, _interval(step))
        for number, step in steps
    ]


def _why_no_search(good: BisectionStep, bad: BisectionStep) -> str:
    """Say why the results at the two ends gave no reason to search between them."""
    if good.side != "good":
        swap_advice = " If the ends are the wrong way round, swap them." if bad.side == "good" else ""
        return f"the good end, {good.candidate}, is {good.status}: {good.reason}{swap_advice}"
    if bad.status not in ("ok", "built"):
        return f"{bad.candidate} is {bad.status}: {bad.reason}"
    if not bad.looks:
        return f"both ends are {bad.status}."
    if bad.high is None:
        return "both ends are right, and their timing was disturbed; try again on a quieter machine."
    timing = f"both ends are right, and the time of {bad.candidate} is {_interval(bad)} against {good.candidate}"
    if bad.side == "skipped":
        return f"{timing}, which is unclear; raise --budget."
    return (
        f"{timing}, so swap them to find what made it faster." if bad.high < 1 else f"{timing}, which is no difference."
    )


def _is_fix(bisection: Bisection) -> bool:
    """Return whether the good end is the newer version, which means that the search was for a fix."""
    good, bad = (name.partition("==")[2] for name in (bisection.candidates[0], bisection.candidates[-1]))
    return bool(good) and Version(good) > Version(bad)


def answer(bisection: Bisection) -> list[str]:
    """Return the sentences that say where the change came, or why nothing was bisected. The first is the headline."""
    if (change := bisection.change) is None:
        return [f"Nothing to bisect: {_why_no_search(*bisection.steps)}"]
    fault = "slower" if bisection.steps[1].looks else change.status
    good, bad = bisection.last_good, bisection.first_bad
    if bisection.skipped:
        lines = [f"The change lies between {good}, which is good, and {bad}, which is {fault}."]
    elif _is_fix(bisection):
        lines = [f"{good} is the first version with the fix, and {bad} the last that is {fault}."]
    else:
        lines = [f"{bad} is the first version that is {fault}, and {good} the last good one."]
    if change.ratio is not None:
        lines.append(f"The time of {bad} is {_interval(change)} against {good}.")
    if change.side != "bad":
        lines.append(
            "These two versions show no clear change when they are timed against each other, "
            "so the slowdown may be spread over several versions."
        )
    if change.reason:
        lines.append(f"{bad}: {change.reason}")
    for step in (step for step in bisection.steps if step.candidate in bisection.skipped):
        cause = f"is {step.status}: {step.reason}" if step.reason else "stayed unclear; raise --budget."
        lines.append(f"Skipped {step.candidate}, which {cause}")
    return lines
