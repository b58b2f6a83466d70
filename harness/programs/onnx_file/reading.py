"""Read an ONNX file as a workload, choosing a shape and example values for each of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from harness.backends.export import onnx_models
from harness.backends.export.graph import input_name
from harness.core.errors import BadInput
from harness.core.model_spec import BATCH
from harness.core.workload import Workload
from harness.data import synthetic
from harness.models import axes
from harness.models.load_context import LoadContext
from harness.programs.onnx_file.module import OnnxGraph

# The lengths that free axes get, unless the user sets them.
_SIDE = 224
_CHANNELS = 3
_LENGTH = 128
_NO_NAMES = ("", "?", "*", "-1", "None")  # the placeholders that exporters write for a free axis without a name

# The operators that pass on the numbers in their first input, perhaps in another shape or type.
_KEEP_VALUES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"}
_KEEP_VALUES |= {"Split", "Concat", "Gather", "DequantizeLinear"}


def _aliases(graph: Any, name: str) -> set[str]:
    """Return the names of the graph's values that hold the same numbers as the value `name`, in whatever shape."""
    names = {name}
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in names:
            names.update(node.output)
    return names


def _table_length(graph: Any, indices: set[str]) -> int | None:
    """Return the length of the shortest constant table that these values index, or None if they index no table."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    lengths = []
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            shapes[node.output[0]] = node.attribute[0].t.dims
        elif node.op_type in ("Cast", "Identity", "DequantizeLinear") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in shapes and node.input[1] in indices:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            lengths.append(shapes[node.input[0]][axis])
    return min(lengths, default=None)


def _range_of(graph: Any, value: Any) -> tuple[int, int] | None:
    """Return the lowest and highest value of an integer or boolean input, if its use, name or type shows them."""
    names = _aliases(graph, value.name)
    types = onnx.TensorProto
    if value.type.tensor_type.elem_type in (types.FLOAT, types.DOUBLE):
        return None
    if length := _table_length(graph, names):
        return 0, length - 1
    casts = (node for node in graph.node if node.op_type == "Cast" and node.input[0] in names)
    cast_to_bool = any(
        attribute.name == "to" and attribute.i == types.BOOL for node in casts for attribute in node.attribute
    )
    unused = not any(value.name in node.input for node in graph.node)
    if cast_to_bool or unused or "mask" in value.name.lower():
        return 0, 1
    return {types.BOOL: (0, 1), types.UINT8: (0, 255), types.INT8: (-128, 127)}.get(value.type.tensor_type.elem_type)


def _axis_names(inputs: Sequence[Any]) -> axes.Names:
    """Return the names of each input's axes as the file gives them, with the batch axis renamed to `BATCH`.

    The batch axes are those with "batch" in their names, or else those named like the first axis of the first input. If
    an input has no such axis and its first axis has no name, that axis is the batch, provided that it is free or that
    no batch axis was recognised by name.
    """
    names_in_file = [
        [None if dim.dim_param in _NO_NAMES else dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in inputs
    ]
    batch_names = {name for names in names_in_file for name in names if name and "batch" in name.lower()}
    batch_names = batch_names or set(filter(None, names_in_file[0][:1]))
    axis_names: axes.Names = [[BATCH if name in batch_names else name for name in names] for names in names_in_file]
    for names, value in zip(axis_names, inputs, strict=True):
        is_free = bool(names) and value.type.tensor_type.shape.dim[0].dim_value <= 0
        if names and BATCH not in names and names[0] is None and (is_free or not batch_names):
            names[0] = BATCH
    return axis_names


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
        channels_last = 0 < dims[3].dim_value <= 4 and not 0 < dims[1].dim_value <= 4
        requested |= dict(zip((1, 2) if channels_last else (2, 3), spec.size or (None, None), strict=True))
    elif first and spec.size:
        raise BadInput(f"its input {value.name!r} is not a batch of images, so --size cannot be set")
    for axis, (dim, name) in enumerate(zip(dims, names, strict=True)):
        if size := spec.dims.get(dim.dim_param) or (spec.batch if name == BATCH else None):
            requested[axis] = size
    return requested


def _sum_of(name: str, sizes: Mapping[str, int]) -> int | None:
    """Return the size of an axis whose name is a sum, such as "past + length" or "past + 1", or else None."""
    terms = [term.strip() for term in name.split("+")]
    if len(terms) == 1 or not all(term.isdecimal() or term in sizes for term in terms):
        return None
    return sum(int(term) if term.isdecimal() else sizes[term] for term in terms)


def _sizes(inputs: Sequence[Any], names: axes.Names, context: LoadContext) -> tuple[dict[str, int], set[str]]:
    """Return the size of each free axis by its `_key`, and the keys of the axes whose sizes the user's options set."""
    defaults: dict[str, int] = {}
    user_sizes: dict[str, int] = {}
    for position, (value, input_axes) in enumerate(zip(inputs, names, strict=True)):
        dims = value.type.tensor_type.shape.dim
        requested = _requested_sizes(value, input_axes, context, first=not position)
        for axis, dim in enumerate(dims):
            key = _key(names, position, axis)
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


def _key(names: axes.Names, position: int, axis: int) -> str:
    """Return the key of an axis: its name if it has one, so that axes with the same name get the same size."""
    return names[position][axis] or f"{position}/{axis}"


def _shapes(inputs: Sequence[Any], names: axes.Names, context: LoadContext) -> Iterator[list[int]]:
    """Yield the shape of each example input, and fix the graph's free axes at it unless `--dynamic` varies them.

    If the user gave data, its examples decide the named axes. Those stay free here, and the export fixes them.
    """
    sizes, varied = _sizes(inputs, names, context)
    dynamic = context.spec.dynamic
    for position, value in enumerate(inputs):
        dims = value.type.tensor_type.shape.dim
        free = {axis: _key(names, position, axis) for axis, dim in enumerate(dims) if dim.dim_value <= 0}
        shape = [sizes[free[axis]] if axis in free else dim.dim_value for axis, dim in enumerate(dims)]
        axes.require_few_values(shape)
        for axis, key in free.items():
            follows_data = context.data is not None and names[position][axis] not in (None, BATCH)
            if not (follows_data or (dynamic and key in varied)):
                dims[axis].dim_value = shape[axis]
        if free and not dynamic and all(dim.dim_value > 0 for dim in dims):
            context.remarks.append(f"The free axes of {value.name!r} were fixed to make it {shape}.")
        yield shape


def _example(value: Any, shape: list[int], span: tuple[int, int] | None, generator: torch.Generator) -> torch.Tensor:
    """Return example values for this input. `span` holds the lowest and highest value that it takes, if known."""
    element_type = value.type.tensor_type.elem_type
    try:
        dtype = torch.from_numpy(
            torch.empty(0).numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
        ).dtype
    except (TypeError, ValueError) as error:
        type_name = onnx.TensorProto.DataType.Name(element_type)
        raise BadInput(f"its input {value.name!r} is of type {type_name}, which is not supported") from error
    if dtype.is_floating_point and dtype not in (torch.float32, torch.float64):
        raise BadInput(f"its input {value.name!r} is {dtype}, and only fp32 and fp64 inputs are supported")
    if len(shape) == 4 and shape[1] == 3 and span in (None, (0, 255)):
        pixels = synthetic.images(0, shape[0], (shape[2], shape[3]))
        return (pixels / 255 if dtype.is_floating_point else pixels).to(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=dtype)
    if span and span != (0, 1):
        return torch.randint(span[0], span[1] + 1, shape, generator=generator).to(dtype)
    # If an integer's meaning is unknown, use 0 and 1, the only values that are valid as indices, masks and type ids.
    return (torch.rand(shape, generator=generator) < 0.75).to(dtype)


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
    params = (dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim if dim.dim_param)
    axes.require_known(context.spec.dims, list(dict.fromkeys(params)), "those are the names that the file gives")
    context.axes = _axis_names(inputs)
    spans = {value.name: _range_of(graph, value) for value in inputs}
    shapes = _shapes(inputs, context.axes, context)
    example = [
        _example(value, shape, spans[value.name], generator) for value, shape in zip(inputs, shapes, strict=True)
    ]
    from_data = bool(context.data and context.data.modality == "tensors")
    guessed = [
        name for name, tensor in zip(spans, example, strict=True) if not (spans[name] or tensor.is_floating_point())
    ]
    onnx_models.rename(graph, {value.name: input_name(index) for index, value in enumerate(inputs)})
    onnx_models.drop_weights_from_inputs(model)
    try:
        serialised = model.SerializeToString()
    except Exception as error:
        raise BadInput("it is larger than 2 GB with its weights, which is the limit for an ONNX file") from error
    module = OnnxGraph(serialised, list(spans), [] if from_data else guessed, onnx_models.precision_of(graph))
    return Workload(module=module, inputs=tuple(example))
