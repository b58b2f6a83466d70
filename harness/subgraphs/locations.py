"""Where in the user's model an operator came from: its module's path, and a line of source."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from harness.backends.export.files import INNER
from harness.core import user_code
from harness.core.job import Job
from harness.core.paths import ROOT
from harness.models.archive import Exported
from harness.programs import registry

if TYPE_CHECKING:
    import onnx

_SKIPPED_FOLDERS = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, ROOT / "harness"))
_SKIPPED_FILES = re.compile(
    r"/(contextlib|runpy|functools)\.py$|/subgraph-\d+/model\.py$"
)  # the second is a subgraph's own
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def wrapper_path(module: torch.nn.Module) -> list[str]:
    """The attribute names that lead from our wrappers to the module that the user gave."""
    name = "network" if isinstance(module, Exported) else getattr(module, "torchderby_wraps", None)
    return [name, *wrapper_path(getattr(module, name))] if name else []


def wrappers_in_export(job: Job, wrappers: list[str]) -> list[str]:
    """Return the attribute names that precede the user's own module paths in the job's ONNX export."""
    return [] if registry.named(job.program.kind).is_exported else [INNER, *wrappers]


def within(path: str, wrappers: list[str]) -> str:
    """`path` without our wrappers at its start. It is empty if it does not lie within them."""
    names = path.split(".")
    return ".".join(names[len(wrappers) :]) if names[: len(wrappers)] == wrappers else ""


def line_among(frames: Iterable[tuple[str, int]]) -> str | None:
    """The innermost of these frames that is in the user's own code, or failing that in a library of models."""
    named = [(file, number) for file, number in frames if not file.startswith((*_SKIPPED_FOLDERS, "<"))]
    named = [frame for frame in named if Path(frame[0]).is_file() and not _SKIPPED_FILES.search(frame[0])]
    own = [frame for frame in named if user_code.is_user_code(frame[0])]
    return "{}:{}".format(*(own or named)[-1]) if named else None


def line_in(stack: str | None) -> str | None:
    """The same, for the text of a traceback."""
    return line_among((file, int(number)) for file, number in _FRAME.findall(stack or ""))


_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
_REWRITTEN = "pkg.onnxscript.rewriter.rule_name"


def _recorded_origin(node: "onnx.NodeProto", wrappers: list[str]) -> tuple[str, str | None] | None:
    """The module and the line that the exporter recorded for this node, in its metadata or its name."""
    facts = {entry.key: entry.value for entry in node.metadata_props}
    try:
        return within(ast.literal_eval(facts[_SCOPES])[-2], wrappers), line_in(facts.get(_STACK))
    except (KeyError, IndexError, TypeError, ValueError, SyntaxError, AttributeError):
        if not node.name.startswith("/"):
            return None
    # The tracing exporter names a node /outer/inner/Add, and repeats a container's name: /layer1/layer1.0/Add.
    scopes = node.name.split("/")[1:-1]
    names = [one for one, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{one}.")]
    return within(".".join(names), wrappers), None


def onnx_origins(graph: "onnx.GraphProto", wrappers: list[str]) -> list[tuple[str | None, str | None]]:
    """The module and the line of each node.

    A node that the exporter's optimiser made is placed by its weights' names, or else by the node that reads it. Its
    own record may be missing, and a convolution with a norm folded in has the norm's.
    """
    weights = {one.name for one in graph.initializer if one.name.endswith((".weight", ".bias"))}
    found: list[tuple[str | None, str | None]] = []
    by_input: dict[str, tuple[str | None, str | None]] = {}
    for node in reversed(graph.node):
        owner = next((name.rpartition(".")[0] for name in node.input if name in weights), None)
        guess = next((by_input[name] for name in node.output if name in by_input), (None, None))
        recorded = _recorded_origin(node, wrappers)
        if owner and (recorded is None or any(entry.key == _REWRITTEN for entry in node.metadata_props)):
            recorded = within(owner, wrappers), recorded[1] if recorded else None
        found.append(recorded or guess)
        by_input |= dict.fromkeys(node.input, found[-1])
    return found[::-1]
