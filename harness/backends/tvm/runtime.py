"""Run a model in TVM's virtual machine. Its library is machine code for the kind of hardware that it was built on."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

LIBRARY = "model.so"
# The arguments that follow the inputs: their float32 values, and their shapes. Inside the library they would be held
# three times over while it loads.
WEIGHTS, SHAPES = "weights.bin", "weights.json"
_ALIGNMENT = 16  # floats, as TVM requires


def import_tvm(threads: int) -> Any:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    os.environ["TVM_BIND_THREADS"] = "0"  # it would pin threads to the first cores, whatever the process may use
    import tvm
    import tvm.runtime.vm

    return tvm


def write_weights(folder: Path, weights: Sequence[Any]) -> None:
    with (folder / WEIGHTS).open("wb") as file:
        for array in weights:
            array.tofile(file)
            np.zeros(-array.size % _ALIGNMENT, np.float32).tofile(file)
    (folder / SHAPES).write_text(json.dumps([array.shape for array in weights]))


def _read_weights(folder: Path) -> list[Any]:
    """Into one block of memory, for which NumPy asks for huge pages."""
    block = np.empty((folder / WEIGHTS).stat().st_size // 4 + _ALIGNMENT, np.float32)
    start, weights = -block.ctypes.data // 4 % _ALIGNMENT, []
    with (folder / WEIGHTS).open("rb") as file:
        file.readinto(block[start:].data)
    for shape in json.loads((folder / SHAPES).read_bytes()):
        size = math.prod(shape)
        weights.append(block[start : start + size].reshape(shape))
        start += size + -size % _ALIGNMENT
    return weights


class Machine:
    """Either `run` it, or `bind_tensors` once and then call it and read its `outputs`.

    `executable` is what `tvm.compile` returns, or the folder of an artefact.
    """

    def __init__(self, tvm: Any, executable: Any, device: str) -> None:
        self._tvm, self._device = tvm, tvm.device(device)
        self._weights = []
        if isinstance(executable, Path):
            self._weights = list(map(tvm.runtime.from_dlpack, _read_weights(executable)))
            executable = tvm.runtime.load_module(str(executable / LIBRARY))
        self._machine = tvm.runtime.vm.VirtualMachine(executable, self._device)
        self._main = self._machine["main"]
        self._result: Any = None

    def bind_tensors(self, tensors: Sequence[Any]) -> None:
        """They are TVM's own, on the device."""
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
    return Machine(import_tvm(threads), folder / "artefact", device).run
