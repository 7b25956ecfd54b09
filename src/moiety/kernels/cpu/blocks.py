"""One block of weights times the staged rows, in each of the three forms."""

from typing import Any

from moiety.kernels.cpu.intrinsics import (
    call,
    ceil_div,
    clear,
    copy,
    even_cut,
    int16s,
    int32s,
    int64s,
    jit,
    padded,
    round_up,
    viewer,
)
from moiety.kernels.cpu.layout import (
    AS_INTEGERS,
    DIRECT,
    DOT,
    DOT_COLUMNS,
    GRANULE,
    LINE,
    PACKED,
    PREFETCHES,
    TILE_ROWS,
    Cursor,
)

as_cursor = viewer(Cursor)

INNER_GRANULE = 32  # numbers in a whole vector, for every instruction set and dtype
DIRECT_INNER = 64  # rows of the stored weights that stream at once
WIDEST = 4096  # columns of a block
EDGE_BYTES = 32 * WIDEST
PACKED_BYTES = 4 * WIDEST * (DIRECT_INNER + 4)  # a ragged block of the direct form is the largest that gets packed


@jit
def runs_along(weights: Any, kernels: Any) -> bool:
    """Whether memory holds [out, in]. Any other strides are read as [in, out]."""
    return weights.in_stride == kernels.weight_size


@jit
def form_of(weights: Any, kernels: Any, inner: int, piece: Any) -> int:
    rows = piece.expert_rows
    if runs_along(weights, kernels):
        return DOT if rows <= kernels.dot_limit and inner >= kernels.lanes * kernels.depth else PACKED
    return DIRECT if rows <= kernels.direct_limit and weights.out_stride == kernels.weight_size else PACKED


@jit
def block_shape(weights: Any, kernels: Any, inner: int, piece: Any) -> tuple[int, int]:
    """(columns, inner). Blocks are long in the direction in which the weights are stored."""
    columns, form = piece.stop_column - piece.first_column, form_of(weights, kernels, inner, piece)
    if weights.frozen.reading == AS_INTEGERS:
        # Either way a block is one run of memory: whole panels, or a part of one.
        if piece.rows <= TILE_ROWS:
            return even_cut(columns, 1024, GRANULE), inner
        length = even_cut(inner, kernels.block_bytes // GRANULE, weights.frozen.block_columns)
        return even_cut(columns, min(kernels.block_bytes // length // GRANULE * GRANULE, 1024), GRANULE), length
    if form == DOT:
        # Long runs of weights stream best, but the more rows there are, the less of each stays in L1.
        longest = inner if piece.expert_rows <= 4 else (1024 if piece.expert_rows <= 10 else 512) * kernels.depth
        return even_cut(columns, 256, GRANULE), even_cut(inner, longest, INNER_GRANULE)
    if form == DIRECT:
        return even_cut(columns, max(WIDEST // piece.rows, 1024), GRANULE), DIRECT_INNER
    numbers = kernels.block_bytes // 4 * kernels.depth
    narrowest = GRANULE if runs_along(weights, kernels) else 4 * GRANULE
    length = even_cut(inner, numbers // narrowest, INNER_GRANULE)
    return even_cut(columns, min(numbers // length // GRANULE * GRANULE, 1024), GRANULE), length


@jit
def aim(
    cursor_address: int, address: int, runs: int, run_bytes: int, stride: int, passes: int, prefetches: int
) -> None:
    """Spread the fetching of `runs` runs of memory over `passes` passes of the kernels' loops."""
    cursor = as_cursor(cursor_address)
    if stride == run_bytes:
        runs, run_bytes = 1, runs * run_bytes
    elif (address | stride) % LINE:
        run_bytes += LINE - 1
    cursor.position, cursor.row_end = address, address + run_bytes
    cursor.row_bytes, cursor.stride = run_bytes, stride if runs > 1 else run_bytes
    cursor.step = min(ceil_div(run_bytes, max(passes // runs, 1) * prefetches), LINE) if address else 0


@jit
def strips(
    table: int, most: int, rows: int, start: int, row_stride: int, middle: Any, sums: int, sums_stride: int, last: Any
) -> None:
    """Run a kernel over rows, in strips of near-equal height: a strip of one row would leave the registers idle."""
    left = ceil_div(rows, most)
    while left:
        height = most if rows == left * most else ceil_div(rows, left)
        call(int64s(table)[height], (start, row_stride) + middle + (sums, sums_stride) + last)  # noqa: RUF005
        start, sums, rows, left = start + height * row_stride, sums + height * sums_stride, rows - height, left - 1


@jit
def dot_block(weights: Any, kernels: Any, operands: Any, block: Any, following: int, resume: int, cursor: int) -> None:
    source, columns, inner = block
    start, row_stride, rows, sums, sums_stride = operands
    run_bytes, stride = inner * kernels.weight_size, weights.out_stride
    # These columns stay in L1 while each strip of rows passes over them.
    width = round_up(ceil_div(kernels.block_bytes // 8, run_bytes), DOT_COLUMNS)
    passes = ceil_div(rows, kernels.dot_rows) * (width // DOT_COLUMNS) * (inner // (kernels.lanes * kernels.depth))
    for column in range(0, columns, width):
        ahead = source + (column + width) * stride if column + width < columns else following
        aim(cursor, ahead, width, run_bytes, stride, passes, kernels.dot_prefetches)
        middle = (source + column * stride, stride, inner, min(width, columns - column))
        strips(
            kernels.dot,
            kernels.dot_rows,
            rows,
            start,
            row_stride,
            middle,
            sums + 4 * column,
            sums_stride,
            (resume, cursor),
        )


@jit
def tile_block(
    weights: Any, kernels: Any, operands: Any, block: Any, following: Any, direct: bool, resume: int, buffers: Any
) -> None:
    source, columns, inner = block
    start, row_stride, rows, sums, sums_stride = operands
    cursor, packed, edge = buffers
    steps, panels = ceil_div(inner, kernels.depth), ceil_div(columns, kernels.panel)
    if direct and columns % kernels.panel == 0 and inner % kernels.depth == 0:
        table, prefetches, middle = (
            kernels.direct,
            kernels.direct_prefetches,
            (source, weights.in_stride, steps, panels),
        )
    else:
        panel_stride = padded(round_up(inner, INNER_GRANULE) // kernels.depth * kernels.panel * 4)
        if runs_along(weights, kernels):
            _pack_along(weights, kernels, source, columns, inner, packed, panel_stride, edge)
        else:
            for step in range(steps):
                first = source + step * kernels.depth * weights.in_stride
                second = first + weights.in_stride if (step + 1) * kernels.depth <= inner else 0
                target = packed + step * kernels.panel * 4
                pair, layout = (first, second), (columns, kernels.weight_size, weights.out_stride)
                pack_step(kernels, kernels.pack_across, pair, layout, target, panel_stride, edge)
        table, prefetches, middle = kernels.tile, PREFETCHES, (packed, panel_stride, steps, panels)

    address, next_columns, next_inner = following
    passes = ceil_div(rows, TILE_ROWS) * panels * (steps // kernels.unroll)
    if runs_along(weights, kernels):
        aim(cursor, address, next_columns, next_inner * kernels.weight_size, weights.out_stride, passes, prefetches)
    else:
        aim(cursor, address, next_inner, next_columns * kernels.weight_size, weights.in_stride, passes, prefetches)
    strips(table, TILE_ROWS, rows, start, row_stride, middle, sums, sums_stride, (resume, cursor))


@jit
def pack_step(kernels: Any, pack: int, pair: Any, layout: Any, target: int, panel_stride: int, edge: int) -> None:
    """One step of every panel, from a pair of rows. A second row at address 0 counts as zeros."""
    (first, second), (columns, size, stride) = pair, layout
    whole = columns // kernels.panel if stride == size and second else 0
    if whole:
        call(pack, (first, second, whole, target, panel_stride))
    # Vector loads must not pass the end of a row, so whatever is not a whole panel goes through a buffer.
    done = whole * kernels.panel
    if done < columns:
        panels = ceil_div(columns - done, kernels.panel)
        run_bytes = panels * kernels.panel * size
        clear(edge, 2 * run_bytes)
        _collect(edge, first + done * stride, columns - done, size, stride)
        if second and kernels.depth == 2:
            _collect(edge + run_bytes, second + done * stride, columns - done, size, stride)
        call(pack, (edge, edge + run_bytes, panels, target + whole * panel_stride, panel_stride))


@jit
def _collect(target: int, source: int, count: int, size: int, stride: int) -> None:
    if stride == size:
        copy(target, source, count * size)
        return
    for index in range(count):
        if size == 2:
            int16s(target)[index] = int16s(source + index * stride)[0]
        else:
            int32s(target)[index] = int32s(source + index * stride)[0]


@jit
def _pack_along(
    weights: Any, kernels: Any, source: int, columns: int, inner: int, packed: int, panel_stride: int, edge: int
) -> None:
    size, stride = kernels.weight_size, weights.out_stride
    run_bytes = round_up(inner, INNER_GRANULE) * size
    for column in range(0, columns, kernels.lanes):
        target = packed + column // kernels.panel * panel_stride + column % kernels.panel * 4
        if inner % INNER_GRANULE == 0 and column + kernels.lanes <= columns:
            call(kernels.pack_along, (source + column * stride, stride, run_bytes, target))
        else:
            clear(edge, kernels.lanes * run_bytes)
            for row in range(min(kernels.lanes, columns - column)):
                copy(edge + row * run_bytes, source + (column + row) * stride, inner * size)
            call(kernels.pack_along, (edge, run_bytes, run_bytes, target))
