"""Layers that a reduced precision ruins are found by measuring, and are kept in fp32 by real builds."""

import copy
import random
from collections import Counter
from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends import registry
from harness.backends.export import files, quantising
from harness.backends.export.graph import feed_of
from harness.backends.onnxruntime import runtime
from harness.core.mix import Mix
from harness.core.tuning import Attempt, Candidate
from harness.models import mixed_precision
from harness.tuning.float_layers import Ranking
from harness.verify import layer_harm

ALLOWED = 0.15  # the RMS error over the outputs' standard deviation


def settings_of(precision, mix=Mix()):  # noqa: B008
    return Settings(device="cpu", threads=1, precision=precision, mix=mix)


@torch.no_grad()
def drawn(seed, precision):
    """Return a workload with a planted layer, that layer's path, and batches of inputs."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    width, depth, is_convolutional = draw.choice([16, 24, 32]), draw.randint(6, 9), seed % 2
    layers = [
        nn.Conv2d(width, width, 3, padding=1) if is_convolutional else nn.Linear(width, width) for _ in range(depth)
    ]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    position = draw.randint(1, depth - 2)
    before, planted = layers[position - 1 : position + 1]
    if precision == "int8":  # The layer ignores a channel of its input that is far larger than the others.
        channel = draw.randrange(width)
        before.bias[channel], planted.weight[:, channel] = draw.uniform(1e3, 5e3), 0
    else:
        planted.weight *= (factor := draw.uniform(5e4, 1e5))
        layers[position + 1].weight /= factor
    model = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU(inplace=True))))[:-1].eval()
    batches = torch.randn(6, 8, width, *[4, 4] * is_convolutional)
    return Workload(module=model, inputs=(batches[0],)), str(2 * position), [[batch] for batch in batches]


def quantised(folder, calls, mix, device="cpu"):
    """Quantise the export in `folder`, and return the file's path."""
    (target := folder / f"int8-{len(list(folder.iterdir()))}").mkdir()
    source = files.path_of("onnx", folder)
    quantising.quantise(source, target / "model.onnx", calls, device, False, mix.inside([files.INNER]))
    return target / "model.onnx"


def in_onnxruntime(file):
    session = runtime.library().InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, feed_of([batch]))[0])


def in_half(workload, mix, precision="fp16"):
    tail = replace(mixed_precision.tail_of(workload), products=mixed_precision.products_of(workload))
    return mixed_precision.at_precision(copy.deepcopy(workload), settings_of(precision, mix), tail).module


@torch.no_grad()
def error_of(run, workload, batch):
    expected = workload.module(batch)
    return float((run(batch) - expected).square().mean().sqrt() / (expected - expected.mean(0)).std())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_planted_layer_is_found_with_at_most_two_others_in_nine_of_ten_drawn_models(precision, tmp_path):
    def finds(seed):
        workload, planted, (*calls, (judged,)) = drawn(seed, precision)
        (folder := tmp_path / str(seed)).mkdir()
        if precision == "int8":
            files.write(workload, "onnx", folder)

        def attempt(candidate):
            mix = candidate.mix
            run = in_onnxruntime(quantised(folder, calls, mix)) if precision == "int8" else in_half(workload, mix)
            error = error_of(run, workload, judged)
            figures = {"error": error if error < 1e9 else None, "error_budget": ALLOWED, "ms": 1 + len(mix.keep_float)}
            return Attempt(candidate=candidate, step="search", status="ok" if error < ALLOWED else "wrong", **figures)

        plain = attempt(Candidate("any", precision))
        assert not plain.is_ok
        layers = layer_harm.measure(workload, calls, settings_of(precision))
        best = Ranking(layers, plain, fp32_ms=1 + len(layers)).search(attempt, limit_ms=len(layers))
        return best is not None and best.candidate.mix.keeps(planted) and len(best.candidate.mix.keep_float) <= 3

    assert sum(map(finds, range(10))) >= 9


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_layers_harm_is_the_square_of_what_its_error_does_to_the_output(precision):
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.quiet = nn.Linear(8, 8)
            self.loud = copy.deepcopy(self.quiet)

        def forward(self, features):
            return self.quiet(features) + 3 * self.loud(features)

    calls = [[batch] for batch in torch.randn(4, 2, 8)]
    layers = layer_harm.measure(Workload(module=Twins(), inputs=tuple(calls[0])), calls, settings_of(precision))
    assert {layer.module: layer.harm for layer in layers} == pytest.approx({"loud": 0.9, "quiet": 0.1}, abs=1e-3)


def test_a_detectors_harm_is_that_in_its_boxes():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.found, self.background = nn.Linear(8, 5), nn.Linear(8, 5)

        def forward(self, features):
            return torch.cat([self.found(features), 100 * self.background(features)])

    def postprocess(rows):
        return [{"boxes": rows[:1, :4], "scores": rows[:1, 4], "labels": torch.zeros(1)}]

    def in_numpy(rows):
        return postprocess(torch.from_numpy(rows.numpy()))

    calls = [[batch] for batch in torch.randn(4, 1, 8)]
    for step, worst in ((postprocess, "found"), (in_numpy, "background")):
        workload = Workload(module=Detector(), inputs=tuple(calls[0]), postprocess=step)
        assert layer_harm.measure(workload, calls, settings_of("int8"), is_detector=True)[0].module == worst


def test_without_gradients_a_layer_is_ranked_by_its_own_error():
    workload, planted, calls = drawn(1, "int8")
    workload.module.register_forward_hook(lambda _, __, output: output.detach())
    assert layer_harm.measure(workload, calls, settings_of("int8"))[0].module == planted


class Attention(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.first, self.query, self.key, self.value, self.last = (nn.Linear(16, 16) for _ in range(5))
        self.gain = gain

    def forward(self, tokens):
        tokens = self.first(tokens)
        scores = (self.gain * self.query(tokens)) @ (self.gain * self.key(tokens)).mT / self.gain**2
        return self.last(scores.softmax(-1) @ self.value(tokens))


def test_attention_that_overflows_between_its_layers_is_found_and_mended():
    torch.manual_seed(0)
    workload = Workload(module=Attention(gain=1000).eval(), inputs=(tokens := torch.randn(4, 6, 16),))
    layers = layer_harm.measure(workload, [[tokens]], settings_of("fp16"))
    assert {layer.module for layer in layers if layer.overflows} == {"query", "key"}
    assert not error_of(in_half(workload, Mix()), workload, tokens) < ALLOWED
    assert error_of(in_half(workload, Mix(keep_float=("query", "key"))), workload, tokens) < 0.01


@pytest.mark.parametrize("kept", ["first", "query", "value", "last"])
def test_any_one_layer_of_attention_can_be_kept(kept):
    torch.manual_seed(0)
    workload = Workload(module=Attention(gain=1).eval(), inputs=(tokens := torch.randn(4, 6, 16),))
    module = in_half(workload, Mix(keep_float=(kept,)))
    in_fp32 = {name for name, weight in module.network.named_parameters() if weight.dtype == torch.float32}
    assert in_fp32 == {f"{kept}.weight", f"{kept}.bias"}
    assert error_of(module, workload, tokens) < 0.01


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    workload, planted, calls = drawn(1, "int8")
    files.write(workload, "onnx", folder := tmp_path_factory.mktemp("export"))
    return workload, planted, calls, folder


def float_weights(file):
    graph = onnx.load(file).graph
    return [tensor.name for tensor in graph.initializer if len(tensor.dims) > 1 and tensor.data_type == tensor.FLOAT]


@pytest.mark.parametrize("mix", [Mix(), Mix("layers"), Mix("layers", "mean"), Mix("weights")], ids=str)
def test_each_method_builds_rightly_with_a_kept_layer(exported, mix, tmp_path):
    workload, planted, calls, folder = exported
    file = quantised(folder, calls, mix := replace(mix, keep_float=(planted,)))
    assert f"module.{planted}.weight" in float_weights(file) and len(float_weights(file)) <= 2
    assert error_of(in_onnxruntime(file), workload, calls[0][0]) < ALLOWED
    for name in ("onnxruntime", "openvino"):
        registry.create(name).build(file, settings_of("int8", mix), tmp_path)


def test_keeping_nothing_of_the_graph_or_all_of_it_is_an_error(exported):
    workload, _, calls, folder = exported
    with pytest.raises(ValueError, match="no operator of the exported graph"):
        quantised(folder, calls, Mix(keep_float=("unused",)))
    with pytest.raises(ValueError, match="names every layer"):
        quantised(folder, calls, Mix(keep_float=tuple(dict(workload.module.named_children()))))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_tensorrt_builds_the_mix_that_is_in_the_exported_graph(exported, precision, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    workload, planted, calls, folder = exported
    mix = Mix(keep_float=(planted,))
    if precision == "int8":
        file = quantised(folder, calls, mix, "cuda")
    else:
        files.write(replace(workload, module=in_half(workload, mix)), "onnx", tmp_path)
        file = files.path_of("onnx", tmp_path)
    assert any(name.endswith(f".{planted}.weight") for name in float_weights(file)) and len(float_weights(file)) <= 2
    registry.create("tensorrt:build").build(file, settings_of(precision, mix), tmp_path)
    assert (tmp_path / "model.engine").stat().st_size


def test_a_method_that_quantises_nothing_is_refused(tmp_path):
    workload, _, calls = drawn(1, "int8")
    files.write(workload, "onnx", tmp_path)
    with pytest.raises(ValueError, match="the dynamic method quantised none of its layers"):
        quantised(tmp_path, calls, Mix(int8_method="dynamic"))


def test_torchao_keeps_a_layer_too(tmp_path):
    torch_quantising = pytest.importorskip("harness.backends.export.torch_quantising")
    workload, planted, calls = drawn(0, "int8")
    files.write(workload, "exported", tmp_path)
    errors = []
    for kept in ((), (planted,)):
        mix = Mix(keep_float=kept).inside([files.INNER])
        torch_quantising.quantise(tmp_path / "model.pt2", tmp_path / "int8.pt2", calls, mix)
        module = torch.export.load(tmp_path / "int8.pt2").module()
        errors.append(error_of(lambda batch, module=module: module(batch)[0], workload, calls[0][0]))
    assert errors[1] < ALLOWED < errors[0]


def test_a_frozen_batch_norm_is_folded_before_it_could_be_rounded(tmp_path):
    from torchvision.ops import FrozenBatchNorm2d

    torch.manual_seed(0)
    convolution, norm = nn.Conv2d(4, 8, 3, bias=False), FrozenBatchNorm2d(8)
    scales = torch.logspace(-2, 2, 8)
    convolution.weight.data *= scales.view(-1, 1, 1, 1)
    norm.running_var, norm.bias = scales**2, torch.rand(8)
    model = nn.Sequential(convolution, norm, nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    files.write(workload := Workload(module=model, inputs=(images := torch.randn(8, 4, 6, 6),)), "onnx", tmp_path)
    file = quantised(tmp_path, [[images]], Mix())
    assert Counter(node.op_type for node in onnx.load(file).graph.node).keys().isdisjoint({"Mul", "Add"})
    assert error_of(in_onnxruntime(file), workload, images) < 0.03
