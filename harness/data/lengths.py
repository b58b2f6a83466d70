"""Fit a text or a sound, at its own length, to a model's inputs. A saved model gets a copy of this file."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Axes = Mapping[str, int]  # the index of one axis, such as the length's, by the name of each input that has that axis


def _resized(values: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Return the values at another size along an axis. Positions go on counting, and other values are repeated."""
    may_count = size and values.dtype.kind == "i" and values.shape[axis] > 1
    if may_count and np.all(values.take(1, axis) == values.take(0, axis) + 1):
        return np.asarray(np.stack([values.take(0, axis) + step for step in range(size)], axis))
    return np.asarray(values.take(np.arange(size) % values.shape[axis], axis))


def as_inputs(
    produced: Mapping[str, Any], example: Mapping[str, Any], main: str, axes: Axes, batch_axes: Axes
) -> Arrays:
    """Match what a tokeniser or a processor `produced` for one text or sound to the inputs, as a batch of one.

    An input that was not produced gets the values of the model's `example`, at the length of the `main` input. If the
    model has only one input, its name need not match.
    """
    if produced.keys().isdisjoint(example):
        produced = {main: produced.get("input_ids", next(iter(produced.values())))}
    inputs = {}
    for name, default in example.items():
        values = np.asarray(produced.get(name, default), np.asarray(default).dtype)
        if name not in produced and name in batch_axes:
            values = values.take([0], batch_axes[name])
        if name not in produced and name in axes and main in produced:
            values = _resized(values, axes[name], np.shape(produced[main])[axes[main]])
        inputs[name] = values
    return inputs


def repeated(inputs: Arrays, batch_axes: Axes, count: int) -> Arrays:
    """Return a batch that holds `count` copies of this batch of one."""
    return inputs | {name: inputs[name].repeat(count, axis) for name, axis in batch_axes.items() if name in inputs}


def report_cut(length: int, most: int, unit: str) -> None:
    """Print a warning if a text or a sound is longer than the most that the model itself takes."""
    if length > most:
        print(f"Warning: the model itself takes {most:,} {unit}, so {length - most:,} were cut off.", file=sys.stderr)


def fitted(
    inputs: Arrays, axes: Axes, span: Sequence[int], unit: str, padding: Mapping[str, float] | None, left: bool
) -> Arrays:
    """Return the inputs at a length within `span`, which holds the least and the most that the build takes.

    Shorter inputs are padded with the values in `padding`, which is None if padding would change the model's answer.
    Inputs that cannot be made to fit raise `ValueError`.
    """
    least, most = span
    length = next(inputs[name].shape[axis] for name, axis in axes.items())
    if length > most or (length < least and padding is None):
        taken = f"{least:,} to {most:,}" if least < most else f"{most:,}"
        cause = "Cutting it" if length > most else "Padding it"
        raise ValueError(
            f"The input has {length:,} {unit}, and this build takes {taken}. {cause} could change the model's answer, "
            "so save a build for more lengths: give torchderby such examples with --data, or use --dim and --dynamic."
        )
    padded = {}
    for name, axis in axes.items():
        widths = [(0, 0)] * inputs[name].ndim
        missing = max(least - length, 0)
        widths[axis] = (missing, 0) if left else (0, missing)
        padded[name] = np.pad(inputs[name], widths, constant_values=(padding or {}).get(name, 0))
    return inputs | padded
