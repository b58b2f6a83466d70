"""Load a model by calling a function in a user's FILE.py."""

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
from harness.models import application


def describe_error(error: BaseException) -> str:
    """Return the error as one line, with the file and line of the innermost frame that is in the user's code."""
    user_frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if user_code.is_user_code(frame.filename)
    ]
    return one_line(error) + (
        f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})" if user_frames else ""
    )


def import_model(file: str) -> ModuleType:
    """Import the file with fixed seeds, so that the random numbers it draws at import are equal in every worker."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return user_code.import_file(Path(file), "model")


def as_workload(built: Any, producer: str) -> Workload:
    """Check what a user's function returned, and convert it to a `Workload`. Errors call that function `producer`."""
    if isinstance(built, tuple | list) and len(built) == 2:
        built = Workload(module=built[0], inputs=built[1])
    if not isinstance(built, Workload):
        raise BadInput(f"{producer} returned {type(built).__name__}, not (module, example_inputs) or a Workload")
    inputs: Any = built.inputs
    if isinstance(inputs, Mapping):
        built = replace(built, inputs=(), kwargs={**inputs, **built.kwargs})
    elif isinstance(inputs, torch.Tensor | np.ndarray | str):
        built = replace(built, inputs=(inputs,))
    elif isinstance(inputs, tuple | list):
        built = replace(built, inputs=tuple(inputs))
    elif callable(built.module):
        raise BadInput(f"{producer} gave {type(inputs).__name__} as the inputs, which must be a tuple or a dict")
    module: Any = built.module
    return built if isinstance(module, torch.nn.Module) else application.wrapped(built, producer)


def load(file: str, function: str) -> Workload:
    """Import the file, call its function, and return the result as a workload."""
    step = "importing it"
    try:
        module = import_model(file)
        step = f"{function}()"
        built = getattr(module, function)()
    except (Exception, SystemExit) as error:
        raise BadInput(f"{step} raised {describe_error(error)}") from error
    return as_workload(built, step)
