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


def stored(module: torch.nn.Module, example_inputs: Any, suffix: str) -> Path:
    """The name of a file that later processes find again."""
    name = hashlib.sha256(repr((module, example_inputs[0].shape)).encode()).hexdigest()[:12]
    return Path(tempfile.gettempdir(), name + suffix)


def exported(module: torch.nn.Module, example_inputs: Any) -> tuple[Path, Any]:
    """The ONNX file, and the nesting of the model's output."""
    if not (path := stored(module, example_inputs, ".onnx")).exists():
        torch.onnx.export(module, example_inputs, path, verbose=False)
    return path, _pytree.tree_structure(module(*example_inputs))


def quantised(module: torch.nn.Module, example_inputs: Any) -> torch.nn.Module:
    """By torchao for x86, with ranges from the example."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    if not (path := stored(module, example_inputs, ".pt2")).exists():
        quantiser = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
        graph = torch.export.export(module, example_inputs, strict=True).module()  # or a shared ReLU fails
        observed = prepare_pt2e(graph, quantiser)
        observed(*example_inputs)
        torch.export.save(torch.export.export(convert_pt2e(observed), example_inputs), path)
    return torch.export.load(path).module()
