"""Compute the 95% confidence interval of the change in a metric between two backends that saw the same examples."""

import math
import statistics
from collections.abc import Sequence

_Z_95 = statistics.NormalDist().inv_cdf(0.975)


def _for_proportions(differences: Sequence[float], growth: float) -> tuple[float, float]:
    """Return Bonett and Price's confidence interval for the difference of two paired proportions.

    It adds one imagined gain and one imagined loss to the examples, so it has a width even if no answer changed.
    """
    count = growth * len(differences) + 2
    gained, lost = ((growth * differences.count(sign) + 1) / count for sign in (1, -1))
    half_width = _Z_95 * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return max(gained - lost - half_width, -1.0), min(gained - lost + half_width, 1.0)


def interval(
    change: float, before: Sequence[float], after: Sequence[float], growth: float = 1
) -> tuple[float, float] | None:
    """Return the confidence interval around `change`, or None without at least two pairs of values.

    `before` and `after` hold the metric of each example, or of each block of examples. If every value is 0 or 1, the
    interval is that for paired proportions. Otherwise it is a paired t interval. `growth` gives the
    interval of a like sample that is so many times as large.
    """
    if len(before) != len(after) or len(before) < 2:
        return None
    differences = [new - old for old, new in zip(before, after, strict=True)]
    if {*before, *after} <= {0, 1}:
        low, high = _for_proportions(differences, growth)
        return min(low, change), max(high, change)
    from harness.results.stats import intervals  # SciPy is slow to import, and a `check` may not need it otherwise

    standard_error = statistics.stdev(differences) / math.sqrt(growth * len(differences))
    half_width = intervals.half_width(standard_error, len(differences) - 1)
    return change - half_width, change + half_width
