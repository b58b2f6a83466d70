"""The Core ML backends, which check that a model converts. They do not run the package, because only macOS can."""

from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.export.files import Flat
from harness.core.backend import Backend, Form, Reproduction, Runnable, Settings
from harness.core.tensors import trees

_DEFAULT_TARGET = "iOS17"


class CoreMl(Backend):
    """Converts a `torch.export` archive to a Core ML package."""

    reads: Form = "exported"
    runs = False
    times_kernels = False

    def version(self) -> str:
        return metadata.version("coremltools")

    def packages(self, device: str) -> list[str]:
        return ["coremltools"]

    def unavailable(self, device: str) -> str | None:
        if device != "cpu":
            return "Core ML converts from the CPU; pass --device cpu."
        return needs.module("coremltools", self.packages(device))

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return None if precision in ("fp32", "fp16") else "Core ML's programs are in fp32 or fp16."

    def refuses(self, option: str, value: Any) -> str | None:
        return needs.option(option, value, {"target": str})

    def note(self, device: str) -> str | None:
        return "It was converted, not run, so its answers are unchecked."

    def _program(self, source: Any) -> tuple[Any, dict[str, Any]]:
        """Return the model in a form that `coremltools.convert` takes, and the extra keywords that the form needs."""
        return torch.export.load(source).run_decompositions({}), {}  # coremltools refuses the training dialect.

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        import coremltools

        target = settings.options.get("target", _DEFAULT_TARGET)
        if target not in (targets := coremltools.target.__members__):
            raise ValueError(f"coreml.target is {target!r}, and must be one of {', '.join(targets)}")
        program, keywords = self._program(source)
        model = coremltools.convert(
            program,
            **keywords,
            convert_to="mlprogram",
            minimum_deployment_target=targets[target],
            compute_precision=coremltools.precision.FLOAT32,  # FLOAT32 keeps the program's own types.
            skip_model_load=True,
        )
        model.save(str(folder / "model.mlpackage"))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        raise RuntimeError("the Core ML backends only convert a model, and cannot run it")

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            variables={"default_target": _DEFAULT_TARGET},
            packages=["coremltools"],
        )


class FromTrace(CoreMl):
    """Converts a TorchScript trace, which is the older route that most export scripts take."""

    reads = "module"

    def unavailable(self, device: str) -> str | None:
        return needs.torchscript() or super().unavailable(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return None if precision == "fp32" and not dynamic else "A trace is converted only in fp32, for one shape."

    @torch.no_grad()
    def _program(self, source: Any) -> tuple[Any, dict[str, Any]]:
        import coremltools

        example = tuple(tensor.clone() for tensor in trees.tensors((source.inputs, source.kwargs)))
        inputs = [coremltools.TensorType(shape=tensor.shape, dtype=tensor.numpy().dtype.type) for tensor in example]
        return torch.jit.trace(Flat(source).eval(), example, check_trace=False), {"inputs": inputs}
