"""Read named tensors from .npz, .npy, .safetensors and .pt files, without running any code from them."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import BadInput, did_you_mean, one_line

LABELS = ("label", "labels")


def _named(content: Any) -> Mapping[str, Any]:
    """Return the content as a mapping. Unnamed values are called `arr_0`, `arr_1` and so on, as in `numpy.savez`."""
    if isinstance(content, Mapping):
        return content
    values = content if isinstance(content, list | tuple) else [content]
    return {f"arr_{index}": value for index, value in enumerate(values)}


def _load(path: Path) -> Mapping[str, Any]:
    """Return the file's arrays by name. They are memory-mapped where the format allows it."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if suffix == ".npz":
        with np.load(path) as archive:
            return dict(archive)
    if suffix == ".npy":
        return _named(np.load(path, mmap_mode="c"))
    return _named(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def read(path: Path) -> dict[str, Tensor]:
    try:
        content = _load(path)
    except Exception as error:
        cause = one_line(error).partition(". ")[0]
        raise BadInput(f"cannot read {path} ({cause}); it must hold only tensors, plain or in a dict") from error
    tensors = {}
    for name, value in content.items():
        try:
            native = value.astype(value.dtype.newbyteorder("="), copy=False) if isinstance(value, np.ndarray) else value
            tensors[str(name)] = torch.as_tensor(native).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadInput(f"{name!r} in {path} is not a tensor of numbers") from error
    return tensors


def for_inputs(content: Mapping[str, Tensor], names: Sequence[str], path: Path) -> list[Tensor]:
    """Return the file's tensor for each of the model's input `names`. Unnamed tensors are taken in order."""
    positional = {f"arr_{index}": name for index, name in enumerate(names) if f"arr_{index}" not in names}
    by_input = {
        positional.get(key, key): tensor for key, tensor in content.items() if key in names or key not in LABELS
    }
    inputs = ", ".join(names)
    if extra := next((key for key in by_input if key not in names), None):
        hint = did_you_mean(extra, names) or "rename or remove it"
        raise BadInput(f"{path} has {extra!r}, and the model's inputs are {inputs}; {hint}")
    if missing := next((name for name in names if name not in by_input), None):
        raise BadInput(f"{path} lacks {missing!r}; the model's inputs are {inputs}")
    return [by_input[name] for name in names]


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return the tensor in this dtype, or None if the conversion would change its meaning.

    Integers become floats only if they are a mask of 0 and 1, since other integers may be pixels that need scaling.
    """
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex() or dtype.is_complex:
        return tensor.to(dtype) if tensor.is_complex() and dtype.is_complex else None
    if tensor.is_floating_point() and dtype.is_floating_point:
        return tensor.to(dtype)
    both_integer = not tensor.is_floating_point() and not dtype.is_floating_point
    is_mask = bool(((tensor == 0) | (tensor == 1)).all())
    return tensor.to(dtype) if (both_integer or is_mask) and tensor.to(dtype).double().equal(tensor.double()) else None
