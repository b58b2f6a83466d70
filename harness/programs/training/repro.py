"""Compare a compiled module's loss, gradients and buffers with eager's in float64: python repro.py

The script exits with status 1 if the fault occurs, and with 0 if it does not. case.json has its settings. case.pt holds
the whole pickled module, which returns a loss, and its arguments. Loading it runs code.
"""

import copy
import gc
import json
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

_EAGER_MULTIPLE = 10  # A result is wrong if it is this many times as far from float64 as eager's, and beyond `allowed`.
_NEGLIGIBLE = 1e-3  # A tensor whose norm is below this share of the largest is zero but for rounding.

Compile = Callable[[Any, Any], Any]


def _compiler(folder: Path, settings: Mapping[str, Any]) -> Compile:
    from torch._inductor import config

    for name, value in settings["options"].items():
        setattr(config, name, value)
    if (script := folder / "backend.py").exists():
        compile_with_script: Compile = runpy.run_path(str(script))["compile"]
        return compile_with_script
    torch.compiler.reset()
    return lambda module, _: torch.compile(module, mode=settings["mode"])


def _leaf(value: Any, dtype: torch.dtype | None) -> Any:
    """Return a copy of an argument. A float that needed a gradient in the whole model needs one here."""
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    copied = value.detach().to(dtype if value.is_floating_point() else None, copy=True)
    return copied.requires_grad_(value.requires_grad)


def _results(case: Any, compiled: Compile, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
    """Run the forward and the backward pass on a copy of the case, and return what they compute, by name."""
    module = copy.deepcopy(case["module"]).to(dtype)
    inputs = tuple(_leaf(value, dtype) for value in case["inputs"])
    kwargs = {name: _leaf(value, dtype) for name, value in case["kwargs"].items()}
    function = compiled(module, inputs or kwargs)
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if buffer.is_floating_point()}
    torch.manual_seed(0)
    loss = function(*inputs, **kwargs)
    if loss.requires_grad:
        loss.backward()
    leaves = {
        **dict(module.named_parameters()),
        **{f"input {key}": value for key, value in [*enumerate(inputs), *kwargs.items()]},
    }
    results = {"the loss": loss.detach()}
    for name, leaf in leaves.items():
        if getattr(leaf, "requires_grad", False) or isinstance(leaf, torch.nn.Parameter):
            results[f"the gradient of {name}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
    return results | {f"the change of {name}": module.get_buffer(name) - before for name, before in buffers.items()}


def _stand_in_for(names: list[str]) -> None:
    """Make a Python module for the pickled code of each that is absent, since Dynamo looks up globals in it."""
    made = {name: sys.modules.setdefault(name, ModuleType(name)) for name in names if name not in sys.modules}
    for value in gc.get_objects() if made else ():
        if type(value) is FunctionType and (module := made.get(value.__globals__.get("__name__", ""))):
            vars(module).update(value.__globals__)


def faults(folder: Path) -> list[str]:
    """Return a sentence on each result that the compiler gets wrong for the case in this folder."""
    settings = json.loads((folder / "case.json").read_bytes())
    case = torch.load(folder / "case.pt", weights_only=False)
    _stand_in_for(case["pickled_code"])
    exact = _results(case, lambda module, _: module, torch.float64)
    eager = _results(case, lambda module, _: module)
    got = _results(case, _compiler(folder, settings))
    least = _NEGLIGIBLE * max(float(values.nan_to_num().norm()) for values in exact.values())
    found = []
    for name, values in exact.items():
        scale = max(float(values.norm()), least, 1e-30)
        own, error = (float((side.get(name, 0) - values).norm()) / scale for side in (eager, got))
        if own == own and not error <= max(_EAGER_MULTIPLE * own, settings["allowed"]):
            found.append(f"{name} is off by {error:.1e} of its norm, and in eager by {own:.1e}")
    return found


if __name__ == "__main__":
    wrong = faults(Path(__file__).parent)
    print("The fault is there:" if wrong else "The results are right.", *wrong, sep="\n")
    sys.exit(bool(wrong))
