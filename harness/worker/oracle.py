"""Work out a model's `Reference`: which inputs to use, their answers and budgets, and what agreement would prove."""

import itertools
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from harness.verify import judge
from harness.verify.tensors import FLOOR, Expected, gap
from harness.worker import fresh
from harness.worker.gallery import Gallery, example_of
from harness.worker.job import Job
from harness.worker.reference import Reference
from harness.worker.trials import Outputs, Pair, Tensors, Trial

_SPARE_TRIES = 8


def _finite(trial: Trial) -> bool:
    return all(np.isfinite(values).all() for values in trial.eager.values())


def _others(job: Job, pair: Pair, example: list[torch.Tensor], wanted: int) -> Iterator[tuple[str, Tensors, bool]]:
    """The user's pictures are half of the inputs, with the example. The rest are made from that."""
    if job.album_file.exists():
        for names, tensors in Gallery.open(job, pair.eager).others((wanted - 1) // 2):
            yield f"On {', '.join(names[:3])}", tensors, False
    # An int8 graph clips what lies outside the range that it was calibrated on, as it should.
    variations = (fresh.within_range if job.settings.precision == "int8" else fresh.variations)(example)
    for number, (recipe, tensors) in enumerate(itertools.islice(variations, wanted + _SPARE_TRIES), 1):
        yield f"On fresh input {number} ({recipe.name})", tensors, recipe.stretch is not None


def _trials(job: Job, pair: Pair, example: list[torch.Tensor], wanted: int) -> tuple[list[Trial], list[Trial]]:
    """All trials on valid inputs, the example first, and those among them on which eager and the reference agree."""
    trials = [pair.trial("On the example", example, stretched=False)]
    sound = [trial for trial in trials if trial.sound]
    for occasion, tensors, stretched in _others(job, pair, example, wanted):
        if len(sound) == wanted:
            break
        try:
            trial = pair.trial(occasion, list(tensors), stretched)
        except Exception:
            traceback.print_exc()  # the model rejects this input
            continue
        if (_finite(trials[0]) and not _finite(trial)) or (trials[0].defined and not trial.defined):
            continue  # outside the model's domain
        trials.append(trial)
        if trial.sound:
            sound.append(trial)
    return trials, sound


def _changes(calls: Sequence[tuple[Outputs, Outputs]]) -> dict[str, float]:
    """The outputs that differ between two calls which should agree, and by how much."""
    changes: dict[str, float] = {}
    for first, second in calls:
        for path, values in first.items():
            wanted = Expected(values.astype(np.float64) if values.dtype.kind == "f" else values)
            error = gap(wanted, second[path]).error if path in second else math.inf
            if error > (0 if wanted.exact else FLOOR):
                changes[path] = max(changes.get(path, 0.0), math.inf if wanted.exact else wanted.budget(error))
    return changes


def _in_sequence(job: Job, trials: Sequence[Trial]) -> list[Trial] | None:
    """The same inputs, and the first again, through fresh copies in that order. None if two copies disagree."""
    pair, twin = Pair(job, once=True), Pair(job, once=True)
    calls = [(f"{trial.occasion}, as call {number}", trial) for number, trial in enumerate([*trials, trials[0]], 1)]
    sequence = [pair.trial(occasion, trial.inputs, trial.stretched) for occasion, trial in calls]
    return None if _changes([(trial.eager, twin.run_eager(trial.inputs)) for trial in sequence]) else sequence


def _budgets(trials: Sequence[Trial], noise: Mapping[str, float], tolerance: float | None) -> list[dict[str, float]]:
    """A stretched input may be harder to compute than the others, so its budget is not passed on to them."""
    own = [trial.budgets for trial in trials]
    shared = [budgets for trial, budgets in zip(trials, own, strict=True) if not trial.stretched] or own

    def budget(path: str, wanted: Expected, budgets: Mapping[str, float]) -> float:
        if noise.get(path, 0) > max(trials[0].limits.ceiling, tolerance or 0):
            return math.inf  # disagreement with one random answer proves nothing
        if tolerance is not None and not wanted.exact:
            return tolerance
        return max(other.get(path, 0.0) for other in (budgets, noise, *shared))

    return [
        {path: budget(path, wanted, budgets) for path, wanted in trial.answer.items()}
        for trial, budgets in zip(trials, own, strict=True)
    ]


def _doubt(
    trials: Sequence[Trial], budgets: Sequence[Mapping[str, float]], noise: Mapping[str, float], tolerance: float | None
) -> str | None:
    ceiling = max(trials[0].limits.ceiling, tolerance or 0)
    if loose := next((path for limits in budgets for path, budget in limits.items() if budget > ceiling), None):
        compared = [path for path, budget in budgets[0].items() if budget <= ceiling and path != loose]
        rest = f" Only {', '.join(compared[:4])} could be checked." if compared else ""
        if loose in noise:
            return f"Eager disagrees with itself on {loose}, as a random model does, so it has no one answer.{rest}"
        return (
            f"Eager itself is so far from the reference on {loose} that agreement would prove little; "
            f"--tolerance sets a budget of your own.{rest}"
        )
    if len(trials) == 1:
        return "The model rejected every fresh input, so only the example was compared."
    if not judge.depends_on_input([trial.answer for trial in trials], budgets):
        return "Within its budget, the output was the same for every valid input, so agreement proves nothing."
    return None


def compute(job: Job, folder: Path, inputs: int, tolerance: float | None) -> None:
    pair = Pair(job)
    example = example_of(pair.eager)
    before = pair.run_eager(example)
    trials, sound = _trials(job, pair, example, inputs)
    kept = sound if len(sound) > 1 and (tolerance is None or sound[0] is trials[0]) else trials[:inputs]
    notes = list(pair.notes.values())

    repeats = [(trial.eager, pair.run_eager(trial.inputs)) for trial in reversed(kept)]
    noise = _changes([(before, trials[0].eager), *repeats])
    sequence = _in_sequence(job, trials[:inputs]) if noise else None
    if sequence:
        kept, noise = sequence, {}
        notes.append(
            f"The model keeps state, so {len(kept)} calls were compared in order from a fresh copy, and no later one."
        )
    elif noise:
        kept = trials[:inputs]
        notes.append("Eager's output varies from call to call, and the budget allows for that.")
    elif kept[0] is not trials[0]:
        notes.append("Eager and the reference part ways on the example, so fresh inputs stand in for it.")

    # Before the slack, which would hide eager's error where it is large, and so shrink the budget where it is small.
    budgets = _budgets(kept, noise, tolerance)
    if not sequence and not noise:
        kept = pair.with_slack(kept)
    Reference(
        folder,
        occasions=[trial.occasion for trial in kept],
        paths=[list(trial.answer) for trial in kept],
        budgets=budgets,
        doubt=_doubt(kept, budgets, noise, tolerance),
        stateful=sequence is not None,
        notes=notes,
    ).write([trial.inputs for trial in kept], [trial.answer for trial in kept])
