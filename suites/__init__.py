"""The built-in models, each in its own module or package. Of the harness, they import only `core` and `data`.

`load` is the only public name. The harness finds the models through `catalog`.
"""

import importlib
import os

from harness.core.workload import Workload
from suites import catalog

__all__ = ["load"]


def load(name: str, weights: str | os.PathLike[str] | None = None) -> Workload:
    """Return a built-in model in eval mode, with a synthetic image of its usual size as the example input.

    `weights` is any file that `--weights` accepts. Without it, the weights are synthetic.
    """
    if weights is None:
        return catalog.build(name)
    # `checkpoints` imports torch, which importing `suites.catalog` must not do.
    checkpoints = importlib.import_module("harness.data.checkpoints")
    return catalog.build(name, weights=checkpoints.read(weights))
