"""`OnnxGraph`, which wraps an ONNX file as a PyTorch module."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.backends.export.graph import feed_of
from harness.core.backend import Shapes
from harness.core.workload import Workload

_SATURATING = {"Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Elu", "Mish", "Swish", "HardSigmoid", "HardSwish"}
_SATURATING |= {"LSTM", "GRU", "RNN", "FastGelu", "BiasGelu", "QuickGelu"}
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}


class InputFacts(NamedTuple):
    """What reading a file has shown about its inputs, and what had to be guessed."""

    names: Sequence[str] = ()  # the names in the user's file
    guessed_sizes: Sequence[str] = ()  # the flags that would set the sizes that were guessed, as in "--size 224x224"
    guessed_values: Sequence[str] = ()  # the inputs of integers whose range is not known
    settings: Sequence[str] = ()  # the inputs whose values decide how much work a call does

    def request_for_data(self) -> str:
        arrays = "arrays" if self.names[1:] else "array"
        return f"give real inputs with --data FILE.npz, with the {arrays} {', '.join(self.names)}"


class OnnxGraph(torch.nn.Module):
    """Wraps an ONNX file as a module, so that the file gets a reference and an export like any other model.

    Calls run in ONNX Runtime on the CPU, without optimisations. `precision` is the precision that the graph computes
    in. `dropped` holds the positions of the file's outputs that the graph no longer has. A call returns None in those
    places.
    """

    graph: torch.Tensor

    def __init__(
        self,
        serialised: bytes,
        facts: InputFacts,
        precision: str = "fp32",
        dropped: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.register_buffer("graph", torch.frombuffer(bytearray(serialised), dtype=torch.uint8))
        self.torchderby_input_names = list(facts.names)
        self.facts = facts
        self.precision = precision
        self.dropped = sorted(dropped)
        self._session: Any = None
        self.eval()

    @property
    def torchderby_output_names(self) -> list[str]:
        return [output.name for output in self.parsed().graph.output]

    def torchderby_without_outputs(self, positions: Sequence[int]) -> "OnnxGraph":
        """Return a copy of the graph without the outputs at these positions, or the nodes that only they need."""
        from harness.backends.export import onnx_models  # This imports ONNX, which a worker that only times may lack.

        model = self.parsed()
        kept = [output.name for position, output in enumerate(model.graph.output) if position not in positions]
        onnx_models.keep_outputs(model.graph, kept)
        pruned = OnnxGraph(model.SerializeToString(), self.facts, self.precision, positions)
        return pruned.to(self.graph.device)

    def serialised(self) -> bytes:
        return self.graph.numpy(force=True).tobytes()

    def parsed(self) -> Any:
        import onnx

        return onnx.load_from_string(self.serialised())

    def fixed_for(self, calls: Sequence[Shapes]) -> bytes:
        """Return the serialised graph, with each input's axis fixed if it has the same size in all of these calls."""
        model = self.parsed()
        for value, shapes in zip(model.graph.input, zip(*calls, strict=True), strict=True):
            for dim, sizes in zip(value.type.tensor_type.shape.dim, zip(*shapes, strict=True), strict=True):
                if len(set(sizes)) == 1:
                    dim.dim_value = sizes[0]
        return bytes(model.SerializeToString())

    @cached_property
    def _operators(self) -> set[str]:
        from harness.backends.export import onnx_models

        model = self.parsed()
        bodies = [graph for body in (model.graph, *model.functions) for graph in onnx_models.graphs_in(body)]
        return {node.op_type for body in bodies for node in body.node}

    def saturates(self) -> bool:
        """Return whether the graph has a function, such as a sigmoid, that runtimes compute to an absolute error."""
        return bool(self._operators & _SATURATING)

    def is_random(self) -> bool:
        return bool(self._operators & _RANDOM)

    def table_lengths(self) -> set[int]:
        """Return the lengths of the first two axes of every weight. Any of them could be a look-up table's length."""
        return {length for tensor in self.parsed().graph.initializer for length in tensor.dims[:2]}

    def nudged(self, step: float | None = None, seed: int = 0) -> "OnnxGraph":
        """Return a copy of the graph with its weights slightly perturbed at random.

        Each weight moves to a neighbouring float, or by a relative amount of about `step` if that is given. Whole
        numbers, scalars and vectors stay unchanged, because they may be scales or thresholds.
        """
        import onnx

        model = self.parsed()
        generator = np.random.default_rng(seed)
        for tensor in model.graph.initializer:
            if tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16) and len(tensor.dims) > 1:
                values = onnx.numpy_helper.to_array(tensor)
                if step is None:
                    moved = np.nextafter(values, np.where(generator.random(values.shape) < 0.5, 0, 2 * values))
                else:
                    moved = values * (1 + step * generator.standard_normal(values.shape, np.float32))
                new_values = np.where(values == values.round(), values, moved).astype(values.dtype)
                tensor.CopyFrom(onnx.numpy_helper.from_array(new_values, tensor.name))
        return OnnxGraph(model.SerializeToString(), self.facts, dropped=self.dropped)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor | None]:
        if self._session is None:
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = torch.get_num_threads()
            self._session = onnxruntime.InferenceSession(self.serialised(), options, ["CPUExecutionProvider"])
        arrays = self._session.run(None, feed_of(tensors))
        results: list[torch.Tensor | None] = [torch.from_numpy(np.array(array)) for array in arrays]
        for position in self.dropped:
            results.insert(position, None)
        return results


def graph_of(workload: Workload) -> OnnxGraph:
    assert isinstance(workload.module, OnnxGraph)
    return workload.module
