"""A model from an ONNX file, with every input given a shape and an example."""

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

# The lengths that free axes get, unless one was asked for.
_SIDE = 224
_CHANNELS = 3
_LENGTH = 128
_NO_NAMES = ("", "?", "*", "-1", "None")  # exporters write these for any free axis

_KEEP_VALUES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"}
_KEEP_VALUES |= {"Split", "Concat", "Gather", "DequantizeLinear"}


def _aliases(graph: Any, name: str) -> set[str]:
    """The names of the values that hold this one's numbers, in whatever shape."""
    names = {name}
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in names:
            names.update(node.output)
    return names


def _table_length(graph: Any, indices: set[str]) -> int | None:
    """The length of the shortest table that these values index."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    lengths = []
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            shapes[node.output[0]] = node.attribute[0].t.dims
        elif node.op_type in ("Cast", "Identity", "DequantizeLinear") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in shapes and node.input[1] in indices:
            lengths.append(shapes[node.input[0]][next((one.i for one in node.attribute if one.name == "axis"), 0)])
    return min(lengths, default=None)


def _range_of(graph: Any, value: Any) -> tuple[int, int] | None:
    """The least and the largest value of an integer or boolean input, if its type, its use or its name tells."""
    names, kinds = _aliases(graph, value.name), onnx.TensorProto
    if value.type.tensor_type.elem_type in (kinds.FLOAT, kinds.DOUBLE):
        return None
    if length := _table_length(graph, names):
        return 0, length - 1
    casts = (node for node in graph.node if node.op_type == "Cast" and node.input[0] in names)
    as_truth = any(one.name == "to" and one.i == kinds.BOOL for node in casts for one in node.attribute)
    unused = not any(value.name in node.input for node in graph.node)
    if as_truth or unused or "mask" in value.name.lower():
        return 0, 1
    return {kinds.BOOL: (0, 1), kinds.UINT8: (0, 255), kinds.INT8: (-128, 127)}.get(value.type.tensor_type.elem_type)


def _axis_names(inputs: Sequence[Any]) -> axes.Names:
    """The file's names of its free axes, with ours for the batch.

    That has "batch" in its name, or else it is the first input's first axis. An input with neither has it first too,
    unless its first axis has another name.
    """
    own = [
        [None if dim.dim_param in _NO_NAMES else dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in inputs
    ]
    batch = {name for names in own for name in names if name and "batch" in name.lower()}
    batch = batch or set(filter(None, own[0][:1]))
    found: axes.Names = [[BATCH if name in batch else name for name in names] for names in own]
    for names, value in zip(found, inputs, strict=True):
        is_free = bool(names) and value.type.tensor_type.shape.dim[0].dim_value <= 0
        if names and BATCH not in names and names[0] is None and (is_free or not batch):
            names[0] = BATCH
    return found


def _asked_for(value: Any, names: Sequence[str | None], context: LoadContext, first: bool) -> dict[int, int | None]:
    """What --batch, --size and --dim say of this input's axes. A picture's sides are among the keys in any case."""
    dims, spec = value.type.tensor_type.shape.dim, context.spec
    asked: dict[int, int | None] = {}
    if len(dims) == 4:
        channels_last = 0 < dims[3].dim_value <= 4 and not 0 < dims[1].dim_value <= 4
        asked |= dict(zip((1, 2) if channels_last else (2, 3), spec.size or (None, None), strict=True))
    elif first and spec.size:
        raise BadInput(f"its input {value.name!r} is no batch of pictures, so --size cannot be set")
    for axis, (dim, name) in enumerate(zip(dims, names, strict=True)):
        if size := spec.dims.get(dim.dim_param) or (spec.batch if name == BATCH else None):
            asked[axis] = size
    return asked


def _sum_of(name: str, sizes: Mapping[str, int]) -> int | None:
    """The size of an axis with a name such as "past + length" or "past + 1"."""
    terms = [term.strip() for term in name.split("+")]
    if len(terms) == 1 or not all(term.isdecimal() or term in sizes for term in terms):
        return None
    return sum(int(term) if term.isdecimal() else sizes[term] for term in terms)


def _sizes(inputs: Sequence[Any], names: axes.Names, context: LoadContext) -> tuple[dict[str, int], set[str]]:
    """The size of each free axis, by `_key`; and the keys of those that the user set."""
    defaults: dict[str, int] = {}
    given: dict[str, int] = {}
    for place, (value, own) in enumerate(zip(inputs, names, strict=True)):
        dims, asked = value.type.tensor_type.shape.dim, _asked_for(value, own, context, first=not place)
        for axis, dim in enumerate(dims):
            key, size = _key(names, place, axis), asked.get(axis)
            if dim.dim_value <= 0:
                usual = _SIDE if axis in asked else _CHANNELS if len(dims) == 4 else _LENGTH
                defaults.setdefault(key, 1 if key == BATCH or not (axis or BATCH in own) else usual)
                given |= {key: size} if size else {}
            elif not place and size not in (None, dim.dim_value):
                raise BadInput(
                    f"axis {axis} of its input {value.name!r} is fixed at {dim.dim_value}, so it cannot be {size}"
                )
    sizes = defaults | context.sizes_in_data([value.name for value in inputs], names) | given
    sizes |= {key: total for key in defaults.keys() - given.keys() if (total := _sum_of(key, sizes))}
    return sizes, {key for key in sizes if key in given or any(term.strip() in given for term in key.split("+"))}


def _key(names: axes.Names, place: int, axis: int) -> str:
    """Axes with one name have one size."""
    return names[place][axis] or f"{place}/{axis}"


def _shapes(inputs: Sequence[Any], names: axes.Names, context: LoadContext) -> Iterator[list[int]]:
    """The example's. Free axes are fixed in the graph, unless `--dynamic` varies them."""
    (sizes, varied), dynamic = _sizes(inputs, names, context), context.spec.dynamic
    for place, value in enumerate(inputs):
        dims = value.type.tensor_type.shape.dim
        free = {axis: _key(names, place, axis) for axis, dim in enumerate(dims) if dim.dim_value <= 0}
        shape = [sizes[free[axis]] if axis in free else dim.dim_value for axis, dim in enumerate(dims)]
        axes.require_few_values(shape)
        for axis, key in free.items():
            if not (dynamic and key in varied):
                dims[axis].dim_value = shape[axis]
        if free and not dynamic:
            context.remarks.append(f"The free axes of {value.name!r} were fixed to make it {shape}.")
        yield shape


def _example(value: Any, shape: list[int], span: tuple[int, int] | None, generator: torch.Generator) -> torch.Tensor:
    """Values for this input. `span` is their least and largest, if known."""
    kind = value.type.tensor_type.elem_type
    try:
        dtype = torch.from_numpy(torch.empty(0).numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(kind))).dtype
    except (TypeError, ValueError) as error:
        raise BadInput(f"its input {value.name!r} is of type {onnx.TensorProto.DataType.Name(kind)}") from error
    if dtype.is_floating_point and dtype not in (torch.float32, torch.float64):
        raise BadInput(f"its input {value.name!r} is {dtype}, and only fp32 and fp64 inputs are supported")
    if len(shape) == 4 and shape[1] == 3 and span in (None, (0, 255)):
        pixels = synthetic.images(0, shape[0], (shape[2], shape[3]))
        return (pixels / 255 if dtype.is_floating_point else pixels).to(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=dtype)
    if span and span != (0, 1):
        return torch.randint(span[0], span[1] + 1, shape, generator=generator).to(dtype)
    # If nothing says what an integer stands for, only 0 and 1 are valid as an index, a mask and a type alike.
    return (torch.rand(shape, generator=generator) < 0.75).to(dtype)


def load(context: LoadContext) -> Workload:
    model, others = onnx_models.read(Path(str(context.spec.file)), weights=True)
    context.files += map(str, others)
    graph, inputs = model.graph, onnx_models.inputs_of(model.graph)
    for value in (*inputs, *graph.output):
        if not value.type.HasField("tensor_type") or (value in inputs and not value.type.tensor_type.HasField("shape")):
            raise BadInput(f"its {value.name!r} is not a tensor of known rank")
    generator = torch.Generator().manual_seed(0)
    params = (dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim if dim.dim_param)
    axes.require_known(context.spec.dims, list(dict.fromkeys(params)), "those are the names that the file gives")
    context.axes = _axis_names(inputs)
    spans, shapes = {value.name: _range_of(graph, value) for value in inputs}, _shapes(inputs, context.axes, context)
    example = [_example(one, shape, spans[one.name], generator) for one, shape in zip(inputs, shapes, strict=True)]
    from_data = bool(context.data and context.data.modality == "tensors")
    guessed = [name for name, one in zip(spans, example, strict=True) if not (spans[name] or one.is_floating_point())]
    onnx_models.rename(graph, {value.name: input_name(index) for index, value in enumerate(inputs)})
    onnx_models.drop_weights_from_inputs(model)
    try:
        serialised = model.SerializeToString()
    except Exception as error:
        raise BadInput("with its weights it is beyond the limit of 2 GB") from error
    module = OnnxGraph(serialised, list(spans), [] if from_data else guessed, onnx_models.precision_of(graph))
    return Workload(module=module, inputs=tuple(example))
