"""Works out what `previous` means for a run, by comparing each stored run before it in turn.

That reads every run, so the state after a long history is cached, and a later call reads only the runs added since.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.core import digest, records
from harness.core.errors import BadInput
from harness.results.compare import previous
from harness.results.compare.compare import compare
from harness.results.compare.outcome import OldRuns, Rules
from harness.results.compare.previous import Baselines, Choice
from harness.results.files import write_atomically
from harness.results.run_index import RunIndex
from harness.results.runs import Run

_MIN_CACHED_RUNS = 8  # A shorter history is read again each time.


@dataclass(frozen=True)
class _Checkpoint:
    """The baselines after the first `count` runs. `stamp` is a hash of everything that they were worked out from."""

    count: int
    stamp: str
    baselines: Baselines


def _file_stamps(folder: Path) -> list[object]:
    """Return values that change whenever one of the run's tables or its run.json does."""
    files = sorted(file for file in folder.iterdir() if file.suffix in (".json", ".parquet")) if folder.is_dir() else []
    return [folder.name, *((status.st_size, status.st_mtime_ns) for status in map(Path.stat, files))]


def _choose(baselines: Baselines, run: Run) -> Choice | None:
    cases = previous.stored_cases(run)
    return baselines.choose(run.id, previous.command_of(run), cases, {stored.key for stored in cases})


def _baselines(index: RunIndex, folders: Sequence[Path], rules: Rules, cache_file: Path) -> Baselines:
    """Return the baselines after the runs in these folders."""
    settings = digest.of_sources([Path(__file__).parents[1]]), repr(rules)
    stamps = list(map(_file_stamps, folders))
    count, baselines = 0, Baselines()
    with suppress(OSError, ValueError):
        checkpoint = records.parse(_Checkpoint, json.loads(cache_file.read_bytes()))
        if checkpoint.stamp == digest.of(settings, stamps[: checkpoint.count]):
            count, baselines = checkpoint.count, checkpoint.baselines
    in_use: dict[str, Run] = {}  # the last run and those that it was compared with, which the next run may need too
    for run in filter(None, map(index.open_if_full, folders[count:])):
        held = []
        if choice := _choose(baselines, run):
            in_use = {run_id: in_use.get(run_id) or index.find(run_id) for run_id in choice.run_ids}
            held = previous.unresolved(compare(choice.opened(in_use.__getitem__), run, rules))
        in_use[run.id] = run
        baselines.add(run.id, previous.command_of(run), previous.stored_cases(run), held)
    if len(folders) > max(count, _MIN_CACHED_RUNS):
        with suppress(OSError):
            write_atomically(
                cache_file, records.dumps(_Checkpoint(len(folders), digest.of(settings, stamps), baselines))
            )
    return baselines


def previous_runs(index: RunIndex, new: Run, rules: Rules, cache: Path) -> OldRuns:
    """Return the runs that `previous` stands for when `new` is compared. Raise `BadInput` if there are none."""
    folders = index.folders_before(new)
    cache_file = cache / f"baselines-{digest.of([str(folder.resolve().parent) for folder in folders[:1]])}.json"
    if (choice := _choose(_baselines(index, folders, rules, cache_file), new)) is None:
        raise BadInput(f"no finished, full run precedes {new.id}")
    return choice.opened(index.find)
