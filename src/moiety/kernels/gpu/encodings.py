"""Decoding a block of a frozen weight in registers. `moiety.kernels.encodings` defines the layouts.

What is packed is loaded in 32-bit words, the least that a card copies asynchronously. A card has time for only about
five instructions while it reads a 4-bit weight, so codes are handled four at once and become floats by moving bytes.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moiety.kernels import encodings
from moiety.kernels.gpu.language import INTERPRETED, narrow

_PANEL, _RUN = tl.constexpr(encodings.PANEL), tl.constexpr(encodings.RUN)
_SCALE_BYTES, _INT4_BASE = tl.constexpr(encodings.SCALE_BYTES), tl.constexpr(encodings.INT4_BASE)
_MXFP4_BLOCK = tl.constexpr(encodings.MXFP4_BLOCK)


@triton.jit
def decoded(
    weight: tl.tuple,
    table: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    layout: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[rows, count]: stored rows from column `first`, with zero where not `live` and past the rows' end.

    `row` and `live` are vectors, and `expert` may be one. Rows come in aligned runs of `layout.adjacent` that share
    an expert and are live together. `count` is a power of two, at least 32, that divides `first`.
    """
    piece = expert * layout.pieces
    if layout.pieces > 1:
        piece, row = piece + row // layout.piece_rows, row % layout.piece_rows
    if table is None:
        to_values, to_scales = piece.to(tl.int64), piece.to(tl.int64)
    else:
        piece = tl.minimum(piece, layout.experts * layout.pieces - 1)
        to_values, to_scales = tl.load(table + piece), tl.load(table + layout.scale_table + piece)
    row = row.to(tl.int64)
    start = to_values * layout.value_stride + tl.zeros_like(row)
    scales = (weight[1] + to_scales * layout.scale_stride + tl.zeros_like(row))[:, None]

    if layout.encoding == "int8" or layout.encoding == "int4":
        block = _integers(weight[0], start, row, live, first, count, layout, dtype)
    elif layout.encoding == "mxfp4":
        block = _mxfp4((weight[0] + start)[:, None], scales, row[:, None], live, first, count, layout, dtype)
    else:
        column, mask = _cells(live, first, count, 1, layout)
        block = tl.load((weight[0] + start + row * layout.inputs)[:, None] + column + first, mask, 0)
        if layout.encoding == "fp8":
            block = _fp8(block, scales, row[:, None], live, first, count, layout)
        if block.dtype != dtype:
            block = narrow(block.to(tl.float32), dtype)
    if layout.stored_inputs != layout.inputs:
        block = tl.where(tl.arange(0, count)[None, :] < layout.inputs - first, block, tl.zeros_like(block))
    return block


@triton.jit
def _cells(
    live: tl.tensor, first: tl.tensor, count: tl.constexpr, size: tl.constexpr, layout: tl.constexpr
) -> tl.tuple:
    """Where each cell of `size` columns begins in the block, and the mask for loading one value a cell."""
    cell = tl.arange(0, count // size)[None, :]
    inside = cell + first // count * (count // size) < (layout.stored_inputs + size - 1) // size
    return cell * size, live[:, None] & (inside | (layout.stored_inputs % count == 0))


@triton.jit
def _spread(cells: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Each column repeated, so that there are `count`."""
    rows: tl.constexpr = cells.shape[0]
    return tl.broadcast_to(cells[:, :, None], (rows, cells.shape[1], count // cells.shape[1])).reshape(rows, count)


@triton.jit
def _bytes_at(base: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The byte at `offset` in the lowest bits, below the rest of its word."""
    shift: tl.constexpr = 2 if base.dtype.element_ty == tl.int32 else 0
    word = tl.load(base + (offset >> shift), mask, 0).to(tl.uint32)
    return word >> ((offset & (1 << shift) - 1) * 8).to(tl.uint32)


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Four of the eight bytes in two words, by the four lowest digits of `selector`. Each must be below 8."""
    low, high, selector = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32), tl.cast(selector, tl.uint32)
    if INTERPRETED:
        both, picked = high.to(tl.uint64) << 32 | low, 0
        for index in tl.static_range(4):
            picked = (both >> (selector >> 4 * index & 15) * 8 & 255).to(tl.uint32) << 8 * index | picked
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    return picked


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scaled_bytes(words: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(byte − 128) · scale, for scales of 8 significant bits, with which no step rounds."""
    # Only its outer bytes are picked. Were it constant, the assembler would spend an instruction on each selector.
    base = _spread(scale.to(tl.uint32, bitcast=True) & 0xFF0000 | 0x47000000, words.shape[1])
    scale, quad = _spread(scale, words.shape[1]), ()
    for index in tl.static_range(4):
        raised = _float(_pick(words, base, 0x7404 + 16 * index))  # 2^15 + byte
        quad += (narrow(raised * scale - scale * (32768 + 128), dtype),)  # type: ignore[assignment]
    return tl.interleave(tl.interleave(quad[0], quad[2]), tl.interleave(quad[1], quad[3]))  # type: ignore[misc]


@triton.jit
def _panel_words(column: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """The words in a panel that the groups' scales and the runs before this column take."""
    run_words: tl.constexpr = 4 * _PANEL if layout.encoding == "int8" else 2 * _PANEL + _PANEL // 4
    return column // layout.block_columns * (_SCALE_BYTES // 4) + column // _RUN * run_words


@triton.jit
def _integers(
    values: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    layout: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    group: tl.constexpr = layout.block_columns
    adjacent: tl.constexpr = layout.adjacent
    panel, place = start + row // _PANEL * _panel_words(layout.stored_inputs, layout), (row % _PANEL).to(tl.int32)
    # The compiler cannot see that neighbouring rows' words are neighbours, to be loaded 16 bytes at a time.
    own = tl.max_contiguous(tl.multiple_of(panel + place, adjacent), adjacent)
    live = tl.max_constancy(live & (row >= 0), adjacent)
    panel, own, place = (values + panel)[:, None], (values + own)[:, None], place[:, None]
    runs = _panel_words(first, layout) + _SCALE_BYTES // 4

    if layout.encoding == "int8":
        column, mask = _cells(live, first, count, 4, layout)
        words = tl.load(own + (_panel_words(column, layout) + column % _RUN // 4 * _PANEL) + runs, mask, 0)
    else:
        column, mask = _cells(live, first, count, 8, layout)
        offset = _panel_words(column, layout) + column % _RUN // 8 * _PANEL + _PANEL // 4
        codes = tl.load(own + offset + runs, mask, 0)
        column, mask = _cells(live, first, count, _RUN, layout)
        settings = _bytes_at(panel + _panel_words(column, layout) + runs, place, mask)
        step = (settings & 15) + 1
        lowest = (settings >> 2 & 60) + _INT4_BASE - step * 8
        # Every level fits a byte, so one multiplication turns four codes into int8's bytes.
        step, lowest = _spread(step, count // 8), _spread(lowest * 0x01010101, count // 8)
        words = tl.interleave((codes & 0x0F0F0F0F) * step + lowest, (codes >> 4 & 0x0F0F0F0F) * step + lowest)

    column, mask = _cells(live, first, count, group if group < count else count, layout)
    scales = panel + _panel_words(column, layout) + _panel_words(first // group * group, layout)
    return _scaled_bytes(words, _float(_bytes_at(scales, place * 2, mask) << 16), dtype)


@triton.jit
def _mxfp4(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    layout: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    mask = _cells(live, first, count, 8, layout)[1]
    codes = tl.load(
        values + row * (layout.inputs // 8) + tl.arange(0, count // 8)[None, :] + first // count * (count // 8), mask, 0
    )
    sizes, signs = codes & 0x77777777, codes >> 1 & 0x44444444 | 0x32103210
    words = tl.interleave(_doubled(sizes, signs), _doubled(sizes >> 16, signs >> 16))
    column, mask = _cells(live, first, count, _MXFP4_BLOCK, layout)
    power = _bytes_at(scales, row * (layout.inputs // _MXFP4_BLOCK) + (column + first) // _MXFP4_BLOCK, mask) & 255
    ends = tl.where((power == 0) | (power == 255), 0x400000, 0).to(tl.uint32)  # which mean 2^-127 and NaN
    return _scaled_bytes(words, _float(power << 23 | ends) * 0.5, dtype)


@triton.jit
def _doubled(sizes: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Four codes of MXFP4 as int8's bytes, from tables of 128 ± (0, 1, 2, 3, 4, 6, 8, 12)."""
    return _pick(_pick(0x83828180, 0x8C888684, sizes), _pick(0x7D7E7F80, 0x74787A7C, sizes), signs)


@triton.jit
def _fp8(
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    layout: tl.constexpr,
) -> tl.tensor:
    shared: tl.constexpr = layout.block_columns & -layout.block_columns
    across: tl.constexpr = (layout.inputs + layout.block_columns - 1) // layout.block_columns
    column, mask = _cells(live, first, count, shared if shared < count else count, layout)
    scale = tl.load(scales + row // layout.block_rows * across + (column + first) // layout.block_columns, mask, 0.0)
    if not INTERPRETED and cuda_capability_geq(8, 9):
        value = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # with its sign at the top and the rest at the foot of the exponent, a code is 2^-120 times its value
        value = _float(codes.to(tl.int32) << 20 & -0x78100000) * 2.0**120
        value = tl.where(tl.abs(value) > 448, float("nan"), value)
    return value * _spread(scale, count)
