"""Compare any two of a model's cases by the samples that they have so far."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.core.rows import Sample
from harness.results.stats import intervals, machine_state
from harness.results.stats.intervals import Speedup
from harness.results.stats.machine_state import Unsteadiness

Samples = dict[str, list[Sample]]  # by case id


@dataclass(frozen=True)
class Pairs:
    """Gives the speed-up of one case over another. Both are named by their ids.

    `work` has the same value for cases that are alike, as those of `calibrate` and `bisect` are.
    """

    samples: Samples
    work: Mapping[str, object]

    def measured(self, baseline: str, case: str) -> Speedup | None:
        """Return the speed-up in the states that the machine was in, or None if the cases shared no round."""
        return intervals.speedup(self.samples.get(baseline, ()), self.samples[case])

    def unsteadiness(self, baseline: str, case: str) -> Unsteadiness:
        """Return how the machine's state moves the speed-up. It slows cases that are alike by the same amount."""
        if self.work[baseline] == self.work[case]:
            return Unsteadiness()
        return machine_state.of(self.samples[baseline], self.samples[case])

    def speedup(self, baseline: str, case: str) -> Speedup | None:
        """Return the speed-up with an interval for the long run, or None if the cases shared no round."""
        measured = self.measured(baseline, case)
        return measured and self.unsteadiness(baseline, case).widen(measured)
