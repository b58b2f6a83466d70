"""A fixture that loads a model in this process, without a worker."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch

from harness import Settings
from harness.core.job import Job
from harness.runner.options import run_options
from harness.worker import load_model


@pytest.fixture
def load_job(sandbox, monkeypatch):
    """Return a function that loads a MODEL argument as a new worker would, and returns its job and `ModelInfo`."""
    monkeypatch.chdir(sandbox.folder)
    numbers = itertools.count()

    def forget():
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(sandbox.folder)):
                del sys.modules[name]

    def load_job(model, **flags):
        forget()
        (config,) = run_options.make(verb="check", models=model, results="results", reports="reports", **flags).configs
        (folder := sandbox.folder / f"job{next(numbers)}").mkdir()
        job = Job(config.model, Settings(device="cpu", threads=torch.get_num_threads()), folder, False)
        info = load_model.load(job, None)
        return replace(job, program=info.program), info

    for name in ("path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    yield load_job
    forget()
