"""Make and store the runs of a bisection, in a subfolder of the results folder.

If an interrupted bisection is started again, it reads its finished runs instead of repeating them.
"""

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
    """The state of a bisection that has not finished, as stored in unfinished.json."""

    setup: str = ""  # a hash of the model, its inputs and the platform
    # The ids of the finished runs. A key has the verb, the candidates, and a count of the requests for such a run.
    runs: dict[str, str] = field(default_factory=dict)


def _folder(options: RunOptions, candidates: Sequence[BackendSpec]) -> Path:
    """Return the folder of an unfinished bisection with the same arguments, or else a path for a new folder."""
    arguments_hash = digest.of(records.dumps([options.configs, candidates]), options.device, options.inputs)[:8]
    if unfinished := sorted(options.results.glob(f"bisect-*-{arguments_hash}/{_UNFINISHED}")):
        return unfinished[-1].parent
    return options.results / f"bisect-{datetime.now(UTC):%Y%m%dT%H%M%S}Z{secrets.token_hex(2)}-{arguments_hash}"


def _setup(run: Run) -> str:
    """Return a hash of the run's model, inputs and platform."""
    models = [(model.digest, model.inputs_digest) for model in run.manifest.plan.models]
    return digest.of(models, run.manifest.platform.name)


class StoredRuns(Runs):
    """Makes the runs that the search requests, and records each finished run so that the search can be resumed."""

    def __init__(self, options: RunOptions, candidates: Sequence[BackendSpec], progress: Progress) -> None:
        self.folder = _folder(options, candidates)
        self._options = options
        self._candidates = candidates
        self._progress = progress
        self._state = _Unfinished()
        self._request_counts = Counter[str]()
        if (file := self.folder / _UNFINISHED).exists():
            self._state = records.parse(_Unfinished, json.loads(file.read_bytes()))
            progress.waiting(f"resuming {self.folder.name}")

    def _run(self, options: RunOptions, places: Sequence[int]) -> Run:
        """Return a run of the candidates at the indices `places`, reusing a stored run if there is one.

        The first run of a search is never reused, because it shows whether the stored runs come from the same model
        and platform.
        """
        backends = tuple(self._candidates[place] for place in places)
        names = " and ".join(backend.name for backend in backends)
        request = f"{options.verb} {names}"
        is_first = not self._request_counts
        self._request_counts[request] += 1
        key = f"{request}, {self._request_counts[request]}"
        if key in self._state.runs and not is_first:
            return runs.read(self.folder / self._state.runs[key])
        self._progress.stage(f"bisect: {'checking' if options.verb == 'check' else 'timing'} {names}")
        configs = tuple(replace(config, backends=backends) for config in options.configs)
        options = replace(options, configs=configs, results=self.folder, user_arguments=None)
        run = launch.Launch(options, None, options.reports).start(self._progress, None)
        if is_first and _setup(run) != self._state.setup:
            self._state = _Unfinished(_setup(run))
        if all(row.status != "unavailable" for row in run.rows):  # a failed download may work next time
            self._state.runs[key] = run.id
        files.write_atomically(self.folder / _UNFINISHED, records.dumps(self._state, indent=1))
        return run

    def _rows(self, run: Run, places: Sequence[int]) -> list[Row]:
        """Return the rows of the candidates at `places`. The run may also have a baseline at another precision."""
        rows = {row.label: row for row in run.rows}
        return [rows[self._candidates[place].name] for place in places]

    def check(self, places: Sequence[int]) -> list[Row]:
        return self._rows(self._run(replace(self._options, verb="check"), places), places)

    def race(self, first: int, second: int, look: int) -> list[Timed]:
        # Each look has twice the time budget of the previous look, and aims for an interval narrower by sqrt(2).
        time_budget_s = self._options.time_budget_s * 2**look
        resolve = schedule.NARROW / 2 ** (look / 2)
        run = self._run(replace(self._options, time_budget_s=time_budget_s, resolve=resolve), (first, second))
        rows = self._rows(run, (first, second))
        return [(row, () if row.time_withheld else run.samples.get(row.case, ())) for row in rows]

    def finish(self, answer: str) -> None:
        """Store the bisection's result, which is JSON text, and mark the bisection as finished."""
        files.write_atomically(self.folder / ANSWER, answer)
        (self.folder / _UNFINISHED).unlink()
