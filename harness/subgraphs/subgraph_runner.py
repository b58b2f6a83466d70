"""The worker that tries a backend on subgraphs. It lives until one of them makes it crash or hang."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

import torch

from harness.backends import registry
from harness.backends.export import files, onnx_values
from harness.backends.export.graph import as_in_file, feed_of
from harness.backends.script import Script
from harness.causes import decoding
from harness.core.backend import Backend, Settings
from harness.core.errors import ErrorReport, Stage
from harness.core.job import Job
from harness.core.protocol import Request
from harness.core.tensors import shapes
from harness.core.workload import Workload
from harness.models import loading
from harness.models.restoring import configure_torch
from harness.subgraphs import protocol, subgraph_files
from harness.subgraphs.subgraph_files import Calls
from harness.verify import arrays
from harness.verify.tensors import Array


class SubgraphRunner:
    def __init__(self, enter: Callable[[Stage], None]) -> None:
        self._enter = enter

    def _source(self, backend: Backend, folder: Path, calls: Calls, settings: Settings, scratch: Path) -> Any:
        if (folder / subgraph_files.ONNX).exists():
            return folder / subgraph_files.ONNX
        workload = Workload(module=subgraph_files.module(folder), inputs=tuple(tensor.clone() for tensor in calls[0]))
        if backend.reads == "module":
            return workload
        self._enter("export")
        # A trace would hide the failure of the exporter that is being searched for.
        recipes = files.recipes_for(workload, backend.reads, settings.shapes, may_trace=False)
        files.write(workload, backend.reads, scratch, settings.shapes, recipes)
        return files.path_of(backend.reads, scratch)

    def _evaluate(self, file: Path, calls: Calls, independent: bool) -> list[Array]:
        import onnx

        model, feed = onnx.load(file), feed_of(calls[-1])
        values, _ = onnx_values.evaluate(model, feed, independent)
        return [values[one.name] for one in model.graph.output]

    def _outputs(self, job: Job, backend: Backend, folder: Path, until: str, scratch: Path) -> list[Array] | None:
        calls = [[tensor.to(job.settings.device) for tensor in call] for call in subgraph_files.inputs(folder)]
        served = dict.fromkeys(tuple(tuple(tensor.shape) for tensor in call) for call in calls)
        settings = replace(job.settings, shapes=tuple(served), integers=shapes.integers(calls))
        source = self._source(backend, folder, calls, settings, scratch)
        if until in ("evaluated", "evaluated independently"):
            return self._evaluate(source, calls, until != "evaluated")
        if until == "exported":
            return None
        self._enter("compile")
        (artefact := scratch / "artefact").mkdir()
        backend.build(source, settings, artefact)
        if not backend.runs:
            return None
        if isinstance(source, Workload):
            source = self._source(backend, folder, calls, settings, scratch)
        runnable = backend.load(source, settings, artefact)
        self._enter("run")
        for call in calls:
            tensors = [(one if backend.reads == "module" else one.contiguous()).clone() for one in call]
            runnable.bind(tuple(map(as_in_file, tensors) if backend.reads == "onnx" else tensors), {})
            runnable()
        return list(arrays.to_arrays(runnable.outputs()).values())

    @singledispatchmethod
    def answer(self, request: Request[Any]) -> Any:
        raise NotImplementedError(request)

    @answer.register
    def _try_subgraph(self, request: protocol.TrySubgraph) -> protocol.Attempt:
        job, folder, until = request.job, request.folder, request.until
        name, file = request.backend.name, request.backend.file
        loading.prepare(job.spec)
        configure_torch(job.settings)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        backend = Script(Path(file)) if file else registry.create(name)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                outputs = self._outputs(job, backend, folder, until, Path(scratch))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            return protocol.Attempt(error=ErrorReport.of(error), mismatch=None)
        judged = outputs is not None and (folder / subgraph_files.EXPECTED).exists()
        return protocol.Attempt(error=None, mismatch=subgraph_files.mismatch(folder, outputs or []) if judged else None)

    @answer.register
    def _run_reproduction(self, request: protocol.RunReproduction) -> protocol.ScriptResult:
        folder = request.folder
        with tempfile.TemporaryDirectory() as stubs:
            for name in ("harness", "suites"):
                Path(stubs, f"{name}.py").write_text("raise ImportError('a reproduction must do without torchderby')")
            environment = {name: value for name, value in os.environ.items() if name != "TORCH_LOGS"}
            path = [stubs]
            if (lent := str(Path(torch.__file__).parents[1])) not in sys.path:  # to a compiler's own environment
                path += [sysconfig.get_path("purelib"), lent]
            environment |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"}
            how: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
            ran = subprocess.run([sys.executable, "repro.py"], cwd=folder, env=environment, check=False, **how)
        return protocol.ScriptResult(status=ran.returncode, output=decoding.plain(ran.stdout).replace(f"{folder}/", ""))
