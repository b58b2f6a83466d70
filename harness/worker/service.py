"""Answer the requests of `core.protocol`. `Service` has a method for each type of request."""

import inspect
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import singledispatchmethod
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs, registry
from harness.backends.export import files
from harness.backends.script import Script
from harness.core import digest, protocol, records
from harness.core.backend import Backend, Settings
from harness.core.clock import Clock
from harness.core.errors import Stage, one_line
from harness.core.job import Job
from harness.core.manifest import TorchInfo
from harness.core.protocol import BackendInfo, Cost
from harness.core.recipes import EXPORT_REPORT
from harness.core.rows import PRECISIONS
from harness.core.tensors import shapes
from harness.deploy import packing, verify_bundle
from harness.models import inputs
from harness.models.restoring import configure_torch, fresh_workload
from harness.programs import registry as programs
from harness.programs.program import Program
from harness.verify import layer_harm
from harness.verify.reference.stored import Reference
from harness.worker import gpu_turns, load_model, stopwatch, trace_guards, turns
from harness.worker.loaded_backend import LoadedBackend


def _backend(source: protocol.BackendSource, precision: str = "fp32") -> Backend:
    if source.file and not source.onnx_file:
        return Script(Path(source.file))
    return registry.create(source.name, precision)


def _packages() -> dict[str, str]:
    """Return the version of every installed distribution, by its name in lower case."""
    # If a package is on the path twice, Python imports the first copy. Reversing the list makes that copy's entry win.
    entries = reversed([package.metadata for package in metadata.distributions()])
    return dict(sorted({entry["Name"].lower(): entry["Version"] or "" for entry in entries if "Name" in entry}.items()))


def _code_digest(backend: Backend, external: bool) -> str:
    """Return a hash of the backend's source code and of Python's version.

    If the worker runs in a Python that the user named (`external`), the hash covers that Python's packages too, because
    the run records only its own.
    """
    file = Path(inspect.getfile(type(backend)))
    code = file.parent if file.name == "__init__.py" else file
    return digest.of(digest.of_sources([code]), sys.version, _packages() if external else None)


def _builds(backend: Backend) -> bool:
    return type(backend).build is not Backend.build


def _lent_compiler(backend: Backend, device: str) -> str | None:
    """Return the name of the compiler's package if the user's Python lacks it and would borrow ours, or else None."""
    default = [] if backend.reads == "onnx" else ["torch"]
    for requirement in backend.packages(device)[:1] or default:
        name = re.split(r"[^\w.-]", requirement)[0]
        if any(metadata.distributions(name=name)) and str(metadata.distribution(name).locate_file("")) not in sys.path:
            return name
    return None


def _recipes(backend: Backend, device: str) -> Iterator[protocol.RecipeList]:
    for precision in PRECISIONS:
        for chained in (False, True):
            settings = Settings(device=device, threads=1, precision=precision, chained=chained)
            yield protocol.RecipeList(precision=precision, chained=chained, recipes=backend.recipes(settings))


def _describe(backend: Backend, request: protocol.DescribeBackend) -> BackendInfo:
    """Describe a single backend, or say why it is unavailable. The result's `at_int8` is left unset."""
    device = request.device
    refusals = [backend.refuses(option, value) for option, value in request.options]
    if request.external and (lent := _lent_compiler(backend, device)):
        return BackendInfo(unavailable=f"Its Python has no {lent} of its own; install there the version to be timed.")
    exporter_missing = (
        needs.module("onnxscript", ["onnxscript"]) if backend.reads == "onnx" and not request.external else None
    )
    if reason := backend.unavailable(device) or exporter_missing:
        return BackendInfo(unavailable=reason, reads=backend.reads, refusals=refusals)
    package = "onnxruntime" if backend.reads == "onnx" else "torchao"
    quantiser_missing = None if request.external else needs.module(package, [package])
    declined = [
        protocol.Declined(precision=precision, dynamic=dynamic, reason=reason)
        for precision in PRECISIONS
        for dynamic in (False, True)
        if (
            reason := backend.declines(device, precision, dynamic)
            or (quantiser_missing if precision == "int8" else None)
        )
    ]
    return BackendInfo(
        version=backend.version(),
        note=backend.note(device),
        reads=backend.reads,
        builds=_builds(backend),
        runs=backend.runs,
        dynamic_int8=backend.dynamic_int8,
        times_kernels=backend.times_kernels,
        takes_torchscript=backend.takes_torchscript and backend.reads != "exported",
        trains=backend.trains and backend.reads == "module",
        libraries=list(backend.libraries),
        digest=_code_digest(backend, request.external),
        declined=declined,
        recipes=list(_recipes(backend, device)),
        may_be_slower=list(backend.may_be_slower),
        refusals=refusals,
        reproduction=backend.reproduction(device),
    )


def _describe_with_int8(backend: Backend, request: protocol.DescribeBackend) -> BackendInfo:
    """Describe a backend, and the backend that replaces it at int8 if there is one.

    The replacement's own `at_int8` is not called, just as `registry.create` does not call it.
    """
    info = _describe(backend, request)
    if info.unavailable or (int8_backend := backend.at_int8()) is backend:
        return info
    return replace(info, at_int8=_describe(int8_backend, replace(request, options=[])))


def _source(program: Program, backend: Backend, export: Path | None) -> Any:
    """Return what the backend reads, which is either the workload or the path of its export."""
    if export is None:
        return program.workload()
    configure_torch(program.job.settings)
    return files.path_of(backend.reads, export)


@contextmanager
def _export_for_build(export: Path | None, settings: Settings) -> Iterator[Path | None]:
    """Yield the export's folder. The plain recipe gets a private copy, as it would have in a user's own script."""
    if export is None or settings.recipe:
        yield export
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield shutil.copytree(export, Path(scratch, "export"))


def _with_integers(job: Job, reference: Path | None) -> Settings:
    """Return the job's settings with the values of the model's small integer inputs.

    The values come from every input in the reference. A backend that only builds has no reference, and gets those of
    the example.
    """
    if reference is None:
        calls = [inputs.example_of(fresh_workload(job))]
    else:
        stored = Reference.read(reference)
        calls = list(map(stored.inputs, range(len(stored.descriptions))))
    return replace(job.settings, integers=shapes.integers(calls))


class Service:
    """Answers the requests to a worker that loads, exports, builds, verifies or times a model.

    `enter` tells the parent which stage has begun, so that the parent can attribute a crash or a timeout to that stage.
    """

    def __init__(self, enter: Callable[[Stage], None], imported_mb: float = 0.0) -> None:
        self._enter = enter
        self._idle_mb = stopwatch.resident_mb() - imported_mb  # the memory of Python and torch, which every worker has

    def _cost(self, started: float) -> Cost:
        return Cost(seconds=Clock.seconds() - started, peak_mb=stopwatch.peak_mb(), idle_mb=self._idle_mb)

    @singledispatchmethod
    def answer(self, request: protocol.Request[Any]) -> Any:
        raise NotImplementedError(request)

    @answer.register
    def _describe_environment(self, request: protocol.DescribeEnvironment) -> protocol.Environment:
        info = TorchInfo(gpu=None, cuda=torch.version.cuda, commit=torch.version.git_version)
        if needs.gpu("cuda"):
            info = replace(info, unusable_gpu=needs.unusable_gpu())
            uuid = None
        else:
            gpu = torch.cuda.get_device_properties()
            info = replace(info, gpu=gpu.name, gpu_mb=round(gpu.total_memory / 1e6))
            info = replace(info, cudnn=torch.backends.cudnn.version())
            uuid = str(gpu.uuid)
        return protocol.Environment(torch=info, gpu_uuid=uuid, packages=_packages())

    @answer.register
    def _describe_backend(self, request: protocol.DescribeBackend) -> BackendInfo:
        backend = None
        try:
            info = _describe_with_int8(backend := _backend(request.backend), request)
            if file := request.backend.onnx_file:
                from harness.worker import given_onnx

                return given_onnx.describe(info, file)
            return info
        except ModuleNotFoundError as error:
            if not registry.is_absent(request.backend.name, error):
                raise
            if request.external:
                return BackendInfo.lacking_in_python(one_line(error))
            packages = backend.packages(request.device) if backend else []
            return BackendInfo(unavailable=needs.install(str(error.name), packages or [str(error.name)]))

    @answer.register
    def _list_packages(self, request: protocol.ListPackages) -> protocol.Packages:
        return protocol.Packages(registry.create(request.backend).packages(request.device))

    @answer.register
    def _load_model(self, request: protocol.LoadModel) -> protocol.ModelInfo:
        return load_model.load(request.job, request.shared_with, request.onnx_files)

    @answer.register
    def _build_reference(self, request: protocol.BuildReference) -> Cost:
        started = Clock.seconds()
        program = programs.program_of(request.job)
        if request.job.tuning != "search":  # Nothing is saved from the search of `tune`.
            # The steps are packed before they see the user's examples, of which they may keep a cache.
            packing.pack(request.job, request.folder, program.pack)
        program.build_reference(request)
        return self._cost(started)

    @answer.register
    def _export(self, request: protocol.Export) -> Cost:
        program = programs.program_of(request.job)
        workload = program.workload()
        started = Clock.seconds()
        if request.onnx_file:
            from harness.worker import given_onnx

            given_onnx.export(program, workload, request.onnx_file, request)
        elif report := program.export(workload, request):
            (request.folder / EXPORT_REPORT).write_text(records.dumps(report))
        return self._cost(started)

    @answer.register
    def _build(self, request: protocol.Build) -> Cost:
        job = request.job
        program = programs.program_of(job)
        backend = _backend(protocol.BackendSource(name=request.backend, file=request.file), job.settings.precision)
        settings = _with_integers(job, request.reference) if request.integers else job.settings
        with _export_for_build(request.export, settings) as export, gpu_turns.taken(request.gpu_lock) as waits_s:
            source = _source(program, backend, export)
            started = Clock.seconds()
            program.build(backend, source, settings, request, lambda: self._enter("compile"))
            cost = self._cost(started + sum(waits_s))
        if program.wrap(backend).traces and len(settings.shapes) > 1:
            del source
            trace_guards.write(program, request.folder)
        return cost

    @answer.register
    def _measure_layers(self, request: protocol.MeasureLayers) -> protocol.LayerHarms:
        program = programs.program_of(request.job.in_fp32())
        workload = program.workload()
        calls = program.calibration_calls(workload)
        return protocol.LayerHarms(
            layer_harm.measure(workload, calls, request.job.settings, request.job.program.is_detector)
        )

    @answer.register
    def _load_backend(self, request: protocol.LoadBackend) -> protocol.LoadCost:
        if request.build is None:
            self._enter("compile")
        self._program = program = programs.program_of(request.job)
        backend = _backend(request.backend, request.job.settings.precision)
        source = _source(program, backend, request.export)
        self._loaded = LoadedBackend(
            program, backend, source, request.build, request.reference, self._enter, request.file_fit
        )
        return protocol.LoadCost(seconds=self._loaded.load_s, idle_mb=self._idle_mb)

    @answer.register
    def _verify(self, request: protocol.Verify) -> protocol.Verification:
        return self._loaded.verify(request.conditions)

    @answer.register
    def _warm_up(self, request: protocol.WarmUp) -> protocol.Done:
        self._loaded.warm_up(request.timing)
        return protocol.Done()

    @answer.register
    def _take_turn(self, request: protocol.TakeTurn) -> protocol.TimedTurn:
        calls = self._loaded.turn(request)
        return protocol.TimedTurn(calls=calls, phases_ns=self._program.phases_ns(len(calls)), cpu=turns.current_cpu())

    @answer.register
    def _count_compilations(self, request: protocol.CountCompilations) -> protocol.Count:
        return protocol.Count(self._loaded.new_compilations())

    @answer.register
    def _time_on_gpu(self, request: protocol.TimeOnGpu) -> protocol.GpuTimes:
        return protocol.GpuTimes(device_ns=self._loaded.device_ns(), host_ns=self._loaded.host_to_host_ns())

    @answer.register
    def _recheck(self, request: protocol.Recheck) -> protocol.Rechecked:
        return self._loaded.recheck(request.is_last)

    @answer.register
    def _profile(self, request: protocol.Profile) -> protocol.ProfileSteps:
        file = files.path_of("onnx", request.export) if request.export else None
        return protocol.ProfileSteps(self._loaded.profile(file if file and file.exists() else None))

    @answer.register
    def _price_breaks(self, request: protocol.PriceBreaks) -> protocol.BreakPrices:
        from harness.worker import graph_breaks  # It imports SciPy, which is slow.

        return protocol.BreakPrices(graph_breaks.prices(self._program, request.places))

    @answer.register
    def _locate_fault(self, request: protocol.LocateFault) -> protocol.LocatedFault:
        return programs.program_of(request.job).locate_fault(request)

    @answer.register
    def _describe_deployment(self, request: protocol.DescribeDeployment) -> protocol.DeploymentInfo:
        backend = registry.create(request.backend, request.precision)
        deployment = backend.deployment(request.device)
        return protocol.DeploymentInfo(deployment=deployment, reads=backend.reads, builds=_builds(backend))

    @answer.register
    def _verify_bundle(self, request: protocol.VerifyBundle) -> protocol.BundleCheck:
        program = programs.program_class(programs.named(request.program))
        backend = program.wrap(registry.create(request.backend, request.settings.precision))
        fault = verify_bundle.fault(
            request.folder, request.reference, request.artefact, backend, request.settings, program.load_saved
        )
        return protocol.BundleCheck(fault)
