"""NVIDIA TensorRT, through its own bindings. The artefact is a serialised engine."""

from pathlib import Path
from typing import Any

from harness.backends import needs
from harness.backends.tensorrt import building, execution
from harness.core.backend import Backend, Runnable, Settings

_ARTEFACT = "model.engine"


def _tensorrt() -> Any:
    import tensorrt

    return tensorrt


class TensorRT(Backend):
    reads = "onnx"

    def version(self) -> str:
        return str(_tensorrt().__version__)

    def unavailable(self, device: str) -> str | None:
        # Without a driver, TensorRT's objects segfault when they are freed, so ask torch first.
        if lacking := needs.gpu("cuda"):
            return f"TensorRT runs only on a GPU. {lacking}"
        if device != "cuda":
            return "TensorRT runs only on a GPU; pass --device cuda."
        try:
            _tensorrt()
        except ImportError as error:
            return f"TensorRT cannot be imported ({error}); install torchderby's 'tensorrt' extra."
        return None

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        (folder / _ARTEFACT).write_bytes(building.build_engine(_tensorrt(), source, settings.shapes))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return execution.Engine(_tensorrt(), (folder / _ARTEFACT).read_bytes(), settings.device)
