"""Apache TVM, from ONNX through Relax. The artefact is a shared library."""

import json
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from harness.backends import cuda_graphs, needs
from harness.backends.tvm import runtime
from harness.core.backend import (
    Backend,
    Chained,
    Deployment,
    Fallback,
    OnGpu,
    Profiled,
    Reproduction,
    Runnable,
    Settings,
    Shapes,
    Step,
    WithFallback,
)
from harness.core.errors import UnsupportedVersion
from harness.core.rows import STOCK_TVM

_PACKAGES = ["apache-tvm", "apache-tvm-ffi"]
# Through nvcc, since TVM's default, NVRTC, always gets --use_fast_math, which is not fp32.
_CUDA_ENVIRONMENT = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
_NOTE = "note.txt"
_KERNELS = "kernels.json"  # what the artefact holds of our choosing: kinds of kernels, or CUDA graphs
_GRAPHS = "CUDA graphs"
_OURS = "The CPU schedules are torchderby's, not TVM's own: TVM ships none for convolutions."
_DLIGHT = "TVM's GPU schedules are its own untuned defaults (DLight), without cuDNN or cuBLAS."
_DECLINED = {
    "tf32": "TVM's default kernels do not use TF32, so this would be fp32.",
    "amp": "amp is PyTorch's autocast, which TVM does not have.",
    "int8": "TVM would run the quantised graph in floats, rounding between the layers.",
}


def _fallback(kinds: list[str], settings: Settings) -> Fallback | None:
    if _GRAPHS in kinds:
        without_graphs = cuda_graphs.fallback(settings)
        if without_graphs is None:
            return None
        return Fallback(without_graphs.options, f"{_DLIGHT} {without_graphs.note}")
    if "Winograd" in kinds:
        return Fallback(
            {"winograd": False}, f"{_OURS} It failed verification with Winograd's method, so it does without."
        )
    if kinds:
        return Fallback({"kernels": False}, f"It failed verification with our kernels, so {STOCK_TVM}.")
    return None


def _our_compiler(tvm: Any) -> Any:
    try:
        from harness.backends.tvm import compiler
    except (AttributeError, ImportError) as error:
        refusal = f"torchderby's kernels do not support TVM {tvm.__version__} ({error}); tvm:stock does without them."
        raise UnsupportedVersion(refusal) from error
    return compiler


def compile_for_tvm(model: Any, threads: int, shapes: Shapes = (), cpu: str | None = None) -> Any:
    """Compile an ONNX file, or a Relax module with constant weights, with torchderby's kernels.

    The result holds the weights, and is for `relax.VirtualMachine` or `export_library`. Symbolic sizes are planned for
    the inputs' `shapes`. `cpu` is LLVM's name for the kind of CPU, by default this one.
    """
    import tvm.relax

    from harness.backends.tvm import importing, stock

    notes: list[str] = []
    if isinstance(model, tvm.IRModule):
        module = tvm.relax.transform.DecomposeOpsForInference()(model)
    else:
        module, notes = importing.imported(Path(model))
    built = _our_compiler(tvm).build(module, stock.host(threads, cpu), [shapes] if shapes else [])
    for note in (*notes, *built.notes):
        logging.getLogger(__name__).warning(note)
    return built.executable


def _for_cuda(module: Any, target: Any, settings: Settings) -> Any:
    import tvm

    from harness.backends.tvm import stock

    os.environ |= _CUDA_ENVIRONMENT
    os.environ["PATH"] += f"{os.pathsep}{Path(needs.nvcc() or '').parent}"
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": cuda_graphs.wanted(settings)}):
        built = stock.build(module, target)
    if "vm.builtin.cuda_graph.run_or_capture" in built.executable.as_text():
        return built._replace(kinds=[_GRAPHS])
    if not cuda_graphs.wanted(settings):
        return built._replace(notes=[])
    cause = "TVM found no run of kernels with fixed shapes to capture"
    return built._replace(notes=[cuda_graphs.give_up(settings, "there is no CUDA graph", cause)])


class _Runnable(runtime.Machine, Runnable, Chained, Profiled, OnGpu, WithFallback):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._note = (folder / _NOTE).read_text(encoding="utf-8")
        self._kinds = json.loads((folder / _KERNELS).read_bytes())
        # The compiler would count as the model's memory. Without it TVM loads neither its sorts nor CUDA.
        lean = "Loops" in self._kinds and b"tvm.contrib." not in (folder / runtime.LIBRARY).read_bytes()
        with mock.patch.dict(os.environ, TVM_USE_RUNTIME_LIB=str(int(lean))):
            import tvm  # noqa: F401
        super().__init__(runtime.import_tvm(settings.threads), folder, settings.device)
        self.fallback = _fallback(self._kinds, settings)

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.bind_tensors([self._tvm.runtime.from_dlpack(tensor) for tensor in inputs])

    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        self.bind_tensors([*(self._tvm.runtime.tensor(array, self._device) for array in inputs), *state])
        self()
        first, *grown = self._result
        return first.numpy(), grown

    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.default_stream()

    def replays_graph(self) -> bool:
        return _GRAPHS in self._kinds

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        """TVM has no profiler left, but its virtual machine reports each kernel's start and end."""
        found: list[list[Step]] = []
        started = 0.0

        def watch(_: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
            nonlocal started
            if not name.startswith("vm.builtin"):
                self._device.sync()
                if not before:
                    ms = 1e3 * (clock() - started)
                    sizes = [math.prod(one.shape) for one in arguments if isinstance(one, self._tvm.runtime.Tensor)]
                    found[-1].append(Step(str(name), ms, sizes=sizes))
                started = clock()
            return 0

        self._machine.set_instrument(watch)
        for _ in range(calls):
            found.append([])
            self()
        return found

    def effective(self) -> Mapping[str, Any]:
        return {"threads": self._tvm.runtime.num_threads()}

    def note(self) -> str | None:
        return self._note or None


class Tvm(Backend):
    reads = "onnx"
    times_kernels = False
    _our_kernels = True
    _cpu_schedules = _OURS

    def version(self) -> str:
        import tvm

        return str(tvm.__version__)

    def packages(self, device: str) -> list[str]:
        return ["apache-tvm<0.28", "apache-tvm-ffi<=0.1.14.post1"]  # pyproject.toml has the reasons

    def unavailable(self, device: str) -> str | None:
        if lacking := needs.gpu(device) or needs.cxx():  # the compiler links the library
            return lacking
        import tvm

        if device == "cuda" and not (tvm.runtime.enabled("cuda") and tvm.cuda().exist):
            return "TVM's CUDA runtime did not load; it needs a driver for CUDA 13."
        return needs.cuda_toolkit(device)

    def refuses(self, option: str, value: Any) -> str | None:
        return needs.option(option, value, {cuda_graphs.OPTION: bool})

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        if precision == "fp32" or (precision, device) == ("fp16", "cuda"):
            return None
        if precision in ("fp16", "bf16") and device == "cpu":
            return f"On a CPU, TVM would store {precision} but compute in fp32."
        return _DECLINED.get(precision, f"TVM is not built in {precision} here.")

    def note(self, device: str) -> str | None:
        return _DLIGHT if device == "cuda" else self._cpu_schedules

    def _imported(self, source: Path) -> tuple[Any, list[str]]:
        from harness.backends.tvm import importing

        return importing.imported(source)

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        tvm = runtime.import_tvm(settings.threads)
        from harness.backends.tvm import stock

        module, notes = self._imported(source)
        if settings.device == "cuda":
            built = _for_cuda(module, tvm.target.Target.from_device(tvm.cuda()), settings)
        elif not settings.options.get("kernels", self._our_kernels):
            built = stock.build(module, stock.host(settings.threads))
        else:
            target, winograd = stock.host(settings.threads), settings.options.get("winograd", True)
            built = _our_compiler(tvm).build(module, target, settings.shapes, winograd, detached=True)
        built.executable.export_library(str(folder / runtime.LIBRARY))
        runtime.write_weights(folder, built.weights)
        (folder / _NOTE).write_text(" ".join([*notes, *built.notes]), encoding="utf-8")
        (folder / _KERNELS).write_text(json.dumps(built.kinds))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(folder, settings)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=_PACKAGES)

    def reproduction(self, device: str) -> Reproduction:
        """With TVM's own schedules, since the script is for TVM's makers."""
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            variables={"cuda_environment": _CUDA_ENVIRONMENT},
            files={"backend.py": Path(runtime.__file__)},
            packages=[*_PACKAGES, "onnx"],
        )


class Stock(Tvm):
    _cpu_schedules = "The schedules are TVM's own defaults, which on a CPU are scalar loops on one thread."
    _our_kernels = False

    def _imported(self, source: Path) -> tuple[Any, list[str]]:
        import onnx

        from harness.backends.tvm import stock

        return stock.imported(onnx.load(source)), []
