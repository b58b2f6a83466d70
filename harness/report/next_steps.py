"""Suggests commands that follow from a run: to repeat it, explain a row, settle a verdict, or save the winner."""

import itertools
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.backends import registry as backends
from harness.core.arguments import Arguments
from harness.core.errors import first_few
from harness.core.mix import MIXED_PRECISIONS
from harness.core.parts import PARTIAL
from harness.core.rows import RACES, Row, variant_of
from harness.programs import partial, registry
from harness.report import answers, diagnoses, narrowing, tuning
from harness.results import decision
from harness.results.runs import Run
from harness.runner import saving
from harness.runner.options import schema

if TYPE_CHECKING:
    from harness.results.stats.intervals import Speedup

_FLAGS = {option.flag: option for option in schema.OPTIONS.values()}
_TIME_MARGIN = 2  # A suggested time budget is this multiple of the time that the measured noise calls for.
_MOST_SUGGESTED_S = 1800  # No longer time budget is suggested.
_WIDEST_GOAL = 0.1  # No wider half-width is suggested for --resolve.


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


def explain(run: Run, command: Arguments | None, row: Row) -> str:
    """Return the command that explains this row. If `command` is None, FILE.py stands in for the model."""
    return _command_line(narrowing.for_case(run, command or Arguments(["FILE.py"]), row), "explain")


def in_parts(run: Run, command: Arguments, row: Row) -> str | None:
    """Return the command that runs this failed or wrong row with --partial, or None if that cannot help."""
    command = narrowing.for_case(run, command, row)
    model = run.manifest.plan.model(row.title)
    is_file = any(name.lower().endswith(".onnx") for name in command.values("--backend"))
    if model is None or is_file or not partial.could_take(row, model.kind):
        return None
    if run.manifest.kind == "explain" and not diagnoses.has_way_out(run, row):
        return None
    return f"{_command_line(command, 'check' if run.manifest.kind == 'check' else 'run')} --partial"


def rebuild(run: Run, command: Arguments) -> str | None:
    """Return the command that builds and times the result of `tune` without a search, or None if it chose nothing."""
    row = tuning.tuned_row(run)
    return _command_line(narrowing.for_case(run, command, row), "run") if row else None


def _tuning_line(run: Run, command: Arguments) -> str | None:
    """Suggest `tune` for the first row whose reduced precision is wrong on the user's examples."""
    for row in () if run.manifest.tuning else run.rows:
        is_reduced = row.precision in MIXED_PRECISIONS and not row.backend.lower().endswith(".onnx")
        can_be_tuned = row.examples_given and not row.dynamic and "tune" not in registry.named(row.program).refusals
        if row.status == "wrong" and is_reduced and can_be_tuned and (row.task or row.tolerance):
            narrowed = narrowing.for_case(run, command, row).without("--budget")
            if narrowed.models:
                return f"To search for a mix of precisions that is right: {_command_line(narrowed, 'tune')}"
    return None


def _tuned_lines(run: Run, command: Arguments) -> list[str]:
    """Suggest how to build the result of `tune` again, and how to deploy what is fastest."""
    if (again := rebuild(run, command)) is None:
        return [_after_success(run, command)]
    lines = [f"To build it again without a search: {again}"]
    if in_fp32 := next((row for row in answers.leaders(run.rows) if row.stands_in_for), None):
        return [*lines, f"To build fp32 for saving: {_command_line(narrowing.for_case(run, command, in_fp32), 'run')}"]
    return [*lines, _after_success(run, command)]


def explain_backend(command: Arguments, backend: str) -> str:
    """Return the command that explains this backend, given arguments that describe a single case."""
    return _command_line(command.setting("--backend", backend), "explain")


def bisect(run: Run, command: Arguments, old: Row, new: Row) -> str | None:
    """Return the command that finds the release in which the case changed between these two rows. `new` is from `run`.

    Return None unless the rows ran two different releases of a backend that was selected by its name alone.
    """
    versions = [(row.version or "").rpartition(" ")[2].partition("+")[0] for row in (old, new)]
    are_releases = all(re.fullmatch(r"[0-9.]+(post[0-9]+)?", version) for version in versions)
    command = narrowing.for_case(run, command, new)
    if not are_releases or versions[0] == versions[1] or command.values("--backend") != [variant_of(new.backend)]:
        return None
    if not command.models or "bisect" in registry.named(new.program).refusals:
        return None
    return f"{_command_line(command, 'bisect')} --good {versions[0]} --bad {versions[1]}"


class _Doubt(NamedTuple):
    """A ratio whose verdict is unclear, with the rows that must be timed again."""

    rows: list[Row]
    speedup: "Speedup"


def _doubts(run: Run) -> Iterator[_Doubt]:
    """Yield each unclear speed-up over the baseline, and each row that may or may not be as fast as the leader."""
    from harness.results.stats.intervals import Speedup  # SciPy is slow to import

    for rows in answers.by_model(run).values():
        for row in rows:
            if row.verdict == "unclear":
                yield _Doubt([row], Speedup(row.speedup or 1, row.speedup_low, row.speedup_high))
        leaders = answers.leaders(rows)
        for row in leaders[1:]:
            gap = Speedup(row.vs_fastest or 1, row.vs_fastest_low, row.vs_fastest_high)
            if gap.high and gap.verdict == "unclear":
                yield _Doubt([leaders[0], row], gap)


def _to_settle(run: Run, doubt: _Doubt) -> tuple[float, float]:
    """Return the half-width that should settle the doubt, and the seconds of timing that it should take."""
    from harness.results.stats import intervals, machine_state

    titled = [call for row in run.rows if row.title == doubt.rows[0].title for call in run.samples.get(row.case, ())]
    timed_s = (max(call.started_ns for call in titled) - min(call.started_ns for call in titled)) / 1e9
    trials = len({call.process for call in run.samples.get(doubt.rows[-1].case, ())})
    goal = min(intervals.width_to_settle(doubt.speedup.ratio), doubt.speedup.half_width / 2, _WIDEST_GOAL)
    needed_s = timed_s * intervals.growth_to_reach(doubt.speedup.half_width, trials, goal)
    first = doubt.rows[0].case if len(doubt.rows) > 1 else doubt.rows[0].baseline
    unsteadiness = machine_state.of(run.samples.get(first or "", []), run.samples.get(doubt.rows[-1].case, []))
    if unsteadiness.half_width() <= doubt.speedup.half_width:  # Otherwise the interval was not widened by it.
        needed_s = max(needed_s, unsteadiness.time_to_reach(goal))
    return goal, _TIME_MARGIN * needed_s


def _settling_line(run: Run, command: Arguments, doubts: Sequence[_Doubt]) -> str:
    """Suggest a run whose --resolve and --budget should settle these doubts."""
    goals, times_s = zip(*(_to_settle(run, doubt) for doubt in doubts), strict=True)
    budget_s = max(60 * math.ceil(max(times_s) / 60), schema.RESOLVE_TIME_BUDGET_S)
    command = narrowing.for_backends(command, [row for doubt in doubts for row in doubt.rows])
    command = command.setting("--resolve", f"{100 * min(goals):.2g}%").setting("--budget", f"{budget_s:.0f}")
    limit = f"up to {budget_s / 60:,.0f} min{'' if command.models else ' for each model'}"
    return f"To settle what is unclear, on the same builds and in {limit}: {_command_line(command, 'run')}"


def _settling_lines(run: Run, command: Arguments) -> list[str]:
    """Suggest a command for each model with doubts that a practical amount of timing would settle."""
    if run.manifest.kind != "run" or not any(row.verdict for row in run.rows):
        return []
    doubts = list(_doubts(run))
    by_title = defaultdict(list)
    for doubt in doubts:
        if doubt.speedup.high and _to_settle(run, doubt)[1] <= _MOST_SUGGESTED_S:
            by_title[doubt.rows[0].title].append(doubt)
    lines = [
        _settling_line(run, narrowing.for_model(run, command, group[0].rows[0]), group) for group in by_title.values()
    ]
    if any(not doubt.speedup.high for doubt in doubts):
        lines.append(f"To settle what is unclear, follow the warnings, then: {_command_line(command, 'run')}")
    return list(dict.fromkeys(lines))


def _too_noisy_lines(run: Run) -> list[str]:
    """Name the rows whose doubts would take too long to settle."""
    doubts = _doubts(run) if run.manifest.kind == "run" and any(row.verdict for row in run.rows) else ()
    noisy = (doubt.rows[-1] for doubt in doubts if doubt.speedup.high and _to_settle(run, doubt)[1] > _MOST_SUGGESTED_S)
    if not (names := list(dict.fromkeys(f"{row.title} on {row.label}" for row in noisy))):
        return []
    return [
        f"More timing is not advised for {first_few(names)}, since at this run's noise a verdict would take over "
        f"{_MOST_SUGGESTED_S // 60} min. Stop other programs, or use a steadier machine."
    ]


def _deciding_lines(run: Run, command: Arguments) -> list[str]:
    """Suggest a command for each model with rows that are unverified for lack of examples."""
    by_command = defaultdict(list)
    for row in run.rows:
        if row.status == "unverified" and row.examples_needed:
            by_command[_command_line(narrowing.for_model(run, command, row), "check")].append(row)
    lines = []
    for rows in by_command.values():
        narrowed = narrowing.for_backends(narrowing.for_model(run, command, rows[0]), rows)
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
    decisions = decision.of(run)
    winners = [choice.best.row for choice in decisions if choice.best]
    if not decisions:
        winners = [first[0] for first in map(answers.winners, answers.by_model(run).values()) if first]
    for row in () if run.manifest.cluster else winners:
        model = run.manifest.plan.model(row.title)
        if model is None or row.scope is None or row.stands_in_for or saving.reason_not_to_deploy(run, model, row):
            continue
        if row.program == PARTIAL and not row.parts:
            continue
        kind = registry.named(row.program)
        if kind.save_refusals or "save" in kind.refusals or not backends.is_built_in(variant_of(row.backend)):
            continue
        backend, *others = narrowing.for_case(run, command, row).values("--backend") or [row.backend]
        if not others and not backend.lower().endswith((".py", ".onnx")):
            names = itertools.chain(["deploy"], map("deploy-{}".format, itertools.count(2)))
            words = [
                "torchderby",
                "save",
                run.id,
                row.title,
                backend,
                next(name for name in names if saving.is_free(Path(name))),
            ]
            return f"To deploy the fastest: {shlex.join([*words, *_folder_flags(command, '--results', '--cache')])}"
    return None


def _after_success(run: Run, command: Arguments) -> str:
    """Suggest the next command for a run that has nothing to explain and no verdict to settle."""
    if run.manifest.kind == "calibrate":
        return f"To compare the backends: {_command_line(command.without('--backend', '--option'), 'run')}"
    if not any(row.status == "ok" for row in run.rows):
        return "To see what can run here: torchderby list"
    if run.manifest.kind not in RACES or run.manifest.plan.quick:
        return f"To find the fastest: {_command_line(command.without('--quick'), 'run')}"
    words = ["torchderby", "report", run.id, "--figures", "png", *_folder_flags(command, "--results", "--reports")]
    return _saving_line(run, command) or f"To draw the figures: {shlex.join(words)}"


def advice(run: Run, command: Arguments) -> list[str]:
    """Return at least one suggestion of what to do next, for a finished run that was made with these arguments."""
    if run.manifest.tuning and all(row.status == "ok" for row in run.rows):
        return _tuned_lines(run, command)
    lines = []
    if faulty := [row for row in run.rows if row.status in ("wrong", "failed") and can_be_explained(row)]:
        if run.manifest.kind != "explain":
            lines.append(f"To find the cause: {explain(run, command, faulty[0])}")
        else:
            lines.append(f"To check a fix: {_command_line(command, 'check')}")
        if partial_command := next(filter(None, (in_parts(run, command, row) for row in faulty)), None):
            lines.append(f"To compile only the parts that work: {partial_command}")
    lines += filter(None, [_tuning_line(run, command)])
    lines += _deciding_lines(run, command)
    lines += _settling_lines(run, command)
    return [*_too_noisy_lines(run), *(lines or [_after_success(run, command)])]
