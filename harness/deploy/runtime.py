"""Load the saved model with the settings that it was timed with. interface.json lists its inputs and outputs.

    model = runtime.load()
    outputs = model(input_ids=ids, attention_mask=mask)    # Inputs by name give a dict of outputs.
    outputs = model([ids, mask])                           # A list in the order of the model's forward gives a list.

Inputs may be NumPy arrays or torch tensors. The outputs are tensors if any input is a tensor, and arrays otherwise,
unless they are in bfloat16, which NumPy lacks.
A call raises `ValueError` if an input has a type or a shape that the build was not verified for.
"""

import ctypes
import functools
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
_REMEMBERED_SHAPES = 4096  # A call's shapes are not checked again if they are among this many that have passed.

Shapes = tuple[tuple[int, ...], ...]


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system after each call, which costs the next call page faults."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _import(folder: Path, name: str) -> Any:
    spec = util.spec_from_file_location(f"saved_{name}", folder / f"{name}.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


@functools.cache  # NumPy takes microseconds to name a type, which a small model's call would notice.
def _name_of(dtype: Any) -> str:
    return str(dtype)


def _typed(value: Any, entry: Mapping[str, Any]) -> Any:
    """Return an input as an array or a tensor of the type in its entry of interface.json, or raise `ValueError`.

    Python's own numbers and lists have no particular width, so they are converted if they are of the right kind.
    """
    if not hasattr(value, "dtype"):
        value = np.asarray(value)
        if entry["dtype"] in np.sctypeDict and np.can_cast(value.dtype, entry["dtype"], "same_kind"):
            converted = value.astype(entry["dtype"])
            value = converted if converted.dtype.kind in "fc" or np.array_equal(converted, value) else value
    if (dtype := _name_of(value.dtype).removeprefix("torch.")) != entry["dtype"]:
        raise ValueError(f"{entry['name']} is {dtype}, but this build was verified only for {entry['dtype']}")
    return value


def _require_in_range(shape: tuple[int, ...], entry: Mapping[str, Any]) -> None:
    spans = list(zip(entry["least"], entry["most"], strict=True))
    if len(shape) != len(spans) or not all(
        low <= length <= high for length, (low, high) in zip(shape, spans, strict=True)
    ):
        allowed = ", ".join(str(low) if low == high else f"{low} to {high}" for low, high in spans)
        raise ValueError(
            f"{entry['name']} has the shape {list(shape)}, but this build was verified only for [{allowed}]"
        )


def _shape_check(folder: Path, entries: list[Any], conditions: list[str]) -> Callable[[Shapes], None]:
    """Return a function that raises `ValueError` unless the build was verified for a call with the given shapes."""
    rules: Any = _import(folder, "shape_conditions") if conditions else None
    names = [entry["name"] for entry in entries]

    @functools.lru_cache(maxsize=_REMEMBERED_SHAPES)
    def check(shapes: Shapes) -> None:
        for shape, entry in zip(shapes, entries, strict=True):
            _require_in_range(shape, entry)
        for condition in conditions:
            if not rules.holds(condition, shapes):
                positions = dict.fromkeys(position for position, _ in rules.axes_in(condition))
                given = " and ".join(f"{names[index]} has the shape {list(shapes[index])}" for index in positions)
                raise ValueError(f"{given}, but this build holds only if {rules.with_names(condition, names)}")

    return check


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
    entries = sorted(interface["inputs"], key=lambda entry: entry["position"])
    check_shapes = _shape_check(Path(folder), entries, interface["conditions"])
    _keep_freed_memory()
    backend = _import(Path(folder), "backend")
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
            fixed = "".join(f"; {name} is fixed at {value}" for name, value in interface["fixed"].items())
            given = ", ".join(by_name) or "nothing"
            raise TypeError(f"the model takes {', '.join(names)}, and was given {given}{fixed}")
        values = [_typed(by_name[entry["name"]], entry) for entry in entries]
        check_shapes(tuple(tuple(value.shape) for value in values))
        results = run(values)
        torch = sys.modules.get("torch")
        convert = torch.as_tensor if torch and any(map(torch.is_tensor, by_name.values())) else np.asarray
        outputs = [
            result if _name_of(getattr(result, "dtype", "")) == "torch.bfloat16" else convert(result)
            for result in results
        ]
        return outputs if is_list else dict(zip(interface["outputs"], outputs, strict=True))

    return model
