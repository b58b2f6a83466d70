"""Each function makes a real tool print the message of the cause that has its name.

`python provocations.py FOLDER [NAME...]` writes what each one printed or raised to FOLDER/NAME.log.
"""

import functools
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import numpy as np  # noqa: E402
import onnx  # noqa: E402
import onnx.parser  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402

from harness.core.backend import Settings  # noqa: E402

PROVOCATIONS = {}
X = torch.randn(2, 3, 8, 8)


def provokes(function):
    PROVOCATIONS[function.__name__.replace("_", "-")] = function


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def exported(function, x=X, **how):
    return torch.export.export(Of(function), (x,), **how)


def to_onnx(function, x=X, **how):
    return torch.onnx.export(Of(function), (x,), "model.onnx", verbose=False, **how)


def compiled(function, *inputs, backend="eager", **how):
    torch.compiler.reset()
    torch._logging.set_logs(graph_breaks=True, recompiles=True)
    try:
        call = torch.compile(function, backend=backend, **how)
        for x in inputs or [X]:
            call(x)
    finally:
        torch._logging.set_logs()


def graph(text, opset=20, version=10):
    return onnx.parser.parse_model(f'<ir_version: {version}, opset_import: ["": {opset}, "mine": 1]> g {text}')


def in_ort(model, **feed):
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    session.run(None, feed)


def in_tvm(model):
    from tvm.relax.frontend.onnx import from_onnx

    return from_onnx(model)


def in_openvino(model, *inputs, device="CPU"):
    import openvino

    core = openvino.Core()
    core.compile_model(core.read_model(model.SerializeToString()), device)(inputs)


def in_tensorrt(model, *shapes):
    import tensorrt_rtx_bindings as trt

    from harness.backends.tensorrt import building

    onnx.save(model, "model.onnx")
    settings = Settings(device="cpu", threads=1, shapes=tuple((shape,) for shape in shapes))
    building.build_engine(trt, Path("model.onnx"), settings, Path(), strict=True)


def in_coreml(program, **how):
    import coremltools

    coremltools.convert(program, skip_model_load=True, **how)


RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"
CUSTOM = "(float[2] x) => (float[2] y) { y = mine.Warp(x) }"
GRID = "(float[1, n] input_0) => (float[1, n] y) <float[1, 4] grid = {0, 1, 2, 3}> { y = Add(input_0, grid) }"
floats = functools.partial(np.ones, dtype=np.float32)
FREE = {"dynamic_shapes": ({0: torch.export.Dim("batch")},)}


@torch.library.custom_op("mine::bare", mutates_args=())
def bare(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@provokes
def data_dependent_branch():
    exported(lambda x: x if x.mean() > 0 else -x)


@provokes
def data_dependent_loop():
    exported(lambda x: [x * number for number in x.argmax(-1).unique().tolist()])


@provokes
def data_dependent_number():
    exported(lambda x: [x[0] for _ in range((x > 0).sum().item())])


@provokes
def packed_sequence():
    class Packed(nn.LSTM):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths))[1][0]

    torch.export.export(Packed(8, 4), (X[0], torch.tensor([3] * 7 + [2])))


@provokes
def dynamic_axis_fixed():
    exported(lambda x: x + torch.ones(2, 3, 8, 8), **FREE)


@provokes
def dynamic_shapes_misfit():
    exported(torch.relu, dynamic_shapes={"picture": {0: torch.export.Dim("batch")}})


@provokes
def export_numpy():
    exported(lambda x: torch.from_numpy(np.sin(x.numpy())))


@provokes
def export_unknown_type():
    class Boxes:
        pass

    exported(lambda x: Boxes())


@provokes
def no_fake_kernel():
    exported(bare)


@provokes
def export_guard():
    exported(torch.relu).module()(X[:1])


@provokes
def export_script_module():
    torch.export.export(torch.jit.script(nn.ReLU()), (X,))


@provokes
def break_on_number():
    def pad(x):
        return nn.functional.pad(x, (0, int(x.sum().abs().item()) % 3))

    compiled(pad)


@provokes
def break_on_branch():
    def gate(x):
        if x.mean() > 0:
            return x + 1
        return x

    compiled(gate)


@provokes
def break_on_shape():
    def keep(x):
        return (x + 1).nonzero() + 1

    compiled(keep)


@provokes
def break_on_print():
    def talk(x):
        print("here")
        return x + 1

    compiled(talk)


@provokes
def break_on_skipped_code():
    def stamp(x):
        return x + len(traceback.format_stack()) + os.getpid()

    compiled(stamp)


@provokes
def graph_break():
    def cut(x):
        torch._dynamo.graph_break()
        return x + 1

    compiled(cut)


@provokes
def full_graph():
    def cut(x):
        torch._dynamo.graph_break()
        return x + 1

    compiled(cut, fullgraph=True)


@provokes
def recompiled():
    compiled(lambda x: x + 1, X, X[0])


@provokes
def recompiled_by_freezing():
    step = torch.compile(lambda layer, x: layer(x) + 1, backend="eager")
    torch._logging.set_logs(recompiles=True)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        for _ in range(2):
            step(nn.Linear(3, 3), torch.ones(3))


@provokes
def recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(lambda x: x + 1, X, X[0])


@provokes
def no_cxx():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        compiled(lambda x: x + 1, backend="inductor")


@provokes
def onnx_no_translation():
    to_onnx(torch.linalg.pinv)


@provokes
def onnx_traced_operator():
    to_onnx(torch.linalg.inv, dynamo=False)


@provokes
def onnx_opset_too_old():
    to_onnx(torch.triu, dynamo=False, opset_version=11)


@provokes
def onnx_adaptive_pool():
    to_onnx(nn.AdaptiveAvgPool2d(3), dynamo=False)


@provokes
def onnx_traced_input():
    torch.onnx.export(Of(lambda x: X), (object(),), "model.onnx", dynamo=False)


@provokes
def ort_ir_version():
    in_ort(graph(RELU, version=99))


@provokes
def ort_opset():
    in_ort(graph(RELU, opset=99))


@provokes
def ort_no_kernel():
    in_ort(graph("(int16[2] x) => (int16[2] y) { y = Relu(x) }"))


@provokes
def ort_unregistered():
    in_ort(graph(CUSTOM))


@provokes
def ort_mixed_types():
    in_ort(graph("(float[2] x, double[2] z) => (float[2] y) { y = Add(x, z) }"))


@provokes
def ort_invalid_type():
    in_ort(graph("(bool[2] x) => (bool[2] y) { y = Relu(x) }"))


@provokes
def ort_shape_inference():
    in_ort(graph("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }"))


@provokes
def ort_broadcast():
    in_ort(graph(GRID), input_0=floats((1, 3)))


@provokes
def ort_reshape():
    in_ort(graph("(float[n] x) => (float[2, 2] y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }"), x=floats(6))


@provokes
def ort_input_shape():
    in_ort(graph(RELU), x=floats(3))


@provokes
def ort_input_type():
    in_ort(graph(RELU), x=np.ones(2))


@provokes
def ort_input_name():
    in_ort(graph(RELU), picture=floats(2))


@provokes
def ort_index():
    in_ort(graph("(float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"), x=floats(2), i=np.array([5]))


@provokes
def onnx_damaged():
    import onnxruntime

    onnxruntime.InferenceSession(graph(RELU).SerializeToString()[:-9], providers=["CPUExecutionProvider"])


@provokes
def onnx_weights_missing():
    import onnxruntime

    torch.onnx.export(nn.Conv2d(3, 64, 3).eval(), (X,), "model.onnx", external_data=True, verbose=False)
    Path("model.onnx.data").unlink()
    onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


@provokes
def trt_library_missing():
    import onnxruntime

    onnxruntime.InferenceSession(graph(RELU).SerializeToString(), providers=["TensorrtExecutionProvider"])


@provokes
def tvm_operator():
    in_tvm(graph(CUSTOM))


@provokes
def tvm_int32_limit():
    from torchvision.ops import nms

    from harness.backends.tvm import stock

    to_onnx(lambda x: nms(x[:, :4], x[:, 4], 0.5), torch.rand(6, 5))
    stock.build(stock.imported(onnx.load("model.onnx")), stock.host(1))


@provokes
def tvm_computed_shape():
    text = "{ r = Reshape(x, s)  y = MaxPool<kernel_shape = [2, 2]>(r) }"
    in_tvm(graph(f"(float[64] x, int64[4] s) => (float[a, b, c, d] y) {text}"))


@provokes
def tvm_symbolic_size():
    text = "{ s = Shape(x)  n = Gather(s, first)  y = Unsqueeze(n, axes) }"
    in_tvm(graph(f"(float[a] x) => (int64[1, 1] y) <int64 first = {{0}}, int64[2] axes = {{0, 1}}> {text}"))


@provokes
def tvm_relay_gone():
    from tvm import relay  # noqa: F401


@provokes
def tvm_mixed_types():
    in_tvm(graph("(float[2] x, double[2] z) => (float[4] y) { y = Concat<axis = 0>(x, z) }"))


@provokes
def openvino_operator():
    in_openvino(graph(CUSTOM))


@provokes
def openvino_padding():
    in_openvino(graph('(float[4] x) => (float[6] y) <int64[2] p = {1, 1}> { y = Pad<mode = "wrap">(x, p) }'))


@provokes
def openvino_input_shape():
    in_openvino(graph(RELU), floats(3))


@provokes
def openvino_broadcast():
    in_openvino(graph(GRID), floats((1, 3)))


@provokes
def openvino_device():
    in_openvino(graph(RELU), device="ABACUS")


@provokes
def openvino_dynamic_rank():
    model = graph(RELU)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    in_openvino(model, floats(2))


@provokes
def trt_broadcast():
    in_tensorrt(graph(GRID), (1, 3))


@provokes
def trt_profile_ends():
    pool = "p = MaxPool<kernel_shape = [2], strides = [2]>(input_0)"
    text = f"<float[1, 1, 4] grid = {{0, 1, 2, 3}}> {{ {pool}  y = Add(p, grid) }}"
    in_tensorrt(graph(f"(float[1, 1, n] input_0) => (float[1, 1, m] y) {text}"), (1, 1, 8), (1, 1, 4))


@provokes
def trt_plugin():
    in_tensorrt(graph(CUSTOM))


@provokes
def trt_no_profile():
    import tensorrt_rtx_bindings as trt

    builder = trt.Builder(logger := trt.Logger())
    parser = trt.OnnxParser(network := builder.create_network(0), logger)
    parser.parse(graph(GRID).SerializeToString())
    builder.build_serialized_network(network, builder.create_builder_config())


@provokes
def trt_reshape():
    in_tensorrt(graph("(float[n] input_0) => (float[2, 2] y) <int64[2] s = {2, 2}> { y = Reshape(input_0, s) }"), (6,))


@provokes
def trt_mixed_types():
    in_tensorrt(graph("(float[2] x, float16[2] z) => (float[2] y) { y = Add(x, z) }"))


@provokes
def trt_no_runner():
    from torchvision.ops import nms

    to_onnx(lambda x: nms(x[:, :4], x[:, 4], 0.5), torch.rand(6, 5))
    in_tensorrt(onnx.load("model.onnx"))


@provokes
def coreml_operator():
    in_coreml(exported(torch.linalg.pinv).run_decompositions({}))


@provokes
def coreml_dialect():
    in_coreml(exported(torch.relu))


@provokes
def coreml_rank():
    in_coreml(exported(lambda x: x.reshape(2, 3, 2, 4, 2, 4).transpose(2, 4)).run_decompositions({}))


@provokes
def coreml_slice_assignment():
    import coremltools

    def decode(x):
        y = x.sigmoid()
        y[..., 0:2] = y[..., 0:2] * 2
        return y

    in_coreml(torch.jit.trace(Of(decode), X), inputs=[coremltools.TensorType(shape=X.shape)])


@provokes
def coreml_needs_macos():
    import coremltools

    coremltools.convert(exported(torch.relu).run_decompositions({})).predict({"x": X.numpy()})


@provokes
def torchscript_output():
    torch.jit.trace(Of(lambda x: {"boxes": x}), X)


@provokes
def torchscript_reload():
    module = torch.jit.optimize_for_inference(torch.jit.trace(nn.Conv2d(3, 8, 3).eval(), X))
    torch.jit.save(module, "model.pt")
    torch.jit.load("model.pt")


@provokes
def oto_moved_internals():
    from torch.onnx._globals import GLOBALS  # noqa: F401


@provokes
def crash():
    subprocess.run([sys.executable, "-X", "faulthandler", "-c", "import ctypes; ctypes.string_at(0)"], check=False)


@provokes
def dynamo_dump():
    compiled(Of(nn.Conv2d(3, 3, 1)), backend=lambda graph, _: print(graph) or graph)


@provokes
def out_of_memory():
    torch.empty(1 << 50)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2


@provokes
def onnx_complex():
    to_onnx(lambda x: torch.stft(x, 4, window=torch.ones(4), return_complex=True), torch.ones(16), dynamo=False)


@provokes
def onnx_unknown_size():
    to_onnx(
        lambda x: nn.functional.instance_norm(x),
        dynamo=False,
        input_names=["x"],
        dynamic_axes={"x": {1: "channels"}},
    )


@provokes
def onnx_attribute_not_constant():
    to_onnx(
        lambda x: nn.functional.max_pool2d(x, x.shape[2:]),
        dynamo=False,
        input_names=["x"],
        dynamic_axes={"x": {2: "height"}},
    )


@provokes
def onnx_names_misfit():
    to_onnx(torch.relu, dynamo=False, output_names=["a", "b"])


@provokes
def onnx_fused_attention():
    with torch.no_grad():
        to_onnx(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), X[0], dynamo=False)


@provokes
def onnx_exporter_api():
    torch.onnx.dynamo_export(nn.ReLU(), X)


@provokes
def onnx_removed_api():
    onnx.helper.float32_to_bfloat16(1.0)


@provokes
def onnx_unsorted():
    onnx.checker.check_model(graph("(float[2] x) => (float[2] y) { y = Relu(z)  z = Relu(x) }"))


@provokes
def onnx_dangling_input():
    in_ort(graph("(float[2] x) => (float[2] y) { y = Relu(z) }"))


@provokes
def onnx_duplicate_name():
    onnx.checker.check_model(graph("(float[2] x) => (float[2] y) { y = Relu(x)  y = Abs(x) }"))


@provokes
def onnx_other_opset():
    onnx.checker.check_model(graph("(float[2] x) => (float[1] y) { y = ReduceMean<axes = [0]>(x) }"))


@provokes
def onnx_no_adapter():
    onnx.version_converter.convert_version(graph("(float[2] x) => (float[2] y) { y = Mish(x) }"), 13)


@provokes
def onnx_stale_shape():
    onnx.checker.check_model(graph("(float[2] x) => (float[3] y) { y = Relu(x) }"), full_check=True)


@provokes
def onnx_stale_type():
    in_ort(graph("(int64[2] x) => (float16[2] y) { y = Cast<to = 1>(x) }"))


@provokes
def onnx_checker_old():
    onnx.checker.check_model(graph(RELU, version=99))


@provokes
def ort_input_object():
    in_ort(graph(RELU), x=torch.ones(2))


@provokes
def ort_output_name():
    import onnxruntime

    session = onnxruntime.InferenceSession(graph(RELU).SerializeToString(), providers=["CPUExecutionProvider"])
    session.run(["logits"], {"x": floats(2)})


@provokes
def ort_concat():
    text = "(float[1, a] x, float[1, b] z) => (float[2, a] y) { y = Concat<axis = 0>(x, z) }"
    in_ort(graph(text), x=floats((1, 2)), z=floats((1, 3)))


@provokes
def ort_expand():
    in_ort(graph("(float[n] x) => (float[4] y) <int64[1] s = {4}> { y = Expand(x, s) }"), x=floats(3))


@provokes
def ort_split():
    text = "(float[n] x) => (float[2] y, float[2] z) <int64[2] s = {2, 2}> { y, z = Split(x, s) }"
    in_ort(graph(text), x=floats(6))


@provokes
def trace_constant_with_grad():
    hidden = [nn.Conv2d(3, 3, 1)]
    torch.jit.trace(Of(lambda x: hidden[0](x)), X)


@provokes
def trace_diverged():
    calls = []
    torch.jit.trace(Of(lambda x: calls.append(1) or (x.relu() if len(calls) > 1 else x.abs())), X)


@provokes
def trace_output_type():
    torch.jit.trace(Of(lambda x: (x, 1.5)), X)


@provokes
def trace_input_type():
    torch.jit.trace(Of(lambda x: X), (None,))


@provokes
def trace_compiled():
    torch.jit.trace(Of(torch.compile(lambda x: x + 1, backend="eager")), X)


@provokes
def torchscript_python_call():
    torch.jit.trace(Of(Halve.apply), X).save("model.pt")


@provokes
def torchscript_checkpoint():
    torch.save(nn.ReLU().state_dict(), "model.pt")
    torch.jit.load("model.pt")


@provokes
def script_syntax():
    def total(*tensors):
        return sum(tensors)

    torch.jit.script(total)


@provokes
def script_module_index():
    class Pick(nn.ModuleList):
        def forward(self, x, index: int):
            return self[index](x)

    torch.jit.script(Pick([nn.ReLU()]))


@provokes
def script_attribute():
    class Keeps(nn.Module):
        def forward(self, x):
            return x + self.table

    module = Keeps()
    module.table = floats(2)
    torch.jit.script(module)


@provokes
def checkpoint_damaged():
    torch.save(X, "model.pt")
    Path("model.pt").write_bytes(Path("model.pt").read_bytes()[:-99])
    torch.load("model.pt")


@provokes
def checkpoint_compiled():
    nn.Linear(1, 1).load_state_dict(torch.compile(nn.Linear(1, 1), backend="eager").state_dict())


@provokes
def checkpoint_objects():
    torch.save(nn.ReLU(), "model.pt")
    torch.load("model.pt")


@provokes
def checkpoint_as_model():
    torch.onnx.export(nn.Linear(8, 8).state_dict(), (X,), "model.onnx", dynamo=False)


@provokes
def weights_other_type():
    nn.Conv2d(3, 3, 1)(X.half())


@provokes
def export_not_a_module():
    torch.export.export(torch.relu, (X,))


@provokes
def export_arguments():
    torch.export.export(nn.ReLU(), X)


@provokes
def export_other_structure():
    exported(torch.relu).module()(x=X)


@provokes
def export_train_mode():
    exported(torch.relu).module().eval()


@provokes
def export_input_type():
    exported(lambda x: X + 1, object())


@provokes
def fx_control_flow():
    torch.fx.symbolic_trace(Of(lambda x: x if x.sum() > 0 else -x))


@provokes
def compile_backend_name():
    compiled(torch.relu, backend="abacus")


@provokes
def trt_no_output():
    import tensorrt_rtx_bindings as trt

    builder = trt.Builder(trt.Logger())
    builder.build_serialized_network(builder.create_network(0), builder.create_builder_config())


@provokes
def trt_if_shapes():
    first = "then_branch = a () => (float[2] r) { r = Squeeze(x) }"
    second = "else_branch = b () => (float[1, 2] s) { s = Abs(x) }"
    in_tensorrt(graph(f"(float[1, 2] x, bool c) => (float[] y) {{ y = If<{first}, {second}>(c) }}"))


@provokes
def trt_topk():
    text = "(float[5000] x) => (float[4000] y, int64[4000] i) <int64[1] k = {4000}> { y, i = TopK(x, k) }"
    in_tensorrt(graph(text))


@provokes
def trt_zero_point():
    text = "<float s = {1}, int8 z = {3}> { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    in_tensorrt(graph(f"(float[2] x) => (float[2] y) {text}"))


@provokes
def trt_uint8():
    in_tensorrt(graph("(uint8[2] x) => (uint8[2] y) { y = Add(x, x) }"))


@provokes
def trt_profile_misfit():
    in_tensorrt(graph(GRID), (2, 4))


@provokes
def trt_workspace_api():
    import tensorrt_rtx_bindings as trt

    trt.Builder(trt.Logger()).create_builder_config().max_workspace_size = 1


@provokes
def trt_not_a_plan():
    import tensorrt_rtx_bindings as trt

    trt.Runtime(trt.Logger()).deserialize_cuda_engine(graph(GRID).SerializeToString())


@provokes
def trt_build_api():
    import tensorrt_rtx_bindings as trt

    trt.Builder(trt.Logger()).build_engine()


@provokes
def trt_execute_api():
    import tensorrt_rtx_bindings as trt

    trt.IExecutionContext.__new__(trt.IExecutionContext).execute_async_v2()  # a real one needs a GPU


@provokes
def trt_batch_api():
    import tensorrt_rtx_bindings as trt

    trt.Builder(trt.Logger()).max_batch_size = 1


@provokes
def script_untyped_argument():
    torch.jit.CompilationUnit("def one(x):\n  return x\ndef two(x):\n  return one(2)\n")


@provokes
def ort_no_file():
    import onnxruntime

    onnxruntime.InferenceSession("absent.onnx", providers=["CPUExecutionProvider"])


@provokes
def ort_provider_absent():
    import onnxruntime

    onnxruntime.InferenceSession(graph(RELU).SerializeToString(), providers=["OpenVINOExecutionProvider"])


@provokes
def onnx_attribute_missing():
    onnx.checker.check_model(graph("(float[2] x) => (float[2] y) { y = Cast(x) }"))


@provokes
def onnx_dangling_output():
    onnx.checker.check_model(graph("(float[2] x) => (float[2] y) { z = Relu(x) }"))


@provokes
def ort_topk():
    text = "(float[n] x) => (float[4] y, int64[4] i) <int64[1] k = {4}> { y, i = TopK(x, k) }"
    in_ort(graph(text), x=floats(3))


@provokes
def ort_matmul():
    text = "(float[1, a] x, float[b, 1] z) => (float[1, 1] y) { y = MatMul(x, z) }"
    in_ort(graph(text), x=floats((1, 2)), z=floats((3, 1)))


@provokes
def ort_conv_input_small():
    text = "(float[1, 1, n] x, float[1, 1, 5] w) => (float[1, 1, m] y) { y = Conv(x, w) }"
    in_ort(graph(text), x=floats((1, 1, 2)), w=floats((1, 1, 5)))


@provokes
def input_channels():
    nn.Conv2d(3, 4, 1)(X.permute(0, 2, 3, 1))


@provokes
def checkpoint_other_model():
    nn.Linear(2, 3).load_state_dict(nn.Linear(2, 4).state_dict())


@provokes
def onnx_data_parallel():
    torch.onnx.export(nn.DataParallel(Of(torch.relu)), (X,), "model.onnx", dynamo=False)


@provokes
def export_unhashable_size():
    exported(lambda x: x * {2: 1}.get(x.shape[0], 2), dynamic_shapes=({0: torch.export.Dim.AUTO},))


@provokes
def ort_conv_channels():
    text = "(float[1, c, 2] x, float[1, k, 1] w) => (float[1, 1, 2] y) { y = Conv(x, w) }"
    in_ort(graph(text), x=floats((1, 4, 2)), w=floats((1, 3, 1)))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    for name in sys.argv[2:] or PROVOCATIONS:
        with (folder / f"{name}.log").open("w") as log, tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                PROVOCATIONS[name]()
            except Exception:
                traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
