"""Memory for large results. Faulting in fresh pages can cost more than the arithmetic, so blocks are used again.

An idle block is marked as free: the system takes its pages back, without swapping, as soon as it needs them.
"""

import math
import mmap
import os
import threading
import weakref
from contextlib import suppress

import psutil
import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
LARGE = 2 * HUGE_PAGE
HELD = 32 << 20  # this much may lie idle unmarked, because marking takes a share of a small layer's time
_CPU = torch.device("cpu")


class _Blocks:
    """Holds little more than was once in use at the same time, and never leaves an eighth of all memory idle."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the collector may hand a block back in the middle of `take`
        self.idle: list[mmap.mmap] = []
        self.used = self.peak = 0
        self.most_idle = psutil.virtual_memory().total // 8

    def take(self, size: int, fresh: bool) -> memoryview:
        size = -(-size // HUGE_PAGE) * HUGE_PAGE
        with self.lock:
            fitting = [block for block in self.idle if size <= len(block) <= size * 1.25 and not fresh]
            if fitting:
                block = min(reversed(fitting), key=len)
                self.idle.remove(block)
            else:
                block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
                _advise(block, "MADV_HUGEPAGE")
            self.used += len(block)
            self.peak = max(self.peak, self.used)
            self._trim()
        view = memoryview(block)
        weakref.finalize(view, self._give_back, block, not fresh).atexit = False
        return view

    def _give_back(self, block: mmap.mmap, keep: bool) -> None:
        with self.lock:
            self.used -= len(block)
            if keep and (sum(map(len, self.idle)) + len(block) <= HELD or _advise(block, "MADV_FREE")):
                self.idle.append(block)
                self._trim()

    def _trim(self) -> None:
        while self.idle and sum(map(len, self.idle)) > min(self.most_idle, self.peak * 1.25 - self.used):
            self.idle.pop(0)


def _advise(block: mmap.mmap, advice: str) -> bool:
    with suppress(AttributeError, OSError):  # not every system knows it
        block.madvise(getattr(mmap, advice))
        return True
    return False


_blocks = _Blocks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_blocks, "lock", threading.RLock()))


def allocate(shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    """A contiguous tensor. A large zeroed one comes from the system untouched, so zeros that stay zero are free."""
    count = math.prod(shape)
    if count * dtype.itemsize < LARGE:
        return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=_CPU)
    return torch.frombuffer(_blocks.take(count * dtype.itemsize, zeroed), dtype=dtype, count=count).resize_(shape)
