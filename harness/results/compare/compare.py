"""What changed between two runs, case by case: first in status, then in time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.core.rows import CHANNELS_LAST, Row, control_parts
from harness.results import migrations
from harness.results.compare import differences
from harness.results.compare.expected import Expected
from harness.results.compare.outcome import (
    DISTURBED,
    FALSE_ALARMS,
    KINDS,
    OTHER_HARDWARE,
    OTHER_INPUTS,
    Change,
    Comparison,
    is_unsupported,
)
from harness.results.compare.previous import Key
from harness.results.runs import Run
from harness.results.stats import controls
from harness.results.stats.controls import Series, Timings
from harness.results.stats.intervals import Estimate

DEFAULT_THRESHOLD = 0.05

_Notes = dict[str, list[str]]  # each remark, with the models to which it applies


class _RunPair(NamedTuple):
    """The changes from one platform of the old run to one of the new, by case. Only a cluster has several."""

    old: Run
    new: Run
    changes: dict[str, Change]


@dataclass(frozen=True)
class _TimeChange:
    """Without an `estimate`, `reason` says why. `obstacle` is a short form of it, if the gate must not pass then."""

    estimate: Estimate | None = None
    control: str | None = None
    reason: str | None = None
    obstacle: str | None = None


def control_series(run: Run, title: str) -> dict[str, Series]:
    return {part: controls.series(samples) for part, samples in control_parts(title, run.control_samples).items()}


class _ModelPair:
    """One model in two runs, with the controls that can tell a slower machine from a slower case."""

    def __init__(self, old: Run, new: Run, rows: Sequence[tuple[Row, Row]]) -> None:
        self._runs, titles = (old, new), (rows[0][0].title, rows[0][1].title)
        self._yardsticks = list(map(control_series, self._runs, titles))
        self._why_no_yardstick = self._check_yardstick()
        if self._why_no_yardstick:
            self._yardsticks = [{}, {}]
        self._baseline = next((row.case for _, row in rows if row.case == row.baseline), None)
        self._why_no_eager = differences.why_eager_may_differ(old, new, titles) or self._check_eager()

    def _check_yardstick(self) -> str | None:
        before, after = map(differences.control_of, self._runs)
        if not all(self._yardsticks) or self._yardsticks[0].keys() != self._yardsticks[1].keys():
            return "it was not timed in both runs"
        return None if before == after else f"it changed ({before} → {after})"

    def _estimate(self, case: str, eager: str | None = None) -> Estimate | None:
        def timings(run: Run, parts: dict[str, Series]) -> Timings:
            extra = {"eager": controls.series(run.samples.get(eager, ()))} if eager else {}
            return Timings(controls.series(run.samples.get(case, ())), parts | extra)

        return controls.change(*map(timings, self._runs, self._yardsticks))

    def _check_eager(self) -> str | None:
        """Versions do not show every change, so eager's time must also be unchanged against the yardstick."""
        if self._baseline is None or not (found := self._estimate(self._baseline)):
            return "it was not timed in both runs"
        if not self._why_no_yardstick and abs(found.centre) > found.half_width():
            return f"it moved by {math.expm1(found.centre):+.1%} against the fixed workload"
        return None

    def time_change(self, case: str) -> _TimeChange:
        eager = None if self._why_no_eager or case == self._baseline else self._baseline
        used = ["eager"] if eager else []
        if not self._why_no_yardstick:
            used.append("yardstick")
        if not (found := self._estimate(case, eager)):
            return _TimeChange(reason="Too few trials were timed.")
        if not used and not self._why_no_eager:
            return _TimeChange(reason="It alone shows the machine's speed, so its change is put down to the machine.")
        return _TimeChange(found, " and ".join(used) or None)

    def notes(self) -> Iterator[str]:
        if self._why_no_eager:
            yield f"Eager cannot show the machine's speed, since {self._why_no_eager}."
        if self._why_no_yardstick:
            yield f"The fixed workload cannot show the machine's speed, since {self._why_no_yardstick}."
        if self._why_no_eager and self._why_no_yardstick:
            yield "So a slower machine cannot be told from a slower compiler, and the intervals are wider."


def _status_change(old: Row | None, new: Row) -> str:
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
    if new is None:
        return Change(old, new, "removed")
    known = new.status != "ok" and expected.of(new) == new.status
    change = Change(old, new, _status_change(old, new), new.reason, known)
    if unsupported := change.unsupported:
        where = "" if unsupported is new else "in the old run "
        reason = f"It could not be judged, since {where}it met a version that torchderby does not support."
        return replace(change, reason=f"{reason} {unsupported.reason or ''}".rstrip())
    return change


def _recipe_changed(old: Row, new: Row) -> bool:
    """A row that is failed or wrong always has the plain recipe, so only working rows can show a change."""
    return old.works and new.works and (old.recipe, old.export_recipe) != (new.recipe, new.export_recipe)


def _incomparable(old: Run, new: Run, before: Row, after: Row) -> _TimeChange | None:
    """Why the times of these two correct rows cannot be compared, if so."""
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
    """The baseline is a control for these rows, even if its own row is compared with one of another run."""
    case = rows[0][1].baseline
    before, after = (next((row for row in run.rows if row.case == case), None) for run in (old, new))
    if before and after and before.status == after.status == "ok" and not _incomparable(old, new, before, after):
        return [*rows, (before, after)]
    return rows


def _time_changes(pair: _RunPair, notes: _Notes) -> dict[str, _TimeChange]:
    """By case, for those that are correct in both runs. Adds to `notes`."""
    found = {}
    by_title: dict[str, list[tuple[Row, Row]]] = {}
    for before, after in ((change.old, change.new) for change in pair.changes.values()):
        if before and after and before.status == after.status == "ok":
            if why_not := _incomparable(pair.old, pair.new, before, after):
                found[after.case] = why_not
            else:
                by_title.setdefault(after.title, []).append((before, after))
    for title, rows in by_title.items():
        model = _ModelPair(pair.old, pair.new, _with_baseline(pair.old, pair.new, rows))
        found |= {after.case: model.time_change(after.case) for _, after in rows}
        for note in model.notes():
            notes.setdefault(note, []).append(title)
    return found


def _by_time(change: Change, time: _TimeChange, tail: float, threshold: float) -> Change:
    assert change.old and change.new
    before, after = change.old.latency_ms, change.new.latency_ms
    raw_ratio = after / before if before and after else None
    change = replace(change, change="unclear", reason=time.reason, raw_ratio=raw_ratio)
    if time.estimate is None:
        return change
    found, limit = time.estimate.as_ratio(tail), 1 + threshold
    assert found.low is not None and found.high is not None
    if found.ratio > limit and found.low > 1:
        verdict = "slower"
    elif found.ratio < 1 / limit and found.high < 1:
        verdict = "faster"
    elif 1 / limit <= found.low and found.high <= limit:
        verdict = "same"
    else:
        verdict = "unclear"
    return replace(
        change, change=verdict, ratio=found.ratio, ratio_low=found.low, ratio_high=found.high, control=time.control
    )


def _judge_times(pairs: Sequence[_RunPair], threshold: float, notes: _Notes) -> list[str]:
    """Give the pairs' changes their verdicts on time, and return what kept any from having one."""
    timed = [(pair, case, time) for pair in pairs for case, time in _time_changes(pair, notes).items()]
    judged = sum(time.estimate is not None for *_, time in timed)
    tail = FALSE_ALARMS / max(judged, 1)  # Bonferroni
    for pair, case, time in timed:
        pair.changes[case] = _by_time(pair.changes[case], time, tail, threshold)
    obstacles = list(dict.fromkeys(time.obstacle for *_, time in timed if time.obstacle))
    if timed and not judged and not obstacles:
        return ["no time has a verdict"]
    return obstacles


def _matched_rows(old: Run, new: Run, earlier: Mapping[Key, Run]) -> Iterator[tuple[Run, Row | None, Row | None]]:
    """Each case's old run, old row and new row. An old row from the same machine goes first."""
    by_case: dict[tuple[str, str], list[Row]] = {}
    for run in {run.id: run for run in (old, *earlier.values())}.values():
        for row in run.rows:
            by_case.setdefault((run.id, row.case), []).append(row)
    matched = set()
    for row in new.rows:
        run = earlier.get((row.case, row.machine), old)
        before = max(by_case.get((run.id, row.case), []), key=lambda one: one.machine == row.machine, default=None)
        matched |= {(row.case, row.machine), (row.case, before.machine if before else "")}
        yield run, before, row
    yield from ((old, row, None) for row in old.rows if (row.case, row.machine) not in matched)


def _part(run: Run, row: Row | None, machine: str) -> Run:
    """The part of the run that has this row, or for lack of a row, the one on this machine."""
    return run.part_of(row) if row else max(run.parts, key=lambda part: part.manifest.machine.name == machine)


def _run_pairs(old: Run, new: Run, earlier: Mapping[Key, Run], expected: Expected) -> list[_RunPair]:
    pairs: dict[tuple[str, str], _RunPair] = {}
    for source, before, after in _matched_rows(old, new, earlier):
        change = replace(_by_status(before, after, expected), old_run=source.id if before else None)
        if before and after and all(migrations.records_recipes(run.manifest) for run in (source, new)):
            change = replace(change, recipe_changed=_recipe_changed(before, after))
        old_part, new_part = _part(source, before, change.row.machine), _part(new, after, change.row.machine)
        pair = pairs.setdefault((old_part.id, new_part.id), _RunPair(old_part, new_part, {}))
        pair.changes[change.row.case] = change
    return list(pairs.values()) or [_RunPair(old, new, {})]


def _obstacles(old: Run, new: Run, changes: Sequence[Change], statuses_only: bool) -> Iterator[str]:
    """Two runs that were not meant to be timed, or a new `check`, ask for statuses alone."""
    untimed = [why for run in (old, new) if (why := differences.untimed(run))]
    unjudged = [change for change in changes if change.unsupported and not change.expected]
    if statuses_only or untimed:  # a row that is ok now then needs no old one
        unjudged = [change for change in unjudged if change.row.status != "ok"]
    if unjudged:
        yield "a version that torchderby does not support"
    elif not any(one.old and one.new and one.new.status != "unavailable" for one in changes):
        yield "no case in common"
    if not new.manifest.finished:
        yield "the new run is unfinished"
    elif len(untimed) == 1 and new.manifest.kind == "run" and not statuses_only:
        yield f"no times from {untimed[0]}"


def compare(
    old: Run,
    new: Run,
    threshold: float = DEFAULT_THRESHOLD,
    expected: Expected | None = None,
    earlier: Mapping[Key, Run] | None = None,
    statuses_only: bool = False,
) -> Comparison:
    """`earlier` has another old run for some of the new one's rows."""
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
        changes=sorted(changes, key=lambda change: (not change.finding, KINDS.index(change.change))),
        versions={name: both for pair in pairs for name, both in differences.versions(pair.old, pair.new).items()},
        warnings=[*dict.fromkeys(warnings), *expected.warnings(new.rows)],
        notes=[f"{', '.join(dict.fromkeys(models))}: {note}" for note, models in notes.items()],
        obstacles=[*_obstacles(old, new, changes, statuses_only), *time_obstacles],
    )
