"""Read an ONNX file of the user's, and look into its graph."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from harness.core.errors import BadInput, one_line

_IN_INTEGERS = ("QLinear", "QGemm", "QAttention", "QuantizeLinear", "DynamicQuantize", "MatMulInteger", "ConvInteger")


def precision_of(graph: Any) -> str:
    """The precision that the graph computes in: int8, fp16 or fp32."""
    if any(node.op_type.startswith(_IN_INTEGERS) for node in graph.node):
        return "int8"
    half, single = (
        sum(math.prod(tensor.dims) for tensor in graph.initializer if tensor.data_type == kind)
        for kind in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    )
    return "fp16" if half > single else "fp32"


def _graphs(graph: Any) -> Iterator[Any]:
    """The graph and all of its subgraphs."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner)


def rename(graph: Any, names: dict[str, str]) -> None:
    """Rename values all at once. Any other value that has one of the new names is renamed too."""
    names = {new: f"{new}.before" for new in names.values()} | names
    for part in _graphs(graph):
        for value in (*part.input, *part.output, *part.value_info, *part.initializer):
            value.name = names.get(value.name, value.name)
        for ends in (ends for node in part.node for ends in (node.input, node.output)):
            ends[:] = [names.get(name, name) for name in ends]


def _data_files(model: Any) -> Iterator[str]:
    for graph in _graphs(model.graph):
        for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
            yield from (entry.value for entry in tensor.external_data if entry.key == "location")


def _load_weights(model: Any, file: Path) -> None:
    """ONNX refuses weights that are links, since a link could lead to any file of the user's.

    Hugging Face's cache consists of links, so one is followed if it leads to the folder that holds the model itself.
    """
    paths = {name: file.parent / name for name in _data_files(model)}
    linked = any(path.is_symlink() or (path.exists() and path.stat().st_nlink > 1) for path in paths.values())
    if not linked or any(Path(name).is_absolute() or ".." in Path(name).parts for name in paths):
        onnx.load_external_data_for_model(model, str(file.parent))
        return
    with tempfile.TemporaryDirectory() as copies:
        for name, path in paths.items():
            if not any(map(path.resolve().is_relative_to, (file.parent.resolve(), file.resolve().parent))):
                raise BadInput(f"its weights, {name}, are a link to another folder than the model's; copy them there")
            Path(copies, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, Path(copies, name))
        onnx.load_external_data_for_model(model, copies)


def read(file: Path, weights: bool) -> tuple[Any, list[Path]]:
    """The model, and the files of its external weights, which are read if `weights`."""
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
        others = sorted(file.parent / name for name in set(_data_files(model)))
        if weights or not all(map(Path.exists, others)):
            _load_weights(model, file)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"it is truncated, incomplete or no ONNX file ({one_line(error)})") from error
    if not inputs_of(model.graph) or not model.graph.output:
        raise BadInput("it is empty or truncated: its graph has no inputs, or no outputs")
    return model, others


def inputs_of(graph: Any) -> list[Any]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def drop_weights_from_inputs(model: Any) -> None:
    """Older exporters list the weights too, which keeps runtimes from folding them."""
    if model.ir_version >= 4:
        inputs = inputs_of(model.graph)
        for value in [value for value in model.graph.input if value not in inputs]:
            model.graph.input.remove(value)
