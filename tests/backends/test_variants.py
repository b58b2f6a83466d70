"""The further backends and their options, built and run for real in this process."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends import registry
from harness.backends.export import files
from harness.core import private_api
from harness.deploy import runtime
from tests.in_process import with_first_recipe

SHAPES = (((2, 3, 32, 32),), ((1, 3, 16, 24),))
SETTINGS = Settings(device="cpu", threads=torch.get_num_threads(), shapes=SHAPES)


def source_for(backend, workload, folder, shapes=SHAPES):
    if backend.reads == "module":
        return workload
    files.write(workload, backend.reads, folder, shapes)
    return files.path_of(backend.reads, folder)


@pytest.mark.parametrize("name", ["openvino", "torchscript", pytest.param("inductor:aot", marks=pytest.mark.slow)])
@torch.no_grad()
def test_one_build_serves_both_shapes_and_runs_in_a_saved_folder(detector, tmp_path, own_inductor, monkeypatch, name):
    backend = registry.create(name)
    source = source_for(backend, detector, tmp_path)
    (built := tmp_path / "artefact").mkdir()
    backend.build(source, settings := with_first_recipe(backend, SETTINGS), built)
    runnable = backend.load(source, settings, built)
    for (shape,) in SHAPES:
        runnable.bind((image := torch.randn(shape),), {})
        runnable()
        torch.testing.assert_close(torch.as_tensor(runnable.outputs()[0]), detector.module(image), atol=1e-4, rtol=0)
    assert runnable.effective() == {"threads": SETTINGS.threads, "precision": "fp32"}
    shutil.copyfile(backend.deployment("cpu").runtime, tmp_path / "backend.py")
    entry = {"name": "input_0", "position": 0, "dtype": "float32", "least": image.shape, "most": image.shape}
    interface = {"precision": "fp32", "inputs": [entry], "conditions": []}
    (tmp_path / "interface.json").write_text(json.dumps(interface))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    torch.testing.assert_close(runtime.load(tmp_path, "cpu", SETTINGS.threads)([image])[0], detector.module(image))
    assert torch.backends.cudnn.benchmark == (name != "openvino")  # as in the race


@pytest.mark.parametrize(("name", "artefact"), [("coreml", "model.mlpackage"), ("tensorrt:build", "model.engine")])
@pytest.mark.filterwarnings("ignore")
def test_a_build_only_backend_builds_or_fails(tmp_path, name, artefact):
    backend = registry.create(name)
    workload = Workload(module=nn.Conv2d(3, 4, 3).eval(), inputs=(torch.randn(SHAPES[0][0]),))
    backend.build(source_for(backend, workload, tmp_path), SETTINGS, tmp_path)
    assert (backend.runs, (tmp_path / artefact).exists()) == (False, True)

    class Determinant(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    with pytest.raises(Exception, match=r"(?i)det"):
        backend.build(source_for(backend, replace(workload, module=Determinant()), tmp_path, ()), SETTINGS, tmp_path)


def test_an_engine_with_a_baked_grid_is_not_called_built(tmp_path):
    class Adds(nn.Module):
        def forward(self, x):
            return nn.functional.max_pool2d(x, 2) + torch.arange(16.0)

    free = {"input_0": [0, 2, 3]}
    with pytest.warns(DeprecationWarning):  # only the old exporter lets such a model through
        torch.onnx.export(
            Adds(), torch.ones(SHAPES[0][0]), tmp_path / "m.onnx", input_names=[*free], dynamic_axes=free, dynamo=False
        )
    with pytest.raises(RuntimeError, match="cannot serve every shape"):
        registry.create("tensorrt:build").build(tmp_path / "m.onnx", SETTINGS, tmp_path)


def test_options_reach_onnxruntime(tmp_path):
    backend = registry.create("onnxruntime")
    source = source_for(backend, Workload(module=nn.ReLU(), inputs=(torch.ones(2),)), tmp_path, ())
    settings = replace(SETTINGS, options={"session.intra_op.allow_spinning": False, "enable_mem_pattern": False})
    settings = with_first_recipe(backend, settings)
    backend.build(source, settings, tmp_path)
    taken = backend.load(source, settings, tmp_path)._session.get_session_options()
    assert (taken.get_session_config_entry("session.intra_op.allow_spinning"), taken.enable_mem_pattern) == ("0", False)
    with pytest.raises(ValueError, match="nothing on a CPU"):
        backend.build(source, replace(SETTINGS, options={"cuda_graph": True}), tmp_path)


@pytest.mark.parametrize(
    ("name", "option", "good", "bad"),
    [
        ("tensorrt", "workspace_mb", 3000, "lots"),
        ("tensorrt", "cuda_graph", True, 3),
        ("onnxruntime", "cuda_graph", True, "yes"),
        ("inductor", "cpp_wrapper", True, 2),
        ("openvino", "NUM_STREAMS", 1, "many"),
    ],
)
def test_an_option_is_checked_by_name_and_value(name, option, good, bad):
    refuses = registry.create(name).refuses
    assert refuses(option, good) is None
    assert option in refuses(option, bad)
    assert "its options are" in refuses("nonsense", good)


def test_channels_last_is_a_backend_and_not_an_option(sandbox):
    _, err = sandbox.call("check", "tiny.py", "--backend=eager", "--option=eager.channels_last=true", status=2)
    assert "--option eager.channels_last=" in err
    assert "for eager, it takes no options" in err
    assert not (sandbox.folder / "results").exists()


def test_openvino_never_loads_its_telemetry():
    probe = "import sys; from harness.backends.openvino import OpenVino; OpenVino().version(); "
    probe += "assert not any(name.startswith('openvino_telemetry') and one for name, one in sys.modules.items())"
    subprocess.run([sys.executable, "-c", probe], check=True)


@pytest.mark.parametrize("views", [False, True])
@torch.no_grad()
def test_eager_runs_channels_last_if_the_model_can(views):
    class Net(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x.mul_(2))
            return y.view(len(y), -1) if views else y

    module, image = Net(3, 4, 1).eval(), torch.randn(2, 3, 5, 5)
    wanted = module(image.clone())
    registry.create("eager").load(Workload(module=module, inputs=()), SETTINGS, None)
    assert module.weight.stride() == Net(3, 4, 1).weight.stride()  # plain eager leaves it alone
    runnable = registry.create("eager:channels-last").load(Workload(module=module, inputs=()), SETTINGS, None)
    runnable.bind((image,), {})
    runnable()
    torch.testing.assert_close(runnable.outputs(), wanted)
    assert runnable.outputs().is_contiguous(memory_format=torch.channels_last) != views
    assert ("channels first" in str(runnable.note())) == views


@pytest.mark.slow
def test_inductors_plain_recipe_changes_nothing_in_torch(tmp_path, own_inductor, monkeypatch):
    for patch in ("precompile_headers", "omit_addresses", "cache_graphs_with_packed_weights"):
        monkeypatch.delattr(private_api, patch)
    backend, settings = registry.create("inductor"), Settings(device="cpu", threads=1)
    backend.build(Workload(module=torch.nn.Linear(3, 2).eval(), inputs=(torch.randn(4, 3),)), settings, tmp_path)
    assert json.loads((tmp_path / "recipe.json").read_text())["options"] == {}
    assert not torch._inductor.config.freezing
    assert not torch._dynamo.config.fail_on_recompile_limit_hit


@pytest.mark.slow
@pytest.mark.own_cache
def test_later_workers_take_the_wrapper_of_fused_convolutions_from_the_build(sandbox):
    sandbox.race("run", "tiny.py", "--quick", backends=["inductor"])
    assert len(list(sandbox.cache.rglob("*.main.so"))) == 1


@pytest.mark.slow
@torch.no_grad()
def test_graphs_with_the_same_code_share_a_wrapper_and_keep_their_own_weights(tmp_path, own_inductor):
    class Twice(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    layers = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))  # whose weights oneDNN packs
    module, x = Twice(*layers).eval(), torch.randn(1, 16, 8, 8).contiguous(memory_format=torch.channels_last)
    backend, wanted = registry.create("inductor"), module(x)
    settings = with_first_recipe(backend, Settings(device="cpu", threads=1))
    backend.build(workload := Workload(module=module, inputs=(x,)), settings, tmp_path)
    built = set(tmp_path.rglob("*.so"))
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    runnable = backend.load(workload, settings, tmp_path)
    runnable.bind((x,), {})
    runnable()
    torch.testing.assert_close(runnable.outputs(), wanted)
    assert counters["inductor"]["mkldnn_conv_weight_pack_matcher_count"] == 2
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    assert set(tmp_path.rglob("*.so")) == built != set()
