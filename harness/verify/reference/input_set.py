"""Choose the inputs that a model is verified on, and say which of its arguments they fail to vary."""

import itertools
import math
import traceback
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.tensors import shapes
from harness.core.workload import Workload
from harness.models import inputs as model_inputs
from harness.models.dataset import Loader
from harness.models.inputs import example_of, preprocess_of
from harness.models.restoring import fresh_workload
from harness.verify.reference import test_inputs
from harness.verify.reference.reference_calls import InputSample, ModelPair, Outputs, Tensors

_NEAR = 0.99  # One further input is the example times this, to catch a backend that reuses the answer for a near input.
_SPARE_TRIES = 8  # how many further inputs are generated, to replace inputs that turn out to be unusable
Candidate = tuple[Note, list[Tensor], bool]  # an input's description, its tensors, and whether it is out of range


def description_of(names: Sequence[str]) -> Note:
    """Return how a row's reason names the call that holds these examples of the user's."""
    return Note(f"On {', '.join(names[:3])}", redacted="On your data")


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and bool(tensor.frac().nan_to_num().any()))


def _finite_paths(outputs: Outputs) -> set[str]:
    return {path for path, values in outputs.items() if np.isfinite(values).all()}


def _paths_with_nan(outputs: Outputs) -> set[str]:
    return {path for path, values in outputs.items() if np.isnan(values).any()}


class InputSet:
    """Tries inputs until there are `count`, counting the example and each input on which eager matches the reference.

    `samples` holds every input that the model accepted, with the example first.
    """

    patience = math.inf  # If eager matches the reference on none of this many samples, no more are tried.

    def __init__(self, job: Job, pair: ModelPair, count: int, limits: list[test_inputs.IndexLimits]) -> None:
        self.job = job
        self._pair = pair
        self._limits = limits
        self.workload = pair.eager if job == job.in_fp32() else fresh_workload(job.in_fp32())
        self._example = example_of(pair.eager)
        self._tried: set[test_inputs.Variation] = set()
        self.samples = [pair.with_own_ceiling(pair.evaluate(Note("On the example"), self._example, out_of_range=False))]
        candidates = self.candidates(count)
        while 1 + sum(sample.eager_agrees for sample in self.samples[1:]) < count:
            is_hopeless = len(self.samples) >= self.patience and not any(sample.eager_agrees for sample in self.samples)
            if is_hopeless or (candidate := next(candidates, None)) is None:
                break
            description, tensors, out_of_range = candidate
            if any(all(map(torch.equal, tensors, sample.inputs)) for sample in self.samples):
                continue
            sample = self._sample(description, tensors, out_of_range)
            has_own_shapes = all(tensor.shape == own.shape for tensor, own in zip(tensors, self._example, strict=True))
            if sample is None and len(tensors) > 1 and has_own_shapes and (accepted := self._accepted_part(tensors)):
                sample = self._sample(description, accepted, out_of_range)
            if sample is not None:
                self.samples.append(sample)

    @staticmethod
    def completed(workload: Workload, tensors: Tensors) -> list[Tensor]:
        """Return the input with any of its tensors filled in that the model itself must compute."""
        return list(tensors)

    @staticmethod
    def table_lengths(workload: Workload) -> set[int] | None:
        """Return the lengths of the tables that the model may index, or None to find them by running the model."""
        return None

    def candidates(self, count: int) -> Iterator[Candidate]:
        """Yield the inputs to try. The example and the user's data fill half of `count`. The rest is generated."""
        yield from self.from_user_data((count - 1) // 2)
        yield from self.generated(count)

    def from_user_data(self, max_count: int) -> Iterator[Candidate]:
        if self.job.program.has_dataset:
            for names, tensors in Loader.open(self.job, self.workload).verification_batches(max_count):
                yield description_of(names), tensors, False

    def _variations(self) -> Sequence[test_inputs.Variation]:
        # An int8 graph clips what lies outside the range that it was calibrated on, as it should.
        return test_inputs.WITHIN_RANGE if self.job.judged_precision == "int8" else test_inputs.ALL

    def generated(self, count: int) -> Iterator[Candidate]:
        rounds = count if self.job.judged_precision == "int8" else 1
        varied_inputs = test_inputs.variations(self._example, self._limits, [*self._variations()] * rounds)
        for number, (variation, tensors) in enumerate(itertools.islice(varied_inputs, count + _SPARE_TRIES), 1):
            self._tried.add(variation)
            yield Note(f"On generated input {number} ({variation.name})"), tensors, variation.stretch is not None

    def untried(self) -> Iterator[Candidate]:
        """Yield an input that is very near the example, and inputs for the variations that no sample has.

        If all tensors have the same number of rows, several variations share a call, each with some of the rows.
        """
        if any(map(_has_fractions, self._example)):
            near = [tensor * _NEAR if _has_fractions(tensor) else tensor for tensor in self._example]
            yield Note("On an input that is very near the example"), near, False
        lengths = {len(tensor) if tensor.ndim > 1 else 1 for tensor in self._example}
        rows = max(lengths.pop(), 1) if len(lengths) == 1 else 1
        remaining = [variation for variation in self._variations() if variation not in self._tried]
        generator = torch.Generator().manual_seed(1)
        for start in range(0, len(remaining), rows):
            group = remaining[start : start + rows]
            tensors = [
                test_inputs.varied_by_rows(tensor, group, limits, generator)
                for tensor, limits in zip(self._example, self._limits, strict=True)
            ]
            names = ", ".join(variation.name for variation in group)
            yield Note(f"On a generated input ({names})"), tensors, any(variation.stretch for variation in group)

    def in_domain(self, outputs: Outputs, out_of_range: bool = False) -> bool:
        """Return whether these outputs come from an input within the model's domain.

        No output may have a NaN unless it has a NaN on the example too. For an input that is out of range, every output
        that is finite on the example must also stay finite.
        """
        on_example = self.samples[0].eager
        overflows = out_of_range and not _finite_paths(on_example) & outputs.keys() <= _finite_paths(outputs)
        return not overflows and _paths_with_nan(outputs) <= _paths_with_nan(on_example)

    def accepts(self, tensors: Tensors) -> bool:
        """Return whether eager runs on this input without an error or a new NaN."""
        try:
            return self.in_domain(self._pair.run_eager(tensors))
        except Exception:
            return False

    def _sample(self, description: Note, tensors: list[torch.Tensor], out_of_range: bool) -> InputSample | None:
        """Return the input's sample, or None if the model rejects the input or the input is outside its domain."""
        try:
            sample = self._pair.evaluate(description, tensors, out_of_range)
        except Exception:
            traceback.print_exc()  # The log shows why the model rejected the input.
            return None
        valid = self.in_domain(sample.eager, out_of_range) and (sample.defined or not self.samples[0].defined)
        return sample if valid else None

    def _accepted_part(self, rejected: Tensors) -> list[torch.Tensor]:
        """Return an input with as many of the `rejected` tensors as the model accepts, trying each in turn.

        In place of a tensor that the model refuses, gentler variations of the example's tensor are tried. The result is
        empty if the model accepts no change at all.
        """
        tensors = list(self._example)
        generator = torch.Generator().manual_seed(len(self.samples))
        for position, (original, limits) in enumerate(zip(self._example, self._limits, strict=True)):
            gentler = (test_inputs.varied(original, variation, limits, generator) for variation in test_inputs.GENTLE)
            for option in itertools.chain([rejected[position]], gentler):
                if not option.equal(original) and self.accepts([*tensors[:position], option, *tensors[position + 1 :]]):
                    tensors[position] = option
                    break
        return [] if all(map(torch.equal, tensors, self._example)) else tensors

    def _unvaried(self, selected: Sequence[InputSample]) -> Iterator[str]:
        """Yield the names of the arguments, or of their fields, that are the same in all samples."""
        arguments = {path: leaf for _, path, leaf in model_inputs.arguments_of(self.workload)}
        names = [name for name, leaf in arguments.items() if isinstance(leaf, torch.Tensor)]
        for position, (name, original, limits) in enumerate(zip(names, self._example, self._limits, strict=True)):
            variants = [shapes.tiled(sample.inputs[position], original.shape) for sample in selected]
            for field in test_inputs.unchanged(original, variants, limits):
                yield name if field is None else f"{name}[..., {field}]"
        yield from (name for name, leaf in arguments.items() if isinstance(leaf, np.ndarray))

    def _int8_problem(self) -> str | None:
        rule = "int8 must be judged on real inputs that did not calibrate it"
        if not self.job.program.has_dataset or not Loader.open(self.job, self.workload).evaluated:
            if preprocess_of(self.workload) is None:
                return f"{rule}; give --data PATH, with at least two different examples."
            return f"{rule}; give --images DIR, with at least two different images."
        if Loader.open(self.job, self.workload).reader.is_guessing(self.workload):
            return (
                "int8 was judged on images whose preprocessing is a guess, so it may be wrong on real inputs; "
                "return a Workload with a preprocess function from a FILE.py, or give --data with prepared tensors."
            )
        return None

    def problem(self, selected: Sequence[InputSample]) -> str | None:
        """Return why these inputs prove too little whatever a backend answers, or None."""
        if self.job.judged_precision == "int8" and (reason := self._int8_problem()):
            return reason
        if len(selected) == 1:
            return "The model rejected every generated input, so only the example was compared."
        if names := list(self._unvaried(selected)):
            return f"No valid input had other values for {', '.join(names)}, so a backend could have them built in."
        return None
