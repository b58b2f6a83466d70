"""Finds what changed between two runs, case by case: first in status, and then in time.

A change in time is adjusted by controls, which show how the machine's own speed changed. The controls are eager and the
control workload, which are timed in the same rounds as the case.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.core.rows import CHANNELS_LAST, Row, control_parts
from harness.results import migrations
from harness.results.compare import differences
from harness.results.compare.expected import Expected
from harness.results.compare.outcome import (
    CHANGES_BY_URGENCY,
    DISTURBED,
    FALSE_ALARMS,
    OTHER_HARDWARE,
    OTHER_INPUTS,
    Change,
    Comparison,
    is_unsupported,
)
from harness.results.compare.previous import Key
from harness.results.runs import Run
from harness.results.stats import controls, intervals
from harness.results.stats.controls import Series, Timings
from harness.results.stats.intervals import Estimate

DEFAULT_THRESHOLD = 0.05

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
    obstacle: str | None = None  # a short form of the reason, if the comparison must not pass without an estimate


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
        return controls.change(*map(Timings, times, all_controls))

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
            return _TimeChange(reason="The two runs were timed on different inputs.")
        if not (estimate := self._estimate(case, eager)):
            return _TimeChange(reason="Too few trials were timed.")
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
        return Change(old, new, "removed")
    is_expected = new.status != "ok" and expected.of(new) == new.status
    change = Change(old, new, _status_change(old, new), new.reason, is_expected)
    if unsupported := change.unsupported:
        where = "" if unsupported is new else "in the old run "
        reason = f"It could not be judged, since {where}it met a version that torchderby does not support."
        return replace(change, reason=f"{reason} {unsupported.reason or ''}".rstrip())
    return change


def _recipe_changed(old: Row, new: Row) -> bool:
    """Return whether the backend's or the exporter's recipe differs between two rows that both work.

    A failed or wrong row always has the plain recipe, so its recipe says nothing about a change.
    """
    return old.works and new.works and (old.recipe, old.export_recipe) != (new.recipe, new.export_recipe)


def _incomparable(old: Run, new: Run, before: Row, after: Row) -> _TimeChange | None:
    """Return why the times of these two correct rows cannot be compared, or None if they can."""
    if differences.hardware(old, new) or before.machine != after.machine:
        return _TimeChange(reason="The hardware differs.", obstacle=OTHER_HARDWARE)
    if differences.input_shapes(old, new, (before.title, after.title)):
        return _TimeChange(reason="The inputs differ.", obstacle=OTHER_INPUTS)
    if disturbed := [run.id for run, row in ((old, before), (new, after)) if row.time_withheld]:
        reason = f"The timing was disturbed in {' and '.join(disturbed)}."
        return _TimeChange(reason=reason, obstacle=DISTURBED)
    if old.present_backend(before) != new.present_backend(after):
        return _TimeChange(reason=f"In one of the runs, eager was what is now {CHANNELS_LAST}.")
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
        if before and after and before.status == after.status == "ok":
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


def _by_time(change: Change, time: _TimeChange, tail: float, threshold: float) -> Change:
    """Return the change with its verdict on time: slower, faster, same or unclear.

    `tail` is the probability beyond each end of the confidence interval. `threshold` is the fraction by which a time
    must change to count as slower or faster.
    """
    assert change.old and change.new
    before, after = change.old.latency_ms, change.new.latency_ms
    raw_ratio = after / before if before and after else None
    change = replace(change, change="unclear", reason=time.reason, raw_ratio=raw_ratio)
    if time.estimate is None:
        return change
    interval = time.estimate.as_ratio(tail)
    limit = 1 + threshold
    assert interval.low is not None and interval.high is not None
    if interval.ratio > limit and interval.low > 1:
        verdict = "slower"
    elif interval.ratio < 1 / limit and interval.high < 1:
        verdict = "faster"
    elif 1 / limit <= interval.low and interval.high <= limit:
        verdict = "same"
    else:
        verdict = "unclear"
    return replace(
        change,
        change=verdict,
        ratio=interval.ratio,
        ratio_low=interval.low,
        ratio_high=interval.high,
        control=time.control,
    )


def _judge_times(pairs: Sequence[_RunPair], threshold: float, notes: _Notes) -> list[str]:
    """Give the changes in `pairs` their verdicts on time, in place. Return the obstacles that prevented verdicts."""
    timed = [(pair, case, time) for pair in pairs for case, time in _time_changes(pair, notes).items()]
    judged_count = sum(time.estimate is not None for *_, time in timed)
    tail = FALSE_ALARMS / max(judged_count, 1)  # the Bonferroni correction for judging several cases
    for pair, case, time in timed:
        pair.changes[case] = _by_time(pair.changes[case], time, tail, threshold)
    obstacles = list(dict.fromkeys(time.obstacle for *_, time in timed if time.obstacle))
    if timed and not judged_count and not obstacles:
        return ["no time has a verdict"]
    return obstacles


def _matched_rows(old: Run, new: Run, earlier: Mapping[Key, Run]) -> Iterator[tuple[Run, Row | None, Row | None]]:
    """Yield the old run, the old row and the new row of each case. A row is None if its run lacks the case.

    If the old run has the case on several machines, the row from the new row's machine is preferred.
    """
    by_case: dict[tuple[str, str], list[Row]] = {}
    for run in {run.id: run for run in (old, *earlier.values())}.values():
        for row in run.rows:
            by_case.setdefault((run.id, row.case), []).append(row)
    matched = set()
    for row in new.rows:
        run = earlier.get((row.case, row.machine), old)
        before = max(
            by_case.get((run.id, row.case), []), key=lambda old_row: old_row.machine == row.machine, default=None
        )
        matched |= {(row.case, row.machine), (row.case, before.machine if before else "")}
        yield run, before, row
    yield from ((old, row, None) for row in old.rows if (row.case, row.machine) not in matched)


def _part_with(run: Run, row: Row | None, machine: str) -> Run:
    """Return the part of the run that holds this row. If `row` is None, prefer the part that ran on this machine."""
    return run.part_of(row) if row else max(run.parts, key=lambda part: part.manifest.machine.name == machine)


def _run_pairs(old: Run, new: Run, earlier: Mapping[Key, Run], expected: Expected) -> list[_RunPair]:
    """Judge every case by its statuses, and group the changes by the parts of the runs that their rows come from."""
    pairs: dict[tuple[str, str], _RunPair] = {}
    for source, before, after in _matched_rows(old, new, earlier):
        change = replace(_by_status(before, after, expected), old_run=source.id if before else None)
        if before and after and all(migrations.records_recipes(run.manifest) for run in (source, new)):
            change = replace(change, recipe_changed=_recipe_changed(before, after))
        old_part, new_part = _part_with(source, before, change.row.machine), _part_with(new, after, change.row.machine)
        pair = pairs.setdefault((old_part.id, new_part.id), _RunPair(old_part, new_part, {}))
        pair.changes[change.row.case] = change
    return list(pairs.values()) or [_RunPair(old, new, {})]


def _obstacles(old: Run, new: Run, changes: Sequence[Change], statuses_only: bool) -> Iterator[str]:
    """Yield the obstacles that concern the runs as a whole. `_judge_times` returns those that concern single times.

    Missing times are no obstacle if neither run has comparable times or if the new run's verb is not `run`, because the
    user then expects only the statuses to be compared.
    """
    untimed_reasons = [why for run in (old, new) if (why := differences.untimed(run))]
    unjudged = [change for change in changes if change.unsupported and not change.expected]
    if statuses_only or untimed_reasons:  # Without times, a correct new row can be judged without its old row.
        unjudged = [change for change in unjudged if change.row.status != "ok"]
    if unjudged:
        yield "a version that torchderby does not support"
    elif not any(change.old and change.new and change.new.status != "unavailable" for change in changes):
        yield "no case in common"
    if not new.manifest.finished:
        yield "the new run is unfinished"
    elif len(untimed_reasons) == 1 and new.manifest.kind == "run" and not statuses_only:
        yield f"no times from {untimed_reasons[0]}"


def compare(
    old: Run,
    new: Run,
    threshold: float = DEFAULT_THRESHOLD,
    expected: Expected | None = None,
    earlier: Mapping[Key, Run] | None = None,
    statuses_only: bool = False,
) -> Comparison:
    """Compare every case of the new run with the same case in the old run.

    `threshold` is the fraction by which a time must change to count as slower or faster. `expected` lists the known
    failures. `earlier` maps a new row's case and machine to a run that takes the place of `old` for that row.
    """
    expected = expected or Expected()
    pairs = _run_pairs(old, new, earlier or {}, expected)
    untimed = statuses_only or bool(differences.untimed(old) or differences.untimed(new))
    notes: _Notes = {}
    time_obstacles = [] if untimed else _judge_times(pairs, threshold, notes)
    changes = [change for pair in pairs for change in pair.changes.values()]
    for change in changes:
        if change.old_run not in (None, old.id):
            name = f"{change.row.title} on {change.row.backend}"
            notes.setdefault(f"The old run is {change.old_run}.", []).append(name)
    warnings = (warning for pair in pairs for warning in differences.warnings(pair.old, pair.new))
    return Comparison(
        old,
        new,
        threshold,
        untimed,
        changes=sorted(changes, key=lambda change: (not change.finding, CHANGES_BY_URGENCY.index(change.change))),
        versions={
            name: version_change
            for pair in pairs
            for name, version_change in differences.versions(pair.old, pair.new).items()
        },
        warnings=[*dict.fromkeys(warnings), *expected.warnings(new.rows)],
        notes=[f"{', '.join(dict.fromkeys(models))}: {note}" for note, models in notes.items()],
        obstacles=[*_obstacles(old, new, changes, statuses_only), *time_obstacles],
    )
