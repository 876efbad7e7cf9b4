"""Write vector code as Python: operators on these objects emit LLVM instructions.

A `Vectors` object also serves as the `xp` namespace of a fold. Nothing here sets a fast-math
flag, so a multiplication and an addition are fused only where `fma` is called.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
F64 = ir.DoubleType()


def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = self.v.alike(self, other)
        emit = getattr(self.v.builder, on_floats if self.is_float else on_integers)
        return Value(self.v, emit(*(x.llvm for x in (operands[::-1] if swap else operands))))

    return apply


def _comparison(operator: str) -> Callable[..., Value]:
    def apply(self: Value, other: Any) -> Value:
        builder = self.v.builder
        floats = builder.fcmp_unordered if operator == "!=" else builder.fcmp_ordered
        emit = floats if self.is_float else builder.icmp_signed
        return Value(self.v, emit(operator, *(x.llvm for x in self.v.alike(self, other))))

    return apply


class Value:
    """A scalar or a vector. Scalars and Python numbers broadcast."""

    def __init__(self, v: Vectors, llvm: Any) -> None:
        self.v = v
        self.llvm = llvm
        vector = isinstance(llvm.type, ir.VectorType)
        self.lanes: int = llvm.type.count if vector else 0
        self.dtype = llvm.type.element if vector else llvm.type
        self.is_float = self.dtype in (F32, F64)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__ = _binary("fsub", "sub")
    __rsub__ = _binary("fsub", "sub", swap=True)
    __truediv__ = _binary("fdiv", "")
    __and__ = _binary("", "and_")
    __or__ = _binary("", "or_")
    __xor__ = _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __rshift__ = _binary("", "ashr")
    __floordiv__ = _binary("", "udiv")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __neg__(self) -> Value:
        return Value(self.v, self.v.builder.fneg(self.llvm))

    def __getitem__(self, lane: int) -> Value:
        return Value(self.v, self.v.builder.extract_element(self.llvm, I32(lane)))

    def to(self, dtype: Any) -> Value:
        """Convert by value. Booleans and bytes are unsigned; wider integers are signed."""
        builder = self.v.builder
        unsigned = self.dtype in (I1, I8)
        if dtype == self.dtype:
            return self
        if dtype in (F32, F64) and self.is_float:
            emit = builder.fpext if dtype == F64 else builder.fptrunc
        elif dtype in (F32, F64):
            emit = builder.uitofp if unsigned else builder.sitofp
        elif self.is_float:
            emit = builder.fptosi
        elif dtype.width < self.dtype.width:
            emit = builder.trunc
        else:
            emit = builder.zext if unsigned else builder.sext
        return Value(self.v, emit(self.llvm, shaped(dtype, self.lanes)))

    def bits_as(self, dtype: Any, lanes: int = 0) -> Value:
        return Value(self.v, self.v.builder.bitcast(self.llvm, shaped(dtype, lanes)))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        second = self if other is None else other
        return Value(self.v, self.v.builder.shuffle_vector(self.llvm, second.llvm, mask))

    def permuted(self, lanes: Value) -> Value:
        """Like `shuffle`, by lanes that are known only at run time."""
        pick = self.v.builder.extract_element
        chosen = (pick(self.llvm, lanes[i].llvm) for i in range(lanes.lanes))
        return self.v.pack([Value(self.v, item) for item in chosen])

    def spread(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.dtype, 1), ir.Undefined)
        one = self.v.builder.insert_element(empty, self.llvm, I32(0))
        return Value(self.v, one).shuffle([0] * lanes)

    def reduce(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine halves until `lanes` are left. One lane is returned as a scalar."""
        value = self
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value[0] if lanes == 1 else value

    def mask(self) -> Value:
        """Return a vector of booleans as the bits of an int64."""
        packed = self.bits_as(ir.IntType(self.lanes)).llvm
        return Value(self.v, self.v.builder.zext(packed, I64))


def shaped(dtype: Any, lanes: int) -> Any:
    """Return the LLVM type of a vector of so many lanes, or with 0 of a scalar."""
    return ir.VectorType(dtype, lanes) if lanes else dtype


class Memory:
    """An array's elements by flat index."""

    def __init__(
        self, v: Vectors, address: Any, dtype: Any, shape: Sequence[Value] = (), stride: Any = None
    ) -> None:
        self.v = v
        self.dtype = dtype
        self.shape = shape
        self.stride = stride
        self.address = v.builder.bitcast(address, dtype.as_pointer())

    def at(self, index: Any, dtype: Any = None) -> Memory:
        """Return the memory from that element on, optionally read as another type."""
        address = self.v.builder.gep(self.address, [self.v.constant(index, I64).llvm])
        return Memory(self.v, address, dtype or self.dtype)

    def load(self, index: Any, lanes: int = 0) -> Value:
        return Value(self.v, self.v.builder.load(self._cell(index, lanes), align=1))

    def store(self, index: Any, value: Value) -> None:
        self.v.builder.store(value.llvm, self._cell(index, value.lanes), align=1)

    def store_first(self, index: Any, value: Value, count: Value) -> None:
        """Store no more than `count` lanes."""
        v = self.v
        with v.builder.if_else((count >= value.lanes).llvm, likely=True) as (whole, part):
            with whole:
                self.store(index, value)
            with part:
                spill = Memory(v, cgutils.alloca_once(v.builder, value.llvm.type), self.dtype)
                spill.store(0, value)
                for lane in range(value.lanes - 1):
                    with v.when(count > lane):
                        self.store(index + lane, spill.load(lane))

    def _cell(self, index: Any, lanes: int) -> Any:
        return self.v.builder.bitcast(
            self.at(index).address, shaped(self.dtype, lanes).as_pointer()
        )


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self.v = first.v
        self.slot = cgutils.alloca_once(self.v.builder, first.llvm.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self.v, self.v.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.v.builder.store(value.llvm, self.slot)


class Vectors:
    """Emits instructions and control flow into one function."""

    float64 = F64

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, value: Any, dtype: Any, lanes: int = 0) -> Value:
        if isinstance(value, range):
            return Value(self, ir.Constant(ir.VectorType(dtype, len(value)), list(value)))
        if not isinstance(value, Value):
            value = Value(self, ir.Constant(dtype, value))
        return value.to(dtype).spread(lanes)

    def alike(self, *operands: Any) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        lanes = max(value.lanes for value in values)
        return [self.constant(x, values[0].dtype, lanes) for x in operands]

    def pack(self, scalars: Sequence[Value]) -> Value:
        vector = ir.Constant(ir.VectorType(scalars[0].dtype, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar.llvm, I32(lane))
        return Value(self, vector)

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [x.llvm.type for x in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [x.llvm for x in arguments]))

    def math(self, name: str, *operands: Any) -> Value:
        values = self.alike(*operands)
        first = values[0]
        suffix = (f"v{first.lanes}" if first.lanes else "") + first.dtype.intrinsic_name
        return self.call(f"llvm.{name}.{suffix}", first.llvm.type, *values)

    def abs(self, x: Value) -> Value:
        return self.math("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self.math("sqrt", x)

    def square(self, x: Value) -> Value:
        return x * x

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        return self.math("fmuladd", a, b, c)

    def astype(self, x: Value, dtype: Any) -> Value:
        return self.where(x, self.constant(1, dtype, x.lanes), 0)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = (x.spread(condition.lanes) for x in self.alike(a, b))
        return Value(self, self.builder.select(condition.llvm, a.llvm, b.llvm))

    def maximum(self, a: Any, b: Any) -> Value:
        return self.where(a > b, a, b)

    def minimum(self, a: Any, b: Any) -> Value:
        return self.where(a < b, a, b)

    def count_bits(self, bits: Value) -> Value:
        if bits.lanes:
            return self.math("ctpop", bits)
        return Value(self, self.builder.ctpop(bits.llvm))

    def table(self, name: str, values: Sequence[int], dtype: Any) -> Memory:
        module = self.builder.module
        content = ir.Constant.literal_array(list(map(dtype, values)))
        stored = module.globals.get(name) or cgutils.global_constant(module, name, content)
        return Memory(self, stored, dtype)

    def prefetch(self, memory: Memory) -> None:
        # The flags mean: for reading, keep in every cache, data.
        flags = (self.constant(flag, I32) for flag in (0, 3, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), Value(self, memory.at(0, I8).address), *flags)

    def opaque(self, number: Value) -> Value:
        """Return an integer unchanged. LLVM cannot then turn arithmetic on it into a branch."""
        signature = ir.FunctionType(number.dtype, [number.dtype])
        return Value(self, self.builder.asm(signature, "", "=r,0", [number.llvm], False))

    def forget_memory(self) -> None:
        """Stop LLVM from holding in registers the values that it has stored."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.llvm, likely=likely)

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        limits = (self.constant(x, I64).llvm for x in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *limits) as (index, _):
            yield Value(self, index)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[Callable[[Value], None]]:
        """Emit a while loop. It yields a function that breaks out if its argument is true."""
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, end)
        self.builder.position_at_end(body)

        def leave(when: Value) -> None:
            rest = self.builder.append_basic_block()
            self.builder.cbranch(when.llvm, end, rest)
            self.builder.position_at_end(rest)

        yield leave
        self.builder.branch(test)
        self.builder.position_at_end(end)


def _traced_argument(context: Any, v: Vectors, kind: Any, llvm: Any) -> Any:
    if isinstance(kind, types.StringLiteral):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        items = cgutils.unpack_tuple(v.builder, llvm)
        traced = [_traced_argument(context, v, *pair) for pair in zip(kind, items, strict=True)]
        return kind.instance_class(*traced) if isinstance(kind, types.BaseNamedTuple) else traced
    if not isinstance(kind, types.Array):
        return Value(v, llvm)
    array = context.make_array(kind)(context, v.builder, llvm)
    shape = [Value(v, size) for size in cgutils.unpack_tuple(v.builder, array.shape)]
    stride = Value(v, v.builder.extract_value(array.strides, 0))
    return Memory(v, array.data, context.get_data_type(kind.dtype), shape, stride)


def traced(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make `function(v, *arguments)` callable from Numba, without its `v`.

    Arrays arrive as Memory, numbers as Value, plain tuples as lists, and the rest as it is.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        def emit(context: Any, builder: Any, signature: Any, llvm: Any) -> Any:
            v = Vectors(builder)
            pairs = zip(signature.args, llvm, strict=True)
            value = function(v, *(_traced_argument(context, v, *pair) for pair in pairs))
            return context.get_dummy_value() if value is None else value.llvm

        def typer(context: Any, *kinds: Any) -> Any:
            return result(*kinds), emit

        typer.__name__ = function.__name__
        typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        callable_from_numba = intrinsic(prefer_literal=True)(typer)
        callable_from_numba.trace = function
        return callable_from_numba

    return decorate


@traced(types.int64)
def lowest_bit(v: Vectors, bits: Value) -> Value:
    """Return the position of the lowest bit that is set."""
    return Value(v, v.builder.cttz(bits.llvm, I1(1)))
