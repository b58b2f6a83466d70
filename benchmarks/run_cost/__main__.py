"""What a run costs in time and memory, as ratios. Each finished step is kept, so a second start carries on."""

from benchmarks.error_rates.steps import run_parts
from benchmarks.run_cost import evidence, growth, in_parts, releases, scripts, tuning

_PARTS = {
    "race": scripts.race,
    "check": scripts.check,
    "examples": evidence.examples,
    "without-data": evidence.without_data,
    "partial": in_parts.applications,
    "tune-detr": tuning.detr,
    "tune-sst2": tuning.sst2,
    "clone": releases.clone,
    "detection": releases.detection,
    "outputs": growth.outputs,
    "weights": growth.weights,
    "cases": growth.cases,
}

if __name__ == "__main__":
    run_parts(_PARTS, __doc__, "run-cost")
