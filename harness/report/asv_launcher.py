"""Runs asv's command line with our own penalty for step detection. Use this module only with `python -m`.

asv chooses its penalty under a model in which the noise may be a random walk. In a history of 14 runs, that model takes
a step of 15 standard deviations for noise. Adjusted times are independent from run to run, so the penalty can be set
from their standard deviation alone.
"""

import itertools
import math
import statistics
from typing import Any

from asv import step_detect
from asv.main import main

from harness.core import private_api

# For normally distributed values, the standard deviation is this multiple of the median distance between two values.
_TO_DEVIATION = 1.05
# The smallest standard deviation that is assumed, as a fraction of the largest value. A cached build repeats its values
# exactly, which would otherwise make the penalty zero.
_MIN_DEVIATION = 0.002


def _solve(y: list[float], w: list[float]) -> tuple[Any, ...]:
    """Fit a step function to the values `y` with weights `w`, in place of asv's solver. The names are asv's."""
    differences = [abs(after - before) for before, after in itertools.pairwise(y)]
    deviation = max(_TO_DEVIATION * statistics.median_low(differences or [0]), _MIN_DEVIATION * max(y, default=0))
    penalty = 2 * deviation * math.log(len(y) + 1)
    return *step_detect.solve_potts_approx(y, w, gamma=penalty), penalty


# This runs at import, so that the processes in asv's pool have our solver whether they are forked or spawned.
private_api.replace_asv_step_solver(_solve)

if __name__ == "__main__":
    main()
