"""Name the arguments of a model that are not tensors. Every call gets the same values, so a build may hold them."""

import reprlib
from enum import Enum
from typing import Any

import numpy as np
import torch

from harness.core import fixed_values
from harness.core.errors import first_few
from harness.core.notes import Note
from harness.core.workload import Workload
from harness.models import inputs

_MAX_SHOWN_CHARACTERS = 100
_SHOWN_BY_VALUE = (bool, int, float, complex, str, bytes, slice, Enum, torch.dtype, torch.device, type(None))


def _shown(value: Any) -> str:
    """Return a plain value as Python writes it. Any other object is shown by its type, since it may print anything."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, _SHOWN_BY_VALUE):
        return f"<{type(value).__name__}>"
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = _MAX_SHOWN_CHARACTERS
    return printer.repr(value)


def of(workload: Workload) -> dict[str, str]:
    """Return each value among the workload's arguments that is not a tensor, by its path, such as "options['beam']"."""
    leaves = inputs.arguments_of(workload)
    return {path: _shown(leaf) for _, path, leaf in leaves if not isinstance(leaf, torch.Tensor)}


def note_on(fixed: dict[str, str]) -> Note:
    """Return the note that tells the user for which values of these arguments a status holds."""

    def sentence(values: dict[str, str]) -> str:
        listed = first_few([f"{path}={value}" for path, value in values.items()])
        return f"It is built and verified only for {listed}, since only tensors are varied."

    return Note(sentence(fixed), redacted=sentence(fixed_values.public(fixed)))
