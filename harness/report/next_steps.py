"""Suggests commands that follow from a run: to repeat it, explain a row, settle a verdict, or save the winner."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.arguments import Arguments
from harness.core.model_spec import SYNTHETIC
from harness.core.rows import Row, variant_of
from harness.programs import registry
from harness.report import answers
from harness.results import decision
from harness.results.runs import Run
from harness.runner.options import schema
from suites import catalog

if TYPE_CHECKING:
    from harness.results.stats.intervals import Speedup

_FLAGS = {option.flag: option for option in schema.OPTIONS.values()}
_TIME_MARGIN = 2  # A suggested time budget is this multiple of the time that the measured noise calls for.


def _command_line(arguments: Arguments, verb: str) -> str:
    """Return the command line for this verb, without the flags that the verb does not take."""
    flags = [(flag, value) for flag, value in arguments.flags if flag in _FLAGS and verb in _FLAGS[flag].commands]
    return shlex.join(Arguments(arguments.models, flags).words(verb))


def can_be_explained(row: Row) -> bool:
    """Return whether `explain` supports the row's kind of workload."""
    return "explain" not in registry.named(row.program).refusals


def arguments_of(run: Run) -> Arguments | None:
    """Return the run's arguments. If the run stored none, rebuild equivalent arguments from its plan.

    Return None if a model was passed as a module in Python, since no command line can name such a model.
    """
    if run.manifest.arguments:
        return run.manifest.arguments
    plan = run.manifest.plan
    if any(model.kind == "live" for model in plan.models):
        return None
    models = []
    for model in plan.models:
        function = "".join(model.name.partition(":")[1:])
        models.append(Path(model.file).name + function if model.file else model.name)
    flags: list[tuple[str, str | None]] = [
        ("--backend", str(backend.version) if backend.is_script else backend.name) for backend in plan.backends
    ]
    settings = {
        "device": plan.device,
        "threads": plan.threads,
        "inputs": plan.inputs,
        "tolerance": plan.tolerance,
        "resolve": plan.resolve,
        "budget": plan.budget_s,
    }
    if not any(model.file for model in plan.models):
        for axis in ("batch", "size"):
            if len(values := {getattr(row, axis) for row in run.rows}) == 1:
                settings[axis] = values.pop()
    flags += [(f"--{name}", str(value)) for name, value in settings.items() if value]
    return Arguments(models, [*flags, ("--quick", None)] if plan.quick else flags)


def repeat(run: Run) -> str:
    """Return the command that repeats the run. This is the command that the user typed, if the run stored it."""
    arguments = arguments_of(run)
    words = run.manifest.command or (arguments.words(run.manifest.kind) if arguments else None)
    return shlex.join(words) if words else "harness.run(module, inputs)  # in Python"


def _backend_arguments(command: Arguments, row: Row) -> list[str]:
    """Return the values of --backend that select the row's backend.

    A row does not say which `NAME@PYTHON` argument it came from, so all such arguments for its compiler are returned.
    """
    variant, at, _ = row.backend.partition("@")
    backend_words = command.values("--backend")
    if at:
        return [word for word in backend_words if word.startswith(f"{variant}@")]
    files = [word for word in backend_words if word.lower().endswith((".py", ".onnx"))]
    return [word for word in files if variant in (Path(word).name, Path(word).name[: -len(".py")])] or [variant]


def _names_model(word: str, row: Row) -> bool:
    """Return whether this MODEL argument names the row's model."""
    file, colon, function = word.partition(":")
    return row.model in (word, Path(word).name, Path(file).stem + colon + function)


def _for_model(command: Arguments, row: Row) -> Arguments:
    """Narrow the arguments to the row's model, threads, precision and input sizes.

    If the model comes from a suite file, --suite is kept, because the file holds the model's settings.
    """
    suites = (catalog.SUITES.get(name, ()) for name in command.values("--suite") if name not in catalog.SUITE_FILES)
    models = [word for word in command.models if _names_model(word, row)]
    if models := models or [name for names in suites for name in names if name == row.model]:
        command = Arguments(models, command.without("--suite").flags)
    axes = {"--threads": row.threads, "--precision": row.precision}
    if not row.dynamic:
        axes |= {"--batch": row.batch or "", "--size": row.size or ""}
    for flag, value in axes.items():
        if any(str(value) in value_list.split(",") for value_list in command.values(flag)):
            command = command.setting(flag, str(value))
    if not row.dynamic and row.dims:
        has_batch = any(word.startswith("batch=") for word in command.values("--dim"))
        command = command.setting("--dim", *row.dims.split(","))
        if row.batch and has_batch:
            command = command.setting("--batch", str(row.batch))
    if row.precision != "int8":
        command = command.without("--int8-budget")
    return command


def _for_backends(command: Arguments, rows: Sequence[Row]) -> Arguments:
    """Narrow the arguments to the backends of these rows, and to the options of those backends."""
    variants = [variant_of(row.backend) for row in rows]
    prefixes = tuple(f"{name}." for variant in variants for name in (variant, variant.partition(":")[0]))
    command = command.setting("--option", *(word for word in command.values("--option") if word.startswith(prefixes)))
    backends = dict.fromkeys(word for row in rows for word in _backend_arguments(command, row))
    return command.setting("--backend", *backends)


def _for_case(command: Arguments, row: Row) -> Arguments:
    """Narrow the arguments so that they run only this row's case."""
    return _for_backends(_for_model(command, row), [row])


def explain(command: Arguments | None, row: Row) -> str:
    """Return the command that explains this row. If `command` is None, FILE.py stands in for the model."""
    return _command_line(_for_case(command or Arguments(["FILE.py"]), row), "explain")


def explain_backend(command: Arguments, backend: str) -> str:
    """Return the command that explains this backend, given arguments that describe a single case."""
    return _command_line(command.setting("--backend", backend), "explain")


def bisect(command: Arguments, old: Row, new: Row) -> str | None:
    """Return the command that finds the release in which the case changed between these two rows.

    Return None unless the rows ran two different releases of a backend that was selected by its name alone.
    """
    versions = [(row.version or "").rpartition(" ")[2].partition("+")[0] for row in (old, new)]
    are_releases = all(re.fullmatch(r"[0-9.]+(post[0-9]+)?", version) for version in versions)
    command = _for_case(command, new)
    if not are_releases or versions[0] == versions[1] or command.values("--backend") != [variant_of(new.backend)]:
        return None
    if not command.models:  # The model comes from a suite file.
        command = Arguments([new.model], command.flags)
    return f"{_command_line(command, 'bisect')} --good {versions[0]} --bad {versions[1]}"


def _unclear_verdicts(run: Run) -> Iterator[tuple[list[Row], "Speedup"]]:
    """Yield each unclear speed-up over the baseline and each unclear tie for first place.

    Each item holds the rows that must be timed again, and the ratio whose verdict is unclear.
    """
    from harness.results.stats.intervals import Speedup  # SciPy is slow to import

    for row in run.rows:
        if row.verdict == "unclear":
            yield [row], Speedup(row.speedup or 1, row.speedup_low, row.speedup_high)
        tie = Speedup(row.vs_fastest or 1, row.vs_fastest_low, row.vs_fastest_high)
        if row.rank == 1 and tie.high and tie.verdict == "unclear":
            yield [leader for leader in run.rows if leader.title == row.title and leader.rank == 1], tie


def _timed_s(run: Run, title: str) -> float:
    """Return the seconds from the first to the last timed call of the model with this title."""
    starts = [call.started_ns for row in run.rows if row.title == title for call in run.samples.get(row.case, ())]
    return (max(starts) - min(starts)) / 1e9


def _settling_line(run: Run, command: Arguments, unclear: Sequence[tuple[list[Row], "Speedup"]]) -> str:
    """Suggest a run whose --resolve and --budget should settle these unclear verdicts.

    The goal is an interval that is narrow enough for a verdict, and at most half as wide as before. The time that this
    takes grows with the square of the factor by which the interval must shrink.
    """
    from harness.results.stats.intervals import width_to_settle

    goal_half_width = min(min(width_to_settle(speedup.ratio), speedup.half_width / 2) for _, speedup in unclear)
    budget_s = max(
        _TIME_MARGIN * _timed_s(run, rows[0].title) * (speedup.half_width / goal_half_width) ** 2
        for rows, speedup in unclear
    )
    budget_s = max(60 * math.ceil(budget_s / 60), schema.RESOLVE_TIME_BUDGET_S)
    command = _for_backends(command, [row for rows, _ in unclear for row in rows])
    command = command.setting("--resolve", f"{100 * goal_half_width:.2g}%").setting("--budget", f"{budget_s:.0f}")
    limit = f"up to {budget_s / 60:,.0f} min{'' if command.models else ' for each model'}"
    return f"To settle what is unclear, on the same builds and in {limit}: {_command_line(command, 'run')}"


def _settling_lines(run: Run, command: Arguments) -> list[str]:
    """Suggest a command for each model with an unclear verdict. The command reuses the cached builds."""
    if run.manifest.kind != "run" or not any(row.verdict for row in run.rows):
        return []
    unclear = list(_unclear_verdicts(run))
    by_command = defaultdict(list)
    for rows, speedup in unclear:
        if speedup.high:
            by_command[_command_line(_for_model(command, rows[0]), "run")].append((rows, speedup))
    if unclear and not by_command:
        return [f"To settle what is unclear, follow the warnings, then: {_command_line(command, 'run')}"]
    lines = []
    for verdicts in by_command.values():
        rows, _ = verdicts[0]
        lines.append(_settling_line(run, _for_model(command, rows[0]), verdicts))
    return lines


def _deciding_lines(run: Run, command: Arguments) -> list[str]:
    """Suggest a command for each model with rows that are unverified for lack of examples."""
    by_command = defaultdict(list)
    for row in run.rows:
        if row.status == "unverified" and row.examples_needed:
            by_command[_command_line(_for_model(command, row), "check")].append(row)
    lines = []
    for rows in by_command.values():
        narrowed = _for_backends(_for_model(command, rows[0]), rows)
        if rows[0].examples_given is None:
            narrowed = narrowed.setting("--data", "PATH")
        flag = next((flag for flag in ("--data", "--images", "--labels") if narrowed.values(flag)), "the model")
        needed = max(row.examples_needed or 0 for row in rows)
        lines.append(
            f"To decide {rows[0].precision}, give {flag} about {needed:,} different examples, "
            f"then: {_command_line(narrowed, 'run' if run.manifest.kind == 'run' else 'check')}"
        )
    return lines


def _folder_flags(command: Arguments, *flags: str) -> list[str]:
    """Return the words that repeat these flags with the values that they have in `command`."""
    return [word for flag in flags for value in command.values(flag) for word in (flag, value)]


def _saving_line(run: Run, command: Arguments) -> str | None:
    """Suggest saving the first winner that `save` supports, or return None if there is no such winner.

    Under --max-latency, a model's winner is the row that was chosen for the limit.
    """
    plan = run.manifest.plan
    chosen = [[choice.best.row] for choice in decision.of(run) if choice.best]
    for winners in chosen or map(answers.leaders, answers.by_model(run).values()):
        model = plan.model(title := winners[0].title) if winners else None
        if run.manifest.cluster or not winners or model is None or model.weights == SYNTHETIC:
            continue
        if registry.named(winners[0].program).save_refusals:
            continue
        backend, *other_backends = _backend_arguments(command, winners[0]) or [winners[0].backend]
        if not other_backends and not backend.lower().endswith((".py", ".onnx")):
            words = ["torchderby", "save", run.id, title, backend, "deploy"]
            return f"To deploy the fastest: {shlex.join([*words, *_folder_flags(command, '--results', '--cache')])}"
    return None


def _after_success(run: Run, command: Arguments) -> str:
    """Suggest the next command for a run that has nothing to explain and no verdict to settle."""
    if run.manifest.kind == "calibrate":
        return f"To compare the backends: {_command_line(command.without('--backend', '--option'), 'run')}"
    if not any(row.status == "ok" for row in run.rows):
        return "To see what can run here: torchderby list"
    if run.manifest.kind != "run" or run.manifest.plan.quick:
        return f"To find the fastest: {_command_line(command.without('--quick'), 'run')}"
    words = ["torchderby", "report", run.id, "--figures", "png", *_folder_flags(command, "--results", "--reports")]
    return _saving_line(run, command) or f"To draw the figures: {shlex.join(words)}"


def advice(run: Run, command: Arguments) -> list[str]:
    """Return at least one suggestion of what to do next, for a finished run that was made with these arguments."""
    lines = []
    if faulty := [row for row in run.rows if row.status in ("wrong", "failed") and can_be_explained(row)]:
        if run.manifest.kind != "explain":
            lines.append(f"To find the cause: {explain(command, faulty[0])}")
        else:
            lines.append(f"To check a fix: {_command_line(command, 'check')}")
    lines += _deciding_lines(run, command)
    lines += _settling_lines(run, command)
    return lines or [_after_success(run, command)]
