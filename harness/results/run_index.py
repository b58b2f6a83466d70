"""Finds runs in a results folder.

A run's id begins with its start time, so a search usually lists the folder once and reads only a few runs.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from harness.core.errors import BadInput, HarnessError
from harness.core.manifest import Manifest
from harness.core.rows import RACES
from harness.results import runs

RUN_ID = re.compile(r"([0-9]{8}T[0-9]{6})Z-\w+")


def _start_second(manifest: Manifest) -> str:
    """Return the second in which the run began, in the format that a run's id uses."""
    return f"{datetime.fromisoformat(manifest.started).astimezone(UTC):%Y%m%dT%H%M%S}"


def whole_id(run_id: str) -> str:
    """Return the id of a whole run, given that id or the id of the run's part on one platform."""
    return "-".join(run_id.split("-")[:2])


class RunSummary(NamedTuple):
    """The few facts about a run that are needed to choose among runs."""

    id: str
    started: str
    kind: str  # the run's verb
    finished: bool
    full: bool  # whether the verb is in `RACES`, and the run finished and was made without --quick
    machine: str
    models: list[str]

    @staticmethod
    def of(manifest: Manifest) -> "RunSummary":
        return RunSummary(
            id=manifest.id,
            started=manifest.started,
            kind=manifest.kind,
            finished=manifest.finished,
            full=manifest.finished and manifest.kind in RACES and not manifest.plan.quick,
            machine=manifest.machine.name,
            models=list(dict.fromkeys(model.name for model in manifest.plan.models)),
        )

    @property
    def order(self) -> tuple[float, str]:
        """Return a key that sorts runs from oldest to newest."""
        return datetime.fromisoformat(self.started).timestamp(), self.id


class RunIndex:
    """The runs in a results folder. A run that cannot be read is skipped, and `warn` is called with the reason."""

    def __init__(self, results: Path, warn: Callable[[str], None]) -> None:
        self._results = results
        self._warn = warn
        self._folders: dict[str, Path] = {}
        self._unreadable: set[Path] = set()

    def _dated_names(self) -> Iterator[tuple[str, str]]:
        """Yield the second in which each run began, with the name of the run's folder."""
        # `Path.iterdir` is slower, since it makes a path for every run.
        for name in os.listdir(self._results) if self._results.is_dir() else ():  # noqa: PTH208
            if dated := RUN_ID.fullmatch(name):
                yield dated[1], name
            elif name[0] != "." and (self._results / name / "run.json").is_file():  # a renamed run's folder
                second = "0"
                with suppress(BadInput):
                    second = _start_second(runs.read_manifest(self._results / name))
                yield second, name

    def folders(self) -> list[Path]:
        """Return the folder of every run, oldest first."""
        return [self._results / name for _, name in sorted(self._dated_names())]

    def folders_before(self, run: runs.Run) -> list[Path]:
        """Return the folders of the runs that began before this run, oldest first. Hardly any run is read."""
        second, order = _start_second(run.manifest), RunSummary.of(run.manifest).order
        in_that_second = itertools.takewhile(lambda summary: summary.order[0] >= int(order[0]), self.newest_first(run))
        last = [self._folders[summary.id] for summary in in_that_second if summary.order[0] < order[0]]
        return [*(self._results / name for began, name in sorted(self._dated_names()) if began < second), *last[::-1]]

    def open_if_full(self, folder: Path) -> runs.Run | None:
        """Read the run in this folder with its samples. Return None if it is not full, or warn too if it is damaged."""
        try:
            run = runs.read(folder)
            if not RunSummary.of(run.manifest).full:
                return None
            run.read_samples()
        except BadInput as error:
            self._skip(folder, error)
            return None
        self._folders[run.id] = folder
        return run

    def _skip(self, folder: Path, error: BadInput) -> None:
        """Record that the run in this folder cannot be read, and warn about it the first time."""
        if folder not in self._unreadable:
            self._unreadable.add(folder)
            self._warn(f"{error}; that run is left out")

    def newest_first(self, until: runs.Run | None = None) -> Iterator[RunSummary]:
        """Yield a summary of each run, newest first. Runs that began in a later second than `until` are skipped."""
        last_second = _start_second(until.manifest) if until else "~"  # "~" sorts after every digit.
        names = sorted((name for name in self._dated_names() if name[0] <= last_second), reverse=True)
        for _, same_second in itertools.groupby(names, lambda name: name[0]):
            summaries = {}
            for _, name in same_second:
                try:
                    summary = RunSummary.of(runs.read_manifest(self._results / name))
                    summaries[summary.id] = summary
                    self._folders[summary.id] = self._results / name
                except BadInput as error:
                    self._skip(self._results / name, error)
            yield from sorted(summaries.values(), key=lambda summary: summary.order, reverse=True)

    def open(self, summary: RunSummary) -> runs.Run | None:
        """Read the run of a summary that `newest_first` yielded. Warn and return None if the run cannot be read."""
        try:
            return runs.read(self._folders[summary.id])
        except BadInput as error:
            self._skip(self._folders[summary.id], error)
            return None

    def find(self, name: str, verbs: tuple[str, ...] = RACES) -> runs.Run:
        """Return the run that `name` identifies, or raise `BadInput`.

        `name` is a run's id, the id of a part of a run, a run's folder, or "latest". "latest" means the newest finished
        run whose verb is among `verbs`.
        """
        if name == "latest":
            for summary in self.newest_first():
                if summary.finished and summary.kind in verbs and (run := self.open(summary)):
                    return run
            raise BadInput(f"no finished run in {self._results}: make one with 'torchderby run', or give --results")
        for folder in (self._results / name, Path(name).expanduser()):
            # Unlike `Path.is_file`, `os.path.isfile` never raises, even for a name that is too long.
            if any(os.path.isfile(folder / file) for file in ("run.json", "cases.parquet")):  # noqa: PTH113
                return runs.read(folder)
        if any(summary.id == name for summary in self.newest_first()):
            return runs.read(self._folders[name])
        whole_run_folder = self._results / whole_id(name)
        if RUN_ID.fullmatch(whole_run_folder.name) and whole_run_folder.is_dir():
            for part in runs.read(whole_run_folder).parts:
                if part.id == name:
                    return part
        raise BadInput(f"unknown run {name!r}: give the id of a run in {self._results}, a run's folder, or 'latest'")

    def unfinished(self, verb: str) -> runs.Run:
        """Return the newest unfinished run of this verb. If all its runs have finished, return the newest run."""
        summaries = sorted(
            (summary for summary in self.newest_first() if summary.kind == verb), key=lambda summary: summary.finished
        )
        for summary in summaries:
            if run := self.open(summary):
                return run
        raise BadInput(f"no {verb} in {self._results} to resume; if it stopped while loading, start it again")

    def newest_run(self) -> runs.Run:
        """Return the newest run of a verb in `RACES`, even if it is unfinished.

        Raise `HarnessError` if that run or a later folder cannot be read, so that `compare` never judges an older run
        in place of a damaged run.
        """
        for summary in self.newest_first():
            if summary.kind not in RACES:
                continue
            later_unreadable = [
                folder for folder in self._unreadable if self._began(folder) >= self._began(self._folders[summary.id])
            ]
            if not later_unreadable and (run := self.open(summary)):
                return run
            break
        if self._unreadable:
            raise HarnessError("the newest run cannot be read, so nothing was judged; run it again, or name another")
        raise BadInput(f"no run in {self._results}: make one with 'torchderby run', or give --results")

    def _began(self, folder: Path) -> str:
        """Return the second in which the run in this folder began."""
        return next(second for second, name in self._dated_names() if name == folder.name)

    def between(self, old: runs.Run, new: runs.Run) -> list[RunSummary]:
        """Return the summaries of the runs that began after `old` and before `new`, oldest first."""
        first, last = RunSummary.of(old.manifest).order, RunSummary.of(new.manifest).order
        summaries = itertools.takewhile(lambda summary: summary.order > first, self.newest_first(new))
        return [summary for summary in summaries if summary.order < last][::-1]
