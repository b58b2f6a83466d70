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

Array = NDArray[Any]

BLOCK = 1 << 15  # values per block, few enough that a block's temporary arrays stay in the CPU's cache
_MAX_BYTES_IN_MEMORY = 4 << 20  # `kept` moves larger outputs to a file


def blocks(*arrays: ArrayLike, out: Array | None = None) -> Iterator[Any]:
    """Broadcast and flatten the arrays, and yield a tuple with one block of each at a time.

    If `out` is given, each tuple ends with a writable block of `out`.
    """
    operands: list[Any] = [*arrays] if out is None else [*arrays, out]
    access: list[Any] = [["readonly"] if position < len(arrays) else ["readwrite"] for position in range(len(operands))]
    with np.nditer(operands, ["external_loop", "buffered", "zerosize_ok"], access, buffersize=BLOCK) as iterator:
        yield from iterator


def blockwise(
    function: Callable[..., ArrayLike],
    *arrays: ArrayLike,
    dtype: DTypeLike = np.float64,
    out: Array | None = None,
) -> Array:
    """Return `function(*arrays)` for an elementwise function, computed one block at a time.

    The result has the shape of the first array. It is written to `out` if that is given, which may be an input too.
    """
    out = np.empty(np.shape(arrays[0]), dtype) if out is None else out
    for *input_blocks, output_block in blocks(*arrays, out=out):
        output_block[...] = function(*input_blocks)
    return out


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=_Sized)


class _OnDisk(Mapping[str, Value]):
    """A mapping that reads each value from a temporary file on every access. The file is deleted with this object."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        descriptor, name = tempfile.mkstemp()
        self._path = Path(name)
        self._offsets: dict[str, int] = {}
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            for key, value in values.items():
                self._offsets[key] = file.tell()
                pickle.dump(value, file, protocol=5)

    def __getitem__(self, key: str) -> Value:
        with self._path.open("rb") as file:
            file.seek(self._offsets[key])
            value: Value = pickle.load(file)  # safe to unpickle, since this process wrote the file
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)


def kept(values: Mapping[str, Value]) -> Mapping[str, Value]:
    """Return a mapping that holds these outputs for later use. Large outputs are moved to a temporary file."""
    return _OnDisk(values) if sum(value.nbytes for value in values.values()) > _MAX_BYTES_IN_MEMORY else values
