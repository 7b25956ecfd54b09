"""A thin layer over llvmlite's builder, so that kernels read as arithmetic."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Union

from llvmlite import ir

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
Operand = Union["Value", float]


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


class Value:
    """An integer, an address or a vector in the function being written. Python numbers mix in as constants."""

    def __init__(self, emitter: "Emitter", raw: ir.Value) -> None:
        self.emitter, self.raw = emitter, raw

    @property
    def lanes(self) -> int:
        return int(self.raw.type.count)

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.emitter.constant(self.raw.type, other)

    def _binary(self, integer: str, floating: str, other: Operand) -> "Value":
        name = floating if element_of(self.raw.type) == F32 else integer
        return Value(self.emitter, getattr(self.emitter.builder, name)(self.raw, self.like(other).raw))

    def compare(self, relation: str, other: Operand) -> "Value":
        builder = self.emitter.builder
        compare = builder.fcmp_ordered if element_of(self.raw.type) == F32 else builder.icmp_signed
        return Value(self.emitter, compare(relation, self.raw, self.like(other).raw))

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("udiv", "fdiv", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __and__(self, other: Operand) -> "Value":
        return self._binary("and_", "", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("or_", "", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary("xor", "", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("lshr", "", other)

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def __le__(self, other: Operand) -> "Value":
        return self.compare("<=", other)

    def __ge__(self, other: Operand) -> "Value":
        return self.compare(">=", other)

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return Value(self.emitter, self.emitter.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def at_most(self, bound: Operand) -> "Value":
        """NaN stays NaN."""
        return self.like(bound).where(self > bound, self)

    def at_least(self, bound: Operand) -> "Value":
        return self.like(bound).where(self < bound, self)

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        name = f"llvm.fma.v{self.lanes}f32"
        return self.emitter.call(name, self.raw.type, self, self.like(factor), self.like(term))

    def cast(self, instruction: str, element: ir.Type, lanes: int | None = None) -> "Value":
        kind = ir.VectorType(element, lanes or self.lanes)
        return Value(self.emitter, getattr(self.emitter.builder, instruction)(self.raw, kind))

    def bits_as(self, element: ir.Type, lanes: int | None = None) -> "Value":
        return self.cast("bitcast", element, lanes)

    def shuffle(self, order: Sequence[int], second: "Value | None" = None) -> "Value":
        """Lanes of this vector, and after them those of `second`, in the given order."""
        mask = ir.VectorType(I32, len(order))(list(order))
        return Value(self.emitter, self.emitter.builder.shuffle_vector(self.raw, (second or self).raw, mask))

    def first(self) -> "Value":
        return Value(self.emitter, self.emitter.builder.extract_element(self.raw, I32(0)))

    def load(self, element: ir.Type, lanes: int | None = None) -> "Value":
        kind = element if lanes is None else ir.VectorType(element, lanes)
        return Value(self.emitter, self.emitter.builder.load(self._pointer(kind), align=1))

    def broadcast(self, lanes: int) -> "Value":
        """The 32-bit word at this address, in every lane."""
        return self.load(F32, 1).shuffle([0] * lanes)

    def store(self, value: "Value") -> None:
        self.emitter.builder.store(value.raw, self._pointer(value.raw.type), align=1)

    def prefetch(self, level: int) -> None:
        """Into that level of the cache."""
        read, locality, data = (self.emitter.constant(I32, flag) for flag in (0, 4 - level, 1))
        pointer = Value(self.emitter, self._pointer(I8))
        self.emitter.call("llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)

    def _pointer(self, kind: ir.Type) -> ir.Value:
        return self.emitter.builder.inttoptr(self.raw, kind.as_pointer())


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self.emitter = first.emitter
        with self.emitter.builder.goto_entry_block():
            self.slot = self.emitter.builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self.emitter, self.emitter.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.emitter.builder.store(value.raw, self.slot)


class Emitter:
    """Writes the body of one function."""

    def __init__(self, function: ir.Function) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())

    def constant(self, kind: ir.Type, value: Any) -> Value:
        if isinstance(kind, ir.VectorType) and not isinstance(value, list):
            value = [float(value) if kind.element == F32 else value] * kind.count
        return Value(self, kind(value))

    def table(self, data: bytes) -> Value:
        """The address of constant bytes."""
        module, kind = self.builder.module, ir.ArrayType(I8, len(data))
        variable = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        variable.initializer, variable.global_constant, variable.linkage = kind(bytearray(data)), True, "private"
        variable.align = 64
        return Value(self, self.builder.ptrtoint(variable, I64))

    def zeros(self, lanes: int) -> Value:
        return self.constant(ir.VectorType(F32, lanes), 0)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module, raw = self.builder.module, [argument.raw for argument in arguments]
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [a.type for a in raw]), name)
        return Value(self, self.builder.call(function, raw))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def loop(self, start: Value | int, stop: Value, step: int = 1) -> Iterator[Value]:
        counter = Variable(stop.like(start))
        with self.when(counter.get() < stop):
            body, done = self.builder.append_basic_block(), self.builder.append_basic_block()
            self.builder.branch(body)
            self.builder.position_at_end(body)
            index = counter.get()
            yield index
            counter.set(index + step)
            self.builder.cbranch((counter.get() < stop).raw, body, done)
            self.builder.position_at_end(done)

    def sweep(self, count: Value, body: Callable[[Value, int], None], *widths: int) -> None:
        """`body(index, width)` as often as each width fits, in falling powers of two, and then with width 1."""
        done = count.like(0)
        for width in (*widths, 1):
            with self.loop(done, count & -width, width) as index:
                body(index, width)
            done = count & -width


def define(module: ir.Module, name: str, write: Callable[..., None]) -> None:
    """Add a function of 64-bit integers, one for each positional parameter of `write` after the emitter."""
    count = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in inspect.signature(write).parameters.values()) - 1
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * count), name)
    function.attributes.add("nounwind")
    emitter = Emitter(function)
    write(emitter, *(Value(emitter, argument) for argument in function.args))
    emitter.builder.ret_void()
