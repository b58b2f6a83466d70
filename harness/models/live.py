"""Send a module from the process that called `harness.run` to the workers, as a pickle."""

import json
import os
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from harness.core import user_code
from harness.core.errors import BadInput, one_line
from harness.core.model_spec import ModelSpec
from harness.core.workload import Workload


def _pickled(value: Any) -> bytes:
    """Pickle the value with the caller's own classes as they are in memory, since their files may have been edited."""
    try:
        with user_code.with_own_code():
            return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, RecursionError):
        # One of the caller's modules holds something that cannot be pickled, such as a lock. Refer to those modules by
        # name instead, so that the workers import them.
        return bytes(cloudpickle.dumps(value))


def send(model: Any, example: Any, folder: Path) -> ModelSpec:
    """Write the model, its example and the caller's `sys.path` into the folder, and return a spec that names them."""
    if isinstance(model, Workload) == (example is not None):
        raise BadInput("give harness.run a module and its example inputs, or a Workload alone")
    module = model.module if isinstance(model, Workload) else model
    name = module.__name__ if isinstance(module, FunctionType) else type(module).__name__
    try:
        (folder / "model.pkl").write_bytes(_pickled(model if example is None else (model, example)))
    except (pickle.PickleError, TypeError, RuntimeError, AttributeError) as error:
        raise BadInput(
            f"cannot send {name} to the workers ({one_line(error)}); run it from a FILE.py whose build() makes it"
        ) from error
    (folder / "model.json").write_text(json.dumps([os.path.abspath(entry) for entry in sys.path]))  # noqa: PTH100
    return ModelSpec(name, "live", file=str(folder / "model.pkl"))


def follow_imports(file: str) -> None:
    """Add the caller's `sys.path` to this process's, so that the modules which the pickle names can be imported."""
    sys.path += [entry for entry in json.loads(Path(file).with_suffix(".json").read_bytes()) if entry not in sys.path]


def receive(file: str) -> Any:
    """Read the pickle that `send` wrote. It is safe to unpickle, since this run wrote it in its private folder."""
    return pickle.loads(Path(file).read_bytes())
