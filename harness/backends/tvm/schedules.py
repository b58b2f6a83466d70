"""Loop schedules for the CPU. TVM ships none for convolutions, and runs them as scalar loops on one thread."""

import contextlib
import math
import warnings

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV, ScheduleError

from harness.backends.tvm.kernels import PADDED, TILES, Vectors

# Weights up to this size stay in a core's second-level cache beside the pixels that pass through it.
_CACHED_BYTES = 256 * 1024
# Below this many steps, waking the other threads costs more than they save.
_WORTH_THREADS = 16 * 1024
# A reduction this long is split over vector lanes, which also keeps its rounding error small.
_LONG_REDUCTION = 256


def _extent(sch: s_tir.Schedule, loop: LoopRV) -> int:
    return int(sch.get(loop).extent)


def _blocks(sch: s_tir.Schedule) -> list[SBlockRV]:
    return list(sch.get_child_blocks(sch.get_sblock("root")))


def _kinds(sch: s_tir.Schedule, block: SBlockRV) -> list[int]:
    return [variable.iter_type for variable in sch.get(block).iter_vars]


def _is_regular(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """Whether the block is a plain nest of fixed loops, unlike a sort, a scan or one sized by the data."""
    loops, kinds = sch.get_loops(block), _kinds(sch, block)
    return (
        len(loops) == len(kinds)
        and all(isinstance(sch.get(loop).extent, tirx.IntImm) for loop in loops)
        and set(kinds) <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}
        and isinstance(sch.get(block).body, tirx.BufferStore | tirx.SeqStmt)
    )


def _size(buffer: tirx.Buffer) -> int:
    return math.prod(int(side) for side in buffer.shape)


def _inline(sch: s_tir.Schedule) -> None:
    """Inline elementwise steps into their readers, unless those would compute each value many times over."""
    for block in _blocks(sch):
        node = sch.get(block)
        if node.name_hint == PADDED or tirx.IterVar.CommReduce in _kinds(sch, block):
            continue
        steps = [math.prod(_extent(sch, loop) for loop in sch.get_loops(reader)) for reader in sch.get_consumers(block)]
        if steps and max(steps) <= _size(node.writes[0].source):
            with contextlib.suppress(ScheduleError):  # TVM refuses, for one, a block that is also an output
                sch.compute_inline(block)


def _convolution(sch: s_tir.Schedule, block: SBlockRV, unit: Vectors) -> list[str]:
    """Tile a `kernels.convolution`, and return the names of the blocks that this has scheduled."""
    node = sch.get(block)
    columns, channels = int(node.annotations["columns"]), int(node.annotations["channels"])
    n, y, x, c, dy, dx, depth = sch.get_loops(block)
    weight_bytes = 4 * math.prod(_extent(sch, loop) for loop in (c, dy, dx, depth))
    x_tile, x = sch.split(x, [None, columns])
    c_tile, c = sch.split(c, [None, channels])
    # Small weights are swept once per tile of pixels. Large ones are taken a tile of channels at a time.
    outer = [n, y, x_tile, c_tile] if weight_bytes <= _CACHED_BYTES else [n, c_tile, y, x_tile]
    sch.reorder(*outer, dy, dx, depth, x, c)

    done = [TILES]
    if node.annotations["depthwise"] and PADDED in (sch.get(source).name_hint for source in sch.get_producers(block)):
        # So little arithmetic follows that a padded copy would cost as much as the convolution.
        sch.compute_inline(PADDED)
        done.append(PADDED)
    readers = sch.get_consumers(block)
    if len(readers) == 1:
        with contextlib.suppress(ScheduleError):  # a reader that is not elementwise stays a loop of its own
            sch.reverse_compute_at(readers[0], outer[-1], preserve_unit_loops=True)
            outputs = int(sch.get(readers[0]).writes[0].source.shape[-1])
            lanes = math.gcd(outputs, channels, unit.lanes)
            sch.vectorize(sch.split(sch.get_loops(readers[0])[-1], [None, lanes])[1])
            done.append(sch.get(readers[0]).name_hint)

    sch.parallel(sch.fuse(*outer))
    sch.unroll(x)
    vectors, lane = sch.split(c, [None, math.gcd(channels, unit.lanes)])
    sch.unroll(vectors)
    sch.vectorize(lane)
    if node.annotations["depthwise"]:
        sch.unroll(dx)
    sch.decompose_reduction(block, dy)
    return done


def _spread(sch: s_tir.Schedule, block: SBlockRV, unit: Vectors) -> None:
    """Any other block: threads across its outer axes, and vector lanes along the last."""
    loops = [loop for loop in sch.get_loops(block) if _extent(sch, loop) > 1]
    kind = tvm.get_global_func("s_tir.schedule.GetLoopIterType")
    spatial = [loop for loop in loops if kind(sch, loop) == "S"]
    reduced = [loop for loop in loops if kind(sch, loop) == "R"]
    steps = math.prod(_extent(sch, loop) for loop in loops)
    if not spatial:
        return
    lanes = math.gcd(_extent(sch, spatial[-1]), unit.lanes * (4 if reduced else 1))
    units = [loop for loop in sch.get_loops(block) if _extent(sch, loop) == 1]
    rest, vector = sch.split(spatial.pop(), [None, lanes])
    sch.reorder(*spatial, rest, *reduced, *units, vector)
    # Fusing `rest` too costs a division per vector, so do that only if the threads would otherwise lack work.
    if math.prod(_extent(sch, loop) for loop in spatial) < 32:
        spatial.append(rest)
    if steps >= _WORTH_THREADS:
        sch.parallel(sch.fuse(*spatial))
    if lanes > 1:
        sch.vectorize(vector)
    if reduced:
        sch.decompose_reduction(block, reduced[0])


def _split_long_reductions(sch: s_tir.Schedule, unit: Vectors) -> None:
    for block in _blocks(sch):
        node = sch.get(block)
        if node.name_hint == TILES or _kinds(sch, block)[-1:] != [tirx.IterVar.CommReduce] or len(node.writes) > 1:
            continue
        last = sch.get_loops(block)[-1]
        lanes = math.gcd(_extent(sch, last), 4 * unit.lanes)
        if _extent(sch, last) >= _LONG_REDUCTION and lanes > 1 and len(node.reads) <= 2:
            with contextlib.suppress(ScheduleError):  # only some reducers can be split
                sch.rfactor(sch.split(last, [None, lanes])[1], len(node.writes[0].source.shape))


def _schedule(function: tirx.PrimFunc, unit: Vectors) -> tirx.PrimFunc:
    if not isinstance(function.body, s_tir.SBlockRealize) or function.body.block.name_hint != "root":
        return function  # a call into TVM's runtime, such as a sort
    sch = s_tir.Schedule(function)
    if not all(_is_regular(sch, block) for block in _blocks(sch)):
        return function
    _inline(sch)
    _split_long_reductions(sch, unit)
    blocks = {sch.get(block).name_hint: block for block in _blocks(sch)}
    done = _convolution(sch, blocks[TILES], unit) if TILES in blocks else []
    for name, block in blocks.items():
        if name not in done:
            _spread(sch, block, unit)
    return sch.mod["main"].with_attr("tirx.is_scheduled", True)


def apply(module: tvm.IRModule, unit: Vectors) -> tvm.IRModule:
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            try:
                module[name] = _schedule(function, unit)
            except ScheduleError:  # a gap in our rules must not be reported as TVM failing
                warnings.warn(f"{name.name_hint} fits no schedule, and runs as plain loops", stacklevel=1)
    return module
