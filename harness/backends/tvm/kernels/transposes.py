"""The schedule for a block whose input and output are contiguous along different axes, such as a transpose.

The block is computed in square tiles of lanes × lanes elements. Each tile is loaded with contiguous vector loads,
transposed in registers, and written with contiguous vector stores.
"""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harness.backends.tvm.kernels import loops
from harness.backends.tvm.kernels.writer import (
    Expr,
    Writer,
    ceil_div,
    find,
    index,
    minimum,
    ravel,
    shape_of,
    substitute,
    unwrap,
)


def _has_unit_stride(load: Expr, axis: Expr, axes: Sequence[Expr]) -> bool:
    """Return whether a step along `axis`, taken from the origin, moves the load to the next element in memory."""
    position = index(ravel(load.indices, shape_of(load.source)))
    origin = dict.fromkeys(axes, 0)
    step = substitute(position, origin | {axis: 1}) - substitute(position, origin)
    return isinstance(stride := unwrap(tvm.sym.Analyzer().simplify(step)), int) and stride == 1


def read_axis(code: Writer, block: s_tir.SBlock) -> Expr | None:
    """Return the axis along which the block's largest input is contiguous, or None if this schedule does not apply.

    The schedule applies to an elementwise float32 block if that axis is not the output's last axis, and both axes have
    a fixed length of at least a vector.
    """
    extents = loops.axes(block)
    store = block.body
    if block.init is not None or not isinstance(store, tirx.BufferStore) or store.buffer.dtype != "float32":
        return None
    long_axes = [axis for axis, extent in extents.items() if isinstance(extent, int) and extent >= code.cpu.lanes]
    loads = find(store, tvm.ir.TensorLoad)
    if (
        len(long_axes) < 2
        or not long_axes[-1].same_as(list(extents)[-1])
        or not all(load.indices for load in loads)
        or not loads
        or not loops.indices_match(store.indices, extents)
    ):
        return None
    largest = max(loads, key=lambda load: code.planned_size(math.prod(shape_of(load.source))))
    if _has_unit_stride(largest, long_axes[-1], list(extents)):
        return None
    return next((axis for axis in long_axes[:-1] if _has_unit_stride(largest, axis, list(extents))), None)


def _flatten_loads(code: Writer, value: Expr, extents: loops.AxisMap) -> Expr:
    """Return `value` with each load at a simplified flat index, in which the divisions of a fused reshape cancel."""
    analyzer = tvm.sym.Analyzer()
    for axis, extent in extents.items():
        analyzer.bind(axis, tvm.ir.Range(index(0), index(extent)))

    def flattened(load: Expr) -> Expr:
        position = analyzer.simplify(index(ravel(load.indices, shape_of(load.source))))
        return tirx.BufferLoad(flat[load.source], [position])

    flat = {load.source: code.flat(load.source) for load in find(value, tvm.ir.TensorLoad)}
    return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, flattened))


def _transposed(code: Writer, vectors: list[Expr]) -> list[Expr]:
    """Transpose a square matrix that is held as a vector per row.

    Each of the log2(lanes) stages interleaves the vectors in the first half with those in the second half.
    """
    half = (lanes := len(vectors)) // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.let(tirx.Shuffle(list(pair), order)) for pair in pairs for order in orders]
    return vectors


def write(code: Writer, block: s_tir.SBlock, input_axis: Expr) -> None:
    """Emit the tiled loops for a block. `input_axis` is the result of `read_axis`.

    If an axis is not a multiple of the tile size, its last tile is shifted back to fit and recomputes some elements.
    """
    extents = loops.axes(block)
    store = block.body
    lanes = code.cpu.lanes
    output_axis = list(extents)[-1]
    result = code.flat(store.buffer)
    value = _flatten_loads(code, store.value, extents)
    grid = extents | {axis: ceil_div(extents[axis], lanes) for axis in (input_axis, output_axis)}
    for places in loops.outer(code, grid, loops.worth_threads(code, block)):
        corner = places | {
            axis: code.let(minimum(places[axis] * lanes, extents[axis] - lanes)) for axis in (input_axis, output_axis)
        }
        tile = code.stack(lanes * lanes)
        for row in code.loop(lanes):
            for lane in code.lanes(lanes):
                element = corner | {output_axis: corner[output_axis] + row, input_axis: corner[input_axis] + lane}
                code.store(tile, row * lanes + lane, substitute(value, element))
        vectors = [code.let(code.load(tile, row * lanes)) for row in range(lanes)]
        for row, vector in enumerate(_transposed(code, vectors)):
            element = corner | {input_axis: corner[input_axis] + row}
            code.store(result, ravel([element[axis] for axis in extents], list(extents.values())), vector)
