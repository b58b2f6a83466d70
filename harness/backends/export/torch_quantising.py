"""A `torch.export` archive to one that computes in int8, by torchao for x86 and by the rules of `quantising`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Graph, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, x86_inductor_quantizer

from harness.backends.export.quantising import saturates

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv1d.default, _aten.conv2d.default)
_LAYERS = (*_CONVOLUTIONS, _aten.linear.default)
_PRODUCTS = (_aten.matmul.default, _aten.bmm.default, _aten.scaled_dot_product_attention.default)
_RECURRENT = (_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input)


@dataclass
class _InFloats(QuantizationAnnotation):  # type: ignore[misc]
    """Marks a node as done, so that the quantiser for x86 passes over it."""

    _annotated: bool = True
    _is_output_of_quantized_pattern: bool = False


def _weights(layer: Node) -> Sequence[int]:
    shape: Sequence[int] = layer.all_input_nodes[1].meta["val"].shape
    return shape


def _suits_fixed_ranges(graph: Graph, layers: list[Node]) -> bool:
    """Convolutional networks do. The activations of transformers and RNNs vary too much from input to input."""
    sequential = any(node.target in (*_PRODUCTS, *_RECURRENT) for node in graph.nodes)
    sizes = {layer: math.prod(_weights(layer)) for layer in layers}
    convolving = sum(size for layer, size in sizes.items() if layer.target in _CONVOLUTIONS)
    return convolving > (sum(sizes.values()) - convolving if sequential else 0)


def _leading_to_a_layer(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in found or node.target in _LAYERS:
            found.update(node.all_input_nodes)
    return found


def _kept_in_floats(graph: Graph, layers: list[Node], static: bool) -> set[Node]:
    """Products of two activations; and the last layers, or in a transformer those that end a feed-forward block."""
    products = {node for node in graph.nodes if node.target in _PRODUCTS}
    if static:
        kept = set(graph.nodes) - _leading_to_a_layer(graph)
    else:
        kept = {layer for layer in layers if products and _weights(layer)[1] >= 2 * _weights(layer)[0]}
    return products if kept.issuperset(layers) else products | kept


def _name_each_call(graph: Graph) -> None:
    """The quantiser takes all nodes of one module for one layer, and fails if that module is called twice."""
    for node in graph.nodes:
        if stack := node.meta.get("nn_module_stack"):
            key, (_, kind) = list(stack.items())[-1]
            node.meta["nn_module_stack"] = {**stack, key: (node.name, kind)}


@torch.no_grad()
def quantise(source: Path, target: Path, calls: Iterable[Sequence[torch.Tensor]]) -> None:
    program = torch.export.load(source)
    module, example = program.module(), program.example_inputs[0]
    layers = [node for node in module.graph.nodes if node.target in _LAYERS]
    if not layers:
        raise ValueError("it has no convolution or linear layer, so int8 would change nothing")
    static = _suits_fixed_ranges(module.graph, layers)
    for node in _kept_in_floats(module.graph, layers, static):
        node.meta["quantization_annotation"] = _InFloats()
    _name_each_call(module.graph)
    recipe = x86_inductor_quantizer.get_default_x86_inductor_quantization_config(
        is_dynamic=not static, reduce_range=saturates("cpu")
    )
    observed = prepare_pt2e(module, x86_inductor_quantizer.X86InductorQuantizer().set_global(recipe))
    for tensors in calls if static else [example]:
        observed(*(tensor.contiguous().clone() for tensor in tensors))
    torch.export.save(torch.export.export(convert_pt2e(observed), example), target)
