"""Work out from an ONNX graph which values each of its inputs takes, and make up such values."""

import math
from typing import Any

import onnx
import torch

from harness.backends.export import onnx_models
from harness.core.errors import BadInput
from harness.data import synthetic

_MAX_SETTINGS = 8  # A float input of at most this many values may hold settings, such as the speed of a voice.
# The operators that make a tensor of any size, each with the first of its inputs whose values set that size.
_SET_SIZES = {"Range": 0, "ConstantOfShape": 0, "Expand": 1, "Tile": 1}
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


def range_of(graph: Any, value: Any) -> tuple[int, int] | None:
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


def sets_sizes(graph: Any, value: Any) -> bool:
    """Return whether this input holds a few floats that decide the size of a tensor, and so how long a call takes."""
    tensor_type = value.type.tensor_type
    count = math.prod(max(dim.dim_value, 1) for dim in tensor_type.shape.dim)
    is_small = all(dim.dim_value > 0 for dim in tensor_type.shape.dim[1:]) and count <= _MAX_SETTINGS
    if tensor_type.elem_type != onnx.TensorProto.FLOAT or not is_small:
        return False
    dependent = {value.name}
    for node in graph.node:
        if node.op_type in _SET_SIZES and dependent.intersection(node.input[_SET_SIZES[node.op_type] :]):
            return True
        if node.op_type not in onnx_models.READ_SHAPE_ONLY and dependent & onnx_models.values_read_by(node):
            dependent.update(node.output)
    return False


def example(value: Any, shape: list[int], span: tuple[int, int] | None, generator: torch.Generator) -> torch.Tensor:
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
