"""Run a built model in TVM's virtual machine.

The model's library is machine code, so it runs only on the type of hardware that it was built for.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

LIBRARY = "model.so"
# The files that hold the large weights: their float32 values and their shapes. The model takes these weights as
# arguments after its inputs. Weights embedded in the library would be in memory three times while the library loads.
WEIGHTS, SHAPES = "weights.bin", "weights.json"
_ALIGNMENT = 16  # in floats; TVM requires each tensor to start at a multiple of 64 bytes


def import_tvm(threads: int) -> Any:
    """Set the size of TVM's thread pool, then import and return the `tvm` module."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    # By default TVM pins its threads to the first cores, ignoring the process's CPU affinity.
    os.environ["TVM_BIND_THREADS"] = "0"
    import tvm
    import tvm.runtime.vm

    return tvm


def write_weights(folder: Path, weights: Sequence[Any]) -> None:
    """Write the float32 arrays to one file, each padded to the alignment, and their shapes to a second file."""
    with (folder / WEIGHTS).open("wb") as file:
        for array in weights:
            array.tofile(file)
            np.zeros(-array.size % _ALIGNMENT, np.float32).tofile(file)
    (folder / SHAPES).write_text(json.dumps([array.shape for array in weights]))


def _read_weights(folder: Path) -> list[Any]:
    """Return the weights as aligned views of a single allocation, which NumPy backs with huge pages if it is large."""
    block = np.empty((folder / WEIGHTS).stat().st_size // 4 + _ALIGNMENT, np.float32)
    start = -block.ctypes.data // 4 % _ALIGNMENT  # index of the first aligned float
    weights = []
    with (folder / WEIGHTS).open("rb") as file:
        file.readinto(block[start:].data)
    for shape in json.loads((folder / SHAPES).read_bytes()):
        size = math.prod(shape)
        weights.append(block[start : start + size].reshape(shape))
        start += size + -size % _ALIGNMENT
    return weights


class Machine:
    """A model in TVM's virtual machine.

    `executable` is the result of `tvm.compile`, or the folder of a built artefact. Call `run` with NumPy arrays. For
    repeated calls on the same inputs, call `bind_tensors` once, then call this object and read `outputs()`.
    """

    def __init__(self, tvm: Any, executable: Any, device: str) -> None:
        self._tvm = tvm
        self._device = tvm.device(device)
        self._weights = []
        if isinstance(executable, Path):
            self._weights = list(map(tvm.runtime.from_dlpack, _read_weights(executable)))
            executable = tvm.runtime.load_module(str(executable / LIBRARY))
        self._machine = tvm.runtime.vm.VirtualMachine(executable, self._device)
        self._main = self._machine["main"]
        self._result: Any = None

    def bind_tensors(self, tensors: Sequence[Any]) -> None:
        """Set the inputs for later calls. They must be TVM tensors that are already on the device."""
        self._arguments = (*tensors, *self._weights)

    def __call__(self) -> None:
        self._result = self._main(*self._arguments)
        self._device.sync()

    def outputs(self) -> Any:
        results = [self._result] if isinstance(self._result, self._tvm.runtime.Tensor) else self._result
        return [result.numpy() for result in results]

    def run(self, arrays: Sequence[Any]) -> Any:
        self.bind_tensors([self._tvm.runtime.tensor(array, self._device) for array in arrays])
        self()
        return self.outputs()


def load(folder: Path, device: str, threads: int) -> Callable[[list[Any]], Any]:
    """Load the model in a saved folder. Return a function from a list of input arrays to the output arrays."""
    return Machine(import_tvm(threads), folder / "artefact", device).run
