"""What a run costs in time and memory, as ratios. Each finished step is kept, so a second start carries on."""

from benchmarks.error_rates.steps import run_parts
from benchmarks.run_cost import growth, in_parts, jobs, many_cores, releases, stored, tuning

_PARTS = {
    "race": jobs.race,
    "run": jobs.run,
    "check": jobs.check,
    "second-check": jobs.second_check,
    "data": jobs.data,
    "explain": jobs.explain,
    "tune": jobs.tune,
    "parts": jobs.in_parts,
    "generation": jobs.generation,
    "training": jobs.training,
    "save": jobs.save,
    "list": stored.listing,
    "stored": stored.commands,
    "many-cores": many_cores.builds,
    "partial": in_parts.applications,
    "tune-detr": tuning.detr,
    "tune-sst2": tuning.sst2,
    "detection": releases.detection,
    "outputs": growth.outputs,
    "weights": growth.weights,
    "cases": growth.cases,
}

if __name__ == "__main__":
    run_parts(_PARTS, __doc__, "run-cost")
