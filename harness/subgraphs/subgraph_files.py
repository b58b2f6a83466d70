"""Read and write the files of a subgraph: its model, the inputs of its calls, and the last call's expected outputs.

A reproduction uses the same files.
"""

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

ONNX = "model.onnx"
SOURCE = "model.py"
WEIGHTS = "weights.pt"
INPUTS = "inputs.pt"
EXPECTED = "expected.pt"
_LAYERS = "layers"  # the Python module in a reproduction that holds the source of the user's classes
_OUR_PACKAGES = ("harness", "suites")

# The input tensors of each call. A subgraph is built for the first call, and the outputs of the last call are judged.
Calls = list[list[torch.Tensor]]


class _Layers:
    """A placeholder that imports layers.py when it is unpickled, and is replaced by that Python module."""

    def __reduce__(self) -> Any:
        return importlib.import_module, (_LAYERS,)


def _is_foreign(name: str) -> bool:
    """Return whether the Python module with this name will be missing where the reproduction runs."""
    root = name.partition(".")[0]
    return root in (*_OUR_PACKAGES, "cloudpickle", "__main__") or root in user_code.user_modules()


def _names_defined(statement: ast.stmt) -> set[str]:
    """Return the names that a top-level statement defines, imports or assigns."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    nodes = list(ast.walk(statement))
    names = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return names | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _excerpt(source: str, names: set[str]) -> str:
    """Return the top-level statements of `source` that define `names`, with every statement that those depend on.

    Raise `PicklingError` if the statements import a Python module that will be missing where the reproduction runs.
    """
    statements = ast.parse(source).body
    needed: list[ast.stmt] = []
    previous_count = -1
    while previous_count != len(needed):
        previous_count = len(needed)
        # Star imports and `from __future__ import annotations` are always kept.
        needed = [statement for statement in statements if _names_defined(statement) & {*names, "*", "annotations"}]
        nodes = [node for statement in needed for node in ast.walk(statement)]
        names = names | {node.id for node in nodes if isinstance(node, ast.Name)}
    imported = [node.module or "__main__" for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    if foreign := next(filter(_is_foreign, imported), None):
        raise pickle.PicklingError(f"the model's file imports {foreign}")
    return "\n\n".join(map(ast.unparse, needed)) + "\n"


def _save_with_source(content: Any, folder: Path, script: ModuleType | None) -> None:
    """Pickle `content` to weights.pt, and copy the classes and functions that it needs from `script` to layers.py.

    `script` is the user's model file. Raise `PicklingError` if `content` needs other code that the reproduction lacks.
    """
    needed_names: set[str] = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, (type, FunctionType)) or not _is_foreign(value.__module__ or ""):
                return NotImplemented
            name = value.__name__
            if not script or value.__module__ != script.__name__ or vars(script).get(name) is not value:
                raise pickle.PicklingError(f"{name} is not defined at the top level of the model's file")
            needed_names.add(name)
            return getattr, (_Layers(), name)

    pickler = SimpleNamespace(Pickler=Pickler, __name__="pickle")
    buffer = io.BytesIO()
    torch.save(content, buffer, pickle_module=pickler)
    if needed_names and script is not None:
        source = importlib.util.decode_source(Path(str(script.__file__)).read_bytes())
        (folder / f"{_LAYERS}.py").write_text(_excerpt(source, needed_names), encoding="utf-8")
    (folder / WEIGHTS).write_bytes(buffer.getvalue())


def make_standalone(folder: Path) -> None:
    """Rewrite the pickled modules for a process that has neither torchderby nor the user's files.

    Classes from the model's own file are copied as source code. If that is not enough, the classes are stored inside
    the pickle instead, and loading the pickle then needs cloudpickle.
    """
    content = torch.load(folder / WEIGHTS, weights_only=False)  # safe, because this process wrote the file
    try:
        _save_with_source(content, folder, sys.modules.get("_torchderby_model"))
    except (pickle.PicklingError, AttributeError):
        with user_code.with_own_code(*map(importlib.import_module, _OUR_PACKAGES)):
            torch.save(content, folder / WEIGHTS, pickle_module=cloudpickle)


def signature(name: str, settings: Mapping[str, object], inputs: Sequence[torch.Tensor | Array]) -> str:
    """Describe an operator with its inputs' types and its settings, as in `Pad(float32[1, 8], mode=wrap)`."""
    types = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in inputs]
    return f"{name}({', '.join([*types, *(f'{key}={value}' for key, value in settings.items())])})"


def save_inputs(folder: Path, calls: Calls) -> None:
    # Clone the tensors, because saving a view would also save all of the tensor that it is a view of.
    torch.save([[tensor.detach().clone() for tensor in call] for call in calls], folder / INPUTS)


def inputs(folder: Path) -> Calls:
    calls: Calls = torch.load(folder / INPUTS, weights_only=True)
    return calls


def save_expected(folder: Path, outputs: Sequence[Array], error_budgets: Sequence[float]) -> None:
    """Store each expected output with the absolute tolerance of each of its values, which its error budget gives."""
    pairs = []
    for values, error_budget in zip(outputs, error_budgets, strict=True):
        is_integer = values.dtype.kind in "biu"
        expected = values if is_integer else values.astype(np.float64)
        tolerance = (
            np.zeros(())
            if is_integer and error_budget < 1
            else error_budget * ReferenceOutput(expected.astype(np.float64)).scale
        )
        pairs.append((torch.tensor(expected), torch.tensor(tolerance, dtype=torch.float32)))
    torch.save(pairs, folder / EXPECTED)


def mismatch(folder: Path, outputs: Sequence[Array]) -> str | None:
    """Describe how the outputs differ from the expected outputs, or return None if they match.

    The script in explain/templates/repro.py.jinja applies the same rule.
    """
    pairs = torch.load(folder / EXPECTED, weights_only=True)
    if len(outputs) != len(pairs):
        return f"it gives {len(outputs)} outputs, not {len(pairs)}"
    for index, (values, (expected, tolerance)) in enumerate(zip(outputs, pairs, strict=True)):
        actual = torch.as_tensor(values).to(expected.dtype)
        if actual.shape != expected.shape:
            return f"output {index} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        close = (actual.double() - expected.double()).abs() <= tolerance
        if wrong_count := int((~(close | (actual == expected) | (actual.isnan() & expected.isnan()))).sum()):
            return f"{wrong_count} of the {actual.numel()} values of output {index} are off"
    return None


def module(folder: Path) -> torch.nn.Module:
    """Load and return a new copy of the subgraph's torch module."""
    spec = importlib.util.spec_from_file_location(f"subgraph_{uuid.uuid4().hex}", folder / SOURCE)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = source = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    built: torch.nn.Module = source.build()
    return built
