"""Find the layer nearest the loss whose backward pass a backend gets wrong, and write a script that shows it.

Verification names the first parameter from the loss whose gradient is wrong. The fault lies in that parameter's layer,
or between it and the next layer that has parameters. Each module there is compiled by itself, from the loss backwards,
and then each module around them, until one shows the fault.
"""

import json
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from harness.backends.export import locations
from harness.core import user_code
from harness.core.diagnosis import Part
from harness.core.job import Job
from harness.core.protocol import LocatedFault, LocateFault
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models.mixed_precision import ReducedPrecision
from harness.models.restoring import fresh_workload
from harness.programs.training import losses, repro
from harness.programs.training.step import AS_EAGER_DRAWS

_MAX_BUILDS = 16
_OURS = ("harness.", "suites.")


class _Call(NamedTuple):
    """A call of a module within the forward pass. The path is empty for the whole model with its loss."""

    path: str
    module: torch.nn.Module
    inputs: tuple[Any, ...]
    kwargs: dict[str, Any]


def _calls(workload: Workload) -> list[_Call]:
    """Run the forward pass, and return each call of a module below the network, in the order in which they end."""
    calls = []
    begun = []

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def enter(path: str, module: torch.nn.Module, inputs: Any, kwargs: Any) -> None:
        begun.append(_Call(path, module, *trees.map_tensors(copy, (inputs, kwargs))))

    with ExitStack() as stack, torch.enable_grad():
        for path, module in losses.part_of(workload).network.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(lambda *_: calls.append(begun.pop())))
        workload.module(*workload.inputs, **workload.kwargs)
    losses.part_of(workload).rewind()
    return calls


def _suspects(calls: list[_Call], layer: str) -> list[_Call]:
    """Return the calls that may hold the fault, if `layer` has the first wrong gradient. The innermost come first."""
    own = max((place for place, call in enumerate(calls) if call.path == layer), default=len(calls))
    later = (place for place in range(own + 1, len(calls)) if [*calls[place].module.parameters(recurse=False)])
    between = calls[own : next(later, len(calls)) + 1]
    around = [call for call in calls if any(inner.path.startswith(f"{call.path}.") for inner in between)]
    by_size = sorted([*reversed(between), *around], key=lambda call: len([*call.module.modules()]))
    return list({id(call): call for call in by_size}.values())


def _cases(workload: Workload, layer: str | None) -> Iterator[tuple[_Call, torch.nn.Module]]:
    """Yield each call to try, with a module that returns a loss for it. The last is the whole model."""
    whole = losses.part_of(workload)
    suspects = [] if layer is None else _suspects(_calls(workload), layer)
    whole.rewinds = False
    for call in suspects[: _MAX_BUILDS - 1]:
        alone = losses.WithLoss(call.module, losses.OfOutput(losses.Projection()), whole.make_optimiser)
        alone.rewinds = False
        outer = workload.module
        yield (
            call,
            ReducedPrecision(alone, outer.dtype, outer.autocast) if isinstance(outer, ReducedPrecision) else alone,
        )
    yield _Call("", whole.network, workload.inputs, dict(workload.kwargs)), workload.module


def _write(folder: Path, call: _Call, module: torch.nn.Module, device: str) -> None:
    case = {"module": module.to(device), "inputs": call.inputs, "kwargs": call.kwargs}
    case["pickled_code"] = [*user_code.user_modules(), *(name for name in sys.modules if name.startswith(_OURS))]
    with user_code.with_own_code(import_module("harness"), import_module("suites")):
        torch.save(case, folder / "case.pt", pickle_module=cloudpickle)


def _part(call: _Call) -> Part:
    name = type(call.module).__name__
    code = getattr(type(call.module).forward, "__code__", None)
    line = locations.line_among([(code.co_filename, code.co_firstlineno)]) if code else None
    tensors = trees.tensors((call.inputs, call.kwargs))
    types = ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors)
    return Part(name, f"{name}({types})", call.path, line)


def locate(job: Job, request: LocateFault) -> LocatedFault:
    """Search for the fault, and leave the reproduction of the first module that shows it in the request's folder."""
    if not request.backend.file and "mode" not in request.variables:  # repro.py has no way to call this backend.
        return LocatedFault(part=None, builds=0)
    folder = request.folder
    options = {AS_EAGER_DRAWS: True} | ({} if request.backend.file else dict(job.settings.options))
    settings = {"mode": request.variables.get("mode"), "options": options, "allowed": request.min_error_budget}
    (folder / "case.json").write_text(json.dumps(settings, indent=1))
    shutil.copyfile(repro.__file__, folder / "repro.py")
    if request.backend.file:
        shutil.copyfile(request.backend.file, folder / "backend.py")
    layer = request.wrong_tensor and request.wrong_tensor.rpartition(".")[0]
    builds = 0
    for builds, (call, module) in enumerate(_cases(fresh_workload(job), layer), 1):
        part = _part(call)
        try:
            _write(folder, call, module, job.settings.device)
            with torch.enable_grad():
                if repro.faults(folder):
                    return LocatedFault(part=part, builds=builds, packages=["cloudpickle"])
        except Exception:  # The module cannot run by itself, or the backend takes only the whole model.
            if not call.path:
                raise
            traceback.print_exc()
    return LocatedFault(part=None, builds=builds)
