"""Decide whether a stopped run may be resumed, with which options, and which of its rows are kept.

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
    """The content of resume.json. Its paths are relative to the results folder, or start with ~."""

    format_version: int
    folder: str  # the working directory
    arguments: dict[str, Any]  # the options of the whole run, as they were given
    argument_hashes: dict[str, str]  # a hash of each argument, to tell whether --resume repeats or changes it
    configs: list[ModelConfig]
    fingerprints: dict[str, str]  # hashes of the user's files, by the phrase that names each in an error message


def _hashed(value: Any) -> str:
    """Return a hash of an argument's value. Only the hash is stored, since an argument may name a private folder."""
    return digest.of([item.name if isinstance(item, ModelSpec) else str(item) for item in values.as_list(value)])


def _relative(name: str | Path, results: Path) -> str:
    """Return the path relative to the results folder, or starting with ~ if it would otherwise name the home folder."""
    # Only the parent is resolved, since an interpreter loses its virtual environment if its symlink is followed.
    path = Path(name).parent.resolve() / Path(name).name
    home = Path.home()
    if path.is_relative_to(home) and not results.is_relative_to(home):
        return str("~" / path.relative_to(home))
    return f"./{os.path.relpath(path, results)}"


def _resume_file(options: RunOptions, fingerprints: Mapping[str, str]) -> str:
    """Return the text of resume.json for these options and these hashes of the user's files."""
    results = options.results.resolve()
    user_arguments = options.user_arguments or {}
    # The reports folder is always stored, since its default depends on the working directory.
    arguments = {"reports": _relative(options.reports, results)}
    for name, option in schema.RUN_WIDE.items():
        if name in user_arguments and name != "results":
            value = getattr(options, option.attribute)
            arguments[name] = _relative(value, results) if option.has_paths else user_arguments[name]
    content = ResumeFile(
        format_version=FORMAT_VERSION,
        folder=_relative(options.folder, results),
        arguments=arguments,
        argument_hashes={name: _hashed(value) for name, value in user_arguments.items()},
        configs=[config.moved(lambda path: _relative(path, results), pythons=True) for config in options.configs],
        fingerprints=dict(fingerprints),
    )
    return records.dumps(content, indent=1)


def _read(run: Run) -> ResumeFile:
    """Read the run's resume.json. Raise `BadInput` if it is missing, damaged or from another version."""

    def refusal(cause: str) -> BadInput:
        return BadInput(f"cannot resume {run.id}: {cause}; start a new run")

    try:
        content = dict(json.loads((run.folder / NAME).read_bytes()))
    except FileNotFoundError as error:
        raise refusal(f"its {NAME} is missing") from error
    except (OSError, ValueError, TypeError) as error:
        raise refusal(f"its {NAME} cannot be read ({one_line(error)})") from error
    if content.get("format_version") != FORMAT_VERSION:
        raise refusal("it was started by another version of torchderby")
    try:
        stored = records.parse(ResumeFile, content)
        schema.supplied(run.manifest.kind, stored.arguments)
    except (ValueError, TypeError) as error:
        raise refusal(f"its {NAME} is damaged, or from another version of torchderby ({one_line(error)})") from error
    return stored


def _require_unchanged(run: Run, stored: ResumeFile, arguments: Mapping[str, Any]) -> None:
    """Raise `BadInput` if one of these arguments differs from the value that the run was started with."""
    hashes = {"device": _hashed(run.manifest.plan.device), **stored.argument_hashes}
    for name, value in arguments.items():
        if _hashed(value) != hashes.get(name):
            subject = "the models are" if name == "models" else f"{schema.OPTIONS[name].flag} is"
            raise BadInput(f"cannot resume {run.id}: {subject} not what it was started with; --resume alone is enough")


def _require_files(run: Run, configs: Sequence[ModelConfig]) -> None:
    """Raise `BadInput` if a file that one of the models needs is missing."""
    for config in configs:
        for path in config.files:
            if not Path(path).exists():
                remedy = "give harness.run the same module" if config.model.origin == "live" else f"put {path} back"
                raise BadInput(f"cannot resume {run.id}: a file of {config.model.name} is gone; {remedy}")


def options_of(run: Run, new_arguments: Mapping[str, Any]) -> RunOptions:
    """Return the options that the run was started with.

    `new_arguments` came with `--resume`. They may repeat the original arguments, but may change only the options that
    the schema marks `may_change_on_resume`.
    """
    stored = _read(run)
    results = run.folder.resolve().parent

    def absolute(name: str) -> str:
        return os.path.normpath(path_from(name, results))

    changeable = {name for name, option in schema.RUN_WIDE.items() if option.may_change_on_resume}
    _require_unchanged(
        run, stored, {name: new_arguments[name] for name in new_arguments.keys() - {"resume", "results", *changeable}}
    )
    if "cluster" in new_arguments and "cluster" not in stored.arguments:
        raise BadInput(f"cannot resume {run.id} on a cluster, since it was started without one")
    configs = [config.moved(absolute, pythons=True) for config in stored.configs]
    if isinstance(module := new_arguments.get("models"), ModelSpec):
        # `harness.run` was given the module again, and has saved it to a new temporary file.
        configs = [replace(config, model=replace(config.model, file=module.file)) for config in configs]
    _require_files(run, configs)
    arguments = {
        name: absolute(value) if schema.OPTIONS[name].has_paths else value for name, value in stored.arguments.items()
    }
    arguments |= {name: new_arguments[name] for name in new_arguments.keys() & changeable}
    options = run_options.make(verb=run.manifest.kind, configs=configs, results=results, **arguments)
    folder = Path(absolute(stored.folder))
    return replace(options, folder=folder) if folder.is_dir() else options


def finish_command(run: Run) -> str | None:
    """Return the command that finishes the run, or None if the run has finished or cannot be resumed."""
    if run.manifest.finished or not (run.folder / NAME).exists():
        return None
    folder = run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder
    return shlex.join(["torchderby", run.manifest.kind, "--resume", str(folder)])


@contextmanager
def claimed(run: Run) -> Iterator[None]:
    """Lock the run against other processes for the block. Afterwards, remove resume.json if the run has finished.

    Files that a killed process left half written are deleted first.
    """
    if not (run.folder / NAME).exists():
        yield
        return
    try:
        descriptor = files.lock(run.folder / NAME, wait=False)
    except BlockingIOError:
        raise BadInput(f"cannot resume {run.id}: it is still running") from None
    try:
        files.remove_drafts(run.folder)
        yield
        if run.manifest.finished:
            (run.folder / NAME).unlink()
    finally:
        os.close(descriptor)


def settled(run: Run) -> list[Row]:
    """Return the rows that need no more work when the run is resumed.

    A case that ran out of time or memory is tried again, since the limits may have changed. Its model's other cases are
    then timed again, as they are after an interruption, since all the cases of a model must share their rounds.
    """
    to_retry = [row for row in run.rows if row.symptom in ("timeout", "out_of_memory")]
    titles_to_retime = {*run.manifest.cut_short, *(row.title for row in to_retry)}

    def is_done(row: Row) -> bool:
        if run.manifest.kind in UNTIMED or not row.is_timed:
            return row not in to_retry
        return row.latency_ms is not None and row.title not in titles_to_retime

    return list(filter(is_done, run.rows))


def warnings_left(warnings: Sequence[Note], rows: Sequence[Row], kept: Sequence[Row]) -> list[Note]:
    """Return the warnings to keep, which leaves out those about a model that will be timed again."""
    timed_again = {row.title for row in rows if row not in kept}
    return [warning for warning in warnings if warning.model not in timed_again]


def _fingerprints(plan: LoadedPlan) -> dict[str, str]:
    """Return a hash of each of the user's models, inputs, backends and libraries, which must not change in a run.

    Each key is the phrase by which an error message names the thing that changed.
    """
    hashes = {}
    for model, cases in plan.cases.items():
        info = model.info
        labels = model.spec.labels
        labels_digest = digest.of_sources([Path(labels)]) if labels and Path(labels).is_file() else None
        hashes[f"the source or weights of {model.title}"] = info.digest
        hashes[f"the inputs of {model.title}"] = digest.of(info.inputs_digest, info.data_digest, labels_digest)
        for case in cases:
            if case.backend.file:
                hashes[f"the backend {case.backend.name}"] = digest.of_sources([Path(case.backend.file)])
        for name, value in model.config.options.items():
            if names_a_file(name):
                hashes[f"the library {Path(value).name}"] = digest.of_sources([Path(value)])
    return hashes


def _change_error(run: Run, change: str) -> BadInput:
    return BadInput(f"cannot resume {run.id}: {change}; undo that, or start a new run")


def require_same_platform(run: Run, before: Setup, now: Setup) -> None:
    """Raise `BadInput` if the hardware or a package's version differs between the two setups."""
    old, new = (replace(run, manifest=run.manifest.with_setup(setup)) for setup in (before, now))
    if hardware := differences.hardware(old, new):
        raise _change_error(run, f"the hardware has changed ({hardware})")
    changed_versions = differences.versions(old, new)
    if changes := [
        f"{name} {pair['old'] or 'absent'} → {pair['new'] or 'absent'}" for name, pair in changed_versions.items()
    ]:
        raise _change_error(run, f"versions have changed ({first_few(changes)})")


def require_same_files(run: Run, plan: LoadedPlan) -> None:
    """Raise `BadInput` if a model, its data or a backend of the user's has changed since the run was started."""
    before, now = _read(run).fingerprints, _fingerprints(plan)
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise _change_error(run, f"{first_few(changed)} changed")


def new_file(options: RunOptions, plan: LoadedPlan | None) -> str:
    """Return the content of resume.json for a new run. `plan` is None if its models are not loaded yet."""
    return _resume_file(options, _fingerprints(plan) if plan else {})


def knows_models(run: Run) -> bool:
    """Return whether the run's models were loaded before it was stopped."""
    return bool(_read(run).fingerprints)


def record_models(run: Run, plan: LoadedPlan) -> None:
    """Add the hashes of the user's files to the resume.json of a run that was stored before its models were loaded."""
    files.write_atomically(run.folder / NAME, records.dumps(replace(_read(run), fingerprints=_fingerprints(plan))))
