"""The code that eager and Inductor share at int8.

Both read a program that torchao has quantised, and copy that program into their artefact.
"""

import platform
import re
from pathlib import Path

from harness.backends import needs
from harness.backends.pytorch import InTorch
from harness.backends.torchao import runtime
from harness.core.backend import Deployment, Form, Reproduction

_IN_INTEGERS = re.compile(r"qconv|qlinear")  # the names of oneDNN's integer operators


def require_integers(code: str) -> None:
    """Raise unless the generated Python `code` calls at least one integer operator."""
    if not _IN_INTEGERS.search(code):
        raise RuntimeError("PyTorch has no integer kernel for any layer of this graph, so it would run in fp32")


class Quantised(InTorch):
    """The base class of the backends that run a program that torchao has quantised for an x86 CPU."""

    reads: Form = "exported"
    times_kernels = False

    def unavailable(self, device: str) -> str | None:
        if device != "cpu" or platform.machine() != "x86_64":
            return "torchderby supports PyTorch's int8 only on x86 CPUs."
        return needs.module("torchao", ["torchao"]) or super().unavailable(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        if dynamic:
            return "PyTorch's int8 is built for a single shape, so it supports neither several shapes nor generation."
        return None

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=["torch", "torchao"])

    def reproduction(self, device: str) -> Reproduction | None:
        return None
