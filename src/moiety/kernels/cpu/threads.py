"""The threads that run a job, and the memory that they work in.

Jobs run on torch's own OpenMP team. A second pool would compete with that team, which spins between operators.
Numba's threading layers are never started, so it does not matter which of them a platform has.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from moiety.kernels.cpu.layout import BAD_OFFSETS, DONE, PLANNED
from moiety.kernels.cpu.loops import Program
from moiety.kernels.cpu.memory import allocate

FIRST_WORKSPACE = 1 << 20
KEPT_PER_THREAD = 24 << 20

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def _find_openmp() -> int:
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if start is None else ctypes.cast(start, ctypes.c_void_p).value or 0


class Buffer(NamedTuple):
    """Asking a tensor for its address takes a share of one token's time."""

    tensor: Tensor  # int64
    address: int
    size: int

    @staticmethod
    def of(size: int) -> "Buffer":
        with torch.inference_mode(False):  # it may serve a backward pass later
            tensor = allocate((size // 8 + 1,), torch.int64)
        return Buffer(tensor, tensor.data_ptr(), size)


class _Local(threading.local):
    """Each calling thread has its own, so calls share nothing."""

    def __init__(self) -> None:
        self.workspace, self.temporary = Buffer.of(FIRST_WORKSPACE), Buffer.of(FIRST_WORKSPACE)

    @cached_property
    def pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(os.cpu_count())


_local, _parallel = _Local(), _find_openmp()


def _after_fork() -> None:
    """The parent's threads are gone, and OpenMP would wait for them. So would torch, so this must not call it."""
    global _parallel
    _parallel = 0
    if "pool" in vars(_local):
        del _local.pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def temporary(size: int) -> Buffer:
    """Memory that is the caller's until this thread asks again."""
    return _local.temporary if size <= FIRST_WORKSPACE else Buffer.of(size)


def team() -> tuple[int, int, int, int]:
    """The fields of `layout.Team`."""
    workspace = _local.workspace
    return _parallel, torch.get_num_threads(), workspace.address, workspace.size


def run(program: Program, fields: tuple[int, ...]) -> None:
    """Run a job, given every field after its `Team`."""
    workspace, threads = _local.workspace, torch.get_num_threads()
    while True:
        job = array("q", (_parallel, threads, workspace.address, workspace.size, *fields))
        result = program.start(job.buffer_info()[0], program.worker)
        if result == DONE:
            return
        if result == PLANNED:
            return _run_without_openmp(_Worker(program.worker), workspace.address, threads)
        if result == BAD_OFFSETS:
            raise ValueError("grouping.offsets must start at 0, never fall, and end within the rows")
        workspace = Buffer.of(result * 5 // 4)
        if result <= KEPT_PER_THREAD * threads:
            _local.workspace = workspace


def _run_without_openmp(worker: Callable[[int], None], workspace: int, threads: int) -> None:
    pool = _local.pool
    try:
        others = [pool.submit(worker, workspace) for _ in range(threads - 1)]
        worker(workspace)
        for other in others:
            other.result()
    except BaseException:
        # The workers hold only addresses, so no tensor may be freed before the last of them stops.
        while True:
            with suppress(KeyboardInterrupt):
                pool.shutdown()
                break
        del _local.pool
        raise
