"""Loops that do nothing but multiply, or nothing but read. Benchmarks time them to learn the machine's limit."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from moiety.kernels.cpu import compiler, integers
from moiety.kernels.cpu.emitter import F32, I32, Emitter, Value, Variable
from moiety.kernels.cpu.formats import Format
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.cpu.layout import LINE, TILE_ROWS
from moiety.kernels.encodings import INT8

_Loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_PASSES = 4_000_000
_STREAMS = 4


def multiply(isa: InstructionSet, dtype: torch.dtype) -> int:
    """Keep every thread's multipliers busy for some milliseconds. Returns the FLOPs done.

    `torch.int8` stands for the integer products of int8 and int4 weights.
    """
    if dtype == torch.int8:
        numbers, loop, depth = (
            Format.of(isa, torch.float32, torch.float32),
            "integers",
            4 // integers.row_size(isa, INT8),
        )
    else:
        numbers = Format.of(isa, dtype, dtype)
        loop, depth = "multiply", numbers.depth
    operands = torch.randn(torch.get_num_threads(), 1024, dtype=dtype if numbers.depth == 2 else torch.float32)
    _on_every_thread(_loops(numbers)[loop], operands, _PASSES)
    return 2 * len(operands) * _PASSES * TILE_ROWS * isa.tile_vectors * isa.lanes * depth


def read(isa: InstructionSet, memory: Tensor) -> int:
    """Read a flat tensor, a part on each thread, and overwrite a few values. Returns the bytes read."""
    parts = memory.view(torch.uint8).tensor_split(torch.get_num_threads())
    stream = len(parts[-1]) // (_STREAMS * LINE) * LINE
    _on_every_thread(_loops(Format.of(isa, torch.float32, torch.float32))["read"], parts, stream)
    return len(parts) * _STREAMS * stream


def _on_every_thread(address: int, parts: Tensor | tuple[Tensor, ...], count: int) -> None:
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(lambda part: _Loop(address)(part.data_ptr(), count), parts))


@cache
def _loops(numbers: Format) -> dict[str, int]:
    isa = numbers.isa

    def add_integers(_: Value, right: Value, total: Value) -> Value:
        # Where the product is an instruction of its own, LLVM would move a constant one out of the loop.
        words = total.bits_as(I32)
        return integers.add_products(isa, words, right.bits_as(I32), words).bits_as(F32)

    writers = {
        "multiply": partial(_multiply, isa=isa, multiply_add=numbers.multiply_add),
        "integers": partial(_multiply, isa=isa, multiply_add=add_integers),
        "read": partial(_read, lanes=isa.lanes),
    }
    return compiler.load(isa, ("limits", numbers), writers)


def _multiply(
    emit: Emitter, operands: Value, passes: Value, *, isa: InstructionSet, multiply_add: Callable[..., Value]
) -> None:
    lanes = isa.lanes
    homes = [operands + 4 * lanes * i for i in range(TILE_ROWS * isa.tile_vectors + 2)]
    left, right, *totals = (Variable(home.load(F32, lanes)) for home in homes)
    with emit.loop(0, passes):
        for total in totals:
            total.set(multiply_add(left.get(), right.get(), total.get()))
    for home, total in zip(homes, totals, strict=False):
        home.store(total.get())


def _read(emit: Emitter, memory: Value, stream: Value, *, lanes: int) -> None:
    total = Variable(memory.load(I32, lanes))
    with emit.loop(0, stream, LINE) as offset:
        for line in (memory + stream * i + offset for i in range(_STREAMS)):
            (line + 2048).prefetch(1)
            total.set(total.get() & line.load(I32, lanes))
    memory.store(total.get())
