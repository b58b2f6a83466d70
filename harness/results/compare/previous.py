"""Resolves the run name `previous`, which means each case's last good time.

A time is good unless it is more than the threshold above the good time before it. So the answer depends on the whole
history, which `Baselines` follows one full run at a time.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.core import digest
from harness.core.conclusion import Conclusion
from harness.results.compare.outcome import Comparison, Key, OldRuns, is_unsupported
from harness.results.run_index import whole_id
from harness.results.runs import Run


class StoredCase(NamedTuple):
    """What `Baselines` needs to know of a row."""

    case: str
    machine: str
    status: str
    has_usable_time: bool  # whether the row is ok, and was timed without being disturbed
    is_unsupported: bool

    @property
    def key(self) -> Key:
        return self.case, self.machine


def stored_cases(run: Run) -> list[StoredCase]:
    return [StoredCase(row.case, row.machine, row.status, row.has_usable_time, is_unsupported(row)) for row in run.rows]


def command_of(run: Run) -> str | None:
    """Return a hash of the run's arguments, or None if the run has none. Equal commands should give the same cases."""
    arguments = run.manifest.arguments
    return digest.of(arguments.models, arguments.flags) if arguments else None


def unresolved(comparison: Comparison) -> list[Key]:
    """Return the cases that stay with their old run, because they seem slower or are missing, and are not accepted."""
    return [
        change.key
        for change in comparison.changes
        if comparison.is_above_threshold(change) or (not change.new and change.conclusion is Conclusion.UNKNOWN)
    ]


class Choice(NamedTuple):
    """The fields of an `OldRuns`, with ids in place of runs."""

    main: str
    by_case: list[tuple[Key, str]]
    absent: list[tuple[Key, str]]
    mended: list[Key]

    @property
    def run_ids(self) -> list[str]:
        return sorted({self.main, *(run_id for _, run_id in (*self.by_case, *self.absent))})

    def opened(self, open_run: Callable[[str], Run]) -> OldRuns:
        runs = {run_id: open_run(run_id) for run_id in self.run_ids}
        by_case, absent = ({key: runs[run_id] for key, run_id in pairs} for pairs in (self.by_case, self.absent))
        return OldRuns(runs[self.main], by_case, absent, self.mended)


@dataclass
class _CaseState:
    latest: str  # the id of the last run that has the case; one that met an unsupported version counts only if first
    status: str  # the case's status in that run
    good: str | None = None  # the id of the last run in which the case's time was good


@dataclass
class Baselines:
    """What the full runs so far say of each case. Give it the runs oldest first."""

    newest: str | None = None  # the id of the last run
    states: dict[str, dict[str, _CaseState]] = field(default_factory=dict)  # by case and machine
    cases_by_command: dict[str, list[Key]] = field(default_factory=dict)  # the cases that each command should give

    def _state_for(self, stored: StoredCase, run_id: str) -> _CaseState | None:
        """Return the state of the case on its own machine, or else on the machine that ran it last."""
        by_machine = self.states.get(stored.case, {})
        earlier = [state for state in by_machine.values() if whole_id(state.latest) != whole_id(run_id)]
        own = by_machine.get(stored.machine)
        return own if own in earlier else max(earlier, key=lambda state: state.latest, default=None)

    def _absent(self, present: Collection[Key], command: str | None, last_run: str) -> list[tuple[Key, str]]:
        """Return the cases that a run with the `present` cases lacks, each with the last run that had it.

        A run should have the cases that its command gave before. A new command should have those of `last_run`. A case
        may move to another machine, but one that ran on several machines at once is missed on each.
        """
        latest = {
            (case, machine): state.latest for case, states in self.states.items() for machine, state in states.items()
        }
        wanted = self.cases_by_command.get(command or "") or [key for key in latest if latest[key] == last_run]
        present_cases = {case for case, _ in present}
        present_in = {(key[0], latest[key]) for key in present if key in latest}
        return [
            (key, latest[key])
            for key in wanted
            if key not in present and (key[0] not in present_cases or (key[0], latest[key]) in present_in)
        ]

    def choose(
        self, run_id: str, command: str | None, cases: Sequence[StoredCase], present: Collection[Key]
    ) -> Choice | None:
        """Choose the old run for each of a new run's cases. Return None if there is no earlier run.

        `cases` may be those of the new run's part on one platform, and `present` has the cases of the whole run. A
        wrong or failed case is compared with its latest run, which tells a new fault from an old one.
        """
        if self.newest is None:
            return None
        states = {stored: state for stored in cases if (state := self._state_for(stored, run_id))}
        by_case = [
            (stored.key, state.latest if stored.status in ("wrong", "failed") else state.good or state.latest)
            for stored, state in states.items()
        ]
        mended = [stored.key for stored, state in states.items() if stored.status == "ok" != state.status]
        last_run = max((state.latest for state in states.values()), default=self.newest)
        main = max((old_id for _, old_id in by_case), default=self.newest)
        return Choice(main, by_case, self._absent(present, command, last_run), mended)

    def add(self, run_id: str, command: str | None, cases: Sequence[StoredCase], held: Collection[Key]) -> None:
        """Take in a full run. `held` is the result of `unresolved` for its comparison with the chosen runs."""
        for stored in cases:
            state = self.states.setdefault(stored.case, {}).setdefault(
                stored.machine, _CaseState(run_id, stored.status)
            )
            if not stored.is_unsupported:
                state.latest, state.status = run_id, stored.status
            if stored.has_usable_time and stored.key not in held:
                state.good = run_id
        if command:
            is_further_part = whole_id(self.newest or "") == whole_id(run_id)
            kept = [key for key in self.cases_by_command.get(command, ()) if is_further_part or key in held]
            self.cases_by_command[command] = list(dict.fromkeys([*kept, *(stored.key for stored in cases)]))
        self.newest = run_id
