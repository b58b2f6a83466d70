"""What a saved folder needs of a model, whatever the backend. It is kept in the cache, beside the reference."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from harness.core import records

INDEX = "bundle.json"
MODULE = "model.pt"
INTERFACE = "interface.json"


def folder_in(reference: Path) -> Path:
    return reference / "bundle"


@dataclass(frozen=True)
class NamedInput:
    """An entry of interface.json. `position` is its place among the tensors that an artefact takes.

    `shape` is the example's, and the build takes any from `least` to `most`.
    """

    name: str
    dtype: str
    shape: list[int]
    position: int
    least: list[int]
    most: list[int]


@dataclass(frozen=True)
class Generation:
    """Of a model that generates. Each of its graphs has a bundle of its own, in a folder of that name."""

    tokenizer: str  # a Python expression
    forced: list[int | None]  # its first tokens
    end_tokens: list[int]


@dataclass(frozen=True)
class Bundle:
    """`preprocess`, `postprocess` and `output` are Python expressions, which may use the copied `modules`."""

    refusal: str | None = None  # why the model cannot be saved
    module_refusal: str | None = None  # why not for a backend that loads the module itself
    reads: str | None = None  # pictures, texts or sounds, which `preprocess` takes; None for tensors
    preprocess: str | None = None
    guessed: bool = False  # the model came without preprocessing
    postprocess: str | None = None
    output: str = "results"  # the model's nested output, from the flat list `results`
    listed: bool = False  # the model takes a list of pictures, and not a batch
    classifies: bool = False
    pooling: str | None = None  # if it gives embeddings
    normalize: bool = False
    gives_values: bool = False  # its first output is printed as it is
    generation: Generation | None = None
    modules: list[str] = field(default_factory=list)
    inputs: list[NamedInput] = field(default_factory=list)  # in the order of `forward`
    outputs: list[str] = field(default_factory=list)

    @property
    def input_names(self) -> list[str]:
        """In the order in which an artefact takes them."""
        return [one.name for one in sorted(self.inputs, key=lambda one: one.position)]

    @property
    def main_input(self) -> NamedInput:
        """The one that holds the tokens or the sound."""
        return min(self.inputs, key=lambda one: (one.name != "input_ids", one.position))

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / INDEX).write_text(records.dumps(self))

    @staticmethod
    def read(folder: Path) -> "Bundle":
        return records.parse(Bundle, json.loads((folder / INDEX).read_bytes()))
