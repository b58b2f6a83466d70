"""Count how often torchderby's verdicts err. Each finished step is kept, so a second start carries on."""

from benchmarks.error_rates import bisection, checker, coverage, gate, nightly, observer, stopwatch
from benchmarks.error_rates.steps import run_parts

_PARTS = {
    "checker": checker.count,
    "idle": stopwatch.idle,
    "busy": stopwatch.busy,
    "coverage": coverage.count,
    "unforked": stopwatch.unforked,
    "observer": observer.measure,
    "gate": gate.count,
    "nightly": nightly.count,
    "bisect": bisection.count,
}

if __name__ == "__main__":
    run_parts(_PARTS, __doc__, "error-rates")
