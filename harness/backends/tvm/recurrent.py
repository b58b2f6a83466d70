"""ONNX's LSTM, GRU and RNN as their single steps, since TVM's importer has none of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

_MOST_STEPS = 512  # the time that a build takes grows with them
_FIRST_OPSET = 15  # with every operator in the form that is written here
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_UNDERSTOOD = {"hidden_size", "direction", "linear_before_reset"}
_USUAL_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}


class _Layer:
    """Writes the nodes that stand for one recurrent node. Values go by their names, and an absent one is empty."""

    def __init__(self, node: Any) -> None:
        self._node, self._kind = node, node.op_type
        self._attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        self._inputs = [*node.input, *[""] * (8 - len(node.input))]
        direction = self._attributes.get("direction", b"forward")
        self._backwards = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}[direction]
        self._size: int = self._attributes["hidden_size"]
        self._constants: dict[str, str] = {}
        self.nodes: list[Any] = []

    def is_plain(self) -> bool:
        """Without lengths for each sequence, peepholes, clipping, or unusual activations."""
        activations = _USUAL_ACTIVATIONS[self._kind] * len(self._backwards)
        others = {name: value for name, value in self._attributes.items() if name not in _UNDERSTOOD and value}
        return not (self._inputs[4] or self._inputs[7]) and others in ({}, {"activations": activations})

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{next(filter(None, self._node.output))}.unrolled.{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def _integers(self, values: int | Sequence[int]) -> str:
        if (key := repr(values)) not in self._constants:
            self._constants[key] = self._op("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))
        return self._constants[key]

    def _part(self, value: str, first: int, count: int = 1, axis: int = -1) -> str:
        """So many gates' share of the value."""
        bounds = ([first * self._size], [(first + count) * self._size], [axis])
        return self._op("Slice", value, *map(self._integers, bounds))

    def _linear(self, value: str, weights: str, bias: str) -> str:
        product = self._op("MatMul", value, weights)
        return self._op("Add", product, bias) if bias else product

    def _lstm(self, given: str, state: list[str], weights: str, bias: str) -> list[str]:
        op, sums = self._op, self._op("Add", self._linear(state[0], weights, bias), given)
        admit, show, keep = (op("Sigmoid", self._part(sums, gate)) for gate in range(3))
        cell = op("Add", op("Mul", keep, state[1]), op("Mul", admit, op("Tanh", self._part(sums, 3))))
        return [op("Mul", show, op("Tanh", cell)), cell]

    def _gru(self, given: str, state: list[str], weights: str, bias: str) -> list[str]:
        op, sums = self._op, self._linear(state[0], weights, bias)
        keep, reset = (op("Sigmoid", op("Add", self._part(sums, gate), self._part(given, gate))) for gate in range(2))
        if self._attributes.get("linear_before_reset"):
            remembered = op("Mul", reset, self._part(sums, 2))
        else:
            remembered = self._linear(op("Mul", reset, state[0]), self._part(weights, 2), bias and self._part(bias, 2))
        new = op("Tanh", op("Add", self._part(given, 2), remembered))
        return [op("Add", new, op("Mul", keep, op("Sub", state[0], new)))]

    def _rnn(self, given: str, state: list[str], weights: str, bias: str) -> list[str]:
        return [self._op("Tanh", self._op("Add", self._linear(state[0], weights, bias), given))]

    def _direction(self, number: int, length: int) -> list[str]:
        """Every step's output, and the last state, each with an axis for the direction."""
        op, gates, own = self._op, GATES[self._kind], self._integers(number)
        data, (first, second, bias, _, *state) = (
            self._inputs[0],
            (one and op("Gather", one, own) for one in self._inputs[1:7]),
        )
        biases = [bias and self._part(bias, start, gates) for start in (0, gates)]
        given, weights = self._linear(data, op("Transpose", first), biases[0]), op("Transpose", second)
        state = [one or self._zeros(given) for one in state[: 1 + (self._kind == "LSTM")]]
        step, outputs = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[self._kind], {}
        for time in sorted(range(length), reverse=self._backwards[number]):
            state = step(op("Gather", given, self._integers(time)), state, weights, biases[1])
            outputs[time] = op("Unsqueeze", state[0], self._integers([0, 1]))
        whole = op("Concat", *(outputs[time] for time in range(length)), axis=0)
        return [whole, *(op("Unsqueeze", one, self._integers([0])) for one in state)]

    def _zeros(self, given: str) -> str:
        one_gate = self._part(self._op("Gather", given, self._integers(0)), 0)
        return self._op("CastLike", self._op("Less", one_gate, one_gate), given)

    def unroll(self, length: int) -> None:
        directions = [self._direction(number, length) for number in range(len(self._backwards))]
        for place, (name, parts) in enumerate(zip(self._node.output, zip(*directions, strict=True), strict=False)):
            if name:
                self.nodes.append(helper.make_node("Concat", parts, [name], axis=0 if place else 1))


def unrolled(node: Any, length: int, opset: int) -> list[Any]:
    """The nodes that stand for this one. There are none if it is unusual or long, or its length is 0, for free."""
    layer = _Layer(node)
    if opset >= _FIRST_OPSET and 0 < length <= _MOST_STEPS and layer.is_plain():
        layer.unroll(length)
    return layer.nodes
