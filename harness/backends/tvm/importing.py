"""An ONNX file to a Relax module, with rewrites of what TVM's importer cannot take."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper

from harness.backends.tvm import recurrent, stock

_MOST_BOXES = 2**20  # that NMS keeps of one class, where the number of candidates depends on the data
_AVERAGING = ("InstanceNormalization", "GroupNormalization", "LayerNormalization", "ReduceMean", "GlobalAveragePool")


class _Rewriter:
    """Each rule gives the nodes that stand for one, and why; or no nodes, if that one can stay."""

    def __init__(self, model: Any) -> None:
        graph = model.graph if model.graph.value_info else onnx.shape_inference.infer_shapes(model).graph
        self._types = {one.name: one.type.tensor_type for one in (*graph.input, *graph.value_info, *graph.output)}
        self._opset = next(one.version for one in model.opset_import if one.domain in ("", "ai.onnx"))
        written = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value")
        self._constants = {node.output[0]: node.attribute[0].t for node in written}
        self._constants |= {tensor.name: tensor for tensor in graph.initializer}

    def _shape(self, name: str) -> list[int]:
        """With 0 for a free size."""
        return [side.dim_value for side in self._types[name].shape.dim] if name in self._types else []

    def _element_type(self, name: str) -> int | None:
        if name in self._constants:
            return int(self._constants[name].data_type)
        return int(self._types[name].elem_type) if name in self._types else None

    def expand(self, node: Any) -> tuple[list[Any], str]:
        (data, shape), everywhere, nodes = node.input, f"{node.output[0]}.everywhere", []
        if 0 in self._shape(data) and shape in self._constants:
            truths = numpy_helper.from_array(np.ones(numpy_helper.to_array(self._constants[shape]), bool))
            nodes.append(helper.make_node("Constant", [], [everywhere], value=truths))
            nodes.append(helper.make_node("Where", [everywhere, data, data], node.output))
        return nodes, "TVM's importer cannot expand a tensor of a free size, so torchderby wrote that as a broadcast."

    def equal(self, node: Any) -> tuple[list[Any], str]:
        differ, nodes = f"{node.output[0]}.differ", []
        if any(self._element_type(name) == onnx.TensorProto.BOOL for name in node.input):
            nodes = [helper.make_node("Xor", node.input, [differ]), helper.make_node("Not", [differ], node.output)]
        return nodes, "TVM cannot compare booleans, so torchderby wrote that with Xor."

    def unlimited_nms(self, node: Any) -> tuple[list[Any], str]:
        """The exporter writes "any number of boxes" as the largest 64-bit number."""
        *_, candidates = self._shape(node.input[1]) or [0]
        note = "TVM sets memory aside for as many boxes as NMS may keep, so torchderby gave it a finite limit."
        limit = self._constants.get(node.input[2]) if len(node.input) > 2 else None
        if limit is None or (most := numpy_helper.to_array(limit)).max() < 2**31:
            return [], note
        limited, lowered = copy.deepcopy(node), numpy_helper.from_array(np.full_like(most, candidates or _MOST_BOXES))
        limited.input[2] = f"{node.output[0]}.limit"
        return [helper.make_node("Constant", [], [limited.input[2]], value=lowered), limited], note

    def average_in_fp32(self, node: Any) -> tuple[list[Any], str]:
        """TVM would add the values up in fp16, and divide by a count that fp16 may not hold."""
        note = "TVM takes means in fp16, which overflows, so torchderby computes norms and means in fp32."
        half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
        if self._element_type(node.input[0]) != half or len(node.output) > 1:
            return [], note
        widened, casts = copy.deepcopy(node), []
        for place, name in enumerate(node.input):
            if self._element_type(name) == half:
                widened.input[place] = f"{node.output[0]}.fp32_input_{place}"
                casts.append(helper.make_node("Cast", [name], [widened.input[place]], to=single))
        widened.output[0] = f"{node.output[0]}.fp32"
        return [*casts, widened, helper.make_node("Cast", widened.output, node.output, to=half)], note

    def unroll(self, node: Any) -> tuple[list[Any], str]:
        length, *_ = self._shape(node.input[0]) or [0]
        note = f"TVM's importer has no {node.op_type}, so torchderby unrolled its steps."
        return recurrent.unrolled(node, length, self._opset), note


_RULES = {"Expand": _Rewriter.expand, "Equal": _Rewriter.equal, "NonMaxSuppression": _Rewriter.unlimited_nms}
_RULES |= dict.fromkeys(recurrent.GATES, _Rewriter.unroll)
_RULES |= dict.fromkeys(_AVERAGING, _Rewriter.average_in_fp32)


def rewrite(model: Any) -> list[str]:
    """Change the model, and return a sentence on each kind of change."""
    if not any(node.op_type in _RULES for node in model.graph.node):
        return []
    rewriter, nodes, notes = _Rewriter(model), [], []
    for node in model.graph.node:
        others, note = _RULES[node.op_type](rewriter, node) if node.op_type in _RULES else ([], "")
        nodes += others or [node]
        if others and note not in notes:
            notes.append(note)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return notes


def imported(file: Path) -> tuple[tvm.IRModule, list[str]]:
    """The module, and a sentence on each rewrite that it needed."""
    model = onnx.load(file)
    notes = rewrite(model)
    return stock.imported(model), notes
