"""Parsing, profiles and building run for real on TensorRT-RTX, which needs no GPU."""

import ctypes
import json
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import onnx
import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends import needs
from harness.backends.export import files
from harness.backends.tensorrt import TensorRT, building, runtime
from harness.backends.tensorrt.network import Network
from harness.core.tensors import fixed_size_nms, shapes
from harness.deploy.folder import requirements
from harness.explain import reproduction
from suites import catalog


def settings(*shapes, **more):
    return Settings(device="cpu", threads=1, shapes=shapes, **more)


def parsed(trt, model):
    return Network(trt, runtime.create_logger(trt), model)


@pytest.fixture(scope="module")
def trt():
    return pytest.importorskip("tensorrt_rtx_bindings")


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    path = tmp_path_factory.mktemp("dynamic") / "model.onnx"
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example = (torch.randn(2, 3, 16, 16),)
    torch.onnx.export(nn.Conv2d(3, 4, 3).eval(), example, path, input_names=["input_0"], dynamic_shapes=(free,))
    return path


@pytest.mark.parametrize("name", catalog.SUITES["all"])
@pytest.mark.slow
def test_the_built_in_models_build(trt, tmp_path, name):
    workload = catalog.build(name, size=(64, 90))
    files.write(workload, "onnx", tmp_path)
    building.build_engine(trt, tmp_path / "model.onnx", settings(), tmp_path, strict=False)
    assert (tmp_path / "model.engine").stat().st_size > 3 * sum(
        weight.numel() for weight in workload.module.parameters()
    )  # in float32, weights and all


def test_a_profile_spans_the_shapes(trt, dynamic, tmp_path):
    shapes = [((2, 3, 16, 16),), ((1, 3, 32, 8),), ((4, 3, 24, 24),)]
    network = parsed(trt, dynamic)
    profile = network.profile(shapes, {})
    assert [tuple(shape) for shape in profile.get_shape("input_0")] == [(1, 3, 16, 8), (2, 3, 16, 16), (4, 3, 32, 24)]
    building.build_engine(trt, dynamic, settings(*shapes), tmp_path, strict=False)


def test_options_reach_tensorrt(trt, dynamic):
    network = parsed(trt, dynamic)
    config = network.config(tf32=False, options={"workspace_mb": 3000, "optimization_level": 1})
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 3000 << 20
    assert config.builder_optimization_level == 1


def test_a_failed_build_gives_tensorrts_reason(trt, dynamic, tmp_path):
    with pytest.raises(RuntimeError, match=r"TensorRT could not .*Error Code"):
        building.build_engine(trt, dynamic, settings(((1, 5, 16, 16),)), tmp_path, strict=False)


def test_a_failed_parse_names_the_node(trt, dynamic, tmp_path):
    model = onnx.load(dynamic)
    model.graph.node[0].op_type, model.graph.node[0].name = "Unheard", "culprit"
    onnx.save(model, tmp_path / "bad.onnx")
    with pytest.raises(RuntimeError, match="Unheard node 'culprit'"):
        building.build_engine(trt, tmp_path / "bad.onnx", settings(), tmp_path, strict=False)


class Repeats(nn.Linear):
    def forward(self, x, count):
        torch._check((rows := count.item()) >= 0)
        return super().forward(x).expand(rows, -1) * 2


def test_an_input_that_is_a_size_gets_the_range_that_it_is_verified_on(trt, tmp_path):
    calls = [(torch.randn(1, 8), torch.tensor(count)) for count in (5, 2, 48)]
    files.write(Workload(module=Repeats(8, 8).eval(), inputs=calls[0]), "onnx", tmp_path)
    network = parsed(trt, tmp_path / "model.onnx")
    assert network.profile([((1, 8), ())], shapes.integers(calls)).get_shape_input("input_1") == [[2], [5], [48]]


@pytest.mark.parametrize(("candidates", "noted"), [(100, False), (8400, True)])
def test_the_limit_of_its_nms_is_noted_and_nms_is_not_captured(trt, tmp_path, candidates, noted):
    class Suppresses(nn.Module):
        def forward(self, boxes, scores):
            return fixed_size_nms.survivors(boxes, scores, 0.001, 0.5, 300)

    inputs = torch.rand(1, candidates, 4), torch.rand(1, 2, candidates)
    files.write(Workload(module=Suppresses(), inputs=inputs), "onnx", tmp_path)
    network = parsed(trt, tmp_path / "model.onnx")
    recipe = building._recipe(trt, network, Settings(device="cuda", threads=1, recipe=("cuda_graph",)))
    assert (recipe["cuda_graph"], "best 5,000 candidates" in recipe["notes"][0]) == (False, noted)


PLUGIN = """
#include <cstdio>
__attribute__((constructor)) static void announce() { fclose(fopen("MARK", "a")); }
"""


@pytest.fixture
def library(tmp_path):
    """It leaves a file when it is loaded, which is when a real one registers its plug-ins."""
    source = PLUGIN.replace("MARK", str(tmp_path / "loaded")).encode()
    subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libmine.so"], input=source, check=True)
    return tmp_path / "libmine.so"


@pytest.mark.slow
@pytest.mark.own_cache
def test_a_users_library_is_loaded_kept_and_part_of_the_cache_key(sandbox, library):
    flags = "check", "tiny.py", f"--option=tensorrt.plugin_library={library}"
    row = sandbox.race(*flags, backends=["tensorrt:build"])[1]["tiny", "tensorrt:build"]
    assert (row["status"], row["options"]) == ("built", {"plugin_library": "libmine.so"})
    assert (sandbox.folder / "loaded").exists()
    assert next(sandbox.cache.rglob("plugins.so")).read_bytes() == library.read_bytes()
    library.write_bytes(library.read_bytes() + b"rebuilt")
    assert not sandbox.race(*flags, backends=["tensorrt:build"])[1]["tiny", "tensorrt:build"]["cached"]
    assert "no such file" in sandbox.call("check", "tiny.py", "--option=tensorrt.plugin_library=no.so", status=2)[1]


@pytest.fixture
def stand_in(trt, library, tmp_path, monkeypatch):
    """An engine with TensorRT's method names, which copies its input and lists its outputs out of order.

    It loads only once plug-ins are registered.
    """
    engine, context = (create_autospec(kind, instance=True) for kind in (trt.ICudaEngine, trt.IExecutionContext))
    names, bound, modes = ["varying", "input_0", "fixed"], {}, trt.TensorIOMode
    engine.num_io_tensors, engine.get_tensor_name = 3, names.__getitem__
    engine.get_tensor_mode.side_effect = lambda name: modes.INPUT if "input" in name else modes.OUTPUT
    engine.get_tensor_location.side_effect = lambda name: trt.TensorLocation(name == "fixed")
    engine.get_tensor_dtype.return_value, engine.create_execution_context.return_value = trt.float32, context
    del engine.is_shape_inference_io  # which does not say where a tensor lies
    context.get_tensor_shape.side_effect = {"fixed": (4,), "varying": (-1,)}.get
    context.set_tensor_address.side_effect = context.set_output_allocator.side_effect = bound.setdefault

    def execute(stream):
        ctypes.memmove(bound["fixed"], bound["input_0"], 16)
        ctypes.memmove(bound["varying"].reallocate_output_async("varying", 0, 12, 256, stream), bound["input_0"], 12)
        bound["varying"].notify_shape("varying", (3,))
        return True

    def deserialize(_):
        return engine if registered.called and (tmp_path / "loaded").exists() else None

    context.execute_async_v3.side_effect = execute
    monkeypatch.setattr(trt, "init_libnvinfer_plugins", registered := Mock(wraps=trt.init_libnvinfer_plugins))
    monkeypatch.setattr(trt, "Runtime", lambda _: SimpleNamespace(deserialize_cuda_engine=deserialize))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=1, synchronize=lambda: None))
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    (folder := tmp_path / "artefact").mkdir()
    (folder / "model.engine").touch()
    (folder / "recipe.json").write_text('{"cuda_graph": false, "outputs": ["fixed", "varying"], "notes": []}')
    library.rename(folder / "plugins.so")
    return context


def test_execution_registers_plugins_and_binds_tensors_as_the_bindings_ask(trt, stand_in, tmp_path):
    runnable = TensorRT().load(None, settings(), tmp_path / "artefact")
    runnable.bind((torch.arange(4.0),), {})
    runnable()
    assert [output.tolist() for output in runnable.outputs()] == [[0, 1, 2, 3], [0, 1, 2]]
    stand_in.execute_async_v3.side_effect = lambda _: False
    with pytest.raises(RuntimeError, match="could not run the engine"):
        runnable()


def test_a_saved_folder_captures_a_graph_once_and_replays_it_on_new_values(stand_in, tmp_path, monkeypatch):
    graph = Mock(replay=Mock(side_effect=lambda: stand_in.execute_async_v3.side_effect(1)))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    (tmp_path / "artefact" / "recipe.json").write_text(
        '{"cuda_graph": true, "outputs": ["fixed", "varying"], "notes": []}'
    )
    run = runtime.load(tmp_path, "cpu", 1)
    first, second = run([torch.arange(4.0)]), run([torch.ones(4)])
    assert [output.tolist() for output in (*first, *second)] == [[0, 1, 2, 3], [0, 1, 2], [1] * 4, [1] * 3]
    assert (stand_in.execute_async_v3.call_count, graph.replay.call_count) == (2, 2)  # a warm-up, and the capture


def test_a_reproduction_builds_and_runs_the_engine(stand_in, tmp_path, monkeypatch):
    declared = TensorRT().reproduction("cpu")
    options = {"plugin_library": str(tmp_path / "artefact" / "plugins.so")}
    reproduction.copy_files(declared, options, tmp_path)
    row = SimpleNamespace(device="cpu", precision="fp32", threads=1)
    values = {"reads": "onnx", "runs": True, "symptom": "error", "message": None, "has_file": True}
    exec(reproduction.script(declared, row=row, options={}, **values), script := {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    text = """<ir_version: 10, opset_import: ["": 20]>
        g (float[1,3,4,4] input_0) => (float[1,3,4,4] fixed, float[1,3,4,4] varying) {
            fixed = Relu(input_0)
            varying = Neg(input_0)
        }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    outputs = script["run"]([[torch.arange(48.0).view(1, 3, 4, 4)]])
    del sys.modules["backend"], sys.modules["network"]
    assert [output.tolist() for output in outputs] == [[0, 1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize(
    ("kind", "datatype", "passes"),
    [("CaskConvolution", "Int8", True), ("Reformat", "Int8", False), ("CaskConvolution", "Float", False)],
)
def test_an_int8_engine_needs_a_layer_that_computes_in_integers(trt, stand_in, tmp_path, kind, datatype, passes):
    runtime.register_plugins(trt, runtime.create_logger(trt), tmp_path / "artefact")
    inspector = create_autospec(trt.EngineInspector, instance=True)
    layer = {"Name": "Int8 layer", "LayerType": kind, "Inputs": [{"Format/Datatype": datatype}]}
    inspector.get_engine_information.return_value = json.dumps({"Layers": [layer]})
    trt.Runtime(None).deserialize_cuda_engine(b"").create_engine_inspector.return_value = inspector
    with nullcontext() if passes else pytest.raises(RuntimeError, match="would run in fp32"):
        building.require_integers(trt, tmp_path / "artefact")


@pytest.mark.parametrize(("version", "usable"), [("10.3.0", True), ("11.4.0.77", True), ("8.6.1", False)])
def test_an_installed_tensorrt_is_used_and_listed_under_its_own_name(monkeypatch, version, usable):
    monkeypatch.setattr(needs, "gpu", lambda _: None)
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__=version, __spec__=Mock()))
    assert (TensorRT().unavailable("cuda") is None) == usable
    listed = requirements(TensorRT().deployment("cuda").packages, {"tensorrt-cu12": version}, {})
    assert listed == f"tensorrt-cu12=={version}\n"


def test_a_build_starts_from_a_timing_cache_and_stores_its_own(trt, dynamic, tmp_path, monkeypatch):
    (tmp_path / "earlier.cache").write_bytes(b"timings")
    config = create_autospec(trt.IBuilderConfig, instance=True)
    config.create_timing_cache.return_value.serialize.return_value = b"more timings"
    monkeypatch.setattr(building.Network, "config", lambda *_: config)
    monkeypatch.setattr(building.Network, "build", lambda *_: b"engine")
    options = {"timing_cache": str(tmp_path / "earlier.cache")}
    building.build_engine(trt, dynamic, settings(options=options), tmp_path, strict=False)
    config.create_timing_cache.assert_called_once_with(b"timings")
    assert config.set_timing_cache.call_args.args == (config.create_timing_cache.return_value,)
    assert (tmp_path / "timing.cache").read_bytes() == b"more timings"
