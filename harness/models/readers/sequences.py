"""The base classes of the readers whose examples have lengths of their own: tensors, texts and sounds."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.model_spec import BATCH
from harness.core.workload import Workload
from harness.data import lengths
from harness.models import axes, inputs
from harness.models.readers.reader import Batch, Fit, Reader


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def enclosing(calls: Sequence[Shapes]) -> Shapes:
    """Return the smallest shapes to which the inputs of each of these calls can be padded."""
    return tuple(tuple(map(max, zip(*shapes, strict=True))) for shapes in zip(*calls, strict=True))


def joined(examples: Sequence[Sequence[Tensor]], batch_axes: Sequence[int | None]) -> list[Tensor]:
    """Join batches of one into a batch. An input with no batch axis gets the first example's values."""
    by_input = zip(zip(*examples, strict=True), batch_axes, strict=True)
    return [parts[0].clone() if axis is None else torch.cat(parts, axis) for parts, axis in by_input]


class Padding(NamedTuple):
    """How a model's own pipeline would pad its inputs."""

    values: Mapping[str, float]  # by the input's name; any other input is padded with zeros
    left: bool = False

    def unpadded_part(self, shape: Sequence[int], padded_shape: Sequence[int]) -> tuple[slice, ...]:
        """Return the index of the places in a padded tensor that hold the original tensor, which had this `shape`."""
        sizes = zip(shape, padded_shape, strict=True)
        return tuple(slice(padded - size, None) if self.left else slice(size) for size, padded in sizes)

    def apply(self, tensors: Sequence[Tensor], names: Sequence[str], shapes: Shapes) -> list[Tensor]:
        """Return the input tensors with these names, padded to these shapes."""
        padded_tensors = []
        for tensor, name, shape in zip(tensors, names, shapes, strict=True):
            padded = tensor
            if tensor.shape != shape:
                padded = tensor.new_full(shape, self.values.get(name, 0))
                padded[self.unpadded_part(tensor.shape, shape)] = tensor
            padded_tensors.append(padded)
        return padded_tensors


class SequenceReader(Reader):
    """Reads each example at its own length, and pads it only as far as the source's `Fit` allows."""

    @abstractmethod
    def unpadded(self, name: str) -> list[Tensor]:
        """Return the input tensors of this example at its own length, as a batch of one."""

    @staticmethod
    def padding_of(workload: Workload) -> Padding:
        return Padding({})

    @staticmethod
    def can_fix_length(workload: Workload) -> bool:
        """Return whether the workload's own pipeline can pad and cut examples, for a model with a fixed length."""
        return False

    @cached_property
    def padding(self) -> Padding:
        return self.padding_of(self._workload)

    def shapes(self, names: Sequence[str]) -> dict[str, Shapes]:
        """Return the shapes of each example as a batch of one, by the example's name."""
        return {name: shapes_of(self.unpadded(name)) for name in names}

    def batch(self, names: Sequence[str]) -> Batch:
        examples = list(map(self.unpadded, names))
        shapes = enclosing([*map(shapes_of, examples), *filter(None, [self.source.fit.least])])
        if any(shapes_of(example) != shapes for example in examples):
            if not self.source.fit.may_pad:
                raise ValueError("these examples differ in length, and padding would change the model's answer")
            examples = [self.padding.apply(example, self.source.inputs, shapes) for example in examples]
        return Batch(joined([*examples, *[examples[-1]] * (self.capacity - len(examples))], self._batch_axes))


def _axes_named(name: str | None, input_names: Sequence[str], axis_names: axes.Names) -> dict[str, int]:
    pairs = zip(input_names, axis_names, strict=True)
    return {input_name: names.index(name) for input_name, names in pairs if name and name in names}


class InputAxes(NamedTuple):
    """Where a model takes a text or a sound. The fields are the last arguments of `lengths.as_inputs`."""

    main: str  # the name of the input that holds the tokens or the sound
    length: dict[str, int]  # the axis of the length, by the name of each input that has one
    batch: dict[str, int]

    @staticmethod
    def of(input_names: Sequence[str], axis_names: axes.Names) -> "InputAxes":
        main = axes.main_position(input_names)
        length_name = next((name for name in reversed(axis_names[main]) if name not in (None, BATCH)), None)
        length_axes, batch_axes = (_axes_named(name, input_names, axis_names) for name in (length_name, BATCH))
        return InputAxes(input_names[main], length_axes, batch_axes)


def input_axes(workload: Workload) -> InputAxes:
    return InputAxes.of(inputs.input_names(workload), axes.of(workload, find_batch=False))


class LibraryReader(SequenceReader):
    """Makes the inputs with a function that comes with the model, such as a tokeniser."""

    pads = True
    maker: str  # what messages call that function

    @abstractmethod
    def produce(self, name: str) -> Mapping[str, Any]:
        """Return the arrays that the function makes of this example, by name."""

    @cached_property
    def _axes(self) -> InputAxes:
        return InputAxes.of(self.source.inputs, self.source.axes)

    @property
    def _example_length(self) -> int:
        """Return the number of tokens or samples in the model's own example."""
        return self._example[axes.main_position(self.source.inputs)].shape[-1]

    def unpadded(self, name: str) -> list[Tensor]:
        produced = self.produce(name)
        names = self.source.inputs
        if len(names) > 1 and produced.keys().isdisjoint(names):
            raise BadInput(f"its {self.maker} makes {', '.join(produced)}, but its inputs are {', '.join(names)}")
        arrays = lengths.as_inputs(produced, dict(zip(names, self._example, strict=True)), *self._axes)
        for (input_name, array), example in zip(arrays.items(), self._example, strict=True):
            if array.ndim != example.ndim:
                raise BadInput(
                    f"its {self.maker} gives {input_name!r} the shape {list(array.shape)}, "
                    f"and its example has {list(example.shape)}"
                )
        return list(map(torch.from_numpy, arrays.values()))

    @classmethod
    def _saved_inputs(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit, unit: str) -> str:
        """Return the definition of `as_inputs`, which gives what the function produced a shape that the build takes."""
        main, length_axes, batch_axes = input_axes(workload)
        lines = [
            f"length_axes, batch_axes = {length_axes!a}, {batch_axes!a}",
            f"inputs = lengths.as_inputs(produced, dict(zip(INPUTS, example)), {main!a}, length_axes, batch_axes)",
        ]
        if main in length_axes:
            padding = cls.padding_of(workload)
            span = least[length_axes[main]], most[length_axes[main]]
            options = f"padding={dict(padding.values) if fit.may_pad else None!a}, left={padding.left}"
            lines.append(f"inputs = lengths.fitted(inputs, length_axes, {span}, {unit!a}, {options})")
        if main in batch_axes and (count := least[batch_axes[main]]) > 1:
            lines.append(f"inputs = lengths.repeated(inputs, batch_axes, {count})")
        return "\n    ".join(["def as_inputs(produced):", *lines, "return inputs"])
