"""What the backends do for a GPU, as far as that shows without one."""

import itertools
import json
import os
import re
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from torch import nn

from harness import Settings, Workload
from harness.backends import cuda_graphs, inductor, needs, onnxruntime, registry
from harness.backends.export import files
from harness.core.errors import CannotRun
from harness.core.rows import PRECISIONS
from harness.core.tensors import fixed_size_nms
from tests.in_process import with_first_recipe

CUDA = Settings(device="cuda", threads=1)
WITH_GRAPHS = replace(CUDA, recipe=("cuda_graph",))


@pytest.mark.parametrize("name", registry.names())
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_list_of_recipes_ends_in_the_plain_one(name, device):
    for precision, chained in itertools.product(PRECISIONS, (False, True)):
        settings = Settings(device=device, threads=1, precision=precision, chained=chained)
        recipes = registry.create(name, precision).recipes(settings)
        assert (recipes[-1], len(recipes)) == ((), len(set(recipes)))


@pytest.mark.parametrize("name", ["inductor", "onnxruntime", "tensorrt", "tvm"])
def test_graphs_are_in_the_first_recipe_and_an_option_overrides_that(name):
    backend, option = registry.create(name), "triton.cudagraphs" if name == "inductor" else "cuda_graph"
    first, chained = (with_first_recipe(backend, replace(CUDA, chained=chained)) for chained in (False, True))
    asked, refused = replace(CUDA, options={option: True}), replace(first, options={option: False})
    assert [cuda_graphs.wanted(one, option) for one in (first, asked, refused, chained, CUDA)] == [1, 1, 0, 0, 0]


def test_inductor_keeps_our_nms_out_of_cuda_graphs():
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node
    from torch.fx.experimental.proxy_tensor import make_fx

    trace = make_fx(lambda boxes, scores: fixed_size_nms.suppressed(boxes, scores, 0.5, 0.5, 3))
    nodes = trace(torch.rand(1, 5, 4), torch.rand(1, 5, 2)).graph.nodes
    unsafe = [node.target for node in nodes if is_cudagraph_unsafe_fx_node(node)]
    assert unsafe == [torch.ops.torchderby.survivors.default]


def test_inductors_reason_to_skip_a_graph_is_recorded():
    from torch._inductor import cudagraph_utils

    skips = inductor._SkippedGraphs()
    cudagraph_utils.log_cudagraph_skip_and_bump_counter(
        cudagraph_utils.format_default_skip_message("multiple devices: cuda:0, cuda:1")
    )
    assert skips.cause.startswith("multiple devices")
    assert not inductor._replays_graph(lambda: None)


@pytest.mark.parametrize(("precision", "nhwc"), [("fp32", "0"), ("tf32", "1"), ("fp16", "1"), ("bf16", "0")])
def test_onnxruntime_is_channels_last_where_it_has_kernels_for_tensor_cores(precision, nhwc):
    settings = with_first_recipe(onnxruntime.OnnxRuntime(), replace(CUDA, precision=precision))
    assert onnxruntime.building.setup_for("model.onnx", settings, optimise=True).provider["prefer_nhwc"] == nhwc
    chosen = replace(settings, options={"cuda.prefer_nhwc": False})
    assert onnxruntime.building.setup_for("model.onnx", chosen, optimise=True).provider["prefer_nhwc"] == "0"


def test_onnxruntime_keeps_the_users_graph_and_names_what_leaves_the_gpu(tmp_path, monkeypatch):
    placed = [
        make_node("Conv", ["x", "w"], ["y"]),
        make_node("MemcpyToHost", ["y"], ["y_cpu"]),
        make_node("Det", ["y_cpu"], ["z_cpu"]),
        make_node("MemcpyFromHost", ["z_cpu"], ["z"]),
        make_node("Relu", ["z"], ["out"]),
    ]
    monkeypatch.setattr(onnxruntime.building, "_optimise", lambda *_: onnx.helper.make_graph(placed, "placed", [], []))
    files.write(Workload(module=nn.Linear(2, 2).eval(), inputs=(torch.ones(2),)), "onnx", tmp_path)
    (built := tmp_path / "built").mkdir()
    onnxruntime.OnnxRuntime().build(tmp_path / "model.onnx", WITH_GRAPHS, built)
    recipe = json.loads((built / "recipe.json").read_bytes())
    assert onnx.load(built / recipe["file"]) == onnx.load(tmp_path / "model.onnx")
    assert (recipe["optimise"], recipe["cuda_graph"]) == (True, False)
    assert recipe["notes"][0] == "ONNX Runtime leaves the GPU for Det."
    with pytest.raises(RuntimeError, match="runs on the CPU"):
        onnxruntime.OnnxRuntime().build(tmp_path / "model.onnx", replace(CUDA, options={"cuda_graph": True}), built)


def test_onnxruntime_takes_an_output_of_another_size_in_each_call(tmp_path):
    class Sifts(nn.Module):
        def forward(self, x):
            return x * 2, (x > 0).nonzero()

    x, settings = torch.tensor([1.0, -1.0, 1.0]), Settings(device="cpu", threads=1)
    files.write(Workload(module=Sifts(), inputs=(x,)), "onnx", tmp_path)
    (built := tmp_path / "built").mkdir()
    onnxruntime.OnnxRuntime().build(tmp_path / "model.onnx", settings, built)
    runnable = onnxruntime.OnnxRuntime().load(None, settings, built)
    runnable.bind((x,), {})
    for _ in range(2):
        x.neg_()
        runnable()
        assert runnable.outputs()[1].tolist() == (x > 0).nonzero().tolist()


@pytest.fixture
def two_shapes(tmp_path):
    """An ONNX Runtime artefact that adds 1 to a vector of any length, with a recipe that asks for CUDA graphs."""
    text = """<ir_version: 10, opset_import: ["": 20]>
        g (float[n] input_0) => (float[n] y) <float one = {1}> { y = Add(input_0, one) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    (tmp_path / "recipe.json").write_text('{"file": "model.onnx", "cuda_graph": true, "provider": {"use_tf32": "0"}}')
    return tmp_path


def test_onnxruntime_keeps_one_graph_and_its_buffers_for_each_shape(two_shapes):
    """The CPU's provider ignores the graph's id, and takes the same bindings."""
    session = onnxruntime.runtime.Session(two_shapes, onnxruntime.runtime.read_setup(two_shapes), "cpu", 1)
    graph_ids = []
    for value, length in enumerate((2, 3, 2)):
        (result,) = session.run({"input_0": np.full(length, value, np.float32), "unused": None})
        assert result.tolist() == [value + 1] * length
        graph_ids.append(session._run_options.get_run_config_entry("gpu_graph_id"))
    assert graph_ids == ["1", "2", "1"]


def test_onnxruntime_gets_our_stream_and_captures_again_only_for_other_tensors(two_shapes, monkeypatch):
    session = Mock(get_providers=lambda: ["CUDAExecutionProvider"], get_outputs=lambda: [SimpleNamespace(name="y")])
    session.get_inputs.return_value = [SimpleNamespace(name="input_0")]
    monkeypatch.setattr(onnxruntime.runtime.library(), "InferenceSession", create := Mock(return_value=session))
    monkeypatch.setattr(onnxruntime.runtime.library(), "preload_dlls", preload := Mock())
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=7))
    runnable = onnxruntime.OnnxRuntime().load(None, CUDA, two_shapes)
    options = {"use_tf32": "0", "enable_cuda_graph": "1", "user_compute_stream": "7"}
    assert create.call_args.kwargs["providers"] == [("CUDAExecutionProvider", options)]
    first, second = torch.ones(2), torch.ones(2)
    for tensor in (first, first, second):
        runnable.bind((tensor,), {})
        runnable()
    graph_ids = [call.args[1].get_run_config_entry("gpu_graph_id") for call in session.run_with_iobinding.mock_calls]
    assert graph_ids == ["1", "1", "2"]
    session.io_binding().bind_input.assert_called_with("input_0", "cuda", 0, np.float32, (2,), second.data_ptr())
    assert preload.called


@pytest.mark.skipif(not needs.nvcc(), reason="needs the CUDA toolkit")
def test_tvm_compiles_for_cuda_without_fast_math_and_with_graphs(tmp_path, monkeypatch):
    import tvm
    from tvm.support import nvcc

    from harness.backends.tvm import _for_cuda, importing

    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x).exp().sin() / x

    commands, start = [], subprocess.Popen
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(nvcc.subprocess, "Popen", lambda words, **how: commands.append(words) or start(words, **how))
    module = Net(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(4))).eval()
    files.write(Workload(module=module, inputs=(torch.rand(1, 2, 4, 4),)), "onnx", tmp_path)
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    built = _for_cuda(importing.imported(tmp_path / "model.onnx")[0], target, WITH_GRAPHS)
    source = built.executable.mod.imports[0].imports[0].inspect_source()
    with target:
        nvcc.tvm_callback_cuda_compile(source)
    compiles = [words for words in commands if words[0] == "nvcc"]
    assert compiles
    assert not any("--use_fast_math" in words for words in compiles)
    assert set(re.findall(r"\b_*(?:exp|sin)f\b", source)) == {"expf", "sinf"}  # and not the approximate __expf
    assert built.kinds == ["CUDA graphs"]


@pytest.mark.parametrize("place", ["CUDA_HOME", "CUDA_PATH", "PATH", "usual", None])
def test_the_toolkit_is_found_where_the_compilers_look(tmp_path, monkeypatch, place):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    for name in ("CUDA_HOME", "CUDA_PATH", "PATH"):
        monkeypatch.setenv(name, str(tmp_path / ("bin" if name == "PATH" else "")) if name == place else "/nowhere")
    monkeypatch.setattr(needs, "_USUAL_TOOLKIT", str(tmp_path) if place == "usual" else "/nowhere")
    monkeypatch.setattr(needs, "gpu", lambda _: None)
    monkeypatch.setattr(needs, "cxx", lambda: None)
    reason = registry.create("inductor:aot").unavailable("cuda")
    assert reason is None if place else "CUDA toolkit" in reason
    assert registry.create("inductor").unavailable("cuda") is None


def test_every_library_that_onnxruntimes_cuda_provider_links_is_installed():
    provider = Path(onnxruntime.runtime.library().__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    if not provider.exists() or torch.version.cuda is None:
        pytest.skip("needs the CUDA builds of ONNX Runtime and torch")
    folders = os.pathsep.join(map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib")))
    listed = subprocess.check_output(["ldd", provider], env=os.environ | {"LD_LIBRARY_PATH": folders}, text=True)
    assert set(re.findall(r"(\S+) => not found", listed)) <= {"libcuda.so.1"}  # which is the driver's
    assert "nvidia-curand" in onnxruntime.OnnxRuntime().deployment("cuda").packages


@torch.no_grad()
def test_a_bf16_export_is_valid_and_a_missing_kernel_is_no_failure(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)).eval().bfloat16()
    report = files.write(Workload(module=module, inputs=(torch.randn(1, 3, 8, 8).bfloat16(),)), "onnx", tmp_path)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert report.recipe == ("weight_types",)
    with pytest.raises(CannotRun, match="lacks a bf16 kernel"):  # as the CPU's provider does for both layers
        onnxruntime.OnnxRuntime().build(tmp_path / "model.onnx", replace(CUDA, device="cpu", precision="bf16"), None)


def for_an_h100(path, recipe):
    import tvm

    from harness.backends.tvm import _for_cuda, _imported

    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    return _for_cuda(_imported(path, recipe)[0], target, replace(CUDA, recipe=recipe))


def test_tvm_takes_means_over_more_values_than_fp16_can_count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    module = nn.Sequential(nn.GroupNorm(1, 8), nn.AdaptiveAvgPool2d(1)).half().eval()
    files.write(Workload(module=module, inputs=(torch.randn(1, 8, 300, 300).half(),)), "onnx", tmp_path)
    with pytest.raises(ValueError, match="exceeds maximum of float16"):
        for_an_h100(tmp_path / "model.onnx", ())
    built = for_an_h100(tmp_path / "model.onnx", ("rewrites",))
    assert "__global__" in built.executable.mod.imports[0].imports[0].inspect_source()


@pytest.mark.parametrize(("layers", "kinds"), [(2, []), (4, ["CUDA graphs"])])
def test_tvm_captures_only_kernels_between_the_first_and_the_last(tmp_path, monkeypatch, layers, kinds):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    module = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(layers))).eval()
    files.write(Workload(module=module, inputs=(torch.rand(1, 2, 4, 4),)), "onnx", tmp_path)
    assert for_an_h100(tmp_path / "model.onnx", ("cuda_graph",)).kinds == kinds


def test_nms_without_a_limit_compiles_in_tvm_for_a_cpu_and_has_no_kernel_for_a_gpu(tmp_path, monkeypatch):
    from harness.backends.tvm import _imported, stock

    monkeypatch.setattr(os, "environ", os.environ.copy())
    text = """<ir_version: 10, opset_import: ["": 18]>
        g (float[1,20,4] boxes, float[1,3,20] scores) => (int64[n,3] y)
        <int64[1] most = {9223372036854775807}, float[1] iou = {0.5}>
        { y = NonMaxSuppression(boxes, scores, most, iou) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="exceeds range of int32"):
        stock.build(_imported(path, ())[0], stock.host(1))
    assert stock.build(_imported(path, ("rewrites",))[0], stock.host(1)).executable
    with pytest.raises(Exception, match="used before its definition"):
        for_an_h100(path, ("rewrites",))


@pytest.mark.parametrize("device", ["mps", "xpu", "xpu:0", "meta"])
def test_a_device_whose_calls_would_not_be_waited_for_is_refused(sandbox, device):
    assert "is not 'cpu', 'cuda' or 'cuda:N'" in sandbox.call("run", "tiny.py", f"--device={device}", status=2)[1]


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", "0"), ("tf32", "1"), ("fp16", "1"), ("bf16", "1")])
def test_onnxruntime_is_kept_off_the_tensor_cores_only_in_fp32(precision, allowed):
    setup = onnxruntime.building.setup_for("model.onnx", replace(CUDA, precision=precision), optimise=True)
    assert setup.provider["use_tf32"] == allowed


def test_onnxruntime_leaves_a_constant_output_on_the_host_when_it_captures_a_graph(tmp_path):
    class Sized(nn.Module):
        def forward(self, x):
            return x * 2, torch.tensor(list(x.shape))

    files.write(Workload(module=Sized(), inputs=(torch.ones(2, 3),)), "onnx", tmp_path)
    graph = onnxruntime.building._planned_graph(tmp_path / "model.onnx", replace(CUDA, device="cpu"))
    setup = onnxruntime.building._for_cuda(onnxruntime.runtime.SessionSetup("model.onnx"), graph, WITH_GRAPHS)
    assert (setup.cuda_graph, setup.host_outputs) == (True, [1])
    doubled, size = onnxruntime.runtime.Session(tmp_path, setup, "cpu", 1).run({"input_0": np.ones((2, 3), np.float32)})
    assert (doubled.sum(), size.tolist()) == (12, [2, 3])


@torch.no_grad()
def test_tvm_adds_up_fp16_products_in_fp32(tmp_path, monkeypatch):
    from harness.backends.tvm import _imported, accumulation, runtime, stock

    monkeypatch.setattr(os, "environ", os.environ.copy())
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(512, 4, 3, 2, 1),
        nn.ConvTranspose2d(4, 4, 2, 2),
        nn.Flatten(2),
        nn.Conv1d(4, 4, 3),
        nn.Linear(14, 8),
    )
    module, x = nn.Sequential(*layers).half().eval(), torch.randn(1, 512, 4, 4).half()
    files.write(Workload(module=module, inputs=(x,)), "onnx", tmp_path)
    wanted, errors = module.double()(x.double()).numpy(), []
    for change in (lambda imported: imported, accumulation.in_fp32):
        built = stock.build(change(_imported(tmp_path / "model.onnx", ())[0]), stock.host(1, "haswell"))
        (got,) = runtime.Machine(runtime.import_tvm(1), built.executable, "cpu").run([x.numpy()])
        errors.append(np.abs(got - wanted).max())
    assert errors[1] < errors[0] / 3
    assert for_an_h100(tmp_path / "model.onnx", ("fp32_sums", "cuda_graph")).kinds == ["CUDA graphs"]
