"""Write and read a model's reference on disk: its test inputs, their right answers, and their error budgets."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from harness.core import records
from harness.core.notes import Note
from harness.core.tensors import trees
from harness.verify.tensors import ReferenceOutput

_PARTS = [field.name for field in fields(ReferenceOutput)]

Extra = TypeVar("Extra")


@dataclass(frozen=True)
class Reference:
    """The content of reference.json, with access to the tensors that are stored beside it.

    `descriptions`, `paths` and `budgets` have an entry for each input. `input_problem` and `output_problem` say why
    agreement would prove too little, which makes a row unverified.

    The answers of a `stateful` model hold only for these inputs in this order, from a fresh copy. Timed calls start
    from the input at index `timed_input`, and change the tensors at `timed_positions`. With `timed_gently`, they only
    rescale floats.
    """

    folder: Path
    descriptions: list[Note]  # how a reason names each input, as in "On the example"
    paths: list[list[str]]
    budgets: list[dict[str, float]]
    input_problem: str | None
    output_problem: Note | None
    stateful: bool
    notes: list[Note]
    timed_input: int
    timed_positions: list[int]
    timed_gently: bool
    weak_outputs: Sequence[str] = ()  # the paths of the outputs that depend too little on the input
    comparator: str = "values"  # a key of `Program.comparators`
    places: list[int] | None = None  # the positions of the outputs to judge, if a backend does not return them all

    @property
    def unverified_reason(self) -> Note | None:
        return Note(self.input_problem) if self.input_problem else self.output_problem

    def shared_budgets(self) -> dict[str, float]:
        """Return the error budget that each output has on every input."""
        paths = dict.fromkeys(path for budgets in self.budgets for path in budgets)
        return {path: min(budgets[path] for budgets in self.budgets if path in budgets) for path in paths}

    @staticmethod
    def read(folder: Path) -> "Reference":
        return records.parse(Reference, json.loads((folder / "reference.json").read_bytes()) | {"folder": folder})

    def write(self) -> None:
        stored_fields = {name: value for name, value in vars(self).items() if name != "folder"}
        (self.folder / "reference.json").write_text(records.dumps(stored_fields))

    def save_tensors(self, inputs: list[list[torch.Tensor]], answers: list[Mapping[str, ReferenceOutput]]) -> None:
        for index, (tensors, answer) in enumerate(zip(inputs, answers, strict=True)):
            torch.save(tensors, self.folder / f"inputs{index}.pt")
            arrays = {
                f"{part}{place}": array
                for place, output in enumerate(answer.values())
                for part in _PARTS
                if (array := getattr(output, part)) is not None
            }
            np.savez(self.folder / f"answer{index}.npz", allow_pickle=False, **arrays)

    def save_extra(self, name: str, extra: Any) -> None:
        """Store a dataclass for a comparator. Its fields are arrays, numbers, strings, or plain containers of them."""
        tensors = trees.map_leaves(
            lambda _, leaf: torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, vars(extra)
        )
        torch.save(tensors, self.folder / f"{name}.pt")

    def load_extra(self, name: str, record_class: type[Extra]) -> Extra:
        tensors = torch.load(self.folder / f"{name}.pt", weights_only=True)
        return record_class(**trees.map_tensors(torch.Tensor.numpy, tensors))

    def inputs(self, index: int) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = torch.load(self.folder / f"inputs{index}.pt", weights_only=True)
        return tensors

    def inputs_at_timed_shapes(self) -> Iterator[list[torch.Tensor]]:
        """Yield each input that has the shapes of the input that timed calls start from."""
        wanted = [tensor.shape for tensor in self.inputs(self.timed_input)]
        calls = map(self.inputs, range(len(self.descriptions)))
        return (tensors for tensors in calls if [tensor.shape for tensor in tensors] == wanted)

    def judged_paths(self, index: int) -> list[str]:
        return [path for place, path in enumerate(self.paths[index]) if self.places is None or place in self.places]

    def answer(self, index: int) -> dict[str, ReferenceOutput]:
        """Return the right outputs for this input, by path."""
        answer = {}
        with np.load(self.folder / f"answer{index}.npz") as file:
            places = {path: place for place, path in enumerate(self.paths[index])}
            for path in self.judged_paths(index):
                parts: dict[str, Any] = {part: file.get(f"{part}{places[path]}") for part in _PARTS}
                parts["axis"] = int(parts["axis"])
                answer[path] = ReferenceOutput(**parts)
        return answer
