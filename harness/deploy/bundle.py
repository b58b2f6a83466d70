"""Describe a model's bundle, which holds the files of a saved folder that are the same for every backend.

The bundle is kept in the cache, beside the reference.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from harness.core import records

INDEX = "bundle.json"
MODULE = "model.pt"
INTERFACE = "interface.json"
# A bundle has its example and its script in two forms, and a saved folder gets the form that suits its backend.
TORCH_EXAMPLE, NUMPY_EXAMPLE = "example.pt", "example.npz"
TORCH_SCRIPT, NUMPY_SCRIPT = "run_with_torch.py", "run_with_numpy.py"


def folder_in(reference: Path) -> Path:
    return reference / "bundle"


@dataclass(frozen=True)
class NamedInput:
    """An input's entry in interface.json. `position` is the input's place among the tensors that an artefact takes.

    `shape` is the shape of the example. The build accepts any shape from `least` to `most` that meets its conditions.
    """

    name: str
    dtype: str
    shape: list[int]
    position: int
    least: list[int]
    most: list[int]


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """The index of a bundle's folder, which also holds the script, its steps and the model's example."""

    program: str | None = None  # the kind of workload; None in the bundle of a single graph in `graphs`
    refusal: str | None = None  # why the model cannot be saved
    module_refusal: str | None = None  # why the model cannot be saved for a backend that loads the pickled module
    operand: str | None = None  # the word for an argument in the script's usage line; None for files of tensors
    needs_torch: bool = False  # whether the script needs torch even if the backend does not
    packages: list[str] = field(default_factory=list)  # the packages that the script needs to read its arguments
    graphs: list[str] = field(default_factory=list)  # for a model of several graphs, the subfolder of each bundle
    inputs: list[NamedInput] = field(default_factory=list)  # in the order of the model's `forward`
    outputs: list[str] = field(default_factory=list)
    excerpts: list[str] = field(default_factory=list)  # bytes of the user's data, in hex, that no saved file may hold

    @property
    def input_names(self) -> list[str]:
        """Return the names of the inputs, in the order in which an artefact takes them."""
        return [entry.name for entry in sorted(self.inputs, key=lambda entry: entry.position)]

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / INDEX).write_text(records.dumps(self))

    @staticmethod
    def read(folder: Path) -> "Bundle":
        return records.parse(Bundle, json.loads((folder / INDEX).read_bytes()))
