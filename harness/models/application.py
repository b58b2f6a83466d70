"""Present any callable that uses modules as a single module, so that it is copied, moved and verified like one."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import torch

from harness.core import user_code
from harness.core.errors import BadInput
from harness.core.tensors import reachable, trees
from harness.core.workload import Workload


def _restored(pickled: bytes) -> "Application":
    application = Application.__new__(Application)
    vars(application).update(pickle.loads(pickled))
    return application


class Application(torch.nn.Module):
    """Calls a function or an object, whose modules are this module's submodules.

    Inputs are verified as tensors. Those at `array_paths` are handed to the callable as NumPy arrays. With
    `takes_text`, the first input holds the bytes of a text, and the callable gets that text.
    """

    def __init__(self, function: Callable[..., Any], array_paths: Sequence[str], takes_text: bool) -> None:
        super().__init__()
        self.torchderby_function = function
        self.array_paths = array_paths
        self.takes_text = takes_text
        for path, module in reachable.outermost_modules(function).items():
            *outer_names, name = path.split(".")
            holder: torch.nn.Module = self
            for outer in outer_names:
                if outer not in dict(holder.named_children()):
                    holder.add_module(outer, torch.nn.Module().eval())
                holder = holder.get_submodule(outer)
            holder.add_module(name, module)
        self.training = False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.array_paths:
            inputs, kwargs = trees.map_leaves(self._as_given, (inputs, kwargs))
        if self.takes_text:
            inputs = (inputs[0].numpy(force=True).tobytes().replace(b"\0", b"").decode(errors="ignore"), *inputs[1:])
        return self.torchderby_function(*inputs, **kwargs)

    def _as_given(self, path: str, leaf: Any) -> Any:
        return leaf.numpy(force=True) if path in self.array_paths else leaf

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the user's functions with their globals, so that a copy of a function calls the copied modules."""
        with user_code.with_own_code():
            return _restored, (cloudpickle.dumps(vars(self)),)


def _bytes_of(texts: Sequence[str], max_length: int | None = None, padding: Any = None, **_: Any) -> dict[str, Any]:
    """Return the bytes of a single text, in the form that a tokeniser from transformers returns its tokens."""
    encoded = texts[0].encode()[:max_length].ljust(max_length if padding and max_length else 1, b"\0")
    return {"input_ids": np.frombuffer(encoded, np.uint8)[None].copy()}


def wrapped(workload: Workload, producer: str) -> Workload:
    """Return the workload with an `Application` in place of its callable. Errors call its origin `producer`."""
    function: Any = workload.module
    if not callable(function) or not reachable.outermost_modules(function):
        raise BadInput(
            f"{producer} gave {type(function).__name__} as the module, which must be a torch.nn.Module, or a callable "
            "that holds modules in its attributes, its closure or its globals"
        )
    arguments = workload.inputs, dict(workload.kwargs)
    array_paths = [path for path, leaf in trees.leaves(arguments).items() if isinstance(leaf, np.ndarray)]
    inputs, kwargs = trees.map_leaves(lambda path, leaf: torch.tensor(leaf) if path in array_paths else leaf, arguments)
    takes_text = bool(inputs) and isinstance(inputs[0], str) and not trees.tensors((inputs, kwargs))
    if takes_text:
        inputs = (torch.from_numpy(_bytes_of(inputs[:1])["input_ids"]), *inputs[1:])
        workload = replace(workload, tokenizer=_bytes_of)
    return replace(workload, module=Application(function, array_paths, takes_text), inputs=inputs, kwargs=kwargs)
