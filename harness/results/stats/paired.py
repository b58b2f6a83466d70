"""The 95% interval of the change in a metric between two backends that saw the same examples."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def _for_proportions(differences: Sequence[float]) -> tuple[float, float]:
    """Bonett and Price's, which has a width even if no answer changed."""
    count = len(differences) + 2
    gained, lost = ((differences.count(sign) + 1) / count for sign in (1, -1))
    half_width = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return max(gained - lost - half_width, -1.0), min(gained - lost + half_width, 1.0)


def interval(change: float, before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """`before` and `after` have the metric of each example, or of each block of them. None if they are too few."""
    if len(before) != len(after) or len(before) < 2:
        return None
    differences = [new - old for old, new in zip(before, after, strict=True)]
    if {*before, *after} <= {0, 1}:
        low, high = _for_proportions(differences)
        return min(low, change), max(high, change)
    from harness.results.stats import intervals  # SciPy is slow to import, and a `check` may not need it otherwise

    error = statistics.stdev(differences) / math.sqrt(len(differences))
    half_width = intervals.half_width(error, len(differences) - 1)
    return change - half_width, change + half_width
