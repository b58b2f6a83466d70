"""Merge the nodes' updates into one stored run."""

from dataclasses import replace
from pathlib import PurePosixPath

from harness.cluster.node import NodeUpdate
from harness.core.errors import HarnessError
from harness.core.manifest import Unit
from harness.core.notes import Note
from harness.core.rows import Row
from harness.results.files import write_atomically
from harness.results.privacy import Scrubber
from harness.results.runs import Run
from harness.runner.storing import resume


class ClusterRunWriter:
    def __init__(self, run: Run) -> None:
        assert run.manifest.cluster is not None
        self._run = run
        self._cluster = run.manifest.cluster
        self._scrub = Scrubber()
        self.units = self._cluster.units

    def _save(self) -> None:
        self._run.manifest = self._run.manifest.with_setup(self._cluster.setup_of(self.units))
        self._run.save_manifest()

    def _rows(self, unit: Unit) -> list[Row]:
        if not unit.begun:
            return []
        return [row for row in self._run.rows if (row.model, row.platform) == (unit.model, unit.platform)]

    def kept(self, unit: Unit) -> list[Row]:
        """Return the unit's rows that a node of the same platform need not run again.

        `explain` keeps no rows, since it must reproduce a failure in order to explain it.
        """
        if self._run.manifest.kind == "explain":
            return []
        return resume.settled(replace(self._run, rows=self._rows(unit)))

    def reopen(self) -> None:
        """Mark each unit that has a row to try again as unfinished, for a run that is resumed."""
        for unit in self.units:
            unit.finished &= len(self.kept(unit)) == len(self._rows(unit))

    def begin(self, unit: Unit) -> None:
        """Drop the unit's warnings about models that will be timed again, as a node starts on the unit."""
        unit.warning_notes = resume.warnings_left(unit.warning_notes, self._rows(unit), self.kept(unit))

    def add(self, unit: Unit, update: NodeUpdate) -> None:
        """Store a node's update. The rows are written last, so that no row is stored without its files and samples."""
        setup = update.setup
        before = replace(unit)
        if setup.platform.name != unit.platform:  # Times from different platforms cannot be compared.
            self._run.forget(self._rows(unit))
            unit.warning_notes = []
        # Keep the user's paths of the models, since a node knows only the paths of its copies.
        files = {model.name: model.file for model in unit.plan.models}
        unit.plan = replace(setup.plan, models=[replace(model, file=files[model.name]) for model in setup.plan.models])
        unit.warning_notes = list(dict.fromkeys([*unit.warning_notes, *setup.warning_notes]))
        unit.platform = setup.platform.name
        unit.begun = True
        if unit != before:
            self._cluster.platforms[unit.platform] = setup.platform
            self._save()
        for name, content in update.files.items():
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or len(path.parts) < 2:
                raise HarnessError(
                    f"a node sent the file {name!r}, which is outside the folders for rows' files; check that node"
                )
            write_atomically(self._run.folder / path, content)
        if titles := {row.title for row in update.rows if row.latency_ms is not None}:
            timed = [row for row in (*update.rows, *self._rows(unit)) if row.title in titles]
            self._run.put_samples(update.samples, update.control, of=timed)
        if update.rows:
            self._run.put(*update.rows)

    def finish(self, unit: Unit) -> None:
        unit.finished = True
        self._save()

    def warn(self, warning: Note) -> None:
        self._cluster.warning_notes = list(dict.fromkeys([*self._cluster.warning_notes, warning.changed(self._scrub)]))
        self._save()

    def put_in_order(self) -> None:
        """Sort the rows into the order of the plan, which is the order that a run on one machine gives."""
        titles = [(model.title, unit.platform) for unit in self.units for model in unit.plan.models]
        positions = {title: position for position, title in enumerate(titles)}
        self._run.rows.sort(key=lambda row: positions.get((row.title, row.platform or ""), 0))
        self._run.put()
