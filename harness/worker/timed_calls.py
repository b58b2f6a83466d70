"""Choose the inputs of a backend's timed calls, and keep the outputs of those that are to be compared."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.core.backend import Shapes
from harness.core.protocol import Interval, TakeTurn
from harness.verify.further.stored import Entry, FurtherInputs
from harness.verify.judge import Outputs
from harness.verify.large_arrays import kept
from harness.verify.reference import timing_inputs
from harness.verify.reference.reference_calls import Tensors
from harness.verify.reference.stored import Reference
from harness.verify.reference.timing_inputs import Writes
from harness.worker import turns
from harness.worker.stopwatch import Stopwatch

_PROBES = 3  # the number of calls on a repeated input, and on new inputs, that show whether a backend remembers answers
_REMEMBERED_SHARE = 0.7  # A backend remembers if a repeated input takes less than this share of a new input's time.


class _Input(NamedTuple):
    """The input of a timed call. `writes` give values of the shapes of `tensors`. A stored input has an `entry`."""

    tensors: Tensors
    writes: Writes
    entry: Entry | None = None


class TimedCalls:
    """Takes a backend's turns. `read_outputs` returns a copy of the last call's outputs.

    A call gets one of the user's batches if the request names one. Otherwise it gets new values, unless it is to be
    compared. It then gets a stored input that was drawn in the same way, and that this process has not seen before.
    """

    def __init__(
        self, stopwatch: Stopwatch, reference: Reference, further: FurtherInputs, read_outputs: Callable[[], Outputs]
    ) -> None:
        self._stopwatch = stopwatch
        self._further = further
        self._read_outputs = read_outputs
        self._can_change = bool(reference.timed_positions)
        example = self._example = reference.inputs(reference.timed_input)
        if self._can_change:
            writes = [timing_inputs.changing(example, reference.timed_positions, reference.timed_gently, seed=0)]
        else:
            writes = list(map(timing_inputs.copying, reference.inputs_at_timed_shapes()))
        self._changed = itertools.cycle([_Input(example, each) for each in writes])
        self._draws = itertools.cycle(further.index.draws)
        self._warm_shapes: set[Shapes] = {tuple(tuple(tensor.shape) for tensor in example)}
        self.sampled: list[tuple[Entry, Outputs]] = []  # the compared calls so far, with their outputs

    def _stored(self, number: int) -> _Input:
        tensors = self._further.batch(entry := self._further.entry(number)).tensors
        return _Input(tensors, timing_inputs.copying(tensors), entry)

    def _call(self, call: _Input) -> Interval:
        if not self._stopwatch.has_shapes_of(call.tensors):
            self._stopwatch.feed(call.tensors)
        return self._stopwatch.call(call.writes)

    def bind_example(self) -> Writes:
        """Bind inputs at the example's shapes, and return writes that give them new values."""
        self._stopwatch.feed(self._example)
        return next(self._changed).writes

    def remembers(self) -> bool:
        """Return whether the backend is much quicker on an input that it has seen, as a cache of answers makes it."""
        if not self._can_change:
            return False
        repeated_ns, new_ns = [], []
        for _ in range(_PROBES):
            new_ns.append(self._stopwatch.call(self.bind_example())[1])
            self.bind_example()
            repeated_ns.append(self._stopwatch.call()[1])
        return min(repeated_ns) < _REMEMBERED_SHARE * min(new_ns)

    def warm_up(self, batches: Sequence[int]) -> None:
        """Make two calls at each shape of these batches that is new, since a runtime plans and allocates in those."""
        for batch in batches:
            entry = self._further.entry(self._further.index.mix[batch])
            if entry.shapes not in self._warm_shapes:
                self._warm_shapes.add(entry.shapes)
                self._stopwatch.feed(self._further.batch(entry).tensors)
                self._stopwatch.call()
                self._stopwatch.call()

    def turn(self, request: TakeTurn) -> list[Interval]:
        """Take a turn as `turns.take` describes, and return the start time and duration of each timed call."""
        if request.batches:
            by_batch = {batch: self._stored(self._further.index.mix[batch]) for batch in set(request.batches)}
            calls = [by_batch[batch] for batch in request.batches]
        else:
            calls = [
                self._stored(next(self._draws)) if position in request.compared else next(self._changed)
                for position in range(request.calls)
            ]
        sampled = []

        def timed() -> Iterator[Interval]:
            for position, call in enumerate(calls):
                yield self._call(call)
                if position in request.compared and call.entry:
                    sampled.append((call.entry, self._read_outputs()))

        def warm() -> None:
            self._call(calls[-1] if request.batches else next(self._changed))

        intervals = turns.take(warm, request.warm_s, timed(), request.cpu)
        self.sampled += [(entry, kept(outputs)) for entry, outputs in sampled]
        return intervals
