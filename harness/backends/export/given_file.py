"""Use the user's own ONNX file as a model's export, by matching the file's inputs and outputs to the model's."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from harness.backends.export import onnx_models
from harness.backends.export.graph import input_name
from harness.core.errors import BadInput, did_you_mean


@dataclass(frozen=True)
class Match:
    """Maps the name of each input and output in the file to its position among the model's inputs or outputs."""

    inputs: dict[str, int]
    outputs: dict[str, int]


def describe(file: Path) -> tuple[str, str]:
    """Return the precision that the file computes in, and a hash of the file and its external weights."""
    model, weight_files = onnx_models.read(file, weights=False)
    hasher = hashlib.sha256()
    for path in (file, *weight_files):
        with path.open("rb") as content:
            hasher.update(hashlib.file_digest(content, "sha256").digest())
    return onnx_models.precision_of(model.graph), hasher.hexdigest()


def _by_name(file_names: Sequence[str], model_names: Sequence[str]) -> dict[str, int]:
    return {name: model_names.index(name) for name in file_names if name in model_names}


def match(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Match:
    """Match the inputs and outputs of the ONNX `model` to the PyTorch model's `inputs` and `outputs`, by name.

    A single input matches under any name, and inputs named input_0, input_1 and so on match by position. If no output
    name matches, the outputs match in order, provided that the file has a single output or as many as the model.
    Raises `BadInput` if an input of the file, or the model's first output, has no match.
    """
    names = [value.name for value in onnx_models.inputs_of(model.graph)]
    by_input = {names[0]: 0} if len(names) == len(inputs) == 1 else _by_name(names, inputs)
    by_input = by_input or _by_name(names, list(map(input_name, range(len(inputs)))))
    if unknown := next((name for name in names if name not in by_input), None):
        hint = did_you_mean(unknown, inputs) or "give the model's example that keyword, or export it with input_names"
        raise BadInput(f"it takes {unknown!r}, and the model's inputs are {', '.join(inputs)}; {hint}")
    names = [value.name for value in model.graph.output]
    by_output = _by_name(names, outputs)
    if not by_output and len(names) in (1, len(outputs)):
        by_output = {name: position for position, name in enumerate(names)}
    if 0 not in by_output.values():
        raise BadInput(f"it gives {', '.join(names)}, and none is the model's first output, {outputs[0]!r}")
    return Match(by_input, dict(sorted(by_output.items(), key=lambda pair: pair[1])))


def misfit(model: Any, matched: Match, example: Sequence[torch.Tensor]) -> str | None:
    """Return a sentence that says why the file cannot take the example's shapes, or None if it can."""
    for value in onnx_models.inputs_of(model.graph):
        tensor_type = value.type.tensor_type
        shape = list(example[matched.inputs[value.name]].shape)
        file_shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor_type.shape.dim]
        sides = zip(file_shape, shape, strict=False)
        fits = len(file_shape) == len(shape) and all(isinstance(side, str) or side == size for side, size in sides)
        if tensor_type.HasField("shape") and not fits:
            return f"It takes {value.name!r} as [{', '.join(map(str, file_shape))}], and the model's is {shape}."
    return None


def _casts(graph: Any, matched: Match, example: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Give each input its export name and the example's type, and yield a Cast node back to the old name and type."""
    for value in onnx_models.inputs_of(graph):
        position = matched.inputs[value.name]
        tensor_type = value.type.tensor_type
        yield onnx.helper.make_node("Cast", [input_name(position)], [value.name], to=tensor_type.elem_type)
        value.name = input_name(position)
        tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(example[position].numpy(force=True).dtype)


def write(file: Path, inputs: Sequence[str], outputs: Sequence[str], example: Sequence[torch.Tensor], to: Path) -> None:
    """Write a copy of the user's file to `to`, with the same interface as an export of the model.

    The copy has an export's input names, the example's input types, and the model's order of outputs. Every input gets
    a cast, which a runtime removes if the types are equal.
    """
    model, _ = onnx_models.read(file, weights=True)
    graph = model.graph
    matched = match(model, inputs, outputs)
    # Rename any value that already has the name of an export's input.
    renamed = {input_name(position): f"{input_name(position)}.own" for position in range(len(inputs))}
    onnx_models.rename(graph, renamed)
    matched = Match(
        inputs={renamed.get(name, name): position for name, position in matched.inputs.items()},
        outputs={renamed.get(name, name): position for name, position in matched.outputs.items()},
    )
    onnx_models.drop_weights_from_inputs(model)
    for node in list(_casts(graph, matched, example)):
        graph.node.insert(0, node)
    by_name = {value.name: value for value in graph.output}
    del graph.output[:]
    graph.output.extend(by_name[name] for name in matched.outputs)
    onnx.save(model, to, save_as_external_data=True, location=f"{to.name}.data")
