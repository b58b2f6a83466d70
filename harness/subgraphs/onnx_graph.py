"""Write subgraphs of an ONNX file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from harness.backends.export import locations, onnx_values
from harness.backends.export.graph import feed_of, input_name
from harness.backends.export.onnx_values import declared, reads
from harness.core.diagnosis import Part
from harness.subgraphs import subgraph_files
from harness.subgraphs.subgraph_files import Calls

_MAX_LISTED_VALUES = 8  # A node's description lists the values of each constant input that has at most this many.


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Rename the nodes' inputs according to `names`, and remove the nodes' metadata, in nested graphs too."""
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.ClearField("metadata_props")  # the metadata and the doc string contain the user's file paths
        node.ClearField("doc_string")
        for inner in onnx_values.subgraphs(node):
            _rename(inner, names)


def _setting(attribute: onnx.AttributeProto) -> object:
    """Return an attribute's value for a node's description, or "..." if the value is a tensor or a graph."""
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value if isinstance(value, int | float | list) else "..."


class OnnxFile:
    """An ONNX model with all its intermediate values for each call.

    The parts that a subgraph can be made of are the nodes other than Constant nodes, up to the first node that cannot
    be evaluated. A *position* is an index into all nodes, and a *part* is an index into those parts.
    """

    def __init__(self, path: Path, calls: Calls, wrappers: list[str], independent: bool) -> None:
        self._model = model = onnx.load(path)
        feeds = map(feed_of, calls)
        evaluated = [onnx_values.evaluate(model, feed, independent) for feed in feeds]
        self._calls = [values for values, _ in evaluated]
        self._failed_position = min((position for _, position in evaluated if position is not None), default=None)
        self._nodes = list(model.graph.node)
        self._origins = locations.onnx_locations(model.graph, wrappers)
        self._producer = {name: position for position, node in enumerate(self._nodes) for name in node.output}
        weights = {tensor.name for tensor in model.graph.initializer}
        # The names of the values that depend on the model's inputs.
        self._varying = {value.name for value in model.graph.input} - weights
        for node in self._nodes:
            if self._varying.intersection(reads(node)):
                self._varying.update(node.output)
        reachable = self._nodes if self._failed_position is None else self._nodes[: self._failed_position + 1]
        self._parts = [position for position, node in enumerate(reachable) if node.op_type != "Constant"]

    def __len__(self) -> int:
        return len(self._parts)

    @property
    def failed_part(self) -> int | None:
        """Return the index of the part that no evaluator could run, or None if the whole file was evaluated."""
        return None if self._failed_position is None else len(self) - 1

    def outputs(self) -> list[Any]:
        """Return the model's outputs for the last call."""
        return [self._calls[-1][output.name] for output in self._model.graph.output]

    def _values_used(self, position: int) -> set[str]:
        """Return the names of the values that the node at this position reads or writes."""
        return {*reads(self._nodes[position]), *self._nodes[position].output}

    def _positions(self, parts: Sequence[int]) -> list[int]:
        """Return the positions of the nodes that a subgraph of these parts needs.

        A sequence of tensors cannot be an input or an output of a subgraph. If a node reads or writes a sequence, all
        other nodes that use the sequence are therefore included too.
        """
        values = self._calls[-1]
        positions = {self._parts[part] for part in parts}
        previous_count = 0
        while previous_count != len(positions):
            previous_count = len(positions)
            names = {name for position in positions for name in self._values_used(position)}
            sequences = {name for name in names if isinstance(values.get(name), list)}
            positions |= {position for position in self._parts if sequences & self._values_used(position)}
        return sorted(positions)

    def _describe(self, position: int) -> Part:
        """Describe a node. Its small constant inputs are listed with its attributes, by their ONNX names."""
        node = self._nodes[position]
        values = self._calls[-1]
        roles = [f"input{index}" for index in range(len(node.input))]
        with suppress(onnx.defs.SchemaError):
            roles = [parameter.name for parameter in onnx.defs.get_schema(node.op_type, node.domain).inputs] + roles
        settings = {attribute.name: _setting(attribute) for attribute in node.attribute}
        tensors = []
        for role, name in zip(roles, node.input, strict=False):
            if isinstance(value := values.get(name), np.ndarray):
                if name in self._varying or value.size > _MAX_LISTED_VALUES or value.ndim > 1:
                    tensors.append(value)
                else:
                    settings[role] = f"[{', '.join(map(str, value.flat))}]"
        return Part(node.op_type, subgraph_files.signature(node.op_type, settings, tensors), *self._origins[position])

    def _input(self, name: str, alias: str) -> onnx.ValueInfoProto:
        """Declare the value `name` as an input called `alias`. An axis whose size differs between calls is symbolic."""
        sizes_by_axis = zip(*(values[name].shape for values in self._calls), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else f"n{'_'.join(map(str, sizes))}" for sizes in sizes_by_axis]
        return declared(alias, self._calls[-1][name], shape)

    def _output(self, name: str) -> onnx.ValueInfoProto:
        """Declare the value `name` as an output. If it could not be evaluated, use the file's own declaration."""
        if (value := next((values[name] for values in self._calls if name in values), None)) is not None:
            return declared(name, value, [None] * value.ndim)
        declarations = (
            info for info in (*self._model.graph.value_info, *self._model.graph.output) if info.name == name
        )
        return next(declarations, onnx.ValueInfoProto(name=name))

    def write(self, parts: Sequence[int], folder: Path, error_budget: float | None) -> list[Part]:
        """Write these parts to `folder` as an ONNX file with its inputs, and return the descriptions of its nodes.

        If there is an `error_budget`, the expected outputs are written too.
        """
        positions = self._positions(parts)
        values = self._calls[-1]
        nodes = [self._nodes[position] for position in positions]
        produced = [name for node in nodes for name in node.output if name]
        read_inside = dict.fromkeys(name for node in nodes for name in reads(node))
        other_nodes = (self._nodes[position] for position in set(range(len(self._nodes))) - set(positions))
        read_outside = {name for node in other_nodes for name in reads(node)}
        read_outside |= {output.name for output in self._model.graph.output}
        # A value from outside the subgraph becomes an input if it depends on the model's inputs, and else a weight.
        external = [name for name in read_inside if self._producer.get(name) not in positions]
        inputs = [name for name in external if name in self._varying]
        input_aliases = {name: input_name(index) for index, name in enumerate(inputs)}
        outputs = [name for name in produced if name in read_outside] or produced[-1:]
        graph = helper.make_graph(
            nodes,
            "subgraph",
            [self._input(name, alias) for name, alias in input_aliases.items()],
            [self._output(name) for name in outputs],
            [numpy_helper.from_array(values[name], name) for name in external if name not in input_aliases],
        )
        _rename(graph, input_aliases)
        onnx.save(onnx_values.like(self._model, graph), folder / subgraph_files.ONNX)
        subgraph_files.save_inputs(folder, [[torch.tensor(call[name]) for name in inputs] for call in self._calls])
        if error_budget is not None and all(name in values for name in outputs):
            subgraph_files.save_expected(folder, [values[name] for name in outputs], [error_budget] * len(outputs))
        return [self._describe(position) for position in positions]
