"""Export to ONNX with PyTorch's older exporter, which records one call of the model."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.core.tensors import trees

_READS_VALUES = {"__bool__", "__int__", "__float__", "__array__", "item", "tolist", "numpy", "equal", "allclose"}
_READS_SHAPE = {"size", "numel"}  # methods that read only a shape, but return tensors during a trace


class _NoValuesInPython(TorchFunctionMode):
    """Raises when the model's Python reads a value that depends on its inputs, which a trace would record as fixed."""

    def __init__(self) -> None:
        super().__init__()
        self._from_inputs = WeakIdKeyDictionary()

    def mark(self, tree: Any) -> None:
        """Record that the tensors in `tree` depend on the model's inputs."""
        for tensor in trees.tensors(tree):
            self._from_inputs[tensor] = True

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        depends = any(tensor in self._from_inputs for tensor in trees.tensors((args, kwargs)))
        if depends and name in _READS_VALUES:
            raise ValueError(f"the model reads a tensor in Python with {name}, and a trace would keep that one value")
        result = func(*args, **kwargs or {})
        if depends and name not in _READS_SHAPE and not isinstance(result, torch.Size):
            self.mark(args[0] if name == "__setitem__" else result)
        return result


class _Guarded(torch.nn.Module):
    """Runs a `Flat` module under `_NoValuesInPython`."""

    def __init__(self, flat: Any) -> None:
        super().__init__()
        self.module = flat.module  # The exporter names the file's nodes after this attribute, as it does for `Flat`.
        self._call = flat.forward

    def forward(self, *tensors: torch.Tensor) -> Any:
        with _NoValuesInPython() as guard:
            guard.mark(tensors)
            return self._call(*tensors)


def has_torchscript(module: torch.nn.Module) -> bool:
    return any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())


def is_own_exporter(module: torch.nn.Module) -> bool:
    """Return whether the model must be traced: it holds TorchScript, or a layer sets `exports_by_tracing`."""
    return has_torchscript(module) or any(getattr(layer, "exports_by_tracing", False) for layer in module.modules())


def write(
    flat: torch.nn.Module, example: tuple[torch.Tensor, ...], path: Path, free: Mapping[str, Sequence[int]]
) -> None:
    """Trace `flat` on `example`, and write the ONNX file. `free` maps the name of every input to its free axes."""
    traceable: Any = flat
    if has_torchscript(flat):  # The exporter's own tracer cannot enter a TorchScript module.
        traceable = torch.jit.trace(flat, example, check_trace=False)
    elif not is_own_exporter(flat):
        traceable = _Guarded(flat).eval()
    torch.onnx.export(traceable, example, path, input_names=list(free), dynamic_axes=free, dynamo=False)
