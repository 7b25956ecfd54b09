"""The weights' gradient: `left.T @ right` over each expert's rows. Each element of the result is written once."""

from typing import Any

from moiety.kernels.cpu.blocks import EDGE_BYTES, aim, pack_step, strips
from moiety.kernels.cpu.intrinsics import call, ceil_div, clear, even_cut, jit, padded, take_ticket, viewer
from moiety.kernels.cpu.layout import BAD_OFFSETS, GRANULE, LINE, PREFETCHES, TILE_ROWS, OuterJob
from moiety.kernels.cpu.schedule import (
    add_piece,
    as_kernels,
    as_schedule,
    begin,
    claim_scratch,
    close_task,
    fill_task,
    launch,
    offsets_are_valid,
    piece_at,
    row_address,
    rows_of,
    task_at,
)

as_job = viewer(OuterJob)

MOST_STEPS = 256  # packed at once
SIDE = 1024  # of the square of the result that is summed at once
WRITE_COST = 48  # writing to fresh memory takes as long as this many rows


def start_outer(address: int, worker: int) -> int:
    job = as_job(address)
    if not offsets_are_valid(job.groups):
        return BAD_OFFSETS
    kernels, schedule, height = as_kernels(job.kernels), begin(job.team, address), job.left.width
    remaining = budget = most_rows = 0
    for expert in range(job.groups.experts):
        start, stop = rows_of(job.groups, expert)
        if stop > start or not job.zeroed:
            remaining += (stop - start + WRITE_COST) * height * job.right.width
        most_rows = max(most_rows, stop - start)
    # Each piece packs all of `right` again, which takes this many of its columns to pay for.
    smallest = min(256 * (job.groups.rows // job.groups.experts) * job.right.width, remaining // job.team.threads)
    for expert in range(job.groups.experts):
        start, stop = rows_of(job.groups, expert)
        column, column_cost = (
            0 if stop > start or not job.zeroed else height,
            (stop - start + WRITE_COST) * job.right.width,
        )
        while column < height:
            taken, budget = fill_task(
                budget, remaining, job.team.threads, smallest, column_cost, min(height - column, SIDE)
            )
            add_piece(schedule, expert, start, stop - start, column, column + taken, stop - start)
            column, remaining = column + taken, remaining - taken * column_cost
            if budget <= 0:
                close_task(schedule)
    if budget > 0:
        close_task(schedule)

    packed_bytes = 4 * SIDE * MOST_STEPS + SIDE * LINE
    schedule.edge = LINE
    schedule.rows = schedule.edge + EDGE_BYTES
    schedule.packed = schedule.rows + packed_bytes
    schedule.sums = schedule.packed + packed_bytes
    schedule.scratch_bytes = schedule.sums + padded(4 * SIDE) * (
        SIDE if most_rows > MOST_STEPS * kernels.depth else GRANULE
    )
    return launch(job.team, worker)


def work_on_outer(workspace: int) -> None:
    schedule, scratch = as_schedule(workspace), claim_scratch(workspace)
    job = as_job(schedule.job)
    kernels = as_kernels(job.kernels)
    while True:
        ticket = take_ticket(workspace)
        if ticket >= schedule.task_count:
            return
        task = task_at(schedule, ticket)
        for index in range(task.first_piece, task.stop_piece):
            _run_piece(job, kernels, schedule, scratch, piece_at(schedule, index))


@jit
def _run_piece(job: Any, kernels: Any, schedule: Any, scratch: int, piece: Any) -> None:
    size, panel, total = kernels.weight_size, kernels.panel, job.right.width
    height, stop = piece.stop_column - piece.first_column, piece.first_row + piece.rows
    out = job.out + (piece.expert * job.left.width + piece.first_column) * total * size
    if piece.rows == 0:
        clear(out, height * total * size)
        return
    left, right, edge = scratch + schedule.rows, scratch + schedule.packed, scratch + schedule.edge
    length, width = even_cut(piece.rows, MOST_STEPS * kernels.depth, 2), even_cut(total, SIDE, GRANULE)
    at_once, sums_stride = length >= piece.rows, padded(4 * width)
    for first in range(0, total, width):
        columns = min(width, total - first)
        for row in range(piece.first_row, stop, length):
            rows = min(length, stop - row)
            steps = ceil_div(rows, kernels.depth)
            stride = padded(steps * panel * 4)
            if first == 0 or not at_once:
                _pack(kernels, job.left, row, rows, piece.first_column, height, left, stride, edge)
            _pack(kernels, job.right, row, rows, first, columns, right, stride, edge)
            cached = even_cut(columns, 2 * kernels.block_bytes // (4 * steps), GRANULE)  # stays in L2
            for column in range(0, columns, cached):
                count = min(cached, columns - column)
                middle = (right + column // panel * stride, stride, steps, ceil_div(count, panel))
                for top in range(0, height, panel):
                    tall, last = min(panel, height - top), (row - piece.first_row, scratch)
                    sums = scratch + schedule.sums + (0 if at_once else top * sums_stride + 4 * column)
                    # Both operands are in the cache. What has to be fetched is the memory that takes the result.
                    target = out + (top * total + first + column) * size if row + rows == stop else 0
                    passes = ceil_div(tall, TILE_ROWS) * middle[3] * (steps // kernels.unroll)
                    aim(scratch, target, tall, count * size, total * size, passes, PREFETCHES)
                    strips(
                        kernels.outer, TILE_ROWS, tall, left + top // panel * stride, 4, middle, sums, sums_stride, last
                    )
                    if target:
                        for line in range(tall):
                            call(kernels.store_weight, (sums + line * sums_stride, count, target + line * total * size))


@jit
def _pack(
    kernels: Any, matrix: Any, row: int, rows: int, column: int, columns: int, target: int, stride: int, edge: int
) -> None:
    size, depth = kernels.row_size, kernels.depth
    for index in range(0, rows, depth):
        first = row_address(matrix, row + index) + column * size
        second = row_address(matrix, row + index + depth - 1) + column * size if index + depth <= rows else 0
        step = target + index // depth * kernels.panel * 4
        pack_step(kernels, kernels.pack_rows, (first, second), (columns, size, size), step, stride, edge)
