import pytest
import torch

from harness import Backend, Settings, Workload
from harness.backends.eager import TorchRunnable
from harness.runner.heat import INPUTS
from harness.sources.spec import ModelSpec
from harness.worker import examiners, intake, oracle
from harness.worker.contestant import Contestant
from harness.worker.job import Job


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Works out a workload's reference in this process. What it returns enters a backend, or a module's wrapper."""

    def judged(workload, tolerance=None, precision="fp32", int8_budget=None, **spec):
        monkeypatch.setattr("harness.sources.loading.load", lambda _: workload)
        settings = Settings(device="cpu", threads=torch.get_num_threads(), precision=precision)
        job = Job(ModelSpec(**{"name": "net", "kind": "script"} | spec), settings, tmp_path)
        intake.take_in(job)
        oracle.compute(job.dense(), tmp_path, INPUTS, tolerance)
        examiners.prepare(job, tmp_path, tolerance, int8_budget)

        def contestant(wrap):
            class Wrapped(Backend):
                version = None

                def load(self, source, settings, folder):
                    return TorchRunnable(wrap(source.module), settings, torch.no_grad)

            backend = wrap if isinstance(wrap, Backend) else Wrapped()
            return Contestant(job, backend, job.fresh_workload(), tmp_path, tmp_path, lambda stage: None)

        return contestant

    return judged


@pytest.fixture
def enter(judged):
    def enter(module, wrap=lambda module: module, example=None, postprocess=None, tolerance=None):
        inputs = (torch.randn(30, 16, generator=torch.Generator().manual_seed(1)) if example is None else example,)
        return judged(Workload(module=module, inputs=inputs, postprocess=postprocess), tolerance)(wrap)

    return enter
