"""What the stages of one run share: its worker processes, the cache, and the lock on the machine."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module

from harness.results.cache import Cache
from harness.runner.host.lock import MachineLock
from harness.runner.options.run_options import RunOptions
from harness.runner.planning.cases import LoadedModel
from harness.runner.planning.plan import LoadedPlan
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

# Pruning the cache looks at every file, so between models it waits until this share of the limit has been added.
_PRUNE_AFTER = 0.02
# The value of TORCH_LOGS for `explain`, which reads a worker's log to learn why a model is slow in PyTorch's compiler.
_EXPLAIN_LOGS = "graph_breaks,recompiles"
# These modules are slow to import, so the parent imports them while it would otherwise wait for the first fork server.
# PyArrow imports pandas when it first builds a table, and the run's page has charts.
_LATER_IMPORTS = ("pandas", "matplotlib.figure")
_TIMING_MODULE = "harness.runner.timing.timing_loop"


def pool_for(options: RunOptions, progress: Progress) -> WorkerPool:
    """Return a pool whose workers have the environment that these options need."""
    pool = WorkerPool(options.threads, progress.tick, options.cache, options.folder, options.gpu_index)
    if options.verb == "explain":
        pool.environment["TORCH_LOGS"] = _EXPLAIN_LOGS
    if options.python_path:
        pool.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*options.python_path, os.getenv("PYTHONPATH")]))
    return pool


@dataclass(frozen=True)
class Resources:
    pool: WorkerPool
    cache: Cache
    lock: MachineLock
    progress: Progress

    def prune_cache(self, plan: LoadedPlan, pending: Collection[LoadedModel]) -> None:
        """Bring the cache back within its limit after a batch of models. `pending` holds those that have yet to run.

        Nothing is removed while a pending model shares a build with a finished model, as happens with `--dynamic`.
        """
        built = {model.built_as for model in plan.cases if model not in pending}
        if any(model.built_as in built for model in pending):
            return
        self.cache.release()
        limit_mb = plan.options.cache_limit_mb
        if not pending or self.cache.unpruned_mb > _PRUNE_AFTER * limit_mb:
            with self.lock.building():
                self.cache.prune(limit_mb)


@contextmanager
def open_resources(options: RunOptions, progress: Progress) -> Iterator[Resources]:
    """Open the pool and the cache, and start the first fork servers, which import torch in the background."""
    with pool_for(options, progress) as pool, Cache(options.cache, pool.tick) as cache:
        lock = MachineLock(options.lock, progress, pool.wait_until_idle)
        with lock.building():
            pool.preload([Interpreter(options.configs[0].threads)])
            if options.timed:
                import_module(_TIMING_MODULE)
            for module in _LATER_IMPORTS:
                with suppress(ImportError):  # A run needs neither pandas nor matplotlib.
                    import_module(module)
        yield Resources(pool, cache, lock, progress)
