"""Write and read the further inputs with eager's outputs. Only one call is in memory at a time."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from harness.core import records
from harness.core.backend import Shapes
from harness.core.notes import Note
from harness.data.imaging import Frame
from harness.models.readers.reader import Batch
from harness.verify.judge import Outputs
from harness.verify.reference.timing_inputs import raw
from harness.verify.tensors import Array

_INDEX, _ENTRIES, _ARRAYS = "further.json", "further.jsonl", "further.bin"
# Beyond these sizes, the user's examples are not stored. Each backend's worker then reads them and runs eager itself.
_MAX_INPUT_BYTES = 1 << 29
_MAX_OUTPUT_BYTES = 1 << 31


@dataclass(frozen=True, kw_only=True)
class Index:
    """Says what each further input is for. The lists and the range hold the numbers of the inputs."""

    token: str  # a name that no other reference has
    torch_version: str  # the version that computed the outputs
    tolerance: float | None
    generated: list[int] = field(default_factory=list)  # inputs at the example's shapes
    sizes: list[int] = field(default_factory=list)  # inputs at other shapes inside a dynamic range
    draws: list[int] = field(default_factory=list)  # inputs that are kept for the timed calls that are compared
    examples: tuple[int, int] = (0, 0)  # the range of the batches of the user's examples
    mix: list[int] = field(default_factory=list)  # the batches that may be timed, from the smallest to the largest


# An array's offset in the file, NumPy's name for its type, and its shape. With these in the entry, no array needs a
# header, which would take longer to parse than a small model takes to run.
_Place = tuple[int, str, Sequence[int]]


class Entry(NamedTuple):
    """One further input. A list of places is None if the tensors were not stored."""

    number: int
    description: Note
    names: Sequence[str]  # the user's examples in it
    shapes: Shapes
    dtypes: Sequence[str]
    frames: Sequence[Frame]
    sizes: Sequence[tuple[int, int]]
    paths: Sequence[str]
    inputs_at: Sequence[_Place] | None
    outputs_at: Sequence[_Place] | None


class Writer:
    """Appends further inputs to the files in a reference's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._input_bytes = self._output_bytes = 0
        self.count = 0
        for name in (_ENTRIES, _ARRAYS):
            (folder / name).write_bytes(b"")

    @property
    def is_full(self) -> bool:
        """Return whether outputs are no longer stored."""
        return self._output_bytes > _MAX_OUTPUT_BYTES

    def add(
        self, description: Note, batch: Batch, outputs: Outputs | None, names: Sequence[str] = (), timed: bool = False
    ) -> int:
        """Store an input with eager's outputs, as far as there is room, and return the input's number.

        There is always room for the tensors of an input that is `timed`, or that is not one of the user's examples.
        """
        inputs_at = outputs_at = None
        with (self._folder / _ARRAYS).open("ab") as file:
            if timed or not names or self._input_bytes <= _MAX_INPUT_BYTES:
                inputs_at = _append(file, map(raw, batch.tensors))
                self._input_bytes += sum(tensor.nbytes for tensor in batch.tensors)
            if outputs is not None and not self.is_full:
                outputs_at = _append(file, outputs.values())
                self._output_bytes += sum(array.nbytes for array in outputs.values())
        fields = (
            [description.text, description.redacted],
            names,
            [tensor.shape for tensor in batch.tensors],
            [str(tensor.dtype).removeprefix("torch.") for tensor in batch.tensors],
            batch.frames,
            batch.sizes,
            list(outputs or ()),
            inputs_at,
            outputs_at,
        )
        with (self._folder / _ENTRIES).open("a") as entries:
            print(json.dumps(fields), file=entries)
        self.count += 1
        return self.count - 1

    def finish(self, index: Index) -> None:
        (self._folder / _INDEX).write_text(records.dumps(index))


def _append(file: BinaryIO, arrays: Iterable[Array]) -> list[_Place]:
    places: list[_Place] = []
    for array in arrays:
        places.append((file.tell(), array.dtype.str, array.shape))
        file.write(array.tobytes())
    return places


class FurtherInputs:
    """Reads what a `Writer` stored.

    `read_batch` reads the user's examples by their names, and `run_eager` gives eager's outputs. They are called only
    for what was not stored.
    """

    def __init__(
        self,
        folder: Path,
        read_batch: Callable[[Sequence[str]], Batch],
        run_eager: Callable[[Sequence[torch.Tensor]], Outputs],
    ) -> None:
        self._folder = folder
        self._read_batch = read_batch
        self._run_eager = run_eager
        self.index = records.parse(Index, json.loads((folder / _INDEX).read_bytes()))

    @cached_property
    def _lines(self) -> list[bytes]:
        return (self._folder / _ENTRIES).read_bytes().splitlines()

    def entry(self, number: int) -> Entry:
        fields: list[Any] = json.loads(self._lines[number])
        description, names, shapes, dtypes, frames, sizes, *rest = fields
        return Entry(number, Note(*description), names, tuple(map(tuple, shapes)), dtypes, frames, sizes, *rest)

    def _arrays(self, places: Sequence[_Place]) -> list[Array]:
        arrays = [np.empty(shape, dtype) for _, dtype, shape in places]
        with (self._folder / _ARRAYS).open("rb") as file:
            for (offset, _, _), array in zip(places, arrays, strict=True):
                file.seek(offset)
                file.readinto(array.reshape(-1).view(np.uint8).data)
        return arrays

    def batch(self, entry: Entry) -> Batch:
        if entry.inputs_at is None:
            return self._read_batch(entry.names)
        arrays = zip(self._arrays(entry.inputs_at), entry.dtypes, strict=True)
        tensors = [torch.from_numpy(array).view(getattr(torch, dtype)) for array, dtype in arrays]
        return Batch(tensors, entry.frames, entry.sizes)

    def outputs(self, entry: Entry, tensors: Sequence[torch.Tensor]) -> Outputs:
        """Return eager's outputs for this input, whose tensors are given."""
        if entry.outputs_at is None:
            return self._run_eager(tensors)
        return dict(zip(entry.paths, self._arrays(entry.outputs_at), strict=True))
