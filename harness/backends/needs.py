"""What several backends need from the machine. Each function says what is lacking and what would help, or None."""

import os
import shutil
import sys
from importlib.util import find_spec

import torch


def gpu(device: str) -> str | None:
    if device != "cuda" or torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "This build of PyTorch has no CUDA; install one that has, on a machine with an NVIDIA GPU."
    return "No NVIDIA GPU is visible; use a machine that has one, with a current driver ('nvidia-smi' must list it)."


def extra(package: str, name: str) -> str | None:
    return None if find_spec(package) else f"{package} is not installed; install torchderby's {name!r} extra."


def cxx() -> str | None:
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if shutil.which(compiler):
        return None
    return f"The C++ compiler {compiler!r} was not found; install one (apt install g++), or name it in CXX."
