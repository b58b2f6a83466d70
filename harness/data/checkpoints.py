"""Find the sets of weights in a file: safetensors, state dicts however wrapped, or whole pickled modules."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import BadInput, one_line
from harness.data import pickles

State = dict[str, torch.Tensor]

_MAX_DEPTH = 4
_CLASS_NAME_KEYS = ("names", "class_names", "classes", "class_to_idx")  # as training scripts save them


@dataclass
class Checkpoint:
    """The content of a weights file, which may hold several sets of weights.

    `states` maps the dotted keys that lead to each set to its tensors. `names` holds the class names, if the file has
    them. The model decides which set is used, and `weights.choose` then describes that choice in `note`.
    """

    file: str
    states: dict[str, State]
    names: list[str] | None = None
    note: str | None = None

    def all_keys(self) -> Iterator[str]:
        return (key for state in self.states.values() for key in state)


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a pickled object, or an empty dict for any other value."""
    return value.state if isinstance(value, pickles.Record) and isinstance(value.state, dict) else {}


def _module_state(module: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the entries of the state dict of a module that was pickled whole."""
    attributes = _attributes(module)
    transient = attributes.get("_non_persistent_buffers_set", ())
    if isinstance(transient, pickles.Record):  # Old pickle protocols write a set as a call.
        transient = [name for names in transient.arguments for name in names]
    for name, value in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
        if name not in transient and (tensor := pickles.tensor_of(value)) is not None:
            yield prefix + name, tensor
    for name, child in attributes["_modules"].items():
        if child is not None:
            yield from _module_state(child, f"{prefix}{name}.")


def _containers(content: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, State, dict[str, Any]]]:
    """Yield the dotted keys, the tensors and all the entries of each module, dict, list or tuple in `content`.

    An optimizer's state is skipped.
    """
    if not isinstance(content, dict | list | tuple) or len(path) > _MAX_DEPTH or id(content) in seen:
        return
    seen.add(id(content))
    if "_modules" in (attributes := _attributes(content)):
        yield ".".join(path), dict(_module_state(content)), attributes
        return
    items = (content or attributes).items() if isinstance(content, dict) else enumerate(content)
    entries = {str(key): value for key, value in items if isinstance(key, str | int) and "optimizer" not in str(key)}
    state = {key: tensor for key, value in entries.items() if (tensor := pickles.tensor_of(value)) is not None}
    yield ".".join(path), state, entries
    for key, value in entries.items():
        if key not in state:
            yield from _containers(value, (*path, key), seen)


def _class_names(saved: Any) -> list[str] | None:
    """Return the class names from a list, or from a dict that maps indices to names or names to indices.

    Return None for any other value.
    """
    if isinstance(saved, dict):
        if all(isinstance(number, int) for number in saved.values()):
            saved = {number: name for name, number in saved.items()}
        saved = [saved.get(number, saved.get(str(number))) for number in range(len(saved))]
    if isinstance(saved, list | tuple) and saved and all(isinstance(name, str) for name in saved):
        return list(saved)
    return None


def _read_content(path: Path) -> tuple[dict[str, State], list[str] | None]:
    """Return the file's sets of tensors, and its class names."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise BadInput("it is only a Git LFS pointer; run 'git lfs pull'")
    if head[8:9] == b"{":
        from safetensors.torch import load_file

        return {"": load_file(path)}, None
    containers = list(_containers(pickles.load(path), (), set()))
    if not (states := {place: state for place, state, _ in containers if state}):
        raise BadInput("it holds no tensors (objects that can run code are never loaded)")
    if "state_dict" in states and "steps" in states.get("ema_state_dict", ()):
        del states["ema_state_dict"]  # MMEngine swaps the two as it saves, so the average is in `state_dict`.
    return states, next(
        filter(None, (_class_names(entries.get(key)) for _, _, entries in containers for key in _CLASS_NAME_KEYS)), None
    )


def read(file: str | os.PathLike[str]) -> Checkpoint:
    """Read a weights file without running any code from it. Raise `BadInput` if it cannot be read."""
    try:
        return Checkpoint(os.fspath(file), *_read_content(Path(file).expanduser()))
    except BadInput as error:
        raise BadInput(f"cannot read weights from {file}: {error}") from error
    except OSError as error:
        raise BadInput(f"cannot read weights from {file}: {error.strerror or error}") from error
    except Exception as error:
        raise BadInput(
            f"cannot read weights from {file}: it is truncated, damaged or not a weights file ({one_line(error)})"
        ) from error
