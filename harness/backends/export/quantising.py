"""An ONNX file to one that computes in int8, by ONNX Runtime's quantiser."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.backends.export.graph import feed_of

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("Gemm", "MatMul")
_RECURRENT = ("LSTM", "GRU", "RNN")
_HEAVY = (*_CONVOLUTIONS, *_PRODUCTS)
# What lies between two convolutions goes along, or a runtime would convert to floats and back at each.
_BETWEEN = ("Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "Resize", "MaxPool", "GlobalAveragePool")
_BOUNDED = ("Softmax", "Shape")  # whatever they are given, their results hold no mask's value
_MASK_SIZE = 1e3  # a constant this large would leave the values beside it no steps at all


class _Graph:
    def __init__(self, model: Any) -> None:
        import onnx

        self.nodes: list[Any] = list(model.graph.node)
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        tensors |= {
            node.output[0]: node.attribute[0].t
            for node in self.nodes
            if node.op_type == "Constant" and node.attribute[0].name == "value"
        }
        self.constants = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
        self._fixed = set(self.constants)
        for node in self.nodes:
            if self._fixed.issuperset(filter(None, node.input)):
                self._fixed.update(node.output)

    def has_weights(self, node: Any) -> bool:
        """Unlike a product of two activations, as in attention."""
        return node.op_type in _CONVOLUTIONS or (node.op_type in _PRODUCTS and not self._fixed.isdisjoint(node.input))

    def _weights_in(self, kinds: Sequence[str]) -> int:
        names = {name for node in self.nodes if node.op_type in kinds for name in node.input}
        return sum(math.prod(self.constants[name].shape) for name in names & self.constants.keys())

    def _attends(self) -> bool:
        return any(node.op_type in ("MatMul", "Attention") and not self.has_weights(node) for node in self.nodes)

    def with_outliers(self) -> list[str]:
        """The names of the narrowing products of a transformer, each of which ends a feed-forward block.

        A few of their inputs are hundreds of times the usual size, which would leave the others hardly a step.
        """
        products = [node for node in self.nodes if node.op_type == "MatMul" and node.input[1] in self.constants]
        shapes = {node.name: self.constants[node.input[1]].shape for node in products}
        narrowing = [name for name, shape in shapes.items() if shape[0] >= 2 * shape[-1]]
        return narrowing if self._attends() and len(narrowing) < len(products) else []

    def suits_fixed_ranges(self) -> bool:
        """Convolutional networks do. The activations of transformers and RNNs vary too much from input to input."""
        sequential = self._attends() or any(node.op_type in _RECURRENT for node in self.nodes)
        return self._weights_in(_CONVOLUTIONS) > (self._weights_in([*_PRODUCTS, *_RECURRENT]) if sequential else 0)

    def _is_masking(self, name: str) -> bool:
        values = self.constants.get(name)
        return values is not None and values.dtype.kind == "f" and np.abs(values).max(initial=0) >= _MASK_SIZE

    def activations(self) -> list[Any]:
        """The layers, and the nodes that see only their results and ordinary constants, and so no mask."""
        plain = {name for name in self.constants if not self._is_masking(name)} | {""}
        found = []
        for node in self.nodes:
            if self.has_weights(node) or node.op_type in _BOUNDED or plain.issuperset(node.input):
                plain.update(name for name in node.output if not self._is_masking(name))
                if self.has_weights(node) or node.op_type in _BETWEEN:
                    found.append(node)
        return found

    def residual_sums(self) -> dict[str, int]:
        """Return each sum of a convolution's result and an earlier activation, with the place of that result."""
        made_at = {name: index for index, node in enumerate(self.nodes) for name in node.output}
        found = {}
        for node in self.nodes:
            if node.op_type == "Add" and self._fixed.isdisjoint(node.input):
                latest = max(node.input, key=lambda name: made_at.get(name, -1))
                if latest in made_at and self.nodes[made_at[latest]].op_type in _CONVOLUTIONS:
                    found[node.name] = list(node.input).index(latest)
        return found

    def leading_to_a_layer(self) -> set[str]:
        """The nodes' names. The last layers, and the box decoding after them, are not among those."""
        needed: set[str] = set()
        found = set()
        for node in reversed(self.nodes):
            if has_build_shape := not needed.isdisjoint(node.output):
                found.add(node.name)
            if has_build_shape or self.has_weights(node):
                needed.update(node.input)
        return found


def saturates(device: str) -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, which overflow unless the weights keep to 7."""
    features = torch.cpu.get_capabilities()
    return (
        device == "cpu"
        and features["architecture"] == "x86_64"
        and not (features["avx512_vnni"] or features["avx_vnni"])
    )


def _dynamically(model: Any, graph: _Graph, target: Path) -> None:
    """The weights are int8, and each call finds the range of its own activations."""
    from onnxruntime import quantization

    del model.graph.value_info[:]  # the quantiser transposes weights in place, and their old shapes would contradict it
    quantization.quantize_dynamic(
        model,
        target,
        op_types_to_quantize=["MatMul", "LSTM"],  # it turns each Gemm into a MatMul first
        nodes_to_exclude=graph.with_outliers(),
        per_channel=True,
        reduce_range=saturates("cpu"),
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=True,  # one ONNX file holds 2 GB at most
    )


def _feed_sums_in_floats(file: Path, sums: dict[str, int]) -> None:
    """Bypass the Q and DQ nodes between each convolution and its residual sum, so that TensorRT can fuse the two."""
    import onnx

    model = onnx.load(file, load_external_data=False)
    nodes = model.graph.node
    maker = {name: node for node in nodes for name in node.output}
    for node in (node for node in nodes if node.name in sums):
        if (dequantise := maker[node.input[sums[node.name]]]).op_type == "DequantizeLinear":
            node.input[sums[node.name]] = maker[dequantise.input[0]].input[0]
    for kind in ("DequantizeLinear", "QuantizeLinear"):
        read = {name for node in nodes for name in node.input} | {value.name for value in model.graph.output}
        bypassed = {node.output[0] for node in nodes if node.op_type == kind} - read
        for index in reversed([index for index, node in enumerate(nodes) if node.output[0] in bypassed]):
            del nodes[index]
    onnx.save(model, file)


def _statically(model: Any, graph: _Graph, target: Path, calls: Iterable[Sequence[torch.Tensor]], device: str) -> None:
    """Q and DQ nodes, with the ranges that the activations have in `calls`.

    TensorRT reads only signed activations around zero, and biases as floats. It fuses a layer with what follows only
    if the layer's result is not quantised. So for a GPU, only the inputs of layers and the residual branches are.
    """
    from onnxruntime import quantization

    inner = graph.leading_to_a_layer()
    chosen = [node for node in graph.activations() if node.name in inner]
    if not any(map(graph.has_weights, chosen)):
        chosen = list(filter(graph.has_weights, graph.nodes))
    on_gpu = device == "cuda"
    sums = graph.residual_sums() if on_gpu else {}
    if on_gpu:
        chosen = [node for node in chosen if graph.has_weights(node) or node.name in sums]
    used, feeds = {value.name for value in model.graph.input}, map(feed_of, calls)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            feed = next(feeds, None)
            if feed is None:
                return None
            return {name: values for name, values in feed.items() if name in used}

    kinds = [*_HEAVY, "Add"] if on_gpu else [*_HEAVY, *_BETWEEN]
    quantization.quantize_static(
        model,
        target,
        Reader(),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=kinds,
        nodes_to_quantize=[node.name for node in chosen],
        per_channel=True,
        reduce_range=saturates(device),
        activation_type=quantization.QuantType.QInt8 if on_gpu else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": on_gpu,
            "QuantizeBias": not on_gpu,
            "OpTypesToExcludeOutputQuantization": kinds if on_gpu else [],
        },
    )
    if sums:
        _feed_sums_in_floats(target, sums)


def quantise(
    source: Path, target: Path, calls: Iterable[Sequence[torch.Tensor]], device: str, dynamic_int8: bool = False
) -> None:
    """With `dynamic_int8`, the runtime has kernels that find ranges in each call. The others read Q and DQ nodes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx

    model = onnx.load(source)
    for number, node in enumerate(model.graph.node):  # the quantiser picks nodes by name, which they may lack or share
        node.name = f"{node.name or node.op_type}.{number}"
    graph = _Graph(model)
    dynamic = dynamic_int8 and not graph.suits_fixed_ranges()
    if not any(graph.has_weights(node) or (dynamic and node.op_type == "LSTM") for node in graph.nodes):
        raise ValueError("it has no convolution or linear layer, so int8 would change nothing")
    if dynamic:
        _dynamically(model, graph, target)
    else:
        _statically(model, graph, target, calls, device)
