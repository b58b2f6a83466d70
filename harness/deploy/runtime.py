"""Load the saved model, set up as it was timed. interface.json lists its inputs and outputs.

model = runtime.load()
outputs = model(input_ids=ids, attention_mask=mask)    # by name, and a dict comes back
outputs = model([ids, mask])                           # in the order of the model's forward, and a list comes back

Inputs are NumPy arrays or torch's tensors, and the outputs are of the same kind.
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
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _keep_freed_memory() -> None:
    """Or glibc hands large blocks back after each call, and the next call must fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _backend(folder: Path) -> Any:
    spec = util.spec_from_file_location("saved_backend", folder / "backend.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


def _as_array(value: Any) -> Any:
    array = np.asarray(value.numpy(force=True) if hasattr(value, "numpy") else value, order="C")
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array  # as a file takes them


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
        """A model may write to its inputs."""
        with torch.no_grad():
            return [result.cpu() for result in run([torch.as_tensor(one).to(device, copy=True) for one in inputs])]

    return run_on_copies


def load(folder: Path = HERE, device: str | None = None, threads: int | None = None) -> Callable[..., Any]:
    interface = json.loads((Path(folder) / "interface.json").read_bytes())
    names = [one["name"] for one in interface["inputs"]]
    by_position = [one["name"] for one in sorted(interface["inputs"], key=lambda one: one["position"])]
    _keep_freed_memory()
    backend = _backend(Path(folder))
    device, threads = device or interface["device"], threads or interface["threads"]
    if "torch" in vars(backend):
        run = _load_for_torch(backend, Path(folder), device, threads, interface["precision"])
    else:
        run = _load_for_numpy(backend, Path(folder), device, threads)

    def model(inputs: Any = None, /, **named: Any) -> Any:
        listed = isinstance(inputs, list | tuple)
        if not (listed or isinstance(inputs, Mapping | None)) or (listed and len(inputs) != len(names)):
            raise TypeError(f"give {', '.join(names)} by name, or as a list in that order")
        given = dict(zip(names, inputs, strict=True)) if listed else {**(inputs or {}), **named}
        if given.keys() != set(names):
            raise TypeError(f"the model takes {', '.join(names)}, and was given {', '.join(given) or 'nothing'}")
        results = run([given[name] for name in by_position])
        torch = sys.modules.get("torch")
        give = torch.as_tensor if torch and any(map(torch.is_tensor, given.values())) else np.asarray
        outputs = list(map(give, results))
        return outputs if listed else dict(zip(interface["outputs"], outputs, strict=True))

    return model
