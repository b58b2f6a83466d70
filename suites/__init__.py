"""The built-in models. `load` is public; every submodule is private."""

from __future__ import annotations

import os

from harness.core.workload import Workload
from suites import _catalog

__all__ = ["load"]


def load(name: str, weights: str | os.PathLike[str] | None = None) -> Workload:
    """A built-in model in eval mode, with a synthetic picture of its usual size.

    `weights` is a saved state dict with upstream's key names. Without it the weights are synthetic.
    """
    return _catalog.build(name, weights)
