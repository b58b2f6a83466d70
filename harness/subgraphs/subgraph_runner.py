"""The worker that tries a backend on subgraphs. The same process is used until a subgraph makes it crash or hang."""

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

import cloudpickle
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
    """Answers the subgraph runner's requests in `protocol`. It calls `enter` at the start of each stage."""

    def __init__(self, enter: Callable[[Stage], None]) -> None:
        self._enter = enter

    def _source(self, backend: Backend, folder: Path, calls: Calls, settings: Settings, scratch: Path) -> Any:
        """Return the subgraph in the form that the backend reads: a `Workload`, or the path of an exported file."""
        if (folder / subgraph_files.ONNX).exists():
            return folder / subgraph_files.ONNX
        workload = Workload(module=subgraph_files.module(folder), inputs=tuple(tensor.clone() for tensor in calls[0]))
        if backend.reads == "module":
            return workload
        self._enter("export")
        # Falling back to a trace would hide a failure of the exporter, which may be the fault being searched for.
        recipes = files.recipes_for(workload, backend.reads, settings.shapes, may_trace=False)
        files.write(workload, backend.reads, scratch, settings.shapes, recipes)
        return files.path_of(backend.reads, scratch)

    def _evaluate(self, file: Path, calls: Calls, independent: bool) -> list[Array]:
        """Evaluate the ONNX file node by node on the inputs of the last call, and return its outputs."""
        import onnx

        model = onnx.load(file)
        values, _ = onnx_values.evaluate(model, feed_of(calls[-1]), independent)
        return [values[output.name] for output in model.graph.output]

    def _outputs(self, job: Job, backend: Backend, folder: Path, until: str, scratch: Path) -> list[Array] | None:
        """Take the subgraph as far as `until`. Return the outputs of its last call, or None if it was not run."""
        calls = [[tensor.to(job.settings.device) for tensor in call] for call in subgraph_files.inputs(folder)]
        served_shapes = dict.fromkeys(tuple(tuple(tensor.shape) for tensor in call) for call in calls)
        settings = replace(job.settings, shapes=tuple(served_shapes), integers=shapes.integers(calls))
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
        if isinstance(source, Workload):  # the build may have changed the module, so load a new copy
            source = self._source(backend, folder, calls, settings, scratch)
        runnable = backend.load(source, settings, artefact)
        self._enter("run")
        for call in calls:
            tensors = [(tensor if backend.reads == "module" else tensor.contiguous()).clone() for tensor in call]
            runnable.bind(tuple(map(as_in_file, tensors) if backend.reads == "onnx" else tensors), {})
            runnable()
        return list(arrays.to_arrays(runnable.outputs()).values())

    @singledispatchmethod
    def answer(self, request: Request[Any]) -> Any:
        raise NotImplementedError(request)

    @answer.register
    def _try_subgraph(self, request: protocol.TrySubgraph) -> protocol.Attempt:
        job = request.job
        folder = request.folder
        file = request.backend.file
        loading.prepare(job.spec)
        configure_torch(job.settings)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        backend = Script(Path(file)) if file else registry.create(request.backend.name)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                outputs = self._outputs(job, backend, folder, request.until, Path(scratch))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            return protocol.Attempt(error=ErrorReport.of(error), mismatch=None)
        judged = outputs is not None and (folder / subgraph_files.EXPECTED).exists()
        return protocol.Attempt(error=None, mismatch=subgraph_files.mismatch(folder, outputs or []) if judged else None)

    @answer.register
    def _run_reproduction(self, request: protocol.RunReproduction) -> protocol.ScriptResult:
        folder = request.folder
        with tempfile.TemporaryDirectory() as stubs:
            # These stubs hide torchderby's packages, so that a script that depends on them fails here too.
            for name in ("harness", "suites"):
                Path(stubs, f"{name}.py").write_text("raise ImportError('a reproduction must not import torchderby')")
            # A script may need cloudpickle, which a compiler's own environment only borrows.
            Path(stubs, "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
            environment = {name: value for name, value in os.environ.items() if name != "TORCH_LOGS"}
            python_path = [stubs]
            # A compiler's own environment may use the torch of the main environment, which the script then needs too.
            if (torch_site_packages := str(Path(torch.__file__).parents[1])) not in sys.path:
                python_path += [sysconfig.get_path("purelib"), torch_site_packages]
            environment |= {"PYTHONPATH": os.pathsep.join(python_path), "PYTHONDONTWRITEBYTECODE": "1"}
            capture: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
            process = subprocess.run([sys.executable, "repro.py"], cwd=folder, env=environment, check=False, **capture)
        output = decoding.plain(process.stdout).replace(f"{folder}/", "")
        return protocol.ScriptResult(status=process.returncode, output=output)
