"""Read the user's ONNX file, and inspect or edit its graph."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from harness.core.errors import BadInput, one_line

_IN_INTEGERS = ("QLinear", "QGemm", "QAttention", "QuantizeLinear", "DynamicQuantize", "MatMulInteger", "ConvInteger")
READ_SHAPE_ONLY = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}  # They read no values.


def precision_of(graph: Any) -> str:
    """Return "int8" if the graph has a quantised operator, and otherwise "fp16" or "fp32" by most of its weights."""
    if any(node.op_type.startswith(_IN_INTEGERS) for node in graph.node):
        return "int8"
    fp16_count, fp32_count = (
        sum(math.prod(tensor.dims) for tensor in graph.initializer if tensor.data_type == data_type)
        for data_type in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    )
    return "fp16" if fp16_count > fp32_count else "fp32"


def graphs_in(graph: Any) -> Iterator[Any]:
    """Yield the graph and all of its subgraphs."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graphs_in(inner)


def rename(graph: Any, names: dict[str, str]) -> None:
    """Rename values all at once. Any other value that has one of the new names is renamed too."""
    names = {new: f"{new}.before" for new in names.values()} | names
    for subgraph in graphs_in(graph):
        for value in (*subgraph.input, *subgraph.output, *subgraph.value_info, *subgraph.initializer):
            value.name = names.get(value.name, value.name)
        for value_names in (value_names for node in subgraph.node for value_names in (node.input, node.output)):
            value_names[:] = [names.get(name, name) for name in value_names]


def values_read_by(node: Any) -> set[str]:
    """Return the names of a node's inputs, and of the values that its subgraphs use."""
    inner = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner += [graph for attribute in node.attribute for graph in attribute.graphs]
    returned = (value.name for graph in inner for value in graph.output)
    return {*node.input, *returned}.union(*(values_read_by(child) for graph in inner for child in graph.node)) - {""}


def keep_outputs(graph: Any, names: Sequence[str]) -> None:
    """Give the graph these outputs, in this order, and remove the nodes and weights that they do not need."""
    by_name = {value.name: value for value in graph.output}
    del graph.output[:]
    graph.output.extend(by_name[name] for name in names)
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needed = {*names, *(value.name for value in graph.input)}
    pending = list(names)
    while pending:
        if (index := producers.get(pending.pop())) is not None:
            further = values_read_by(graph.node[index]) - needed
            needed |= further
            pending += further
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]


def _data_files(model: Any) -> Iterator[str]:
    """Yield the name of the file that holds each external tensor."""
    for graph in graphs_in(model.graph):
        for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
            yield from (entry.value for entry in tensor.external_data if entry.key == "location")


def _load_weights(model: Any, file: Path) -> None:
    """Load the model's external weights, following a link only if it stays within the model's folder.

    ONNX refuses weight files that are links, because a link could lead to any of the user's files. But Hugging Face's
    cache consists of links, so this function checks where each link leads and gives ONNX a temporary copy.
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
    """Return the model and the paths of its external weight files. With `weights`, also load those weights."""
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
        weight_files = sorted(file.parent / name for name in set(_data_files(model)))
        if weights or not all(map(Path.exists, weight_files)):
            _load_weights(model, file)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"it is truncated, incomplete or not an ONNX file ({one_line(error)})") from error
    if not inputs_of(model.graph) or not model.graph.output:
        raise BadInput("it is empty or truncated: its graph has no inputs, or no outputs")
    return model, weight_files


def inputs_of(graph: Any) -> list[Any]:
    """Return the graph's inputs, without any weights that are listed among them."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def drop_weights_from_inputs(model: Any) -> None:
    """Remove the weights from the graph's inputs. Older exporters list them there, which prevents constant folding."""
    if model.ir_version >= 4:
        inputs = inputs_of(model.graph)
        for value in [value for value in model.graph.input if value not in inputs]:
            model.graph.input.remove(value)
