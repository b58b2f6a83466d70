"""Keep large outputs from taking many times their size in memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

BLOCK = 1 << 15  # values, so that a block's temporary arrays stay in the CPU's cache
_LARGE = 4 << 20  # bytes


def blocks(*arrays: ArrayLike, out: NDArray[Any] | None = None) -> Iterator[Any]:
    """The arrays, broadcast together and flattened, a block of each at a time. Those of `out` come last."""
    operands: list[Any] = [*arrays] if out is None else [*arrays, out]
    access: list[Any] = [["readonly"] if place < len(arrays) else ["readwrite"] for place in range(len(operands))]
    with np.nditer(operands, ["external_loop", "buffered", "zerosize_ok"], access, buffersize=BLOCK) as parts:
        yield from parts


def blockwise(
    function: Callable[..., ArrayLike],
    *arrays: ArrayLike,
    dtype: DTypeLike = np.float64,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """`function(*arrays)`, for one that works value by value. The first array gives the shape, and may be `out`."""
    out = np.empty(np.shape(arrays[0]), dtype) if out is None else out
    for *parts, result in blocks(*arrays, out=out):
        result[...] = function(*parts)
    return out


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=_Sized)


class _OnDisk(Mapping[str, Value]):
    """Each value is read anew whenever it is asked for. The file lasts as long as this object."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        descriptor, name = tempfile.mkstemp()
        self._path, self._offsets = Path(name), dict[str, int]()
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            for key, value in values.items():
                self._offsets[key] = file.tell()
                pickle.dump(value, file, protocol=5)

    def __getitem__(self, key: str) -> Value:
        with self._path.open("rb") as file:
            file.seek(self._offsets[key])
            value: Value = pickle.load(file)  # this process wrote it
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)


def kept(values: Mapping[str, Value]) -> Mapping[str, Value]:
    """For outputs that are needed again later: in a temporary file, if they are large."""
    return _OnDisk(values) if sum(value.nbytes for value in values.values()) > _LARGE else values
