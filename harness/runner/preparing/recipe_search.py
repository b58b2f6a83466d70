"""Choose the recipe that a case runs with, so that a compiler is never blamed for one of torchderby's additions.

The fastest recipe is tried first. If it fails or is wrong, the plain recipe is tried second. If both end in the same
way, the fault is the compiler's, and nothing more is built. Otherwise the recipes between the two are tried in order.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.causes import failure_match
from harness.core.errors import Failure
from harness.core.recipes import PLAIN, PLAIN_NAME, name_of
from harness.core.rows import Row
from harness.runner.planning.cases import Case
from harness.runner.preparing.outcomes import Failed, Outcome, Unavailable, Verified, row_of

Prepare = Callable[[Case], Outcome]

# Another recipe must be this many times as fast to replace the first. A smaller gain could be noise, and the choice
# would then change from run to run.
_CLEARLY_FASTER = 1.1
_TURNS = 3  # the number of turns for which each recipe is timed


def _is_faulty(row: Row) -> bool:
    return row.status in ("failed", "wrong")


def _end_alike(first: Outcome, second: Outcome) -> bool:
    """Return whether two outcomes are failures with the same error, or else have the same status."""
    if isinstance(first, Failed) and isinstance(second, Failed):
        return failure_match.same(first.failure, second.failure)
    return row_of(first).status == row_of(second).status


def _why_dropped(row: Row, when: str = "") -> str:
    """Return a sentence that says how the row's recipe failed. `when` is a phrase such as " during timing"."""
    export = f" on the export by {row.export_recipe}" if row.export_recipe not in (None, PLAIN_NAME) else ""
    ending = "was wrong" if row.status == "wrong" else f"failed at {row.stage}" if row.stage else "could not run"
    subject = f"The recipe {row.recipe}{export}" if row.recipe else "The export"
    return f"{subject} {ending}{when}: {str(row.reason).removesuffix('.')}."


def _with_dropped(outcome: Outcome, reasons: Sequence[str]) -> Outcome:
    """Return the outcome with these sentences added to its case's list of dropped recipes."""
    return replace(outcome, case=replace(outcome.case, dropped=(*outcome.case.dropped, *reasons)))


def _stop_worker(outcome: Outcome) -> None:
    """Stop the outcome's worker, to free its memory while another recipe is tried. Timing starts a new worker."""
    if isinstance(outcome, Verified):
        outcome.process.stop()


def _plain_case(outcome: Outcome) -> Case | None:
    """Return the case with the plain recipes of its backend and the exporter, or None if trying it cannot help."""
    if isinstance(outcome, Unavailable):
        return None
    case = outcome.case
    export = outcome.artefacts.export_report
    plain_export = case.plain_export or (export is not None and not export.is_plainest)
    if isinstance(outcome, Failed) and not outcome.reached_backend:
        # After an ordinary error the exporter has tried its plain recipe itself, but not after a crash or a time-out.
        cut_short = outcome.failure.stage == "export" and outcome.failure.symptom != "error"
        if plain_export or not (cut_short and case.model.has_free_axes):
            return None
        plain_export = True
    if (case.recipe, case.plain_export) == (PLAIN, plain_export):
        return None
    return replace(case, recipe=PLAIN, plain_export=plain_export)


def first_that_works(case: Case, prepare: Prepare) -> Outcome:
    """Return the outcome of the first recipe that works, or the plain recipe's outcome if none works."""
    first = prepare(case)
    first_row = row_of(first)
    if not _is_faulty(first_row) or (plain_case := _plain_case(first)) is None:
        return first
    plain = prepare(plain_case)
    if _end_alike(first, plain):
        return plain
    reasons = [_why_dropped(first_row)]
    remaining = [
        recipe for recipe in case.recipes[1:] if recipe != PLAIN or plain_case.plain_export != case.plain_export
    ]
    for recipe in remaining:
        _stop_worker(plain)
        outcome = prepare(replace(case, recipe=recipe))
        if (row := row_of(outcome)).works:
            return _with_dropped(outcome, reasons)
        reasons.append(_why_dropped(row))
    return _with_dropped(plain, reasons)


def _shortest_call_ms(verified: Verified) -> float:
    """Time a few turns, and return the duration of the shortest call."""
    return min(ms for _ in range(_TURNS) for ms in verified.time_turn_ms())


def fastest(outcome: Outcome, prepare: Prepare) -> Outcome:
    """Return the outcome to keep: this outcome, or a clearly faster build without the additions that may be slower.

    Some additions slow certain models down. If the recipe has such an addition and the user's options do not name it,
    the case is also built without it, and both builds are timed briefly.
    """
    case = outcome.case
    recipe = tuple(name for name in case.recipe if name not in case.info.may_be_slower or name in case.options)
    if recipe == case.recipe or not isinstance(outcome, Verified) or not row_of(outcome).works:
        return outcome
    try:
        current_ms = _shortest_call_ms(outcome)
        _stop_worker(outcome)
        rival = prepare(replace(case, recipe=recipe))
        if not isinstance(rival, Verified) or not row_of(rival).works:
            return outcome
        rival_ms = _shortest_call_ms(rival)
    except Failure:  # The timing stage will meet the same failure, and report it.
        return outcome
    if current_ms < _CLEARLY_FASTER * rival_ms:
        _stop_worker(rival)
        return outcome
    reason = f"The recipe {name_of(case.recipe)} was slower: {current_ms:.3g} ms, against {rival_ms:.3g} ms."
    return _with_dropped(rival, [reason])


def plain_case_to_retry(outcome: Outcome, row: Row) -> Case | None:
    """Return the case with its plain recipe if it passed verification and then failed or was wrong during timing.

    `row` is the case's row as it was stored after timing. Return None if there is nothing to retry.
    """
    if not row_of(outcome).works or not _is_faulty(row) or (case := _plain_case(outcome)) is None:
        return None
    return replace(case, dropped=(*case.dropped, _why_dropped(row, " during timing")))
