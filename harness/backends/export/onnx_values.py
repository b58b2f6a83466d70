"""Evaluate an ONNX file one node at a time, so that nothing is fused and every value is seen."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

Values = dict[str, Any]  # a graph's values by name; each is an array, or a list of arrays for an ONNX sequence


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the names of the values that a node reads, including the outer values that its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        defined = {value.name for value in (*graph.input, *graph.initializer)}
        defined |= {name for inner in graph.node for name in inner.output}
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in defined]
    return list(dict.fromkeys(names))


def declared(name: str, value: Any, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    """Return the declaration of a graph's input or output with the type of `value`, and by default with its shape."""
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape if shape is None else shape)


def like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """Return a model that holds `graph`, with the opsets and functions of `model`."""
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4), functions=model.functions
    )


def _in_onnx_runtime(model: onnx.ModelProto, feed: Values) -> list[Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return list(session.run(None, feed))


def _in_python(model: onnx.ModelProto, feed: Values) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    results = ReferenceEvaluator(model).run(None, feed)
    return [result if isinstance(result, list) else np.asarray(result) for result in results]


def evaluate(model: onnx.ModelProto, inputs: Values, independent: bool) -> tuple[Values, int | None]:
    """Evaluate the nodes in order, and return all values with the position of the first node that failed, or None.

    Each node runs in ONNX Runtime, and if that fails in ONNX's reference evaluator, which is slow. With `independent`,
    the reference evaluator goes first, so that the values depend on ONNX Runtime as little as possible.
    """
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
    evaluators = (_in_python, _in_onnx_runtime) if independent else (_in_onnx_runtime, _in_python)
    for position, node in enumerate(model.graph.node):
        feed = {name: values[name] for name in reads(node)}
        output_names = [name for name in node.output if name]
        for evaluator in evaluators:
            try:
                graph_inputs = [declared(*item) for item in feed.items()]
                graph_outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
                graph = helper.make_graph([node], "node", graph_inputs, graph_outputs)
                values |= zip(output_names, evaluator(like(model, graph), feed), strict=True)
                break
            except Exception:
                continue
        else:
            return values, position
    return values, None
