"""Write TIR loop nests statement by statement. Sizes are Python integers where known, and expressions where not."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any  # a TIR expression
Index = Any  # an int, or a TIR expression of type int64
Buffer = Any  # a TIR variable of a buffer's type


@dataclass(frozen=True)
class Cpu:
    """What the kernels are written for: float32 lanes in a vector, vector registers, and threads.

    `cache` is the number of floats in a core's second-level cache.
    """

    lanes: int
    registers: int
    threads: int
    cache: int


# Stands in for a size that depends on the data, when a kernel is planned.
_GUESS = 64


def plain(size: Index) -> Index:
    return size.value if isinstance(size, tirx.IntImm) else size


def index(size: Index) -> Expr:
    return tirx.const(size, "int64") if isinstance(size, int) else size.astype("int64")


def shape_of(buffer: Buffer) -> list[Index]:
    return [plain(side) for side in buffer.shape]


def least(one: Index, other: Index) -> Index:
    return min(one, other) if isinstance(one, int) and isinstance(other, int) else tirx.min(index(one), index(other))


def every(conditions: Sequence[Expr | bool]) -> Expr | bool:
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def largest_divisor(count: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(1, min(count, limit)) + 1) if count % divisor == 0)


def divide(count: Index, step: Index) -> tuple[Index, Index]:
    """The quotient and remainder of what is not negative. TIR's own `//` pays for rounding that down too."""
    if isinstance(count, int) and isinstance(step, int):
        return divmod(count, step)
    return plain(tirx.truncdiv(index(count), index(step))), plain(tirx.truncmod(index(count), index(step)))


def pieces(count: Index, step: int) -> Index:
    return divide(count + (step - 1), step)[0]


def unravel(position: Index, shape: Sequence[Index]) -> list[Index]:
    places = []
    for side in reversed(shape[1:]):
        position, place = divide(position, side)
        places.append(place)
    return [position, *reversed(places)][: len(shape)]


def ravel(places: Sequence[Index], shape: Sequence[Index]) -> Index:
    position = 0
    for place, side in zip(places, shape, strict=True):
        position = position * side + place
    return position


def substitute(node: Any, values: Mapping[Expr, Index]) -> Any:
    typed = {variable: index(value).astype(variable.ty.dtype) for variable, value in values.items()}
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda variable: typed.get(variable, variable)))


def find(node: Any, kind: Any) -> list[Any]:
    """Every part of `node` that is of this kind, operands first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


class Writer:
    """Collects statements. `for i in code.loop(n):` runs its body once, to write the body of a loop."""

    def __init__(self, cpu: Cpu, sizes: Mapping[str, int]) -> None:
        self.cpu = cpu
        self._sizes = sizes
        self._named: dict[Index, int] = {}
        self._statements: list[tirx.Stmt] = []

    def usual(self, size: Index) -> int:
        """A size at the shape to optimise for. Only speed may depend on it."""
        if isinstance(size, int):
            return size
        values = {one: self._named.get(one) or self._sizes.get(one.name, _GUESS) for one in find(size, tvm.ir.Var)}
        known = plain(tvm.sym.Analyzer().simplify(substitute(size, values)))
        return max(known, 1) if isinstance(known, int) else _GUESS

    def emit(self, statement: tirx.Stmt) -> None:
        self._statements.append(statement)

    def body(self) -> tirx.Stmt:
        return tirx.stmt_seq(*(self._statements or [tirx.Evaluate(0)]))

    @contextlib.contextmanager
    def _nested(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        self._statements = [*outer, wrap(self.body())]

    def _for(self, count: Index, kind: tirx.ForKind) -> Iterator[Index]:
        if isinstance(count, int) and count <= 1:
            yield from range(count)
            return
        variable = tirx.Var("i", "int64")
        with self._nested(lambda body: tirx.For(variable, index(0), index(count), kind, body)):
            yield variable

    def loop(self, count: Index) -> Iterator[Index]:
        return self._for(count, tirx.ForKind.SERIAL)

    def parallel(self, count: Index) -> Iterator[Index]:
        return self._for(count, tirx.ForKind.PARALLEL)

    def lanes(self, count: int) -> Iterator[Index]:
        return self._for(count, tirx.ForKind.VECTORIZED)

    def when(self, condition: Expr | bool) -> Iterator[None]:
        if isinstance(condition, bool):
            if condition:
                yield None
            return
        with self._nested(lambda body: tirx.IfThenElse(condition, body, None)):
            yield None

    def either(self, condition: Expr | bool) -> Iterator[bool]:
        """Both branches of a choice, or only one if the condition is known."""
        if isinstance(condition, bool):
            yield condition
            return
        with self._nested(lambda body: body):
            yield True
        first = self._statements.pop()
        with self._nested(lambda second: tirx.IfThenElse(condition, first, second)):
            yield False

    def let(self, value: Index) -> Index:
        """A name for a value.

        A whole number takes a detour through memory, which LLVM removes. Otherwise TVM would put the definition back in
        at every use and try to prove things about it, which with symbolic sizes takes minutes.
        """
        if isinstance(value, int):
            return value
        if isinstance(value.ty, tvm.ir.PrimType) and value.ty.dtype == "int64":
            self.store(cell := self.stack(1, "int64"), 0, value)
            value = self.load(cell, 0, 1)
        variable = tvm.ir.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def shape(self, buffer: Buffer) -> list[Index]:
        """With a name for each symbolic size."""
        sides = [self.let(side) for side in shape_of(buffer)]
        self._named |= {name: self.usual(side) for name, side in zip(sides, shape_of(buffer), strict=True)}
        return sides

    def stack(self, count: int, dtype: str = "float32") -> Buffer:
        """Memory on the stack. LLVM keeps it in registers if every index is a constant."""
        return self._allocate(count, dtype, {"disable_lower_builtin": tirx.const(1, "int32")})

    def heap(self, count: Index) -> Buffer:
        """Memory from the thread's own pool."""
        return self._allocate(count, "float32", {})

    def _allocate(self, count: Index, dtype: str, annotations: dict[str, Expr]) -> Buffer:
        buffer = tirx.decl_buffer([index(count)], dtype, "scratch", layout=None)
        self.emit(tirx.AllocBuffer(buffer, annotations))
        return buffer

    def flat(self, buffer: Buffer) -> Buffer:
        alias = tirx.decl_buffer([index(math.prod(shape_of(buffer)))], buffer.dtype, "flat", layout=None)
        self.emit(tirx.DeclBuffer(alias, data=tirx.buffer_data(buffer)))
        return alias

    def view(self, pointer: Expr) -> Buffer:
        """The floats from `pointer` on. Only for what no kernel nearby writes: LLVM is told that it aliases nothing."""
        buffer = tirx.decl_buffer([index(2**31 - 1)], "float32", "view", data=pointer, data_alignment=4, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=self.let(pointer)))
        return buffer

    def load(self, buffer: Buffer, start: Index, lanes: int | None = None) -> Expr:
        return tirx.BufferLoad(buffer, [_span(start, lanes or self.cpu.lanes)])

    def store(self, buffer: Buffer, start: Index, value: Expr) -> None:
        self.emit(tirx.BufferStore(buffer, value, [_span(start, value.ty.dtype.lanes)]))

    def splat(self, value: Expr | float, lanes: int | None = None) -> Expr:
        scalar = tirx.const(value, "float32") if isinstance(value, int | float) else value
        return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes or self.cpu.lanes)

    def prefetch(self, buffer: Buffer, start: Index) -> None:
        """Start to bring a line into the second-level cache. An address beyond the buffer does no harm."""
        read, second_level, data = (tirx.const(flag, "int32") for flag in (0, 2, 1))
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", address(buffer, start), read, second_level, data)
        self.emit(tirx.Evaluate(call))


def address(buffer: Buffer, *places: Index) -> Expr:
    return tirx.address_of(tirx.BufferLoad(buffer, [index(place) for place in places]))


def _span(start: Index, lanes: int) -> Expr:
    return index(start) if lanes == 1 else tirx.Ramp(index(start), index(1), lanes)


def pick(condition: Expr, pointer: Expr, other: Expr) -> Expr:
    """One of two pointers. TIR selects only between numbers."""
    return tirx.reinterpret(
        pointer.ty, tirx.Select(condition, tirx.reinterpret("uint64", pointer), tirx.reinterpret("uint64", other))
    )
