"""MetaSchedule's search, as a program: TASKS TARGET DATABASE. It goes on until it is killed or its stdin closes."""

import importlib.util
import os
import platform
import sys
import threading
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule

# MetaSchedule's defaults are meant for hours of search: one round of them would outlast a budget of minutes.
_TRIALS_PER_ROUND = 8
_POPULATION = 64
_GENERATIONS = 2


def _follow_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _register_cpu_intrinsics() -> None:
    """MetaSchedule imports a package that parses every GPU's intrinsics too: minutes, in each of its processes."""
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
        builder=meta_schedule.builder.LocalBuilder(max_workers=threads, timeout_sec=120, initializer=_register_cpu_intrinsics),
        runner=meta_schedule.runner.LocalRunner(evaluator_config=measuring),
        task_scheduler="round-robin",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
