"""Finds what changed between two runs, case by case: first in status, and then in time.

A change in time is adjusted by controls, which show how the machine's own speed changed. The controls are eager and the
control workload, which are timed in the same rounds as the case.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.core.conclusion import Conclusion
from harness.core.rows import CHANNELS_LAST, RACES, Row, control_parts
from harness.results import migrations
from harness.results.compare import differences, outcome
from harness.results.compare.expected import Expected
from harness.results.compare.outcome import Change, Comparison, OldRuns, Rules, is_unsupported
from harness.results.runs import Run
from harness.results.stats import controls, intervals
from harness.results.stats.controls import Series, Timings
from harness.results.stats.intervals import Estimate

_Notes = dict[str, list[str]]  # the text of each note, with the models or cases to which the note applies


class _RunPair(NamedTuple):
    """A platform's part of an old run, a platform's part of the new run, and the changes between the two parts.

    Only a run on a cluster has more than one part.
    """

    old: Run
    new: Run
    changes: dict[str, Change]  # keyed by case


@dataclass(frozen=True)
class _TimeChange:
    """The estimated change in a case's time, or the reason why there is no estimate."""

    estimate: Estimate | None = None  # the log ratio of the new time to the old time
    control: str | None = None  # the controls that adjusted the estimate, as in `Change.control`
    reason: str | None = None  # why there is no estimate
    obstacle: str | None = None  # a short form of the reason; only the control has neither this nor an estimate


def control_series(run: Run, title: str) -> dict[str, Series]:
    """Return the timings of each part of the control workload that was timed beside the model with this title."""
    return {part: controls.series(samples) for part, samples in control_parts(title, run.control_samples).items()}


class _ModelPair:
    """A model in two runs, with the controls that can tell a slower machine from a slower case."""

    def __init__(self, old: Run, new: Run, rows: Sequence[tuple[Row, Row]]) -> None:
        self._runs = old, new
        titles = rows[0][0].title, rows[0][1].title
        self._control_workloads = list(map(control_series, self._runs, titles))
        self._why_no_control_workload = self._check_control_workload()
        if self._why_no_control_workload:
            self._control_workloads = [{}, {}]
        self._baseline = next((row.case for _, row in rows if row.case == row.baseline), None)
        self._why_no_eager = differences.why_eager_may_differ(old, new, titles) or self._check_eager()

    def _check_control_workload(self) -> str | None:
        """Return why the control workload cannot serve as a control, or None if it can."""
        before, after = map(differences.control_of, self._runs)
        if not all(self._control_workloads) or self._control_workloads[0].keys() != self._control_workloads[1].keys():
            return "it was not timed in both runs"
        return None if before == after else f"it changed ({before} → {after})"

    def _estimate(self, case: str, eager: str | None = None) -> Estimate | None:
        """Estimate the log ratio of the case's new time to its old time, adjusted by the controls.

        `eager` is the baseline's case, if the baseline is to serve as a control too.
        """

        times = self._series(case)
        eager_times = [{"eager": series} for series in self._series(eager)] if eager else [{}, {}]
        all_controls = map(operator.or_, self._control_workloads, eager_times)
        estimate = controls.change(*map(Timings, times, all_controls))
        return estimate and estimate.with_shared_workers(*(run.samples.get(case, ()) for run in self._runs))

    def _series(self, case: str) -> list[Series]:
        """Return the case's times in each run, on the inputs that both runs timed."""
        old, new = (run.samples.get(case, ()) for run in self._runs)
        return list(map(controls.series, intervals.on_common_examples(old, new)))

    def _check_eager(self) -> str | None:
        """Return why eager's timings disqualify it as a control, or None if they do not.

        Versions do not reveal every change, so eager's time must also be unchanged against the control workload.
        """
        if self._baseline is None or not (estimate := self._estimate(self._baseline)):
            return "it was not timed in both runs"
        if not self._why_no_control_workload and abs(estimate.centre) > estimate.half_width():
            return f"it moved by {math.expm1(estimate.centre):+.1%} against the control workload"
        return None

    def time_change(self, case: str) -> _TimeChange:
        """Estimate the change in this case's time with every usable control. Eager is never its own control."""
        eager = None if self._why_no_eager or case == self._baseline else self._baseline
        control_names = ["eager"] if eager else []
        if not self._why_no_control_workload:
            control_names.append("yardstick")  # the control workload's name in JSON
        if all(case in run.samples for run in self._runs) and not any(self._series(case)):
            return _TimeChange(reason="The two runs were timed on different inputs.", obstacle=outcome.OTHER_INPUTS)
        if not (estimate := self._estimate(case, eager)):
            return _TimeChange(reason="Too few trials were timed.", obstacle=outcome.TOO_WIDE)
        if not control_names and not self._why_no_eager:
            return _TimeChange(reason="Only eager shows the machine's speed, so its change is put down to the machine.")
        return _TimeChange(estimate, " and ".join(control_names) or None)

    def notes(self) -> Iterator[str]:
        """Yield a note on each control that cannot be used, with the reason."""
        if self._why_no_eager:
            yield f"Eager cannot show the machine's speed, since {self._why_no_eager}."
        if self._why_no_control_workload:
            yield f"The control workload cannot show the machine's speed, since {self._why_no_control_workload}."
        if self._why_no_eager and self._why_no_control_workload:
            yield "So a slower machine cannot be told from a slower compiler, and the intervals are wider."


def _status_change(old: Row | None, new: Row) -> str:
    """Classify the change from the old row's status to the new row's as added, same, fixed, broke or unclear."""
    if old is None:
        return "added"
    if is_unsupported(new) or (is_unsupported(old) and new.status == "ok"):
        return "unclear"
    if old.status == new.status:
        return "same"
    if new.status == "ok" or (old.status, new.status) == ("failed", "built"):
        return "fixed"
    return "broke" if old.status in ("ok", "unverified", "built") or new.status == "wrong" else "unclear"


def _by_status(old: Row | None, new: Row | None, expected: Expected) -> Change:
    """Return a case's change as judged by its statuses alone."""
    if new is None:
        assert old is not None
        return Change(old, new, "removed", obstacle=None if old.status == "unavailable" else outcome.MISSING)
    is_expected = new.status != "ok" and expected.of(new) == new.status
    change = Change(old, new, _status_change(old, new), new.reason, expected=is_expected)
    if unsupported := change.unsupported:
        where = "" if unsupported is new else "in the old run "
        reason = f"It could not be judged, since {where}it met a version that torchderby does not support."
        # A correct new row can be judged without its old row, unless times are compared.
        obstacle = outcome.UNSUPPORTED if unsupported is new else None
        return replace(change, reason=f"{reason} {unsupported.reason or ''}".rstrip(), obstacle=obstacle)
    return change


def _recipe_changed(old: Row, new: Row) -> bool:
    """Return whether the backend's or the exporter's recipe differs between two rows that both work.

    A failed or wrong row always has the plain recipe, so its recipe says nothing about a change.
    """
    return old.works and new.works and (old.recipe, old.export_recipe) != (new.recipe, new.export_recipe)


def _incomparable(old: Run, new: Run, before: Row, after: Row) -> _TimeChange | None:
    """Return why the times of these two correct rows cannot be compared, or None if they can."""
    if differences.hardware(old, new) or before.machine != after.machine:
        return _TimeChange(reason="The hardware differs.", obstacle=outcome.OTHER_HARDWARE)
    if differences.input_shapes(old, new, (before.title, after.title)):
        return _TimeChange(reason="The inputs differ.", obstacle=outcome.OTHER_INPUTS)
    if disturbed := [run.id for run, row in ((old, before), (new, after)) if row.time_withheld]:
        reason = f"The timing was disturbed in {' and '.join(disturbed)}."
        return _TimeChange(reason=reason, obstacle=outcome.DISTURBED)
    if old.present_backend(before) != new.present_backend(after):
        return _TimeChange(
            reason=f"In one of the runs, eager was what is now {CHANNELS_LAST}.", obstacle=outcome.OTHER_BACKEND
        )
    return None


def _with_baseline(old: Run, new: Run, rows: list[tuple[Row, Row]]) -> list[tuple[Row, Row]]:
    """Return the pairs of old and new rows, with the baseline's pair added if its times can be compared.

    The baseline serves as a control for these rows even if its own row is compared with a row of a different old run.
    """
    case = rows[0][1].baseline
    before, after = (next((row for row in run.rows if row.case == case), None) for run in (old, new))
    if before and after and before.status == after.status == "ok" and not _incomparable(old, new, before, after):
        return [*rows, (before, after)]
    return rows


def _time_changes(pair: _RunPair, notes: _Notes) -> dict[str, _TimeChange]:
    """Return the change in time of each case that is correct in both runs. Add any notes on controls to `notes`."""
    time_changes = {}
    by_title: dict[str, list[tuple[Row, Row]]] = {}
    for before, after in ((change.old, change.new) for change in pair.changes.values()):
        if before and after and is_unsupported(before) and after.status == "ok":
            time_changes[after.case] = _TimeChange(reason=pair.changes[after.case].reason, obstacle=outcome.UNSUPPORTED)
        elif before and after and before.status == after.status == "ok":
            if why_not := _incomparable(pair.old, pair.new, before, after):
                time_changes[after.case] = why_not
            else:
                by_title.setdefault(after.title, []).append((before, after))
    for title, rows in by_title.items():
        model = _ModelPair(pair.old, pair.new, _with_baseline(pair.old, pair.new, rows))
        time_changes |= {after.case: model.time_change(after.case) for _, after in rows}
        for note in model.notes():
            notes.setdefault(note, []).append(title)
    return time_changes


def _by_time(change: Change, time: _TimeChange, alarm_tail: float, threshold: float) -> Change:
    """Return the change with its verdict on time: slower, faster, same or unclear.

    Any one case can raise a false alarm, so `slower` and `faster` need a wider interval, which leaves the probability
    `alarm_tail` beyond each end. A comparison passes only if all its cases do, so the 95% interval is enough for that.
    """
    assert change.old and change.new
    before, after = change.old.latency_ms, change.new.latency_ms
    raw_ratio = after / before if before and after else None
    change = replace(change, change="unclear", reason=time.reason, obstacle=time.obstacle, raw_ratio=raw_ratio)
    if time.estimate is None:
        return replace(change, is_control=not time.obstacle)
    interval, wider = time.estimate.as_ratio(), time.estimate.as_ratio(alarm_tail)
    limit = 1 + threshold
    assert interval.low and interval.high and wider.low and wider.high
    change = replace(
        change, ratio=interval.ratio, ratio_low=interval.low, ratio_high=interval.high, control=time.control
    )
    if interval.ratio > limit and wider.low > 1:
        return replace(change, change="slower")
    if interval.ratio < 1 / limit and wider.high < 1:
        return replace(change, change="faster")
    if interval.high > limit:
        return replace(change, obstacle=outcome.TOO_WIDE)
    return replace(change, change="same") if interval.low >= 1 / limit else change


def _judge_times(pairs: Sequence[_RunPair], threshold: float, notes: _Notes) -> None:
    """Give the changes in `pairs` their verdicts on time, in place."""
    timed = [(pair, case, time) for pair in pairs for case, time in _time_changes(pair, notes).items()]
    judged_count = sum(time.estimate is not None for *_, time in timed)
    alarm_tail = outcome.FALSE_ALARMS / max(judged_count, 1)  # the Bonferroni correction for judging several cases
    for pair, case, time in timed:
        pair.changes[case] = _by_time(pair.changes[case], time, alarm_tail, threshold)


def _matched_rows(old: OldRuns, new: Run) -> Iterator[tuple[Run, Row | None, Row | None]]:
    """Yield the old run, the old row and the new row of each case. A row is None if its run lacks the case.

    If the old run has the case on several machines, the row from the new row's machine is preferred.
    """
    by_case: dict[tuple[str, str], list[Row]] = {}
    for run in {run.id: run for run in (old.main, *old.by_case.values(), *(old.absent or {}).values())}.values():
        for row in run.rows:
            by_case.setdefault((run.id, row.case), []).append(row)

    def row_in(run: Run, case: str, machine: str) -> Row | None:
        return max(by_case.get((run.id, case), []), key=lambda row: row.machine == machine, default=None)

    unmatched = {(row.case, row.machine): old.main for row in old.main.rows}
    for row in new.rows:
        run = old.by_case.get((row.case, row.machine), old.main)
        before = row_in(run, row.case, row.machine)
        for machine in (row.machine, before.machine if before else ""):
            unmatched.pop((row.case, machine), None)
        yield run, before, row
    for key, run in (unmatched if old.absent is None else old.absent).items():
        yield run, row_in(run, *key), None


def _part_with(run: Run, row: Row | None, machine: str) -> Run:
    """Return the part of the run that holds this row. If `row` is None, prefer the part that ran on this machine."""
    return run.part_of(row) if row else max(run.parts, key=lambda part: part.manifest.machine.name == machine)


def _run_pairs(old: OldRuns, new: Run, expected: Expected) -> list[_RunPair]:
    """Judge every case by its statuses, and group the changes by the parts of the runs that their rows come from."""
    pairs: dict[tuple[str, str], _RunPair] = {}
    for source, before, after in _matched_rows(old, new):
        change = replace(_by_status(before, after, expected), old_run=source.id if before else None)
        if before and after and all(migrations.records_recipes(run.manifest) for run in (source, new)):
            change = replace(change, recipe_changed=_recipe_changed(before, after))
        old_part, new_part = _part_with(source, before, change.row.machine), _part_with(new, after, change.row.machine)
        pair = pairs.setdefault((old_part.id, new_part.id), _RunPair(old_part, new_part, {}))
        pair.changes[change.row.case] = change
    return list(pairs.values()) or [_RunPair(old.main, new, {})]


def _in_history(change: Change, old: OldRuns, new: Run, expected: Expected) -> Change:
    """Return the change as fixed if the case was not ok since its old run, or as expected if the user accepts it."""
    needs_accepting = not change.new or change.change == "slower" or change.obstacle == outcome.TOO_WIDE
    if needs_accepting and change.old_run and expected.accepted_between(change.row, change.old_run, new.id):
        change = replace(change, expected=True)
    return replace(change, change="fixed") if change.key in old.mended and change.change != "slower" else change


def _run_obstacles(old: Run, new: Run, changes: Sequence[Change], statuses_only: bool) -> Iterator[str]:
    """Yield the obstacles that concern the runs as a whole.

    Missing times are no obstacle if neither run has comparable times or if the new run's verb is not `run`, because the
    user then expects only the statuses to be compared.
    """
    untimed_reasons = [why for run in (old, new) if (why := differences.untimed(run))]
    if not any(change.obstacle == outcome.UNSUPPORTED and not change.expected for change in changes) and not any(
        change.old and change.new and change.new.status != "unavailable" for change in changes
    ):
        yield "no case in common"
    if any(change.is_control for change in changes) and not any(change.ratio for change in changes):
        yield "no time has a verdict"
    if not new.manifest.finished:
        yield "the new run is unfinished"
    elif len(untimed_reasons) == 1 and new.manifest.kind in RACES and not statuses_only:
        yield f"no times from {untimed_reasons[0]}"


def compare(old: OldRuns, new: Run, rules: Rules) -> Comparison:
    """Compare every case of the new run with the same case in its old run."""
    pairs = _run_pairs(old, new, rules.expected)
    untimed = rules.statuses_only or bool(differences.untimed(old.main) or differences.untimed(new))
    notes: _Notes = {}
    if not untimed:
        _judge_times(pairs, rules.threshold, notes)
    changes = [_in_history(change, old, new, rules.expected) for pair in pairs for change in pair.changes.values()]
    for change in changes:
        if change.old_run not in (None, old.main.id):
            name = f"{change.row.title} on {change.row.backend}"
            notes.setdefault(f"The old run is {change.old_run}.", []).append(name)
    warnings = (warning for pair in pairs for warning in differences.warnings(pair.old, pair.new))

    def urgency(change: Change) -> tuple[bool, int]:
        return change.conclusion is not Conclusion.FAILED, outcome.CHANGES_BY_URGENCY.index(change.change)

    return Comparison(
        old.main,
        new,
        rules.threshold,
        untimed,
        changes=sorted(changes, key=urgency),
        versions={
            name: version_change
            for pair in pairs
            for name, version_change in differences.versions(pair.old, pair.new).items()
        },
        warnings=[*dict.fromkeys(warnings), *rules.expected.warnings(new.rows)],
        notes=[f"{', '.join(dict.fromkeys(models))}: {note}" for note, models in notes.items()],
        run_obstacles=list(_run_obstacles(old.main, new, changes, rules.statuses_only)),
    )
