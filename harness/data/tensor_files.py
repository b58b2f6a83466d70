"""Named tensors from .npz, .npy, .safetensors and .pt files. No code in them is run."""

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
    """What has no name gets the one that `numpy.savez` would give it."""
    if isinstance(content, Mapping):
        return content
    listed = content if isinstance(content, list | tuple) else [content]
    return {f"arr_{index}": value for index, value in enumerate(listed)}


def _content(path: Path) -> Mapping[str, Any]:
    """Mapped from the file, where the format allows."""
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
        content = _content(path)
    except Exception as error:
        cause = one_line(error).partition(". ")[0]
        raise BadInput(f"cannot read {path} ({cause}); it must hold only tensors, plain or in a dict") from error
    tensors = {}
    for name, value in content.items():
        try:
            native = value.astype(value.dtype.newbyteorder("="), copy=False) if isinstance(value, np.ndarray) else value
            tensors[str(name)] = torch.as_tensor(native).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadInput(f"{name!r} in {path} is no tensor of numbers") from error
    return tensors


def for_inputs(content: Mapping[str, Tensor], names: Sequence[str], path: Path) -> list[Tensor]:
    """The file's tensor for each of the model's inputs. Tensors without names are taken in order."""
    positional = {f"arr_{index}": name for index, name in enumerate(names) if f"arr_{index}" not in names}
    given = {positional.get(key, key): tensor for key, tensor in content.items() if key in names or key not in LABELS}
    inputs = ", ".join(names)
    if extra := next((key for key in given if key not in names), None):
        hint = did_you_mean(extra, names) or "rename or remove it"
        raise BadInput(f"{path} has {extra!r}, and the model's inputs are {inputs}; {hint}")
    if missing := next((name for name in names if name not in given), None):
        raise BadInput(f"{path} lacks {missing!r}; the model's inputs are {inputs}")
    return [given[name] for name in names]


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None unless it means the same in that type. Whole numbers become floats only as a mask: pixels need scaling."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex() or dtype.is_complex:
        return tensor.to(dtype) if tensor.is_complex() and dtype.is_complex else None
    if tensor.is_floating_point() and dtype.is_floating_point:
        return tensor.to(dtype)
    both_whole = not tensor.is_floating_point() and not dtype.is_floating_point
    is_mask = bool(((tensor == 0) | (tensor == 1)).all())
    return tensor.to(dtype) if (both_whole or is_mask) and tensor.to(dtype).double().equal(tensor.double()) else None
