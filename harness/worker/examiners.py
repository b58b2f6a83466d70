"""Which examiner judges a job. The others than the usual one import SciPy, which is slow, so they load on demand."""

from pathlib import Path

from harness.worker.examiner import Examiner
from harness.worker.job import Job
from harness.worker.reference import Reference


def prepare(job: Job, folder: Path, tolerance: float | None, int8_budget: float | None) -> None:
    """Add to the reference what the job's examiner needs. That also marks which examiner it is."""
    precision = job.settings.precision
    if precision == "int8" or (job.spec.end_to_end and precision != "fp32"):
        from harness.worker import tasks

        if tolerance is None or tasks.task_of(job):
            tasks.ByTask.prepare(job, Reference.read(folder), int8_budget if precision == "int8" else None)
    elif job.spec.end_to_end:
        from harness.worker.end_to_end import EndToEnd

        EndToEnd.prepare(job, Reference.read(folder))


def by_values(folder: Path) -> bool:
    """Whether the outputs are held against this reference value by value."""
    return not (folder / "task.pt").exists() and not (folder / "boxes0.pt").exists()


def of(job: Job, reference: Reference) -> Examiner:
    if by_values(reference.folder):
        return Examiner(job, reference)
    from harness.worker import end_to_end, tasks

    return (tasks.ByTask if (reference.folder / "task.pt").exists() else end_to_end.EndToEnd)(job, reference)
