"""Make the workload that a `ModelSpec` names."""

import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput
from harness.core.scripts import import_file
from harness.core.workload import Workload
from harness.sources.spec import ModelSpec
from suites import _catalog


def import_model(file: str) -> ModuleType:
    """Seeded, so that what the file draws at import is the same in every worker."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return import_file(Path(file), "model")


def _as_workload(built: Any, function: str) -> Workload:
    if isinstance(built, tuple | list) and len(built) == 2:
        built = Workload(module=built[0], inputs=built[1])
    if not isinstance(built, Workload):
        raise BadInput(f"{function}() returned {type(built).__name__}, not (module, example_inputs) or a Workload")
    module: Any = built.module
    inputs: Any = built.inputs
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"{function}() gave {type(module).__name__} as the module, which must be a torch.nn.Module")
    if isinstance(inputs, Mapping):
        return replace(built, inputs=(), kwargs={**inputs, **built.kwargs})
    if isinstance(inputs, torch.Tensor):
        return replace(built, inputs=(inputs,))
    if not isinstance(inputs, tuple | list):
        raise BadInput(f"{function}() gave {type(inputs).__name__} as the inputs, which must be a tuple or a dict")
    return replace(built, inputs=tuple(inputs))


def load(spec: ModelSpec) -> Workload:
    if spec.file is None:
        return _catalog.build(spec.name, batch=spec.batch, size=spec.size)
    return _as_workload(getattr(import_model(spec.file), spec.function)(), spec.function)
