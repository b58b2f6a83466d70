"""An ONNX file to a Relax module, with rewrites of what TVM's importer cannot take."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper

from harness.backends.tvm import recurrent, stock

_EXPAND = "TVM's importer cannot expand a tensor of a free size, so torchderby wrote that as a broadcast."


def _shapes(model: Any) -> dict[str, list[int]]:
    """Those that are known. A free size is 0."""
    graph = model.graph
    if not graph.value_info:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    kinds = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return {name: [side.dim_value for side in kind.shape.dim] for name, kind in kinds.items() if kind.HasField("shape")}


def _broadcast(expand: Any, shape: Any) -> list[Any]:
    data, everywhere = expand.input[0], f"{expand.output[0]}.everywhere"
    truths = numpy_helper.from_array(np.ones(numpy_helper.to_array(shape), bool))
    constant = helper.make_node("Constant", [], [everywhere], value=truths)
    return [constant, helper.make_node("Where", [everywhere, data, data], expand.output)]


def rewrite(model: Any) -> list[str]:
    """Change the model, and return a sentence on each kind of change."""
    graph = model.graph
    if not any(node.op_type in ("Expand", *recurrent.GATES) for node in graph.node):
        return []
    opset = next(one.version for one in model.opset_import if one.domain in ("", "ai.onnx"))
    shapes, constants = _shapes(model), {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
    nodes, notes = [], []
    for node in graph.node:
        shape = shapes.get(node.input[0], []) if node.input else []
        if node.op_type == "Expand" and 0 in shape and node.input[1] in constants:
            nodes += _broadcast(node, constants[node.input[1]])
            notes.append(_EXPAND)
        elif node.op_type in recurrent.GATES and shape and (steps := recurrent.unrolled(node, shape[0], opset)):
            nodes += steps
            notes.append(f"TVM's importer has no {node.op_type}, so torchderby unrolled its steps.")
        else:
            nodes.append(node)
    if notes:
        del graph.node[:]
        graph.node.extend(nodes)
    return list(dict.fromkeys(notes))


def imported(file: Path) -> tuple[tvm.IRModule, list[str]]:
    """The module, and a sentence on each rewrite that it needed."""
    model = onnx.load(file)
    notes = rewrite(model)
    return stock.imported(model), notes
