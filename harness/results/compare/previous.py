"""Resolves the run name `previous`, which means, for each case of a run, the last full run that has the case."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from harness.results.compare.outcome import is_unsupported
from harness.results.run_index import RunSummary
from harness.results.runs import Run

Key = tuple[str, str]  # a row's case and machine


class StoredCase(NamedTuple):
    """A case for which a run has a row, and the machine on which the case ran."""

    case: str
    machine: str
    unusable: bool  # whether the row's timing was disturbed, or the row met an unsupported version


def stored_cases(run: Run) -> list[StoredCase]:
    return [StoredCase(row.case, row.machine, row.time_withheld or is_unsupported(row)) for row in run.rows]


def _distance(key: Key, stored: StoredCase) -> int:
    """Rate how well a stored row suits the case and machine in `key`. Lower is better.

    A usable row from the same machine gets 0, an unusable row from that machine 1, and a row from another machine 2.
    """
    return 2 if stored.machine != key[1] else int(stored.unusable)


def find(
    summary: RunSummary,
    keys: Iterable[Key],
    newest_first: Iterable[RunSummary],
    cases_in: Callable[[RunSummary], Sequence[StoredCase] | None],
) -> tuple[RunSummary | None, dict[Key, RunSummary]]:
    """Choose an earlier full run for each case and machine in `keys`, which belong to the run of `summary`.

    Return the newest of the chosen runs, and the chosen run for each key. If no earlier run has a case in common, the
    first value is the newest earlier full run, or None if there is no such run.

    `cases_in` returns the cases of a run, or None if the run cannot be read.
    """
    keys_by_case: dict[str, list[Key]] = {}
    for key in keys:
        keys_by_case.setdefault(key[0], []).append(key)
    best: dict[Key, tuple[int, RunSummary]] = {}
    latest = None
    for candidate in newest_first:
        if not candidate.full or candidate.order >= summary.order or summary.shares_run(candidate):
            continue
        if latest and set(candidate.models).isdisjoint(summary.models):
            continue
        if (cases := cases_in(candidate)) is None:
            continue
        latest = latest or candidate
        for stored in cases:
            for key in keys_by_case.get(stored.case, ()):
                if key not in best or _distance(key, stored) < best[key][0]:
                    best[key] = _distance(key, stored), candidate
        if len(best) == sum(map(len, keys_by_case.values())) and not any(distance for distance, _ in best.values()):
            break
    chosen = {key: candidate for key, (_, candidate) in best.items()}
    return max(chosen.values(), key=lambda candidate: candidate.order, default=latest), chosen
