"""The reference, export, build and verify stages. Each runs in a new worker, unless its result is in the cache."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.core import protocol
from harness.core.errors import Failure
from harness.core.protocol import DYNAMO
from harness.core.tuning import LayerHarm
from harness.results.cache import Artefact, BuildCost, Cache
from harness.runner.planning import cache_keys
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.planning.plan import LEAST_TIMEOUT_S, LoadedPlan
from harness.runner.preparing.backend_process import Artefacts, BackendProcess, folder_of
from harness.runner.preparing.outcomes import Evidence, Outcome, Verified, timeable
from harness.runner.preparing.scopes import scope_of
from harness.runner.preparing.status_cache import StatusCache
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

# The slow imports that each form of export needs.
_EXPORT_IMPORTS = {"exported": [DYNAMO], "onnx": [DYNAMO, "torchvision", "onnxscript"]}
_EXAMPLES_PER_TIMEOUT = 50  # The reference stage runs all of the user's examples, so its time-out grows with them.


def _export_interpreter(case: Case) -> Interpreter:
    """Return the interpreter for the worker that exports the case's model."""
    model = case.model.built_as
    return model.interpreter(
        [] if model.kind.is_exported or case.source.onnx_file else _EXPORT_IMPORTS[case.info.reads]
    )


class Stages:
    """Runs the stages for a case. A stage raises `Failure` if it fails, and returns None if the backend skips it."""

    def __init__(self, pool: WorkerPool, cache: Cache, progress: Progress, plan: LoadedPlan) -> None:
        self._pool = pool
        self._cache = cache
        self._progress = progress
        self._timeout_s = plan.options.timeout_s
        self._gpu = plan.capabilities.gpu
        self._only_checks = plan.options.verb == "check"
        self.statuses = StatusCache(cache, plan.options.verb)
        # Failures are remembered by cache key, so that an export which several backends read is tried only once.
        self._failed: dict[str, Failure] = {}
        # Each cache key has a lock, so that two threads never make the same entry.
        self._key_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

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
        """Return the cache entry with this key. If it is missing, have a new worker make it.

        `request` takes the folder to fill, and returns the request for the worker. `doing` is shown as the case's
        progress, and `content` tells the cache what the entry holds.
        """

        def make(folder: Path) -> BuildCost:
            self._progress.step(case.row, doing)
            lost_s = 0.0
            while True:
                started = time.monotonic()
                try:
                    with self._pool.start(log, interpreter=interpreter) as worker:
                        cost = worker.call(request(folder), timeout_s)
                        self._progress.step(case.row, None)
                        return BuildCost(lost_s + cost.seconds, max(cost.peak_mb, worker.tree_peak_mb) - cost.idle_mb)
                except Failure as failure:
                    if not case.model.kind.resume_build(folder, failure):
                        raise
                    lost_s += time.monotonic() - started

        with self._key_locks[key]:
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
                job=model.judged_as.job({}),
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
            timeout_s=max(self._timeout_s, LEAST_TIMEOUT_S) * (1 + (model.info.examples or 0) // _EXAMPLES_PER_TIMEOUT),
            interpreter=model.interpreter(),
        )

    def reference(self, case: Case) -> Artefact | None:
        """Return the inputs and reference outputs against which the case is verified."""
        return self._reference_of(case.model, case) if case.info.runs else None

    def export(self, case: Case) -> Artefact | None:
        """Return the model exported in the form that the case's backend reads."""
        model = case.model.built_as
        form = case.info.reads
        if form == "module":
            return None
        float_export = None
        if model.settings.precision == "int8" and model.kind.has_one_export and not case.source.onnx_file:
            float_export = self.export(replace(case, model=model.in_fp32()))

        def request(folder: Path) -> protocol.Export:
            return protocol.Export(
                job=model.job({}),
                folder=folder,
                form=form,
                dynamic_int8=case.dynamic_int8,
                onnx_file=case.source.onnx_file,
                plain=case.plain_export,
                float_export=folder_of(float_export),
            )

        export = self._cached(
            cache_keys.export(case),
            case,
            request,
            doing="quantising" if float_export else "exporting",
            content=form,
            log=model.log(f"export {cache_keys.export(case)}"),
            timeout_s=self._timeout_s,
            interpreter=_export_interpreter(case),
        )
        if float_export is None:
            return export
        first, second = float_export.cost, export.cost
        return replace(export, cost=BuildCost(first.seconds + second.seconds, max(first.memory_mb, second.memory_mb)))

    def build(self, case: Case, export: Artefact | None, gpu_lock: Path | None = None) -> Artefact | None:
        """Return the backend's build of the model, made with the case's current recipe.

        With `gpu_lock`, the worker takes turns on the GPU with the other builds that have that file.
        """
        model = case.model.built_as
        backend = case.backend
        if not case.info.builds:
            return None
        reference = self._reference_of(model, case) if case.build_needs_reference and case.info.runs else None

        def request(folder: Path) -> protocol.Build:
            return protocol.Build(
                job=model.job(case.options, case.recipe),
                folder=folder,
                backend=backend.variant,
                export=folder_of(export),
                integers=case.needs_integers,
                reference=folder_of(reference),
                file=None if case.source.onnx_file else backend.file,
                gpu_lock=gpu_lock,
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

    def _verify_in(self, process: BackendProcess, case: Case, artefacts: Artefacts) -> Evidence:
        self._progress.step(case.row, "verifying")
        self._pool.wait_until_idle()  # The first call is timed, so no fork server may be importing.
        started = time.monotonic()
        free_mb = self._gpu.free_mb() if self._gpu else 0.0
        worker = process.start()
        load = process.load()
        load_s = time.monotonic() - started
        verification = process.call(protocol.Verify(scope_of(case, artefacts).conditions))
        gpu_memory_mb = self._gpu.taken_mb(worker.pid, free_mb) if self._gpu else None
        if verification.verdict.status == "wrong":
            process.stop()
        return Evidence(
            load=load,
            verification=verification,
            start_s=load_s + verification.build_shape_s + verification.first_call_s + verification.call_s,
            load_peak_mb=worker.tree_peak_mb,
            gpu_memory_mb=gpu_memory_mb,
        )

    def verify(self, case: Case, artefacts: Artefacts) -> Verified:
        """Load the backend in a new worker, and compare its outputs with the reference.

        Unless the outputs are wrong, the worker is left paused, so that the first trial of timing can use it. No worker
        is started for a case whose status is in the cache.
        """
        build_key = cache_keys.build(case)
        process = BackendProcess(case, artefacts, self._pool, self._timeout_s, lambda: self._cache.discard(build_key))
        if evidence := self.statuses.find(case, artefacts):
            return Verified(case=case, artefacts=artefacts, process=process, is_cached=True, **vars(evidence))
        evidence = self._verify_in(process, case, artefacts)
        self.statuses.store(case, artefacts, evidence)
        return Verified(case=case, artefacts=artefacts, process=process, **vars(evidence))

    def measure_layers(self, model: LoadedModel) -> list[LayerHarm]:
        """Return the model's layers, beginning with the layer that its precision harms most."""
        with self._pool.start(model.log("layers"), interpreter=model.interpreter()) as worker:
            return worker.call(protocol.MeasureLayers(model.job({})), max(self._timeout_s, LEAST_TIMEOUT_S)).layers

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

    def preload(self, cases: Sequence[Case]) -> None:
        """Start the fork servers that these cases need, so that their imports run in the background."""
        exported = (case for case in cases if case.info.reads != "module")
        exporters = [_export_interpreter(case) for case in exported if not self._cache.find(cache_keys.export(case))]
        unbuilt = (case for case in cases if case.info.builds and not self._cache.find(cache_keys.build(case)))
        builders = [case.interpreter(building=True) for case in unbuilt]
        loaded = (case for case in cases if case.info.runs and not (self._only_checks and self.statuses.has(case)))
        self._pool.preload([*exporters, *builders, *(case.interpreter() for case in loaded)])

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """Forget the steps that run out of time or memory within the block, so that each is tried again alone."""
        earlier_failures = set(self._failed)
        yield
        for key in self._failed.keys() - earlier_failures:
            if self._failed[key].symptom in ("timeout", "out_of_memory"):
                del self._failed[key]
