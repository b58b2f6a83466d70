"""A bisection's runs, in a folder of its own among the results. A search that is repeated reads those that finished."""

import json
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from harness import launch
from harness.bisection.search import Runs, Timed
from harness.core import digest, records
from harness.core.rows import Row
from harness.results import files, runs
from harness.results.runs import Run
from harness.results.stats import schedule
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.options.run_options import RunOptions
from harness.runner.progress import Progress

ANSWER = "bisection.json"
_UNFINISHED = "unfinished.json"


@dataclass
class _Unfinished:
    """`setup` is a hash of the model, its inputs and the platform. `runs` has the id of each, by what it tried."""

    setup: str = ""
    runs: dict[str, str] = field(default_factory=dict)


def _folder(options: RunOptions, candidates: Sequence[BackendSpec]) -> Path:
    """That of an unfinished bisection with the same arguments, or else a new one."""
    asked = digest.of(records.dumps([options.configs, candidates]), options.device, options.inputs)[:8]
    if unfinished := sorted(options.results.glob(f"bisect-*-{asked}/{_UNFINISHED}")):
        return unfinished[-1].parent
    return options.results / f"bisect-{datetime.now(UTC):%Y%m%dT%H%M%S}Z{secrets.token_hex(2)}-{asked}"


def _setup(run: Run) -> str:
    models = [(model.digest, model.inputs_digest) for model in run.manifest.plan.models]
    return digest.of(models, run.manifest.platform.name)


class StoredRuns(Runs):
    def __init__(self, options: RunOptions, candidates: Sequence[BackendSpec], progress: Progress) -> None:
        self.folder = _folder(options, candidates)
        self._options, self._candidates, self._progress = options, candidates, progress
        self._state, self._asked = _Unfinished(), Counter[str]()
        if (file := self.folder / _UNFINISHED).exists():
            self._state = records.parse(_Unfinished, json.loads(file.read_bytes()))
            progress.waiting(f"resuming {self.folder.name}")

    def _run(self, options: RunOptions, places: Sequence[int]) -> Run:
        """The first run is always made anew, since it shows whether the stored ones are of this model and machine."""
        backends = tuple(self._candidates[place] for place in places)
        what, is_first = f"{options.verb} {' and '.join(one.name for one in backends)}", not self._asked
        self._asked[what] += 1
        key = f"{what}, {self._asked[what]}"
        if key in self._state.runs and not is_first:
            return runs.read(self.folder / self._state.runs[key])
        self._progress.stage(f"bisect: {'checking' if options.verb == 'check' else 'timing'} {what.partition(' ')[2]}")
        configs = tuple(replace(config, backends=backends) for config in options.configs)
        options = replace(options, configs=configs, results=self.folder, asked=None)
        run = launch.Launch(options, None, options.reports).start(self._progress, None)
        if is_first and _setup(run) != self._state.setup:
            self._state = _Unfinished(_setup(run))
        if all(row.status != "unavailable" for row in run.rows):  # a download may work next time
            self._state.runs[key] = run.id
        files.write_atomically(self.folder / _UNFINISHED, records.dumps(self._state, indent=1))
        return run

    def _rows(self, run: Run, places: Sequence[int]) -> list[Row]:
        """Without a baseline that stands in at another precision."""
        rows = {row.label: row for row in run.rows}
        return [rows[self._candidates[place].name] for place in places]

    def check(self, places: Sequence[int]) -> list[Row]:
        return self._rows(self._run(replace(self._options, verb="check"), places), places)

    def race(self, first: int, second: int, look: int) -> list[Timed]:
        budget_s, resolve = self._options.time_budget_s * 2**look, schedule.NARROW / 2 ** (look / 2)
        run = self._run(replace(self._options, time_budget_s=budget_s, resolve=resolve), (first, second))
        rows = self._rows(run, (first, second))
        return [(row, () if row.time_withheld else run.samples.get(row.case, ())) for row in rows]

    def finish(self, answer: str) -> None:
        files.write_atomically(self.folder / ANSWER, answer)
        (self.folder / _UNFINISHED).unlink()
