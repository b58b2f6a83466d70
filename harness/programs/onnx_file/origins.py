"""Find what each output of an ONNX graph is computed from, by following the graph's nodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import onnx

from harness.backends.export import onnx_models
from harness.verify.reference.origins import Origin

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
# These operators turn floats into integers or booleans.
_DISCRETE = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"}
_DISCRETE |= {"NonZero", "NonMaxSuppression"}


def of_outputs(graph: Any, varied: Collection[int], is_float: Sequence[bool]) -> list[Origin]:
    """Return the origin of each of the graph's outputs. `is_float` says which of them hold floats.

    Only the inputs at the `varied` positions count as inputs.
    """
    origins = {
        tensor.name: Origin(weights=frozenset([tensor.name]))
        for tensor in graph.initializer
        if tensor.data_type in _FLOATS and tensor.dims
    }
    inputs = onnx_models.inputs_of(graph)
    for value in (inputs[position] for position in varied):
        origins[value.name] = Origin(from_inputs=True, is_discrete=value.type.tensor_type.elem_type not in _FLOATS)
    for node in graph.node:
        if node.op_type not in onnx_models.READ_SHAPE_ONLY:
            operands = [origins[name] for name in onnx_models.values_read_by(node) if name in origins]
            origins |= dict.fromkeys(node.output, Origin.of_result(operands, is_float=node.op_type not in _DISCRETE))
    of_values = (origins.get(value.name, Origin()) for value in graph.output)
    return [
        origin if holds_floats else replace(origin, is_discrete=True)
        for origin, holds_floats in zip(of_values, is_float, strict=True)
    ]
