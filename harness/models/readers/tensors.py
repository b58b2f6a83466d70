"""Read files of named tensors, which fill the model's inputs directly."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.model_spec import BATCH
from harness.core.workload import Workload
from harness.data import limits, tensor_files
from harness.data.labels import Labels
from harness.models.readers.reader import Source, content_hash
from harness.models.readers.sequences import SequenceReader, shapes_of


class Tensors(SequenceReader):
    """Reads files of tensors. A file holds one example, or several along the batch axis.

    An example is named by its file and its index, so the third example in a.npz is "a.npz[2]".
    """

    noun = "example"
    file_noun = "file of tensors"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        self._stacks = lru_cache(maxsize=1)(self._read)
        self._shapes: dict[str, Shapes] = {}

    def _stack(self, tensor: Tensor, position: int, path: Path) -> Tensor:
        """Rearrange a file's tensor for the input at `position`, so that its first axis indexes the examples.

        The other axes are the input's axes without the batch axis. Only a named axis may differ from the input in size.
        """
        example = self._example[position]
        axis = self._batch_axes[position]
        names = self.source.axes[position]
        stack = None
        extra_axes = tensor.ndim - example.ndim
        if axis is None and extra_axes in (0, 1):
            stack = tensor if extra_axes else tensor[None]
        elif axis is not None and extra_axes in (-1, 0):
            stack = tensor[None] if extra_axes else tensor.movedim(axis, 0)
        elif axis is not None and extra_axes == 1:  # a stack of batches
            stack = tensor.movedim(axis + 1, 1).flatten(0, 1)
        expected_axes = [(name, size) for name, size in zip(names, example.shape, strict=True) if name != BATCH]
        size_pairs = zip(expected_axes, stack.shape[1:], strict=True) if stack is not None else ()
        if (
            stack is None
            or not len(stack)
            or any(not name and size != actual_size for (name, size), actual_size in size_pairs)
        ):
            expected_shape = ", ".join(name or str(size) for name, size in zip(names, example.shape, strict=True))
            raise BadInput(
                f"{self.source.inputs[position]!r} in {path} has the shape {list(tensor.shape)}, but the model takes "
                f"[{expected_shape}]; only an axis with a name may vary, "
                "so name it in a Workload, as in axes={'x': ('batch', 'length')}"
            )
        return stack

    def _read(self, file: str) -> list[Tensor]:
        """Return a stack of the file's examples for each input. An input without a batch axis may share one value."""
        path = self._folder / file
        names = self.source.inputs
        tensors = tensor_files.for_inputs(tensor_files.read(path), names, path)
        stacks = [self._stack(tensor, position, path) for position, tensor in enumerate(tensors)]
        count = max(map(len, stacks))
        for name, stack, axis in zip(names, stacks, self._batch_axes, strict=True):
            if len(stack) != count and (axis is not None or len(stack) > 1):
                raise BadInput(f"{path} has {count:,} examples, but only {len(stack):,} of {name!r}")
        return [stack.expand(count, *stack.shape[1:]) for stack in stacks]

    def _parts(self, name: str) -> Iterator[Tensor]:
        """Yield the named example's tensor for each input, converted to the input's dtype."""
        file, _, index = name.removesuffix("]").rpartition("[")
        for stack, input_name, example in zip(self._stacks(file), self.source.inputs, self._example, strict=True):
            if (part := tensor_files.converted(stack[int(index)], example.dtype)) is None:
                dtypes = (str(tensor.dtype).removeprefix("torch.") for tensor in (stack, example))
                raise BadInput(
                    "{!r} in {} is {}, but the model takes {}".format(input_name, self._folder / file, *dtypes)
                )
            yield part

    def unpadded(self, name: str) -> list[Tensor]:
        parts = zip(self._parts(name), self._batch_axes, strict=True)
        return [part if axis is None else part.unsqueeze(axis) for part, axis in parts]

    def scan(self, remarks: list[str]) -> dict[str, str]:
        hashes: dict[str, str] = {}
        for file in self.source.files:
            count = len(self._stacks(file)[0])
            limits.require_few_examples(
                len(hashes) + count, self._folder / file if self.source.is_one_file else self._folder
            )
            for name in (f"{file}[{index}]" for index in range(count)):
                parts = self.unpadded(name)
                self._shapes[name] = shapes_of(parts)
                content = (part.contiguous().flatten().view(torch.uint8).numpy().tobytes() for part in parts)
                hashes[name] = content_hash(b"".join(content))
        return hashes

    def shapes(self, names: Sequence[str]) -> dict[str, Shapes]:
        """Return the shapes that `scan` saw, so that the files are not read again."""
        return {name: self._shapes[name] for name in names}

    def labels(self, path: Path, names: list[str], is_the_data: bool, roles: Sequence[str]) -> Labels:
        """Read the labels. If `--labels` names the data and the data has no subfolders, its files hold the labels."""
        if not is_the_data or any("/" in file for file in self.source.files):
            return super().labels(path, names, is_the_data, roles)
        by_name: dict[str, str] = {}
        for file in self.source.files:
            content = tensor_files.read(self._folder / file)
            count = len(self._stacks(file)[0])
            values = next((content[name] for name in tensor_files.LABELS if name in content), None)
            if values is None or values.numel() != count:
                raise BadInput(f"{self._folder / file} needs 'label', with one number for each of its {count} examples")
            by_name |= {f"{file}[{index}]": str(value) for index, value in enumerate(values.flatten().tolist())}
        return Labels(path, by_name, noun="label")
