"""Decide which nodes of an ONNX graph are quantised.

A "layer" here is a convolution, or a matrix product with constant weights.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("Gemm", "MatMul")
_RECURRENT = ("LSTM", "GRU", "RNN")
# The operators between convolutions are quantised too, or a runtime would convert to floats and back around each.
BETWEEN = ("Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "Resize", "MaxPool", "GlobalAveragePool")
_BOUNDED = ("Softmax", "Shape")  # operators whose results stay small even if their input holds a mask's huge values
# A constant of this magnitude is taken to be a mask. An int8 range that covered it would round all other values to 0.
_MASK_SIZE = 1e3


class Graph:
    """Analyses an ONNX graph to decide which nodes to quantise, and how."""

    def __init__(self, model: Any) -> None:
        import onnx

        self.nodes: list[Any] = list(model.graph.node)
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        tensors |= {
            node.output[0]: node.attribute[0].t
            for node in self.nodes
            if node.op_type == "Constant" and node.attribute[0].name == "value"
        }
        self.constants = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
        self._fixed = set(self.constants)  # the names of the values that depend only on constants
        for node in self.nodes:
            if self._fixed.issuperset(filter(None, node.input)):
                self._fixed.update(node.output)

    def has_weights(self, node: Any) -> bool:
        """Return whether the node is a layer. A product of two activations, as in attention, is not a layer."""
        return node.op_type in CONVOLUTIONS or (node.op_type in PRODUCTS and not self._fixed.isdisjoint(node.input))

    def _weights_in(self, op_types: Sequence[str]) -> int:
        """Return the number of weights that the nodes of these types read."""
        names = {name for node in self.nodes if node.op_type in op_types for name in node.input}
        return sum(math.prod(self.constants[name].shape) for name in names & self.constants.keys())

    def _attends(self) -> bool:
        return any(node.op_type in ("MatMul", "Attention") and not self.has_weights(node) for node in self.nodes)

    def with_outliers(self) -> list[str]:
        """Return the names of the products that end a transformer's feed-forward blocks, which must stay in floats.

        Such a product at least halves the width. A few of its inputs are hundreds of times larger than the rest, so an
        int8 range that covered them would round most of the rest to 0.
        """
        products = [node for node in self.nodes if node.op_type == "MatMul" and node.input[1] in self.constants]
        shapes = {node.name: self.constants[node.input[1]].shape for node in products}
        narrowing = [name for name, shape in shapes.items() if shape[0] >= 2 * shape[-1]]
        return narrowing if self._attends() and len(narrowing) < len(products) else []

    def suits_fixed_ranges(self) -> bool:
        """Return whether the model suits static quantisation, which it does if it is mainly convolutional.

        The activations of transformers and RNNs vary too much from input to input for calibrated ranges.
        """
        sequential = self._attends() or any(node.op_type in _RECURRENT for node in self.nodes)
        return self._weights_in(CONVOLUTIONS) > (self._weights_in([*PRODUCTS, *_RECURRENT]) if sequential else 0)

    def _is_masking(self, name: str) -> bool:
        values = self.constants.get(name)
        return values is not None and values.dtype.kind == "f" and np.abs(values).max(initial=0) >= _MASK_SIZE

    def activations(self) -> list[Any]:
        """Return the nodes whose activations can be quantised: the layers, and `BETWEEN` nodes that see no mask.

        A node sees no mask if its inputs derive only from ordinary constants, layers and `_BOUNDED` operators.
        """
        unmasked = {name for name in self.constants if not self._is_masking(name)} | {""}
        quantisable = []
        for node in self.nodes:
            if self.has_weights(node) or node.op_type in _BOUNDED or unmasked.issuperset(node.input):
                unmasked.update(name for name in node.output if not self._is_masking(name))
                if self.has_weights(node) or node.op_type in BETWEEN:
                    quantisable.append(node)
        return quantisable

    def residual_sums(self) -> dict[str, int]:
        """Find the Add nodes that sum a convolution's result and an earlier activation.

        Returns a map from each such node's name to the index of the convolution's result among the node's inputs.
        """
        producer_index = {name: index for index, node in enumerate(self.nodes) for name in node.output}
        sums = {}
        for node in self.nodes:
            if node.op_type == "Add" and self._fixed.isdisjoint(node.input):
                latest = max(node.input, key=lambda name: producer_index.get(name, -1))
                if latest in producer_index and self.nodes[producer_index[latest]].op_type in CONVOLUTIONS:
                    sums[node.name] = list(node.input).index(latest)
        return sums

    def leading_to_a_layer(self) -> set[str]:
        """Return the names of the nodes whose results reach a layer. That omits the last layers and box decoding."""
        needed: set[str] = set()
        names = set()
        for node in reversed(self.nodes):
            if reaches_layer := not needed.isdisjoint(node.output):
                names.add(node.name)
            if reaches_layer or self.has_weights(node):
                needed.update(node.input)
        return names

    def varying_inputs(self, node: Any) -> list[str]:
        return [name for name in node.input if name and name not in self._fixed]

    def after_convolutions(self) -> set[str]:
        """Return the names of the convolutions, and of the `BETWEEN` nodes that read nothing but their results."""
        values: set[str] = set()
        names = set()
        for node in self.nodes:
            inputs = self.varying_inputs(node)
            if node.op_type in CONVOLUTIONS or (node.op_type in BETWEEN and inputs and values.issuperset(inputs)):
                names.add(node.name)
                values.update(node.output)
        return names

    def with_feeders(self, kept: Collection[str]) -> set[str]:
        """Return these names of nodes, with those of the nodes that prepare the inputs of the layers among them.

        A layer that stays in floats gains little if the activation function before it has rounded its input. So the
        nodes before it count too, as far back as another layer or a node that joins several values.
        """
        needed: set[str] = set()
        names = set(kept)
        for node in reversed(self.nodes):
            inputs = self.varying_inputs(node)
            if self.has_weights(node):
                needed.update(inputs if node.name in kept else ())
            elif len(inputs) == 1 and not needed.isdisjoint(node.output):
                names.add(node.name)
                needed.update(inputs)
        return names
