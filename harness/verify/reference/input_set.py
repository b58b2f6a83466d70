"""Choose the inputs that a model is verified on, and say which of its arguments they fail to vary."""

import itertools
import traceback
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.workload import Workload
from harness.models import inputs as model_inputs
from harness.models.dataset import Loader
from harness.models.inputs import example_of, preprocess_of
from harness.models.restoring import fresh_workload
from harness.verify.reference import test_inputs
from harness.verify.reference.reference_calls import InputSample, ModelPair, Outputs, Tensors

_SPARE_TRIES = 8
Candidate = tuple[Note, list[Tensor], bool]  # an input's description, its tensors, and whether it is out of range


def _finite(outputs: Outputs) -> set[str]:
    return {path for path, values in outputs.items() if np.isfinite(values).all()}


def _undefined(outputs: Outputs) -> set[str]:
    return {path for path, values in outputs.items() if np.isnan(values).any()}


class InputSet:
    """Tries inputs until `wanted` are usable. `samples` has all that the model accepted, the example first."""

    def __init__(self, job: Job, pair: ModelPair, wanted: int, limits: list[test_inputs.IndexLimits]) -> None:
        self.job, self._pair, self._limits = job, pair, limits
        self.workload = pair.eager if job == job.in_fp32() else fresh_workload(job.in_fp32())
        self._example = example_of(pair.eager)
        self.samples = [pair.evaluate(Note("On the example"), self._example, out_of_range=False)]
        for description, tensors, out_of_range in self.candidates(wanted):
            if 1 + sum(sample.eager_agrees for sample in self.samples[1:]) == wanted:
                break
            if any(all(map(torch.equal, tensors, sample.inputs)) for sample in self.samples):
                continue
            sample = self._sample(description, tensors, out_of_range)
            if sample is None and len(tensors) > 1 and (accepted := self._one_by_one(tensors)):
                sample = self._sample(description, accepted, out_of_range)
            if sample is not None:
                self.samples.append(sample)

    @staticmethod
    def table_lengths(workload: Workload) -> set[int] | None:
        """Return the lengths of the tables that the model may index, or None if running it will show them."""
        return None

    def candidates(self, wanted: int) -> Iterator[Candidate]:
        """The user's examples, with the example, are half of the inputs. The rest are made from the example."""
        yield from self.from_user_data((wanted - 1) // 2)
        yield from self.generated(wanted)

    def from_user_data(self, most: int) -> Iterator[Candidate]:
        if self.job.program.has_dataset:
            for names, tensors in Loader.open(self.job, self.workload).verification_batches(most):
                yield Note(f"On {', '.join(names[:3])}", redacted="On your data"), tensors, False

    def generated(self, wanted: int) -> Iterator[Candidate]:
        # An int8 graph clips what lies outside the range that it was calibrated on, as it should.
        kinds = test_inputs.WITHIN_RANGE * wanted if self.job.settings.precision == "int8" else test_inputs.ALL
        varied_inputs = test_inputs.variations(self._example, self._limits, kinds)
        for number, (variation, tensors) in enumerate(itertools.islice(varied_inputs, wanted + _SPARE_TRIES), 1):
            yield Note(f"On generated input {number} ({variation.name})"), tensors, variation.stretch is not None

    def _in_domain(self, outputs: Outputs, out_of_range: bool = False) -> bool:
        """Whether no output has a NaN, or for an input out of range an infinity, that it lacks on the example."""
        first = self.samples[0].eager
        overflows = out_of_range and not _finite(first) & outputs.keys() <= _finite(outputs)
        return not overflows and _undefined(outputs) <= _undefined(first)

    def accepts(self, tensors: Tensors) -> bool:
        try:
            return self._in_domain(self._pair.run_eager(tensors))
        except Exception:
            return False

    def _sample(self, description: Note, tensors: list[torch.Tensor], out_of_range: bool) -> InputSample | None:
        """None if the model rejects this input, or if it lies outside the model's domain."""
        try:
            sample = self._pair.evaluate(description, tensors, out_of_range)
        except Exception:
            traceback.print_exc()  # the model rejects this input
            return None
        valid = self._in_domain(sample.eager, out_of_range) and (sample.defined or not self.samples[0].defined)
        return sample if valid else None

    def _one_by_one(self, rejected: Tensors) -> list[torch.Tensor]:
        """As much of a rejected input as the model takes, with gentler changes for the rest. Empty if it takes none."""
        tensors, generator = list(self._example), torch.Generator().manual_seed(len(self.samples))
        for position, (own, limits) in enumerate(zip(self._example, self._limits, strict=True)):
            gentler = (test_inputs.varied(own, variation, limits, generator) for variation in test_inputs.GENTLE)
            for option in itertools.chain([rejected[position]], gentler):
                if not option.equal(own) and self.accepts([*tensors[:position], option, *tensors[position + 1 :]]):
                    tensors[position] = option
                    break
        return [] if all(map(torch.equal, tensors, self._example)) else tensors

    def _unvaried(self, selected: Sequence[InputSample]) -> Iterator[str]:
        """The names of the arguments, or of their fields, that are the same in all samples."""
        arguments = {path: leaf for _, path, leaf in model_inputs.arguments_of(self.workload)}
        names = [name for name, leaf in arguments.items() if isinstance(leaf, torch.Tensor)]
        for position, (name, own, limits) in enumerate(zip(names, self._example, self._limits, strict=True)):
            for field in test_inputs.unchanged(own, [sample.inputs[position] for sample in selected], limits):
                yield name if field is None else f"{name}[..., {field}]"
        yield from (name for name, leaf in arguments.items() if isinstance(leaf, np.ndarray))

    def _int8_problem(self) -> str | None:
        rule = "int8 must be judged on real inputs that did not calibrate it"
        if not self.job.program.has_dataset or not Loader.open(self.job, self.workload).evaluated:
            if preprocess_of(self.workload) is None:
                return f"{rule}; give --data PATH, with at least two different examples."
            return f"{rule}; give --images DIR, with at least two different pictures."
        return None

    def problem(self, selected: Sequence[InputSample]) -> str | None:
        """Why these inputs prove too little, whatever a backend answers."""
        if self.job.settings.precision == "int8" and (reason := self._int8_problem()):
            return reason
        if len(selected) == 1:
            return "The model rejected every generated input, so only the example was compared."
        if names := list(self._unvaried(selected)):
            return f"No valid input had other values for {', '.join(names)}, so a backend could have them built in."
        return None
