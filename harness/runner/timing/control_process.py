"""The worker that runs the control workload. It takes a turn in every round, and has no row."""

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


class ControlProcess:
    """If it fails, that is a warning, and it is no longer `enabled`."""

    def __init__(self, model: LoadedModel, pool: WorkerPool, store: RunWriter, enabled: bool) -> None:
        self._model, self._pool, self._store, self.enabled = model, pool, store, enabled
        self.worker: Worker | None = None

    def start(self) -> None:
        if self.enabled:
            interpreter = Interpreter(self._model.settings.threads)
            self.worker = self._pool.start(self._model.log("control"), "control", interpreter)
            self.take_turn(Turn(0.0, 1), None, 0, 0)

    def stop(self) -> None:
        if self.worker is not None:
            self.worker.close()
            self.worker = None

    def take_turn(self, turn: Turn, cpu: int | None, trial: int, number: int) -> tuple[list[Sample], int | None]:
        """Its samples in that trial and round, and the CPU where it ended."""
        assert self.worker is not None
        title = self._model.title
        try:
            timed = self.worker.call(TakeControlTurn(warm_s=turn.warm_s, calls=turn.calls, cpu=cpu), _TIMEOUT_S)
        except Failure as failure:
            stopped = "the control workload stopped, so 'compare' will be less sure"
            warning = Note(f"{stopped}: {failure.reason}", redacted=f"{stopped}: {failure.public_reason}")
            self._store.warn(warning.about(title))
            self.enabled, self.worker = False, None
            return [], cpu
        self.worker.pause()
        samples = [
            Sample(control_case(title, part), trial, number, index, *call)
            for index, parts in enumerate(timed.calls)
            for part, call in parts.items()
        ]
        return samples, timed.cpu
