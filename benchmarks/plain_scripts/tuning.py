"""What the plain scripts share."""

import ctypes
import hashlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_memory() -> None:
    """What jemalloc and tcmalloc are recommended for: freed memory is never handed back to be faulted in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def exported(module: torch.nn.Module, example_inputs: Any) -> tuple[Path, Any]:
    """The ONNX file, which later processes find again, and the nesting of the model's output."""
    name = hashlib.sha256(repr((module, example_inputs[0].shape)).encode()).hexdigest()[:12]
    path = Path(tempfile.gettempdir(), f"{name}.onnx")
    if not path.exists():
        torch.onnx.export(module, example_inputs, path, verbose=False)
    return path, _pytree.tree_structure(module(*example_inputs))
