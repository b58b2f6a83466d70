"""An ONNX file in the place of a module, so that it gets a reference and an export like any other model."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_SATURATING = {"Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Elu", "Mish", "Swish", "HardSigmoid", "HardSwish"}
_SATURATING |= {"LSTM", "GRU", "RNN", "FastGelu", "BiasGelu", "QuickGelu"}


def input_name(index: int) -> str:
    """What the ONNX file calls an input. Runtimes drop unused inputs, so they bind by name."""
    return f"input_{index}"


def position_of(name: str) -> int:
    """The inverse of `input_name`."""
    return int(name.removeprefix("input_"))


def as_in_file(tensor: torch.Tensor) -> torch.Tensor:
    """An exported file takes a complex number as a pair of reals. The result shares the tensor's memory."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def feed_of(tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {input_name(index): as_in_file(tensor).numpy(force=True) for index, tensor in enumerate(tensors)}


class OnnxGraph(torch.nn.Module):
    """Calls run in ONNX Runtime on the CPU, without optimisations.

    `input_names` are those that the user's file has, and `guessed` those whose range it does not tell. `precision` is
    what it computes in.
    """

    graph: torch.Tensor

    def __init__(
        self, serialised: bytes, input_names: Sequence[str] = (), guessed: Sequence[str] = (), precision: str = "fp32"
    ) -> None:
        super().__init__()
        self.register_buffer("graph", torch.frombuffer(bytearray(serialised), dtype=torch.uint8))
        self.input_names, self.guessed, self.precision = list(input_names), list(guessed), precision
        self._session: Any = None
        self.eval()

    def serialised(self) -> bytes:
        return self.graph.numpy(force=True).tobytes()

    def parsed(self) -> Any:
        import onnx

        return onnx.load_from_string(self.serialised())

    def saturates(self) -> bool:
        """Whether it has a sigmoid, or another function that runtimes compute to an absolute error."""
        return any(node.op_type in _SATURATING for node in self.parsed().graph.node)

    def table_lengths(self) -> set[int]:
        """Every length that a table among its weights could have."""
        return {length for tensor in self.parsed().graph.initializer for length in tensor.dims[:2]}

    def nudged(self, step: float | None = None, seed: int = 0) -> "OnnxGraph":
        """With each weight one rounding away, or about `step`. Small constants stay: they may be scales or cut-offs."""
        import onnx

        model, generator = self.parsed(), np.random.default_rng(seed)
        for tensor in model.graph.initializer:
            if tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16) and len(tensor.dims) > 1:
                values = onnx.numpy_helper.to_array(tensor)
                if step is None:
                    moved = np.nextafter(values, np.where(generator.random(values.shape) < 0.5, 0, 2 * values))
                else:
                    moved = values * (1 + step * generator.standard_normal(values.shape, np.float32))
                kept = np.where(values == values.round(), values, moved).astype(values.dtype)
                tensor.CopyFrom(onnx.numpy_helper.from_array(kept, tensor.name))
        return OnnxGraph(model.SerializeToString())

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        if self._session is None:
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = torch.get_num_threads()
            self._session = onnxruntime.InferenceSession(self.serialised(), options, ["CPUExecutionProvider"])
        return [torch.from_numpy(np.array(result)) for result in self._session.run(None, feed_of(tensors))]
