"""Decide whether a run that stopped may go on, with which options, and which of its rows still hold.

resume.json has the options that `--resume` needs. It is in the run's folder until the run has finished.
"""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core import digest, records
from harness.core.errors import BadInput, first_few, one_line
from harness.core.manifest import FORMAT_VERSION, Setup
from harness.core.model_spec import ModelSpec
from harness.core.notes import Note
from harness.core.paths import path_from
from harness.core.rows import UNTIMED, Row
from harness.results import files
from harness.results.compare import differences
from harness.results.runs import Run
from harness.runner.options import run_options, schema, values
from harness.runner.options.backend_spec import names_a_file
from harness.runner.options.model_config import ModelConfig
from harness.runner.options.run_options import RunOptions
from harness.runner.planning.plan import LoadedPlan

NAME = "resume.json"
VERBS = schema.RESUMABLE


@dataclass(frozen=True)
class ResumeFile:
    """Its paths start from the results folder, or from ~."""

    format_version: int
    folder: str  # the working directory
    arguments: dict[str, Any]  # the options of the whole run, as they were given
    argument_hashes: dict[str, str]  # of every argument, to tell a repeated one from a changed one
    configs: list[ModelConfig]
    fingerprints: dict[str, str]  # hashes of the user's files, by what an error calls each


def _hashed(value: Any) -> str:
    """Only a hash is stored, since an argument may name a private folder."""
    return digest.of([item.name if isinstance(item, ModelSpec) else str(item) for item in values.as_list(value)])


def _relative(name: str | Path, results: Path) -> str:
    """The path from the results folder; or from ~, if the other would spell out the name of the home folder."""
    path, home = Path(name).parent.resolve() / Path(name).name, Path.home()  # an interpreter's link must stay a link
    if path.is_relative_to(home) and not results.is_relative_to(home):
        return str("~" / path.relative_to(home))
    return f"./{os.path.relpath(path, results)}"


def _resume_file(options: RunOptions, fingerprints: Mapping[str, str]) -> str:
    """The content of resume.json for a new run."""
    results, asked = options.results.resolve(), options.asked or {}
    arguments = {"reports": _relative(options.reports, results)}  # even its default depends on the working directory
    for name, option in schema.RUN_WIDE.items():
        if name in asked and name != "results":
            value = getattr(options, option.attribute)
            arguments[name] = _relative(value, results) if option.has_paths else asked[name]
    content = ResumeFile(
        format_version=FORMAT_VERSION,
        folder=_relative(options.folder, results),
        arguments=arguments,
        argument_hashes={name: _hashed(value) for name, value in asked.items()},
        configs=[config.moved(lambda path: _relative(path, results), pythons=True) for config in options.configs],
        fingerprints=dict(fingerprints),
    )
    return records.dumps(content, indent=1)


def _read(run: Run) -> ResumeFile:
    def refusal(cause: str) -> BadInput:
        return BadInput(f"cannot resume {run.id}: {cause}; start a new run")

    try:
        content = dict(json.loads((run.folder / NAME).read_bytes()))
    except FileNotFoundError as error:
        raise refusal(f"its {NAME} is missing") from error
    except (OSError, ValueError, TypeError) as error:
        raise refusal(f"its {NAME} cannot be read ({one_line(error)})") from error
    if content.get("format_version") != FORMAT_VERSION:
        raise refusal("another version of torchderby began it")
    try:
        stored = records.parse(ResumeFile, content)
        schema.given(run.manifest.kind, stored.arguments)
    except (ValueError, TypeError) as error:
        raise refusal(f"its {NAME} is damaged, or from another version of torchderby ({one_line(error)})") from error
    return stored


def _require_unchanged(run: Run, stored: ResumeFile, given: Mapping[str, Any]) -> None:
    hashes = {"device": _hashed(run.manifest.plan.device), **stored.argument_hashes}
    for name, value in given.items():
        if _hashed(value) != hashes.get(name):
            what = "the models are" if name == "models" else f"{schema.OPTIONS[name].flag} is"
            raise BadInput(f"cannot resume {run.id}: {what} not what it was started with; --resume alone is enough")


def _require_files(run: Run, configs: Sequence[ModelConfig]) -> None:
    for config in configs:
        for path in config.files:
            if not Path(path).exists():
                remedy = "give harness.run the same module" if config.model.origin == "live" else f"put {path} back"
                raise BadInput(f"cannot resume {run.id}: a file of {config.model.name} is gone; {remedy}")


def options_of(run: Run, given: Mapping[str, Any]) -> RunOptions:
    """The options that the run was started with. `given` may repeat them, and change those that the schema allows."""
    stored, results = _read(run), run.folder.resolve().parent

    def absolute(name: str) -> str:
        return os.path.normpath(path_from(name, results))

    changeable = {name for name, option in schema.RUN_WIDE.items() if option.may_change_on_resume}
    _require_unchanged(run, stored, {name: given[name] for name in given.keys() - {"resume", "results", *changeable}})
    if "cluster" in given and "cluster" not in stored.arguments:
        raise BadInput(f"cannot resume {run.id} on a cluster, since it was started without one")
    configs = [config.moved(absolute, pythons=True) for config in stored.configs]
    if isinstance(module := given.get("models"), ModelSpec):  # harness.run has saved it to a new temporary file
        configs = [replace(config, model=replace(config.model, file=module.file)) for config in configs]
    _require_files(run, configs)
    arguments = {
        name: absolute(value) if schema.OPTIONS[name].has_paths else value for name, value in stored.arguments.items()
    }
    arguments |= {name: given[name] for name in given.keys() & changeable}
    options = run_options.make(verb=run.manifest.kind, configs=configs, results=results, **arguments)
    folder = Path(absolute(stored.folder))
    return replace(options, folder=folder) if folder.is_dir() else options


def finish_command(run: Run) -> str | None:
    """The command that finishes the run, or None if it has finished or cannot be resumed."""
    if run.manifest.finished or not (run.folder / NAME).exists():
        return None
    folder = run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder
    return shlex.join(["torchderby", run.manifest.kind, "--resume", str(folder)])


@contextmanager
def claimed(run: Run) -> Iterator[None]:
    """Keeps other processes from working on the run. If the run has finished at the end, removes its resume.json."""
    if not (run.folder / NAME).exists():
        yield
        return
    try:
        descriptor = files.lock(run.folder / NAME, wait=False)
    except BlockingIOError:
        raise BadInput(f"cannot resume {run.id}: it is still running") from None
    try:
        for draft in run.folder.rglob(files.DRAFTS):
            draft.unlink()
        yield
        if run.manifest.finished:
            (run.folder / NAME).unlink()
    finally:
        os.close(descriptor)


def settled(run: Run) -> list[Row]:
    """The rows that need no more work. One that ran out of time or memory is tried again, since limits may change.

    Then the rest of its model's backends are timed again, as after an interruption, since all must share their rounds.
    """
    again = [row for row in run.rows if row.symptom in ("timeout", "out_of_memory")]
    retimed = {*run.manifest.cut_short, *(row.title for row in again)}

    def is_done(row: Row) -> bool:
        if run.manifest.kind in UNTIMED or not row.is_timed:
            return row not in again
        return row.latency_ms is not None and row.title not in retimed

    return list(filter(is_done, run.rows))


def warnings_left(warnings: Sequence[Note], rows: Sequence[Row], kept: Sequence[Row]) -> list[Note]:
    """Return the warnings that are not about a model which will be timed again."""
    timed_again = {row.title for row in rows if row not in kept}
    return [warning for warning in warnings if warning.model not in timed_again]


def _fingerprints(plan: LoadedPlan) -> dict[str, str]:
    """A hash of each thing of the user's that must stay the same until the run has finished, by what to call it."""
    found = {}
    for model, cases in plan.cases.items():
        info, labels = model.info, model.spec.labels
        labels_digest = digest.of_sources([Path(labels)]) if labels and Path(labels).is_file() else None
        found[f"the source or weights of {model.title}"] = info.digest
        found[f"the inputs of {model.title}"] = digest.of(info.inputs_digest, info.data_digest, labels_digest)
        for case in cases:
            if case.backend.file:
                found[f"the backend {case.backend.name}"] = digest.of_sources([Path(case.backend.file)])
        for name, value in model.config.options.items():
            if names_a_file(name):
                found[f"the library {Path(value).name}"] = digest.of_sources([Path(value)])
    return found


def _refuse(run: Run, change: str) -> BadInput:
    return BadInput(f"cannot resume {run.id}: {change}; undo that, or start a new run")


def require_same_platform(run: Run, before: Setup, now: Setup) -> None:
    old, new = (replace(run, manifest=run.manifest.with_setup(setup)) for setup in (before, now))
    if hardware := differences.hardware(old, new):
        raise _refuse(run, f"the hardware has changed ({hardware})")
    moved = differences.versions(old, new)
    if names := [f"{name} {pair['old'] or 'absent'} → {pair['new'] or 'absent'}" for name, pair in moved.items()]:
        raise _refuse(run, f"versions have changed ({first_few(names)})")


def require_same_files(run: Run, plan: LoadedPlan) -> None:
    """Raise `BadInput` if a model, its data or a backend of the user's has changed since the run was started."""
    before, now = _read(run).fingerprints, _fingerprints(plan)
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise _refuse(run, f"{first_few(changed)} changed")


def new_file(options: RunOptions, plan: LoadedPlan | None) -> str:
    """Return the content of resume.json for a new run. `plan` is None if its models are not loaded yet."""
    return _resume_file(options, _fingerprints(plan) if plan else {})


def knows_models(run: Run) -> bool:
    """Return whether the run's models were loaded before it was stopped."""
    return bool(_read(run).fingerprints)


def record_models(run: Run, plan: LoadedPlan) -> None:
    """Add the hashes of the user's files to the resume.json of a run that was stored before its models were loaded."""
    files.write_atomically(run.folder / NAME, records.dumps(replace(_read(run), fingerprints=_fingerprints(plan))))
