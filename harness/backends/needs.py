"""What backends need of the machine, of a precision and of an option's value.

Each function returns what is wrong, for `Backend.unavailable`, `declines` or `refuses`, or None if nothing is.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import one_line

_USUAL_TOOLKIT = "/usr/local/cuda"
_AMPERE = (8, 0)  # the first compute capability with tf32 and bf16
_PRECISION_REASONS = {
    "amp": "Mixed precision is PyTorch's autocast, which its file does not carry; use fp16 or bf16.",
    "int8": "It does not run a quantised graph in integers here.",
}
_OPTION_KINDS = {bool: "true or false", int: "a whole number, 0 or more", float: "a number above 0", str: "text"}


def _has_kernels_for(capability: int) -> bool:
    """Machine code serves later GPUs of its own generation, and PTX all later ones."""
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    return any(one <= capability and (kind == "compute" or one // 10 == capability // 10) for kind, one in built)


def unusable_gpu() -> str | None:
    """Why a CUDA build of PyTorch cannot use the GPU that this machine has."""
    if torch.version.cuda is None or not torch.cuda.device_count():  # which asks NVML, and so any driver answers
        return None
    ours = f"This PyTorch is built for CUDA {torch.version.cuda}"
    try:
        major, minor = torch.cuda.get_device_capability()
    except RuntimeError as error:
        if found := re.search(r"too old \(found version (\d+)\)", str(error)):
            driver = f"CUDA {int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"
            return f"{ours}, and the NVIDIA driver only for {driver}; update the driver, or install a PyTorch for it."
        return f"{ours}, and cannot start it on this machine's GPU ({one_line(error)}); repair the NVIDIA driver."
    if _has_kernels_for(10 * major + minor):
        return None
    gpu_name = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
    return f"{ours}, and has no kernels for the {gpu_name}; install a PyTorch that has."


def gpu(device: str) -> str | None:
    if device != "cuda":
        return None
    if torch.version.cuda is None:
        return "This build of PyTorch has no CUDA; install one that has, on a machine with an NVIDIA GPU."
    if not torch.cuda.device_count():
        return "No NVIDIA GPU is visible; use a machine that has one ('nvidia-smi' must list it)."
    return unusable_gpu()


def nvcc() -> Path | None:
    """The CUDA toolkit's compiler, from the places where PyTorch and TVM look for it."""
    named = [f"{home}/bin/nvcc" for home in filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))]
    found = next(filter(None, map(shutil.which, [*named, "nvcc", f"{_USUAL_TOOLKIT}/bin/nvcc"])), None)
    return Path(found) if found else None


def cuda_toolkit(device: str) -> str | None:
    if device != "cuda" or nvcc():
        return None
    return "The CUDA toolkit, which it needs on a GPU, was not found; install it, or name its folder in CUDA_HOME."


def install(name: str, requirements: Sequence[str]) -> str:
    return f"{name} is not installed; add it with: {shlex.join(['pip', 'install', *requirements])}"


def module(name: str, requirements: Sequence[str]) -> str | None:
    return None if find_spec(name) else install(name, requirements)


def torchscript() -> str | None:
    if hasattr(torch.jit, "trace"):
        return None
    return f"PyTorch {torch.__version__} no longer has TorchScript; it needs 2.15 or earlier."


def cxx() -> str | None:
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler):
        return None
    return f"The C++ compiler {compiler!r} was not found; install one (apt install g++), or name it in CXX."


def precision(device: str, wanted: str, supported: Collection[str]) -> str | None:
    """For a runtime that has the `supported` precisions on this device, and would silently replace the others."""
    if device == "cpu" and wanted == "tf32":
        return "TF32 exists only on NVIDIA GPUs."
    needs_ampere = device != "cpu" and wanted in ("tf32", "bf16")
    if needs_ampere and torch.cuda.is_available() and torch.cuda.get_device_capability() < _AMPERE:
        return f"This GPU has no {wanted}, which came with Ampere."
    if wanted in supported:
        return None
    place = "a CPU" if device == "cpu" else "a GPU"
    return _PRECISION_REASONS.get(wanted, f"On {place} it would quietly compute {wanted} in another precision.")


def option(name: str, value: Any, known: Mapping[str, type]) -> str | None:
    """`known` has the type of each option that the backend takes."""
    if name not in known:
        return f"its options are {', '.join(known)}" if known else "it takes no options"
    kind = known[name]
    if kind is float:
        fits = type(value) in (int, float) and value > 0
    elif kind is int:
        fits = type(value) is int and value >= 0
    else:
        fits = type(value) is kind
    return None if fits else f"{name} must be {_OPTION_KINDS[kind]}"
