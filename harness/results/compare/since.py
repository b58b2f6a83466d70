"""Finds the two successive runs between which each change came."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from harness.core.errors import BadInput
from harness.results.compare import differences
from harness.results.compare.compare import compare
from harness.results.compare.outcome import Change, Comparison, Key, OldRuns, Origin, Rules, is_unsupported
from harness.results.runs import Run

_Observation = tuple[Run, Change]  # a run, and how a case in it differs from the oldest run


def step(levels: Sequence[float]) -> int:
    """Return the index of the first level after the jump, by fitting a single step to the levels with least squares.

    The levels are clipped to the range between the first and the last level, so that an outlier is not mistaken for the
    step.
    """
    clipped = np.clip(levels, min(levels[0], levels[-1]), max(levels[0], levels[-1]))
    return min(
        range(1, len(clipped)),
        key=lambda index: clipped[:index].var() * index + clipped[index:].var() * (len(clipped) - index),
    )


def _origin(old: Run, change: Change, observed: Sequence[_Observation]) -> Origin:
    """Find the two successive runs between which this change came.

    `observed` holds the case's change in each run after `old`, oldest first, and ends with `change` itself.
    """
    old = old.part_of(change.old) if change.old else old
    observed = [(run.part_of(observation.row), observation) for run, observation in observed]
    if change.ratio is None:
        rows = [(old, change.old), *((run, observation.new) for run, observation in observed if observation.new)]
        runs = [run for run, _ in rows]
        # If the status went back and forth, its last change counts.
        status = change.old.status if change.old else None
        first_changed = 1 + max(index for index, (_, row) in enumerate(rows) if row and row.status == status)
    else:
        timed = [
            (old, 0.0),
            *((run, math.log(observation.ratio)) for run, observation in observed if observation.ratio),
        ]
        runs = [run for run, _ in timed]
        first_changed = step([level for _, level in timed])
    before, after = runs[first_changed - 1], runs[first_changed]
    commits = differences.VersionChange(old=before.manifest.torch.commit, new=after.manifest.torch.commit)
    return Origin(before.id, after.id, differences.versions(before, after), commits)


def trace(comparison: Comparison, between: Iterable[Run], warn: Callable[[str], None]) -> Comparison:
    """Return the comparison with an origin for each case that broke, was fixed, or became slower or faster.

    `between` holds the runs between the two that were compared, oldest first. Calibrations and runs on different
    hardware are ignored.
    """
    old, new = comparison.old, comparison.new
    to_trace = [change for change in comparison.changes if change.change in ("broke", "fixed", "slower", "faster")]
    observed: dict[Key, list[_Observation]] = {change.key: [] for change in to_trace}
    for run in between if to_trace else ():
        on_other_hardware = all(differences.hardware(part, new_part) for part in run.parts for new_part in new.parts)
        if run.manifest.kind == "calibrate" or on_other_hardware:
            continue
        try:
            changes = compare(OldRuns(old), run, Rules()).changes
        except BadInput as error:
            warn(f"{error}; that run is left out")
            continue
        without_samples = replace(run)  # The copy has no cached samples, so they need not stay in memory.
        for change in changes:
            if change.key in observed and not is_unsupported(change.row):
                observed[change.key].append((without_samples, change))
    origins = {change.key: _origin(old, change, [*observed[change.key], (new, change)]) for change in to_trace}
    return replace(
        comparison, changes=[replace(change, origin=origins.get(change.key)) for change in comparison.changes]
    )
