"""Import an ONNX file as a Relax module, after rewriting the nodes that TVM cannot handle."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper

from harness.backends.tvm import recurrent, stock

# The number of boxes per class that non-maximum suppression (NMS) may keep if the number of candidates is not fixed.
_MAX_BOXES = 2**20
_AVERAGING = ("InstanceNormalization", "GroupNormalization", "LayerNormalization", "ReduceMean", "GlobalAveragePool")


class _Rewriter:
    """The rewrite rules, with the model's shapes, types and constants that they consult.

    Each rule takes a node and returns its replacement nodes and a note that explains the rewrite. An empty list of
    nodes means that the original node stays.
    """

    def __init__(self, model: Any) -> None:
        graph = model.graph if model.graph.value_info else onnx.shape_inference.infer_shapes(model).graph
        self._types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        self._opset = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
        constant_nodes = (
            node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"
        )
        self._constants = {node.output[0]: node.attribute[0].t for node in constant_nodes}
        self._constants |= {tensor.name: tensor for tensor in graph.initializer}

    def _shape(self, name: str) -> list[int]:
        """Return a value's shape, with 0 for each symbolic size. Return an empty list if the shape is unknown."""
        return [dim.dim_value for dim in self._types[name].shape.dim] if name in self._types else []

    def _element_type(self, name: str) -> int | None:
        if name in self._constants:
            return int(self._constants[name].data_type)
        return int(self._types[name].elem_type) if name in self._types else None

    def expand(self, node: Any) -> tuple[list[Any], str]:
        """Replace Expand of a tensor with a symbolic size by `Where(mask, x, x)`, which broadcasts x to the mask."""
        data, shape = node.input
        mask_name = f"{node.output[0]}.everywhere"
        nodes = []
        if 0 in self._shape(data) and shape in self._constants:
            mask = numpy_helper.from_array(np.ones(numpy_helper.to_array(self._constants[shape]), bool))
            nodes.append(helper.make_node("Constant", [], [mask_name], value=mask))
            nodes.append(helper.make_node("Where", [mask_name, data, data], node.output))
        return nodes, "TVM's importer cannot expand a tensor of a free size, so torchderby wrote that as a broadcast."

    def equal(self, node: Any) -> tuple[list[Any], str]:
        """Replace Equal on booleans by `Not(Xor(a, b))`."""
        differ = f"{node.output[0]}.differ"
        nodes = []
        if any(self._element_type(name) == onnx.TensorProto.BOOL for name in node.input):
            nodes = [helper.make_node("Xor", node.input, [differ]), helper.make_node("Not", [differ], node.output)]
        return nodes, "TVM cannot compare booleans, so torchderby wrote that with Xor."

    def limit_nms(self, node: Any) -> tuple[list[Any], str]:
        """Give NonMaxSuppression a finite limit on its boxes. The exporter writes "no limit" as the largest int64."""
        *_, candidates = self._shape(node.input[1]) or [0]
        note = "TVM sets memory aside for as many boxes as NMS may keep, so torchderby gave it a finite limit."
        limit = self._constants.get(node.input[2]) if len(node.input) > 2 else None
        if limit is None or (max_boxes := numpy_helper.to_array(limit)).max() < 2**31:
            return [], note
        limited = copy.deepcopy(node)
        finite_limit = numpy_helper.from_array(np.full_like(max_boxes, candidates or _MAX_BOXES))
        limited.input[2] = f"{node.output[0]}.limit"
        return [helper.make_node("Constant", [], [limited.input[2]], value=finite_limit), limited], note

    def average_in_fp32(self, node: Any) -> tuple[list[Any], str]:
        """Wrap an fp16 norm or mean in casts to and from fp32.

        TVM would otherwise accumulate in fp16, and divide by an element count that may overflow fp16.
        """
        note = "TVM takes means in fp16, which overflows, so torchderby computes norms and means in fp32."
        fp16 = onnx.TensorProto.FLOAT16
        fp32 = onnx.TensorProto.FLOAT
        if self._element_type(node.input[0]) != fp16 or len(node.output) > 1:
            return [], note
        widened = copy.deepcopy(node)
        casts = []
        for position, name in enumerate(node.input):
            if self._element_type(name) == fp16:
                widened.input[position] = f"{node.output[0]}.fp32_input_{position}"
                casts.append(helper.make_node("Cast", [name], [widened.input[position]], to=fp32))
        widened.output[0] = f"{node.output[0]}.fp32"
        return [*casts, widened, helper.make_node("Cast", widened.output, node.output, to=fp16)], note

    def unroll(self, node: Any) -> tuple[list[Any], str]:
        """Replace an LSTM, GRU or RNN node by its time steps."""
        length, *_ = self._shape(node.input[0]) or [0]
        note = f"TVM's importer has no {node.op_type}, so torchderby unrolled its steps."
        return recurrent.unrolled(node, length, self._opset), note


_RULES = {"Expand": _Rewriter.expand, "Equal": _Rewriter.equal, "NonMaxSuppression": _Rewriter.limit_nms}
_RULES |= dict.fromkeys(recurrent.GATES, _Rewriter.unroll)
_RULES |= dict.fromkeys(_AVERAGING, _Rewriter.average_in_fp32)


def rewrite(model: Any) -> list[str]:
    """Apply the rules to the ONNX model in place, and return a note for each type of rewrite that was applied."""
    if not any(node.op_type in _RULES for node in model.graph.node):
        return []
    rewriter = _Rewriter(model)
    nodes = []
    notes = []
    for node in model.graph.node:
        replacements, note = _RULES[node.op_type](rewriter, node) if node.op_type in _RULES else ([], "")
        nodes += replacements or [node]
        if replacements and note not in notes:
            notes.append(note)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return notes


def imported(file: Path) -> tuple[tvm.IRModule, list[str]]:
    """Load, rewrite and import an ONNX file. Return the Relax module and the notes on the rewrites."""
    model = onnx.load(file)
    notes = rewrite(model)
    return stock.imported(model), notes
