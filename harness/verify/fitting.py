"""Decide at which lengths the user's examples run, which of them fit, and which range a build must serve.

An example keeps its own length. It is padded, to `--dim` or within a batch, only if the float model's answer does not
change by that. An example that does not fit is left out, and is never cut.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.model_spec import BATCH, NEW_TOKENS, ModelSpec
from harness.core.tensors.shapes import varying
from harness.models.readers.reader import Fit, Source
from harness.models.readers.sequences import SequenceReader, enclosing
from harness.verify.length_probe import LengthProbe

Item = TypeVar("Item")

_TRIED_SHAPES = 4  # how many shapes between the shortest and the longest are tried before all are taken to run
# If a mask marks the padding, this many examples are tried with and without it. A model without a mask can ignore
# padding by chance, as a maximum over positive values does, so it is tried on every example.
_TRIED_WITH_MASK = 8


@dataclass
class Fitting:
    """The examples that fit, with the shapes at which each runs as a batch of one, and what the user should be told."""

    shapes: dict[str, Shapes]
    fit: Fit = field(default_factory=Fit)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # the names of the other examples, by the reason
    remarks: list[str] = field(default_factory=list)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        for name in list(names):
            self.left_out.setdefault(reason, []).append(name)
            del self.shapes[name]

    def example(self, groups: Sequence[Sequence[str]]) -> Sequence[str]:
        """Return the first batch of median size. This avoids a free axis of length 1, which exporters fix."""
        free_axes = varying(list(set(self.shapes.values())))
        calls = [enclosing([self.shapes[name] for name in group]) for group in groups]
        ordered = sorted(calls, key=_size)
        middle = len(ordered) // 2
        for call in (*ordered[middle:], *reversed(ordered[:middle])):
            if all(shape[axis] > 1 for shape, axes in zip(call, free_axes, strict=True) for axis in axes):
                return groups[calls.index(call)]
        return groups[0]

    def extremes(self, source: Source, batch: int) -> tuple[Shapes, ...]:
        """Return the shapes of the calls in which each free axis is at its shortest and its longest."""
        calls = list(dict.fromkeys(self.shapes.values()))
        chosen = []
        for position, axes in enumerate(varying(calls)):
            for axis in axes:
                lengths = [call[position][axis] for call in calls]
                chosen += [calls[lengths.index(min(lengths))], calls[lengths.index(max(lengths))]]
        return tuple(at_batch(call, source, batch) for call in dict.fromkeys(chosen))


def _size(call: Shapes) -> int:
    return sum(map(math.prod, call))


def at_batch(call: Shapes, source: Source, batch: int) -> Shapes:
    """Return the shapes of this call at another batch size."""
    return tuple(
        tuple(batch if name == BATCH else size for name, size in zip(names, shape, strict=True))
        for names, shape in zip(source.axes, call, strict=True)
    )


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` evenly spaced items, beginning with the first."""
    return list(items[:: math.ceil(len(items) / count) or 1])


def _sizes_asked(spec: ModelSpec, source: Source, example: Shapes) -> Shapes:
    """Return the example's shapes, with 0 for each axis whose size neither `--dim` nor `--size` sets."""

    def is_asked(name: str | None, axis: int, rank: int) -> bool:
        return name in spec.dims or (spec.size is not None and rank == 4 and axis > 0)

    return tuple(
        tuple(size if is_asked(names[axis], axis, len(shape)) else 0 for axis, size in enumerate(shape))
        for names, shape in zip(source.axes, example, strict=True)
    )


def _describe(calls: Iterable[Shapes], source: Source, other: Shapes) -> str:
    """Return words such as "length 4 to 37" for each axis that varies among these calls and `other`."""
    distinct = list(set(calls))
    spans = {}
    for position, axes in enumerate(varying([*distinct, other])):
        for axis in axes:
            lengths = sorted({call[position][axis] for call in distinct})
            name = source.axes[position][axis] or f"axis {axis} of {source.inputs[position]}"
            spans[name] = f"{name} {lengths[0]:,}" + (f" to {lengths[-1]:,}" if lengths[1:] else "")
    return " and ".join(spans.values())


def _exceeds(call: Shapes, asked: Shapes) -> bool:
    pairs = zip(call, asked, strict=True)
    return any(0 < limit < size for shape, limits in pairs for size, limit in zip(shape, limits, strict=True))


def _refused_shapes(reader: SequenceReader, probe: LengthProbe, shapes: Mapping[str, Shapes]) -> set[Shapes]:
    """Return the shapes on which the model fails.

    A model usually takes every length between two limits, so the search works inwards from both ends. If the model
    also fails between them, every shape is tried.
    """
    named = {call: name for name, call in reversed(list(shapes.items()))}
    untried = sorted(named, key=_size)
    refused = set()

    def runs(call: Shapes) -> bool:
        if not all(map(math.prod, call)) or probe.outputs(reader.unpadded(named[call])) is None:
            refused.add(call)
        return call not in refused

    for end in (0, -1):
        while untried and not runs(untried.pop(end)):
            pass
    if not all(map(runs, _spread(untried, _TRIED_SHAPES))):
        for call in untried:
            runs(call)
    return refused


def _may_pad(reader: SequenceReader, probe: LengthProbe, shapes: Mapping[str, Shapes], target: Shapes) -> bool:
    """Return whether the model gives these examples the same answers when they are padded to the `target`."""
    shorter = sorted((name for name in shapes if shapes[name] != target), key=lambda name: _size(shapes[name]))
    if probe.masks(reader.unpadded(shorter[0]), target):
        shorter = _spread(shorter, _TRIED_WITH_MASK)
    return all(probe.ignores_padding(reader.unpadded(name), target, reader.padding) for name in shorter)


def _remarks(fitting: Fitting, reader: SequenceReader, own: Mapping[str, Shapes]) -> list[str]:
    """Return sentences on the lengths at which the examples run."""
    nouns = f"{reader.noun}s"
    remarks = []
    if padded := [name for name, call in fitting.shapes.items() if call != own[name]]:
        target = _describe(fitting.shapes.values(), reader.source, own[padded[0]])
        remarks.append(
            f"{len(padded):,} of the {nouns} are padded to {target}, which does not change the float model's answer."
        )
    if len(calls := set(fitting.shapes.values())) > 1:
        spans = _describe(calls, reader.source, min(calls))
        remarks.append(
            f"The {nouns} keep their own sizes ({spans}), and each backend makes one build for that range; "
            "--dim NAME=SIZE builds for a single size."
        )
        if reader.capacity > 1 and fitting.fit.may_pad:
            remarks.append("A batch is padded to its longest example, which does not change the float model's answer.")
        elif reader.capacity > 1:
            remarks.append(
                f"Padding changes the model's answer, so a batch holds only {nouns} of one size, "
                "and repeats one of them if there are too few."
            )
    return remarks


def find(
    spec: ModelSpec, reader: SequenceReader, probe: LengthProbe, own: Mapping[str, Shapes], example: Shapes
) -> Fitting:
    """Fit the examples, whose `own` shapes differ from those of the model's `example`. Each is a batch of one.

    Raise `BadInput` if no example fits.
    """
    source = reader.source
    asked = _sizes_asked(spec, source, example)
    sizes = [f"--dim {name}={size}" for name, size in spec.dims.items() if name != NEW_TOKENS]
    flag = " ".join(sizes) or "--size"
    fitting = Fitting(dict(own))
    fitting.leave_out((name for name in own if _exceeds(own[name], asked)), f"they are longer than {flag} allows")
    refused = _refused_shapes(reader, probe, fitting.shapes)
    if refused and refused == set(own.values()):
        spans = _describe(refused, source, example)
        raise BadInput(
            f"it cannot run any of the {reader.noun}s, which have {spans}: {probe.error or 'they are empty'}"
        )
    fitting.leave_out((name for name in fitting.shapes if own[name] in refused), "the model fails on their length")

    padded = {name: enclosing([call, asked]) for name, call in fitting.shapes.items()}
    may_pad = None
    if padded != fitting.shapes or (reader.capacity > 1 and len(set(padded.values())) > 1):
        may_pad = _may_pad(reader, probe, fitting.shapes, enclosing(list(padded.values())))
    if may_pad:
        fitting.shapes = padded
    else:
        too_short = (name for name in padded if padded[name] != own[name])
        fitting.leave_out(too_short, f"they are shorter than {flag} asks for, and padding changes the model's answer")
    if not fitting.shapes:
        raise BadInput(
            f"none of the {reader.noun}s, which have {_describe(own.values(), source, example)}, can be used: "
            f"{', or '.join(fitting.left_out)}; without that flag, each runs at its own size"
        )
    numbers = {call: number for number, call in enumerate(dict.fromkeys(fitting.shapes.values()))}
    must_separate = may_pad is False and len(numbers) > 1
    shape_numbers = {name: numbers[call] for name, call in fitting.shapes.items()} if must_separate else {}
    fitting.fit = Fit(may_pad=may_pad, least=asked, shape_numbers=shape_numbers)
    fitting.remarks = _remarks(fitting, reader, own)
    return fitting
