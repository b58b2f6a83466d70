"""Hold an error's interval against its allowance, for all examples together and for each class."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from harness.core.job import Job
from harness.models import split
from harness.verify import estimates
from harness.verify.estimates import Estimate
from harness.verify.tasks.task import ByClass

# A single class may differ by this multiple of what all classes together may, since small classes round worse.
_CLASS_MULTIPLE = 5
_MAX_CLASS_ALLOWANCE = 0.5
_EAGER_MULTIPLE = 2  # A class may also differ by this multiple of what eager itself changes in it.


class Finding(NamedTuple):
    """An estimated error, and the most that it may be."""

    error: Estimate
    allowance: float
    subject: str = "Its error"  # how a reason names the error
    max_allowance: float = 0.0  # If the allowance was measured on the same sample, how large it may really be.

    @property
    def is_within(self) -> bool:
        return self.error.bounds(1)[1] <= self.allowance

    @property
    def is_beyond(self) -> bool:
        # One changed answer of one has a lower end of exactly 5%, which rounding must not put beyond 5%.
        low = self.error.bounds(1)[0]
        return low > max(self.allowance, self.max_allowance) and not math.isclose(low, self.allowance)

    def examples_needed(self, job: Job, judged: float, fitting_share: float) -> int | None:
        """Return about how many different examples the user must give to decide, if `judged` such examples did not.

        The count includes the examples that calibrate int8, and those that do not fit the job's sizes.
        """
        if (growth := self.error.growth_to_decide(self.allowance)) is None:
            return None
        count = math.ceil(growth * judged)
        if job.held_out:
            count = split.examples_to_judge(count, is_tuned=job.tuning is not None)
        count = math.ceil(count / fitting_share)
        step: int = 10 ** max(len(str(count)) - 2, 0)
        return step * math.ceil(count / step)

    def undecided_reason(self, job: Job, needed: int | None) -> str:
        low, high = self.error.bounds(1)
        spans = (
            f"{self.subject} may be anywhere from {low:.1%} to {high:.1%} on this evidence, "
            f"and {self.allowance:.1%} is allowed"
        )
        if needed is None:
            return f"{spans}; no number of examples would decide that."
        where = "" if job.program.has_dataset else ", with --data or --images"
        calibration = " in all" if job.tuning else ", counting those that calibrate" if job.held_out else ""
        return f"{spans}; to decide, give about {needed:,} different examples{where}{calibration}."


class ClassLoss(NamedTuple):
    """A class that differs from the float model by more than its allowance."""

    label: int
    error: Estimate
    allowance: float
    examples: int  # the number of examples that have the class

    def sentence(self, noun: str) -> str:
        examples = "the one example that has" if self.examples == 1 else f"the {self.examples:,} examples that have"
        return (
            f"In {examples} class {self.label}, {self.error.value:.1%} of its {noun} differ; "
            f"{self.allowance:.1%} is allowed for a class."
        )


def class_shares(by_class: ByClass) -> dict[int, float]:
    """Return the share of each class's units that are faulty."""
    return {label: float(np.divide(*np.sum(examples, axis=0))) for label, examples in by_class.items()}


def worst_class(
    by_class: ByClass, usual_share: float, in_eager: Mapping[int, float], min_units: float, weight: float
) -> ClassLoss | None:
    """Return the class with the best evidence of being lost, or None if chance explains every class's differences.

    `usual_share` is what may differ in all classes together. A class counts if it differs by more than its own
    allowance, and significantly more than by `usual_share`, with Bonferroni's correction for the number of classes. It
    also counts if it has `min_units` and all of them differ. `weight` is that of `Estimate.weighted`.
    """
    common_allowance = max(min(_CLASS_MULTIPLE * usual_share, _MAX_CLASS_ALLOWANCE), usual_share)
    losses = []
    for label, value in class_shares(by_class).items():
        allowance = max(common_allowance, _EAGER_MULTIPLE * in_eager.get(label, 0))
        if value <= allowance:
            continue
        faulty, total = np.transpose(by_class[label])
        error = estimates.share(faulty, total, estimates.ALPHA / len(by_class)).weighted(weight)
        if error.bounds(1)[0] > usual_share or (value == 1 and total.sum() >= min_units):
            losses.append(ClassLoss(label, error, allowance, len(total)))
    return max(losses, key=lambda loss: loss.error.bounds(1)[0] - loss.allowance, default=None)
