"""Decide when the fork servers of each trial of timing are started.

Each trial's workers are forked from new servers, so that their memory is laid out differently from the last trial's.
A server takes seconds to import torch, and nothing can be timed while it does.
"""

from collections.abc import Sequence

from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool


class ServerSchedule:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        # Whether the next trial's servers have been started. `open_resources` starts the second trial's servers.
        self._next_started = True

    def begin_trial(self, interpreters: Sequence[Interpreter], loads_slowly: bool, more_trials: bool) -> None:
        """Replace the fork servers. Start the next trial's servers early when that delays nothing.

        An early start delays nothing if a backend `loads_slowly` on one core, which leaves another core free. It also
        delays nothing if this trial must wait for its own servers anyway, which is worth using if `more_trials` are
        planned.
        """
        self._pool.next_trial()
        self._pool.preload(interpreters)
        must_wait = not self._next_started
        self._next_started = loads_slowly or (more_trials and must_wait)
        if self._next_started:
            self._pool.preload(interpreters, next_trial=True)
