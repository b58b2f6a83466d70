"""The base class of the readers, and the records that they take and return."""

import hashlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.data import imaging, label_tables, labels, tables
from harness.data.labels import Labels
from harness.models import axes as named_axes
from harness.models import inputs
from harness.models.readers import MODALITIES
from harness.models.readers.data_files import DataFiles


class Batch(NamedTuple):
    """The input tensors of one call. For images, it also holds each image's position in the input and original size."""

    tensors: list[Tensor]
    frames: Sequence[imaging.Frame] = ()
    sizes: Sequence[tuple[int, int]] = ()  # each image's width and height


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How examples of their own lengths become a model's inputs. `verify/fitting.py` runs the model to find out."""

    is_fixed: bool = False  # whether the model takes only its example's length, so that its own pipeline pads and cuts
    may_pad: bool | None = None  # whether padding leaves the float model's answer unchanged, or None if that is unknown
    least: Shapes = ()  # the shapes that an example is padded to, with 0 for each axis that `--dim` does not set
    # If examples differ in shape and cannot be padded, a number for each, which is equal for examples of equal shape.
    shape_numbers: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the user's examples are, and which of the model's inputs they fill."""

    modality: str  # a key of `MODALITIES`
    files: list[str]  # paths relative to the data's folder
    is_one_file: bool
    inputs: list[str]  # the names of the model's input tensors
    axes: list[list[str | None]]  # the name of each axis of each input
    fit: Fit = field(default_factory=Fit)


class SavedReading(NamedTuple):
    """The parts of a saved run.py that read its arguments. They may use `preprocess`, `example` and `INPUTS`."""

    code: str  # the start of `predict`, which turns its `argument` into `inputs`, a dict of the inputs by name
    main: str  # the start of `main`, which sets `lines` to what is printed for the command's arguments
    definitions: str = ""  # what stands before `predict`
    parameters: str = "argument"  # those of `predict`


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
    pads = False  # whether examples may be padded, so that an input with "mask" in its name marks padding

    # A saved folder's run.py reads this modality if `preprocess_of` finds a step in the workload.
    saved_modules: Sequence[str]  # the modules of this project that are copied into the saved folder
    saved_packages: Sequence[str] = ()  # the packages that those modules need
    saved_needs_torch = False
    saved_operand: str  # what the script's usage line calls its arguments
    saved_key: str  # the key under which the script prints an argument

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        self.source = source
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
        return {name: content_hash((self._folder / name).read_bytes()) for name in self.source.files}

    def queries(self) -> dict[str, str]:
        """If examples belong together, as a query's passages do, return a hash of what they share, by their names."""
        return {}

    @abstractmethod
    def batch(self, names: Sequence[str]) -> Batch:
        """Return the input tensors for these examples. If they are too few, the last is repeated to fill the batch.

        The names must be one of the `Loader.groups`, since not every two examples can share a batch.
        """

    @staticmethod
    def labels_before_loading(path: Path, files: DataFiles) -> Labels | None:
        """Read the labels, or return None if reading them has to wait until the model is loaded.

        Reading them early means that a bad file is refused before a slow load.
        """
        return None

    def labels(self, path: Path, names: list[str], is_the_data: bool, roles: Sequence[str]) -> Labels:
        """Read the labels of the examples with these names. `is_the_data` says that `--data` also names `path`.

        In a table, the labels are in the column for the first of the `roles` that the table has.
        """
        if is_table(path):
            return label_tables.read(path, names, roles=roles)
        if not path.is_dir():
            raise BadInput(
                f"--labels {path} must be a CSV or JSONL file, or a folder with a subfolder of examples for each class"
            )
        return labels.from_folders(path, self._folder, names)

    @classmethod
    def saved_reading(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> SavedReading:
        """Return the code with which run.py reads its arguments.

        The build takes its main input in any shape from `least` to `most`. The code raises `ValueError` for an argument
        that `fit` does not let it pad or cut to size.
        """
        raise NotImplementedError

    @classmethod
    def _line_for_each_argument(cls) -> str:
        line = f'{{"{cls.saved_key}": argument, **predict(argument)}}'
        return f"lines = ({line} for argument in sys.argv[1:] or sys.exit(__doc__))"


def is_table(path: Path) -> bool:
    return path.suffix.lower() in tables.SUFFIXES and path.is_file()
