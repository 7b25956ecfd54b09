"""Compiles the Numba loops, or loads them from Numba's cache, as C functions that run without the GIL."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numba import cfunc, types
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from moiety.kernels.cpu.compiler import source_hash
from moiety.kernels.cpu.intrinsics import OPTIONS
from moiety.kernels.cpu.outer import start_outer, work_on_outer
from moiety.kernels.cpu.product import start_product, work_on_product
from moiety.kernels.cpu.sorting import sort_slots, sum_to_slots


class Program(NamedTuple):
    start: Callable[[int, int], int]  # plans a job, given its address and the worker's, and runs it
    worker: int


class Loops(NamedTuple):
    product: Program
    outer: Program
    sort_slots: Callable[..., int]
    sum_to_slots: Callable[..., None]


class _Notice(event.Listener):
    """Speaks only if something has to be compiled."""

    given = False

    def on_start(self, _: event.Event) -> None:
        if not self.given:
            self.given = True
            print("moiety: compiling the CPU kernels, once; this takes up to 20 seconds", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass


def loops() -> Loops:
    with global_compiler_lock:  # two first callers must not both compile: the loser's code would be freed
        return _loops()


@cache
def _loops() -> Loops:
    with event.install_listener("numba:compile", _Notice()):
        return Loops(
            Program(compiled(start_product).ctypes, compiled(work_on_product, types.void).address),
            Program(compiled(start_outer).ctypes, compiled(work_on_outer, types.void).address),
            compiled(sort_slots).ctypes,
            compiled(sum_to_slots, types.void).ctypes,
        )


@cache
def compiled(function: Any, result: Any = types.int64) -> Any:
    # Numba's cache watches only the function's own file. Its name is part of the key, so let that cover the rest.
    function.__qualname__ = f"{function.__name__}_{source_hash()[:12]}"
    signature = result(*[types.int64] * function.__code__.co_argcount)
    try:
        return cfunc(signature, cache=True, **OPTIONS)(function)
    except (RuntimeError, OSError):  # no folder can be written to, or the disk is full
        return cfunc(signature, **OPTIONS)(function)
