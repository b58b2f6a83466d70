"""Our account of a call, beside that of CUDA's own profiler."""

import statistics

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from harness import Settings, Workload
from harness.backends import registry
from harness.backends.export import files
from harness.worker import stopwatch
from tests.in_process import with_first_recipe

pytestmark = pytest.mark.gpu


def loaded(name, module, example, folder, **options):
    backend, workload = registry.create(name), Workload(module=module.eval().cuda(), inputs=(example.cuda(),))
    settings = Settings(device="cuda", threads=1, precision="tf32", options=options, shapes=((tuple(example.shape),),))
    settings, source = with_first_recipe(backend, settings), workload
    if backend.reads != "module":
        files.write(workload, backend.reads, folder)
        source = files.path_of(backend.reads, folder)
    (built := folder / "built").mkdir()
    backend.build(source, settings, built)
    runnable = backend.load(source, settings, built)
    runnable.bind(workload.inputs, {})
    for _ in range(4):
        runnable()
    return runnable


def events_of(runnable):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        runnable()
    return profiler.events()


@pytest.mark.parametrize("backend", ["inductor", "onnxruntime", "tensorrt", "tvm"], indirect=True)
@pytest.mark.parametrize("graphs", [True, False])
def test_a_cuda_graph_is_read_back_only_if_one_is_launched(tmp_path, own_inductor, backend, graphs):
    module = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 3), nn.ReLU())))
    option = "triton.cudagraphs" if backend == "inductor" else "cuda_graph"
    runnable = loaded(backend, module, torch.randn(1, 8, 16, 16), tmp_path, **{} if graphs else {option: False})
    launched = any("GraphLaunch" in event.name for event in events_of(runnable))
    assert runnable.replays_graph() == launched == graphs


@pytest.mark.timed
@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "tensorrt", "tvm"], indirect=True)
def test_the_device_time_is_that_of_the_kernels(tmp_path, backend):
    module = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())))
    runnable = loaded(backend, module, torch.randn(8, 64, 96, 96), tmp_path)
    ours_us = statistics.median(stopwatch.device_durations_ns(runnable, lambda: None, runnable.stream())) / 1e3
    kernels_us = sum(event.device_time for event in events_of(runnable) if event.device_type.name == "CUDA")
    assert ours_us == pytest.approx(kernels_us, rel=0.25)
