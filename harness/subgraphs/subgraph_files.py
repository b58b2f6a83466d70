"""A subgraph on disk, as in a reproduction: a model, the inputs of its calls, and what the last call should give."""

import ast
import importlib.util
import io
import pickle
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from harness.core import user_code
from harness.verify.tensors import Array, ReferenceOutput

_LAYERS = "layers"
_OURS = ("harness", "suites")


class _Layers:
    """Unpickles as the module that is written beside the pickle."""

    def __reduce__(self) -> Any:
        return importlib.import_module, (_LAYERS,)


def _is_foreign(name: str) -> bool:
    """Whether the module will be missing where the reproduction runs."""
    root = name.partition(".")[0]
    return root in (*_OURS, "cloudpickle", "__main__") or root in user_code.user_modules()


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    inner = list(ast.walk(statement))
    names = {(one.asname or one.name).partition(".")[0] for one in inner if isinstance(one, ast.alias)}
    return names | {one.id for one in inner if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}


def _excerpt(source: str, wanted: set[str]) -> str:
    """The top-level statements that these names need."""
    statements, size = ast.parse(source).body, -1
    needed: list[ast.stmt] = []
    while size != len(needed):
        size = len(needed)
        needed = [one for one in statements if _bound(one) & {*wanted, "*", "annotations"}]
        wanted = wanted | {node.id for one in needed for node in ast.walk(one) if isinstance(node, ast.Name)}
    for node in (node for one in needed for node in ast.walk(one) if isinstance(node, ast.Import | ast.ImportFrom)):
        names = [node.module or "__main__"] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
        if any(map(_is_foreign, names)):
            raise pickle.PicklingError(f"it imports {names[0]}")
    return "\n\n".join(map(ast.unparse, needed)) + "\n"


def _with_source(content: Any, folder: Path, script: ModuleType | None) -> None:
    wanted: set[str] = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, one: Any) -> Any:
            if not isinstance(one, (type, FunctionType)) or not _is_foreign(one.__module__ or ""):
                return NotImplemented
            name = one.__name__
            if not script or one.__module__ != script.__name__ or vars(script).get(name) is not one:
                raise pickle.PicklingError(f"{name} is not at the top of the model's file")
            wanted.add(name)
            return getattr, (_Layers(), name)

    pickler = SimpleNamespace(Pickler=Pickler, __name__="pickle")
    buffer = io.BytesIO()
    torch.save(content, buffer, pickle_module=pickler)
    if wanted and script is not None:
        source = importlib.util.decode_source(Path(str(script.__file__)).read_bytes())
        (folder / f"{_LAYERS}.py").write_text(_excerpt(source, wanted), encoding="utf-8")
    (folder / WEIGHTS).write_bytes(buffer.getvalue())


def make_standalone(folder: Path) -> None:
    """Rewrite the pickled modules for a process that has neither torchderby nor the user's files.

    Classes from the model's own file go as source. Any others go inside the pickle, which then needs cloudpickle.
    """
    content = torch.load(folder / WEIGHTS, weights_only=False)  # written by this process
    try:
        _with_source(content, folder, sys.modules.get("_torchderby_model"))
    except (pickle.PicklingError, AttributeError):
        with user_code.with_own_code(*map(importlib.import_module, _OURS)):
            torch.save(content, folder / WEIGHTS, pickle_module=cloudpickle)


ONNX, SOURCE, WEIGHTS, INPUTS, EXPECTED = "model.onnx", "model.py", "weights.pt", "inputs.pt", "expected.pt"

Calls = list[list[torch.Tensor]]  # the first is the one to build for, and the last the one to judge


def signature(name: str, settings: Mapping[str, object], inputs: Sequence[torch.Tensor | Array]) -> str:
    """An operator with the types of its inputs and its settings, as in `Pad(float32[1, 8], mode=wrap)`."""
    types = [f"{str(one.dtype).removeprefix('torch.')}{list(one.shape)}" for one in inputs]
    return f"{name}({', '.join([*types, *(f'{key}={value}' for key, value in settings.items())])})"


def save_inputs(folder: Path, calls: Calls) -> None:
    # A view would take the whole of its base along.
    torch.save([[tensor.detach().clone() for tensor in call] for call in calls], folder / INPUTS)


def inputs(folder: Path) -> Calls:
    calls: Calls = torch.load(folder / INPUTS, weights_only=True)
    return calls


def save_expected(folder: Path, outputs: Sequence[Array], budgets: Sequence[float]) -> None:
    """Store each output, with how far each of its values may be off."""
    pairs = []
    for values, budget in zip(outputs, budgets, strict=True):
        exact = values.dtype.kind in "biu"
        wanted = values if exact else values.astype(np.float64)
        allowed = np.zeros(()) if exact and budget < 1 else budget * ReferenceOutput(wanted.astype(np.float64)).scale
        pairs.append((torch.tensor(wanted), torch.tensor(allowed, dtype=torch.float32)))
    torch.save(pairs, folder / EXPECTED)


def mismatch(folder: Path, outputs: Sequence[Array]) -> str | None:
    """How the outputs differ from the expected ones, by the same rule as a reproduction's script.

    None if they do not.
    """
    pairs = torch.load(folder / EXPECTED, weights_only=True)
    if len(outputs) != len(pairs):
        return f"it gives {len(outputs)} outputs, not {len(pairs)}"
    for index, (values, (expected, allowed)) in enumerate(zip(outputs, pairs, strict=True)):
        got = torch.as_tensor(values).to(expected.dtype)
        if got.shape != expected.shape:
            return f"output {index} has shape {tuple(got.shape)}, not {tuple(expected.shape)}"
        close = (got.double() - expected.double()).abs() <= allowed
        if bad := int((~(close | (got == expected) | (got.isnan() & expected.isnan()))).sum()):
            return f"{bad} of the {got.numel()} values of output {index} are off"
    return None


def module(folder: Path) -> torch.nn.Module:
    """A fresh copy of the subgraph's module."""
    spec = importlib.util.spec_from_file_location(f"subgraph_{uuid.uuid4().hex}", folder / SOURCE)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = source = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    built: torch.nn.Module = source.build()
    return built
