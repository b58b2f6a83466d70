"""A block that reads along one axis and writes along another: square tiles, transposed in registers."""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harness.backends.tvm.kernels import loops
from harness.backends.tvm.kernels.writer import (
    Expr,
    Writer,
    find,
    index,
    least,
    pieces,
    plain,
    ravel,
    shape_of,
    substitute,
)


def _steps_by_one(load: Expr, axis: Expr, axes: Sequence[Expr]) -> bool:
    position, origin = index(ravel(load.indices, shape_of(load.source))), dict.fromkeys(axes, 0)
    step = substitute(position, origin | {axis: 1}) - substitute(position, origin)
    return isinstance(found := plain(tvm.sym.Analyzer().simplify(step)), int) and found == 1


def read_axis(code: Writer, block: s_tir.SBlock) -> Expr | None:
    """The axis along which the block's largest input lies, if that is not its last and both fill a vector."""
    extents, store = loops.axes(block), block.body
    if block.init is not None or not isinstance(store, tirx.BufferStore) or store.buffer.dtype != "float32":
        return None
    long = [axis for axis, extent in extents.items() if isinstance(extent, int) and extent >= code.cpu.lanes]
    loads = find(store, tvm.ir.TensorLoad)
    if (
        len(long) < 2
        or not long[-1].same_as(list(extents)[-1])
        or not all(load.indices for load in loads)
        or not loads
        or not loops.follow(store.indices, extents)
    ):
        return None
    largest = max(loads, key=lambda load: code.usual(math.prod(shape_of(load.source))))
    if _steps_by_one(largest, long[-1], list(extents)):
        return None
    return next((axis for axis in long[:-1] if _steps_by_one(largest, axis, list(extents))), None)


def _simplified(code: Writer, value: Expr, extents: loops.Places) -> Expr:
    """With each load at one flat position, in which the divisions of a reshape cancel."""
    analyzer = tvm.sym.Analyzer()
    for axis, extent in extents.items():
        analyzer.bind(axis, tvm.ir.Range(index(0), index(extent)))

    def flattened(load: Expr) -> Expr:
        position = analyzer.simplify(index(ravel(load.indices, shape_of(load.source))))
        return tirx.BufferLoad(flat[load.source], [position])

    flat = {load.source: code.flat(load.source) for load in find(value, tvm.ir.TensorLoad)}
    return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, flattened))


def _transposed(code: Writer, vectors: list[Expr]) -> list[Expr]:
    """Each round interleaves the first half of the vectors with the second."""
    half = (lanes := len(vectors)) // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.let(tirx.Shuffle(list(pair), order)) for pair in pairs for order in orders]
    return vectors


def write(code: Writer, block: s_tir.SBlock, along: Expr) -> None:
    """The last tile along an axis steps back, and so computes some results twice."""
    extents, store, lanes = loops.axes(block), block.body, code.cpu.lanes
    last, result = list(extents)[-1], code.flat(store.buffer)
    value = _simplified(code, store.value, extents)
    grid = extents | {axis: pieces(extents[axis], lanes) for axis in (along, last)}
    for places in loops.outer(code, grid, loops.worth_threads(code, block)):
        corner = places | {axis: code.let(least(places[axis] * lanes, extents[axis] - lanes)) for axis in (along, last)}
        tile = code.stack(lanes * lanes)
        for row in code.loop(lanes):
            for lane in code.lanes(lanes):
                at = corner | {last: corner[last] + row, along: corner[along] + lane}
                code.store(tile, row * lanes + lane, substitute(value, at))
        vectors = [code.let(code.load(tile, row * lanes)) for row in range(lanes)]
        for row, vector in enumerate(_transposed(code, vectors)):
            at = corner | {along: corner[along] + row}
            code.store(result, ravel([at[axis] for axis in extents], list(extents.values())), vector)
