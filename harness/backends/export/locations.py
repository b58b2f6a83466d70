"""Find where in the user's model an operator came from: the path of its module, and a line of source code."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from harness.core import user_code
from harness.core.paths import ROOT

if TYPE_CHECKING:
    import onnx

_SKIPPED_FOLDERS = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, ROOT / "harness"))
# Helpers from the standard library, and the model.py that is generated for a subgraph.
_SKIPPED_FILES = re.compile(r"/(contextlib|runpy|functools)\.py$|/subgraph-\d+/model\.py$")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def within(path: str, wrappers: list[str]) -> str:
    """Remove the names in `wrappers` from the start of a dotted module path. Return "" if the path starts otherwise."""
    names = path.split(".")
    return ".".join(names[len(wrappers) :]) if names[: len(wrappers)] == wrappers else ""


def line_among(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return FILE:LINE for the innermost frame in the user's own code, or else for the innermost frame in a library.

    `frames` are pairs of a file and a line number, the outermost first. Frames in torch and torchderby are skipped, and
    the result is None if no frame is left.
    """
    candidates = [(file, number) for file, number in frames if not file.startswith((*_SKIPPED_FOLDERS, "<"))]
    candidates = [frame for frame in candidates if Path(frame[0]).is_file() and not _SKIPPED_FILES.search(frame[0])]
    user_frames = [frame for frame in candidates if user_code.is_user_code(frame[0])]
    return "{}:{}".format(*(user_frames or candidates)[-1]) if candidates else None


def line_in(stack: str | None) -> str | None:
    """Return the FILE:LINE that `line_among` selects from the frames in the text of a traceback."""
    return line_among((file, int(number)) for file, number in _FRAME.findall(stack or ""))


# Keys in the metadata of an ONNX node.
_SCOPES = "pkg.torch.onnx.name_scopes"
_STACK = "pkg.torch.onnx.stack_trace"
_REWRITTEN = "pkg.onnxscript.rewriter.rule_name"


def _recorded_origin(node: "onnx.NodeProto", wrappers: list[str]) -> tuple[str, str | None] | None:
    """Return the module path and source line that the exporter recorded in the node's metadata or name, or None."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    try:
        return within(ast.literal_eval(metadata[_SCOPES])[-2], wrappers), line_in(metadata.get(_STACK))
    except (KeyError, IndexError, TypeError, ValueError, SyntaxError, AttributeError):
        if not node.name.startswith("/"):
            return None
    # The tracing exporter names a node /outer/inner/Add, and repeats a container's name: /layer1/layer1.0/Add.
    scopes = node.name.split("/")[1:-1]
    nested = zip(scopes, [*scopes[1:], ""], strict=False)
    names = [outer for outer, inner in nested if not inner.startswith(f"{outer}.")]
    return within(".".join(names), wrappers), None


def onnx_locations(graph: "onnx.GraphProto", wrappers: list[str]) -> list[tuple[str | None, str | None]]:
    """Return the module path and the source line of each node in the graph.

    A node that the exporter's optimiser created may have no recorded location, or a misleading one: a convolution with
    a folded normalisation layer has the location of the normalisation layer. Such a node gets its module from the names
    of its weights. A node with neither a record nor weights gets the location of a node that reads its output.
    """
    weights = {tensor.name for tensor in graph.initializer if tensor.name.endswith((".weight", ".bias"))}
    origins: list[tuple[str | None, str | None]] = []
    origin_by_input: dict[str, tuple[str | None, str | None]] = {}
    for node in reversed(graph.node):
        owner = next((name.rpartition(".")[0] for name in node.input if name in weights), None)
        reader_origin = next((origin_by_input[name] for name in node.output if name in origin_by_input), (None, None))
        recorded = _recorded_origin(node, wrappers)
        if owner and (recorded is None or any(entry.key == _REWRITTEN for entry in node.metadata_props)):
            recorded = within(owner, wrappers), recorded[1] if recorded else None
        origins.append(recorded or reader_origin)
        origin_by_input |= dict.fromkeys(node.input, origins[-1])
    return origins[::-1]
