"""Work out a model's `Reference`: eager in float64, on the example and on fresh inputs."""

import itertools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from harness.core import trees
from harness.core.errors import one_line
from harness.core.workload import Workload
from harness.verify import judge
from harness.verify.tensors import CEILING, Array, Expected
from harness.worker import arrays, fresh, sigmoids
from harness.worker.job import Job
from harness.worker.reference import Reference
from harness.worker.ties import Selections

_INPUTS = 3
_MOST_TRIES = 7

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class _Trial:
    occasion: str
    inputs: list[torch.Tensor]
    answer: dict[str, Expected]
    eager: dict[str, Array]


def _call(workload: Workload, tensors: Tensors, device: str) -> dict[str, Array]:
    copies = [tensor.to(device, copy=True) for tensor in tensors]
    inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), copies)
    with torch.no_grad():
        return arrays.to_arrays(workload.module(*inputs, **kwargs))


def _answer(workload: Workload, tensors: Tensors, device: str) -> dict[str, Expected]:
    with Selections() as selections:
        outputs = _call(workload, tensors, device)
    return {path: selections.expected(values) for path, values in outputs.items()}


def _floats(change: Callable[[torch.Tensor], torch.Tensor], tensors: Tensors) -> list[torch.Tensor]:
    return [change(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]


class _Oracle:
    def __init__(self, job: Job) -> None:
        self._device = job.settings.device
        self.eager = job.fresh_workload()
        self._precise: Workload | None = job.fresh_workload()
        self.notes: list[str] = []

    def _in_float64(self, workload: Workload, tensors: Tensors) -> dict[str, Expected]:
        torch.set_default_dtype(torch.float64)
        try:
            workload.module.double()
            return _answer(workload, _floats(torch.Tensor.double, tensors), self._device)
        finally:
            torch.set_default_dtype(torch.float32)

    def trial(self, occasion: str, tensors: list[torch.Tensor], first: bool) -> _Trial:
        if self._precise is not None:
            try:
                answer = self._in_float64(self._precise, tensors)
            except Exception as error:
                if not first:
                    raise
                self._precise = None
                self.notes.append(f"The reference is eager in float32, since float64 fails ({one_line(error)}).")
            else:
                return _Trial(occasion, tensors, answer, self.again(tensors))
        # Eager's error cannot be measured now. What one rounding of the inputs does to it stands in.
        nudged = _floats(lambda tensor: tensor * (1 - torch.finfo(tensor.dtype).eps), tensors)
        return _Trial(occasion, tensors, _answer(self.eager, tensors, self._device), self.again(nudged))

    def again(self, tensors: Tensors) -> dict[str, Array]:
        return _call(self.eager, tensors, self._device)


def _with_slack(oracle: _Oracle, trials: list[_Trial]) -> list[dict[str, Expected]]:
    """The trials' answers, each value with the slack that the model's sigmoids call for."""
    answers = []
    for trial in trials:
        with sigmoids.Shifted() as mode:
            shifted = oracle.again(trial.inputs)
        if not mode.used:
            break
        items = trial.answer.items()
        answers.append(
            {path: sigmoids.with_slack(one, trial.eager.get(path), shifted.get(path)) for path, one in items}
        )
    return answers + [trial.answer for trial in trials[len(answers) :]]


def _budgets(trials: Sequence[_Trial]) -> dict[str, float]:
    return judge.budgets_for([(trial.answer, trial.eager) for trial in trials])


def _finite(trial: _Trial) -> bool:
    return all(np.isfinite(values).all() for values in trial.eager.values())


def _trials(oracle: _Oracle, example: list[torch.Tensor]) -> tuple[list[_Trial], list[_Trial]]:
    """All trials on valid inputs, the example first, and those among them on which eager and the reference agree."""
    trials: list[_Trial] = []
    sound: list[_Trial] = []
    for number, tensors in enumerate(
        itertools.islice(itertools.chain([example], fresh.variations(example)), _MOST_TRIES)
    ):
        try:
            trial = oracle.trial(f"On fresh input {number}" if number else "On the example", tensors, first=not number)
        except Exception:
            if not number:
                raise
            traceback.print_exc()  # the model rejects this input
            continue
        if number and _finite(trials[0]) and not _finite(trial):
            continue  # outside the model's domain
        trials.append(trial)
        if not judge.too_loose(_budgets([trial])):
            sound.append(trial)
        if len(sound) == _INPUTS:
            break
    return trials, sound


def compute(job: Job, folder: Path) -> None:
    oracle = _Oracle(job)
    example = [tensor.cpu() for tensor in trees.tensors((oracle.eager.inputs, oracle.eager.kwargs))]
    before = _answer(oracle.eager, example, job.settings.device)
    trials, sound = _trials(oracle, example)
    kept = sound if len(sound) > 1 else trials[:_INPUTS]
    if kept[0] is not trials[0]:
        oracle.notes.append("Eager and the reference part ways on the example, so fresh inputs stand in for it.")
    budgets = _budgets(kept)

    doubt, binding = None, True
    repeat = judge.worst(before, {path: min(budgets.get(path, 0), CEILING) for path in before}, oracle.again(example))
    if repeat.wrong:
        doubt, binding = f"Eager disagrees with itself, so it is random or keeps state: {repeat.detail}.", False
    elif path := judge.too_loose(budgets):
        doubt = f"Eager itself is so far from the reference on {path} that agreement would prove little."
    elif not judge.depends_on_input([trial.answer for trial in kept], budgets):
        doubt = "The output was the same for every valid input that was tried, so agreement proves nothing."

    answers = _with_slack(oracle, kept)
    Reference(
        folder,
        occasions=[trial.occasion for trial in kept],
        paths=[list(answer) for answer in answers],
        axes=[[wanted.axis for wanted in answer.values()] for answer in answers],
        budgets=budgets,
        doubt=doubt,
        binding=binding,
        notes=oracle.notes,
    ).write([trial.inputs for trial in kept], answers)
