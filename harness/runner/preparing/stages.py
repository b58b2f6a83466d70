"""The reference, export, build and verify stages. Each is one request to a new worker; the first three are cached."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from harness.core import protocol
from harness.core.errors import Failure
from harness.core.protocol import DYNAMO
from harness.results.cache import Artefact, BuildCost, Cache
from harness.runner.host import machine
from harness.runner.planning import cache_keys
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.planning.plan import LEAST_TIMEOUT_S, LoadedPlan
from harness.runner.preparing.backend_process import Artefacts, BackendProcess, folder_of
from harness.runner.preparing.outcomes import Outcome, Verified, timeable
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

_EXPORTERS = {"exported": [DYNAMO], "onnx": [DYNAMO, "torchvision", "onnxscript"]}  # their imports
_BUILD_MB = 2000  # a guess at what a build needs: this, and `_BUILD_COPIES` times what loading the model took
_BUILD_COPIES = 4


def _exporter(case: Case) -> Interpreter:
    model = case.model.built_as
    return model.interpreter([] if model.kind.is_exported or case.source.onnx_file else _EXPORTERS[case.info.reads])


class Stages:
    """Each stage raises `Failure`, and returns None if the case's backend does not need it."""

    def __init__(self, pool: WorkerPool, cache: Cache, progress: Progress, plan: LoadedPlan) -> None:
        self._pool, self._cache, self._progress = pool, cache, progress
        self._timeout_s, self._timed, self._gpu = plan.options.timeout_s, plan.options.timed, plan.capabilities.gpu
        self._only_checks = plan.options.verb == "check"
        self._failed: dict[str, Failure] = {}  # by key, so that an export fails once for all that read it
        self._making: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def _cached(
        self,
        key: str,
        case: Case,
        request: Callable[[Path], protocol.Request[protocol.Cost]],
        *,
        doing: str,
        content: str,
        log: Path,
        timeout_s: float,
        interpreter: Interpreter,
    ) -> Artefact:
        """The cache's entry. If there is none, a worker gets the `request` for a folder to fill."""

        def make(folder: Path) -> BuildCost:
            self._progress.step(case.row, doing)
            with self._pool.start(log, interpreter=interpreter) as worker:
                cost = worker.call(request(folder), timeout_s)
                self._progress.step(case.row, None)
                return BuildCost(cost.seconds, max(cost.peak_mb, worker.tree_peak_mb) - cost.idle_mb)

        with self._making[key]:
            if key in self._failed:
                raise self._failed[key]
            try:
                return self._cache.fetch(key, make, case.model.spec.name, content)
            except Failure as failure:
                self._failed[key] = failure
                raise

    def _reference_of(self, model: LoadedModel, case: Case) -> Artefact:
        def request(folder: Path) -> protocol.BuildReference:
            return protocol.BuildReference(
                job=model.job({}),
                folder=folder,
                inputs=model.inputs,
                tolerance=model.config.tolerance,
                int8_budget=model.config.int8_budget,
            )

        return self._cached(
            cache_keys.reference(model),
            case,
            request,
            doing="computing the reference",
            content="reference",
            log=model.log("reference"),
            timeout_s=max(self._timeout_s, LEAST_TIMEOUT_S),
            interpreter=model.interpreter(),
        )

    def reference(self, case: Case) -> Artefact | None:
        return self._reference_of(case.model, case) if case.info.runs else None

    def export(self, case: Case) -> Artefact | None:
        model, form = case.model.built_as, case.info.reads
        if form == "module":
            return None

        def request(folder: Path) -> protocol.Export:
            return protocol.Export(
                job=model.job({}),
                folder=folder,
                form=form,
                dynamic_int8=case.dynamic_int8,
                onnx_file=case.source.onnx_file,
                plain=case.plain_export,
            )

        return self._cached(
            cache_keys.export(case),
            case,
            request,
            doing="exporting",
            content=form,
            log=model.log(f"export {cache_keys.export(case)}"),
            timeout_s=self._timeout_s,
            interpreter=_exporter(case),
        )

    def build(self, case: Case, export: Artefact | None) -> Artefact | None:
        model, backend = case.model.built_as, case.backend
        if not case.info.builds:
            return None
        reference = self._reference_of(model, case) if case.needs_integers and case.info.runs else None

        def request(folder: Path) -> protocol.Build:
            return protocol.Build(
                job=model.job(case.options, case.recipe),
                folder=folder,
                backend=backend.variant,
                export=folder_of(export),
                integers=case.needs_integers,
                reference=folder_of(reference),
            )

        return self._cached(
            cache_keys.build(case),
            case,
            request,
            doing="building",
            content=backend.name,
            log=case.build_log,
            timeout_s=self._timeout_s,
            interpreter=case.interpreter(building=True),
        )

    def verify(self, case: Case, artefacts: Artefacts) -> Verified:
        """The worker is left paused, to be timed first."""
        self._progress.step(case.row, "verifying")
        self._pool.wait_until_idle()  # its first call is timed
        if self._timed and case.info.libraries and not case.info.times_kernels and machine.usable_threads() > 1:
            self._pool.preload([case.interpreter()], next_trial=True)  # it traces the model on one core
        key = cache_keys.build(case)
        process = BackendProcess(case, artefacts, self._pool, self._timeout_s, lambda: self._cache.discard(key))
        started, free_mb = time.monotonic(), self._gpu.free_mb() if self._gpu else 0.0
        worker = process.start()
        load = process.load()
        load_s = time.monotonic() - started
        found = process.call(protocol.Verify())
        gpu_memory_mb = self._gpu.taken_mb(worker.pid, free_mb) if self._gpu else None
        if found.verdict.status == "wrong":
            process.stop()
        return Verified(
            case=case,
            artefacts=artefacts,
            process=process,
            load=load,
            verification=found,
            start_s=load_s + found.build_shape_s + found.first_call_s + found.call_s,
            load_peak_mb=worker.tree_peak_mb,
            gpu_memory_mb=gpu_memory_mb,
        )

    def keep_or_stop_worker(self, outcome: Outcome, earlier: Sequence[Outcome]) -> None:
        """Keep the worker that verified a case alive for timing or profiling, unless it would obstruct the next build.

        `earlier` has the outcomes of the model's other cases so far, whose workers may hold memory on the GPU too.
        """
        if not isinstance(outcome, Verified) or (worker := outcome.process.worker) is None:
            return
        waiting = [verified for verified in timeable([*earlier, outcome]) if verified.process.worker]
        held_mb = sum(verified.gpu_memory_mb or 0 for verified in waiting)
        crowds_gpu = self._gpu is not None and (self._gpu.exclusive or held_mb > self._gpu.free_mb())
        if self._only_checks or crowds_gpu:
            outcome.process.stop()
        else:
            self._pool.spare[worker] = worker.held_mb()

    def _preload(self, cases: Sequence[Case]) -> None:
        """Have the imports that these cases need done while other work goes on."""
        exported = (case for case in cases if case.info.reads != "module")
        exporters = [_exporter(case) for case in exported if not self._cache.find(cache_keys.export(case))]
        self._pool.preload([*exporters, *(case.interpreter() for case in cases if case.info.runs)])

    def build_ahead(self, cases: Sequence[Case]) -> None:
        """Make these cases' exports and builds in parallel, one on each core, and leave them in the cache.

        This only saves time: `export` and `build` then find their results there, and make whatever is still missing.
        The reference comes first, since it uses every core.

        A build that times kernels has its device to itself: on a CPU it waits for its own stage, and on a GPU such
        builds take turns beside the others, which only use the CPU.

        Failures are kept for when the stage is asked for, but what ran out of time or memory is then tried again alone.
        """
        cases = [case for case in cases if not case.broken and not case.info.unavailable]
        self._preload(cases)
        builds = [case for case in cases if case.info.builds and (self._gpu or not case.times_kernels)]
        need_mb = max((_BUILD_MB + _BUILD_COPIES * case.model.info.peak_mb for case in builds), default=_BUILD_MB)
        at_once = min(len(builds), machine.usable_threads(), int(machine.available_mb() / need_mb))
        if at_once < 2 or (self._gpu and self._gpu.exclusive):
            return
        device = threading.Lock()

        def build(case: Case) -> None:
            with suppress(Failure):
                export = self.export(case)
                with device if case.times_kernels else nullcontext():
                    self.build(case, export)

        with suppress(Failure):
            for case in cases:
                self.reference(case)
            known = set(self._failed)
            self._pool.side_by_side(build, builds, at_once)
            for key in self._failed.keys() - known:
                if self._failed[key].symptom in ("timeout", "out_of_memory"):
                    del self._failed[key]
