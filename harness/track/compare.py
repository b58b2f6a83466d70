"""What changed between two runs, case by case."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.core.rows import CHANNELS_LAST, Row
from harness.store.runs import Run
from harness.track import differences, speeds
from harness.track.expected import Expected
from harness.track.outcome import FALSE_ALARMS, KINDS, Change, Comparison
from harness.track.speeds import Speed

DEFAULT_THRESHOLD = 0.05


class _Bout(NamedTuple):
    """The changes from one platform of the old run to one of the new, by case. Only a cluster has several."""

    old: Run
    new: Run
    changes: dict[str, Change]


def _status_change(old: str, new: str) -> str:
    if old == new:
        return "same"
    if new == "ok" or (old, new) == ("failed", "built"):
        return "fixed"
    return "broke" if old in ("ok", "unverified", "built") or new == "wrong" else "unclear"


def _by_status(old: Row | None, new: Row | None, expected: Expected) -> Change:
    if new is None:
        return Change(old, new, "removed")
    known = new.status != "ok" and expected.of(new) == new.status
    return Change(old, new, _status_change(old.status, new.status) if old else "added", new.reason, known)


def _obstacle(old: Run, new: Run, before: Row, after: Row) -> str | None:
    if differences.hardware(old, new) or before.machine != after.machine:
        return "The hardware differs."
    if differences.of_model(old, new, (before.title, after.title), "inputs"):
        return "The inputs differ."
    if disturbed := [run.id for run, row in ((old, before), (new, after)) if row.time_withheld]:
        return f"The timing was disturbed in {' and '.join(disturbed)}."
    if differences.was_channels_last(old, before) != differences.was_channels_last(new, after):
        return f"In one of the runs, eager was what is now {CHANNELS_LAST}."
    return None


def _speeds(old: Run, new: Run, changes: Sequence[Change], notes: dict[str, list[str]]) -> Iterator[tuple[str, Speed]]:
    """Of the cases that are correct in both runs. `notes` gathers the models to which each remark applies."""
    models: dict[str, list[tuple[Row, Row]]] = {}
    for before, after in ((change.old, change.new) for change in changes):
        if before and after and before.status == after.status == "ok":
            if obstacle := _obstacle(old, new, before, after):
                yield after.case, Speed(doubt=obstacle)
            else:
                models.setdefault(after.title, []).append((before, after))
    for model, pairs in models.items():
        pair = speeds.ModelPair(old, new, pairs)
        yield from ((after.case, pair.speed(after.case)) for _, after in pairs)
        for note in pair.notes():
            notes.setdefault(note, []).append(model)


def _by_speed(change: Change, speed: Speed, tail: float, threshold: float) -> Change:
    before, after = (row and row.latency_ms for row in (change.old, change.new))
    change = replace(
        change, change="unclear", reason=speed.doubt, raw_ratio=after / before if before and after else None
    )
    if speed.estimate is None:
        return change
    found, limit = speed.estimate.as_ratio(tail), 1 + threshold
    assert found.low is not None and found.high is not None
    verdicts = {
        "slower": found.ratio > limit and found.low > 1,
        "faster": found.ratio < 1 / limit and found.high < 1,
        "same": 1 / limit <= found.low and found.high <= limit,
    }
    verdict = next((name for name, holds in verdicts.items() if holds), "unclear")
    return replace(
        change, change=verdict, ratio=found.ratio, ratio_low=found.low, ratio_high=found.high, control=speed.control
    )


def _bouts(old: Run, new: Run, expected: Expected) -> list[_Bout]:
    """A row meets the old one of its case: that from the same machine, if there is a choice."""
    earlier: dict[str, list[Row]] = {}
    for row in old.rows:
        earlier.setdefault(row.case, []).append(row)
    pairs: list[tuple[Row | None, Row | None]] = [
        (max(earlier.get(row.case, []), key=lambda one: one.machine == row.machine, default=None), row)
        for row in new.rows
    ]
    met = {id(before) for before, _ in pairs}
    bouts: dict[tuple[str, str], _Bout] = {}
    for before, after in (*pairs, *((row, None) for row in old.rows if id(row) not in met)):
        change = _by_status(before, after, expected)
        ours, theirs = (
            run.part_of(row)
            if row
            else max(run.parts, key=lambda one: one.info["machine"]["name"] == change.row.machine)
            for run, row in ((old, before), (new, after))
        )
        bouts.setdefault((ours.id, theirs.id), _Bout(ours, theirs, {})).changes[change.row.case] = change
    return list(bouts.values()) or [_Bout(old, new, {})]


def compare(old: Run, new: Run, threshold: float = DEFAULT_THRESHOLD, expected: Expected | None = None) -> Comparison:
    expected = expected or Expected()
    bouts = _bouts(old, new, expected)
    status_only = bool(differences.untimed(old) or differences.untimed(new))
    notes: dict[str, list[str]] = {}
    if not status_only:
        timed = [(one, *found) for one in bouts for found in _speeds(one.old, one.new, [*one.changes.values()], notes)]
        tail = FALSE_ALARMS / max(sum(speed.estimate is not None for *_, speed in timed), 1)  # Bonferroni
        for bout, case, speed in timed:
            bout.changes[case] = _by_speed(bout.changes[case], speed, tail, threshold)
    changes = [change for bout in bouts for change in bout.changes.values()]
    warnings = (warning for bout in bouts for warning in differences.warnings(bout.old, bout.new))
    return Comparison(
        old,
        new,
        threshold,
        status_only,
        changes=sorted(changes, key=lambda change: (not change.finding, KINDS.index(change.change))),
        versions={name: pair for one in bouts for name, pair in differences.versions(one.old, one.new).items()},
        warnings=[*dict.fromkeys(warnings), *expected.warnings(new.rows)],
        notes=[f"{', '.join(dict.fromkeys(models))}: {note}" for note, models in notes.items()],
    )
