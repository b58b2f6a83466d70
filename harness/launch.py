"""Start a new or a resumed run, on this machine or on a cluster, for both the command line and `harness.run`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, HarnessError
from harness.core.paths import path_from
from harness.report import page
from harness.results import runs
from harness.results.run_index import RunIndex
from harness.results.runs import Run
from harness.runner.host import disks
from harness.runner.options import run_options, schema, values
from harness.runner.options.run_options import RunOptions
from harness.runner.progress import Progress
from harness.runner.storing import resume


@dataclass(frozen=True)
class Launch:
    """A run whose arguments have been checked, and that has not started."""

    options: RunOptions | None  # None if the run to resume has finished
    resumed: Run | None
    reports: Path

    def start(self, progress: Progress, command: Sequence[str] | None) -> Run:
        """Carry out the run, and return it once it has finished. `command` is the command line to record."""
        if self.options is None:
            assert self.resumed is not None
            progress.waiting(f"{self.resumed.id} has finished, so there is nothing to resume")
            return self.resumed
        try:
            if self.options.cluster:
                if find_spec("ray") is None:
                    raise BadInput("--cluster needs Ray; install torchderby's 'cluster' extra")
                os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
                from harness.cluster import driver

                return driver.execute(self.options, progress, command, self.resumed)
            from harness import pipeline  # It is imported late, so that a bad argument is reported quickly.

            return pipeline.execute(self.options, progress, command, self.resumed)
        except OSError as error:  # No run is stored yet. Later errors are handled in `storing/opening.py`.
            raise HarnessError(f"{disks.advice(error)}, then run it again") from error


def report(run: Run, reports: Path) -> Path:
    """Write the run's page into the `reports` folder, and return the page's path."""
    try:
        return page.write([run], reports)
    except OSError as error:
        next_step = f"then draw the page with: torchderby report {shlex.quote(str(run.folder))}"
        raise HarnessError(f"the results are stored, but {disks.advice(error)}, {next_step}") from error


def _run_to_resume(verb: str, name: str, results: Path) -> Run:
    """Return the stored run that `--resume NAME` refers to. Raise `BadInput` if `verb` cannot resume it."""
    index = RunIndex(results, Progress().waiting)
    match = index.unfinished(verb) if name == "latest" else index.find(name)
    # Read the whole run, even if `name` refers to the part of it that ran on one platform.
    run = runs.read(match.folder.absolute())
    stored_verb = run.manifest.kind
    if stored_verb not in resume.VERBS:
        raise BadInput(
            f"cannot resume {run.id}: it was made by '{stored_verb}', and only 'run', 'check' and 'tune' can be resumed"
        )
    if stored_verb != verb:
        raise BadInput(f"{run.id} was made by '{stored_verb}'; use 'torchderby {stored_verb} --resume {name}'")
    return run


def prepare(verb: str, arguments: Mapping[str, Any]) -> Launch:
    """Check the arguments, and return a run that is ready to start.

    `arguments` holds `models` and the options, by name.
    """
    supplied = schema.supplied(verb, arguments)
    if "resume" not in supplied:
        options = run_options.make(verb=verb, **supplied)
        return Launch(options, None, options.reports)
    results = values.text("--results", supplied.get("results", schema.OPTIONS["results"].default))
    run = _run_to_resume(verb, schema.OPTIONS["resume"].from_argument(supplied["resume"]), path_from(results))
    if run.manifest.finished:
        return Launch(None, run, schema.OPTIONS["reports"].from_argument(supplied.get("reports")))
    values.writable_folder("--resume", run.folder)
    options = resume.options_of(run, supplied)
    with resume.claimed(run):  # This fails at once if another process is still working on the run.
        return Launch(options, run, options.reports)
