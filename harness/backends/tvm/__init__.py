"""The Apache TVM backend, which imports ONNX into Relax (TVM's graph IR) and builds a shared library."""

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
    ProfileStep,
    Reproduction,
    Runnable,
    Settings,
    Shapes,
)
from harness.core.errors import UnsupportedVersion, one_line
from harness.core.recipes import PLAIN, TVM_KERNELS, Recipe, name_of

_PACKAGES = ["apache-tvm", "apache-tvm-ffi"]
# Compile CUDA kernels with nvcc. TVM's default compiler, NVRTC, is always given --use_fast_math, which is less accurate
# than fp32.
_CUDA_ENVIRONMENT = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
_NOTE_FILE = "note.txt"
# This file lists what the build contains: the types of our CPU kernels, or `_GRAPHS`.
_CONTENTS_FILE = "kernels.json"
_GRAPHS = "CUDA graphs"
_OUR_SCHEDULES_NOTE = "The CPU schedules are torchderby's, not TVM's own: TVM ships none for convolutions."
_SCALAR_SCHEDULES_NOTE = "The schedules are TVM's own defaults, which on a CPU are scalar loops on one thread."
_DLIGHT_NOTE = "TVM's GPU schedules are its own untuned defaults (DLight), without cuDNN or cuBLAS."
# The additions in this backend's recipes: rewrites of the ONNX graph and, on top of our CPU kernels, operator fusion
# and Winograd convolution.
_REWRITES, _FUSION, _WINOGRAD = "rewrites", "fusion", "winograd"
# The addition that accumulates fp16 products in fp32 on a GPU.
_FP32_SUMS = "fp32_sums"
_CPU_ADDITIONS = (_REWRITES, TVM_KERNELS, _FUSION, _WINOGRAD)
_DECLINE_REASONS = {
    "tf32": "TVM's default kernels do not use TF32, so the model would run in fp32.",
    "amp": "amp is PyTorch's autocast, which TVM does not have.",
    "int8": "TVM would run the quantised graph in floats, rounding between the layers.",
}


def _prefixes(additions: Sequence[str]) -> list[Recipe]:
    """Return the recipe with all additions, followed by each shorter prefix down to the plain recipe."""
    return [tuple(additions[:count]) for count in range(len(additions), -1, -1)]


def _import_compiler(tvm: Any) -> Any:
    """Import the `compiler` module. Raise UnsupportedVersion if this TVM lacks an interface that the module uses."""
    try:
        from harness.backends.tvm import compiler
    except (AttributeError, ImportError) as error:
        refusal = f"torchderby's kernels do not support TVM {tvm.__version__} ({error}). Use tvm:stock instead."
        raise UnsupportedVersion(refusal) from error
    return compiler


def _imported(source: Path, recipe: Recipe) -> tuple[Any, list[str]]:
    """Import an ONNX file. Return the Relax module and a note for each type of rewrite that was applied."""
    import onnx

    from harness.backends.tvm import importing, stock

    return importing.imported(source) if _REWRITES in recipe else (stock.imported(onnx.load(source)), [])


def _for_cpu(module: Any, target: Any, shapes: Sequence[Shapes], recipe: Recipe, detached: bool) -> Any:
    """Build the module for a CPU, with our kernels if the recipe includes them and with TVM's defaults otherwise."""
    import tvm

    from harness.backends.tvm import stock

    if TVM_KERNELS not in recipe:
        return stock.build(module, target)
    compiler = _import_compiler(tvm)
    return compiler.build(
        module, target, shapes, fuse=_FUSION in recipe, winograd=_WINOGRAD in recipe, detached=detached
    )


def compile_for_tvm(model: Any, threads: int, shapes: Shapes = (), cpu: str | None = None) -> Any:
    """Compile an ONNX file, or a Relax module with constant weights, with torchderby's CPU kernels.

    Return an executable that contains the weights. Pass it to `relax.VirtualMachine`, or save it with its
    `export_library` method. If the model has symbolic sizes, the kernels are optimised for the input shapes in
    `shapes`. `cpu` is LLVM's name for the target CPU, and defaults to this machine's CPU.

    If a build fails, this function logs a warning and tries a plainer recipe, ending with TVM's own schedules.
    """
    import tvm.relax

    from harness.backends.tvm import importing, stock

    notes: list[str] = []
    if isinstance(model, tvm.IRModule):
        module = tvm.relax.transform.DecomposeOpsForInference()(model)
    else:
        module, notes = importing.imported(Path(model))
    target = stock.host(threads, cpu)
    planned_shapes = [shapes] if shapes else []
    for recipe in (recipe for recipe in _prefixes(_CPU_ADDITIONS) if TVM_KERNELS in recipe):
        try:
            built = _for_cpu(module, target, planned_shapes, recipe, detached=False)
            break
        except UnsupportedVersion:
            raise
        except Exception as error:
            notes.append(f"The recipe {name_of(recipe)} failed on this model ({one_line(error)}).")
    else:
        built = stock.build(module, target)._replace(notes=[_SCALAR_SCHEDULES_NOTE])
    for note in (*notes, *built.notes):
        logging.getLogger(__name__).warning(note)
    return built.executable


def _for_cuda(module: Any, target: Any, settings: Settings) -> Any:
    """Build the module with TVM's default GPU schedules, and record whether TVM captured a CUDA graph."""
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
    cause = "TVM found no sequence of kernels with fixed shapes to capture"
    return built._replace(notes=[cuda_graphs.give_up(settings, "there is no CUDA graph", cause)])


class _Runnable(runtime.Machine, Runnable, Chained, Profiled, OnGpu):
    """A built library, loaded into TVM's virtual machine for a worker to time."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._note = (folder / _NOTE_FILE).read_text(encoding="utf-8")
        self._contents = json.loads((folder / _CONTENTS_FILE).read_bytes())
        # Load only TVM's runtime where possible, because the compiler's memory would be counted as the model's. The
        # runtime alone lacks CUDA and the `tvm.contrib` functions (such as sorting), so it suits only a build with our
        # CPU kernels that calls none of those functions.
        runtime_only = "Loops" in self._contents and b"tvm.contrib." not in (folder / runtime.LIBRARY).read_bytes()
        with mock.patch.dict(os.environ, TVM_USE_RUNTIME_LIB=str(int(runtime_only))):
            import tvm  # noqa: F401
        super().__init__(runtime.import_tvm(settings.threads), folder, settings.device)

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.bind_tensors([self._tvm.runtime.from_dlpack(tensor) for tensor in inputs])

    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        self.bind_tensors([*(self._tvm.runtime.tensor(array, self._device) for array in inputs), *state])
        self()
        output, *next_state = self._result
        return output.numpy(), next_state

    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.default_stream()

    def replays_graph(self) -> bool:
        return _GRAPHS in self._contents

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        """Time each kernel in `calls` calls of the model, and return a list of steps for each call.

        TVM has no profiler, so this method uses the hook that the virtual machine calls before and after each kernel.
        """
        steps_by_call: list[list[ProfileStep]] = []
        started = 0.0

        def record_step(_: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
            nonlocal started
            if not name.startswith("vm.builtin"):
                self._device.sync()
                if not before:
                    elapsed_ms = 1e3 * (clock() - started)
                    sizes = [
                        math.prod(argument.shape)
                        for argument in arguments
                        if isinstance(argument, self._tvm.runtime.Tensor)
                    ]
                    steps_by_call[-1].append(ProfileStep(str(name), elapsed_ms, sizes=sizes))
                started = clock()
            return 0  # VMInstrumentReturnKind.NO_OP, which lets the call proceed

        self._machine.set_instrument(record_step)
        for _ in range(calls):
            steps_by_call.append([])
            self()
        return steps_by_call

    def effective(self) -> Mapping[str, Any]:
        return {"threads": self._tvm.runtime.num_threads()}

    def note(self) -> str | None:
        return self._note


class Tvm(Backend):
    """The `tvm` backend: TVM with our graph rewrites and, on a CPU, our kernels."""

    reads = "onnx"
    times_kernels = False

    def version(self) -> str:
        import tvm

        return str(tvm.__version__)

    def packages(self, device: str) -> list[str]:
        return ["apache-tvm<0.28", "apache-tvm-ffi<=0.1.14.post1"]  # pyproject.toml explains the limits.

    def unavailable(self, device: str) -> str | None:
        if missing := needs.gpu(device) or needs.cxx():  # TVM links the library with the C++ compiler.
            return missing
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
        return _DECLINE_REASONS.get(precision, f"torchderby does not build {precision} models with TVM on this device.")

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
            schedule_note = _DLIGHT_NOTE
        else:
            built = _for_cpu(module, stock.host(settings.threads), settings.shapes, settings.recipe, detached=True)
            schedule_note = _OUR_SCHEDULES_NOTE if TVM_KERNELS in settings.recipe else _SCALAR_SCHEDULES_NOTE
        built.executable.export_library(str(folder / runtime.LIBRARY))
        runtime.write_weights(folder, built.weights)
        (folder / _NOTE_FILE).write_text(" ".join([*notes, *built.notes, schedule_note]), encoding="utf-8")
        (folder / _CONTENTS_FILE).write_text(json.dumps(built.kinds))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(folder, settings)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=_PACKAGES)

    def reproduction(self, device: str) -> Reproduction:
        """Describe a script that uses only TVM's own schedules, because the script is meant for TVM's maintainers."""
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            variables={"cuda_environment": _CUDA_ENVIRONMENT},
            files={"backend.py": Path(runtime.__file__)},
            packages=[*_PACKAGES, "onnx"],
        )


class Stock(Tvm):
    """The `tvm:stock` backend: TVM with only the plain recipe, so that a run can compare it with our kernels."""

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [PLAIN]
