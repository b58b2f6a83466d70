"""Checks of the machine, a precision or an option, which the backends share.

Each check returns a message that says what is wrong, or None if nothing is wrong. A backend returns that message from
`Backend.unavailable`, `Backend.declines` or `Backend.refuses`.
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
    "amp": "Mixed precision needs PyTorch's autocast, which an exported model does not include; use fp16 or bf16.",
    "int8": "This backend does not run a quantised model in int8 on this device.",
}
_ALLOWED_VALUES = {bool: "true or false", int: "a whole number, 0 or more", float: "a number above 0", str: "text"}


def _has_kernels_for(capability: int) -> bool:
    """Return whether this PyTorch has kernels for a compute capability, which is given as 86 for 8.6.

    Machine code ("sm") also runs on later GPUs of the same generation, and PTX ("compute") runs on all later GPUs.
    """
    targets = re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    return any(
        int(built_for) <= capability and (prefix == "compute" or int(built_for) // 10 == capability // 10)
        for prefix, built_for in targets
    )


def unusable_gpu() -> str | None:
    """Return why a CUDA build of PyTorch cannot use this machine's GPU, or None if it can or there is no GPU."""
    # `device_count` asks NVML, so it works even with a driver that is too old for this PyTorch.
    if torch.version.cuda is None or not torch.cuda.device_count():
        return None
    intro = f"This PyTorch is built for CUDA {torch.version.cuda}"
    try:
        major, minor = torch.cuda.get_device_capability()
    except RuntimeError as error:
        if match := re.search(r"too old \(found version (\d+)\)", str(error)):
            driver = f"CUDA {int(match[1]) // 1000}.{int(match[1]) % 1000 // 10}"
            return f"{intro}, and the NVIDIA driver only for {driver}; update the driver, or install a PyTorch for it."
        return f"{intro}, and cannot start CUDA on this machine's GPU ({one_line(error)}); repair the NVIDIA driver."
    if _has_kernels_for(10 * major + minor):
        return None
    gpu_name = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
    return f"{intro}, and has no kernels for the {gpu_name}; install a PyTorch that supports this GPU."


def gpu(device: str) -> str | None:
    """Check that PyTorch can use a GPU, if `device` is CUDA."""
    if device != "cuda":
        return None
    if torch.version.cuda is None:
        return "This build of PyTorch has no CUDA; install a CUDA build, on a machine with an NVIDIA GPU."
    if not torch.cuda.device_count():
        return "No NVIDIA GPU is visible; use a machine that has one ('nvidia-smi' must list it)."
    return unusable_gpu()


def nvcc() -> Path | None:
    """Return the path of the CUDA toolkit's compiler, or None if it is not where PyTorch and TVM look for it."""
    from_environment = [f"{home}/bin/nvcc" for home in filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))]
    path = next(filter(None, map(shutil.which, [*from_environment, "nvcc", f"{_USUAL_TOOLKIT}/bin/nvcc"])), None)
    return Path(path) if path else None


def cuda_toolkit(device: str) -> str | None:
    """Check that the CUDA toolkit is installed, if `device` is CUDA."""
    if device != "cuda" or nvcc():
        return None
    return "The CUDA toolkit, which this backend needs on a GPU, was not found; install it, or set CUDA_HOME."


def install(name: str, requirements: Sequence[str]) -> str:
    """Return the message that `name` is not installed, with the pip command that installs `requirements`."""
    return f"{name} is not installed; add it with: {shlex.join(['pip', 'install', *requirements])}"


def module(name: str, requirements: Sequence[str]) -> str | None:
    """Check that the module `name` is installed, without importing it."""
    return None if find_spec(name) else install(name, requirements)


def torchscript() -> str | None:
    """Check that this PyTorch has TorchScript."""
    if hasattr(torch.jit, "trace"):
        return None
    return f"PyTorch {torch.__version__} has no TorchScript; install PyTorch 2.15 or earlier."


def cxx() -> str | None:
    """Check that a C++ compiler is installed."""
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler):
        return None
    return f"The C++ compiler {compiler!r} was not found; install one (apt install g++), or name it in CXX."


def precision(device: str, requested: str, supported: Collection[str]) -> str | None:
    """Check that the device and the runtime both have the `requested` precision.

    `supported` lists the runtime's precisions on this device. The runtime would silently replace any other precision.
    """
    if device == "cpu" and requested == "tf32":
        return "TF32 exists only on NVIDIA GPUs."
    needs_ampere = device != "cpu" and requested in ("tf32", "bf16")
    if needs_ampere and torch.cuda.is_available() and torch.cuda.get_device_capability() < _AMPERE:
        return f"This GPU has no {requested}, which needs Ampere or later."
    if requested in supported:
        return None
    hardware = "a CPU" if device == "cpu" else "a GPU"
    return _PRECISION_REASONS.get(
        requested, f"On {hardware} this backend would silently compute {requested} in another precision."
    )


def option(name: str, value: Any, option_types: Mapping[str, type]) -> str | None:
    """Check an option's name and value. `option_types` has the type of each option that the backend takes."""
    if name not in option_types:
        return f"its options are {', '.join(option_types)}" if option_types else "it takes no options"
    expected_type = option_types[name]
    if expected_type is float:
        fits = type(value) in (int, float) and value > 0
    elif expected_type is int:
        fits = type(value) is int and value >= 0
    else:
        fits = type(value) is expected_type
    return None if fits else f"{name} must be {_ALLOWED_VALUES[expected_type]}"
