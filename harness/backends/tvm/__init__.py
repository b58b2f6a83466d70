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
    OnGpu,
    Profiled,
    Reproduction,
    Runnable,
    Settings,
    Shapes,
    Step,
)
from harness.core.errors import UnsupportedVersion, one_line
from harness.core.recipes import PLAIN, TVM_KERNELS, Recipe, name_of

_PACKAGES = ["apache-tvm", "apache-tvm-ffi"]
# Through nvcc, since TVM's default, NVRTC, always gets --use_fast_math, which is not fp32.
_CUDA_ENVIRONMENT = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
_NOTE = "note.txt"
_KERNELS = "kernels.json"  # what the artefact holds of our choosing: kinds of kernels, or CUDA graphs
_GRAPHS = "CUDA graphs"
_OURS = "The CPU schedules are torchderby's, not TVM's own: TVM ships none for convolutions."
_SCALAR = "The schedules are TVM's own defaults, which on a CPU are scalar loops on one thread."
_DLIGHT = "TVM's GPU schedules are its own untuned defaults (DLight), without cuDNN or cuBLAS."
# The additions of its recipes: our rewrites of the ONNX graph, and for our kernels, fusion and Winograd's method.
_REWRITES, _FUSION, _WINOGRAD = "rewrites", "fusion", "winograd"
_FP32_SUMS = "fp32_sums"  # for a GPU in fp16
_CPU_ADDITIONS = (_REWRITES, TVM_KERNELS, _FUSION, _WINOGRAD)
_DECLINED = {
    "tf32": "TVM's default kernels do not use TF32, so this would be fp32.",
    "amp": "amp is PyTorch's autocast, which TVM does not have.",
    "int8": "TVM would run the quantised graph in floats, rounding between the layers.",
}


def _prefixes(additions: Sequence[str]) -> list[Recipe]:
    """Return the recipe with all additions, then each recipe that drops one more from the end."""
    return [tuple(additions[:count]) for count in range(len(additions), -1, -1)]


def _our_compiler(tvm: Any) -> Any:
    try:
        from harness.backends.tvm import compiler
    except (AttributeError, ImportError) as error:
        refusal = f"torchderby's kernels do not support TVM {tvm.__version__} ({error}); tvm:stock does without them."
        raise UnsupportedVersion(refusal) from error
    return compiler


def _imported(source: Path, recipe: Recipe) -> tuple[Any, list[str]]:
    """Return the Relax module, and a sentence on each kind of rewrite that it got."""
    import onnx

    from harness.backends.tvm import importing, stock

    return importing.imported(source) if _REWRITES in recipe else (stock.imported(onnx.load(source)), [])


def _for_cpu(module: Any, target: Any, shapes: Sequence[Shapes], recipe: Recipe, detached: bool) -> Any:
    import tvm

    from harness.backends.tvm import stock

    if TVM_KERNELS not in recipe:
        return stock.build(module, target)
    compiler = _our_compiler(tvm)
    return compiler.build(
        module, target, shapes, fuse=_FUSION in recipe, winograd=_WINOGRAD in recipe, detached=detached
    )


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
    target, served = stock.host(threads, cpu), [shapes] if shapes else []
    for recipe in (recipe for recipe in _prefixes(_CPU_ADDITIONS) if TVM_KERNELS in recipe):
        try:
            built = _for_cpu(module, target, served, recipe, detached=False)
            break
        except UnsupportedVersion:
            raise
        except Exception as error:
            notes.append(f"The recipe {name_of(recipe)} failed on this model ({one_line(error)}).")
    else:
        built = stock.build(module, target)._replace(notes=[_SCALAR])
    for note in (*notes, *built.notes):
        logging.getLogger(__name__).warning(note)
    return built.executable


def _for_cuda(module: Any, target: Any, settings: Settings) -> Any:
    import tvm

    from harness.backends.tvm import stock

    if _FP32_SUMS in settings.recipe:
        from harness.backends.tvm import accumulation

        module = accumulation.in_fp32(module)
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


class _Runnable(runtime.Machine, Runnable, Chained, Profiled, OnGpu):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._note = (folder / _NOTE).read_text(encoding="utf-8")
        self._kinds = json.loads((folder / _KERNELS).read_bytes())
        # The compiler would count as the model's memory. Without it TVM loads neither its sorts nor CUDA.
        lean = "Loops" in self._kinds and b"tvm.contrib." not in (folder / runtime.LIBRARY).read_bytes()
        with mock.patch.dict(os.environ, TVM_USE_RUNTIME_LIB=str(int(lean))):
            import tvm  # noqa: F401
        super().__init__(runtime.import_tvm(settings.threads), folder, settings.device)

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
        return self._note


class Tvm(Backend):
    reads = "onnx"
    times_kernels = False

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

    def recipes(self, settings: Settings) -> list[Recipe]:
        if settings.device == "cpu":
            return _prefixes(_CPU_ADDITIONS)
        additions = [_REWRITES]
        if settings.precision == "fp16":
            additions.append(_FP32_SUMS)
        if cuda_graphs.suit(settings):
            additions.append(cuda_graphs.OPTION)
        return _prefixes(additions)

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        tvm = runtime.import_tvm(settings.threads)
        from harness.backends.tvm import stock

        module, notes = _imported(source, settings.recipe)
        if settings.device == "cuda":
            built = _for_cuda(module, tvm.target.Target.from_device(tvm.cuda()), settings)
            schedules = _DLIGHT
        else:
            built = _for_cpu(module, stock.host(settings.threads), settings.shapes, settings.recipe, detached=True)
            schedules = _OURS if TVM_KERNELS in settings.recipe else _SCALAR
        built.executable.export_library(str(folder / runtime.LIBRARY))
        runtime.write_weights(folder, built.weights)
        (folder / _NOTE).write_text(" ".join([*notes, *built.notes, schedules]), encoding="utf-8")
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
    """TVM with the plain recipe alone, so that one run can show it beside our kernels."""

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [PLAIN]
