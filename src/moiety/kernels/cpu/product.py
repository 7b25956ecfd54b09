"""The grouped product: gather the rows, multiply block by block, and finish each block in the cache."""

from typing import Any

from moiety.kernels.cpu.blocks import EDGE_BYTES, block_shape, choose_form, dot_block, tile_block
from moiety.kernels.cpu.intrinsics import (
    call,
    ceil_div,
    clear,
    even_cut,
    float32s,
    int64s,
    jit,
    padded,
    round_up,
    take_ticket,
    viewer,
)
from moiety.kernels.cpu.layout import (
    ACTIVATE,
    BAD_OFFSETS,
    COMBINE,
    DIRECT,
    DOT,
    GRANULE,
    LINE,
    STORE,
    ProductJob,
)
from moiety.kernels.cpu.schedule import (
    FETCH_COST,
    SMALLEST_TASK,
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

as_job = viewer(ProductJob)

MOST_ROWS = int(__import__("os").environ.get("MR", 288))  # of a piece: enough to pay for packing its weights
TOTALS_BYTES = 4 << 20  # of a COMBINE task
ONE = 56  # a thread's scratch memory starts with its cursor, and then the number 1


@jit
def start_product(address: int, worker: int) -> int:
    job = as_job(address)
    if not offsets_are_valid(job.groups):
        return BAD_OFFSETS
    kernels, schedule = as_kernels(job.kernels), begin(job.team, address)
    if job.epilogue.mode == COMBINE:
        _plan_by_output(job, kernels, schedule)
    else:
        _plan_by_expert(job, kernels, schedule)
    _plan_scratch(job, kernels, schedule)

    spare_rows_of = (
        job.epilogue.out if job.epilogue.mode == STORE else job.epilogue.pre if job.epilogue.mode == ACTIVATE else 0
    )
    if spare_rows_of:
        live, row_bytes = rows_of(job.groups, job.groups.experts - 1)[1], job.weights.columns * kernels.row_size
        clear(spare_rows_of + live * row_bytes, (job.groups.rows - live) * row_bytes)
    return launch(job.team, worker)


@jit
def _halves(job: Any) -> int:
    """With the gate rows first, a block of hidden units needs two blocks of columns."""
    return 2 if job.epilogue.mode == ACTIVATE and job.epilogue.branches == 2 and not job.epilogue.interleaved else 1


@jit
def _cost(job: Any) -> int:
    cost = 0
    for expert in range(job.groups.experts):
        start, stop = rows_of(job.groups, expert)
        cost += stop - start + FETCH_COST * ceil_div(stop - start, MOST_ROWS)
    return cost * job.source.width * job.weights.columns


@jit
def _plan_by_expert(job: Any, kernels: Any, schedule: Any) -> None:
    columns, remaining, budget = job.weights.columns // _halves(job), _cost(job), 0
    for expert in range(job.groups.experts):
        row, stop = rows_of(job.groups, expert)
        form = choose_form(job.weights, kernels, job.source.width, stop - row)
        while row < stop:
            rows, column = even_cut(stop - row, MOST_ROWS, 1), 0
            column_cost = (rows + FETCH_COST) * job.source.width * _halves(job)
            while column < columns:
                taken, budget = fill_task(budget, remaining, job.team.threads, column_cost, columns - column)
                add_piece(schedule, expert, row, rows, column, column + taken, form)
                column, remaining = column + taken, remaining - taken * column_cost
                if budget <= 0 or remaining <= 0:
                    close_task(schedule)
            row += rows


@jit
def _plan_by_output(job: Any, kernels: Any, schedule: Any) -> None:
    """A task owns a rectangle of the output and visits the experts in order: no atomics, and no buffer of all rows."""
    tokens, columns = job.epilogue.token_count, job.weights.columns
    granules = ceil_div(columns, GRANULE)
    threads = job.team.threads if _cost(job) > SMALLEST_TASK else 1
    # Cutting the tokens reads the weights again, and cutting the columns reads the rows again.
    for_memory = ceil_div(4 * tokens * columns, TOTALS_BYTES)
    column_parts = min(round_up(min(for_memory, max(granules // 4, 1)), threads), granules)
    for_threads = min(threads // column_parts, ceil_div(tokens, 16))
    token_parts = max(ceil_div(for_memory, 4 * column_parts), for_threads, 1)
    for token_part in range(token_parts):
        first_token, stop_token = token_part * tokens // token_parts, (token_part + 1) * tokens // token_parts
        for part in range(column_parts):
            first = part * granules // column_parts * GRANULE
            last = min((part + 1) * granules // column_parts * GRANULE, columns)
            for expert in range(job.groups.experts):
                row, stop = rows_of(job.groups, expert)
                form = choose_form(job.weights, kernels, job.source.width, stop - row)
                row = _first_row_from(job.epilogue.tokens, row, stop, first_token)
                stop = _first_row_from(job.epilogue.tokens, row, stop, stop_token)
                while row < stop:
                    rows = even_cut(stop - row, MOST_ROWS, 1)
                    add_piece(schedule, expert, row, rows, first, last, form)
                    row += rows
            task = close_task(schedule)
            task.first_token, task.stop_token, task.first_column, task.stop_column = (
                first_token,
                stop_token,
                first,
                last,
            )


@jit
def _first_row_from(tokens: int, low: int, high: int, token: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if int64s(tokens)[middle] < token else (low, middle)
    return low


@jit
def _staged_stride(job: Any, kernels: Any) -> int:
    return padded(job.source.width * 4 // kernels.depth + 2)


@jit
def _plan_scratch(job: Any, kernels: Any, schedule: Any) -> None:
    most_rows = sums_bytes = totals_bytes = 0
    for index in range(schedule.piece_count):
        piece = piece_at(schedule, index)
        width = block_shape(job.weights, kernels, job.source.width, piece)[0]
        most_rows, sums_bytes = (
            max(most_rows, piece.rows),
            max(sums_bytes, piece.rows * padded(4 * width * _halves(job))),
        )
    if job.epilogue.mode == COMBINE:
        for index in range(schedule.task_count):
            task = task_at(schedule, index)
            size = (task.stop_token - task.first_token) * padded(4 * (task.stop_column - task.first_column))
            totals_bytes = max(totals_bytes, size)
    schedule.edge = LINE
    schedule.packed = schedule.edge + EDGE_BYTES
    schedule.rows = schedule.packed + PACKED_BYTES
    schedule.sums = schedule.rows + most_rows * _staged_stride(job, kernels)
    schedule.totals = schedule.sums + sums_bytes
    schedule.scratch_bytes = schedule.totals + totals_bytes


PACKED_BYTES = 8192 * 32 * 4  # the widest ragged block of the direct form; packed blocks are smaller


@jit
def work_on_product(workspace: int) -> None:
    schedule, scratch = as_schedule(workspace), claim_scratch(workspace)
    job = as_job(schedule.job)
    kernels, combining, totals = as_kernels(job.kernels), job.epilogue.mode == COMBINE, scratch + schedule.totals
    float32s(scratch + ONE)[0] = 1.0
    staged_row, stride = -1, _staged_stride(job, kernels)
    while True:
        ticket = take_ticket(workspace)
        if ticket >= schedule.task_count:
            return
        task = task_at(schedule, ticket)
        totals_stride = padded(4 * (task.stop_column - task.first_column))
        if combining:
            clear(totals, (task.stop_token - task.first_token) * totals_stride)
        for index in range(task.first_piece, task.stop_piece):
            piece = piece_at(schedule, index)
            if piece.first_row != staged_row:
                staged_row = piece.first_row
                for row in range(piece.rows):
                    source = row_address(job.source, staged_row + row)
                    call(kernels.copy_row, (source, job.source.width, scratch + schedule.rows + row * stride))
            _run_piece(job, kernels, schedule, scratch, task, index)
        if combining:
            for token in range(task.first_token, task.stop_token):
                out = job.epilogue.out + (token * job.weights.columns + task.first_column) * kernels.row_size
                row_totals = totals + (token - task.first_token) * totals_stride
                call(kernels.store_row, (row_totals, task.stop_column - task.first_column, out))


@jit
def _weight_address(job: Any, piece: Any, column: int, depth: int) -> int:
    return int64s(job.weights.table)[piece.expert] + column * job.weights.out_stride + depth * job.weights.in_stride


@jit
def _run_piece(job: Any, kernels: Any, schedule: Any, scratch: int, task: Any, index: int) -> None:
    piece, weights, inner, halves = piece_at(schedule, index), job.weights, job.source.width, _halves(job)
    width, length = block_shape(weights, kernels, inner, piece)
    sums, sums_stride, half_columns = scratch + schedule.sums, padded(4 * width * halves), weights.columns // halves
    buffers = (scratch, scratch + schedule.packed, scratch + schedule.edge)
    for column in range(piece.first_column, piece.stop_column, width):
        columns = min(width, piece.stop_column - column)
        for half in range(halves):
            for depth in range(0, inner, length):
                # Each block fetches the one after it: (address, columns, inner).
                if depth + length < inner:
                    address = _weight_address(job, piece, half * half_columns + column, depth + length)
                    following = (address, columns, min(length, inner - depth - length))
                elif half + 1 < halves:
                    following = (_weight_address(job, piece, half_columns + column, 0), columns, min(length, inner))
                elif column + width < piece.stop_column:
                    next_columns = min(width, piece.stop_column - column - width)
                    following = (_weight_address(job, piece, column + width, 0), next_columns, min(length, inner))
                elif index + 1 < task.stop_piece:
                    after = piece_at(schedule, index + 1)
                    next_columns, next_length = block_shape(weights, kernels, inner, after)
                    following = (
                        _weight_address(job, after, after.first_column, 0),
                        next_columns,
                        min(next_length, inner),
                    )
                else:
                    following = (0, 1, 1)

                source = _weight_address(job, piece, half * half_columns + column, depth)
                start = scratch + schedule.rows + depth * 4 // kernels.depth
                operands = (start, _staged_stride(job, kernels), piece.rows, sums + 4 * width * half, sums_stride)
                if piece.form == DOT:
                    dot_block(weights, kernels, operands, source, columns, inner, following[0], scratch)
                else:
                    numbers, direct = min(length, inner - depth), piece.form == DIRECT
                    tile_block(weights, kernels, operands, source, columns, numbers, following, direct, depth, buffers)
        _finish(job, kernels, schedule, scratch, task, piece, column, columns, width)


@jit
def _finish(
    job: Any, kernels: Any, schedule: Any, scratch: int, task: Any, piece: Any, column: int, columns: int, width: int
) -> None:
    epilogue, halves, size, total = job.epilogue, _halves(job), kernels.row_size, job.weights.columns
    unwanted = scratch + schedule.edge  # takes what nobody keeps
    spread = 2 if epilogue.interleaved else 1
    totals_stride, units = padded(4 * (task.stop_column - task.first_column)), total // epilogue.branches
    sums = scratch + schedule.sums
    for row in range(piece.first_row, piece.first_row + piece.rows):
        if job.weights.bias:
            for half in range(halves):
                bias = job.weights.bias + (piece.expert * total + half * units + column) * kernels.weight_size
                call(kernels.add_bias, (sums + 4 * width * half, columns, bias))
        gate = epilogue.gates + 4 * row if epilogue.gates else scratch + ONE
        if epilogue.mode == STORE:
            call(kernels.store_row, (sums, columns, epilogue.out + (row * total + column) * size))
        elif epilogue.mode == COMBINE:
            token = int64s(epilogue.tokens)[row] - task.first_token
            target = scratch + schedule.totals + token * totals_stride + 4 * (column - task.first_column)
            call(kernels.accumulate, (sums, columns, gate, target))
        elif epilogue.mode == ACTIVATE:
            pre, gap = (epilogue.pre + (row * total + column) * size, units * size) if epilogue.pre else (unwanted, 0)
            hidden = epilogue.out + (row * units + column // spread) * size
            call(epilogue.function, (sums, 4 * width, columns // spread, pre, gap, hidden))
        else:
            at = (row * total * epilogue.branches + column * spread) * size
            hidden = epilogue.gated_hidden + (row * total + column) * size if epilogue.gated_hidden else unwanted
            terms = epilogue.gate_terms + 4 * (row * ceil_div(total, GRANULE) + column // GRANULE)
            arguments = (sums, columns, epilogue.pre + at, epilogue.out + at, total * size, gate, hidden, terms)
            call(epilogue.function, arguments)
        sums += padded(4 * width * halves)
