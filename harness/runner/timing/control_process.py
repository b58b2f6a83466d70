"""Manage the worker that runs the control workload, which takes a turn in every round but has no row."""

import time

from harness.core.errors import Failure
from harness.core.notes import Note
from harness.core.protocol import TakeControlTurn
from harness.core.rows import Sample, control_case
from harness.results.stats.schedule import Turn
from harness.runner.planning.cases import LoadedModel
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import Worker, WorkerPool
from harness.runner.storing.run_writer import RunWriter

_TIMEOUT_S = 60.0
_LIFETIME_S = 3.0  # A worker serves further trials until it is this old.


class ControlProcess:
    """Starts, calls and stops the control workload's worker.

    If the worker fails, the run gets a warning, `enabled` becomes false, and timing goes on without the control
    workload.
    """

    def __init__(self, model: LoadedModel, pool: WorkerPool, store: RunWriter, enabled: bool) -> None:
        self._model = model
        self._pool = pool
        self._store = store
        self.enabled = enabled
        self.worker: Worker | None = None
        self._first_trial = 0
        self._started = 0.0

    def begin_trial(self, trial: int) -> None:
        """Replace a missing or old worker if the workload is enabled, and warm the new worker up with one call."""
        if self.enabled and (self.worker is None or time.monotonic() - self._started > _LIFETIME_S):
            self.stop()
            self._first_trial = trial
            self._started = time.monotonic()
            interpreter = Interpreter(self._model.settings.threads)
            self.worker = self._pool.start(self._model.log("control"), "control", interpreter)
            self.take_turn(Turn(0.0, 1), None, 0, 0)

    def stop(self) -> None:
        if self.worker is not None:
            self.worker.close()
            self.worker = None

    def take_turn(self, turn: Turn, cpu: int | None, trial: int, round_number: int) -> tuple[list[Sample], int | None]:
        """Time one turn, starting on the core `cpu`. Return its samples, and the core on which the turn ended."""
        assert self.worker is not None
        title = self._model.title
        try:
            reply = self.worker.call(TakeControlTurn(warm_s=turn.warm_s, calls=turn.calls, cpu=cpu), _TIMEOUT_S)
        except Failure as failure:
            stopped = "the control workload stopped, so 'compare' will be less sure"
            warning = Note(f"{stopped}: {failure.reason}", redacted=f"{stopped}: {failure.public_reason}")
            self._store.warn(warning.about(title))
            self.enabled = False
            self.worker = None
            return [], cpu
        self.worker.pause()
        samples = [
            Sample(control_case(title, part), trial, round_number, index, *call, worker=self._first_trial)
            for index, parts in enumerate(reply.calls)
            for part, call in parts.items()
        ]
        return samples, reply.cpu
