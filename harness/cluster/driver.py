"""A run on a cluster, on the machine that gives the command: each model goes to a node, and the results are merged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import ray

from harness.cluster import connection, dispatch, file_transfer, node
from harness.cluster.dispatch import Began, Dispatch, Finished, Lost, Node, Task
from harness.cluster.run_writer import ClusterRunWriter
from harness.core.errors import BadInput, HarnessError
from harness.core.manifest import Cluster, Plan, PlannedBackend, Platform, Setup, Unit
from harness.core.notes import Note
from harness.results.runs import Run
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import capabilities, run_setup
from harness.runner.planning import plan as planning
from harness.runner.planning.plan import LoadedPlan
from harness.runner.progress import Progress
from harness.runner.resources import pool_for
from harness.runner.storing import opening, resume

Platforms = dict[Node, Platform]


def execute(options: RunOptions, progress: Progress, command: Sequence[str] | None, resumed: Run | None) -> Run:
    """The models are loaded here first, which finds bad input before any build, and shows which files they read."""
    assert options.cluster is not None
    with pool_for(options, progress) as pool, connection.joined(options.cluster, pool.scratch):
        progress.preparing("asking the nodes what they have")
        platforms, warnings = _ask_nodes(options, progress)
        here = planning.load_models(
            planning.survey_machine(replace(options, device="cpu"), pool, progress), pool, progress
        )
        if resumed and (before := resumed.manifest.cluster):
            platforms, device = _as_before(resumed, before, platforms), before.device
        else:
            device = _device(options, platforms)
        sent = replace(options, device=device, python_path=tuple(file_transfer.python_path()), cluster=None, asked=None)
        if (run := resumed) is None:
            cluster = _cluster(sent, run_setup.describe(here).plan, platforms)
            run = opening.create(options, here, command, cluster.setup_of(cluster.units), cluster)
        with opening.working_on(run, here, pool, progress):
            store = ClusterRunWriter(run)
            store.reopen()
            for warning in warnings:
                store.warn(warning)
            _run_tasks(dict(_tasks(sent, here, pool.scratch, platforms, store)), store, progress)
            store.put_in_order()
        return run


def _ask_nodes(options: RunOptions, progress: Progress) -> tuple[Platforms, list[Note]]:
    """What each node is, and why any are left out."""
    code = node.our_code()
    tasks = {
        Task(node.describe, lambda: (code,), [one], alone=False, gpu=one.gpus > 0): one for one in dispatch.alive()
    }
    messages = Dispatch(list(tasks), progress.tick)
    platforms = {tasks[task]: message for task, message in messages if isinstance(message, Platform)}
    faults = {one: f"{one} ({task.losses[0].why})" for task, one in tasks.items() if one not in platforms}
    if not platforms:
        causes = "; ".join(faults.values()) or "none has a CPU"
        raise BadInput(f"no node of the cluster at {options.cluster} can run models: {causes}")
    warnings = [Note(f"{fault} was left out.", redacted=f"{one} was left out.") for one, fault in faults.items()]
    return {one: platforms[one] for one in sorted(platforms)}, warnings


def _as_before(run: Run, cluster: Cluster, platforms: Platforms) -> Platforms:
    """The nodes that are like one which the run began with. Every unit that is left must have one."""
    same = {one: platform for one, platform in platforms.items() if platform.name in cluster.platforms}
    machines = [one.machine for one in same.values() if cluster.device != "cuda" or one.machine.gpu]
    for unit in (unit for unit in cluster.units if not unit.finished):
        before = cluster.platforms[unit.platform]
        if not any(unit.machine in (None, machine.name) for machine in machines) and before not in same.values():
            nearest = min(platforms.values(), key=lambda one: one.machine.name != before.machine.name)
            plan = replace(unit.plan, backends=[])
            resume.require_same_platform(run, Setup(plan, before, []), Setup(plan, nearest, []))
    return same


def _device(options: RunOptions, platforms: Platforms) -> str | None:
    """None leaves it to each kind of machine."""
    if options.device:
        return options.device
    for platform in platforms.values():
        capabilities.require_no_unusable_gpu(platform.torch)
    if options.on_each:
        return None
    return "cuda" if any(platform.machine.gpu for platform in platforms.values()) else "cpu"


def _capable(device: str | None, platforms: Platforms) -> list[Node]:
    """If none has a GPU, any can say that the rows are unavailable."""
    return [one for one, platform in platforms.items() if device == "cuda" and platform.machine.gpu] or list(platforms)


def _nodes_for(options: RunOptions, machine: str | None, platforms: Platforms) -> list[Node]:
    """Those that a unit may run on. Ray chooses among them."""
    found = [one for one in _capable(options.device, platforms) if machine in (None, platforms[one].machine.name)]
    threads = max((config.threads for config in options.configs if config.threads_asked), default=1)
    return [one for one in found if one.cpus >= threads] or found


def _of_model(options: RunOptions, name: str) -> RunOptions:
    return replace(options, configs=tuple(config for config in options.configs if config.model.name == name))


def _cluster(options: RunOptions, plan: Plan, platforms: Platforms) -> Cluster:
    """With a unit for each model, and with `--on each`, for each kind of machine."""

    def unit(name: str, machine: str | None) -> Unit:
        own = _of_model(options, name)
        models = [replace(model, cache=None) for model in plan.models if model.name == name]
        backends = [PlannedBackend(name=one.name, version=None, note=None) for one in own.backends]
        return Unit(
            model=name,
            machine=machine,
            platform=platforms[_nodes_for(own, machine, platforms)[0]].name,
            plan=replace(plan, models=models, backends=backends, device=options.device or "cpu"),
            begun=False,
            finished=False,
            warning_notes=[],
        )

    machines: Sequence[str | None] = [None]
    if options.on_each:
        machines = sorted({platforms[one].machine.name for one in _capable(options.device, platforms)})
    names = dict.fromkeys(config.model.name for config in options.configs)
    return Cluster(
        on="each" if options.on_each else "once",
        device=options.device,
        platforms={platform.name: platform for platform in platforms.values()},
        units=[unit(name, machine) for machine in machines for name in names],
        warning_notes=[],
    )


def _tasks(
    options: RunOptions, here: LoadedPlan, scratch: Path, platforms: Platforms, store: ClusterRunWriter
) -> Iterator[tuple[Task, Unit]]:
    @cache
    def examples(path: str | None, only_images: bool) -> list[Any]:
        return list(map(ray.put, file_transfer.chunks(file_transfer.examples(path, only_images)))) if path else []

    @cache
    def uploads(name: str) -> list[list[Any]]:
        models = [model for model in here.cases if model.spec.name == name]
        paths = file_transfer.of_model(models, options.folder, scratch)
        spec = models[0].spec
        return [list(map(ray.put, file_transfer.chunks(paths))), examples(spec.data_path, spec.data is None)]

    def arguments(unit: Unit) -> tuple[Any, ...]:
        return _of_model(options, unit.model), uploads(unit.model), store.kept(unit)

    for unit in (unit for unit in store.units if not unit.finished):
        nodes = _nodes_for(_of_model(options, unit.model), unit.machine, platforms)
        yield Task(node.run, partial(arguments, unit), nodes, gpu=all(one.gpus >= 1 for one in nodes)), unit


def _run_tasks(units: dict[Task, Unit], store: ClusterRunWriter, progress: Progress) -> None:
    def show_count() -> None:
        done = sum(unit.finished for unit in store.units)
        running = [f"{unit.model} on {task.node}" for task, unit in units.items() if task.node and not unit.finished]
        progress.stage(
            f"{done} of {len(store.units)} models done" + (f"; running {', '.join(running)}" if running else "")
        )

    missing = []
    show_count()
    for task, message in Dispatch(list(units), progress.tick):
        unit = units[task]
        if isinstance(message, node.NodeUpdate):
            store.add(unit, message)
            for row in message.rows:
                progress.result(replace(row, heat=f"{row.title} ({row.machine})") if unit.machine else row)
        elif isinstance(message, Began):
            store.begin(unit)
            show_count()
        elif isinstance(message, Finished):
            store.finish(unit)
            show_count()
        elif isinstance(message, Lost) and message.again:
            warning = f"{unit.model} was lost ({message.why}), and went to another node."
            store.warn(Note(warning, redacted=f"{unit.model} was lost, and went to another node."))
            progress.waiting(warning)
        elif isinstance(message, Lost):
            missing.append(f"{unit.model} ({'; '.join(map(str, task.losses))})")
            task.node = None
    if missing:
        raise HarnessError(f"no node could finish {', '.join(missing)}; check the nodes")
