"""The store stage, which writes rows and samples to disk as soon as they are known, and reports rows to the display."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from harness.causes import decoding
from harness.core.diagnosis import Diagnosis
from harness.core.errors import Failure
from harness.core.manifest import GpuReadings, PlannedModel
from harness.core.notes import Note
from harness.core.rows import Row, Sample
from harness.core.verdict import Accuracy, Verdict
from harness.results import privacy
from harness.results.runs import Run
from harness.results.stats import paired
from harness.runner.planning import cache_keys
from harness.runner.planning.cases import Case
from harness.runner.preparing import outcomes
from harness.runner.preparing.outcomes import Failed, Outcome, Verified
from harness.runner.progress import Progress

_LOG_BYTES = 1 << 20  # the most that is stored of each log


def _tail(log: Path) -> str:
    """Return the end of a worker's log, or an empty string if there is no log."""
    if not log.exists():
        return ""
    with log.open("rb") as file:
        skipped = file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        return (f"[{skipped} earlier bytes left out]\n" if skipped else "") + file.read().decode(errors="replace")


class RunWriter:
    """Writes results into a stored run, and removes the names of the `private_folders` from what it writes."""

    def __init__(self, run: Run, progress: Progress, private_folders: list[Path]) -> None:
        self.run = run
        self._progress = progress
        self._scrub = privacy.Scrubber(private_folders)
        self._baseline_parts: dict[str, list[float]] = {}  # the latest baseline's score on each example, by its case id

    def row(self, case: Case) -> Row:
        """Return the case's row as it is currently stored."""
        return next(row for row in self.run.rows if row.case == case.row.case)

    def put(self, row: Row) -> Row:
        """Store the row without the names of private folders, and return it as stored."""
        self.run.put(row := self._scrub.row(row))
        return row

    def _put_status(self, case: Case, row: Row, failure: Failure | None) -> None:
        """Store the row and report it to the display. If the row failed or is wrong, store its workers' logs too."""
        if row.status in ("failed", "wrong"):
            logs = dict.fromkeys([failure.log if failure else None, case.build_log, case.log])
            text = "".join(_tail(log) for log in logs if log) + f"\n{row.status} at {row.stage}: {row.reason}\n"
            row = replace(
                row, log=self.run.put_file(row, "logs/{}.log", self._scrub(decoding.plain(text)).lstrip("\n"))
            )
        self._progress.result(self.put(row))

    def _with_drawing(self, row: Row, verdict: Verdict) -> Row:
        """Store the verdict's drawing of boxes, if it has any, and return the row with the name of that file."""
        if verdict.drawing is None:
            return replace(row, boxes_file=None)  # A row that proves wrong in timing loses its earlier drawing.
        text = json.dumps(asdict(verdict.drawing), allow_nan=False)
        return replace(row, boxes_file=self.run.put_file(row, "boxes/{}.json", text))

    def _with_metric_change(self, row: Row, accuracy: Accuracy, baseline: Case) -> Row:
        """Return the row with the change in its accuracy metric from the baseline's, and a confidence interval.

        The interval needs the baseline's score on each example. Those scores are not stored, so there is no interval if
        the run was resumed after the baseline was verified.
        """
        if row.case == baseline.row.case:
            self._baseline_parts = {row.case: accuracy.parts}
            return replace(row, metric_change=0.0)
        if (baseline_value := self.row(baseline).metric_value) is None:
            return row
        change = accuracy.value - baseline_value
        baseline_parts = self._baseline_parts.get(baseline.row.case, ())
        low, high = paired.interval(change, baseline_parts, accuracy.parts) or (None, None)
        return replace(row, metric_change=change, metric_change_low=low, metric_change_high=high)

    def _planned(self, title: str) -> PlannedModel:
        return next(model for model in self.run.manifest.plan.models if model.title == title)

    def add(self, outcome: Outcome, baseline: Case) -> None:
        """Store the row of a prepared case. `baseline` is the case that its accuracy is compared with."""
        case = outcome.case
        row = outcomes.row_of(outcome)
        if isinstance(outcome, Verified):
            row = self._with_drawing(row, outcome.verification.verdict)
            if accuracy := outcome.verification.verdict.accuracy:
                row = self._with_metric_change(row, accuracy, baseline)
            if case.dropped and case.info.builds and not row.stands_in_for and (keys := self._planned(row.title).cache):
                # run.json has the first recipe's key, and `save` needs the key of the recipe that was kept.
                keys.builds[row.backend] = cache_keys.build(case)
                self.run.save_manifest()
        self._put_status(case, row, outcome.failure if isinstance(outcome, Failed) else None)

    def add_late_fault(self, case: Case, fault: Failure | Verdict) -> None:
        """Update the row of a case that passed verification, and then failed or was not right during timing."""
        row = self.row(case)
        if isinstance(fault, Failure):
            self._put_status(case, outcomes.with_failure(row, fault), fault)
        else:
            self._put_status(case, self._with_drawing(outcomes.with_verdict(row, fault), fault), None)

    def add_samples(self, cases: Sequence[Case], samples: Sequence[Sample], control: Sequence[Sample]) -> None:
        """Store all the samples that a model's cases have so far, in place of those stored earlier."""
        self.run.put_samples(samples, control, of=[case.row for case in cases])

    def add_times(self, title: str, rows: Sequence[Row], finished: bool) -> None:
        """Store a model's timed rows in one write, so that either all of them have times or none has.

        If timing has not `finished`, run.json marks the model as cut short, so that `--resume` times it again.
        """
        manifest = self.run.manifest
        if not finished and title not in manifest.cut_short:
            manifest.cut_short.append(title)
            self.run.save_manifest()
        self.run.put(*rows)
        if finished and title in manifest.cut_short:
            manifest.cut_short.remove(title)
            self.run.save_manifest()
        for row in rows:
            self._progress.result(row)

    def add_gpu_readings(self, title: str, readings: GpuReadings) -> None:
        self._planned(title).gpu = readings
        self.run.save_manifest()

    def add_diagnosis(self, case: Case, diagnosis: Diagnosis) -> None:
        row = self.row(case)
        text = json.dumps(self._scrub.within(asdict(diagnosis)), indent=1)
        self.put(replace(row, diagnosis=self.run.put_file(row, "diagnoses/{}.json", text)))

    def add_reproduction(self, case: Case, folder: Path, texts: dict[str, str]) -> None:
        """Store `folder` as the case's reproduction. `texts` holds further files to write into it, by file name."""
        for name, text in texts.items():
            (folder / name).write_text(self._scrub(text), encoding="utf-8")
        row = self.row(case)
        self.put(replace(row, repro=self.run.put_folder(row, "repros/{}", folder)))

    def warn(self, warning: Note) -> None:
        """Add a warning to run.json, unless it is already there."""
        if (warning := warning.changed(self._scrub)) not in self.run.manifest.warning_notes:
            self.run.manifest.warning_notes.append(warning)
            self.run.save_manifest()
