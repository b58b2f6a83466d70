"""The ExecuTorch backend. It delegates every operator that it can to XNNPACK. The artefact is the program."""

import collections
import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.executorch import runtime
from harness.core.backend import Backend, Deployment, Reproduction, Runnable, Settings

_UNDELEGATED = "outside.json"  # the file that holds the counts from `_undelegated_operators`


def _undelegated_operators(program: Any) -> collections.Counter[str]:
    """Count the program's calls of each operator that XNNPACK did not take."""
    (plan,) = program.executorch_program.execution_plan
    calls = (instruction.instr_args for chain in plan.chains for instruction in chain.instructions)
    names = (plan.operators[call.op_index].name for call in calls if hasattr(call, "op_index"))
    return collections.Counter(name.removeprefix("aten::") for name in names if not name.startswith("executorch_prim"))


class _Runnable(Runnable):
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._function = runtime.function_of(folder / runtime.PROGRAM, settings.threads)
        self._undelegated = json.loads((folder / _UNDELEGATED).read_bytes())

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = list(inputs)

    def __call__(self) -> None:
        self._result = self._function(self._inputs)

    def outputs(self) -> Any:
        return self._result

    def effective(self) -> Mapping[str, Any]:
        return {"threads": runtime.threads_in_use()}

    def note(self) -> str | None:
        if not self._undelegated:
            return None
        listed = ", ".join(f"{name} ×{count}" for name, count in self._undelegated)
        return f"XNNPACK does not take these operators, so they run on portable kernels, often much slower: {listed}."


class ExecuTorch(Backend):
    reads = "exported"
    times_kernels = False

    def version(self) -> str:
        return metadata.version("executorch")

    def packages(self, device: str) -> list[str]:
        return ["executorch"]

    def unavailable(self, device: str) -> str | None:
        if device != "cpu":
            return "XNNPACK runs on the CPU; pass --device cpu."
        return needs.module("executorch", self.packages(device))

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        program = runtime.lowered(torch.export.load(source))
        with (folder / runtime.PROGRAM).open("wb") as file:
            program.write_to_file(file)
        (folder / _UNDELEGATED).write_text(json.dumps(_undelegated_operators(program).most_common()))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(settings, folder)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=self.packages(device))

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            files={"backend.py": Path(runtime.__file__)},
            packages=self.packages(device),
        )
