"""Drive a run on a cluster from the machine where the command was given.

The run is split into units. A unit is one model, or with `--on each`, one model on one type of machine. Each unit is
sent to a node, and the nodes' results are merged into one stored run.
"""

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
    """Carry out a run on the cluster, and return it once it has finished.

    The models are first loaded on this machine. Loading finds bad input before any build, and shows which files each
    model reads and so must be sent to its node.
    """
    assert options.cluster is not None
    with pool_for(options, progress) as pool, connection.joined(options.cluster, pool.scratch):
        progress.preparing("asking the nodes for their hardware and versions")
        platforms, warnings = _ask_nodes(options, progress)
        survey = planning.survey_machine(replace(options, device="cpu"), pool, progress)
        local_plan = planning.load_models(survey, pool, progress)
        if resumed and (stored_cluster := resumed.manifest.cluster):
            platforms = _nodes_to_resume_on(resumed, stored_cluster, platforms)
            device = stored_cluster.device
        else:
            device = _device(options, platforms)
        node_options = replace(
            options, device=device, python_path=tuple(file_transfer.python_path()), cluster=None, user_arguments=None
        )
        if (run := resumed) is None:
            cluster = _plan_cluster(node_options, run_setup.describe(local_plan).plan, platforms)
            run = opening.create(options, local_plan, command, cluster.setup_of(cluster.units), cluster)
        with opening.working_on(run, local_plan, pool, progress):
            store = ClusterRunWriter(run)
            store.reopen()
            for warning in warnings:
                store.warn(warning)
            _run_tasks(dict(_tasks(node_options, local_plan, pool.scratch, platforms, store)), store, progress)
            store.put_in_order()
        return run


def _ask_nodes(options: RunOptions, progress: Progress) -> tuple[Platforms, list[Note]]:
    """Return the platform of each usable node, and a warning for each node that is left out."""
    code = node.our_code()
    tasks = {
        Task(node.describe, lambda: (code,), [member], alone=False, gpu=member.gpus > 0): member
        for member in dispatch.alive()
    }
    messages = Dispatch(list(tasks), progress.tick)
    platforms = {tasks[task]: message for task, message in messages if isinstance(message, Platform)}
    faults = {member: f"{member} ({task.losses[0].why})" for task, member in tasks.items() if member not in platforms}
    if not platforms:
        causes = "; ".join(faults.values()) or "none has a CPU"
        raise BadInput(f"no node of the cluster at {options.cluster} can run models: {causes}")
    warnings = [Note(f"{fault} was left out.", redacted=f"{member} was left out.") for member, fault in faults.items()]
    return {member: platforms[member] for member in sorted(platforms)}, warnings


def _nodes_to_resume_on(run: Run, cluster: Cluster, platforms: Platforms) -> Platforms:
    """Return the nodes whose platform is among those that the run started with.

    Raise `BadInput`, naming what has changed, if an unfinished unit has no such node to run on.
    """
    unchanged = {member: platform for member, platform in platforms.items() if platform.name in cluster.platforms}
    machines = [platform.machine for platform in unchanged.values() if cluster.device != "cuda" or platform.machine.gpu]
    for unit in (unit for unit in cluster.units if not unit.finished):
        original = cluster.platforms[unit.platform]
        if not any(unit.machine in (None, machine.name) for machine in machines) and original not in unchanged.values():
            nearest = min(platforms.values(), key=lambda platform: platform.machine.name != original.machine.name)
            plan = replace(unit.plan, backends=[])
            resume.require_same_platform(run, Setup(plan, original, []), Setup(plan, nearest, []))
    return unchanged


def _device(options: RunOptions, platforms: Platforms) -> str | None:
    """Return the device for the whole run, or None if each type of machine chooses its own."""
    if options.device:
        return options.device
    for platform in platforms.values():
        capabilities.require_no_unusable_gpu(platform.torch)
    if options.on_each:
        return None
    return "cuda" if any(platform.machine.gpu for platform in platforms.values()) else "cpu"


def _capable(device: str | None, platforms: Platforms) -> list[Node]:
    """Return the nodes that have the device. If no node has a GPU, return all, since any can report the GPU missing."""
    return [member for member, platform in platforms.items() if device == "cuda" and platform.machine.gpu] or list(
        platforms
    )


def _nodes_for(options: RunOptions, machine: str | None, platforms: Platforms) -> list[Node]:
    """Return the nodes among which Ray may place a unit. `machine` is the type of machine that it needs, if any.

    Nodes with fewer CPUs than the threads that the user asked for are left out, unless no node has enough.
    """
    candidates = [
        member for member in _capable(options.device, platforms) if machine in (None, platforms[member].machine.name)
    ]
    threads = max((config.threads for config in options.configs if config.threads_asked), default=1)
    return [member for member in candidates if member.cpus >= threads] or candidates


def _options_for_model(options: RunOptions, name: str) -> RunOptions:
    """Return the options with only the configurations of the named model."""
    return replace(options, configs=tuple(config for config in options.configs if config.model.name == name))


def _plan_cluster(options: RunOptions, plan: Plan, platforms: Platforms) -> Cluster:
    """Return the cluster's part of run.json, with a unit for each model, and with `--on each`, each type of machine."""

    def unit(name: str, machine: str | None) -> Unit:
        model_options = _options_for_model(options, name)
        models = [replace(model, cache=None) for model in plan.models if model.name == name]
        backends = [PlannedBackend(name=backend.name, version=None, note=None) for backend in model_options.backends]
        return Unit(
            model=name,
            machine=machine,
            platform=platforms[_nodes_for(model_options, machine, platforms)[0]].name,
            plan=replace(plan, models=models, backends=backends, device=options.device or "cpu"),
            begun=False,
            finished=False,
            warning_notes=[],
        )

    machines: Sequence[str | None] = [None]
    if options.on_each:
        machines = sorted({platforms[member].machine.name for member in _capable(options.device, platforms)})
    names = dict.fromkeys(config.model.name for config in options.configs)
    return Cluster(
        on="each" if options.on_each else "once",
        device=options.device,
        platforms={platform.name: platform for platform in platforms.values()},
        units=[unit(name, machine) for machine in machines for name in names],
        warning_notes=[],
    )


def _tasks(
    options: RunOptions, local_plan: LoadedPlan, scratch: Path, platforms: Platforms, store: ClusterRunWriter
) -> Iterator[tuple[Task, Unit]]:
    """Yield a task for each unfinished unit, with that unit. Files go into Ray's object store only once."""

    @cache
    def examples(path: str | None, only_images: bool) -> list[Any]:
        return list(map(ray.put, file_transfer.chunks(file_transfer.examples(path, only_images)))) if path else []

    @cache
    def uploads(name: str) -> list[list[Any]]:
        models = [model for model in local_plan.cases if model.spec.name == name]
        paths = file_transfer.of_model(models, options.folder, scratch)
        spec = models[0].spec
        return [list(map(ray.put, file_transfer.chunks(paths))), examples(spec.data_path, spec.data is None)]

    def arguments(unit: Unit) -> tuple[Any, ...]:
        return _options_for_model(options, unit.model), uploads(unit.model), store.kept(unit)

    for unit in (unit for unit in store.units if not unit.finished):
        nodes = _nodes_for(_options_for_model(options, unit.model), unit.machine, platforms)
        yield Task(node.run, partial(arguments, unit), nodes, gpu=all(member.gpus >= 1 for member in nodes)), unit


def _run_tasks(units: dict[Task, Unit], store: ClusterRunWriter, progress: Progress) -> None:
    """Run the tasks and store their updates. Once all have ended, raise `HarnessError` if any unit is unfinished."""

    def show_count() -> None:
        done = sum(unit.finished for unit in store.units)
        running = [f"{unit.model} on {task.node}" for task, unit in units.items() if task.node and not unit.finished]
        progress.stage(
            f"{done} of {len(store.units)} models done" + (f"; running {', '.join(running)}" if running else "")
        )

    unfinished = []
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
            unfinished.append(f"{unit.model} ({'; '.join(map(str, task.losses))})")
            task.node = None
    if unfinished:
        raise HarnessError(f"no node could finish {', '.join(unfinished)}; check the nodes")
