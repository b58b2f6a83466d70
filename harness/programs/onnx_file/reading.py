"""Read an ONNX file as a workload, choosing a shape and example values for each of its inputs."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.backends.export import onnx_models
from harness.backends.export.graph import input_name
from harness.core.errors import BadInput
from harness.core.model_spec import BATCH
from harness.core.workload import Workload
from harness.models import axes
from harness.models.load_context import LoadContext
from harness.programs.onnx_file import values
from harness.programs.onnx_file.module import InputFacts, OnnxGraph

# The lengths that free axes get, unless the user sets them.
_SIDE = 224
_CHANNELS = 3
_LENGTH = 128
_NO_NAMES = ("", "?", "*", "-1", "None")  # the placeholders that exporters write for a free axis without a name


def _axis_names(inputs: Sequence[Any]) -> axes.Names:
    """Return the names of each input's axes as the file gives them, with the batch axis renamed to `BATCH`.

    The batch axes are those with "batch" in their names, or else those named like the first axis of the first input. If
    an input has no such axis and its first axis has no name, that axis is the batch, provided that it is free, or that
    no input has a free batch axis. Any other free axis without a name is called after its input, as in "state_1".
    """
    names_in_file = [
        [None if dim.dim_param in _NO_NAMES else dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in inputs
    ]
    batch_names = {name for names in names_in_file for name in names if name and "batch" in name.lower()}
    batch_names = batch_names or set(filter(None, names_in_file[0][:1]))
    axis_names: axes.Names = [[BATCH if name in batch_names else name for name in names] for names in names_in_file]
    free = [[dim.dim_value <= 0 for dim in value.type.tensor_type.shape.dim] for value in inputs]
    has_free_batch = bool(batch_names) or any(
        are_free[:1] == [True] and not names[0] for are_free, names in zip(free, axis_names, strict=True)
    )
    for names, are_free, value in zip(axis_names, free, inputs, strict=True):
        if names and BATCH not in names and names[0] is None and (are_free[0] or not has_free_batch):
            names[0] = BATCH
        names[:] = [name or (f"{value.name}_{axis}" if are_free[axis] else None) for axis, name in enumerate(names)]
    return axis_names


def _image_axes(dims: Sequence[Any]) -> tuple[int, ...]:
    """Return the axes of an input's height and width, or nothing if it is not a batch of images."""
    if len(dims) != 4:
        return ()
    channels_last = 0 < dims[3].dim_value <= 4 and not 0 < dims[1].dim_value <= 4
    return (1, 2) if channels_last else (2, 3)


def _requested_sizes(
    value: Any, names: Sequence[str | None], context: LoadContext, first: bool
) -> dict[int, int | None]:
    """Return the sizes that --batch, --size and --dim set for this input, by the index of the axis.

    An image's height and width always have entries, which are None if the user did not set them.
    """
    dims = value.type.tensor_type.shape.dim
    spec = context.spec
    requested: dict[int, int | None] = {}
    if len(dims) == 4:
        requested |= dict(zip(_image_axes(dims), spec.size or (None, None), strict=True))
    elif first and spec.size:
        raise BadInput(f"its input {value.name!r} is not a batch of images, so --size cannot be set")
    for axis, (dim, name) in enumerate(zip(dims, names, strict=True)):
        if size := spec.dims.get(dim.dim_param) or spec.dims.get(name or "") or (spec.batch if name == BATCH else None):
            requested[axis] = size
    return requested


def _sum_of(name: str, sizes: Mapping[str, int]) -> int | None:
    """Return the size of an axis whose name is a sum, such as "past + length" or "past + 1", or else None."""
    terms = [term.strip() for term in name.split("+")]
    if len(terms) == 1 or not all(term.isdecimal() or term in sizes for term in terms):
        return None
    return sum(int(term) if term.isdecimal() else sizes[term] for term in terms)


def _sizes(inputs: Sequence[Any], names: axes.Names, context: LoadContext) -> tuple[dict[str, int], set[str]]:
    """Return the size of each free axis by its name, and the names of the axes whose sizes the user's options set."""
    defaults: dict[str, int] = {}
    user_sizes: dict[str, int] = {}
    for position, (value, input_axes) in enumerate(zip(inputs, names, strict=True)):
        dims = value.type.tensor_type.shape.dim
        requested = _requested_sizes(value, input_axes, context, first=not position)
        for axis, dim in enumerate(dims):
            key = str(input_axes[axis])
            size = requested.get(axis)
            if dim.dim_value <= 0:
                usual = _SIDE if axis in requested else _CHANNELS if len(dims) == 4 else _LENGTH
                defaults.setdefault(key, 1 if key == BATCH or not (axis or BATCH in input_axes) else usual)
                user_sizes |= {key: size} if size else {}
            elif not position and size not in (None, dim.dim_value):
                raise BadInput(
                    f"axis {axis} of its input {value.name!r} is fixed at {dim.dim_value}, so it cannot be {size}"
                )
    sizes = defaults | user_sizes
    sizes |= {key: total for key in defaults.keys() - user_sizes.keys() if (total := _sum_of(key, sizes))}
    return sizes, {
        key for key in sizes if key in user_sizes or any(term.strip() in user_sizes for term in key.split("+"))
    }


def _shapes(inputs: Sequence[Any], names: axes.Names, context: LoadContext) -> tuple[list[list[int]], list[str]]:
    """Return the shape of each example input, and the sizes that had to be guessed, as the flags that set them.

    The graph's free axes are fixed at those shapes unless `--dynamic` varies them. If the user gave tensors, their
    examples decide the axes other than the batch. Those stay free here, and the export fixes them.
    """
    sizes, set_by_user = _sizes(inputs, names, context)
    dynamic = context.spec.dynamic
    shapes = []
    guesses = []
    for value, input_axes in zip(inputs, names, strict=True):
        dims = value.type.tensor_type.shape.dim
        free = {axis: str(input_axes[axis]) for axis, dim in enumerate(dims) if dim.dim_value <= 0}
        shapes.append(shape := [sizes[free[axis]] if axis in free else dim.dim_value for axis, dim in enumerate(dims)])
        axes.require_few_values(shape)
        sides = _image_axes(dims)
        for axis, name in free.items():
            if not ((_has_tensors(context) and name != BATCH) or (dynamic and name in set_by_user)):
                dims[axis].dim_value = shape[axis]
            if name != BATCH and name not in set_by_user and not _has_tensors(context):
                flag = f"--size {shape[sides[0]]}x{shape[sides[1]]}" if axis in sides else f"--dim {name}={shape[axis]}"
                guesses.append(flag)
        if free and not dynamic and all(dim.dim_value > 0 for dim in dims):
            context.remarks.append(f"The free axes of {value.name!r} were fixed to make it {shape}.")
    return shapes, list(dict.fromkeys(guesses))


def _has_tensors(context: LoadContext) -> bool:
    return context.data is not None and context.data.modality == "tensors"


def load(context: LoadContext) -> Workload:
    """Read the spec's ONNX file, and return it as an `OnnxGraph` with example inputs."""
    model, weight_files = onnx_models.read(Path(str(context.spec.file)), weights=True)
    context.files += map(str, weight_files)
    graph = model.graph
    inputs = onnx_models.inputs_of(graph)
    for value in (*inputs, *graph.output):
        if not value.type.HasField("tensor_type") or (value in inputs and not value.type.tensor_type.HasField("shape")):
            raise BadInput(f"its input or output {value.name!r} is not a tensor of known rank")
    generator = torch.Generator().manual_seed(0)
    context.axes = _axis_names(inputs)
    params = (dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim)
    known = [name for name in (*params, *itertools.chain(*context.axes)) if name and name not in _NO_NAMES]
    axes.require_known(context.spec.dims, list(dict.fromkeys(known)), "those are the names that the file gives")
    spans = {value.name: values.range_of(graph, value) for value in inputs}
    shapes, guessed_sizes = _shapes(inputs, context.axes, context)
    example = [
        values.example(value, shape, spans[value.name], generator) for value, shape in zip(inputs, shapes, strict=True)
    ]
    unknown = [
        name for name, tensor in zip(spans, example, strict=True) if not (spans[name] or tensor.is_floating_point())
    ]
    facts = InputFacts(
        names=list(spans),
        guessed_sizes=guessed_sizes,
        guessed_values=[] if _has_tensors(context) else unknown,
        settings=[value.name for value in inputs if values.sets_sizes(graph, value)],
    )
    if facts.settings and not _has_tensors(context):
        raise BadInput(
            f"the values of {' and '.join(facts.settings)} decide how much work a call does, so made-up values could "
            f"keep it running for hours; {facts.request_for_data()}"
        )
    onnx_models.rename(graph, {value.name: input_name(index) for index, value in enumerate(inputs)})
    onnx_models.drop_weights_from_inputs(model)
    try:
        serialised = model.SerializeToString()
    except Exception as error:
        raise BadInput("it is larger than 2 GB with its weights, which is the limit for an ONNX file") from error
    module = OnnxGraph(serialised, facts, onnx_models.precision_of(graph))
    return Workload(module=module, inputs=tuple(example))
