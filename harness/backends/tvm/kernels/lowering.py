"""Give each fused kernel its loops. TVM ships no CPU schedule, and would run them as scalar loops on one thread."""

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
    plain,
    substitute,
    unravel,
)

WRITTEN = "torchderby.written"  # marks a function whose loops are final
SUFFIX = "_cpu"  # ends its name


@dataclass(frozen=True)
class Lowered:
    """A kernel with its loops. With a `kernel`, argument number `weights` must be packed by that."""

    function: tirx.PrimFunc
    kernel: Kernel | None = None
    weights: int = 0
    operations: Index = 0  # the multiplications and additions of its product, if it has one, done directly


def _plain_block(nest: tirx.Stmt) -> s_tir.SBlock | None:
    """The block in these loops, if it simply goes through a box of indices, unlike a sort, a scan or a ragged sum."""
    counters = []
    while isinstance(nest, tirx.For):
        counters.append(nest.loop_var)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(nest.predicate, tirx.IntImm):
        return None
    block = nest.block
    kinds, own = {axis.iter_type for axis in block.iter_vars}, {*counters, *loops.axes(block)}
    fits = (
        len(counters) in (0, len(block.iter_vars))
        and kinds <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}
        and (tirx.IterVar.CommReduce in kinds) == (block.init is not None)
        and not (block.match_buffers or block.alloc_buffers)
        and all(isinstance(step, tirx.BufferStore | tirx.Bind) for step in tirx.stmt_list(block.body))
        and all(isinstance(value, tvm.ir.Var | tirx.IntImm) for value in nest.iter_values)
        and all(tvm_ffi.structural_equal(plain(axis.dom.min), 0) for axis in block.iter_vars)
        and own.isdisjoint(find([axis.dom.extent for axis in block.iter_vars], tvm.ir.Var))
        # These types exist only through passes that our functions skip.
        and not any(str(part.source.dtype).startswith(("bfloat", "float8")) for part in (*block.reads, *block.writes))
    )
    return block if fits else None


def _blocks(function: tirx.PrimFunc) -> list[s_tir.SBlock] | None:
    """The function's blocks, if all are plain."""
    root = function.body
    if not isinstance(root, s_tir.SBlockRealize) or root.block.name_hint != "root" or root.block.match_buffers:
        return None
    nests = tirx.stmt_list(root.block.body)
    blocks = [block for nest in nests if (block := _plain_block(nest)) is not None]
    return blocks if len(blocks) == len(nests) else None


def _pads_whole_pixels(block: s_tir.SBlock) -> bool:
    """Whether the block only pads, and not along its last axis: a reader then pays one test for a whole vector."""
    value = getattr(block.body, "value", None)
    if not isinstance(value, tvm.ir.Call) or not value.op.name.endswith(".if_then_else"):
        return False
    last = block.iter_vars[-1].var
    return isinstance(value.args[1], tvm.ir.TensorLoad) and last not in set(find(value.args[0], tvm.ir.Var))


def _inlined(function: tirx.PrimFunc, code: Writer) -> tirx.PrimFunc:
    """Inline elementwise steps into their readers, unless those would compute each value many times over."""
    sch = s_tir.Schedule(function)

    def steps(block: s_tir.SBlock) -> int:
        return code.usual(math.prod(loops.axes(block).values()))

    for handle in sch.get_child_blocks(sch.get_sblock("root")):
        block, readers = sch.get(handle), [sch.get(reader) for reader in sch.get_consumers(handle)]
        if block.name_hint in (GATHERED, POWERS) or block.init is not None or not readers:
            continue
        if max(map(steps, readers)) <= steps(block) or _pads_whole_pixels(block):
            with contextlib.suppress(ScheduleError):  # TVM refuses, for one, a block that is also an output
                sch.compute_inline(handle)
    return sch.mod["main"]


def _in_step(block: s_tir.SBlock, buffer: Buffer, indices: list[Expr]) -> bool:
    """Whether the block goes through all of this buffer in order."""
    extents = loops.axes(block)
    same = tvm_ffi.structural_equal(list(buffer.shape), [index(extent) for extent in extents.values()])
    return bool(same) and loops.follow(indices, extents)


def _follower(function: tirx.PrimFunc, blocks: list[s_tir.SBlock], product: s_tir.SBlock) -> s_tir.SBlock | None:
    """The block that alone reads a product's sums, if it does so element by element."""
    sums, others = product.body.buffer, (block for block in blocks if not block.same_as(product))
    readers = [block for block in others if any(region.source.same_as(sums) for region in block.reads)]
    if len(readers) != 1 or sums in set(function.params):
        return None
    store = (block := readers[0]).body
    if block.init is not None or not isinstance(store, tirx.BufferStore):
        return None
    loads = [load for load in find(store, tvm.ir.TensorLoad) if load.source.same_as(sums)]
    fits = _in_step(block, store.buffer, store.indices) and all(_in_step(block, sums, load.indices) for load in loads)
    return block if fits else None


def _epilogue(code: Writer, sums: Buffer, block: s_tir.SBlock | None, groups: int = 1) -> Epilogue:
    *pixels, channels = code.shape(sums)
    if block is None:
        return Epilogue(code.flat(sums), [], lambda _pixel, _channel, total: total, channels, groups)
    # What is read in step, such as a residual, needs no coordinates, and so no divisions.
    loads = [load for load in find(block.body, tvm.ir.TensorLoad) if not load.source.same_as(sums)]
    flat = {load.source: code.flat(load.source) for load in loads if _in_step(block, load.source, load.indices)}

    def value(pixel: Index, channel: Index, total: Expr) -> Expr:
        def read(load: Expr) -> Expr:
            if load.source.same_as(sums):
                return total
            in_step = _in_step(block, load.source, load.indices)
            return code.load(flat[load.source], pixel * channels + channel, 1) if in_step else load

        coordinates = dict(zip(loops.axes(block), [*unravel(pixel, pixels), channel], strict=True))
        return substitute(tvm_ffi.structural_map(block.body.value, (tvm.ir.TensorLoad, read)), coordinates)

    return Epilogue(code.flat(block.body.buffer), list(flat.values()), value, channels, groups)


def _convolution(
    code: Writer, gathered: s_tir.SBlock, product: s_tir.SBlock, follower: s_tir.SBlock | None, with_winograd: bool
) -> Kernel:
    sums, sources = product.body.buffer, [load.source for load in find(gathered.body, tvm.ir.TensorLoad)]
    window = Window(**json.loads(product.annotations["window"]))
    epilogue = _epilogue(code, sums, follower, window.groups)
    conv = Convolution(sources, window, code.shape(sources[0]), code.shape(sums), epilogue)
    if grouped.suits(code.cpu, conv):
        return grouped.Grouped(code, conv)
    return (winograd.choose(code, conv) if with_winograd else None) or Direct(code, conv)


def _block_by_block(code: Writer, function: tirx.PrimFunc, blocks: list[s_tir.SBlock], with_winograd: bool) -> Lowered:
    """Write the blocks in turn. The result's function has its final parameters, but not yet that body."""
    named = {block.name_hint: block for block in blocks}
    product, gathered = named.get(SUMS, named.get(PRODUCT)), named.get(GATHERED)
    follower = None if product is None else _follower(function, blocks, product)
    absorbed = [block for block in (gathered, None if follower is None else product) if block is not None]
    for buffer in function.body.block.alloc_buffers:
        if not any(block.body.buffer.same_as(buffer) for block in absorbed):
            code.emit(tirx.AllocBuffer(buffer))

    lowered = Lowered(function)
    for block in (block for block in blocks if not any(map(block.same_as, absorbed))):
        if product is None or not block.same_as(product if follower is None else follower):
            if (along := transposes.read_axis(code, block)) is not None:
                transposes.write(code, block, along)
            else:
                loops.write(code, block)
            continue
        sums, left, right = (load.source for load in find(product.body, tvm.ir.TensorLoad))
        if gathered is None:
            batched = Batched(code, left, right, code.shape(sums), _epilogue(code, sums, follower))
            batched.write(code)
            lowered = Lowered(function, operations=batched.operations)
            continue
        kernel, parameters = _convolution(code, gathered, product, follower, with_winograd), list(function.params)
        position = next(place for place, parameter in enumerate(parameters) if parameter.same_as(right))
        parameters[position] = tirx.decl_buffer([index(kernel.size)], "float32", "packed", layout=None)
        kernel.write(code, parameters[position])
        packed = tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)
        lowered = Lowered(packed, kernel, position, kernel.conv.operations)
    return lowered


def lower(function: tirx.PrimFunc, cpu: Cpu, sizes: Mapping[str, int], with_winograd: bool = True) -> Lowered | None:
    """None for a function that stays as TVM wrote it. `sizes` are the usual values of symbolic sizes, by name."""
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
    """Put these kernels in place of those of the same names, and pack the weights that they are called with."""
    packed: dict[tuple[relax.Expr, Hashable], relax.Expr] = {}  # shared weights stay shared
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
