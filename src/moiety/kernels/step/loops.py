"""Vector code for one small operator at its exact shape. As in torch, a float is computed wide and rounded once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from llvmlite import ir

from moiety.kernels.activation import Activation
from moiety.kernels.cpu.emitter import F32, I8, I16, I32, I64, Emitter, Value, Variable, element_of
from moiety.kernels.cpu.formats import SIZES, Format
from moiety.kernels.cpu.functions import exp, hidden_unit
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.step.graph import Loop, Operand

STORED = {"float32": F32, "bfloat16": I16, "float16": I16, "int64": I64, "int32": I32, "bool": I8}
_BYTES = SIZES | {"int64": 8, "int32": 4, "bool": 1}


def _intrinsic(name: str, *values: Value) -> Value:
    return values[0].emitter.call(f"llvm.{name}.v{values[0].lanes}f32", values[0].raw.type, *values)


def _activation(name: str) -> Callable[[Value], Value]:
    return lambda x: hidden_unit(Activation(name, gated=False), [x])[0]


def _larger(a: Value, b: Value) -> Value:
    return _intrinsic("maximum", a, b) if element_of(a.raw.type) == F32 else a.at_least(b)


def _smaller(a: Value, b: Value) -> Value:
    return _intrinsic("minimum", a, b) if element_of(a.raw.type) == F32 else a.at_most(b)


# These serve integers too.
EXACT: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "neg": lambda x: x * -1,
    "maximum": _larger,
    "minimum": _smaller,
    "where": lambda condition, a, b: a.where(condition > 0, b),
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": lambda a, b: a.compare("==", b),
    "ne": lambda a, b: a.compare("==", b) ^ 1,
}
FLOATING: dict[str, Callable[..., Value]] = {
    "div": Value.__truediv__,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / _intrinsic("sqrt", x),
    "exp": exp,
    "sigmoid": lambda x: 1 / (exp(x * -1) + 1),
    **{name: partial(_intrinsic, name) for name in ("sqrt", "cos", "sin", "log")},
    **{name: _activation(name) for name in ("relu", "silu", "gelu", "gelu_tanh")},
}


def writer(isa: InstructionSet, loop: Loop) -> Callable[..., None]:
    write: Any = {"map": _map, "reduce": _reduce}.get(loop.kind, _indexed)
    return partial(write, isa=isa, loop=loop)


class _Place:
    """Where an operand's current row lies."""

    def __init__(self, isa: InstructionSet, operand: Operand, address: Value, indices: Sequence[Value]) -> None:
        self.dtype, self.size = operand.dtype, _BYTES[operand.dtype]
        self.format = Format(isa, operand.dtype, "float32") if operand.dtype in SIZES else None
        for index, stride in zip(indices, operand.strides, strict=False):
            address += index * (stride * self.size)
        self.address, self.step = address, operand.strides[-1] * self.size

    def load(self, index: Value, lanes: int, kind: ir.Type) -> Value:
        at, stored = self.address + index * self.step, STORED[self.dtype]
        if self.step == self.size or lanes == 1:
            values = at.load(stored, lanes)
        else:
            values = at.load(stored, 1).shuffle([0] * lanes)
            for lane in range(1, lanes if self.step else 0):
                single = (at + lane * self.step).load(stored, 1).shuffle([0] * lanes)
                values = values.shuffle([i + lanes * (i == lane) for i in range(lanes)], single)
        if self.format is not None:
            return self.format.widen(values)
        return values.cast("sitofp", F32) if kind == F32 else values if stored == I64 else values.cast("sext", I64)

    def store(self, index: Value, values: Value) -> None:
        kind, stored = element_of(values.raw.type), STORED[self.dtype]
        if self.format is not None:
            values = self.format.narrow(values)
        elif self.dtype == "bool":
            values = (values if kind == ir.IntType(1) else EXACT["ne"](values, 0)).cast("zext", I8)
        elif kind != stored:
            values = values.cast("fptosi" if kind == F32 else "trunc", stored)
        at = self.address + index * self.step
        if self.step == self.size:
            at.store(values)
        else:
            for lane in range(values.lanes):
                (at + lane * self.step).store(values.shuffle([lane]))


@contextmanager
def _rows(emit: Emitter, isa: InstructionSet, loop: Loop, addresses: Sequence[Value]) -> Iterator[list[Any]]:
    """Loops over every axis but the last. Gives a `_Place` for each tensor, and each number as it is."""
    with ExitStack() as stack:
        indices = [stack.enter_context(emit.loop(0, emit.constant(I64, size))) for size in loop.shape[:-1]]
        remaining = iter(addresses)
        yield [_Place(isa, o, next(remaining), indices) if isinstance(o, Operand) else o for o in loop.operands]


def _along(emit: Emitter, length: int, lanes: int, body: Callable[[Value, int], None]) -> None:
    whole = length // lanes * lanes
    if whole:
        with emit.loop(0, emit.constant(I64, whole), lanes) as index:
            body(index, lanes)
    while whole < length:
        lanes //= 2
        if whole + lanes <= length:
            body(emit.constant(I64, whole), lanes)
            whole += lanes


def _kind(loop: Loop) -> ir.Type:
    return (
        F32 if any(o.dtype in SIZES if isinstance(o, Operand) else isinstance(o, float) for o in loop.operands) else I64
    )


def _read(emit: Emitter, place: Any, index: Value, lanes: int, kind: ir.Type) -> Value:
    return (
        place.load(index, lanes, kind)
        if isinstance(place, _Place)
        else emit.constant(ir.VectorType(kind, lanes), place)
    )


def _map(emit: Emitter, a: Value, b: Value, c: Value, d: Value, *, isa: InstructionSet, loop: Loop) -> None:
    function, kind = (EXACT | FLOATING)[loop.function], _kind(loop)
    with _rows(emit, isa, loop, (a, b, c, d)) as (out, *inputs):

        def body(index: Value, lanes: int) -> None:
            out.store(index, function(*(_read(emit, place, index, lanes, kind) for place in inputs)))

        _along(emit, loop.shape[-1], isa.lanes, body)


def _reduce(emit: Emitter, a: Value, b: Value, *, isa: InstructionSet, loop: Loop) -> None:
    combine, neutral = (_larger, -math.inf) if loop.function == "amax" else (Value.__add__, 0.0)
    width, length = 4 * isa.lanes, loop.shape[-1]  # four chains, to hide the latency of a sum
    with _rows(emit, isa, loop, (a, b)) as (out, source):
        totals: dict[int, Variable] = {}
        for lanes in (1 << bit for bit in range(width.bit_length())):
            if length & lanes or lanes == width <= length:
                totals[lanes] = Variable(emit.zeros(lanes).like(neutral))

        def body(index: Value, lanes: int) -> None:
            totals[lanes].set(combine(totals[lanes].get(), source.load(index, lanes, F32)))

        _along(emit, length, width, body)
        total = totals.pop(max(totals)).get()
        while total.lanes > 1:
            half = total.lanes // 2
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
            total = combine(total, totals[half].get()) if half in totals else total
        out.store(emit.constant(I64, 0), total / length if loop.function == "mean" else total)


def _indexed(emit: Emitter, a: Value, b: Value, c: Value, d: Value, *, isa: InstructionSet, loop: Loop) -> None:
    """The operands are the target, the source, a flag for an index out of range, and the indices."""
    (size, stride), kind = loop.indexed, _kind(loop)
    with _rows(emit, isa, loop, (a, b, c, d)) as (out, source, fault, indices):
        moved = source if loop.kind == "gather" else out
        base = moved.address

        def body(index: Value, lanes: int) -> None:
            chosen = indices.load(index, 1, I64).first()
            inside = (chosen >= 0) & (chosen < size)
            with emit.when(inside ^ 1):
                fault.address.store(emit.constant(I64, 1))
            moved.address = base + chosen.where(inside, 0) * (stride * moved.size)
            out.store(index, _read(emit, source, index, lanes, kind))

        _along(emit, loop.shape[-1], 1 if indices.step else isa.lanes, body)
