"""Run an AOTInductor package. The package holds machine code for the type of hardware that built it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PACKAGE = "model.pt2"


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    model = torch._inductor.aoti_load_package(str(folder / "artefact" / PACKAGE))
    return lambda inputs: model(*inputs)
