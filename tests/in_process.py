"""Fixtures that verify a model in this process, without a worker."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from harness import Backend, Settings, Workload
from harness.backends import registry
from harness.backends.export import files
from harness.backends.pytorch import TorchRunnable
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.core.protocol import BuildReference, Export, TakeTurn
from harness.models.dataset import Loader
from harness.models.restoring import fresh_workload
from harness.programs import registry as programs
from harness.runner.planning.cases import INPUTS
from harness.worker import load_model
from harness.worker.loaded_backend import LoadedBackend
from harness.worker.service import Service


def with_first_recipe(backend, settings):
    return replace(settings, recipe=backend.recipes(settings)[0])


@pytest.fixture
def backends_for(tmp_path, monkeypatch, few_repeats):
    """Return a function that builds a workload's reference in this process.

    That function returns another, which loads a backend. Its argument is a backend, the name of a backend, or a
    function that wraps the module.
    """

    def backends_for(workload, tolerance=None, precision="fp32", int8_budget=None, shapes=(), **spec):
        monkeypatch.setattr("harness.programs.loading.load", lambda _: workload)
        settings = Settings(device="cpu", threads=torch.get_num_threads(), precision=precision, shapes=shapes)
        job = Job(ModelSpec(**{"name": "net", "origin": "script"} | spec), settings, tmp_path, precision == "int8")
        for stale in tmp_path.glob("*.pt"):  # Remove the snapshot of an earlier workload.
            stale.unlink()
        job = replace(job, program=load_model.load(job, None).program)
        program = programs.program_of(job)
        program.build_reference(
            BuildReference(job=job, folder=tmp_path, inputs=INPUTS, tolerance=tolerance, int8_budget=int8_budget)
        )

        exports = Path(tempfile.mkdtemp(dir=tmp_path))

        def load(wrap):
            class Wrapped(Backend):
                version = None

                def load(self, source, settings, folder):
                    return TorchRunnable(wrap(source.module), settings, torch.no_grad)

            if not isinstance(wrap, str):
                backend = wrap if isinstance(wrap, Backend) else Wrapped()
                return LoadedBackend(program, backend, program.workload(), None, tmp_path, lambda stage: None)
            backend = registry.create(wrap)
            source = program.workload()
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            if backend.reads != "module":
                if not (path := files.path_of(backend.reads, exports)).exists():
                    Service(lambda stage: None).answer(
                        Export(job=job, folder=exports, form=backend.reads, dynamic_int8=False)
                    )
                source = path
            built = replace(job, settings=with_first_recipe(backend, settings))
            program.wrap(backend).build(source, built.settings, folder)
            source = program.workload() if backend.reads == "module" else source
            return LoadedBackend(programs.program_of(built), backend, source, folder, tmp_path, lambda stage: None)

        return load

    return backends_for


@pytest.fixture
def load_backend(backends_for):
    def load_backend(module, wrap=lambda module: module, example=None, postprocess=None, tolerance=None):
        inputs = (torch.randn(30, 16, generator=torch.Generator().manual_seed(1)) if example is None else example,)
        return backends_for(Workload(module=module, inputs=inputs, postprocess=postprocess), tolerance)(wrap)

    return load_backend


@pytest.fixture
def few_repeats(monkeypatch):
    """Shorten the repeated calls of verification, which take most of the time for a small model."""
    monkeypatch.setattr("harness.worker.loaded_backend._REPEATS_S", 0.02)


def take_turn(loaded, calls, compared=(), batches=()):
    """Take a turn without a warm-up, and return each call's start time and duration."""
    return loaded.turn(TakeTurn(warm_s=0, calls=calls, cpu=None, compared=list(compared), batches=list(batches)))


def accuracy_of(job, run):
    """Return the accuracy of `run`, a function from input tensors to outputs, on the job's labelled examples."""
    workload = fresh_workload(job)
    scorer, loader = programs.program_of(job).task.scorer(job, workload), Loader.open(job, workload)
    for names in loader.groups(loader.evaluated):
        batch = loader.reader.batch(names)
        scorer.add(names, batch, run(batch.tensors))
    return scorer.result()
