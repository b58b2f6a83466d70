"""The general-purpose schedule, for elementwise blocks and reductions that have no specialised kernel.

The outer axes are split among the threads, and the axis that is contiguous in memory is vectorised.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import tvm
from tvm import s_tir, tirx

from harness.backends.tvm.kernels.writer import (
    Expr,
    Index,
    Writer,
    ceil_div,
    find,
    shape_of,
    substitute,
    unravel,
    unwrap,
)

# A mapping from a block's axis variables to their coordinates, or to their extents.
AxisMap = dict[Expr, Index]
# A block with fewer iterations than this runs on a single thread, because waking the others costs more than they save.
_MIN_PARALLEL_ITERATIONS = 16 * 1024
# The number of independent vector accumulators in a reduction, which hides the four-cycle latency of an addition.
_ACCUMULATORS = 4


def axes(block: s_tir.SBlock, axis_type: int | None = None) -> dict[Expr, Index]:
    """Return the block's axis variables with their extents, optionally only the axes of a given `IterVar` type."""
    return {axis.var: unwrap(axis.dom.extent) for axis in block.iter_vars if axis_type in (None, axis.iter_type)}


def indices_match(indices: Sequence[Expr], extents: AxisMap) -> bool:
    """Return whether the indices are exactly these axes, in order. Any index matches an axis of extent 1."""
    return len(indices) == len(extents) and all(
        expr.same_as(variable) or (isinstance(extent, int) and extent == 1)
        for expr, (variable, extent) in zip(indices, extents.items(), strict=True)
    )


def worth_threads(code: Writer, block: s_tir.SBlock, passes: int = 1) -> bool:
    """Return whether `passes` passes over the block are enough work to run in parallel."""
    return passes * code.planned_size(math.prod(axes(block).values())) >= _MIN_PARALLEL_ITERATIONS


def _uses(node: Expr, variable: Expr) -> bool:
    return any(variable.same_as(used) for used in find(node, tvm.ir.Var))


def _innermost(load: Expr) -> Sequence[Expr]:
    """Return the load's index on its contiguous axis, in a list that is empty for a single-element buffer."""
    dims = shape_of(load.source)
    return [expr for expr, dim in zip(load.indices, dims, strict=True) if not isinstance(dim, int) or dim > 1][-1:]


def _segments(body: tirx.Stmt, variable: Expr, extent: Index) -> list[tuple[int, Index]]:
    """Split an axis wherever the body compares it with a constant, and return each segment's start and length.

    A concatenation has such comparisons. After the split, all lanes of a vector take the same branch.
    """
    cuts = {0}
    for test in find(body, (tirx.LT, tirx.LE, tirx.GT, tirx.GE)):
        for operand, bound, cuts_at_bound in ((test.a, test.b, tirx.LT | tirx.GE), (test.b, test.a, tirx.GT | tirx.LE)):
            if operand.same_as(variable) and isinstance(bound, tirx.IntImm) and isinstance(extent, int):
                cuts.add(min(max(bound.value + (not isinstance(test, cuts_at_bound)), 0), extent))
    bounds = sorted(cuts | {extent}) if isinstance(extent, int) else [0, extent]
    return [(start, end - start) for start, end in itertools.pairwise(bounds)]


def _tail(code: Writer, extent: Index, width: int) -> Iterator[tuple[Index, int]]:
    """Yield the start and width of the tail that full vectors leave over.

    The tail is a single short vector if the extent is fixed, and a scalar loop if the extent is symbolic.
    """
    done = extent // width * width
    if not isinstance(extent, int):
        yield from ((done + step, 1) for step in code.loop(extent % width))
    elif extent % width:
        yield done, extent % width


def _vectors(code: Writer, extent: Index, width: int) -> Iterator[tuple[Index, int]]:
    """Emit a loop over an axis in vectors of `width` lanes, then the tail. Yield each vector's start and width."""
    yield from ((step * width, width) for step in code.loop(extent // width))
    yield from _tail(code, extent, width)


def _nest(code: Writer, extents: AxisMap) -> Iterator[AxisMap]:
    """Emit nested serial loops over the axes, and yield their coordinates."""
    if not extents:
        yield {}
        return
    (variable, extent), *inner = extents.items()
    for coord in code.loop(extent):
        yield from ({variable: coord, **rest} for rest in _nest(code, dict(inner)))


def coords_of(code: Writer, task: Index, extents: list[Index]) -> list[Index]:
    """Convert the index of a fused loop to the coordinates along axes with these extents."""
    if not all(isinstance(extent, int) for extent in extents):
        return [code.let(coord) for coord in unravel(task, extents)]
    # With fixed extents, this form lets TVM cancel the divisions against the index arithmetic of a fused reshape.
    return [task // math.prod(extents[axis + 1 :]) % extent for axis, extent in enumerate(extents)]


def outer(code: Writer, extents: AxisMap, threaded: bool) -> Iterator[AxisMap]:
    """Emit loops over the axes, and yield their coordinates.

    If `threaded` is true, leading axes are fused into a parallel loop until it has at least 16 iterations per thread,
    which balances the load. The remaining axes become serial loops.
    """
    fused: AxisMap = {}
    for variable, extent in extents.items() if threaded else ():
        if code.planned_size(math.prod(fused.values())) < 16 * code.cpu.threads:
            fused[variable] = extent
    for task in code.parallel(math.prod(fused.values())):
        coords = dict(zip(fused, coords_of(code, task, list(fused.values())), strict=True))
        inner = {variable: extent for variable, extent in extents.items() if variable not in fused}
        yield from (coords | rest for rest in _nest(code, inner))


def _vector_loops(
    code: Writer, body: tirx.Stmt, extents: AxisMap, width: int, threaded: bool
) -> Iterator[tuple[AxisMap, Expr, int]]:
    """Emit the loops that cover the axes with vectors along the last axis.

    Yield the coordinates of each vector's first element, the variable of the last axis, and the vector's width.
    """
    *outer_axes, (last, extent) = extents.items()
    segments = _segments(body, last, extent)
    if (
        not threaded
        or len(segments) > 1
        or code.planned_size(math.prod(dict(outer_axes).values())) >= 4 * code.cpu.threads
    ):
        for coords in outer(code, dict(outer_axes), threaded):
            for first, length in segments:
                for start, count in _vectors(code, length, width):
                    yield coords | {last: first + start}, last, count
        return
    # The outer axes give fewer than four iterations per thread, so the vectors are split among the threads too.
    for coords in outer(code, dict(outer_axes) | {last: ceil_div(extent, width)}, threaded):
        all_vectors_full = isinstance(extent, int) and extent % width == 0
        for is_full in code.either(all_vectors_full or coords[last] < extent // width):
            for start, count in [(coords[last] * width, width)] if is_full else _tail(code, extent, width):
                yield coords | {last: start}, last, count


class _Reduction:
    """The vectorised schedules for a block of the form `result = op(result, term)`, where op is add, max or min."""

    def __init__(self, code: Writer, block: s_tir.SBlock, store: tirx.BufferStore, reduced: AxisMap) -> None:
        self._code = code
        self._store = store
        self._reduced = reduced
        self._combine = type(store.value)
        self._term = store.value.b
        self._initial = block.init.value
        self._dtype = str(store.buffer.dtype)
        self._neutral = tirx.const(0, self._dtype) if self._combine is tirx.Add else self._initial

    @staticmethod
    def fits(store: tirx.Stmt) -> bool:
        """Return whether the block's body has the form that this class handles."""
        return (
            isinstance(store, tirx.BufferStore)
            and isinstance(store.value, tirx.Add | tirx.Max | tirx.Min)
            and isinstance(store.value.a, tvm.ir.TensorLoad)
            and store.value.a.source.same_as(store.buffer)
            and store.buffer.dtype != "bool"
        )

    def runs_along_memory(self, spatial: Expr) -> bool:
        """Return whether to vectorise the last reduced axis rather than the output axis `spatial`.

        The reduced axis is better if it fills a vector and no input that it indexes is contiguous along `spatial`.
        """
        last, extent = list(self._reduced.items())[-1]
        loads = [load for load in find(self._term, tvm.ir.TensorLoad) if _uses(load, last)]
        spatial_is_contiguous = any(_uses(expr, spatial) for load in loads for expr in _innermost(load))
        return not spatial_is_contiguous and self._code.planned_size(extent) >= self._code.cpu.lanes

    def _totals(self, width: int) -> Expr:
        """Allocate `width` accumulators, and set them to the reduction's identity element."""
        totals = self._code.stack(width, self._dtype)
        self._code.store(totals, 0, self._code.splat(self._neutral, width))
        return totals

    def _fold(self, totals: Expr, lane: Index, value: Expr) -> None:
        """Combine a value into the accumulator of a lane."""
        self._code.store(totals, lane, self._combine(self._code.load(totals, lane, 1), value))

    def _save(self, coords: AxisMap, total: Expr) -> None:
        """Store a finished result. A sum also adds the block's initial value, which its accumulators left out."""
        value = self._combine(self._initial, total) if self._combine is tirx.Add else total
        self._code.emit(substitute(tirx.BufferStore(self._store.buffer, value, self._store.indices), coords))

    def across(self, coords: AxisMap, last: Expr, width: int) -> None:
        """Emit a vertical reduction, in which each of `width` lanes computes a separate result along the axis `last`.

        Each reduced axis has its own subtotal, which limits the rounding error of a long sum.
        """
        code = self._code

        def total(coords: AxisMap, remaining: list[tuple[Expr, Index]]) -> Expr:
            totals = self._totals(width)
            (variable, extent), *inner = remaining
            for step in code.loop(extent):
                step_coords = coords | {variable: step}
                subtotal = total(step_coords, inner) if inner else None
                for lane in code.lanes(width):
                    if subtotal is None:
                        self._fold(totals, lane, substitute(self._term, step_coords | {last: step_coords[last] + lane}))
                    else:
                        self._fold(totals, lane, code.load(subtotal, lane, 1))
            return totals

        totals = total(coords, list(self._reduced.items()))
        for lane in code.lanes(width):
            self._save(coords | {last: coords[last] + lane}, code.load(totals, lane, 1))

    def along(self, coords: AxisMap) -> None:
        """Emit a horizontal reduction: all lanes accumulate parts of a single result, and are combined at the end."""
        code = self._code
        *outer_axes, (last, extent) = self._reduced.items()
        # Several accumulators pay off only if the axis is long enough to fill each of them at least twice.
        is_long = code.planned_size(extent) >= 2 * _ACCUMULATORS * code.cpu.lanes
        width = code.cpu.lanes * (_ACCUMULATORS if is_long else 1)
        totals = self._totals(width)
        for rest in _nest(code, dict(outer_axes)):
            for start, count in _vectors(code, extent, width):
                for lane in code.lanes(count):
                    self._fold(totals, lane, substitute(self._term, coords | rest | {last: start + lane}))
        while (width := width // 2) > 0:
            code.store(totals, 0, self._combine(code.load(totals, 0, width), code.load(totals, width, width)))
        self._save(coords, code.load(totals, 0, 1))


def write(code: Writer, block: s_tir.SBlock, single_thread: bool = False) -> None:
    """Emit the loops for a block. Set `single_thread` when the call is already inside a parallel loop."""
    extents = axes(block)
    unit_axes = {variable: 0 for variable, extent in extents.items() if isinstance(extent, int) and extent == 1}
    threaded = not single_thread and worth_threads(code, block)
    spatial = {axis: extent for axis, extent in axes(block, tirx.IterVar.DataPar).items() if axis not in unit_axes}
    # A block with a single result gets a dummy axis, so that there is always a last axis.
    spatial = spatial or {tirx.Var("only", "int64"): 1}
    reduced = axes(block, tirx.IterVar.CommReduce)
    reduced = {axis: extent for axis, extent in reduced.items() if axis not in unit_axes} or reduced
    body = substitute(block.body, unit_axes)

    if not reduced:
        for coords, last, width in _vector_loops(code, body, spatial, code.cpu.lanes, threaded):
            for lane in code.lanes(width):
                code.emit(substitute(body, coords | {last: coords[last] + lane}))
    elif not _Reduction.fits(body):
        # A reduction that is not a sum, maximum or minimum, such as argmax, runs as scalar loops.
        for coords in outer(code, spatial, threaded):
            code.emit(substitute(block.init, unit_axes | coords))
            for rest in _nest(code, reduced):
                code.emit(substitute(body, coords | rest))
    elif (reduction := _Reduction(code, block, body, reduced)).runs_along_memory(list(spatial)[-1]):
        for coords in outer(code, spatial, threaded):
            reduction.along(coords)
    else:
        fixed = isinstance(list(spatial.values())[-1], int)
        lanes = code.cpu.lanes
        full_width = lanes * (_ACCUMULATORS if fixed else 1)
        for coords, last, width in _vector_loops(code, body, spatial, full_width, threaded):
            # LLVM generates poor code for accumulators that are not a whole number of vectors. Cover the remainder with
            # a full vector that overlaps the preceding results.
            if width > lanes and width % lanes:
                reduction.across(coords | {last: coords[last] + width - lanes}, last, lanes)
                width -= width % lanes
            reduction.across(coords, last, width)
