"""Compiles the Numba loops, or loads them from Numba's cache, as C functions that run without the GIL."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numba import cfunc, types
from numba.core.caching import FunctionCache

from moiety.kernels.cpu.compiler import source_hash
from moiety.kernels.cpu.outer import start_outer, work_on_outer
from moiety.kernels.cpu.product import start_product, work_on_product
from moiety.kernels.cpu.sorting import sort_slots


class Loops(NamedTuple):
    start_product: Any
    work_on_product: Any
    start_outer: Any
    work_on_outer: Any
    sort_slots: Any


@cache
def loops() -> Loops:
    # Numba's cache watches only this file. A value in each closure makes it notice the others too.
    version = int(source_hash()[:15], 16)

    def product(job: int, worker: int) -> int:
        return start_product(job, worker) + 0 * version

    def product_worker(workspace: int) -> int:
        work_on_product(workspace)
        return version

    def outer(job: int, worker: int) -> int:
        return start_outer(job, worker) + 0 * version

    def outer_worker(workspace: int) -> int:
        work_on_outer(workspace)
        return version

    def sort(ids: int, gates: int, tokens: int, k: int, experts: int, max_rows: int, out: int) -> int:
        return sort_slots(ids, gates, tokens, k, experts, max_rows, out) + 0 * version

    return Loops(*map(_compile, (product, product_worker, outer, outer_worker, sort)))


def _compile(function: Callable[..., int]) -> Any:
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    return cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function)
