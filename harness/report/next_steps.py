"""The commands that follow from a run: to repeat it, explain a row, settle an unclear verdict, or save the winner."""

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
_SPARE = 2  # times what the scatter so far suggests


def _text(arguments: Arguments, verb: str) -> str:
    """Return the command line for this verb, without the flags that the verb does not take."""
    flags = [(flag, value) for flag, value in arguments.flags if flag in _FLAGS and verb in _FLAGS[flag].commands]
    return shlex.join(Arguments(arguments.models, flags).words(verb))


def can_be_explained(row: Row) -> bool:
    return "explain" not in registry.named(row.program).refusals


def arguments_of(run: Run) -> Arguments | None:
    """Return the run's arguments, or ones that do the same if it stored none. Return None for a module in Python."""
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
    """Return the command that repeats the run: the one that was typed, if that is stored."""
    arguments = arguments_of(run)
    words = run.manifest.command or (arguments.words(run.manifest.kind) if arguments else None)
    return shlex.join(words) if words else "harness.run(module, inputs)  # in Python"


def _backend_arguments(command: Arguments, row: Row) -> list[str]:
    """How the row's backend was given. Other environments of one compiler cannot be told apart, so all are kept."""
    variant, at, _ = row.backend.partition("@")
    given = command.values("--backend")
    if at:
        return [word for word in given if word.startswith(f"{variant}@")]
    files = [word for word in given if word.lower().endswith((".py", ".onnx"))]
    return [word for word in files if variant in (Path(word).name, Path(word).name[: -len(".py")])] or [variant]


def _names_model(word: str, row: Row) -> bool:
    file, colon, function = word.partition(":")
    return row.model in (word, Path(word).name, Path(file).stem + colon + function)


def _for_model(command: Arguments, row: Row) -> Arguments:
    """A model from a suite file keeps the suite, for its settings."""
    listed = (catalog.SUITES.get(name, ()) for name in command.values("--suite") if name not in catalog.SUITE_FILES)
    own = [word for word in command.models if _names_model(word, row)]
    if own := own or [name for names in listed for name in names if name == row.model]:
        command = Arguments(own, command.without("--suite").flags)
    axes = {"--threads": row.threads, "--precision": row.precision}
    if not row.dynamic:
        axes |= {"--batch": row.batch or "", "--size": row.size or ""}
    for flag, value in axes.items():
        if any(str(value) in listed.split(",") for listed in command.values(flag)):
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
    variants = [variant_of(row.backend) for row in rows]
    prefixes = tuple(f"{name}." for variant in variants for name in (variant, variant.partition(":")[0]))
    command = command.setting("--option", *(word for word in command.values("--option") if word.startswith(prefixes)))
    backends = dict.fromkeys(word for row in rows for word in _backend_arguments(command, row))
    return command.setting("--backend", *backends)


def _narrowed(command: Arguments, row: Row) -> Arguments:
    """The run's command for this row alone."""
    return _for_backends(_for_model(command, row), [row])


def explain(command: Arguments | None, row: Row) -> str:
    """Return the command that explains this row. Without arguments, the model is a file that the user must write."""
    return _text(_narrowed(command or Arguments(["FILE.py"]), row), "explain")


def explain_backend(command: Arguments, backend: str) -> str:
    """A command that has one case, as `explain` of this backend."""
    return _text(command.setting("--backend", backend), "explain")


def bisect(command: Arguments, old: Row, new: Row) -> str | None:
    """None unless the backend's version has changed from one release to another."""
    versions = [(row.version or "").rpartition(" ")[2].partition("+")[0] for row in (old, new)]
    are_releases = all(re.fullmatch(r"[0-9.]+(post[0-9]+)?", version) for version in versions)
    command = _narrowed(command, new)
    if not are_releases or versions[0] == versions[1] or command.values("--backend") != [variant_of(new.backend)]:
        return None
    if not command.models:  # it is from a suite
        command = Arguments([new.model], command.flags)
    return f"{_text(command, 'bisect')} --good {versions[0]} --bad {versions[1]}"


def _unclear(run: Run) -> Iterator[tuple[list[Row], "Speedup"]]:
    """Each speed-up that is unclear and each such tie with the fastest, with its rows other than the baseline."""
    from harness.results.stats.intervals import Speedup  # SciPy is slow to import

    for row in run.rows:
        if row.verdict == "unclear":
            yield [row], Speedup(row.speedup or 1, row.speedup_low, row.speedup_high)
        tie = Speedup(row.vs_fastest or 1, row.vs_fastest_low, row.vs_fastest_high)
        if row.rank == 1 and tie.high and tie.verdict == "unclear":
            yield [one for one in run.rows if one.title == row.title and one.rank == 1], tie


def _timed_s(run: Run, title: str) -> float:
    starts = [call.started_ns for row in run.rows if row.title == title for call in run.samples.get(row.case, ())]
    return (max(starts) - min(starts)) / 1e9


def _settling_line(run: Run, command: Arguments, unclear: Sequence[tuple[list[Row], "Speedup"]]) -> str:
    from harness.results.stats.intervals import width_to_settle

    goal = min(min(width_to_settle(one.ratio), one.half_width / 2) for _, one in unclear)
    budget_s = max(_SPARE * _timed_s(run, rows[0].title) * (one.half_width / goal) ** 2 for rows, one in unclear)
    budget_s = max(60 * math.ceil(budget_s / 60), schema.RESOLVE_TIME_BUDGET_S)
    command = _for_backends(command, [row for rows, _ in unclear for row in rows])
    command = command.setting("--resolve", f"{100 * goal:.2g}%").setting("--budget", f"{budget_s:.0f}")
    limit = f"up to {budget_s / 60:,.0f} min{'' if command.models else ' for each model'}"
    return f"To settle what is unclear, on the same builds and in {limit}: {_text(command, 'run')}"


def _settle(run: Run, command: Arguments) -> list[str]:
    """A command for each model that has an unclear verdict. The builds are cached, so it only verifies and times."""
    if run.manifest.kind != "run" or not any(row.verdict for row in run.rows):
        return []
    unclear = list(_unclear(run))
    by_command = defaultdict(list)
    for rows, found in unclear:
        if found.high:
            by_command[_text(_for_model(command, rows[0]), "run")].append((rows, found))
    if unclear and not by_command:
        return [f"To settle what is unclear, follow the warnings, then: {_text(command, 'run')}"]
    return [_settling_line(run, _for_model(command, found[0][0][0]), found) for found in by_command.values()]


def _folder_flags(command: Arguments, *flags: str) -> list[str]:
    return [word for flag in flags for value in command.values(flag) for word in (flag, value)]


def _save(run: Run, command: Arguments) -> str | None:
    """For the first model that has a winner which `save` takes. Under --max-latency, that is the row that it chose."""
    plan, chosen = run.manifest.plan, [[one.best.row] for one in decision.of(run) if one.best]
    for first in chosen or map(answers.leaders, answers.by_model(run).values()):
        model = plan.model(title := first[0].title) if first else None
        if run.manifest.cluster or not first or model is None or model.weights == SYNTHETIC:
            continue
        if registry.named(first[0].program).save_refusals:
            continue
        backend, *others = _backend_arguments(command, first[0]) or [first[0].backend]
        if not others and not backend.lower().endswith((".py", ".onnx")):
            words = ["torchderby", "save", run.id, title, backend, "deploy"]
            return f"To deploy the fastest: {shlex.join([*words, *_folder_flags(command, '--results', '--cache')])}"
    return None


def _after_success(run: Run, command: Arguments) -> str:
    if run.manifest.kind == "calibrate":
        return f"To compare the backends: {_text(command.without('--backend', '--option'), 'run')}"
    if not any(row.status == "ok" for row in run.rows):
        return "To see what can run here: torchderby list"
    if run.manifest.kind != "run" or run.manifest.plan.quick:
        return f"To find the fastest: {_text(command.without('--quick'), 'run')}"
    words = ["torchderby", "report", run.id, "--figures", "png", *_folder_flags(command, "--results", "--reports")]
    return _save(run, command) or f"To draw the figures: {shlex.join(words)}"


def advice(run: Run, command: Arguments) -> list[str]:
    """At least one line, for a finished run that was made with these arguments."""
    lines = []
    if faulty := [row for row in run.rows if row.status in ("wrong", "failed") and can_be_explained(row)]:
        if run.manifest.kind != "explain":
            lines.append(f"To find the cause: {explain(command, faulty[0])}")
        else:
            lines.append(f"To check a fix: {_text(command, 'check')}")
    lines += _settle(run, command)
    return lines or [_after_success(run, command)]
