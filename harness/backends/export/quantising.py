"""Quantise an ONNX file to int8 with ONNX Runtime's quantiser.

A "layer" here is a convolution, or a matrix product with constant weights.
"""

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
# The operators between convolutions are quantised too, or a runtime would convert to floats and back around each.
_BETWEEN = ("Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "Resize", "MaxPool", "GlobalAveragePool")
_BOUNDED = ("Softmax", "Shape")  # operators whose results stay small even if their input holds a mask's huge values
# A constant of this magnitude is taken to be a mask. An int8 range that covered it would round all other values to 0.
_MASK_SIZE = 1e3


class _Graph:
    """Analyses an ONNX graph to decide which nodes to quantise, and how."""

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
        self._fixed = set(self.constants)  # the names of the values that depend only on constants
        for node in self.nodes:
            if self._fixed.issuperset(filter(None, node.input)):
                self._fixed.update(node.output)

    def has_weights(self, node: Any) -> bool:
        """Return whether the node is a layer. A product of two activations, as in attention, is not a layer."""
        return node.op_type in _CONVOLUTIONS or (node.op_type in _PRODUCTS and not self._fixed.isdisjoint(node.input))

    def _weights_in(self, op_types: Sequence[str]) -> int:
        """Return the number of weights that the nodes of these types read."""
        names = {name for node in self.nodes if node.op_type in op_types for name in node.input}
        return sum(math.prod(self.constants[name].shape) for name in names & self.constants.keys())

    def _attends(self) -> bool:
        return any(node.op_type in ("MatMul", "Attention") and not self.has_weights(node) for node in self.nodes)

    def with_outliers(self) -> list[str]:
        """Return the names of the products that end a transformer's feed-forward blocks, which must stay in floats.

        Such a product at least halves the width. A few of its inputs are hundreds of times larger than the rest, so an
        int8 range that covered them would round most of the rest to 0.
        """
        products = [node for node in self.nodes if node.op_type == "MatMul" and node.input[1] in self.constants]
        shapes = {node.name: self.constants[node.input[1]].shape for node in products}
        narrowing = [name for name, shape in shapes.items() if shape[0] >= 2 * shape[-1]]
        return narrowing if self._attends() and len(narrowing) < len(products) else []

    def suits_fixed_ranges(self) -> bool:
        """Return whether the model suits static quantisation, which it does if it is mainly convolutional.

        The activations of transformers and RNNs vary too much from input to input for calibrated ranges.
        """
        sequential = self._attends() or any(node.op_type in _RECURRENT for node in self.nodes)
        return self._weights_in(_CONVOLUTIONS) > (self._weights_in([*_PRODUCTS, *_RECURRENT]) if sequential else 0)

    def _is_masking(self, name: str) -> bool:
        values = self.constants.get(name)
        return values is not None and values.dtype.kind == "f" and np.abs(values).max(initial=0) >= _MASK_SIZE

    def activations(self) -> list[Any]:
        """Return the nodes whose activations can be quantised: the layers, and `_BETWEEN` nodes that see no mask.

        A node sees no mask if its inputs derive only from ordinary constants, layers and `_BOUNDED` operators.
        """
        unmasked = {name for name in self.constants if not self._is_masking(name)} | {""}
        quantisable = []
        for node in self.nodes:
            if self.has_weights(node) or node.op_type in _BOUNDED or unmasked.issuperset(node.input):
                unmasked.update(name for name in node.output if not self._is_masking(name))
                if self.has_weights(node) or node.op_type in _BETWEEN:
                    quantisable.append(node)
        return quantisable

    def residual_sums(self) -> dict[str, int]:
        """Find the Add nodes that sum a convolution's result and an earlier activation.

        Returns a map from each such node's name to the index of the convolution's result among the node's inputs.
        """
        producer_index = {name: index for index, node in enumerate(self.nodes) for name in node.output}
        sums = {}
        for node in self.nodes:
            if node.op_type == "Add" and self._fixed.isdisjoint(node.input):
                latest = max(node.input, key=lambda name: producer_index.get(name, -1))
                if latest in producer_index and self.nodes[producer_index[latest]].op_type in _CONVOLUTIONS:
                    sums[node.name] = list(node.input).index(latest)
        return sums

    def leading_to_a_layer(self) -> set[str]:
        """Return the names of the nodes whose results reach a layer. That omits the last layers and box decoding."""
        needed: set[str] = set()
        names = set()
        for node in reversed(self.nodes):
            if reaches_layer := not needed.isdisjoint(node.output):
                names.add(node.name)
            if reaches_layer or self.has_weights(node):
                needed.update(node.input)
        return names


def saturates(device: str) -> bool:
    """Return whether int8 kernels can overflow on this device, so that the weights must be limited to 7 bits.

    An x86 CPU without VNNI adds pairs of products in 16 bits, which overflow with 8-bit weights.
    """
    features = torch.cpu.get_capabilities()
    return (
        device == "cpu"
        and features["architecture"] == "x86_64"
        and not (features["avx512_vnni"] or features["avx_vnni"])
    )


def _quantise_dynamically(model: Any, graph: _Graph, target: Path) -> None:
    """Write a model whose weights are int8, and which measures the range of its activations in every call."""
    from onnxruntime import quantization

    # The quantiser transposes weights in place, which would contradict their recorded shapes.
    del model.graph.value_info[:]
    quantization.quantize_dynamic(
        model,
        target,
        op_types_to_quantize=["MatMul", "LSTM"],  # The quantiser first turns each Gemm into a MatMul.
        nodes_to_exclude=graph.with_outliers(),
        per_channel=True,
        reduce_range=saturates("cpu"),
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=True,  # An ONNX file holds at most 2 GB.
    )


def _feed_sums_in_floats(file: Path, sums: dict[str, int]) -> None:
    """Bypass the Q and DQ nodes between each convolution and its residual sum, so that TensorRT can fuse the two."""
    import onnx

    model = onnx.load(file, load_external_data=False)
    nodes = model.graph.node
    producers = {name: node for node in nodes for name in node.output}
    for node in (node for node in nodes if node.name in sums):
        if (dequantise := producers[node.input[sums[node.name]]]).op_type == "DequantizeLinear":
            node.input[sums[node.name]] = producers[dequantise.input[0]].input[0]
    for op_type in ("DequantizeLinear", "QuantizeLinear"):
        used = {name for node in nodes for name in node.input} | {value.name for value in model.graph.output}
        bypassed = {node.output[0] for node in nodes if node.op_type == op_type} - used
        for index in reversed([index for index, node in enumerate(nodes) if node.output[0] in bypassed]):
            del nodes[index]
    onnx.save(model, file)


def _quantise_statically(
    model: Any, graph: _Graph, target: Path, calls: Iterable[Sequence[torch.Tensor]], device: str
) -> None:
    """Write a model with QuantizeLinear (Q) and DequantizeLinear (DQ) nodes, calibrated on `calls`.

    A model for a GPU follows TensorRT's rules. Activations are signed and symmetric, and biases stay in floats. Only
    the inputs of layers and the residual branches are quantised, because TensorRT fuses a layer with the operators
    after it only if the layer's result is not quantised.
    """
    from onnxruntime import quantization

    before_a_layer = graph.leading_to_a_layer()
    chosen = [node for node in graph.activations() if node.name in before_a_layer]
    if not any(map(graph.has_weights, chosen)):
        chosen = list(filter(graph.has_weights, graph.nodes))
    on_gpu = device == "cuda"
    sums = graph.residual_sums() if on_gpu else {}
    if on_gpu:
        chosen = [node for node in chosen if graph.has_weights(node) or node.name in sums]
    input_names = {value.name for value in model.graph.input}
    feeds = map(feed_of, calls)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            feed = next(feeds, None)
            if feed is None:
                return None
            return {name: values for name, values in feed.items() if name in input_names}

    op_types = [*_HEAVY, "Add"] if on_gpu else [*_HEAVY, *_BETWEEN]
    quantization.quantize_static(
        model,
        target,
        Reader(),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=op_types,
        nodes_to_quantize=[node.name for node in chosen],
        per_channel=True,
        reduce_range=saturates(device),
        activation_type=quantization.QuantType.QInt8 if on_gpu else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": on_gpu,
            "QuantizeBias": not on_gpu,
            "OpTypesToExcludeOutputQuantization": op_types if on_gpu else [],
        },
    )
    if sums:
        _feed_sums_in_floats(target, sums)


def quantise(
    source: Path, target: Path, calls: Iterable[Sequence[torch.Tensor]], device: str, dynamic_int8: bool = False
) -> None:
    """Write an int8 version of the ONNX file `source` to `target`.

    Quantisation is static, calibrated on `calls`, unless the model does not suit fixed ranges and `dynamic_int8` says
    that the runtime has kernels for dynamic quantisation.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx

    model = onnx.load(source)
    # The quantiser selects nodes by name, so every node needs a unique name.
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}.{number}"
    graph = _Graph(model)
    dynamic = dynamic_int8 and not graph.suits_fixed_ranges()
    if not any(graph.has_weights(node) or (dynamic and node.op_type == "LSTM") for node in graph.nodes):
        raise ValueError("it has no convolution or linear layer, so int8 would change nothing")
    if dynamic:
        _quantise_dynamically(model, graph, target)
    else:
        _quantise_statically(model, graph, target, calls, device)
