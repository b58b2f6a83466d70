"""The user's own ONNX file as a model's export: its inputs and outputs are matched to the model's, by name."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from harness.backends.export import onnx_models
from harness.backends.export.files import GIVEN_OUTPUTS
from harness.backends.export.graph import input_name
from harness.core.errors import BadInput, did_you_mean


@dataclass(frozen=True)
class Match:
    """The place of each of the file's inputs and outputs among the model's, by its name in the file."""

    inputs: dict[str, int]
    outputs: dict[str, int]


def describe(file: Path) -> tuple[str, str]:
    """The precision that it computes in, and a hash of it and its external weights."""
    model, others = onnx_models.read(file, weights=False)
    hasher = hashlib.sha256()
    for path in (file, *others):
        with path.open("rb") as content:
            hasher.update(hashlib.file_digest(content, "sha256").digest())
    return onnx_models.precision_of(model.graph), hasher.hexdigest()


def _by_name(theirs: Sequence[str], ours: Sequence[str]) -> dict[str, int]:
    return {name: ours.index(name) for name in theirs if name in ours}


def match(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Match:
    """A single input needs no name. Outputs without the model's names go in order, if that leaves no doubt."""
    names = [value.name for value in onnx_models.inputs_of(model.graph)]
    by_input = {names[0]: 0} if len(names) == len(inputs) == 1 else _by_name(names, inputs)
    by_input = by_input or _by_name(names, list(map(input_name, range(len(inputs)))))
    if unknown := next((name for name in names if name not in by_input), None):
        hint = did_you_mean(unknown, inputs) or "give the model's example that keyword, or export it with input_names"
        raise BadInput(f"it takes {unknown!r}, and the model's inputs are {', '.join(inputs)}; {hint}")
    names = [value.name for value in model.graph.output]
    by_output = _by_name(names, outputs)
    if not by_output and len(names) in (1, len(outputs)):
        by_output = {name: place for place, name in enumerate(names)}
    if 0 not in by_output.values():
        raise BadInput(f"it gives {', '.join(names)}, and none is the model's first output, {outputs[0]!r}")
    return Match(by_input, dict(sorted(by_output.items(), key=lambda pair: pair[1])))


def misfit(model: Any, found: Match, example: Sequence[torch.Tensor]) -> str | None:
    """Why the file cannot take an example of these shapes, if so."""
    for value in onnx_models.inputs_of(model.graph):
        kind, shape = value.type.tensor_type, list(example[found.inputs[value.name]].shape)
        fixed = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in kind.shape.dim]
        sides = zip(fixed, shape, strict=False)
        fits = len(fixed) == len(shape) and all(isinstance(side, str) or side == size for side, size in sides)
        if kind.HasField("shape") and not fits:
            return f"It takes {value.name!r} as [{', '.join(map(str, fixed))}], and the model's is {shape}."
    return None


def _casts(graph: Any, found: Match, example: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Change each input to the model's name and type, and give the node that leads from there to the file's own."""
    for value in onnx_models.inputs_of(graph):
        place, kind = found.inputs[value.name], value.type.tensor_type
        yield onnx.helper.make_node("Cast", [input_name(place)], [value.name], to=kind.elem_type)
        value.name = input_name(place)
        kind.elem_type = onnx.helper.np_dtype_to_tensor_dtype(example[place].numpy(force=True).dtype)


def write(file: Path, inputs: Sequence[str], outputs: Sequence[str], example: Sequence[torch.Tensor], to: Path) -> None:
    """It gets our names, and the model's types and order of outputs. A runtime removes a cast that changes nothing."""
    model, _ = onnx_models.read(file, weights=True)
    graph, found = model.graph, match(model, inputs, outputs)
    # Whatever has one of our names must make way.
    moved = {input_name(place): f"{input_name(place)}.own" for place in range(len(inputs))}
    onnx_models.rename(graph, moved)
    found = Match(*({moved.get(name, name): place for name, place in side.items()} for side in vars(found).values()))
    onnx_models.drop_weights_from_inputs(model)
    for node in list(_casts(graph, found, example)):
        graph.node.insert(0, node)
    by_name = {value.name: value for value in graph.output}
    del graph.output[:]
    graph.output.extend(by_name[name] for name in found.outputs)
    onnx.save(model, to, save_as_external_data=True, location=f"{to.name}.data")
    missing = [name for place, name in enumerate(outputs) if place not in found.outputs.values()]
    to.with_name(GIVEN_OUTPUTS).write_text(json.dumps([list(found.outputs.values()), missing]))
