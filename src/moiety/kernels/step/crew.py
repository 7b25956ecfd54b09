"""Threads that stay for a whole step. Starting OpenMP's team for each product would take a tenth of the time.

The first to arrive leads. The others join whichever job is open, and the leader waits only for those that did, so a
thread that is late, or that never starts, holds up nobody.
"""

import ctypes
import os
from typing import NamedTuple

from moiety.kernels.cpu.intrinsics import add_in_order, call, jit, load_in_order, pause, viewer
from moiety.kernels.cpu.layout import LINE


class Crew(NamedTuple):
    """It lies just before the workspace."""

    round: int  # odd while a job is open, and negative once the step is over
    worker: int
    give_way: int  # the address of `sched_yield`, or 0


as_crew = viewer(Crew)
CREW_BYTES = 4 * LINE
_WORKING = 2 * LINE  # how many threads are in a job, on a line of its own
_PATIENCE = 2048  # pauses; longer than the gap between two jobs


def find_give_way() -> int:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0 if os.name == "posix" else 0


@jit
def _wait(crew: int, waited: int) -> int:
    """With more threads than cores, the one that is waited for may need this core."""
    if waited > _PATIENCE and as_crew(crew).give_way:
        call(as_crew(crew).give_way, (0,))
    else:
        pause()
    return waited + 1


def dispatch(worker: int, workspace: int, threads: int, flags: int) -> None:
    """Stands in for GOMP_parallel."""
    crew = workspace - CREW_BYTES
    as_crew(crew).worker = worker
    add_in_order(crew, 1)
    call(worker, (workspace,))
    add_in_order(crew, 1)
    waited = 0
    while load_in_order(crew + _WORKING):
        waited = _wait(crew, waited)


@jit
def follow(crew: int) -> None:
    joined = waited = 0
    while True:
        now = load_in_order(crew)
        if now < 0:
            return
        if now % 2 and now != joined:
            joined, waited = now, 0
            add_in_order(crew + _WORKING, 1)
            if load_in_order(crew) == now:
                call(as_crew(crew).worker, (crew + CREW_BYTES,))
            add_in_order(crew + _WORKING, -1)
        else:
            waited = _wait(crew, waited)


@jit
def dismiss(crew: int) -> None:
    add_in_order(crew, -(1 << 62))
