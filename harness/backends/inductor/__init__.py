"""The Inductor backends.

With torch.compile, the artefact is Inductor's own cache. With `AheadOfTime`, the artefact is an AOTInductor package.
"""

import json
import logging
import re
import shutil
import sysconfig
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from harness.backends import cuda_graphs, needs, torchao
from harness.backends.inductor import aot_runtime, configuration, runtime
from harness.backends.inductor.configuration import CPP_WRAPPER, FREEZING, GRAPHS
from harness.backends.pytorch import InTorch, TorchRunnable
from harness.backends.torchao import runtime as torchao_runtime
from harness.core import private_api, recipes
from harness.core.backend import Backend, Deployment, ProfileStep, Reproduction, Runnable, Settings
from harness.core.notes import Note
from harness.core.protocol import DYNAMO
from harness.core.recipes import PLAIN, Recipe
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload

_SKIPPED = re.compile(r"skipping cudagraphs (?:due to |for |because )?(.+?)(?:\.? Found from|\.?$)", re.MULTILINE)
_AT_RECOMPILE_LIMIT = "Dynamo reached its recompile limit, so a part of the model runs in eager."


class _SkippedGraphs(logging.Handler):
    """Records Inductor's first reason for skipping a CUDA graph. Inductor reports the reason only in its log."""

    def __init__(self) -> None:
        super().__init__()
        self.cause: str | None = None
        private_api.cuda_graph_logger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if self.cause is None and (match := _SKIPPED.search(record.getMessage())):
            self.cause = textwrap.shorten(match[1], 120)


def _replays_graph(call: Callable[[], None]) -> bool:
    """Run `call` once, and return whether it replayed a CUDA graph."""
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        call()
    return bool(replay.called)


class _Compiled(TorchRunnable):
    """Runs a module through torch.compile, which compiles during the first call."""

    def __init__(self, module: torch.nn.Module, settings: Settings, mode: str | None) -> None:
        super().__init__(runtime.compiled(module, mode), settings, torch.no_grad)
        self._must_replay = mode == "reduce-overhead" or cuda_graphs.required(settings, GRAPHS)
        captures = mode in ("reduce-overhead", "max-autotune") or cuda_graphs.wanted(settings, GRAPHS)
        self._skips = _SkippedGraphs() if captures else None
        self._graph_note: str | None = None

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        # Without these marks, Dynamo would compile for the first shape alone, and compile again at the second shape.
        for tensor, axes in zip(trees.tensors((inputs, kwargs)), shapes.varying(self._settings.shapes), strict=False):
            for axis in axes:
                private_api.maybe_mark_dynamic(tensor, axis)
        super().bind(inputs, kwargs)

    def replays_graph(self) -> bool:
        if self._skips is None:
            return False
        replayed = _replays_graph(self)
        cause = self._skips.cause
        if not replayed and self._must_replay:
            raise RuntimeError(f"Inductor replays no CUDA graph, so this would be the same as inductor: {cause}")
        if not replayed:
            self._graph_note = cuda_graphs.without(f"Inductor skipped them ({cause or 'it gave no reason'})")
        elif cause:
            self._graph_note = f"Only a part of the model runs in CUDA graphs ({cause})."
        return replayed

    def note(self) -> Note | None:
        at_limit = _AT_RECOMPILE_LIMIT if private_api.reached_recompile_limit() else None
        return Note.join([super().note(), self._graph_note, at_limit])

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        """Compile the model again with options that make its kernels visible to the profiler, and profile that build.

        The profiler sees a generated kernel only if it was compiled for profiling, and sees nothing that the C++
        wrapper or a CUDA graph calls.
        """
        torch.compiler.reset()
        options = {CPP_WRAPPER: False, GRAPHS: False, "cpp.enable_kernel_profile": True}
        with tempfile.TemporaryDirectory() as cache:
            configuration.apply(options, Path(cache), building=True, patched=bool(self._settings.recipe))
            self()
            return super().profile(calls, clock)

    def outputs(self) -> Any:
        if not self.compilations():
            private_api.require_graph_counter()
            raise RuntimeError("torch.compile captured no graph, so it would only run eager")
        return super().outputs()


class Inductor(InTorch):
    """Compiles the module with torch.compile."""

    mode: str | None = None  # the `mode` argument of torch.compile
    times_kernels = False
    takes_torchscript = False
    trains = True
    libraries: tuple[str, ...] = (DYNAMO, "torch._inductor.compile_fx")

    def _mode(self, settings: Settings) -> str | None:
        return self.mode

    def _options(self, settings: Settings) -> dict[str, Any]:
        return configuration.chosen(settings)

    def _configure(self, settings: Settings, cache: Path, building: bool) -> None:
        configuration.apply(self._options(settings), cache, building=building, patched=bool(settings.recipe))
        if settings.interleaved:
            runtime.allow_many_parts()

    def recipes(self, settings: Settings) -> list[Recipe]:
        """Return the combinations of freezing with the C++ wrapper on a CPU, or with CUDA graphs on a GPU.

        A GPU gets no C++ wrapper, because the wrapper would need the CUDA toolkit. A subclass that sets `mode` gets
        its CUDA graphs from that mode.
        """
        if settings.device == "cpu":
            return recipes.combinations([FREEZING, CPP_WRAPPER])
        return recipes.combinations([GRAPHS, FREEZING] if cuda_graphs.suit(settings) and not self.mode else [FREEZING])

    def unavailable(self, device: str) -> str | None:
        if reason := needs.gpu(device) or needs.cxx():
            return reason
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python's C headers were not found; install them (apt install python3-dev)."
        if device == "cuda" and find_spec("triton") is None:
            return "Triton, which Inductor needs on a GPU, is not installed; pip install triton."
        return None

    def refuses(self, option: str, value: Any) -> str | None:
        return configuration.refusal(option, value)

    def at_int8(self) -> Backend:
        return InductorInt8() if type(self) is Inductor else self

    def build(self, source: Workload, settings: Settings, folder: Path) -> None:
        arguments = source.inputs, source.kwargs
        example = trees.tensors(arguments)
        self._configure(settings, folder, building=True)
        runnable = _Compiled(source.module, settings, self._mode(settings))
        other_calls = (list(map(shapes.tiled, example, call)) for call in settings.shapes[1:])
        for tensors in (example, *other_calls):  # Some shapes, such as a batch of 1, get their own kernels.
            runnable.bind(*trees.with_tensors(arguments, tensors))
            runnable()
            output = runnable.outputs()
            if settings.training:  # The backward pass is compiled when it first runs.
                output.backward()
        recipe = {"mode": self._mode(settings), "options": self._options(settings), "interleaved": settings.interleaved}
        (folder / runtime.RECIPE).write_text(json.dumps(recipe))  # A saved folder's runtime reads this file.

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        self._configure(settings, folder, building=False)
        return _Compiled(source.module, settings, self._mode(settings))

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), loads_module=True)

    def reproduction(self, device: str) -> Reproduction | None:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            variables={"mode": self.mode},
            files={"backend.py": Path(runtime.__file__)} if self.reads == "module" else {},
        )


class MaxAutotune(Inductor):
    """Times several kernels for each convolution and matrix product, and keeps the fastest."""

    mode = "max-autotune"
    times_kernels = True

    def _mode(self, settings: Settings) -> str:
        captures = settings.device == "cuda" and settings.options.get(GRAPHS, cuda_graphs.suit(settings))
        return "max-autotune" if captures else "max-autotune-no-cudagraphs"


class ReduceOverhead(Inductor):
    """Requires CUDA graphs, and fails if a call replays none."""

    mode = "reduce-overhead"

    def refuses(self, option: str, value: Any) -> str | None:
        return "it always has CUDA graphs" if option == GRAPHS else super().refuses(option, value)

    def unavailable(self, device: str) -> str | None:
        if device != "cuda":
            return "This mode only adds CUDA graphs, so on a CPU it would be the same as inductor; pass --device cuda."
        return super().unavailable(device)


class AheadOfTime(Inductor):
    """Compiles a `torch.export` archive into an AOTInductor package."""

    reads = "exported"
    libraries = ()

    def unavailable(self, device: str) -> str | None:
        return super().unavailable(device) or needs.cuda_toolkit(device)

    def refuses(self, option: str, value: Any) -> str | None:
        return "an AOTInductor package has no CUDA graphs" if option == GRAPHS else super().refuses(option, value)

    def recipes(self, settings: Settings) -> list[Recipe]:
        return recipes.combinations([FREEZING])

    @torch.no_grad()
    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as cache:
            self._configure(settings, Path(cache), building=True)
            private_api.compile_aot_package(torch.export.load(source), folder / aot_runtime.PACKAGE)

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        package = private_api.load_aot_package(folder / aot_runtime.PACKAGE, documented=not settings.recipe)
        return TorchRunnable(package, settings, torch.no_grad)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(aot_runtime.__file__))


class InductorInt8(torchao.Quantised, Inductor):
    """Compiles a quantised program with torch.compile.

    Inductor uses its integer kernels only in a frozen graph, so even the plain recipe freezes.
    """

    def _options(self, settings: Settings) -> dict[str, Any]:
        return {FREEZING: True} | super()._options(settings)

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [(CPP_WRAPPER,), PLAIN]

    def _workload(self, folder: Path) -> Workload:
        module, example = torchao_runtime.quantised(folder)
        return Workload(module=module, inputs=example)

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        shutil.copyfile(source, folder / torchao_runtime.PROGRAM)
        super().build(self._workload(folder), settings, folder)
        torchao.require_integers("".join(file.read_text(encoding="utf-8") for file in folder.rglob("*.py")))

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        return super().load(self._workload(folder), settings, folder)
