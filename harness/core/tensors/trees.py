"""Walk and rebuild nested inputs and outputs. Each leaf has a path, such as `output['boxes'][0]`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch


def is_cache(value: Any) -> bool:
    """Return whether the value is a key-value cache from transformers, or a layer of such a cache."""
    return type(value).__module__ == "transformers.cache_utils"


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Return a copy of `tree` in which each leaf is replaced by `change(path, leaf)`."""
    if isinstance(tree, Mapping):
        # torch.compile traces this function inside our wrappers, and `copy.copy` of a plain dict would break the graph.
        mapping = copy.copy(tree) if isinstance(tree, dict) and type(tree) is not dict else {}
        for key, value in tree.items():
            mapping[key] = map_leaves(change, value, f"{path}[{key!r}]")
        return mapping
    if isinstance(tree, list | tuple):
        items = [map_leaves(change, value, f"{path}[{index}]") for index, value in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, SimpleNamespace):
        names = list(vars(tree))
    elif is_cache(tree):
        parts = vars(tree).items()
        names = [name for name, part in parts if name == "layers" or isinstance(part, torch.Tensor) or is_cache(part)]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree)]
    else:
        return change(path, tree)
    record = copy.copy(tree)
    for name in names:
        object.__setattr__(record, name, map_leaves(change, getattr(tree, name), f"{path}.{name}"))
    return record


def is_leaf(value: Any) -> bool:
    return "" in leaves(value)


def is_float_scalar(value: Any) -> bool:
    """Return whether the value is a single float in a tensor without axes, as a loss is."""
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.is_floating_point()


def leaves(tree: Any, root: str = "") -> dict[str, Any]:
    """Return every leaf by its path, in order."""
    by_path: dict[str, Any] = {}
    map_leaves(by_path.setdefault, tree, root)
    return by_path


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree).values() if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda _, leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def with_tensors(tree: Any, values: Sequence[Any]) -> Any:
    """Return a copy of `tree` with its tensors replaced by `values`, in order."""
    remaining = iter(values)
    return map_tensors(lambda _: next(remaining), tree)


def results(output: Any) -> dict[str, Any]:
    """Return the leaves of a model's output by path, leaving out strings and None."""
    return {path: leaf for path, leaf in leaves(output, "output").items() if not isinstance(leaf, str | None)}
