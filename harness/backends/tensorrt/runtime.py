"""Run a TensorRT engine on torch's tensors. An engine needs the GPU model and TensorRT version that built it.

TensorRT reports most failures by a return value and a line in its log, so each return value is checked.
"""

import ctypes
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

ENGINE = "model.engine"
RECIPE = "recipe.json"
PLUGINS = "plugins.so"  # the copy of the user's plug-in library, beside the engine
_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def create_logger(trt: Any) -> Any:
    """Return a TensorRT logger that prints warnings and errors, and keeps the errors to quote in exceptions."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.inconsistent: list[str] = []  # warnings that the engine cannot serve some shapes of its profile

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                print(f"[TensorRT] {message}", file=sys.stderr)
            if "not self-consistent" in message:
                self.inconsistent.append(message)
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)

        def failure(self, action: str) -> RuntimeError:
            return RuntimeError(
                f"TensorRT could not {action}: {self.errors[0] if self.errors else 'it gave no reason'}"
            )

    return Logger()


def register_plugins(trt: Any, logger: Any, folder: Path) -> None:
    """Register TensorRT's own plug-ins, and the user's if `folder` has a library. Every process must call this."""
    trt.init_libnvinfer_plugins(logger, "")
    if not (path := folder.absolute() / PLUGINS).exists():
        return
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # Most libraries register their plug-ins as they load.
    if hasattr(library, "getCreators") and not trt.get_plugin_registry().load_library(str(path)):
        raise logger.failure("register the plug-in library")


def _allocator_for(trt: Any, dtype: torch.dtype, device: str) -> Any:
    """Return an allocator for an output whose size depends on the data.

    The allocator ignores the requested alignment, because torch aligns GPU memory more strictly than TensorRT asks.
    """

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.buffer = torch.empty(1, dtype=dtype, device=device)
            self.shape: tuple[int, ...] | None = None

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            if size > self.buffer.nbytes:
                self.buffer = torch.empty(math.ceil(size / dtype.itemsize), dtype=dtype, device=device)
            return self.buffer.data_ptr()

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

        def result(self) -> torch.Tensor:
            if self.shape is None:  # A callback may have failed: TensorRT prints its exception and carries on.
                raise RuntimeError("TensorRT did not report the shape of an output")
            return self.buffer[: math.prod(self.shape)].view(self.shape)

    return Allocator()


class Engine:
    """A loaded TensorRT engine.

    Use `run` for a single call. For inputs that stay on the GPU, call `bind_tensors` once, and then call the engine and
    read `outputs` as often as needed.

    `plan` is the serialised engine, and `output_names` gives the order of the outputs. With `captures`, calls replay a
    CUDA graph.
    """

    def __init__(
        self, trt: Any, logger: Any, plan: bytes, output_names: Sequence[str], device: str, captures: bool
    ) -> None:
        self._trt = trt
        self._logger = logger
        self._device = device
        self._captures = captures
        self._output_names = output_names
        self._captured: list[tuple[int, torch.Size]] | None = None  # the inputs' addresses and shapes in the graph
        self._graph: torch.cuda.CUDAGraph | None = None
        self._run_inputs: list[torch.Tensor] = []
        self._runtime = trt.Runtime(logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._require(self._engine is not None, "load the engine")
        self._context = self._engine.create_execution_context()
        self._require(self._context is not None, "create an execution context")
        self._stream = torch.cuda.Stream()  # On the default stream, TensorRT would add extra synchronisation.

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise self._logger.failure(action)

    def _input_names(self) -> list[str]:
        names = (self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors))
        return [name for name in names if self._engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT]

    def _device_of(self, name: str) -> str:
        """Return the device on which the engine expects the named input or output."""
        return "cpu" if self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST else self._device

    def _bind_output(self, name: str) -> Any:
        """Bind memory to an output, and return its tensor, or its allocator if the shape depends on the data."""
        shape = tuple(self._context.get_tensor_shape(name))
        dtype = _DTYPES[self._engine.get_tensor_dtype(name).name]
        if -1 in shape:
            allocator = _allocator_for(self._trt, dtype, self._device)
            self._require(self._context.set_output_allocator(name, allocator), f"take an allocator for {name}")
            return allocator
        # An empty output needs an address too.
        buffer = torch.empty(max(math.prod(shape), 1), dtype=dtype, device=self._device_of(name))
        self._require(self._context.set_tensor_address(name, buffer.data_ptr()), f"bind {name}")
        return buffer[: math.prod(shape)].view(shape)

    def bind_tensors(self, inputs: Sequence[torch.Tensor]) -> None:
        """Use these tensors as the inputs of the calls that follow, and allocate the outputs."""
        addresses_and_shapes = [(tensor.data_ptr(), tensor.shape) for tensor in inputs]
        if addresses_and_shapes == self._captured:  # The CUDA graph is valid while these stay the same.
            return
        self._inputs = {f"input_{index}": tensor for index, tensor in enumerate(inputs)}
        for name in self._input_names():
            tensor = self._inputs[name] = self._inputs[name].to(self._device_of(name))
            engine_dtype = _DTYPES[self._engine.get_tensor_dtype(name).name]
            if tensor.dtype != engine_dtype:  # The engine would read the bytes as the wrong type.
                raise TypeError(f"the engine takes {name} as {engine_dtype}, but the model takes {tensor.dtype}")
            self._require(self._context.set_input_shape(name, tuple(tensor.shape)), f"accept the shape of {name}")
            self._require(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        self._outputs = [self._bind_output(name) for name in self._output_names]
        if self._captures:
            self._capture()
            self._captured = addresses_and_shapes

    def _enqueue(self) -> None:
        self._require(self._context.execute_async_v3(self._stream.cuda_stream), "run the engine")

    def _capture(self) -> None:
        self._enqueue()  # The first run after a change of shape does work that cannot be captured.
        self._stream.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._enqueue()

    def __call__(self) -> None:
        if self._graph is None:
            self._enqueue()
        else:
            with torch.cuda.stream(self._stream):
                self._graph.replay()
        self._stream.synchronize()

    def outputs(self) -> Any:
        return [output if isinstance(output, torch.Tensor) else output.result() for output in self._outputs]

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the engine once, and return the outputs on the CPU.

        The inputs are copied into buffers that later calls reuse, so that the CUDA graph stays valid.
        """
        # The ONNX file takes a complex number as a pair of real numbers.
        inputs = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in inputs]
        signature = [(tensor.shape, tensor.dtype) for tensor in inputs]
        if signature != [(buffer.shape, buffer.dtype) for buffer in self._run_inputs]:
            self._run_inputs = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in signature]
        for buffer, tensor in zip(self._run_inputs, inputs, strict=True):
            buffer.copy_(tensor)
        torch.cuda.synchronize()  # Wait for the copies, because the engine runs on another stream.
        self.bind_tensors(self._run_inputs)
        self()
        return [output.to("cpu", copy=True) for output in self.outputs()]


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    import tensorrt as trt

    artefact = folder / "artefact"
    logger = create_logger(trt)
    register_plugins(trt, logger, artefact)
    recipe = json.loads((artefact / RECIPE).read_bytes())
    return Engine(trt, logger, (artefact / ENGINE).read_bytes(), recipe["outputs"], device, recipe["cuda_graph"]).run
