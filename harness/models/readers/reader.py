"""The base class of the readers, and the records that they take and return."""

import hashlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.data import imaging, label_tables, labels, tables
from harness.data.labels import Labels
from harness.models import axes as named_axes
from harness.models import inputs
from harness.models.readers import MODALITIES
from harness.models.readers.data_files import DataFiles

# Code for a saved script that does what `Reader._from_library` does, given the library's tensors as `produced`.
SAVED_INPUTS = """\
if len(INPUTS) == 1:
    produced = {INPUTS[0]: produced.get(INPUTS[0], produced.get("input_ids", next(iter(produced.values()))))}
inputs = {
    name: np.asarray(produced.get(name, default), np.asarray(default).dtype) for name, default in zip(INPUTS, example)
}"""


class Batch(NamedTuple):
    """The input tensors of one call. For images, it also holds each image's position in the input and original size."""

    tensors: list[Tensor]
    frames: Sequence[imaging.Frame] = ()
    sizes: Sequence[tuple[int, int]] = ()  # each image's width and height


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the user's examples are, and which of the model's inputs they fill."""

    modality: str  # a key of `MODALITIES`
    files: list[str]  # paths relative to the data's folder
    is_one_file: bool
    inputs: list[str]  # the names of the model's input tensors
    axes: list[list[str | None]]  # the name of each axis of each input


def content_hash(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def class_of(modality: str) -> type["Reader"]:
    """Import and return the reader class for a modality."""
    reader: type[Reader] = pkgutil.resolve_name(MODALITIES[modality].reader)
    return reader


class Reader(ABC):
    """Reads named examples as the input tensors of one call. `capacity` is the number of examples that a call takes."""

    noun: str  # what messages call one example
    file_noun: str  # what messages call one file
    pads = False  # whether examples are padded to one length, so that an input with "mask" in its name marks padding

    # A saved folder's run.py reads this modality if `preprocess_of` finds a step in the workload.
    saved_module: str  # the module of this project that is copied into the saved folder
    saved_packages: Sequence[str] = ()  # the packages that this module needs
    saved_needs_torch = False
    saved_operand: str  # what the script's usage line calls one argument
    saved_key: str  # the key under which the script prints that argument

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        self._source = source
        self._folder = folder
        self._workload = workload
        self._example = inputs.example_of(workload)
        self._batch_axes = named_axes.batch_of(source.axes)
        batched = zip(self._example, self._batch_axes, strict=True)
        self.capacity = next((tensor.shape[axis] for tensor, axis in batched if axis is not None), 1)

    @staticmethod
    def preprocess_of(workload: Workload, may_guess: bool = True) -> Any:
        """Return the workload's preprocessing step for this modality, or None if it has none.

        With `may_guess`, a reader may return a guessed step for a workload that has none.
        """
        return None

    @staticmethod
    def is_guessing(workload: Workload) -> bool:
        """Return whether `preprocess_of` gives a guess, because the model came without its own step."""
        return False

    def scan(self, remarks: list[str]) -> dict[str, str]:
        """Read every example once, and return the hash of each example's content, by the example's name.

        This raises `BadInput` for an example that the model cannot take, and may add sentences to `remarks`.
        """
        return {name: content_hash((self._folder / name).read_bytes()) for name in self._source.files}

    @abstractmethod
    def batch(self, names: Sequence[str]) -> Batch:
        """Return the input tensors for these examples. If they are too few, the last is repeated to fill the batch."""

    @staticmethod
    def labels_before_loading(path: Path, files: DataFiles) -> Labels | None:
        """Read the labels, or return None if reading them has to wait until the model is loaded.

        Reading them early means that a bad file is refused before a slow load.
        """
        return None

    def labels(self, path: Path, names: list[str], is_the_data: bool) -> Labels:
        """Read the labels of the examples with these names. `is_the_data` says that `--data` also names `path`."""
        if is_table(path):
            return label_tables.read(path, names, None)
        if not path.is_dir():
            raise BadInput(
                f"--labels {path} must be a CSV or JSONL file, or a folder with a subfolder of examples for each class"
            )
        return labels.from_folders(path, self._folder, names)

    @staticmethod
    def saved_code(workload: Workload, least: Sequence[int], most: Sequence[int]) -> str:
        """Return the code with which run.py turns its `argument` into `inputs`, a dict of the inputs by name.

        The code may use `preprocess`, `example` and `INPUTS`. The build takes its main input in any shape from `least`
        to `most`.
        """
        raise NotImplementedError

    def _filled(self, names: Sequence[str]) -> list[str]:
        """Return the names, with the last name repeated until they fill a batch."""
        return [*names, *[names[-1]] * (self.capacity - len(names))]

    def _from_library(self, produced: Mapping[str, Any], maker: str) -> Batch:
        """Match the tensors that a tokeniser or a processor has `produced` to the model's inputs, by name.

        An input that is not among them keeps the example's values. If the model has one input, its name may differ.
        """
        names = self._source.inputs
        if produced.keys().isdisjoint(names):
            if len(names) > 1:
                raise BadInput(f"its {maker} makes {', '.join(produced)}, but its inputs are {', '.join(names)}")
            produced = {names[0]: produced.get("input_ids", next(iter(produced.values())))}
        tensors = []
        for name, example in zip(names, self._example, strict=True):
            tensor = torch.as_tensor(produced[name]).to(example.dtype) if name in produced else example
            if tensor.shape != example.shape:
                raise BadInput(f"its {maker} gives {name!r} the shape {list(tensor.shape)}, not {list(example.shape)}")
            tensors.append(tensor)
        return Batch(tensors)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in tables.SUFFIXES and path.is_file()


def saved_batch(example: str, least: Sequence[int]) -> str:
    """Return code for a list that repeats one example as often as the build's smallest batch needs."""
    return f"[{example}] * {least[0]}" if least[0] > 1 else f"[{example}]"
