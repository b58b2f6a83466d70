"""Quantise an ONNX file to int8 with ONNX Runtime's quantiser."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.backends.export import locations
from harness.backends.export.graph import feed_of
from harness.backends.export.int8_nodes import BETWEEN, CONVOLUTIONS, PRODUCTS, Graph
from harness.core.mix import DYNAMIC, LAYERS, MEAN, STATIC, WEIGHTS, Mix

Calls = Iterable[Sequence[torch.Tensor]]  # the input tensors of each call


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


def _quantise_dynamically(model: Any, target: Path, kept: Collection[str]) -> None:
    """Write a model whose weights are int8, and which measures the range of its activations in every call."""
    from onnxruntime import quantization

    # The quantiser transposes weights in place, which would contradict their recorded shapes.
    del model.graph.value_info[:]
    quantization.quantize_dynamic(
        model,
        target,
        # The quantiser first turns each Gemm into a MatMul, and adds that word to its name.
        op_types_to_quantize=["MatMul", "LSTM"],
        nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],
        per_channel=True,
        reduce_range=saturates("cpu"),
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=True,  # An ONNX file holds at most 2 GB.
    )


def _with_fixed_ranges(graph: Graph, method: str) -> list[Any]:
    """Return the nodes that a static method quantises if nothing is kept. The last layers stay in floats."""
    before_a_layer = graph.leading_to_a_layer()
    chosen = [node for node in graph.activations() if node.name in before_a_layer]
    if not any(map(graph.has_weights, chosen)):
        return list(filter(graph.has_weights, graph.nodes))
    if method == LAYERS:
        convolutional = graph.after_convolutions()
        return [node for node in chosen if graph.has_weights(node) or node.name in convolutional]
    return chosen


def _quantise_statically(
    model: Any, graph: Graph, target: Path, calls: Calls, device: str, mix: Mix, kept: set[str], ranges: Path | None
) -> None:
    """Write a model with QuantizeLinear (Q) and DequantizeLinear (DQ) nodes, calibrated on `calls`.

    A model for a GPU follows TensorRT's rules. Activations are signed and symmetric, and biases stay in floats. Only
    the inputs of layers and the residual branches are quantised, because TensorRT fuses a layer with the operators
    after it only if the layer's result is not quantised.
    """
    from onnxruntime import quantization

    from harness.backends.export import int8_edits

    in_floats = graph.with_feeders(kept)
    chosen = [node for node in _with_fixed_ranges(graph, mix.int8_method or STATIC) if node.name not in in_floats]
    mix.require_effect(keeps_any=True, keeps_all=not any(map(graph.has_weights, chosen)))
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

    op_types = [*CONVOLUTIONS, *PRODUCTS, *(["Add"] if on_gpu else BETWEEN)]
    with_float_results = op_types if on_gpu else list(PRODUCTS) if mix.int8_method == LAYERS else []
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
        calibration_cache_path=ranges,
        extra_options={
            "ActivationSymmetric": on_gpu,
            "CalibMovingAverage": mix.calibration == MEAN,
            "QuantizeBias": not on_gpu,
            "OpTypesToExcludeOutputQuantization": with_float_results,
        },
    )
    unrounded: dict[str, Sequence[int]] = {name: [position] for name, position in sums.items()}
    unrounded |= {node.name: range(len(node.input)) for node in graph.nodes if node.name in in_floats}
    if unrounded:
        int8_edits.feed_in_floats(target, unrounded)


def quantise(
    source: Path, target: Path, calls: Calls, device: str, dynamic_int8: bool, mix: Mix, ranges: Path | None = None
) -> None:
    """Write an int8 version of the ONNX file `source` to `target`. The mix names modules as the export does.

    Unless the mix has a method, quantisation is static, or dynamic if the model does not suit fixed ranges and
    `dynamic_int8` says that the runtime has kernels for that. Static quantisation takes its ranges from the file
    `ranges` if that exists, and otherwise measures them on `calls` and writes that file.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx

    from harness.backends.export import int8_edits

    model = onnx.load(source)
    origins = locations.onnx_locations(model.graph, []) if mix.keep_float else []
    # The quantiser selects nodes by name, so every node needs a unique name.
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}.{number}"
    kept = {node.name for node, (module, _) in zip(model.graph.node, origins, strict=False) if mix.keeps(module)}
    int8_edits.fold_channel_scales(model)
    graph = Graph(model)
    method = mix.int8_method or (DYNAMIC if dynamic_int8 and not graph.suits_fixed_ranges() else STATIC)
    layers = [node for node in graph.nodes if graph.has_weights(node) or (method, node.op_type) == (DYNAMIC, "LSTM")]
    if not layers:
        raise ValueError("it has no convolution or linear layer, so int8 would change nothing")
    mix.require_effect(keeps_any=bool(kept), keeps_all=all(layer.name in kept for layer in layers))
    if method == DYNAMIC:
        _quantise_dynamically(model, target, kept if mix.int8_method else {*kept, *graph.with_outliers()})
    elif method == WEIGHTS:
        int8_edits.quantise_weights(model, graph, [layer for layer in layers if layer.name not in kept])
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")
    else:
        _quantise_statically(model, graph, target, calls, device, mix, kept, ranges)
    weights = onnx.load(target, load_external_data=False).graph.initializer
    if not any(weight.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8) for weight in weights):
        raise ValueError(f"the {method} method quantised none of its layers, so the build would still compute in fp32")
