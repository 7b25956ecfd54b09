"""One block of frozen weights times the staged rows: as integers, or expanded and then as any other block."""

from typing import Any

from moiety.kernels.cpu.blocks import aim, as_cursor, dot_block, runs_along, strips, tile_block
from moiety.kernels.cpu.expansion import INTEGER_ROWS
from moiety.kernels.cpu.integers import TILE_PREFETCHES
from moiety.kernels.cpu.intrinsics import call, ceil_div, clear, copy, int64s, jit, padded, round_up, viewer
from moiety.kernels.cpu.layout import DIRECT, DOT, DOT_COLUMNS, LINE, TILE_ROWS, Decoders, Matrices
from moiety.kernels.encodings import INT4, MXFP4_BLOCK, PANEL, RUN, SCALE_BYTES

as_decoders, as_matrices = viewer(Decoders), viewer(Matrices)

STREAM_AHEAD = 4096  # bytes between a streaming kernel and its prefetches
_RECORD_BYTES = 4 * LINE  # an expanded block follows the `Matrices` that describes it


@jit
def rounded_offset(frozen: Any, inputs: int) -> int:
    """In a staged row."""
    decoders, group = as_decoders(frozen.decoders), frozen.block_columns
    return ceil_div(inputs, group) * (group // RUN * decoders.staged_run + 8)


@jit
def _group_bytes(frozen: Any) -> int:
    return SCALE_BYTES + frozen.block_columns // RUN * as_decoders(frozen.decoders).run_bytes


@jit
def integer_offset(frozen: Any, column: int, depth: int) -> int:
    return column // PANEL * frozen.row_bytes + depth // frozen.block_columns * _group_bytes(frozen)


@jit
def round_row(frozen: Any, kernels: Any, source: int, width: int, rows: int, target: int, edge: int) -> None:
    """One of `rows` that will be multiplied together."""
    decoders, group, size = as_decoders(frozen.decoders), frozen.block_columns, kernels.row_size
    function, whole, streams = decoders.round_row, width // group, int(rows <= decoders.stream_limit)
    call(function, (source, whole, group, target, streams))
    if whole * group < width:
        clear(edge, group * size)
        copy(edge, source + whole * group * size, (width - whole * group) * size)
        call(function, (edge, 1, group, target + rounded_offset(frozen, whole * group), streams))


@jit
def integer_block(frozen: Any, operands: Any, block: Any, following: Any, resume: int, buffers: Any) -> None:
    (source, columns, inner), (start, row_stride, rows, sums, sums_stride) = block, operands
    decoders, (cursor, packed, _) = as_decoders(frozen.decoders), buffers
    panels, groups, runs = ceil_div(columns, PANEL), ceil_div(inner, frozen.block_columns), frozen.block_columns // RUN
    size, streams = panels * groups * _group_bytes(frozen), rows <= decoders.stream_limit
    table = decoders.stream if streams else decoders.tile
    prefetches = decoders.run_bytes // LINE + 1 if streams else TILE_PREFETCHES
    passes = ceil_div(rows, TILE_ROWS) * panels * groups * runs
    if rows <= TILE_ROWS:
        # A fixed distance ahead, and from the end of this block on into the next.
        aim(cursor, source, 1, size, size, passes, prefetches)
        ahead = as_cursor(cursor)
        ahead.position += min(STREAM_AHEAD, size)
        ahead.stride = following[0] - source if following[0] else size
    else:
        next_size = ceil_div(following[1], PANEL) * ceil_div(following[2], frozen.block_columns) * _group_bytes(frozen)
        aim(cursor, following[0], 1, next_size, next_size, passes, prefetches)
    if decoders.encoding == INT4 and not streams:
        call(decoders.unpack, (source, panels * groups, runs, packed, cursor))
        source = packed
    strips(
        table, TILE_ROWS, rows, start, row_stride, (source, panels, groups, runs), sums, sums_stride, (resume, cursor)
    )


@jit
def _columns_at_once(frozen: Any, form: int, columns: int) -> int:
    """The dot form uses each number once, so it takes them while they are in L1."""
    return columns if form != DOT else INTEGER_ROWS if as_decoders(frozen.decoders).run_bytes else DOT_COLUMNS


@jit
def _row_stride(kernels: Any, numbers: int) -> int:
    return padded((round_up(numbers, MXFP4_BLOCK) + MXFP4_BLOCK) * kernels.weight_size)


@jit
def expanded_bytes(weights: Any, kernels: Any, form: int, columns: int, inner: int) -> int:
    columns = _columns_at_once(weights.frozen, form, columns)
    stored_rows, numbers = (columns, inner) if runs_along(weights, kernels) else (inner, columns)
    return _RECORD_BYTES + (stored_rows + 2 * INTEGER_ROWS) * _row_stride(kernels, numbers)


@jit
def expand(weights: Any, expert: int, rows: Any, inputs: Any, target: int, stride: int) -> int:
    """Stored rows and inputs, each from the first to a stop. Returns where the first row lies."""
    frozen, (first_row, stop_row) = weights.frozen, rows
    decoders = as_decoders(frozen.decoders)
    if decoders.run_bytes:
        for row in range(first_row - first_row % INTEGER_ROWS, stop_row, INTEGER_ROWS):
            panel = int64s(weights.table)[expert] + row // PANEL * frozen.row_bytes
            out = target + (row - first_row + first_row % INTEGER_ROWS) * stride
            call(decoders.expand, (panel, row % PANEL, frozen.block_columns, inputs[0], inputs[1], out, stride))
        return target + first_row % INTEGER_ROWS * stride
    for row in range(first_row, stop_row):
        entry, own = expert * frozen.pieces + row // frozen.piece_rows, row % frozen.piece_rows
        values = int64s(weights.table)[entry] + own * frozen.row_bytes
        scales = int64s(frozen.scales)[entry] + own // frozen.block_rows * frozen.scale_row_bytes
        out = target + (row - first_row) * stride
        call(decoders.expand, (values, scales, frozen.block_columns, inputs[0], inputs[1], out))
    return target


@jit
def expanded_block(
    weights: Any, kernels: Any, operands: Any, corner: Any, block: Any, form: int, buffers: Any, room: int
) -> None:
    (expert, first, depth), (_, columns, inner), (start, row_stride, rows, sums, sums_stride) = corner, block, operands
    along, plain, step = (
        runs_along(weights, kernels),
        as_matrices(room),
        _columns_at_once(weights.frozen, form, columns),
    )
    stride = _row_stride(kernels, inner if along else columns)
    plain.out_stride, plain.in_stride = (stride, kernels.weight_size) if along else (kernels.weight_size, stride)
    for column in range(0, columns, step):
        count = min(step, columns - column)
        outputs, inputs = (first + column, first + column + count), (depth, depth + inner)
        stored_rows, (low, high) = (outputs, inputs) if along else (inputs, outputs)
        # Runs and blocks are expanded whole, and the up half of a transposed weight may start inside one.
        lead = low % MXFP4_BLOCK
        expanded = expand(weights, expert, stored_rows, (low - lead, high), room + _RECORD_BYTES, stride)
        part = (expanded + lead * kernels.weight_size, count, inner)
        own = (start, row_stride, rows, sums + 4 * column, sums_stride)
        if form == DOT:
            dot_block(plain, kernels, own, part, 0, depth, buffers[0])
        else:
            tile_block(plain, kernels, own, part, (0, 1, 1), form == DIRECT, depth, buffers)
