"""Use the user's own ONNX file as a model's export, by matching the file's inputs and outputs to the model's."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from harness.backends.export import onnx_models
from harness.backends.export.graph import input_name
from harness.core.backend import Shapes
from harness.core.errors import BadInput, did_you_mean
from harness.core.job import OutputInfo


@dataclass(frozen=True)
class Match:
    """Maps names in the file to positions among the model's inputs, and among the model's outputs that count."""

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


def _declared_shape(value: Any) -> list[int | str]:
    """Return the shape that the file gives this input or output. A free axis is given by its name."""
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim]


def _may_have_shape(value: Any, shape: Sequence[int] | None) -> bool:
    if shape is None or not value.type.tensor_type.HasField("shape"):
        return True
    declared = _declared_shape(value)
    sides = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(isinstance(side, str) or side == size for side, size in sides)


def _match_outputs(values: Sequence[Any], outputs: Sequence[OutputInfo]) -> dict[str, int]:
    """Map the names of the file's output `values` to their positions among those of the model's `outputs` that count.

    Outputs are matched by name first. Each of the model's remaining outputs then takes the first of the file's
    remaining outputs that may have its shape. If that leaves as many on each side, and no name agreed, those are
    matched in order, so that verification reports their shapes.
    """
    by_name = {output.name: output for output in outputs}
    matched = {value.name: by_name[value.name] for value in values if value.name in by_name}
    has_known_name = bool(matched)
    spare = [value for value in values if value.name not in matched]
    wanted = [output for output in outputs if output.name not in matched]
    if len(spare) <= sum(output.counts for output in wanted):  # The file has no room for an output that was dropped.
        wanted = [output for output in wanted if output.counts]
    for output in list(wanted):
        if value := next((value for value in spare if _may_have_shape(value, output.shape)), None):
            matched[value.name] = output
            spare.remove(value)
            wanted.remove(output)
    if not has_known_name and (len(spare) == len(wanted) or len(values) == 1):
        matched |= {value.name: output for value, output in zip(spare, wanted, strict=False)}
    counted = [output for output in outputs if output.counts]
    positions = {name: counted.index(output) for name, output in matched.items() if output.counts}
    return dict(sorted(positions.items(), key=lambda pair: pair[1]))


def match(model: Any, inputs: Sequence[str], outputs: Sequence[OutputInfo]) -> Match:
    """Match the inputs and outputs of the ONNX `model` to the PyTorch model's `inputs` and `outputs`.

    Inputs match by name. A single input matches under any name, and inputs named input_0, input_1 and so on match by
    position. Raises `BadInput` if an input of the file, or the first output that counts, has no match.
    """
    names = [value.name for value in onnx_models.inputs_of(model.graph)]
    by_input = {names[0]: 0} if len(names) == len(inputs) == 1 else _by_name(names, inputs)
    by_input = by_input or _by_name(names, list(map(input_name, range(len(inputs)))))
    if unknown := next((name for name in names if name not in by_input), None):
        hint = did_you_mean(unknown, inputs) or "give the model's example that keyword, or export it with input_names"
        raise BadInput(f"it takes {unknown!r}, and the model's inputs are {', '.join(inputs)}; {hint}")
    by_output = _match_outputs(model.graph.output, outputs)
    if 0 not in by_output.values():
        given = ", ".join(value.name for value in model.graph.output)
        first = next(output.name for output in outputs if output.counts)
        raise BadInput(f"it gives {given}, and none is the model's first output, {first!r}; choose with --outputs")
    return Match(by_input, by_output)


def misfit(model: Any, matched: Match, calls: Sequence[Shapes]) -> str | None:
    """Return a sentence that says why the file cannot take the shapes of one of these calls, or None if it can."""
    for shapes, value in itertools.product(calls, onnx_models.inputs_of(model.graph)):
        shape = list(shapes[matched.inputs[value.name]])
        if not _may_have_shape(value, shape):
            declared = ", ".join(map(str, _declared_shape(value)))
            remedy = " Your examples differ in length; --dim NAME=SIZE sets a single length." if calls[1:] else ""
            return f"It takes {value.name!r} as [{declared}], and the model's is {shape}.{remedy}"
    return None


def _casts(graph: Any, matched: Match, example: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Give each input its export name and the example's type, and yield a Cast node back to the old name and type."""
    for value in onnx_models.inputs_of(graph):
        position = matched.inputs[value.name]
        tensor_type = value.type.tensor_type
        yield onnx.helper.make_node("Cast", [input_name(position)], [value.name], to=tensor_type.elem_type)
        value.name = input_name(position)
        tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(example[position].numpy(force=True).dtype)


def write(
    file: Path, inputs: Sequence[str], outputs: Sequence[OutputInfo], example: Sequence[torch.Tensor], to: Path
) -> None:
    """Write a copy of the user's file to `to`, with the same interface as an export of the model.

    The copy has an export's input names, the example's input types, and the outputs that count, in the model's order.
    Every input gets a cast, which a runtime removes if the types are equal.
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
    onnx_models.keep_outputs(graph, list(matched.outputs))
    onnx.save(model, to, save_as_external_data=True, location=f"{to.name}.data")
