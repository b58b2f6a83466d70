"""Unroll ONNX's LSTM, GRU and RNN nodes into their time steps, because TVM's importer supports none of the three."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

_MAX_STEPS = 512  # longest sequence to unroll; the build time grows with the number of steps
_MIN_OPSET = 15  # oldest opset that has every operator in the form that this module emits
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}  # number of gates, by operator
_SUPPORTED_ATTRIBUTES = {"hidden_size", "direction", "linear_before_reset"}
_DEFAULT_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}


class _Layer:
    """A builder for the ONNX nodes that replace a recurrent node.

    The methods take and return the names of ONNX values. As in ONNX, an empty name means that a value is absent.
    """

    def __init__(self, node: Any) -> None:
        self._node = node
        self._op_type = node.op_type
        self._attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        # ONNX orders the inputs X, W, R, B, sequence_lens, initial_h, initial_c, P. Trailing inputs may be omitted.
        self._inputs = [*node.input, *[""] * (8 - len(node.input))]
        direction = self._attributes.get("direction", b"forward")
        self._backwards = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}[direction]
        self._hidden_size: int = self._attributes["hidden_size"]
        self._constants: dict[str, str] = {}
        self.nodes: list[Any] = []

    def is_supported(self) -> bool:
        """Return whether the node avoids per-sequence lengths, peepholes, clipping and other non-default options."""
        activations = _DEFAULT_ACTIVATIONS[self._op_type] * len(self._backwards)
        extra_attributes = {
            name: value for name, value in self._attributes.items() if name not in _SUPPORTED_ATTRIBUTES and value
        }
        return not (self._inputs[4] or self._inputs[7]) and extra_attributes in ({}, {"activations": activations})

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        name = f"{next(filter(None, self._node.output))}.unrolled.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _integers(self, values: int | Sequence[int]) -> str:
        """Return the name of an int64 constant, reusing an earlier constant with the same values."""
        if (key := repr(values)) not in self._constants:
            self._constants[key] = self._op("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))
        return self._constants[key]

    def _slice_gates(self, value: str, first: int, count: int = 1, axis: int = -1) -> str:
        """Slice `count` gates, starting at gate number `first`, out of a value that holds all gates side by side."""
        bounds = ([first * self._hidden_size], [(first + count) * self._hidden_size], [axis])
        return self._op("Slice", value, *map(self._integers, bounds))

    def _linear(self, value: str, weights: str, bias: str) -> str:
        product = self._op("MatMul", value, weights)
        return self._op("Add", product, bias) if bias else product

    def _lstm(self, projected: str, state: list[str], weights: str, bias: str) -> list[str]:
        """Emit an LSTM step and return the new hidden and cell states. `projected` is the step's input projection."""
        op = self._op
        sums = op("Add", self._linear(state[0], weights, bias), projected)
        input_gate, output_gate, forget_gate = (op("Sigmoid", self._slice_gates(sums, gate)) for gate in range(3))
        cell = op(
            "Add", op("Mul", forget_gate, state[1]), op("Mul", input_gate, op("Tanh", self._slice_gates(sums, 3)))
        )
        return [op("Mul", output_gate, op("Tanh", cell)), cell]

    def _gru(self, projected: str, state: list[str], weights: str, bias: str) -> list[str]:
        """Emit a GRU step and return the new hidden state. `projected` is the step's input projection."""
        op = self._op
        sums = self._linear(state[0], weights, bias)
        update, reset = (
            op("Sigmoid", op("Add", self._slice_gates(sums, gate), self._slice_gates(projected, gate)))
            for gate in range(2)
        )
        if self._attributes.get("linear_before_reset"):
            recurrent_term = op("Mul", reset, self._slice_gates(sums, 2))
        else:
            recurrent_term = self._linear(
                op("Mul", reset, state[0]), self._slice_gates(weights, 2), bias and self._slice_gates(bias, 2)
            )
        candidate = op("Tanh", op("Add", self._slice_gates(projected, 2), recurrent_term))
        return [op("Add", candidate, op("Mul", update, op("Sub", state[0], candidate)))]

    def _rnn(self, projected: str, state: list[str], weights: str, bias: str) -> list[str]:
        """Emit a step of a tanh RNN and return the new hidden state. `projected` is the step's input projection."""
        return [self._op("Tanh", self._op("Add", self._linear(state[0], weights, bias), projected))]

    def _direction(self, direction: int, length: int) -> list[str]:
        """Emit a direction's steps. Return the output sequence and the final states, each with a direction axis."""
        op = self._op
        gates = GATES[self._op_type]
        direction_index = self._integers(direction)
        data = self._inputs[0]
        input_weights, recurrent_weights, bias, _, *state = (
            name and op("Gather", name, direction_index) for name in self._inputs[1:7]
        )
        # B holds the input biases followed by the recurrent biases.
        biases = [bias and self._slice_gates(bias, start, gates) for start in (0, gates)]
        # The inputs of all time steps are projected in a single matrix product.
        projected = self._linear(data, op("Transpose", input_weights), biases[0])
        weights = op("Transpose", recurrent_weights)
        state = [name or self._zeros(projected) for name in state[: 1 + (self._op_type == "LSTM")]]
        step = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[self._op_type]
        outputs = {}
        for time in sorted(range(length), reverse=self._backwards[direction]):
            state = step(op("Gather", projected, self._integers(time)), state, weights, biases[1])
            outputs[time] = op("Unsqueeze", state[0], self._integers([0, 1]))
        sequence = op("Concat", *(outputs[time] for time in range(length)), axis=0)
        return [sequence, *(op("Unsqueeze", name, self._integers([0])) for name in state)]

    def _zeros(self, projected: str) -> str:
        """Return an initial state of zeros. `x < x` is false everywhere and has the right shape for any batch size."""
        one_gate = self._slice_gates(self._op("Gather", projected, self._integers(0)), 0)
        return self._op("CastLike", self._op("Less", one_gate, one_gate), projected)

    def unroll(self, length: int) -> None:
        """Emit `length` steps for each direction, and join the directions into the original node's outputs."""
        directions = [self._direction(direction, length) for direction in range(len(self._backwards))]
        for position, (name, parts) in enumerate(zip(self._node.output, zip(*directions, strict=True), strict=False)):
            if name:
                # The direction is axis 1 of the output sequence, and axis 0 of the final states.
                self.nodes.append(helper.make_node("Concat", parts, [name], axis=0 if position else 1))


def unrolled(node: Any, length: int, opset: int) -> list[Any]:
    """Return the nodes that replace a recurrent node, or an empty list if the node cannot be unrolled.

    A node cannot be unrolled if it has unsupported options, if its opset is too old, or if its sequence is too long or
    has a symbolic length, which is passed as 0.
    """
    layer = _Layer(node)
    if opset >= _MIN_OPSET and 0 < length <= _MAX_STEPS and layer.is_supported():
        layer.unroll(length)
    return layer.nodes
