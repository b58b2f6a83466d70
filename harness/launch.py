"""Starts a new or a resumed run, on this machine or on a cluster. The command and `harness.run` both come here."""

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
        """Returns the run once it has finished. `command` is recorded in a new run."""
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
            from harness import pipeline  # which a bad argument need not wait for

            return pipeline.execute(self.options, progress, command, self.resumed)
        except OSError as error:  # before there was a run to resume
            raise HarnessError(f"{disks.advice(error)}, then run it again") from error


def report(run: Run, reports: Path) -> Path:
    """Writes the run's page, and returns its path."""
    try:
        return page.write([run], reports)
    except OSError as error:
        then = f"then draw the page with: torchderby report {shlex.quote(str(run.folder))}"
        raise HarnessError(f"the results are stored, but {disks.advice(error)}, {then}") from error


def _run_to_resume(verb: str, name: str, results: Path) -> Run:
    index = RunIndex(results, Progress().waiting)
    found = index.unfinished(verb) if name == "latest" else index.find(name)
    run = runs.read(found.folder.absolute())  # the whole run, even if the name is that of one platform's part
    stored_verb = run.manifest.kind
    if stored_verb not in resume.VERBS:
        raise BadInput(f"cannot resume {run.id}: only 'run' and 'check' can be, and it is from '{stored_verb}'")
    if stored_verb != verb:
        raise BadInput(f"{run.id} is a {stored_verb}: use 'torchderby {stored_verb} --resume {name}'")
    return run


def prepare(verb: str, arguments: Mapping[str, Any]) -> Launch:
    """`arguments` are `models` and options by name."""
    given = schema.given(verb, arguments)
    if "resume" not in given:
        options = run_options.make(verb=verb, **given)
        return Launch(options, None, options.reports)
    results = values.text("--results", given.get("results", schema.OPTIONS["results"].default))
    run = _run_to_resume(verb, schema.OPTIONS["resume"].from_argument(given["resume"]), path_from(results))
    if run.manifest.finished:
        return Launch(None, run, schema.OPTIONS["reports"].from_argument(given.get("reports")))
    values.writable_folder("--resume", run.folder)
    options = resume.options_of(run, given)
    with resume.claimed(run):  # to say at once if it is still running
        return Launch(options, run, options.reports)
