"""Choose a schedule for each fused TIR function, and emit its loops.

TVM ships no CPU schedules, and would run the functions as scalar loops on a single thread. A function consists of TIR
"blocks", each of which defines a tensor element by element.
"""

import contextlib
import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.s_tir.schedule import ScheduleError

from harness.backends.tvm.kernels import grouped, loops, maths, rows, transposes, winograd
from harness.backends.tvm.kernels.batched import Batched
from harness.backends.tvm.kernels.direct import Direct
from harness.backends.tvm.kernels.operators import GATHERED, POWERS, PRODUCT, SUMS, Window
from harness.backends.tvm.kernels.rewriting import constant, rewrite
from harness.backends.tvm.kernels.tiles import Convolution, Epilogue, Kernel
from harness.backends.tvm.kernels.writer import (
    Buffer,
    Cpu,
    Expr,
    Index,
    Writer,
    find,
    index,
    substitute,
    unravel,
    unwrap,
)

WRITTEN = "torchderby.written"  # the attribute that marks a function as scheduled by this package
SUFFIX = "_cpu"  # appended to the name of such a function


@dataclass(frozen=True)
class Lowered:
    """A function with its loops emitted.

    For a convolution, `kernel` is the chosen algorithm, and the argument at index `weights` must be packed by
    `kernel.pack`.
    """

    function: tirx.PrimFunc
    kernel: Kernel | None = None
    weights: int = 0
    operations: Index = 0  # floating-point operations of the function's product, counted for the direct method


def _plain_block(nest: tirx.Stmt) -> s_tir.SBlock | None:
    """Return the block inside a loop nest if it is an elementwise step or a reduction over a rectangular domain.

    Return None for anything else, such as a sort, a scan or a sum whose bounds depend on another axis.
    """
    counters = []
    while isinstance(nest, tirx.For):
        counters.append(nest.loop_var)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(nest.predicate, tirx.IntImm):
        return None
    block = nest.block
    axis_types = {axis.iter_type for axis in block.iter_vars}
    loop_variables = {*counters, *loops.axes(block)}
    is_plain = (
        len(counters) in (0, len(block.iter_vars))
        and axis_types <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}
        and (tirx.IterVar.CommReduce in axis_types) == (block.init is not None)
        and not (block.match_buffers or block.alloc_buffers)
        and all(isinstance(step, tirx.BufferStore | tirx.Bind) for step in tirx.stmt_list(block.body))
        and all(isinstance(value, tvm.ir.Var | tirx.IntImm) for value in nest.iter_values)
        and all(tvm_ffi.structural_equal(unwrap(axis.dom.min), 0) for axis in block.iter_vars)
        and loop_variables.isdisjoint(find([axis.dom.extent for axis in block.iter_vars], tvm.ir.Var))
        # bfloat16 and float8 need TVM's legalisation passes, which our functions skip.
        and not any(str(part.source.dtype).startswith(("bfloat", "float8")) for part in (*block.reads, *block.writes))
    )
    return block if is_plain else None


def _blocks(function: tirx.PrimFunc) -> list[s_tir.SBlock] | None:
    """Return the function's blocks in order, or None if `_plain_block` rejects any loop nest."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.block.name_hint != "root" or root.block.match_buffers:
        return None
    nests = tirx.stmt_list(root.block.body)
    blocks = [block for nest in nests if (block := _plain_block(nest)) is not None]
    return blocks if len(blocks) == len(nests) else None


def _pads_whole_pixels(block: s_tir.SBlock) -> bool:
    """Return whether the block only pads, and leaves the last axis unpadded.

    Such a block is cheap to inline, because its reader needs only a single bounds check per vector.
    """
    value = getattr(block.body, "value", None)
    if not isinstance(value, tvm.ir.Call) or not value.op.name.endswith(".if_then_else"):
        return False
    last = block.iter_vars[-1].var
    return isinstance(value.args[1], tvm.ir.TensorLoad) and last not in set(find(value.args[0], tvm.ir.Var))


def _inlined(function: tirx.PrimFunc, code: Writer) -> tirx.PrimFunc:
    """Inline each elementwise block into its readers, unless a reader would compute each value several times."""
    schedule = s_tir.Schedule(function)

    def iterations(block: s_tir.SBlock) -> int:
        return code.planned_size(math.prod(loops.axes(block).values()))

    for handle in schedule.get_child_blocks(schedule.get_sblock("root")):
        block = schedule.get(handle)
        readers = [schedule.get(reader) for reader in schedule.get_consumers(handle)]
        # The convolution kernels need to find GATHERED, and inlining POWERS would compute each exponential twice.
        if block.name_hint in (GATHERED, POWERS) or block.init is not None or not readers:
            continue
        if max(map(iterations, readers)) <= iterations(block) or _pads_whole_pixels(block):
            # TVM refuses to inline some blocks, such as a block whose result is also an output.
            with contextlib.suppress(ScheduleError):
                schedule.compute_inline(handle)
    return schedule.mod["main"]


def _visits_in_order(block: s_tir.SBlock, buffer: Buffer, indices: list[Expr]) -> bool:
    """Return whether these indices visit every element of the buffer once, in the block's own iteration order."""
    extents = loops.axes(block)
    same_shape = tvm_ffi.structural_equal(list(buffer.shape), [index(extent) for extent in extents.values()])
    return bool(same_shape) and loops.indices_match(indices, extents)


def _epilogue_block(function: tirx.PrimFunc, blocks: list[s_tir.SBlock], product: s_tir.SBlock) -> s_tir.SBlock | None:
    """Return the block to fuse as the product's epilogue, or None if there is no such block.

    The block must be the only reader of the product's sums, and must read them element by element.
    """
    sums = product.body.buffer
    other_blocks = (block for block in blocks if not block.same_as(product))
    readers = [block for block in other_blocks if any(region.source.same_as(sums) for region in block.reads)]
    if len(readers) != 1 or sums in set(function.params):
        return None
    store = (block := readers[0]).body
    if block.init is not None or not isinstance(store, tirx.BufferStore):
        return None
    loads = [load for load in find(store, tvm.ir.TensorLoad) if load.source.same_as(sums)]
    is_elementwise = _visits_in_order(block, store.buffer, store.indices) and all(
        _visits_in_order(block, sums, load.indices) for load in loads
    )
    return block if is_elementwise else None


def _epilogue(code: Writer, sums: Buffer, block: s_tir.SBlock | None, groups: int = 1) -> Epilogue:
    """Convert the block that follows a product to an Epilogue. Without a block, the epilogue just stores the sums."""
    *pixels, channels = code.shape(sums)
    if block is None:
        return Epilogue(code.flat(sums), [], lambda _pixel, _channel, total: total, channels, groups)
    # An input with the result's shape and order, such as a residual, is read at the flat index. That avoids the
    # divisions that recover the coordinates.
    loads = [load for load in find(block.body, tvm.ir.TensorLoad) if not load.source.same_as(sums)]
    flat = {load.source: code.flat(load.source) for load in loads if _visits_in_order(block, load.source, load.indices)}

    def value(pixel: Index, channel: Index, total: Expr) -> Expr:
        def read(load: Expr) -> Expr:
            if load.source.same_as(sums):
                return total
            in_order = _visits_in_order(block, load.source, load.indices)
            return code.load(flat[load.source], pixel * channels + channel, 1) if in_order else load

        coordinates = dict(zip(loops.axes(block), [*unravel(pixel, pixels), channel], strict=True))
        return substitute(tvm_ffi.structural_map(block.body.value, (tvm.ir.TensorLoad, read)), coordinates)

    return Epilogue(code.flat(block.body.buffer), list(flat.values()), value, channels, groups)


def _choose_kernel(
    code: Writer,
    gathered: s_tir.SBlock,
    product: s_tir.SBlock,
    epilogue_block: s_tir.SBlock | None,
    with_winograd: bool,
) -> Kernel:
    """Choose a convolution's kernel: Grouped for narrow groups, Winograd where it is faster, and otherwise Direct."""
    sums = product.body.buffer
    sources = [load.source for load in find(gathered.body, tvm.ir.TensorLoad)]
    window = Window(**json.loads(product.annotations["window"]))
    epilogue = _epilogue(code, sums, epilogue_block, window.groups)
    conv = Convolution(sources, window, code.shape(sources[0]), code.shape(sums), epilogue)
    if grouped.suits(code.cpu, conv):
        return grouped.Grouped(code, conv)
    return (winograd.choose(code, conv) if with_winograd else None) or Direct(code, conv)


def _block_by_block(code: Writer, function: tirx.PrimFunc, blocks: list[s_tir.SBlock], with_winograd: bool) -> Lowered:
    """Emit the loops of each block in order, fusing a product with its input padding and its epilogue.

    The returned function has its final parameters but still its original body. The new body is in `code`.
    """
    by_name = {block.name_hint: block for block in blocks}
    product = by_name.get(SUMS, by_name.get(PRODUCT))
    gathered = by_name.get(GATHERED)
    epilogue_block = None if product is None else _epilogue_block(function, blocks, product)
    # The product's kernel never stores the gathered input, nor the raw sums if it has an epilogue, so those blocks need
    # no buffers or loops of their own.
    absorbed = [block for block in (gathered, None if epilogue_block is None else product) if block is not None]
    for buffer in function.body.block.alloc_buffers:
        if not any(block.body.buffer.same_as(buffer) for block in absorbed):
            code.emit(tirx.AllocBuffer(buffer))

    lowered = Lowered(function)
    for block in (block for block in blocks if not any(map(block.same_as, absorbed))):
        if product is None or not block.same_as(product if epilogue_block is None else epilogue_block):
            if (input_axis := transposes.read_axis(code, block)) is not None:
                transposes.write(code, block, input_axis)
            else:
                loops.write(code, block)
            continue
        sums, left, right = (load.source for load in find(product.body, tvm.ir.TensorLoad))
        if gathered is None:
            batched = Batched(code, left, right, code.shape(sums), _epilogue(code, sums, epilogue_block))
            batched.write(code)
            lowered = Lowered(function, operations=batched.operations)
            continue
        kernel = _choose_kernel(code, gathered, product, epilogue_block, with_winograd)
        parameters = list(function.params)
        position = next(number for number, parameter in enumerate(parameters) if parameter.same_as(right))
        parameters[position] = tirx.decl_buffer([index(kernel.size)], "float32", "packed", layout=None)
        kernel.write(code, parameters[position])
        packed = tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)
        lowered = Lowered(packed, kernel, position, kernel.conv.operations)
    return lowered


def lower(function: tirx.PrimFunc, cpu: Cpu, sizes: Mapping[str, int], with_winograd: bool = True) -> Lowered | None:
    """Schedule a fused function, or return None if the function must stay as TVM wrote it.

    `sizes` holds the values of the symbolic sizes to optimise for, by name.
    """
    code = Writer(cpu, sizes)
    if _blocks(function) is None:
        return None
    function = _inlined(function, code)
    if (blocks := _blocks(function)) is None:
        return None
    if count := rows.leading_axes(blocks):
        rows.write(code, blocks, count, function.body.block.alloc_buffers)
        lowered = Lowered(function)
    else:
        lowered = _block_by_block(code, function, blocks, with_winograd)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", maths.expand(code.body())))
    return replace(lowered, function=lowered.function.with_body(root).with_attr(WRITTEN, True))


def install(module: tvm.IRModule, kernels: Mapping[str, Lowered]) -> tvm.IRModule:
    """Replace the module's functions by the scheduled functions of the same names, and pack their weights."""
    # Layers that share weights and a layout also share the packed constant.
    packed: dict[tuple[relax.Expr, Hashable], relax.Expr] = {}
    names: dict[str, tvm.ir.GlobalVar] = {}

    def swap(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        if call.op.name != "relax.call_tir":
            return None
        name = call.args[0].name_hint
        if (lowered := kernels.get(name)) is None:
            return None
        if name not in names:
            names[name] = builder.add_func(lowered.function, name + SUFFIX)
        arguments = list(call.args[1].fields)
        if lowered.kernel is not None:
            weights = arguments[lowered.weights]
            if (key := (weights, lowered.kernel.packing)) not in packed:
                packed[key] = relax.const(lowered.kernel.pack(np.asarray(constant(weights))))
            arguments[lowered.weights] = packed[key]
        return relax.Call(call.op, [names[name], relax.Tuple(arguments), *call.args[2:]], call.attrs, call.ty_args)

    return relax.transform.DeadCodeElimination()(rewrite(module, swap))
