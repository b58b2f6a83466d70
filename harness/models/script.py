"""A model from a user's FILE.py."""

import random
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from harness.core import user_code
from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload


def blamed(error: BaseException) -> str:
    """The error in one line, with the last place in the user's own code that it passed."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if user_code.is_user_code(frame.filename)]
    return one_line(error) + (f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else "")


def import_model(file: str) -> ModuleType:
    """Import the file with fixed seeds, so that what it draws at import is the same in every worker."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return user_code.import_file(Path(file), "model")


def as_workload(built: Any, origin: str) -> Workload:
    """What a user's function returned, as a `Workload`. `origin` names that function in errors."""
    if isinstance(built, tuple | list) and len(built) == 2:
        built = Workload(module=built[0], inputs=built[1])
    if not isinstance(built, Workload):
        raise BadInput(f"{origin} returned {type(built).__name__}, not (module, example_inputs) or a Workload")
    module: Any = built.module
    inputs: Any = built.inputs
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"{origin} has {type(module).__name__} as the module, which must be a torch.nn.Module")
    if isinstance(inputs, Mapping):
        return replace(built, inputs=(), kwargs={**inputs, **built.kwargs})
    if isinstance(inputs, torch.Tensor):
        return replace(built, inputs=(inputs,))
    if not isinstance(inputs, tuple | list):
        raise BadInput(f"{origin} has {type(inputs).__name__} as the inputs, which must be a tuple or a dict")
    return replace(built, inputs=tuple(inputs))


def load(file: str, function: str) -> Workload:
    step = "importing it"
    try:
        module, step = import_model(file), f"{function}()"
        built = getattr(module, function)()
    except (Exception, SystemExit) as error:
        raise BadInput(f"{step} raised {blamed(error)}") from error
    return as_workload(built, step)
