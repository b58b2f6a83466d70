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

_IN_INTEGERS = re.compile(r"qconv|qlinear")  # oneDNN's operators


def require_integers(code: str) -> None:
    if not _IN_INTEGERS.search(code):
        raise RuntimeError("PyTorch has no integer kernel for any layer of this graph, so it would run in fp32")


class Quantised(InTorch):
    reads: Form = "exported"
    times_kernels = False

    def unavailable(self, device: str) -> str | None:
        if device != "cpu" or platform.machine() != "x86_64":
            return "PyTorch's int8 is set up here only for x86 CPUs."
        return needs.module("torchao", ["torchao"]) or super().unavailable(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return "PyTorch's int8 is built for one shape, so it cannot serve several, or generate." if dynamic else None

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=["torch", "torchao"])

    def reproduction(self, device: str) -> Reproduction | None:
        return None
