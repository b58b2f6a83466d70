"""One reader for each kind of data. Each turns the names of some examples into the input tensors of one call."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.core.errors import BadInput, one_line
from harness.core.model_spec import BATCH
from harness.core.workload import Workload
from harness.data import pictures, sounds, tables, tensor_files, texts
from harness.models import axes as named_axes
from harness.models import inputs


class Batch(NamedTuple):
    """Only pictures have `frames`, and `sizes` with each one's width and height."""

    tensors: list[Tensor]
    frames: Sequence[pictures.Frame] = ()
    sizes: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the examples are, and the names of the inputs that they fill. `files` are paths from the data's folder."""

    kind: str
    files: list[str]
    is_one_file: bool
    inputs: list[str]
    axes: list[list[str | None]]


def _hash(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def _fitted(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut, or padded with zeros, at the end of each axis."""
    fitted, shared = tensor.new_zeros(shape), tuple(slice(min(pair)) for pair in zip(tensor.shape, shape, strict=True))
    fitted[shared] = tensor[shared]
    return fitted


class Reader(ABC):
    """`capacity` is the number of examples in one call."""

    noun: str

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        self._source, self._folder, self._workload = source, folder, workload
        self._example = inputs.example_of(workload)
        self._batch_axes = named_axes.batch_of(source.axes)
        sizes = zip(self._example, self._batch_axes, strict=True)
        self.capacity = next((tensor.shape[axis] for tensor, axis in sizes if axis is not None), 1)

    def scan(self, remarks: list[str]) -> dict[str, str]:
        """A hash of each example, by its name. It raises `BadInput` for one that the model cannot take."""
        return {name: _hash((self._folder / name).read_bytes()) for name in self._source.files}

    @abstractmethod
    def batch(self, names: Sequence[str]) -> Batch:
        """The last example fills a batch that is short."""

    def _filled(self, names: Sequence[str]) -> list[str]:
        return [*names, *[names[-1]] * (self.capacity - len(names))]

    def _from_library(self, made: Mapping[str, Any], maker: str) -> Batch:
        """An input that is not among those `made` keeps the example's values. A single one needs no name."""
        names = self._source.inputs
        if made.keys().isdisjoint(names) and len(names) > 1:
            raise BadInput(f"its {maker} makes {', '.join(made)}, and its inputs are {', '.join(names)}")
        given = made if made.keys() & set(names) else {names[0]: made.get("input_ids", next(iter(made.values())))}
        tensors = []
        for name, example in zip(names, self._example, strict=True):
            tensor = torch.as_tensor(given[name]).to(example.dtype) if name in given else example
            if tensor.shape != example.shape:
                raise BadInput(f"its {maker} makes {name!r} as {list(tensor.shape)}, not {list(example.shape)}")
            tensors.append(tensor)
        return Batch(tensors)


class Pictures(Reader):
    noun = "picture"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if (preprocess := inputs.preprocess_of(workload)) is None:
            raise BadInput(
                "its first input is no batch or list of RGB pictures; "
                "for --images, return a Workload with a preprocess function from a FILE.py"
            )
        self._preprocess, self._listed = preprocess, inputs.is_listed(workload)
        self.capacity = pictures.capacity(self._example, self._listed)

    def batch(self, names: Sequence[str]) -> Batch:
        sizes: list[tuple[int, int]] = []

        def read(name: str) -> Any:
            sizes.append((picture := pictures.read(self._folder / name)).size)
            return picture

        return Batch(*pictures.prepare(map(read, names), self._preprocess, self._example, self._listed), sizes)


class Texts(Reader):
    """A .txt file in a folder is one text. One that is given by itself has a text on each line."""

    noun = "text"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if workload.tokenizer is None:
            raise BadInput("it has no tokeniser for texts; return a Workload with a tokenizer from a FILE.py")
        self._tokenizer = workload.tokenizer
        self._length = self._example[source.inputs.index("input_ids") if "input_ids" in source.inputs else 0].shape[-1]

    @cached_property
    def texts(self) -> dict[str, str]:
        files = self._source.files
        if self._source.is_one_file:
            return tables.texts(self._folder / files[0])
        found: dict[str, str] = {}
        for file in files:
            if not file.lower().endswith(".txt"):
                found |= {f"{file}, {line}": text for line, text in tables.texts(self._folder / file).items()}
            elif text := "\n".join(tables.lines(self._folder / file).values()):
                found[file] = text
        return found

    def scan(self, remarks: list[str]) -> dict[str, str]:
        options = {"truncation": True, "max_length": self._length + 1}
        cut = sum(
            len(self._tokenizer([text], **options)["input_ids"][0]) > self._length for text in self.texts.values()
        )
        remark = f"The {len(self.texts):,} texts are padded to {self._length} tokens"
        remarks.append(remark + (f", and {cut:,} longer ones are cut." if cut else "."))
        return {name: _hash(text.encode(errors="replace")) for name, text in self.texts.items()}

    def batch(self, names: Sequence[str]) -> Batch:
        chosen = [self.texts[name] for name in self._filled(names)]
        return self._from_library(texts.tokenised(self._tokenizer, chosen, self._length, self._length), "tokeniser")


class Sounds(Reader):
    noun = "recording"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if workload.processor is None:
            raise BadInput("it has no processor for sound; return a Workload with a processor from a FILE.py")
        self._processor, first = workload.processor, self._example[0]
        self._lengths = (first.shape[1], first.shape[1]) if first.ndim == 2 else None

    def _read(self, name: str) -> Any:
        try:
            return sounds.read(self._folder / name, self._processor.sampling_rate)
        except ModuleNotFoundError as error:
            raise BadInput("reading sound needs soundfile; install torchderby's 'hf' extra") from error
        except (RuntimeError, ValueError) as error:
            raise BadInput(f"cannot read {self._folder / name}: {one_line(error)}; replace or remove it") from error

    def scan(self, remarks: list[str]) -> dict[str, str]:
        lengths = [len(self._read(name)) for name in self._source.files]
        if self._lengths and (cut := sum(length > self._lengths[1] for length in lengths)):
            remarks.append(f"{cut:,} recordings are cut to {self._lengths[1]:,} samples; --dim length=N sets that.")
        return super().scan(remarks)

    def batch(self, names: Sequence[str]) -> Batch:
        waves = list(map(self._read, self._filled(names)))
        return self._from_library(sounds.processed(self._processor, waves, self._lengths), "processor")


class Tensors(Reader):
    """A file holds one example, or several along the batch's axis. The third of a.npz is named "a.npz[2]"."""

    noun = "example"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        self._stacks = lru_cache(maxsize=1)(self._read)

    def _stack(self, tensor: Tensor, position: int, path: Path) -> Tensor:
        """With the examples along a first axis, each in the input's shape without its batch."""
        example, axis, names = self._example[position], self._batch_axes[position], self._source.axes[position]
        stack, extra = None, tensor.ndim - example.ndim
        if axis is None and extra in (0, 1):
            stack = tensor if extra else tensor[None]
        elif axis is not None and extra in (-1, 0):
            stack = tensor[None] if extra else tensor.movedim(axis, 0)
        elif axis is not None and extra == 1:  # a stack of batches
            stack = tensor.movedim(axis + 1, 1).flatten(0, 1)
        wanted = [(name, size) for name, size in zip(names, example.shape, strict=True) if name != BATCH]
        sides = zip(wanted, stack.shape[1:], strict=True) if stack is not None else ()
        if stack is None or not len(stack) or any(not name and size != side for (name, size), side in sides):
            taken = ", ".join(name or str(size) for name, size in zip(names, example.shape, strict=True))
            raise BadInput(
                f"{self._source.inputs[position]!r} in {path} has the shape {list(tensor.shape)}, and the model takes "
                f"[{taken}]; only an axis with a name may vary"
            )
        return stack

    def _read(self, file: str) -> list[Tensor]:
        path, names = self._folder / file, self._source.inputs
        tensors = tensor_files.for_inputs(tensor_files.read(path), names, path)
        stacks = [self._stack(tensor, position, path) for position, tensor in enumerate(tensors)]
        count = max(map(len, stacks))
        for name, stack, axis in zip(names, stacks, self._batch_axes, strict=True):
            if len(stack) != count and (axis is not None or len(stack) > 1):
                raise BadInput(f"{path} has {count:,} examples, but only {len(stack):,} of {name!r}")
        return [stack.expand(count, *stack.shape[1:]) for stack in stacks]

    def _parts(self, name: str) -> Iterator[Tensor]:
        """The example's share of each input, in the input's type."""
        file, _, index = name.removesuffix("]").rpartition("[")
        for stack, own, example in zip(self._stacks(file), self._source.inputs, self._example, strict=True):
            if (part := tensor_files.converted(stack[int(index)], example.dtype)) is None:
                kinds = (str(one.dtype).removeprefix("torch.") for one in (stack, example))
                raise BadInput("{!r} in {} is {}, and the model takes {}".format(own, self._folder / file, *kinds))
            yield part

    def scan(self, remarks: list[str]) -> dict[str, str]:
        names = (f"{file}[{index}]" for file in self._source.files for index in range(len(self._stacks(file)[0])))
        hashes, refitted = {}, 0
        for name in names:
            parts = list(self._parts(name))
            refitted += any(part.shape != self._shape_of(position) for position, part in enumerate(parts))
            content = (part.contiguous().flatten().view(torch.uint8).numpy().tobytes() for part in parts)
            hashes[name] = _hash(b"".join(content))
        if refitted:
            remarks.append(
                f"{refitted:,} of {len(hashes):,} examples are cut, or padded with zeros, along a named axis."
            )
        return hashes

    def _shape_of(self, position: int) -> tuple[int, ...]:
        """Of one example's share of this input."""
        return tuple(
            size for axis, size in enumerate(self._example[position].shape) if axis != self._batch_axes[position]
        )

    def batch(self, names: Sequence[str]) -> Batch:
        """An input without a batch has the first example's values."""
        by_input = zip(*(list(self._parts(name)) for name in self._filled(names)), strict=True)
        tensors = []
        for position, (parts, axis) in enumerate(zip(by_input, self._batch_axes, strict=True)):
            fitted = [_fitted(part, self._shape_of(position)) for part in parts]
            tensors.append(fitted[0] if axis is None else torch.stack(fitted, axis))
        return Batch(tensors)

    def labels(self) -> dict[str, str]:
        """From each file's array of that name."""
        found: dict[str, str] = {}
        for file in self._source.files:
            content, count = tensor_files.read(self._folder / file), len(self._stacks(file)[0])
            given = next((content[name] for name in tensor_files.LABELS if name in content), None)
            if given is None or given.numel() != count:
                raise BadInput(f"{self._folder / file} needs 'label', with one number for each of its {count} examples")
            found |= {f"{file}[{index}]": str(value) for index, value in enumerate(given.flatten().tolist())}
        return found


READERS: dict[str, type[Reader]] = {"pictures": Pictures, "texts": Texts, "sounds": Sounds, "tensors": Tensors}
