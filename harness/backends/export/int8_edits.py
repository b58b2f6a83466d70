"""Edit an ONNX graph before or after ONNX Runtime's quantiser, where that has no option for the change."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from harness.backends.export import onnx_models
from harness.backends.export.int8_nodes import Graph

_MAX_INT8 = 127
_ROUND_TRIP = ("DequantizeLinear", "QuantizeLinear")


def _drop_unused(graph: Any) -> None:
    onnx_models.keep_outputs(graph, [value.name for value in graph.output])


def fold_channel_scales(model: Any) -> None:
    """Fold each constant factor or term for a convolution's channels into the convolution's own weights.

    A frozen batch norm is exported as a Mul and an Add. Quantising those would round all channels with one scale.
    """
    if not any(node.op_type == "Conv" for node in model.graph.node):
        return  # Analysing the graph would copy all of its weights.
    graph = Graph(model)
    constants = graph.constants
    readers = Counter(name for node in graph.nodes for name in onnx_models.values_read_by(node))
    readers.update(value.name for value in model.graph.output)
    convolutions = {
        node.output[0]: node
        for node in graph.nodes
        if node.op_type == "Conv" and constants.keys() >= set(node.input[1:])
    }
    folded: dict[str, Any] = {}
    for node in (node for node in graph.nodes if node.op_type in ("Mul", "Add")):
        source, constant = sorted(node.input, key=constants.__contains__)
        if (convolution := convolutions.get(source)) is None or readers[source] > 1 or constant not in constants:
            continue
        weight, *biases = (constants[name] for name in convolution.input[1:])
        shape = constants[constant].shape
        if (1,) * (weight.ndim - len(shape)) + shape != (1, len(weight)) + (1,) * (weight.ndim - 2):
            continue
        values, bias = constants[constant].ravel(), sum(biases, np.zeros(len(weight), weight.dtype))
        if node.op_type == "Mul":
            weight, bias = weight * values.reshape(-1, *[1] * (weight.ndim - 1)), bias * values
        else:
            bias = bias + values
        convolution.input[1:] = names = [f"{convolution.name}/{name}" for name in ("weight", "bias")]
        folded |= zip(names, (weight, bias), strict=True)
        constants |= folded
        convolution.output[0], node.output[0] = node.output[0], f"{node.output[0]}/folded"
        convolutions[convolution.output[0]] = convolution
    if folded:
        model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in folded.items())
        _drop_unused(model.graph)


def _channel_axis(layer: Any) -> int:
    """Return the axis of the layer's weights that holds its output channels."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    return 0 if layer.op_type == "Conv" or is_transposed else 1


def quantise_weights(model: Any, graph: Graph, layers: Iterable[Any]) -> None:
    """Store the weights of these layers in int8 with a scale for each channel, and leave the activations in floats."""
    dequantisers = {}
    for layer in layers:
        weight = graph.constants.get(layer.input[1])
        if weight is None or weight.ndim < 2 or (layer.op_type == "MatMul" and weight.ndim > 2):
            continue
        axis = _channel_axis(layer)
        if (name := f"{layer.input[1]}/int8/{axis}") not in dequantisers:
            others = tuple(other for other in range(weight.ndim) if other != axis)
            scales = np.maximum(np.abs(weight).max(others, keepdims=True), np.finfo(weight.dtype).tiny) / _MAX_INT8
            tensors = {f"{name}/values": np.rint(weight / scales).astype(np.int8), f"{name}/scales": scales.ravel()}
            model.graph.initializer.extend(numpy_helper.from_array(values, key) for key, values in tensors.items())
            dequantisers[name] = onnx.helper.make_node("DequantizeLinear", list(tensors), [name], name, axis=axis)
        layer.input[1] = name
    for node in dequantisers.values():
        model.graph.node.insert(0, node)
    _drop_unused(model.graph)


def feed_in_floats(file: Path, inputs: Mapping[str, Sequence[int]]) -> None:
    """Bypass the Q and DQ nodes before some inputs. `inputs` has their positions, by the name of their node."""
    model = onnx.load(file, load_external_data=False)
    producers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        for position in inputs.get(node.name, ()):
            dequantise = producers.get(node.input[position])
            quantise = producers.get(dequantise.input[0]) if dequantise else None
            if dequantise and quantise and (dequantise.op_type, quantise.op_type) == _ROUND_TRIP:
                node.input[position] = quantise.input[0]
    _drop_unused(model.graph)
    onnx.save(model, file)
