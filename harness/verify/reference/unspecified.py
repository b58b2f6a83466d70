"""Find the values of an output that PyTorch does not specify, so that they are left out of the comparison.

The reference runs again, and each operator that has another valid result returns that result. The output values that
change are unspecified. This covers:

- padded positions, which the fast path of `nn.TransformerEncoder` sets to zero;
- attention for a row that is wholly masked;
- memory that is never written;
- the order of an unsorted top-k;
- which of several writes to the same element wins;
- the signs of eigenvectors and singular vectors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.tensors.dispatch import Arguments, Mode, arguments_of, name_of
from harness.verify.tensors import Array, ReferenceOutput, distances

_FAST_PATHS = {"_nested_tensor_from_mask", "_transformer_encoder_layer_fwd", "_native_multi_head_attention"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILL_VALUE = 101  # written to uninitialised memory; it is small enough for every dtype

Alternative = Callable[[], Any]  # computes another valid result of an operator call


def _masked_rows(mask: Tensor | None, result: Tensor, axis: int = -1) -> Callable[[], Tensor] | None:
    """Return an alternative that adds 1 to the result's wholly masked rows, or None if there is no such row."""
    if mask is None or not (rows := mask.isneginf().all(axis, keepdim=True)).any():
        return None
    return lambda: result + rows


def _scatter_reversed(func: Any, arguments: Arguments) -> Alternative | None:
    """Return an alternative that does a scatter's writes in reverse order, or None if the order cannot matter."""
    axis = arguments["dim"]
    index = arguments["index"]
    source = arguments.get("src")
    if source is None or not index.ndim or arguments.get("reduce") or index.sort(axis).values.diff(dim=axis).all():
        return None
    source = source[tuple(map(slice, index.shape))]
    return lambda: func(arguments["self"], axis, index.flip(axis), source.flip(axis))


def _put_reversed(func: Any, arguments: Arguments) -> Alternative | None:
    """Return an alternative that does an `index_put`'s writes in reverse order, or None if the order cannot matter."""
    indices = list(arguments["indices"])
    index_tensors = [index for index in indices if index is not None]
    if (
        arguments["accumulate"]
        or not arguments["values"].ndim
        or any(index.dtype == torch.bool for index in index_tensors)
    ):
        return None
    coordinates = torch.stack([index.flatten() for index in torch.broadcast_tensors(*index_tensors)])
    if not coordinates.numel() or coordinates.unique(dim=1).shape == coordinates.shape:
        return None

    def put_in_reverse() -> Any:
        target = arguments["self"]
        flat_positions = torch.arange(target.numel(), device=target.device).view(target.shape)
        written = torch.ops.aten.index.Tensor(flat_positions, indices)
        values = arguments["values"].broadcast_to(written.shape).flatten().flip(0)
        return func(target, list(torch.unravel_index(written.flatten().flip(0), target.shape)), values)

    return put_in_reverse


def _alternative_to(func: Any, arguments: Arguments, result: Any) -> Alternative | None:
    """Return a function that computes another valid result of this call, or None if the result is fully specified."""
    name = name_of(func)
    if name in _UNWRITTEN and result.numel():
        return lambda: result.fill_(_FILL_VALUE)
    if name == "_safe_softmax":
        return _masked_rows(arguments["self"], result, arguments["dim"])
    if name.startswith("_scaled_dot_product"):
        changed_result = _masked_rows(arguments.get("attn_mask", arguments.get("attn_bias")), result[0])
        if changed_result is None:
            return None
        return lambda: (changed_result(), *result[1:])
    if name == "topk" and not arguments["sorted"]:
        return lambda: tuple(part.roll(1, arguments["dim"]) for part in result)
    if name in ("_linalg_eigh", "_linalg_svd"):
        values_position = 0 if name == "_linalg_eigh" else 1
        return lambda: tuple(part if position == values_position else -part for position, part in enumerate(result))
    if name == "scatter":
        return _scatter_reversed(func, arguments)
    return _put_reversed(func, arguments) if name == "index_put" else None


class Alternatives(Mode):
    """A dispatch mode that looks for operator calls which have more than one valid result.

    `found` records whether such a call ran. If `taken` is true, each such call returns its alternative result.
    """

    def __init__(self, taken: bool = False) -> None:
        super().__init__()
        self._taken = taken
        self.has_alternative = False

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        alternative = _alternative_to(func, arguments_of(func, args, kwargs), result)
        self.has_alternative |= alternative is not None or name_of(func) in _FAST_PATHS
        return alternative() if alternative and self._taken else result


@contextmanager
def without_fast_paths() -> Iterator[None]:
    """Turn off the fused fast paths of `nn.TransformerEncoder` and `nn.MultiheadAttention`."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def with_unspecified(expected: ReferenceOutput, alternative: Array | None, rounding: float) -> ReferenceOutput:
    """Return `expected`, with the values marked as unspecified whose distance from `alternative` exceeds `rounding`.

    `alternative` is the same output from a run in which every operator returned its alternative result.
    """
    if (
        alternative is None
        or alternative.shape != expected.values.shape
        or np.array_equal(alternative, expected.values)
    ):
        return expected
    changed = np.asarray(distances(ReferenceOutput(expected.values), alternative) > rounding)
    return replace(expected, unspecified=changed) if changed.any() else expected
