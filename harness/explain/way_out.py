"""Try a failed or wrong case with `--partial`, so that `explain` can offer a way out that it has verified."""

import statistics
from collections.abc import Callable

from harness.core import parts
from harness.core.diagnosis import WayOut
from harness.core.errors import Failure
from harness.core.rows import Row
from harness.programs import partial
from harness.runner.host.lock import MachineLock
from harness.runner.planning.capabilities import Capabilities
from harness.runner.planning.cases import Case, case_of
from harness.runner.preparing import recipe_search
from harness.runner.preparing.outcomes import Outcome, Verified, row_of

_ROUNDS = 5  # In each round, the baseline and the partial build take one turn each.


def _speedup(baseline: Verified, verified: Verified) -> float | None:
    """Return the median speed-up of a few rounds, or None if a worker fails in them."""
    try:
        rounds = [
            [statistics.median(outcome.time_turn_ms()) for outcome in (baseline, verified)] for _ in range(_ROUNDS)
        ]
    except Failure:
        return None
    finally:
        baseline.process.stop()
    return statistics.median(baseline_ms / partial_ms for baseline_ms, partial_ms in rounds)


def try_partial(
    case: Case,
    row: Row,
    baseline: Outcome,
    capabilities: Capabilities,
    prepare: recipe_search.Prepare,
    lock: MachineLock,
    report_step: Callable[[str], None],
) -> WayOut | None:
    """Return the outcome of the case with `--partial`, or None if `--partial` does not apply to it."""
    if not partial.could_take(row, case.model.spec.origin) or case.import_failure:
        return None
    in_parts = case_of(case.model.in_parts(), case.backend, capabilities)
    if not in_parts.info.searches:
        return None
    report_step("trying --partial")
    with lock.building():
        outcome = recipe_search.first_that_works(in_parts, prepare)
    result = row_of(outcome)
    if not isinstance(outcome, Verified):
        return WayOut(status=result.status)
    speedup = None
    if result.works and isinstance(baseline, Verified) and row_of(baseline).works:
        with lock.timing():
            speedup = _speedup(baseline, outcome)
    outcome.process.stop()
    left = [part.module for part in parts.culprits(result.parts or [])]
    return WayOut(status=result.status, left_in_pytorch=left, compiled_share=result.compiled_share, speedup=speedup)
