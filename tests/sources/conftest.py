import itertools
import sys

import pytest
import torch

from harness import Settings
from harness.runner import plan
from harness.worker import intake
from harness.worker.job import Job


@pytest.fixture
def take_in(desk, monkeypatch):
    """Loads a MODEL argument as a new worker would, in this process. It gives the job, and what the parent is told."""
    monkeypatch.chdir(desk.folder)
    numbers = itertools.count()

    def forget():
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(desk.folder)):
                del sys.modules[name]

    def take_in(model, **flags):
        forget()
        (entrant,) = plan.make(kind="check", models=model, results="results", reports="reports", **flags).entrants
        (folder := desk.folder / f"job{next(numbers)}").mkdir()
        job = Job(entrant.model, Settings(device="cpu", threads=torch.get_num_threads()), folder)
        return job, intake.take_in(job)

    for name in ("path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    yield take_in
    forget()
