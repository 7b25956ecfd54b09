"""Cuts work into tasks and runs them on a team of threads. No cut changes the order of any sum."""

from typing import Any

from moiety.kernels.cpu.intrinsics import call, ceil_div, int64s, jit, round_up, take_ticket, viewer
from moiety.kernels.cpu.layout import DONE, GRANULE, PAGE, PLANNED, Kernels, Piece, Schedule, Task

as_kernels, as_piece, as_schedule, as_task = map(viewer, (Kernels, Piece, Schedule, Task))
PIECE_BYTES, TASK_BYTES, SCHEDULE_BYTES = (8 * len(record._fields) for record in (Piece, Task, Schedule))

SMALLEST_TASK = 400_000  # costs are in multiplications


@jit
def rows_of(groups: Any, expert: int) -> tuple[int, int]:
    if groups.offsets == 0:
        return 0, groups.rows
    return int64s(groups.offsets)[expert], int64s(groups.offsets)[expert + 1]


@jit
def row_address(matrix: Any, row: int) -> int:
    return matrix.address + matrix.stride * (int64s(matrix.tokens)[row] if matrix.tokens else row)


@jit
def offsets_are_valid(groups: Any) -> bool:
    reached = 0
    for expert in range(groups.experts):
        start, stop = rows_of(groups, expert)
        if start != reached or stop < start:
            return False
        reached = stop
    return reached <= groups.rows


@jit
def begin(team: Any, job: int) -> Any:
    """An empty schedule, with the first eighth of the workspace for its lists."""
    schedule = as_schedule(team.workspace)
    schedule.next_task = schedule.next_thread = schedule.task_count = schedule.piece_count = 0
    schedule.job = job
    schedule.capacity = (team.workspace_bytes // 8 - SCHEDULE_BYTES) // (TASK_BYTES + PIECE_BYTES)
    schedule.tasks = team.workspace + SCHEDULE_BYTES
    schedule.pieces = schedule.tasks + schedule.capacity * TASK_BYTES
    schedule.scratch = round_up(team.workspace + team.workspace_bytes // 8, PAGE)
    return schedule


@jit
def piece_at(schedule: Any, index: int) -> Any:
    """Past the capacity, entries overwrite the last one; `launch` then asks for more room."""
    return as_piece(schedule.pieces + min(index, schedule.capacity - 1) * PIECE_BYTES)


@jit
def task_at(schedule: Any, index: int) -> Any:
    return as_task(schedule.tasks + min(index, schedule.capacity - 1) * TASK_BYTES)


@jit
def add_piece(schedule: Any, expert: int, first_row: int, rows: int, first: int, stop: int, expert_rows: int) -> None:
    piece = piece_at(schedule, schedule.piece_count)
    piece.expert, piece.first_row, piece.rows = expert, first_row, rows
    piece.first_column, piece.stop_column, piece.expert_rows = first, stop, expert_rows
    schedule.piece_count += 1


@jit
def close_task(schedule: Any) -> Any:
    """Make a task of the pieces added since the last one."""
    first = task_at(schedule, schedule.task_count - 1).stop_piece if schedule.task_count else 0
    task = task_at(schedule, schedule.task_count)
    task.first_piece, task.stop_piece = first, schedule.piece_count
    schedule.task_count += 1
    return task


@jit
def fill_task(
    budget: int, remaining: int, threads: int, smallest: int, column_cost: int, columns: int
) -> tuple[int, int]:
    """How many of `columns` the open task takes, and the budget that it has left.

    Tasks shrink with the work that remains, so that threads finish together whatever their speeds.
    """
    if budget <= 0:
        budget = max(remaining // (2 * threads), smallest, SMALLEST_TASK) if threads > 1 else remaining
    taken = min(columns, round_up(ceil_div(budget, column_cost), GRANULE))
    return taken, budget - taken * column_cost


@jit
def launch(team: Any, worker: int) -> int:
    """Run the schedule, or return the size of workspace that it needs."""
    schedule = as_schedule(team.workspace)
    threads = team.threads if schedule.task_count > 1 else 1
    schedule.scratch_bytes = round_up(schedule.scratch_bytes, PAGE)
    entries = max(schedule.task_count, schedule.piece_count) + 1
    lists = 8 * (SCHEDULE_BYTES + entries * (TASK_BYTES + PIECE_BYTES))
    needed = max(lists, (threads * schedule.scratch_bytes + 2 * PAGE) * 8 // 7)
    if needed > team.workspace_bytes:
        return needed
    return start_workers(team, threads, worker)


@jit
def start_workers(team: Any, threads: int, worker: int) -> int:
    """Run a planned job, or leave that to the caller if it needs threads and there is no OpenMP."""
    if threads > 1 and not team.parallel:
        return PLANNED
    if threads > 1:
        call(team.parallel, (worker, team.workspace, threads, 0))
    else:
        call(worker, (team.workspace,))
    return DONE


@jit
def claim_scratch(workspace: int) -> int:
    schedule = as_schedule(workspace)
    return schedule.scratch + take_ticket(workspace + 8) * schedule.scratch_bytes
