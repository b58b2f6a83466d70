"""Create a stored run or reopen a stopped run, and keep other processes from it while this process works on it."""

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
    """Raised for Ctrl-C after the run was opened. `run` is the stored run, which has the results so far."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"the results so far are stored in {run.folder}")
        self.run = run


def create(
    options: RunOptions, plan: Survey, command: Sequence[str] | None, setup: Setup, cluster: Cluster | None
) -> Run:
    """Store a new run that has no rows yet, and return it.

    `options` are as the user gave them, before the machine's choices were filled in. The command line is stored without
    the user's folders and the cluster's address.
    """
    files = {}
    if options.user_arguments is not None:
        loaded = plan if isinstance(plan, LoadedPlan) else None
        if loaded:
            run_setup.require_options_used(loaded)
        if options.verb in resume.VERBS:
            files[resume.NAME] = resume.new_file(options, loaded)
    scrub = privacy.Scrubber()

    def shareable(word: str) -> str:
        return scrub(privacy.portable(word.replace(options.cluster, "ADDRESS") if options.cluster else word))

    words = list(map(shareable, command)) if command else None
    arguments = (
        schema.as_arguments(options.user_arguments).changed(shareable)
        if command and options.user_arguments is not None
        else None
    )
    return runs.store_new(options.results, Manifest.new(options.verb, words, arguments, setup, cluster), files)


@contextmanager
def _stoppable(run: Run, scratch: Scratch) -> Iterator[None]:
    """Lock the run for the block. If the block fails or is killed, tell the user the command that finishes the run."""
    finish_command = resume.finish_command(run)
    next_step = f", then finish the run with: {finish_command}" if finish_command else ""
    try:
        with resume.claimed(run):
            scratch.if_killed(
                f"torchderby: the run was killed; finish it with: {finish_command}" if finish_command else ""
            )
            yield
    except KeyboardInterrupt:
        raise Interrupted(run) from None
    except OSError as error:
        raise HarnessError(disks.advice(error) + next_step) from error
    except HarnessError as error:
        raise HarnessError(f"{error}{next_step}") from error


@contextmanager
def working_on(run: Run, plan: LoadedPlan, scratch: Scratch, progress: Progress) -> Iterator[None]:
    """Lock the run for the block, and mark the run as finished if the block ends without an error."""
    if resume.finish_command(run):
        resume.require_same_files(run, plan)
    with _stoppable(run, scratch):
        latest = runs.read(run.folder)  # Another process may have changed the run before it was locked.
        run.manifest = latest.manifest
        run.rows = latest.rows
        progress.opened(run)
        yield
        run.manifest.finished = True
        run.save_manifest()


def store_before_loading(options: RunOptions, survey: Survey, command: Sequence[str] | None) -> Run | None:
    """If the models will take long to load, store the run now, so that it can be resumed if loading is stopped."""
    if survey.is_long and options.user_arguments is not None and options.verb in resume.VERBS:
        return create(options, survey, command, run_setup.describe(survey), cluster=None)
    return None


@contextmanager
def loading(run: Run | None, is_new: bool, scratch: Scratch) -> Iterator[None]:
    """Lock a run that is already stored while its models load. If the input is bad, remove the run if it is new."""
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
    """Open the `resumed` run or create a new run, and yield its writer and the ids of its finished cases.

    A new run starts with the rows in `kept` that come from this platform. As in `working_on`, the run is locked for the
    block, and is marked as finished afterwards.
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
