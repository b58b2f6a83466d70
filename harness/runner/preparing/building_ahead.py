"""Make the exports and builds of several models side by side, and leave them in the cache.

This only saves time. `prepare` then finds the results in the cache, and makes whatever is still missing. A failure is
remembered, and raised when its stage is called.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from harness.core.errors import Failure
from harness.runner.host import machine
from harness.runner.host.gpu import Gpu
from harness.runner.planning import cache_keys
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.preparing.stages import Stages
from harness.runner.processes.workers import WorkerPool

# A build is estimated to need `_BUILD_MB` of memory, plus `_BUILD_COPIES` times the peak of loading the model.
_BUILD_MB = 2000
_BUILD_COPIES = 4
_BUILDS_PER_CORE = 4  # More builds in a batch would delay the first result, and would hardly keep the cores busier.

Step = Callable[[], object]


def batches(pending: Mapping[LoadedModel, Sequence[Case]], cache_limit_mb: float) -> Iterator[list[LoadedModel]]:
    """Yield the models in order, in batches that have enough builds for every core and that fit in the cache."""
    most_builds = _BUILDS_PER_CORE * machine.usable_threads()
    batch: list[LoadedModel] = []
    builds = 0
    size_mb = 0.0
    for model, cases in list(pending.items()):
        own_builds = max(sum(case.info.builds for case in cases), 1)
        # The reference, the export and each build hold a copy of the weights.
        own_mb = (own_builds + 2) * model.job({}).snapshot_file.stat().st_size / 1e6
        if batch and (builds + own_builds > most_builds or size_mb + own_mb > cache_limit_mb):
            yield batch
            batch, builds, size_mb = [], 0, 0.0
        batch.append(model)
        builds += own_builds
        size_mb += own_mb
    if batch:
        yield batch


def _attempt(step: Step) -> None:
    with suppress(Failure):
        step()


class _Builder:
    """Lists the steps that make these cases' artefacts, in the order in which free cores should take them."""

    def __init__(self, cases: Sequence[Case], stages: Stages, pool: WorkerPool, gpu: Gpu | None) -> None:
        self._stages = stages
        self._gpu_lock = pool.scratch / "gpu.lock"
        # On a CPU, a build that times kernels needs the whole machine, so it is left for `prepare`.
        self.builds = [case for case in cases if case.info.builds and (gpu or not case.times_kernels)]
        self.need_mb = _BUILD_MB + _BUILD_COPIES * max((case.model.info.peak_mb for case in self.builds), default=0)
        self._sharing = [case for case in self.builds if case.shares_gpu_while_building]
        self._alone = [case for case in self.builds if case.times_kernels and case not in self._sharing]
        self._gpu_room = threading.Semaphore(max(int(gpu.free_mb() / self.need_mb), 1) if gpu else 1)
        self._shared_builds_done = threading.Semaphore(0)

    def _build(self, case: Case) -> None:
        self._stages.build(case, self._stages.export(case))

    def _build_sharing_gpu(self, case: Case) -> None:
        try:
            with self._gpu_room:
                self._stages.build(case, self._stages.export(case), self._gpu_lock)
        finally:
            self._shared_builds_done.release()

    def _build_alone_on_gpu(self) -> None:
        """Make the builds that time kernels throughout, one at a time, once the builds that share the GPU are done."""
        for _ in self._sharing:
            self._shared_builds_done.acquire()
        for case in self._alone:
            _attempt(partial(self._build, case))

    def steps(self) -> list[Step]:
        """Return the steps. One that waits for another comes after it, so the other has started by then."""
        on_cpu = [case for case in self.builds if not case.times_kernels]
        exports = {cache_keys.export(case): case for case in self.builds if case.info.reads != "module"}
        return [
            *(partial(self._build_sharing_gpu, case) for case in self._sharing),
            *(partial(self._build, case) for case in on_cpu if case.info.reads == "module"),
            *(partial(self._stages.export, case) for case in exports.values()),
            *([self._build_alone_on_gpu] if self._alone else []),
            *(partial(self._build, case) for case in on_cpu if case.info.reads != "module"),
        ]


def build_ahead(cases: Sequence[Case], stages: Stages, pool: WorkerPool, gpu: Gpu | None) -> None:
    """Make the artefacts of these cases, with a step on each core as far as memory allows."""
    cases = [case for case in cases if not case.import_failure and not case.info.unavailable]
    stages.preload(cases)
    builder = _Builder(cases, stages, pool, gpu)
    at_once = min(machine.usable_threads(), int(machine.available_mb() / builder.need_mb))
    if len(builder.builds) < 2 or at_once < 2 or (gpu and gpu.exclusive):
        return
    for case in cases:  # Each reference uses every core, so they come first.
        _attempt(partial(stages.reference, case))
    with stages.side_by_side():
        pool.side_by_side(_attempt, builder.steps(), at_once)
