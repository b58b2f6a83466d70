"""Load a model from a `torch.export` archive (a .pt2 file)."""

import io
from typing import Any, Self

import torch

from harness.core import private_api
from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload


def _unpickle(archive: bytes) -> "Exported":
    return Exported(torch.export.load(io.BytesIO(archive)))


class Exported(torch.nn.Module):
    """Wraps an exported program, because the program's own module can be neither pickled nor put in eval mode."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self._set_program(program)
        self.eval()

    def _set_program(self, program: torch.export.ExportedProgram) -> None:
        self.program = program
        self.network = program.module()
        # Remove the graph's assertions on each tensor's dtype, which would fail when the reference runs in float64.
        for node in self.network.graph.find_nodes(op="call_function", target=private_api.type_assertion_operator()):
            self.network.graph.erase_node(node)
        self.network.recompile()

    def __reduce__(self) -> Any:
        archive = io.BytesIO()
        torch.export.save(self.program, archive)
        return _unpickle, (archive.getvalue(),)

    def to(self, device: Any) -> Self:  # type: ignore[override]
        """Move the tensors to the device, and rewrite the device arguments in the graph to match."""
        from torch.export.passes import move_to_device_pass

        self._set_program(move_to_device_pass(self.program, device))
        return self.eval()

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = False
        return self

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.network(*inputs, **kwargs)


def load(file: str) -> Workload:
    """Return the archive's program as a workload, with the example inputs that were saved in the archive."""
    try:
        with open(file, "rb") as archive:  # noqa: PTH123
            program = torch.export.load(archive)
    except Exception as error:
        raise BadInput(f"it is truncated, or torch.export.save did not write it ({one_line(error)})") from error
    if not program.example_inputs:
        raise BadInput("it was saved without example inputs; load it in a FILE.py whose build() returns some")
    inputs, kwargs = program.example_inputs
    return Workload(module=Exported(program), inputs=inputs, kwargs=kwargs)
