"""An ONNX file to one with int8 Q and DQ nodes, by ONNX Runtime's quantiser."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.export.graph import input_name

_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# What lies between two convolutions goes along, or a runtime would convert to floats and back at each.
_BETWEEN = ("Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "Resize", "MaxPool", "GlobalAveragePool")


def _inner(nodes: Sequence[Any]) -> list[Any]:
    """The nodes that lead to a heavy one. The last layers, and the box decoding after them, are not among those."""
    needed: set[str] = set()
    found = []
    for node in reversed(nodes):
        if leads := not needed.isdisjoint(node.output):
            found.append(node)
        if leads or node.op_type in _HEAVY:
            needed.update(node.input)
    return found


def _saturates(device: str) -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, which overflow unless the weights keep to 7."""
    able = torch.cpu.get_capabilities()
    return device == "cpu" and able["architecture"] == "x86_64" and not (able["avx512_vnni"] or able["avx_vnni"])


def quantise(source: Path, target: Path, calls: Iterable[Sequence[torch.Tensor]], device: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    for number, node in enumerate(model.graph.node):  # the quantiser picks nodes by name, which they may lack or share
        node.name = f"{node.name or node.op_type}.{number}"
    chosen = _inner(model.graph.node)
    if not any(node.op_type in _HEAVY for node in chosen):
        chosen = [node for node in model.graph.node if node.op_type in _HEAVY]
    if not chosen:
        raise ValueError("it has no convolution or matrix product, so int8 would change nothing")
    used = {value.name for value in model.graph.input}
    feeds = ({input_name(index): one.numpy() for index, one in enumerate(tensors)} for tensors in calls)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            feed = next(feeds, None)
            return feed and {name: values for name, values in feed.items() if name in used}

    on_gpu = device == "cuda"  # TensorRT reads only signed activations around zero, and biases as floats
    quantization.quantize_static(
        model,
        target,
        Reader(),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=[*_HEAVY, *_BETWEEN],
        nodes_to_quantize=[node.name for node in chosen],
        per_channel=True,
        reduce_range=_saturates(device),
        activation_type=quantization.QuantType.QInt8 if on_gpu else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        extra_options={"ActivationSymmetric": on_gpu, "QuantizeBias": not on_gpu},
    )
