"""Any other block of a kernel: threads across its outer axes, and vector lanes along the one that is contiguous."""

import itertools
import math
from collections.abc import Iterator, Sequence

import tvm
from tvm import s_tir, tirx

from harness.backends.tvm.kernels.writer import Expr, Index, Writer, find, pieces, plain, shape_of, substitute, unravel

Places = dict[Expr, Index]
# Below this many steps, waking the other threads costs more than they save.
_WORTH_THREADS = 16 * 1024
# A sum takes four cycles, so a reduction works on this many vectors at a time.
_IN_FLIGHT = 4


def axes(block: s_tir.SBlock, kind: int | None = None) -> dict[Expr, Index]:
    """The block's variables, or those of one kind, with their extents."""
    return {axis.var: plain(axis.dom.extent) for axis in block.iter_vars if kind in (None, axis.iter_type)}


def follow(indices: Sequence[Expr], extents: Places) -> bool:
    """Whether these indices are just these axes, in order."""
    return len(indices) == len(extents) and all(
        at.same_as(variable) or (isinstance(extent, int) and extent == 1)
        for at, (variable, extent) in zip(indices, extents.items(), strict=True)
    )


def worth_threads(code: Writer, block: s_tir.SBlock, passes: int = 1) -> bool:
    return passes * code.usual(math.prod(axes(block).values())) >= _WORTH_THREADS


def _uses(node: Expr, variable: Expr) -> bool:
    return any(variable.same_as(found) for found in find(node, tvm.ir.Var))


def _innermost(load: Expr) -> Sequence[Expr]:
    """The index along which a load is contiguous, if it has one."""
    sides = shape_of(load.source)
    return [at for at, side in zip(load.indices, sides, strict=True) if not isinstance(side, int) or side > 1][-1:]


def _segments(body: tirx.Stmt, variable: Expr, extent: Index) -> list[tuple[int, Index]]:
    """An axis cut where a comparison with it changes, as in a concatenation. No vector then straddles a branch."""
    cuts = {0}
    for test in find(body, (tirx.LT, tirx.LE, tirx.GT, tirx.GE)):
        for one, other, strict in ((test.a, test.b, tirx.LT | tirx.GE), (test.b, test.a, tirx.GT | tirx.LE)):
            if one.same_as(variable) and isinstance(other, tirx.IntImm) and isinstance(extent, int):
                cuts.add(min(max(other.value + (not isinstance(test, strict)), 0), extent))
    bounds = sorted(cuts | {extent}) if isinstance(extent, int) else [0, extent]
    return [(start, end - start) for start, end in itertools.pairwise(bounds)]


def _rest(code: Writer, extent: Index, width: int) -> Iterator[tuple[Index, int]]:
    """The start and width of what whole vectors leave over."""
    done = extent // width * width
    if not isinstance(extent, int):
        yield from ((done + step, 1) for step in code.loop(extent % width))
    elif extent % width:
        yield done, extent % width


def _vectors(code: Writer, extent: Index, width: int) -> Iterator[tuple[Index, int]]:
    yield from ((step * width, width) for step in code.loop(extent // width))
    yield from _rest(code, extent, width)


def _nest(code: Writer, extents: Places) -> Iterator[Places]:
    if not extents:
        yield {}
        return
    (variable, extent), *inner = extents.items()
    for place in code.loop(extent):
        yield from ({variable: place, **rest} for rest in _nest(code, dict(inner)))


def places_of(code: Writer, task: Index, extents: list[Index]) -> list[Index]:
    if not all(isinstance(extent, int) for extent in extents):
        return [code.let(place) for place in unravel(task, extents)]
    # In this form TVM can cancel the divisions against those of a reshape.
    return [task // math.prod(extents[axis + 1 :]) % extent for axis, extent in enumerate(extents)]


def outer(code: Writer, extents: Places, threaded: bool) -> Iterator[Places]:
    """Loops over these axes, of which as few are fused as give all threads an even share."""
    shared: Places = {}
    for variable, extent in extents.items() if threaded else ():
        if code.usual(math.prod(shared.values())) < 16 * code.cpu.threads:
            shared[variable] = extent
    for task in code.parallel(math.prod(shared.values())):
        places = dict(zip(shared, places_of(code, task, list(shared.values())), strict=True))
        inner = {variable: extent for variable, extent in extents.items() if variable not in shared}
        yield from (places | rest for rest in _nest(code, inner))


def _spread(
    code: Writer, body: tirx.Stmt, extents: Places, width: int, threaded: bool
) -> Iterator[tuple[Places, Expr, int]]:
    """Loops over vectors along the last axis. Gives the first element's place, that axis, and the vector's width."""
    *before, (last, extent) = extents.items()
    segments = _segments(body, last, extent)
    if not threaded or len(segments) > 1 or code.usual(math.prod(dict(before).values())) >= 4 * code.cpu.threads:
        for places in outer(code, dict(before), threaded):
            for first, length in segments:
                for start, count in _vectors(code, length, width):
                    yield places | {last: first + start}, last, count
        return
    for places in outer(code, dict(before) | {last: pieces(extent, width)}, threaded):
        even = isinstance(extent, int) and extent % width == 0
        for whole in code.either(even or places[last] < extent // width):
            for start, count in [(places[last] * width, width)] if whole else _rest(code, extent, width):
                yield places | {last: start}, last, count


class _Reduction:
    """A block of the form `result = result OP term`."""

    def __init__(self, code: Writer, block: s_tir.SBlock, store: tirx.BufferStore, reduced: Places) -> None:
        self._code, self._store, self._reduced = code, store, reduced
        self._combine, self._term, self._initial = type(store.value), store.value.b, block.init.value
        self._dtype = str(store.buffer.dtype)
        self._neutral = tirx.const(0, self._dtype) if self._combine is tirx.Add else self._initial

    @staticmethod
    def fits(store: tirx.Stmt) -> bool:
        return (
            isinstance(store, tirx.BufferStore)
            and isinstance(store.value, tirx.Add | tirx.Max | tirx.Min)
            and isinstance(store.value.a, tvm.ir.TensorLoad)
            and store.value.a.source.same_as(store.buffer)
            and store.buffer.dtype != "bool"
        )

    def runs_along_memory(self, spatial: Expr) -> bool:
        """Whether lanes are better spent on the last reduced axis than on this one."""
        last, extent = list(self._reduced.items())[-1]
        loads = [load for load in find(self._term, tvm.ir.TensorLoad) if _uses(load, last)]
        across = any(_uses(at, spatial) for load in loads for at in _innermost(load))
        return not across and self._code.usual(extent) >= self._code.cpu.lanes

    def _totals(self, width: int) -> Expr:
        totals = self._code.stack(width, self._dtype)
        self._code.store(totals, 0, self._code.splat(self._neutral, width))
        return totals

    def _fold(self, totals: Expr, lane: Index, value: Expr) -> None:
        self._code.store(totals, lane, self._combine(self._code.load(totals, lane, 1), value))

    def _save(self, places: Places, total: Expr) -> None:
        value = self._combine(self._initial, total) if self._combine is tirx.Add else total
        self._code.emit(substitute(tirx.BufferStore(self._store.buffer, value, self._store.indices), places))

    def across(self, places: Places, last: Expr, width: int) -> None:
        """One result in each lane. Each reduced axis has its own subtotal, which keeps a long sum accurate."""
        code = self._code

        def total(places: Places, remaining: list[tuple[Expr, Index]]) -> Expr:
            totals, ((variable, extent), *inner) = self._totals(width), remaining
            for step in code.loop(extent):
                here = places | {variable: step}
                part = total(here, inner) if inner else None
                for lane in code.lanes(width):
                    if part is None:
                        self._fold(totals, lane, substitute(self._term, here | {last: here[last] + lane}))
                    else:
                        self._fold(totals, lane, code.load(part, lane, 1))
            return totals

        totals = total(places, list(self._reduced.items()))
        for lane in code.lanes(width):
            self._save(places | {last: places[last] + lane}, code.load(totals, lane, 1))

    def along(self, places: Places) -> None:
        """One result, to which every lane contributes."""
        code, (*before, (last, extent)) = self._code, self._reduced.items()
        width = code.cpu.lanes * (_IN_FLIGHT if code.usual(extent) >= 2 * _IN_FLIGHT * code.cpu.lanes else 1)
        totals = self._totals(width)
        for rest in _nest(code, dict(before)):
            for start, count in _vectors(code, extent, width):
                for lane in code.lanes(count):
                    self._fold(totals, lane, substitute(self._term, places | rest | {last: start + lane}))
        while (width := width // 2) > 0:
            code.store(totals, 0, self._combine(code.load(totals, 0, width), code.load(totals, width, width)))
        self._save(places, code.load(totals, 0, 1))


def write(code: Writer, block: s_tir.SBlock, alone: bool = False) -> None:
    """`alone` keeps it to the thread that reaches it."""
    every = axes(block)
    units = {variable: 0 for variable, extent in every.items() if isinstance(extent, int) and extent == 1}
    threaded = not alone and worth_threads(code, block)
    spatial = {v: extent for v, extent in axes(block, tirx.IterVar.DataPar).items() if v not in units}
    spatial = spatial or {tirx.Var("only", "int64"): 1}
    reduced = axes(block, tirx.IterVar.CommReduce)
    reduced = {v: extent for v, extent in reduced.items() if v not in units} or reduced
    body = substitute(block.body, units)

    if not reduced:
        for places, last, width in _spread(code, body, spatial, code.cpu.lanes, threaded):
            for lane in code.lanes(width):
                code.emit(substitute(body, places | {last: places[last] + lane}))
    elif not _Reduction.fits(body):  # such as an argmax
        for places in outer(code, spatial, threaded):
            code.emit(substitute(block.init, units | places))
            for rest in _nest(code, reduced):
                code.emit(substitute(body, places | rest))
    elif (reduction := _Reduction(code, block, body, reduced)).runs_along_memory(list(spatial)[-1]):
        for places in outer(code, spatial, threaded):
            reduction.along(places)
    else:
        fixed = isinstance(list(spatial.values())[-1], int)
        lanes = code.cpu.lanes
        for places, last, width in _spread(code, body, spatial, lanes * (_IN_FLIGHT if fixed else 1), threaded):
            if width > lanes and width % lanes:  # LLVM makes a mess of sums of an odd width, so overlap instead
                reduction.across(places | {last: places[last] + width - lanes}, last, lanes)
                width -= width % lanes
            reduction.across(places, last, width)
