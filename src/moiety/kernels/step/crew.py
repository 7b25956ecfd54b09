"""Threads that stay for a whole step. Starting OpenMP's team for each product would take a tenth of the time.

The first to arrive leads. The others join whichever job is open, and the leader waits only for those that did, so a
thread that is late, or that never starts, holds up nobody.
"""

from typing import NamedTuple

from moiety.kernels.cpu.intrinsics import add_in_order, call, jit, load_in_order, pause, viewer
from moiety.kernels.cpu.layout import LINE


class Crew(NamedTuple):
    """It lies just before the workspace."""

    round: int  # odd while a job is open, and negative once the step is over
    worker: int


as_crew = viewer(Crew)
CREW_BYTES = 4 * LINE
_WORKING = 2 * LINE  # how many threads are in a job, on a line of its own


def dispatch(worker: int, workspace: int, threads: int, flags: int) -> None:
    """Stands in for GOMP_parallel."""
    crew = workspace - CREW_BYTES
    as_crew(crew).worker = worker
    add_in_order(crew, 1)
    call(worker, (workspace,))
    add_in_order(crew, 1)
    while load_in_order(crew + _WORKING):
        pause()


@jit
def follow(crew: int) -> None:
    joined = 0
    while True:
        now = load_in_order(crew)
        if now < 0:
            return
        if now % 2 and now != joined:
            joined = now
            add_in_order(crew + _WORKING, 1)
            if load_in_order(crew) == now:
                call(as_crew(crew).worker, (crew + CREW_BYTES,))
            add_in_order(crew + _WORKING, -1)
        else:
            pause()


@jit
def dismiss(crew: int) -> None:
    add_in_order(crew, -(1 << 62))
