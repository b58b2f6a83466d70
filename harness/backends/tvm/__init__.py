"""Apache TVM, from ONNX through Relax. The artefact is a shared library."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.backends import needs
from harness.core.backend import Backend, Runnable, Settings

_ARTEFACT = "model.so"


def _tvm(threads: int) -> Any:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    os.environ["TVM_BIND_THREADS"] = "0"  # it would pin threads to the first cores, whatever the process may use
    import tvm
    import tvm.relax

    return tvm


class _Machine(Runnable):
    def __init__(self, library: Path, settings: Settings) -> None:
        self._tvm = _tvm(settings.threads)
        self._device = self._tvm.device(settings.device)
        self._machine = self._tvm.relax.VirtualMachine(self._tvm.runtime.load_module(str(library)), self._device)
        self._main = self._machine["main"]
        self._result: Any = None

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = [self._tvm.runtime.from_dlpack(tensor) for tensor in inputs]

    def __call__(self) -> None:
        self._result = self._main(*self._inputs)
        self._device.sync()

    def outputs(self) -> Any:
        results = [self._result] if isinstance(self._result, self._tvm.runtime.Tensor) else self._result
        return [result.numpy() for result in results]

    def effective(self) -> Mapping[str, Any]:
        return {"threads": self._tvm.runtime.num_threads()}


class Tvm(Backend):
    reads = "onnx"

    def version(self) -> str:
        import tvm

        return str(tvm.__version__)

    def unavailable(self, device: str) -> str | None:
        if lacking := needs.gpu(device) or needs.cxx():  # the compiler links the library
            return lacking
        import tvm

        if device == "cuda" and not (tvm.runtime.enabled("cuda") and tvm.cuda().exist):
            return "TVM's CUDA runtime did not load; it needs a driver for CUDA 13."
        if device == "cuda" and not (shutil.which("nvcc") or os.environ.get("CUDA_PATH")):
            return "TVM compiles its kernels with the CUDA toolkit; install that, and set CUDA_PATH."
        return None

    def note(self, device: str) -> str | None:
        if device == "cuda":
            return "TVM's GPU schedules are its own untuned defaults (DLight), without cuDNN or cuBLAS."
        return "The CPU schedules are torchderby's, not TVM's own: TVM ships none for convolutions."

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        tvm = _tvm(settings.threads)
        from harness.backends.tvm import compiler

        on_gpu = settings.device == "cuda"
        target = tvm.target.Target.from_device(tvm.cuda()) if on_gpu else compiler.host(settings.threads)
        compiler.build(source, target).export_library(str(folder / _ARTEFACT))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Machine(folder / _ARTEFACT, settings)
