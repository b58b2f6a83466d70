"""Choose the recipe that a case runs with, so that nothing which torchderby adds can fail a compiler.

The fastest recipe is tried first. If it fails or is wrong, the plain recipe is tried second: when that ends in the same
way the fault is the compiler's, and no more is built. Otherwise the recipes between the two are tried in order.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.causes import failure_match
from harness.core.errors import Failure
from harness.core.protocol import TakeTurn
from harness.core.recipes import PLAIN, PLAIN_NAME, name_of
from harness.core.rows import Row
from harness.results.stats import schedule
from harness.runner.planning.cases import Case
from harness.runner.preparing.outcomes import Failed, Outcome, Unavailable, Verified, row_of

Prepare = Callable[[Case], Outcome]

_CLEARLY_FASTER = 1.1  # a smaller gain could be noise, and the recipe would then change from run to run
_TURNS = 3


def _is_faulty(row: Row) -> bool:
    return row.status in ("failed", "wrong")


def _end_alike(first: Outcome, second: Outcome) -> bool:
    """Return whether both fail with the same error, or both are wrong."""
    if isinstance(first, Failed) and isinstance(second, Failed):
        return failure_match.same(first.failure, second.failure)
    return row_of(first).status == row_of(second).status


def _why_dropped(row: Row, when: str = "") -> str:
    export = f" on the export by {row.export_recipe}" if row.export_recipe not in (None, PLAIN_NAME) else ""
    ending = "was wrong" if row.status == "wrong" else f"failed at {row.stage}" if row.stage else "could not run"
    subject = f"The recipe {row.recipe}{export}" if row.recipe else "The export"
    return f"{subject} {ending}{when}: {str(row.reason).removesuffix('.')}."


def _with_dropped(outcome: Outcome, reasons: Sequence[str]) -> Outcome:
    return replace(outcome, case=replace(outcome.case, dropped=(*outcome.case.dropped, *reasons)))


def _stop(outcome: Outcome) -> None:
    """Free the memory of a verified recipe while another is tried. Timing starts a new worker if it needs one."""
    if isinstance(outcome, Verified):
        outcome.process.stop()


def _plain_case(outcome: Outcome) -> Case | None:
    """Return the case with the plain recipes of its backend and of the exporter, or None if that would be the same."""
    if isinstance(outcome, Unavailable):
        return None
    case, export = outcome.case, outcome.artefacts.export_report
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
    """Return the outcome of the first recipe that works, or else that of the plain recipe."""
    first = prepare(case)
    first_row = row_of(first)
    if not _is_faulty(first_row) or (plain_case := _plain_case(first)) is None:
        return first
    plain = prepare(plain_case)
    if _end_alike(first, plain):
        return plain
    reasons = [_why_dropped(first_row)]
    others = [recipe for recipe in case.recipes[1:] if recipe != PLAIN or plain_case.plain_export != case.plain_export]
    for recipe in others:
        _stop(plain)
        outcome = prepare(replace(case, recipe=recipe))
        if (row := row_of(outcome)).works:
            return _with_dropped(outcome, reasons)
        reasons.append(_why_dropped(row))
    return _with_dropped(plain, reasons)


def _call_ms(verified: Verified) -> float:
    """Time a few turns, and return the shortest call."""
    turn = schedule.turn_for(verified.verification.call_s)
    request = TakeTurn(warm_s=turn.warm_s, calls=turn.calls, cpu=None)
    return min(duration_ns for _ in range(_TURNS) for _, duration_ns in verified.process.call(request).calls) / 1e6


def fastest(outcome: Outcome, prepare: Prepare) -> Outcome:
    """If the recipe has an addition that slows some models down, also time a build without it, and keep the faster."""
    case = outcome.case
    recipe = tuple(name for name in case.recipe if name not in case.info.may_be_slower or name in case.options)
    if recipe == case.recipe or not isinstance(outcome, Verified) or not row_of(outcome).works:
        return outcome
    try:
        own_ms = _call_ms(outcome)
        _stop(outcome)
        rival = prepare(replace(case, recipe=recipe))
        if not isinstance(rival, Verified) or not row_of(rival).works:
            return outcome
        rival_ms = _call_ms(rival)
    except Failure:  # timing meets the same failure, and reports it
        return outcome
    if own_ms < _CLEARLY_FASTER * rival_ms:
        _stop(rival)
        return outcome
    reason = f"The recipe {name_of(case.recipe)} was slower: {own_ms:.3g} ms, against {rival_ms:.3g} ms."
    return _with_dropped(rival, [reason])


def after_timing(outcome: Outcome, row: Row) -> Case | None:
    """Return the plain case to try instead, if this one passed verification and then went wrong during timing."""
    if not row_of(outcome).works or not _is_faulty(row) or (case := _plain_case(outcome)) is None:
        return None
    return replace(case, dropped=(*case.dropped, _why_dropped(row, " during timing")))
