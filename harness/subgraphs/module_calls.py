"""Write subgraphs that consist of whole modules.

Such subgraphs need no export, and they keep the modules' classes, which a backend may look for.
"""

import copy
import inspect
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize

from harness.backends.export import locations
from harness.core.diagnosis import Part
from harness.core.tensors import trees
from harness.subgraphs import subgraph_files

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_TEMPLATE = '''"""The part of the model that shows the fault."""

from pathlib import Path

import torch


class Modules(torch.nn.Module):
    """Calls each module in `parts` on its own inputs. `constants` holds arguments that are not written as code."""

    def __init__(self, parts, constants):
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)
        self.constants = constants

    def forward(self, {parameters}):
        return {calls}


def build():
    # weights.pt holds whole pickled modules, so it cannot be loaded with weights_only=True.
    parts, constants = torch.load(Path(__file__).with_name("weights.pt"), weights_only=False)
{restoring}    return {result}
'''
_RESTORE_PARAMETRIZATIONS = """\
    # PyTorch cannot pickle a parametrized layer, so such a layer was stored without the properties for its weights.
    for layer in torch.nn.ModuleList(parts).modules():
        if names := list(getattr(layer, "parametrizations", ())):
            weights = {name: property(lambda self, name=name: self.parametrizations[name]()) for name in names}
            layer.__class__ = type(type(layer).__name__, (type(layer),), weights)
"""


@dataclass(frozen=True)
class ModuleCall:
    """A call of a module within the model's forward pass."""

    module: torch.nn.Module
    path: str  # the module's dotted path, which is empty for the whole model
    line: str | None  # FILE:LINE of the call
    arguments: list[Arguments]  # the arguments that the module got in each call of the whole model


def _copied(arguments: Arguments) -> Arguments:
    copies: Arguments = trees.map_tensors(lambda tensor: tensor.detach().clone(), arguments)
    return copies


def _record(module: torch.nn.Module, arguments: Arguments) -> dict[tuple[str, int], tuple[Arguments, str | None]]:
    """Run the module, and return the arguments and the source line of each direct call to a submodule.

    A call's key is the submodule's path and the number of the call, since a submodule may be called several times.
    """
    calls: dict[tuple[str, int], tuple[Arguments, str | None]] = {}
    call_counts: Counter[str] = Counter()
    paths = {child: path for path, child in module.named_modules() if path}
    depth = 0

    def enter(child: torch.nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            stack = [
                (frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(inspect.currentframe())
            ]
            path = paths[child]
            call_counts[path] += 1
            calls[path, call_counts[path]] = _copied((inputs, kwargs)), locations.line_among(reversed(stack))

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    # TorchScript modules do not accept hooks.
    hookable = [child for child in paths if not isinstance(child, torch.jit.ScriptModule)]
    hooks = [child.register_forward_pre_hook(enter, with_kwargs=True, prepend=True) for child in hookable]
    hooks += [child.register_forward_hook(leave) for child in hookable]
    try:
        inputs, kwargs = _copied(arguments)
        with torch.no_grad():
            module(*inputs, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def children(call: ModuleCall) -> list[ModuleCall]:
    """Return the module's direct calls to submodules. Only calls that occur in every call of the model are kept."""
    records = [_record(copy.deepcopy(call.module), arguments) for arguments in call.arguments]
    return [
        ModuleCall(
            call.module.get_submodule(key[0]),
            ".".join(filter(None, [call.path, key[0]])),
            line or call.line,
            [record[key][0] for record in records],
        )
        for key, (_, line) in records[-1].items()
        if all(key in record for record in records)
    ]


class _SourcePrinter:
    """Writes the arguments of calls as Python source, so that any tracer can follow them.

    Tensors are written as the parameters x0, x1 and so on, and are collected in `tensors`. Values that are not written
    as literals are collected in `constants`.
    """

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.tensors: list[torch.Tensor] = []

    def value(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return f"x{len(self.tensors) - 1}"
        if type(value) in (list, tuple):
            items = "".join(f"{self.value(item)}, " for item in value)
            return f"[{items[:-2]}]" if isinstance(value, list) else f"({items[:-1]})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        self.constants.append(value)
        return f"self.constants[{len(self.constants) - 1}]"

    def call(self, index: int, arguments: Arguments) -> str:
        inputs, kwargs = arguments
        words = [*map(self.value, inputs), *([f"**{self.value(kwargs)}"] if kwargs else [])]
        return f"self.parts[{index}]({', '.join(words)})"


def _describe(call: ModuleCall, wrappers: list[str]) -> Part:
    """Describe a module. Its source line is the start of its `forward`, or else the line that calls the module."""
    name = type(call.module).__name__
    code = getattr(inspect.unwrap(type(call.module).forward), "__code__", None)
    line = locations.line_among([(code.co_filename, code.co_firstlineno)]) if code else None
    detail = subgraph_files.signature(name, {}, trees.tensors(call.arguments[-1]))
    return Part(name, detail, locations.within(call.path, wrappers), line or call.line)


def write(calls: Sequence[ModuleCall], folder: Path, wrappers: list[str]) -> list[Part]:
    """Write a model that calls each of these modules on its own inputs, and return the descriptions of the modules.

    The whole model is written without a wrapper if it takes only positional tensors.
    """
    printers = [_SourcePrinter() for _ in calls[0].arguments]
    sources = [
        [printer.call(index, call.arguments[model_call]) for index, call in enumerate(calls)]
        for model_call, printer in enumerate(printers)
    ]
    parameters = ", ".join(f"x{index}" for index in range(len(printers[-1].tensors)))
    needs_no_wrapper = not calls[0].path and sources[-1] == [f"self.parts[0]({parameters})"]
    result = "parts[0]" if needs_no_wrapper else "Modules(parts, constants).eval()"
    modules = [call.module for call in calls]
    restoring = ""
    if any(parametrize.is_parametrized(layer) for module in modules for layer in module.modules()):
        modules, restoring = copy.deepcopy(modules), _RESTORE_PARAMETRIZATIONS
        for layer in torch.nn.ModuleList(modules).modules():
            layer.__class__ = parametrize.type_before_parametrizations(layer)
    source = _TEMPLATE.format(parameters=parameters, calls=", ".join(sources[-1]), restoring=restoring, result=result)
    (folder / subgraph_files.SOURCE).write_text(source, encoding="utf-8")
    content = modules, printers[-1].constants
    torch.save(content, folder / subgraph_files.WEIGHTS, pickle_module=cloudpickle)
    subgraph_files.save_inputs(folder, [printer.tensors for printer in printers])
    return [_describe(call, wrappers) for call in calls]
