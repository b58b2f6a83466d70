"""The schedule for softmax, layer norm and the operators that are fused after them.

All blocks run on a row before the next row starts, so the row stays in the cache and the intermediate tensors shrink to
a single row per thread.
"""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harness.backends.tvm.kernels import loops
from harness.backends.tvm.kernels.operators import ROW_AXES
from harness.backends.tvm.kernels.writer import Buffer, Expr, Index, Writer, ceil_div, find, index, minimum, substitute


def leading_axes(blocks: Sequence[s_tir.SBlock]) -> int:
    """Return the number of leading axes that index the rows, or 0 if the blocks cannot run row by row.

    The first block must have the ROW_AXES annotation. In the buffers that the blocks write, each block must access only
    the current row.
    """
    count = int(blocks[0].annotations.get(ROW_AXES, 0)) if blocks else 0
    if not count or not all(isinstance(block.body, tirx.BufferStore) for block in blocks):
        return 0
    written = {block.body.buffer for block in blocks}
    row_extents = [axis.dom.extent for axis in blocks[0].iter_vars[:count]]
    for block in blocks:
        row_axes = list(loops.axes(block, tirx.IterVar.DataPar).items())[:count]
        if not tvm_ffi.structural_equal([index(extent) for _, extent in row_axes], list(map(index, row_extents))):
            return 0
        read = [load.indices for load in find(block.body, tvm.ir.TensorLoad) if load.source in written]
        if not all(loops.indices_match(indices[:count], dict(row_axes)) for indices in (block.body.indices, *read)):
            return 0
    return count


def _for_one_row(block: s_tir.SBlock, coords: Sequence[Index], scratch: dict[Buffer, Buffer]) -> s_tir.SBlock:
    """Return the block restricted to the row at `coords`, with its intermediate buffers replaced by `scratch`."""
    count = len(coords)

    def load(node: Expr) -> Expr:
        is_intermediate = node.source in scratch
        return tirx.BufferLoad(scratch[node.source], [index(0), *node.indices[count:]]) if is_intermediate else node

    def store(node: tirx.BufferStore) -> tirx.BufferStore:
        value = tvm_ffi.structural_map(node.value, (tvm.ir.TensorLoad, load))
        is_intermediate = node.buffer in scratch
        indices = [index(0), *node.indices[count:]] if is_intermediate else node.indices
        stored = tirx.BufferStore(scratch.get(node.buffer, node.buffer), value, indices)
        return substitute(stored, dict(zip(loops.axes(block), coords, strict=False)))

    init = None if block.init is None else store(block.init)
    return s_tir.SBlock(block.iter_vars[count:], [], [], block.name_hint, store(block.body), init)


def write(code: Writer, blocks: Sequence[s_tir.SBlock], count: int, intermediates: Sequence[Buffer]) -> None:
    """Emit a loop over the rows that runs every block on each row. `count` is the result of `leading_axes`."""
    row_extents = list(loops.axes(blocks[0]).values())[:count]
    threads = code.cpu.threads if loops.worth_threads(code, blocks[0], passes=len(blocks)) else 1
    rows = code.let(math.prod(row_extents))
    rows_per_thread = code.let(ceil_div(rows, threads))
    for thread in code.parallel(threads):
        scratch = {
            buffer: tirx.decl_buffer([index(1), *buffer.shape[count:]], buffer.dtype, "row", layout=None)
            for buffer in intermediates
        }
        for buffer in scratch.values():
            code.emit(tirx.AllocBuffer(buffer))
        for row in code.loop(minimum(rows_per_thread, rows - thread * rows_per_thread)):
            coords = loops.coords_of(code, thread * rows_per_thread + row, row_extents)
            for block in blocks:
                loops.write(code, _for_one_row(block, coords, scratch), single_thread=True)
