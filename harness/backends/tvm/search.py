"""MetaSchedule's search, as a program: TASKS TARGET DATABASE. It goes on until it is killed or its stdin closes."""

import importlib.util
import os
import platform
import sys
import threading
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.builder import BuilderInput, BuilderResult, PyBuilder, local_builder
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind

# MetaSchedule's defaults are meant for hours of search: one round of them would outlast a budget of minutes.
_TRIALS_PER_ROUND = 8
_POPULATION = 64
_GENERATIONS = 2
_COMPILE_S = 60


def _compile(candidate: tuple[tvm.IRModule, tvm.target.Target]) -> str:
    return str(local_builder.default_export(tvm.tirx.build(*candidate)))


@derived_object
class _Builder(PyBuilder):  # type: ignore[misc]
    """Like LocalBuilder, which starts new workers for every round, and that takes longer than the round."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.pool = PopenPoolExecutor(max_workers=workers, timeout=_COMPILE_S)

    def build(self, inputs: list[BuilderInput]) -> list[BuilderResult]:
        results = self.pool.map_with_error_catching(_compile, [(one.mod, one.target) for one in inputs])
        return [
            BuilderResult(one.value, None) if one.status == StatusKind.COMPLETE else BuilderResult(None, str(one.value))
            for one in results
        ]


def _follow_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _register_cpu_intrinsics() -> None:
    """MetaSchedule imports a package that parses every GPU's intrinsics too, which takes a minute or more."""
    name = "tvm.s_tir.tensor_intrin"
    if (spec := importlib.util.find_spec(name)) is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)  # never executed
    importlib.import_module(f"{name}.{'x86' if platform.machine() in ('x86_64', 'AMD64') else 'arm_cpu'}")


def main(order: str, description: str, folder: str) -> None:
    threading.Thread(target=_follow_the_parent, daemon=True).start()
    _register_cpu_intrinsics()
    target, tasks = tvm.target.Target(description), tvm.ir.load_json(Path(order).read_text())
    threads = int(target.attrs["num-cores"])
    contexts = [
        meta_schedule.TuneContext(
            module,
            target=target,
            space_generator="post-order-apply",
            search_strategy=meta_schedule.search_strategy.EvolutionarySearch(
                population_size=_POPULATION, init_min_unmeasured=_TRIALS_PER_ROUND, genetic_num_iters=_GENERATIONS
            ),
            task_name=f"kernel{number}",
            num_threads=threads,
        )
        for number, (module, _) in enumerate(tasks)
    ]
    measuring = meta_schedule.runner.EvaluatorConfig(number=1, min_repeat_ms=30)
    meta_schedule.tune_tasks(
        tasks=contexts,
        task_weights=[float(worth) for _, worth in tasks],
        work_dir=folder,
        max_trials_global=10**9,
        num_trials_per_iter=_TRIALS_PER_ROUND,
        builder=_Builder(threads),
        runner=meta_schedule.runner.LocalRunner(evaluator_config=measuring),
        task_scheduler="round-robin",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
