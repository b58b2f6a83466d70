"""Load the saved model with the settings that it was timed with. interface.json lists its inputs and outputs.

    model = runtime.load()
    outputs = model(input_ids=ids, attention_mask=mask)    # Inputs by name give a dict of outputs.
    outputs = model([ids, mask])                           # A list in the order of the model's forward gives a list.

Inputs may be NumPy arrays or torch tensors. The outputs are tensors if any input is a tensor, and arrays otherwise.
"""

import ctypes
import json
import platform
import sys
from collections.abc import Callable, Mapping
from importlib import util
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
# The numbers of two options of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system after each call, which costs the next call page faults."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _import_backend(folder: Path) -> Any:
    spec = util.spec_from_file_location("saved_backend", folder / "backend.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


def _as_array(value: Any) -> Any:
    """Return the value as a NumPy array. Exported files take a complex number as a pair of floats on a last axis."""
    array = np.asarray(value.numpy(force=True) if hasattr(value, "numpy") else value, order="C")
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def _load_for_numpy(backend: Any, folder: Path, device: str, threads: int) -> Callable[[list[Any]], Any]:
    run = backend.load(folder, device, threads)
    return lambda inputs: run([_as_array(value) for value in inputs])


def _load_for_torch(
    backend: Any, folder: Path, device: str, threads: int, precision: str
) -> Callable[[list[Any]], Any]:
    torch = backend.torch
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    run = backend.load(folder, device, threads)

    def run_on_copies(inputs: list[Any]) -> list[Any]:
        """Run the model on copies of the inputs, since a model may write to its inputs."""
        with torch.no_grad():
            return [result.cpu() for result in run([torch.as_tensor(value).to(device, copy=True) for value in inputs])]

    return run_on_copies


def load(folder: Path = HERE, device: str | None = None, threads: int | None = None) -> Callable[..., Any]:
    """Return the saved model as a function. `device` and `threads` default to the values that it was timed with."""
    interface = json.loads((Path(folder) / "interface.json").read_bytes())
    names = [entry["name"] for entry in interface["inputs"]]
    by_position = [entry["name"] for entry in sorted(interface["inputs"], key=lambda entry: entry["position"])]
    _keep_freed_memory()
    backend = _import_backend(Path(folder))
    device = device or interface["device"]
    threads = threads or interface["threads"]
    if "torch" in vars(backend):
        run = _load_for_torch(backend, Path(folder), device, threads, interface["precision"])
    else:
        run = _load_for_numpy(backend, Path(folder), device, threads)

    def model(inputs: Any = None, /, **named: Any) -> Any:
        is_list = isinstance(inputs, list | tuple)
        if not (is_list or isinstance(inputs, Mapping | None)) or (is_list and len(inputs) != len(names)):
            raise TypeError(f"give {', '.join(names)} by name, or as a list in that order")
        by_name = dict(zip(names, inputs, strict=True)) if is_list else {**(inputs or {}), **named}
        if by_name.keys() != set(names):
            raise TypeError(f"the model takes {', '.join(names)}, and was given {', '.join(by_name) or 'nothing'}")
        results = run([by_name[name] for name in by_position])
        torch = sys.modules.get("torch")
        convert = torch.as_tensor if torch and any(map(torch.is_tensor, by_name.values())) else np.asarray
        outputs = list(map(convert, results))
        return outputs if is_list else dict(zip(interface["outputs"], outputs, strict=True))

    return model
