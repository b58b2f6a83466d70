"""The right answers for one model, and how far from them a backend may lie."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from harness.verify.tensors import Expected


@dataclass(frozen=True)
class Reference:
    """`doubt` says why agreement would prove nothing. If not even `binding`, disagreement proves nothing either."""

    folder: Path
    occasions: list[str]
    paths: list[list[str]]
    axes: list[list[int]]
    budgets: dict[str, float]
    doubt: str | None
    binding: bool
    notes: list[str]

    @staticmethod
    def read(folder: Path) -> "Reference":
        return Reference(folder, **json.loads((folder / "reference.json").read_bytes()))

    def write(self, inputs: list[list[torch.Tensor]], answers: list[dict[str, Expected]]) -> None:
        for index, (tensors, answer) in enumerate(zip(inputs, answers, strict=True)):
            torch.save(tensors, self.folder / f"inputs{index}.pt")
            arrays = {
                f"{part}{n}": array
                for n, wanted in enumerate(answer.values())
                for part in ("values", "ranked", "slack")
                if (array := getattr(wanted, part)) is not None
            }
            np.savez(self.folder / f"answer{index}.npz", allow_pickle=False, **arrays)
        fields = {name: value for name, value in vars(self).items() if name != "folder"}
        (self.folder / "reference.json").write_text(json.dumps(fields))

    def inputs(self, index: int) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = torch.load(self.folder / f"inputs{index}.pt", weights_only=True)
        return tensors

    def answer(self, index: int) -> dict[str, Expected]:
        with np.load(self.folder / f"answer{index}.npz") as file:
            return {
                path: Expected(file[f"values{n}"], file.get(f"ranked{n}"), axis, file.get(f"slack{n}"))
                for n, (path, axis) in enumerate(zip(self.paths[index], self.axes[index], strict=True))
            }
