"""Keep a model's arithmetic in float64 where the model's own code asks for a narrower type."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.core import private_api
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode, arguments_of, name_of
from harness.verify.reference import depthwise

_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "exponential")


def _drawn_in_float32(func: Any, args: Any, kwargs: Arguments) -> Tensor:
    """Draw random numbers in float32 and widen them, since the same seed gives other numbers in float64."""
    narrowed = trees.map_tensors(lambda tensor: tensor.float(), args)
    if "dtype" in arguments_of(func, args, kwargs):
        kwargs = kwargs | {"dtype": torch.float32}
    drawn: Tensor = func(*narrowed, **kwargs)
    return args[0].copy_(drawn) if private_api.schema_of(func).is_mutable else drawn.double()


class Float64(Mode):
    """A dispatch mode that leaves out casts to narrower floats, and widens the constants that `Module.double` misses.

    `narrow_types` collects the float types that the model tried to cast to. `overflowed` records whether the model cast
    a float to an integer type that cannot hold it. Runtimes differ in the result of such a cast.
    """

    def __init__(self) -> None:
        super().__init__()
        self.narrow_types: set[torch.dtype] = set()
        self.overflowed = False
        self._cast = private_api.cast_operator()

    def _record_cast(self, values: Tensor, dtype: torch.dtype | None) -> None:
        if dtype in _NARROW_FLOATS and values.dtype == torch.float64:
            self.narrow_types.add(dtype)
        elif values.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
            limits = torch.iinfo(dtype)
            self.overflowed |= not ((values > limits.min - 1.0) & (values < limits.max + 1.0)).all()

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        if func is self._cast:
            self._record_cast(args[0], kwargs.get("dtype"))
        if kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs = kwargs | {"dtype": torch.float64}
        dtypes = {tensor.dtype for tensor in trees.tensors(args)}
        if name_of(func) in _DRAWS and "out" not in kwargs and {kwargs.get("dtype"), *dtypes} <= {None, torch.float64}:
            return _drawn_in_float32(func, args, kwargs)
        mixes_widths = torch.float64 in dtypes and not dtypes.isdisjoint(_NARROW_FLOATS)
        # An operator that writes to an argument keeps its arguments, since a write to a widened copy would be lost.
        if mixes_widths and not private_api.schema_of(func).is_mutable:
            args = trees.map_tensors(lambda leaf: leaf.double() if leaf.dtype in _NARROW_FLOATS else leaf, args)
        if name_of(func) == "convolution" and depthwise.applies(arguments := arguments_of(func, args, kwargs)):
            return depthwise.convolve(arguments)
        return func(*args, **kwargs)


@contextmanager
def float64_by_default() -> Iterator[None]:
    """Make float64 the type of the tensors that a model creates without naming a type."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
