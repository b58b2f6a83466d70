"""Quantise a `torch.export` archive to int8 with torchao's x86 quantiser, by the same rules as `quantising`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Graph, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, x86_inductor_quantizer

from harness.backends.export.quantising import saturates
from harness.core.mix import STATIC, Mix

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv1d.default, _aten.conv2d.default)
_LAYERS = (*_CONVOLUTIONS, _aten.linear.default)
_LAYER_CLASSES = {_aten.conv2d.default: torch.nn.Conv2d, _aten.linear.default: torch.nn.Linear}
_PRODUCTS = (_aten.matmul.default, _aten.bmm.default, _aten.scaled_dot_product_attention.default)
_RECURRENT = (_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input)


@dataclass
class _InFloats(QuantizationAnnotation):  # type: ignore[misc]
    """Marks a node as already annotated, so that the x86 quantiser leaves it in floats."""

    _annotated: bool = True
    _is_output_of_quantized_pattern: bool = False


def _weight_shape(layer: Node) -> Sequence[int]:
    shape: Sequence[int] = layer.all_input_nodes[1].meta["val"].shape
    return shape


def _suits_fixed_ranges(graph: Graph, layers: list[Node]) -> bool:
    """Return whether the model suits static quantisation, which it does if it is mainly convolutional.

    The activations of transformers and RNNs vary too much from input to input for calibrated ranges.
    """
    sequential = any(node.target in (*_PRODUCTS, *_RECURRENT) for node in graph.nodes)
    sizes = {layer: math.prod(_weight_shape(layer)) for layer in layers}
    convolving = sum(size for layer, size in sizes.items() if layer.target in _CONVOLUTIONS)
    return convolving > (sum(sizes.values()) - convolving if sequential else 0)


def _leading_to_a_layer(graph: Graph) -> set[Node]:
    """Return the nodes whose results reach a convolution or a linear layer."""
    upstream: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in upstream or node.target in _LAYERS:
            upstream.update(node.all_input_nodes)
    return upstream


def _kept_in_floats(graph: Graph, layers: list[Node], static: bool) -> set[Node]:
    """Return the nodes that must not be quantised.

    Products of two activations always stay in floats. Static quantisation also keeps the last layers and the nodes
    after them, and dynamic quantisation keeps the layers that end a transformer's feed-forward blocks. Those further
    nodes are quantised after all if no layer would be left to quantise.
    """
    products = {node for node in graph.nodes if node.target in _PRODUCTS}
    if static:
        kept = set(graph.nodes) - _leading_to_a_layer(graph)
    else:
        kept = {layer for layer in layers if products and _weight_shape(layer)[1] >= 2 * _weight_shape(layer)[0]}
    return products if kept.issuperset(layers) else products | kept


def _module_of(node: Node) -> str | None:
    """Return the path of the innermost module that the node belongs to."""
    return next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), None)


def _record_sources(graph: Graph) -> None:
    """Record the class of `torch.nn` that each node stands for, since the quantiser finds its layers by that class.

    `torch.export` does not record it. Each node gets a name of its own, because the quantiser takes all nodes of one
    name for a single layer, and so fails on a module that is called twice.
    """
    for node in (node for node in graph.nodes if node.op == "call_function"):
        _, innermost = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
        package, _, name = innermost.rpartition(".")
        source = getattr(torch.nn, name, None) if package.startswith("torch.nn.") else None
        if node.target in _LAYER_CLASSES and node.all_input_nodes[1].op == "get_attr":
            source = _LAYER_CLASSES[node.target]  # The model may have a subclass, or call the function itself.
        node.meta["source_fn_stack"] = [(node.name, source)] if source else None


def _is_quantised(layer: Node) -> bool:
    return getattr(layer.all_input_nodes[1].target, "namespace", None) == "quantized_decomposed"


@torch.no_grad()
def quantise(source: Path, target: Path, calls: Iterable[Sequence[torch.Tensor]], mix: Mix) -> None:
    """Write an int8 version of the archive `source` to `target`. Static quantisation is calibrated on `calls`."""
    program = torch.export.load(source)
    module = program.module()
    example = program.example_inputs[0]
    layers = [node for node in module.graph.nodes if node.target in _LAYERS]
    if not layers:
        raise ValueError("it has no convolution or linear layer, so int8 would change nothing")
    static = mix.int8_method == STATIC if mix.int8_method else _suits_fixed_ranges(module.graph, layers)
    kept = {node for node in module.graph.nodes if mix.keeps(_module_of(node))}
    mix.require_effect(keeps_any=bool(kept), keeps_all=kept.issuperset(layers))
    for node in kept | _kept_in_floats(module.graph, layers, static):
        node.meta["quantization_annotation"] = _InFloats()
    _record_sources(module.graph)
    config = x86_inductor_quantizer.get_default_x86_inductor_quantization_config(
        is_dynamic=not static, reduce_range=saturates("cpu")
    )
    observed = prepare_pt2e(module, x86_inductor_quantizer.X86InductorQuantizer().set_global(config))
    for tensors in calls if static else [example]:
        observed(*(tensor.contiguous().clone() for tensor in tensors))
    converted = convert_pt2e(observed)
    if not any(_is_quantised(node) for node in converted.graph.nodes if node.target in _LAYERS):
        raise ValueError("torchao quantised none of its layers, so the build would still compute in fp32")
    torch.export.save(torch.export.export(converted, example), target)
