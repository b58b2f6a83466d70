"""A builder for TIR loop nests, and arithmetic on sizes and indices.

A size is a Python integer if it is known at build time, and a TIR expression otherwise. The helpers accept both, and
compute in Python whenever they can.
"""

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
    """The properties of the CPU that the kernels are planned for."""

    lanes: int  # float32 values in a vector
    registers: int  # number of vector registers
    threads: int
    cache: int  # size of a core's L2 cache, in floats


# The value that planning assumes for a symbolic size with no known value, such as a size that depends on the data.
_ASSUMED_SIZE = 64


def unwrap(size: Index) -> Index:
    """Return a TIR integer constant as a Python integer, and any other size unchanged."""
    return size.value if isinstance(size, tirx.IntImm) else size


def index(size: Index) -> Expr:
    """Return a size as a TIR expression of type int64."""
    return tirx.const(size, "int64") if isinstance(size, int) else size.astype("int64")


def shape_of(buffer: Buffer) -> list[Index]:
    return [unwrap(dim) for dim in buffer.shape]


def minimum(left: Index, right: Index) -> Index:
    return min(left, right) if isinstance(left, int) and isinstance(right, int) else tirx.min(index(left), index(right))


def all_of(conditions: Sequence[Expr | bool]) -> Expr | bool:
    """Return the conjunction of the conditions, as a Python bool if it is known at build time."""
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def largest_divisor(count: int, limit: int) -> int:
    """Return the largest divisor of `count` that does not exceed `limit`, or 1 if `limit` is below 1."""
    return max(divisor for divisor in range(1, max(1, min(count, limit)) + 1) if count % divisor == 0)


def divide(count: Index, step: Index) -> tuple[Index, Index]:
    """Return the quotient and remainder of a non-negative `count`.

    This function uses truncating division, because TIR's `//` spends extra instructions on flooring negative values.
    """
    if isinstance(count, int) and isinstance(step, int):
        return divmod(count, step)
    return unwrap(tirx.truncdiv(index(count), index(step))), unwrap(tirx.truncmod(index(count), index(step)))


def ceil_div(count: Index, step: int) -> Index:
    """Return `count / step`, rounded up."""
    return divide(count + (step - 1), step)[0]


def unravel(position: Index, shape: Sequence[Index]) -> list[Index]:
    """Convert a flat row-major index to coordinates in `shape`."""
    coords = []
    for dim in reversed(shape[1:]):
        position, coord = divide(position, dim)
        coords.append(coord)
    return [position, *reversed(coords)][: len(shape)]


def ravel(coords: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Convert coordinates in `shape` to a flat row-major index."""
    position = 0
    for coord, dim in zip(coords, shape, strict=True):
        position = position * dim + coord
    return position


def substitute(node: Any, values: Mapping[Expr, Index]) -> Any:
    """Return the TIR node with each variable in `values` replaced by its value."""
    typed = {variable: index(value).astype(variable.ty.dtype) for variable, value in values.items()}
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda variable: typed.get(variable, variable)))


def find(node: Any, node_type: Any) -> list[Any]:
    """Return every part of a TIR node that has the given type, with operands before the expressions that use them."""
    matches: list[Any] = []
    tvm_ffi.structural_walk(node, (node_type, matches.append))
    return matches


class Writer:
    """Collects the TIR statements of a kernel.

    The control-flow methods are generators. In `for i in code.loop(n):`, the Python body runs once with a TIR variable
    for `i`, and the statements that it emits become the body of a TIR loop. A loop with a known count of 0 or 1 emits
    no TIR loop. A Python loop over `range(n)`, by contrast, unrolls its body.

    `sizes` holds the values of the symbolic sizes to optimise for, by name.
    """

    def __init__(self, cpu: Cpu, sizes: Mapping[str, int]) -> None:
        self.cpu = cpu
        self._sizes = sizes
        self._planned_values: dict[Index, int] = {}
        self._statements: list[tirx.Stmt] = []

    def planned_size(self, size: Index) -> int:
        """Return the value of a size at the input shape that the kernel is optimised for.

        The real size can differ at run time, so this value may affect only a kernel's speed, never its results.
        """
        if isinstance(size, int):
            return size
        values = {
            variable: self._planned_values.get(variable) or self._sizes.get(variable.name, _ASSUMED_SIZE)
            for variable in find(size, tvm.ir.Var)
        }
        simplified = unwrap(tvm.sym.Analyzer().simplify(substitute(size, values)))
        return max(simplified, 1) if isinstance(simplified, int) else _ASSUMED_SIZE

    def emit(self, statement: tirx.Stmt) -> None:
        self._statements.append(statement)

    def body(self) -> tirx.Stmt:
        return tirx.stmt_seq(*(self._statements or [tirx.Evaluate(0)]))

    @contextlib.contextmanager
    def _nested(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        """Collect the statements emitted inside the `with` block, and emit them together as `wrap(body)`."""
        outer = self._statements
        self._statements = []
        yield
        self._statements = [*outer, wrap(self.body())]

    def _for(self, count: Index, loop_type: tirx.ForKind) -> Iterator[Index]:
        if isinstance(count, int) and count <= 1:
            yield from range(count)
            return
        variable = tirx.Var("i", "int64")
        with self._nested(lambda body: tirx.For(variable, index(0), index(count), loop_type, body)):
            yield variable

    def loop(self, count: Index) -> Iterator[Index]:
        """Emit a serial loop, and yield its index."""
        return self._for(count, tirx.ForKind.SERIAL)

    def parallel(self, count: Index) -> Iterator[Index]:
        """Emit a loop whose iterations are split among the threads, and yield its index."""
        return self._for(count, tirx.ForKind.PARALLEL)

    def lanes(self, count: int) -> Iterator[Index]:
        """Emit a vectorised loop, and yield the lane index."""
        return self._for(count, tirx.ForKind.VECTORIZED)

    def when(self, condition: Expr | bool) -> Iterator[None]:
        """Emit an `if` statement. A condition that is known at build time includes or omits the body instead."""
        if isinstance(condition, bool):
            if condition:
                yield None
            return
        with self._nested(lambda body: tirx.IfThenElse(condition, body, None)):
            yield None

    def either(self, condition: Expr | bool) -> Iterator[bool]:
        """Emit an if-else statement, yielding True for the first branch and False for the second.

        If the condition is known at build time, yield only its value.
        """
        if isinstance(condition, bool):
            yield condition
            return
        with self._nested(lambda body: body):
            yield True
        then_body = self._statements.pop()
        with self._nested(lambda else_body: tirx.IfThenElse(condition, then_body, else_body)):
            yield False

    def let(self, value: Index) -> Index:
        """Bind a value to a new variable, and return the variable. A Python integer is returned unchanged.

        An int64 value is first stored to the stack and loaded again, which hides its definition from TVM and which LLVM
        optimises away. TVM would otherwise inline the definition at every use and try to simplify it, which takes
        minutes with symbolic sizes.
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
        """Return the buffer's shape, with each symbolic size bound to a variable that `planned_size` can evaluate."""
        dims = [self.let(dim) for dim in shape_of(buffer)]
        self._planned_values |= {name: self.planned_size(dim) for name, dim in zip(dims, shape_of(buffer), strict=True)}
        return dims

    def stack(self, count: int, dtype: str = "float32") -> Buffer:
        """Allocate `count` elements on the stack. LLVM keeps them in registers if every index is a constant."""
        return self._allocate(count, dtype, {"disable_lower_builtin": tirx.const(1, "int32")})

    def heap(self, count: Index) -> Buffer:
        """Allocate `count` floats of scratch memory from the current thread's workspace pool."""
        return self._allocate(count, "float32", {})

    def _allocate(self, count: Index, dtype: str, annotations: dict[str, Expr]) -> Buffer:
        buffer = tirx.decl_buffer([index(count)], dtype, "scratch", layout=None)
        self.emit(tirx.AllocBuffer(buffer, annotations))
        return buffer

    def flat(self, buffer: Buffer) -> Buffer:
        """Return a one-dimensional alias of the buffer."""
        alias = tirx.decl_buffer([index(math.prod(shape_of(buffer)))], buffer.dtype, "flat", layout=None)
        self.emit(tirx.DeclBuffer(alias, data=tirx.buffer_data(buffer)))
        return alias

    def view(self, pointer: Expr) -> Buffer:
        """Return a float32 buffer that starts at `pointer`.

        LLVM is told that the buffer aliases nothing, so use it only for memory that the surrounding code does not
        write.
        """
        # The real length is unknown, so the buffer is declared with the largest int32 length.
        buffer = tirx.decl_buffer([index(2**31 - 1)], "float32", "view", data=pointer, data_alignment=4, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=self.let(pointer)))
        return buffer

    def load(self, buffer: Buffer, start: Index, lanes: int | None = None) -> Expr:
        """Load `lanes` consecutive elements from a flat buffer. The default is a full vector."""
        return tirx.BufferLoad(buffer, [_span(start, lanes or self.cpu.lanes)])

    def store(self, buffer: Buffer, start: Index, value: Expr) -> None:
        """Store a scalar or a vector in a flat buffer, beginning at index `start`."""
        self.emit(tirx.BufferStore(buffer, value, [_span(start, value.ty.dtype.lanes)]))

    def splat(self, value: Expr | float, lanes: int | None = None) -> Expr:
        """Broadcast a scalar to `lanes` lanes. The default is a full vector."""
        scalar = tirx.const(value, "float32") if isinstance(value, int | float) else value
        return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes or self.cpu.lanes)

    def prefetch(self, buffer: Buffer, start: Index) -> None:
        """Prefetch a cache line into the L2 cache. An address beyond the end of the buffer is harmless."""
        # The flags of llvm.prefetch ask for a read (0), with locality 2 (the L2 cache), into the data cache (1).
        read, second_level, data = (tirx.const(flag, "int32") for flag in (0, 2, 1))
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", address(buffer, start), read, second_level, data)
        self.emit(tirx.Evaluate(call))


def address(buffer: Buffer, *coords: Index) -> Expr:
    """Return a pointer to the buffer's element at the given indices."""
    return tirx.address_of(tirx.BufferLoad(buffer, [index(coord) for coord in coords]))


def _span(start: Index, lanes: int) -> Expr:
    """Return the TIR index that selects `lanes` consecutive elements."""
    return index(start) if lanes == 1 else tirx.Ramp(index(start), index(1), lanes)


def select_pointer(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """Choose between two pointers without a branch. TIR's Select takes only numbers, so the pointers are cast."""
    return tirx.reinterpret(
        if_true.ty, tirx.Select(condition, tirx.reinterpret("uint64", if_true), tirx.reinterpret("uint64", if_false))
    )
