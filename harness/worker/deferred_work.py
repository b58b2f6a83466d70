"""Detect a backend that ends its call before its outputs are computed, and make it finish them."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from harness.core.clock import Clock
from harness.core.tensors import trees
from harness.verify import arrays
from harness.verify.judge import Outputs

NOTE = "Its outputs may be computed only when they are read, so reading them is part of each timed call."

_PLAIN_LEAVES = (torch.Tensor, torch.nn.Parameter, np.ndarray)
_PLAIN_CONTAINERS = (dict, OrderedDict, list, tuple, SimpleNamespace)
# A read of the outputs counts as computation if it takes longer than a copy of them, by more than the call itself
# takes. It also counts if it takes this many times as long as a copy, and this share of the call's time.
_SLOW_READ_COPIES = 10
_SLOW_READ_SHARE = 0.05
_COPIES_TIMED = 3


def _is_subclass(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray) and type(leaf) not in _PLAIN_LEAVES


def read(output: Any) -> None:
    """Take every leaf out of its container, and read each leaf that is of a subclass, so that all are computed."""
    for leaf in trees.results(output).values():
        if _is_subclass(leaf):
            arrays.to_array(leaf)


def has_tensor_subclass(output: Any) -> bool:
    """Return whether any output is of a subclass of tensor or array, which may compute its values only when read."""
    return any(map(_is_subclass, trees.results(output).values()))


def own_containers(output: Any) -> set[str]:
    """Name the classes of the output's containers, other than Python's own. Such a class may run code when read."""
    if trees.is_leaf(output):
        return set()
    if isinstance(output, Mapping):
        items: Collection[Any] = output.values()
    else:
        items = output if isinstance(output, list | tuple) else getattr(output, "__dict__", {}).values()
    names = set() if type(output) in _PLAIN_CONTAINERS else {f"{type(output).__module__}.{type(output).__qualname__}"}
    return names.union(*map(own_containers, items))


def reads_slowly(read_s: float, call_s: float, outputs: Outputs, device: str) -> bool:
    """Return whether `read_s`, the quickest read of the outputs, is far longer than a copy from the device takes."""
    if read_s < _SLOW_READ_SHARE * call_s:
        return False
    finished = [torch.from_numpy(values).to(device) for values in outputs.values()]
    copies_s = []
    for _ in range(_COPIES_TIMED):
        started = Clock.seconds()
        arrays.to_arrays(finished)
        copies_s.append(Clock.seconds() - started)
    copy_s = min(copies_s)
    return read_s > min(_SLOW_READ_COPIES * copy_s, 2 * copy_s + call_s)
