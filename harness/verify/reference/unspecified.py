"""Find the values of an output that eager itself leaves open, so that no backend is held to them.

They are those that change when PyTorch takes another way that it also allows: padded places, which the fast path of
`nn.TransformerEncoder` zeroes; attention for a row that is wholly masked; memory that is never written; the order of an
unsorted top-k; which of several writes to one place wins; and the signs of eigenvectors and singular vectors.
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
_FILLING = 101  # any type holds it

Change = Callable[[], Any]  # gives the operator's other result


def _masked_rows(mask: Tensor | None, result: Tensor, axis: int = -1) -> Callable[[], Tensor] | None:
    if mask is None or not (rows := mask.isneginf().all(axis, keepdim=True)).any():
        return None
    return lambda: result + rows


def _scatter_reversed(func: Any, given: Arguments) -> Change | None:
    axis, index, source = given["dim"], given["index"], given.get("src")
    if source is None or not index.ndim or given.get("reduce") or index.sort(axis).values.diff(dim=axis).all():
        return None
    source = source[tuple(map(slice, index.shape))]
    return lambda: func(given["self"], axis, index.flip(axis), source.flip(axis))


def _put_reversed(func: Any, given: Arguments) -> Change | None:
    indices = list(given["indices"])
    listed = [one for one in indices if one is not None]
    if given["accumulate"] or not given["values"].ndim or any(one.dtype == torch.bool for one in listed):
        return None
    places = torch.stack([one.flatten() for one in torch.broadcast_tensors(*listed)])
    if not places.numel() or places.unique(dim=1).shape == places.shape:
        return None

    def change() -> Any:
        target = given["self"]
        numbers = torch.arange(target.numel(), device=target.device).view(target.shape)
        written = torch.ops.aten.index.Tensor(numbers, indices)
        values = given["values"].broadcast_to(written.shape).flatten().flip(0)
        return func(target, list(torch.unravel_index(written.flatten().flip(0), target.shape)), values)

    return change


def _other_way(func: Any, given: Arguments, result: Any) -> Change | None:
    """A function that gives another right result of this call. None if it has only one."""
    name = name_of(func)
    if name in _UNWRITTEN and result.numel():
        return lambda: result.fill_(_FILLING)
    if name == "_safe_softmax":
        return _masked_rows(given["self"], result, given["dim"])
    if name.startswith("_scaled_dot_product"):
        rows = _masked_rows(given.get("attn_mask", given.get("attn_bias")), result[0])
        if rows is None:
            return None
        return lambda: (rows(), *result[1:])
    if name == "topk" and not given["sorted"]:
        return lambda: tuple(part.roll(1, given["dim"]) for part in result)
    if name in ("_linalg_eigh", "_linalg_svd"):
        values = 0 if name == "_linalg_eigh" else 1
        return lambda: tuple(part if place == values else -part for place, part in enumerate(result))
    if name == "scatter":
        return _scatter_reversed(func, given)
    return _put_reversed(func, given) if name == "index_put" else None


class Alternatives(Mode):
    """`found` says whether an operator within this could have gone another way. If `taken`, each does."""

    def __init__(self, taken: bool = False) -> None:
        super().__init__()
        self._taken = taken
        self.found = False

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        change = _other_way(func, arguments_of(func, args, kwargs), result)
        self.found |= change is not None or name_of(func) in _FAST_PATHS
        return change() if change and self._taken else result


@contextmanager
def without_fast_paths() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def with_unspecified(expected: ReferenceOutput, other: Array | None, rounding: float) -> ReferenceOutput:
    """Record which values differ by more than `rounding` in `other`, the output with the alternatives taken."""
    if other is None or other.shape != expected.values.shape or np.array_equal(other, expected.values):
        return expected
    changed = np.asarray(distances(ReferenceOutput(expected.values), other) > rounding)
    return replace(expected, unspecified=changed) if changed.any() else expected
