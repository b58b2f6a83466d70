"""A bisection in words."""

from packaging.version import Version

from harness.core.bisection import Bisection, BisectionStep
from harness.report import cells
from harness.report.changes import percent

HEADINGS = ("step", "candidate", "reports", "status", "side", "time over the good end (95%)")


def _interval(step: BisectionStep) -> str:
    if step.low is None or step.high is None:
        return cells.MISSING
    return f"{percent(step.ratio)} ({percent(step.low)} to {percent(step.high)})"


def table(found: Bisection) -> list[tuple[str, ...]]:
    """A line for each step, in the order of the candidates."""
    steps = sorted(enumerate(found.steps, 1), key=lambda pair: found.candidates.index(pair[1].candidate))
    return [
        (str(number), step.candidate, step.version or cells.MISSING, step.status, step.side, _interval(step))
        for number, step in steps
    ]


def _why_no_search(good: BisectionStep, bad: BisectionStep) -> str:
    if good.side != "good":
        swap = " If the ends are the wrong way round, swap them." if bad.side == "good" else ""
        return f"the good end, {good.candidate}, is {good.status}: {good.reason}{swap}"
    if bad.status not in ("ok", "built"):
        return f"{bad.candidate} is {bad.status}: {bad.reason}"
    if not bad.looks:
        return f"both ends are {bad.status}."
    if bad.high is None:
        return "both ends are right, and their timing was disturbed; try again on a quieter machine."
    both = f"both ends are right, and the time of {bad.candidate} is {_interval(bad)} against {good.candidate}"
    if bad.side == "skipped":
        return f"{both}, which is unclear; raise --budget."
    return f"{both}, so swap them to find what made it faster." if bad.high < 1 else f"{both}, which is no difference."


def _is_fix(found: Bisection) -> bool:
    good, bad = (name.partition("==")[2] for name in (found.candidates[0], found.candidates[-1]))
    return bool(good) and Version(good) > Version(bad)


def answer(found: Bisection) -> list[str]:
    """The first sentence is the headline."""
    if (change := found.change) is None:
        return [f"Nothing to bisect: {_why_no_search(*found.steps)}"]
    fault, good, bad = "slower" if found.steps[1].looks else change.status, found.last_good, found.first_bad
    if found.skipped:
        lines = [f"The change lies between {good}, which is good, and {bad}, which is {fault}."]
    elif _is_fix(found):
        lines = [f"{good} is the first version with the fix, and {bad} the last that is {fault}."]
    else:
        lines = [f"{bad} is the first version that is {fault}, and {good} the last good one."]
    if change.ratio is not None:
        lines.append(f"The time of {bad} is {_interval(change)} against {good}.")
    if change.side != "bad":
        lines.append("Timed against each other, these two show no clear change, so it may be spread over several.")
    if change.reason:
        lines.append(f"{bad}: {change.reason}")
    for step in (step for step in found.steps if step.candidate in found.skipped):
        cause = f"is {step.status}: {step.reason}" if step.reason else "stayed unclear; raise --budget."
        lines.append(f"Skipped {step.candidate}, which {cause}")
    return lines
