"""Create a stored run, or carry on with one that stopped: what of it still holds, and whether it may go on.

resume.json has the options that `--resume` needs. It is in the run's folder until the run has finished.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core import digest, records
from harness.core.errors import BadInput, HarnessError, first_few, one_line
from harness.core.manifest import FORMAT_VERSION, Cluster, Manifest, Setup
from harness.core.model_spec import ModelSpec
from harness.core.notes import Note
from harness.core.paths import path_from
from harness.core.rows import UNTIMED, Row
from harness.results import files, privacy, runs
from harness.results.compare import differences
from harness.results.runs import Run
from harness.runner.host import disks
from harness.runner.options import run_options, schema, values
from harness.runner.options.backend_spec import names_a_file
from harness.runner.options.model_config import ModelConfig
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import plan as planning
from harness.runner.planning import run_setup
from harness.runner.planning.plan import LoadedPlan
from harness.runner.processes.scratch import Scratch
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress
from harness.runner.storing.run_writer import RunWriter

NAME = "resume.json"
KINDS = schema.RESUMABLE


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
                remedy = "give harness.run the same module" if config.model.kind == "live" else f"put {path} back"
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
    options = run_options.make(kind=run.manifest.kind, configs=configs, results=results, **arguments)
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


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after the run was opened. What was done is stored in `run`."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"what was done is stored in {run.folder}")
        self.run = run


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


def create(
    options: RunOptions, plan: LoadedPlan, command: Sequence[str] | None, setup: Setup, cluster: Cluster | None
) -> Run:
    """A stored run without rows. `options` are as the user gave them, before the machine made its choices."""
    files = {}
    if options.asked is not None:
        run_setup.require_options_used(plan)
        if options.kind in KINDS:
            files[NAME] = _resume_file(options, _fingerprints(plan))
    scrub = privacy.Scrubber()

    def shareable(word: str) -> str:
        return scrub(privacy.portable(word.replace(options.cluster, "ADDRESS") if options.cluster else word))

    words = list(map(shareable, command)) if command else None
    arguments = schema.as_arguments(options.asked).changed(shareable) if command and options.asked is not None else None
    return runs.store_new(options.results, Manifest.new(options.kind, words, arguments, setup, cluster), files)


def _refuse(run: Run, change: str) -> BadInput:
    return BadInput(f"cannot resume {run.id}: {change}; undo that, or start a new run")


def require_same_platform(run: Run, before: Setup, now: Setup) -> None:
    old, new = (replace(run, manifest=run.manifest.with_setup(setup)) for setup in (before, now))
    if hardware := differences.hardware(old, new):
        raise _refuse(run, f"the hardware has changed ({hardware})")
    moved = differences.versions(old, new)
    if names := [f"{name} {pair['old'] or 'absent'} → {pair['new'] or 'absent'}" for name, pair in moved.items()]:
        raise _refuse(run, f"versions have changed ({first_few(names)})")


@contextmanager
def _stoppable(run: Run, scratch: Scratch) -> Iterator[None]:
    """Claims the run. If the block is stopped, the user is told how to go on."""
    again = finish_command(run)
    then = f", then finish the run with: {again}" if again else ""
    try:
        with claimed(run):
            scratch.if_killed(f"torchderby: the run was killed; finish it with: {again}" if again else "")
            yield
    except KeyboardInterrupt:
        raise Interrupted(run) from None
    except OSError as error:
        raise HarnessError(disks.advice(error) + then) from error
    except HarnessError as error:
        raise HarnessError(f"{error}{then}") from error


@contextmanager
def working_on(run: Run, plan: LoadedPlan, scratch: Scratch, progress: Progress) -> Iterator[None]:
    """The run has finished if the block does."""
    if finish_command(run):
        before, now = _read(run).fingerprints, _fingerprints(plan)
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise _refuse(run, f"{first_few(changed)} changed")
    with _stoppable(run, scratch):
        latest = runs.read(run.folder)  # another process may have had it until now
        run.manifest, run.rows = latest.manifest, latest.rows
        progress.opened(run)
        yield
        run.manifest.finished = True
        run.save_manifest()


def loaded(
    options: RunOptions,
    plan: LoadedPlan,
    command: Sequence[str] | None,
    resumed: Run | None,
    pool: WorkerPool,
    progress: Progress,
) -> tuple[LoadedPlan, Run | None]:
    """The plan with its models, and its run if that is stored already.

    A long plan is stored first, so that it can be resumed while its models load. Bad input removes it again.
    """
    run = resumed
    if run is None and plan.is_long and options.asked is not None and options.kind in KINDS:
        run = create(options, plan, command, run_setup.describe(plan), cluster=None)
    if run is None or _read(run).fingerprints:
        return planning.load(plan, pool, progress), run
    try:
        with _stoppable(run, pool):
            plan = planning.load(plan, pool, progress)
            run_setup.require_options_used(plan)
            run.manifest = run.manifest.with_setup(run_setup.describe(plan))
            run.save_manifest()
            files.write_atomically(
                run.folder / NAME, records.dumps(replace(_read(run), fingerprints=_fingerprints(plan)))
            )
    except BadInput:
        if not resumed:
            shutil.rmtree(run.folder)
        raise
    return plan, run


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


@contextmanager
def opened(
    options: RunOptions,
    plan: LoadedPlan,
    command: Sequence[str] | None,
    resumed: Run | None,
    kept: Sequence[Row],
    scratch: Scratch,
    progress: Progress,
) -> Iterator[tuple[RunWriter, set[str]]]:
    """`working_on` the `resumed` run, or a new one that starts with those `kept` rows that are from this platform.

    It gives the run's writer, and the cases that are done.
    """
    setup = run_setup.describe(plan)
    if resumed:
        require_same_platform(resumed, resumed.manifest.setup, setup)
    run = resumed or create(options, plan, command, setup, cluster=None)
    with working_on(run, plan, scratch, progress):
        kept = settled(run) if resumed else [row for row in kept if row.platform == setup.platform.name]
        warnings = [*setup.warning_notes, *warnings_left(run.manifest.warning_notes, run.rows, kept)]
        run.manifest.warning_notes = list(dict.fromkeys(warnings))
        run.save_manifest()
        run.put(*kept)
        private_folders = [scratch.scratch, *run_setup.private_folders(options)]
        yield RunWriter(run, progress, private_folders), {row.case for row in kept}
