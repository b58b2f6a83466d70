"""Softmax, layer norm and what is fused after them: all steps for one row at a time, while that row is in the cache."""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harness.backends.tvm.kernels import loops
from harness.backends.tvm.kernels.operators import ROW_AXES
from harness.backends.tvm.kernels.writer import Buffer, Expr, Index, Writer, find, index, least, pieces, substitute


def leading_axes(blocks: Sequence[s_tir.SBlock]) -> int:
    """How many axes number the rows; or 0, unless each block touches only its own row of what the blocks write."""
    count = int(blocks[0].annotations.get(ROW_AXES, 0)) if blocks else 0
    if not count or not all(isinstance(block.body, tirx.BufferStore) for block in blocks):
        return 0
    written, sides = {block.body.buffer for block in blocks}, [axis.dom.extent for axis in blocks[0].iter_vars[:count]]
    for block in blocks:
        own = list(loops.axes(block, tirx.IterVar.DataPar).items())[:count]
        if not tvm_ffi.structural_equal([index(extent) for _, extent in own], list(map(index, sides))):
            return 0
        read = [load.indices for load in find(block.body, tvm.ir.TensorLoad) if load.source in written]
        if not all(loops.follow(indices[:count], dict(own)) for indices in (block.body.indices, *read)):
            return 0
    return count


def _for_one_row(block: s_tir.SBlock, places: Sequence[Index], scratch: dict[Buffer, Buffer]) -> s_tir.SBlock:
    count = len(places)

    def load(node: Expr) -> Expr:
        inner = node.source in scratch
        return tirx.BufferLoad(scratch[node.source], [index(0), *node.indices[count:]]) if inner else node

    def store(node: tirx.BufferStore) -> tirx.BufferStore:
        value, inner = tvm_ffi.structural_map(node.value, (tvm.ir.TensorLoad, load)), node.buffer in scratch
        indices = [index(0), *node.indices[count:]] if inner else node.indices
        stored = tirx.BufferStore(scratch.get(node.buffer, node.buffer), value, indices)
        return substitute(stored, dict(zip(loops.axes(block), places, strict=False)))

    start = None if block.init is None else store(block.init)
    return s_tir.SBlock(block.iter_vars[count:], [], [], block.name_hint, store(block.body), start)


def write(code: Writer, blocks: Sequence[s_tir.SBlock], count: int, intermediates: Sequence[Buffer]) -> None:
    sides = list(loops.axes(blocks[0]).values())[:count]
    threads = code.cpu.threads if loops.worth_threads(code, blocks[0], passes=len(blocks)) else 1
    rows = code.let(math.prod(sides))
    share = code.let(pieces(rows, threads))
    for thread in code.parallel(threads):
        scratch = {
            buffer: tirx.decl_buffer([index(1), *buffer.shape[count:]], buffer.dtype, "row", layout=None)
            for buffer in intermediates
        }
        for buffer in scratch.values():
            code.emit(tirx.AllocBuffer(buffer))
        for row in code.loop(least(share, rows - thread * share)):
            places = loops.places_of(code, thread * share + row, sides)
            for block in blocks:
                loops.write(code, _for_one_row(block, places, scratch), alone=True)
