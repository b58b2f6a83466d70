"""Create a stored run or take up one that stopped, and hold it while work is done on it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness.core.errors import BadInput, HarnessError
from harness.core.manifest import Cluster, Manifest, Setup
from harness.core.rows import Row
from harness.results import privacy, runs
from harness.results.runs import Run
from harness.runner.host import disks
from harness.runner.options import schema
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import run_setup
from harness.runner.planning.plan import LoadedPlan, Survey
from harness.runner.processes.scratch import Scratch
from harness.runner.progress import Progress
from harness.runner.storing import resume
from harness.runner.storing.run_writer import RunWriter


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after the run was opened. What was done is stored in `run`."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"what was done is stored in {run.folder}")
        self.run = run


def create(
    options: RunOptions, plan: Survey, command: Sequence[str] | None, setup: Setup, cluster: Cluster | None
) -> Run:
    """A stored run without rows. `options` are as the user gave them, before the machine made its choices."""
    files = {}
    if options.asked is not None:
        loaded = plan if isinstance(plan, LoadedPlan) else None
        if loaded:
            run_setup.require_options_used(loaded)
        if options.verb in resume.VERBS:
            files[resume.NAME] = resume.new_file(options, loaded)
    scrub = privacy.Scrubber()

    def shareable(word: str) -> str:
        return scrub(privacy.portable(word.replace(options.cluster, "ADDRESS") if options.cluster else word))

    words = list(map(shareable, command)) if command else None
    arguments = schema.as_arguments(options.asked).changed(shareable) if command and options.asked is not None else None
    return runs.store_new(options.results, Manifest.new(options.verb, words, arguments, setup, cluster), files)


@contextmanager
def _stoppable(run: Run, scratch: Scratch) -> Iterator[None]:
    """Claims the run. If the block is stopped, the user is told how to go on."""
    again = resume.finish_command(run)
    then = f", then finish the run with: {again}" if again else ""
    try:
        with resume.claimed(run):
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
    if resume.finish_command(run):
        resume.require_same_files(run, plan)
    with _stoppable(run, scratch):
        latest = runs.read(run.folder)  # another process may have had it until now
        run.manifest, run.rows = latest.manifest, latest.rows
        progress.opened(run)
        yield
        run.manifest.finished = True
        run.save_manifest()


def store_before_loading(options: RunOptions, survey: Survey, command: Sequence[str] | None) -> Run | None:
    """If the models will take long to load, store the run now, so that it can be resumed if loading is stopped."""
    if survey.is_long and options.asked is not None and options.verb in resume.VERBS:
        return create(options, survey, command, run_setup.describe(survey), cluster=None)
    return None


@contextmanager
def loading(run: Run | None, is_new: bool, scratch: Scratch) -> Iterator[None]:
    """Hold a run that is stored already while its models load. If the input is bad, a new run is removed again."""
    if run is None or resume.knows_models(run):
        yield
        return
    try:
        with _stoppable(run, scratch):
            yield
    except BadInput:
        if is_new:
            shutil.rmtree(run.folder)
        raise


def add_models(run: Run | None, plan: LoadedPlan) -> None:
    """Complete run.json and resume.json of a run that was stored before its models were loaded."""
    if run is None or resume.knows_models(run):
        return
    run_setup.require_options_used(plan)
    run.manifest = run.manifest.with_setup(run_setup.describe(plan))
    run.save_manifest()
    resume.record_models(run, plan)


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
        resume.require_same_platform(resumed, resumed.manifest.setup, setup)
    run = resumed or create(options, plan, command, setup, cluster=None)
    with working_on(run, plan, scratch, progress):
        kept = resume.settled(run) if resumed else [row for row in kept if row.platform == setup.platform.name]
        warnings = [*setup.warning_notes, *resume.warnings_left(run.manifest.warning_notes, run.rows, kept)]
        run.manifest.warning_notes = list(dict.fromkeys(warnings))
        run.save_manifest()
        run.put(*kept)
        private_folders = [scratch.scratch, *run_setup.private_folders(options)]
        yield RunWriter(run, progress, private_folders), {row.case for row in kept}
