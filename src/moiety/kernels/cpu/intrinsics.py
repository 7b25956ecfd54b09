"""What the Numba loops need to work on raw addresses."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from moiety.kernels.cpu.emitter import I8, I64
from moiety.kernels.cpu.isa import host_architecture
from moiety.kernels.cpu.layout import LINE

# The loops allocate nothing and raise nothing, and only other compiled code calls them.
OPTIONS = {"error_model": "numpy", "_nrt": False}
jit: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS
)


def _record_dtype(fields: type) -> np.dtype:
    return np.dtype(
        [(name, "i8" if kind is int else _record_dtype(kind)) for name, kind in fields.__annotations__.items()]
    )


def viewer(fields: type) -> Callable[[int], Any]:
    """A compiled function that reads and writes memory at an address as a NamedTuple of integers, in place."""
    record = numba.from_dtype(_record_dtype(fields))

    def view(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(record))

        return record(types.int64), generate

    return intrinsic(view)


def pointer_maker(kind: Any) -> Callable[[int], Any]:
    def pointer(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), generate

    return intrinsic(pointer)


int16s, int32s, int64s, float32s = map(pointer_maker, (types.int16, types.int32, types.int64, types.float32))


def _caller(has_result: bool) -> Any:
    def call(typing_context: Any, function: Any, arguments: Any) -> Any:
        """Call the function at an address with a tuple of integers."""

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            items = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
            integers = [context.cast(builder, item, kind, types.int64) for item, kind in items]
            kind = ir.FunctionType(I64 if has_result else ir.VoidType(), [I64] * len(integers))
            result = builder.call(builder.inttoptr(values[0], kind.as_pointer()), integers)
            return result if has_result else None

        return (types.int64 if has_result else types.void)(types.int64, arguments), generate

    return intrinsic(call)


call, call_for_result = _caller(False), _caller(True)


@intrinsic
def take_ticket(typing_context: Any, counter: Any) -> Any:
    """Add one to the integer at an address, atomically, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(types.int64), generate


@intrinsic
def add_in_order(typing_context: Any, counter: Any, amount: Any) -> Any:
    """As `take_ticket`, and every thread sees it in order with all else that this one reads and writes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], I64.as_pointer()), arguments[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def load_in_order(typing_context: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], I64.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), generate


@intrinsic
def pause(typing_context: Any) -> Any:
    """In a loop that waits, so that it leaves the core to the thread that shares it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if host_architecture() == "x86_64":
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return types.void(), generate


@intrinsic
def clear(typing_context: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], I8.as_pointer()), arguments[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def copy(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, I8.as_pointer()) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@jit
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@jit
def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


@jit
def even_cut(count: int, most: int, granule: int) -> int:
    """The size that cuts `count` into the fewest, most equal parts of about `most` or less."""
    return round_up(ceil_div(count, ceil_div(count, max(most, granule))), granule)


@jit
def padded(size: int) -> int:
    """An odd number of cache lines, so that rows this far apart do not compete for one set of the cache."""
    return round_up(size, LINE) | LINE
