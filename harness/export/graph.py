"""An ONNX file in the place of a module, so that it gets a reference and an export like any other model."""

import os
from typing import Any

import numpy as np
import torch


def input_name(index: int) -> str:
    """What the ONNX file calls an input. Runtimes drop unused inputs, so they bind by name."""
    return f"input_{index}"


class OnnxGraph(torch.nn.Module):
    """Calls run in ONNX Runtime on the CPU, without optimisations."""

    graph: torch.Tensor

    def __init__(self, serialised: bytes) -> None:
        super().__init__()
        self.register_buffer("graph", torch.frombuffer(bytearray(serialised), dtype=torch.uint8))
        self._session: Any = None
        self.eval()

    def serialised(self) -> bytes:
        return self.graph.numpy(force=True).tobytes()

    def nudged(self) -> "OnnxGraph":
        """With each weight one rounding away. Small constants stay, since they may be scales or cut-offs."""
        import onnx

        model, generator = onnx.load_from_string(self.serialised()), np.random.default_rng(0)
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
                values = onnx.numpy_helper.to_array(tensor)
                moved = np.nextafter(values, np.where(generator.random(values.shape) < 0.5, 0, 2 * values))
                kept = np.where(values == values.round(), values, moved).astype(np.float32)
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
        feed = {input_name(index): tensor.numpy(force=True) for index, tensor in enumerate(tensors)}
        return [torch.from_numpy(np.array(result)) for result in self._session.run(None, feed)]
