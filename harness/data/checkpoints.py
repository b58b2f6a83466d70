"""Find the weights in a file: safetensors, a state dict however wrapped, or a whole pickled module."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import BadInput, one_line
from harness.data import pickles

State = dict[str, torch.Tensor]

# Where training scripts put the weights, the ones to deploy first.
_HOMES = (
    "ema",
    "model_ema",
    "state_dict_ema",
    "ema_state_dict",
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "net",
)
_WRAPPERS = ("module.", "_orig_mod.")  # of DataParallel and of torch.compile
_DEEPEST = 3


@dataclass(frozen=True)
class Checkpoint:
    """`names` are the classes', if the file has them. `note` says which weights were taken, if there was a choice."""

    file: str
    state: State
    names: list[str] | None = None
    note: str | None = None


def _attributes(value: Any) -> dict[str, Any]:
    return value.state if isinstance(value, pickles.Record) and isinstance(value.state, dict) else {}


def _module_state(module: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    parts = _attributes(module)
    passing = parts.get("_non_persistent_buffers_set", ())
    passing = [name for names in passing.arguments for name in names] if hasattr(passing, "arguments") else passing
    for name, value in (*parts["_parameters"].items(), *parts["_buffers"].items()):
        if name not in passing and (tensor := pickles.tensor_of(value)) is not None:
            yield prefix + name, tensor
    for name, child in parts["_modules"].items():
        if child is not None:
            yield from _module_state(child, f"{prefix}{name}.")


def _states(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], State, Any]]:
    """Each set of weights, with the keys that lead to it and the class names beside it."""
    if "_modules" in _attributes(content):
        yield path, dict(_module_state(content)), _attributes(content).get("names")
    elif isinstance(content, dict) and len(path) <= _DEEPEST:
        named = {key: value for key, value in content.items() if isinstance(key, str)}
        if state := {key: tensor for key, value in named.items() if (tensor := pickles.tensor_of(value)) is not None}:
            yield path, state, None
        for key, value in named.items():
            if "optim" not in key:
                yield from ((*found, names or content.get("names")) for *found, names in _states(value, (*path, key)))  # type: ignore[misc]


def _choose(content: Any) -> tuple[State, Any, str | None]:
    found = list(_states(content))
    if not found:
        raise BadInput("it holds no tensors (objects that can run code are never made)")
    most = max(len(state) for _, state, _ in found)
    found = [one for one in found if 2 * len(one[1]) > most or set(one[0]) & set(_HOMES)]
    ranks = [min((_HOMES.index(key) for key in path if key in _HOMES), default=len(_HOMES)) for path, _, _ in found]
    best = [one for one, rank in zip(found, ranks, strict=True) if rank == min(ranks)]
    if len(best) > 1:
        places = ", ".join(repr(".".join(path)) for path, _, _ in best[:5])
        raise BadInput(f"it holds several sets of weights ({places}); save the one that you want by itself")
    path, state, names = best[0]
    return state, names, f"Of the file's weights, those under {'.'.join(path)!r} are used." if found[1:] else None


def _content(path: Path) -> tuple[State, Any, str | None]:
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise BadInput("it is only a Git LFS pointer; run 'git lfs pull'")
    if head[8:9] == b"{":
        from safetensors.torch import load_file

        return load_file(path), None, None
    return _choose(pickles.load(path))


def _plain(key: str) -> str:
    while key.startswith(_WRAPPERS):
        key = key.partition(".")[2]
    return key


def read(file: str | os.PathLike[str]) -> Checkpoint:
    try:
        state, names, note = _content(Path(file).expanduser())
    except BadInput as error:
        raise BadInput(f"cannot read weights from {file}: {error}") from error
    except OSError as error:
        raise BadInput(f"cannot read weights from {file}: {error.strerror or error}") from error
    except Exception as error:
        raise BadInput(
            f"cannot read weights from {file}: it is truncated, damaged or no weights file ({one_line(error)})"
        ) from error
    if all(key.startswith(_WRAPPERS) or "." not in key for key in state):
        state = {_plain(key): value for key, value in state.items() if key != "n_averaged"}  # an average's counter
    names = list(names.values()) if isinstance(names, dict) else names
    named = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return Checkpoint(os.fspath(file), state, list(names) if named else None, note)
