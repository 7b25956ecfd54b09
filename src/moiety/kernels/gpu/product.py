"""The grouped product: each row times its expert's matrix, with options for the gather and the epilogue."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moiety.kernels.activation import Activation
from moiety.kernels.gpu.encodings import decoded
from moiety.kernels.gpu.epilogues import activate, differentiate, store
from moiety.kernels.gpu.language import accumulator, banded, get, launch, multiply_add, narrow, precision
from moiety.kernels.gpu.matrices import Layout, locate, matrix_of
from moiety.kernels.gpu.tiles import (
    MEDIUM_ROWS,
    SHALLOW_DEPTH,
    Card,
    Tile,
    blocks,
    fitted,
    fitted_to_frozen,
    power_of_two,
)
from moiety.kernels.grouping import widen
from moiety.kernels.weights import Parts, is_frozen, is_transposed, shape_of


class Rows(NamedTuple):
    """A grouped operand. With `slots`, row r is `values[slots[r] // k]`, gathered as it is loaded."""

    values: Tensor
    slots: Tensor | None = None
    k: int = 1

    @property
    def size(self) -> int:
        return len(self.values if self.slots is None else self.slots)


@dataclass(frozen=True)
class _Plan:
    """What one compiled kernel does."""

    epilogue: str  # "store", "activate" or "differentiate"
    k: int
    paired: bool  # a tile holds gate columns and, beside them, the up columns that lie half the width further
    rows_by_tma: bool
    weight_by_tma: bool
    expert_block: int


def multiply(card: Card, rows: Rows, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    """[R, in] -> [R, out]. As in all results here, spare rows are left unwritten."""
    _, width, depth = shape_of(weight)
    out = rows.values.new_empty(rows.size, width)
    tile, weight = _prepare(card, "shallow" if depth <= SHALLOW_DEPTH else "deep", rows, weight)
    _run(card, tile, rows, weight, bias, offsets, "store", None, (out,))
    return out


def multiply_and_activate(
    card: Card, rows: Rows, weight: Parts, bias: Tensor | None, offsets: Tensor, activation: Activation, keep_pre: bool
) -> tuple[Tensor, Tensor | None]:
    """The hidden values [R, n] and, if asked, the pre-activation."""
    if is_frozen(weight) and is_transposed(weight):  # the up columns could begin in the middle of a word
        whole = multiply(card, rows, weight, bias, offsets)
        return activation(widen(whole)).to(whole.dtype), whole if keep_pre else None
    width = shape_of(weight)[1]
    hidden = rows.values.new_empty(rows.size, width // activation.branches)
    pre = rows.values.new_empty(rows.size, width) if keep_pre else None
    tile, weight = _prepare(card, "up", rows, weight)
    _run(card, tile, rows, weight, bias, offsets, "activate", activation, (hidden, pre))
    return hidden, pre


def multiply_and_differentiate(
    card: Card,
    dy: Rows,
    weight: Parts,
    offsets: Tensor,
    activation: Activation,
    pre: Tensor,
    gates: Tensor,
    keep_scaled: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The pre-activation's gradient, terms [R, ?] that add up to each gate's, and `gate * hidden` if asked."""
    n = shape_of(weight)[1]
    tile, weight = _prepare(card, "backward", dy, weight)
    d_pre = torch.empty_like(pre)
    shares = pre.new_empty(len(pre), blocks(n, tile.columns), dtype=torch.float32)
    scaled = pre.new_empty(len(pre), n) if keep_scaled else None
    _run(card, tile, dy, weight, None, offsets, "differentiate", activation, (pre, d_pre, scaled, gates, shares))
    return d_pre, shares, scaled


def _prepare(card: Card, kind: str, rows: Rows, weight: Parts) -> tuple[Tile, Parts]:
    """The tile for this product, and the weight in the type that it should read."""
    experts, width, depth = shape_of(weight)
    if is_frozen(weight):
        tile = card.frozen_tile(rows.values.dtype, rows.size // experts)
        return fitted_to_frozen(tile, width, depth, rows.values.dtype, weight[1].dtype), weight
    tile = card.product_tile(kind, rows.values.dtype, rows.size // experts)
    if rows.size // experts > MEDIUM_ROWS and weight[0].dtype != rows.values.dtype:
        # Tensor cores read weights straight from shared memory. Narrowing on the way suits only tiles bound by memory.
        weight = [part.to(rows.values.dtype) for part in weight]
    return fitted(tile, tile.rows, width, depth, weight[0].dtype), weight


def _run(
    card: Card,
    tile: Tile,
    rows: Rows,
    weight: Parts,
    bias: Tensor | None,
    offsets: Tensor | None,
    epilogue: str,
    activation: Activation | None,
    tensors: tuple[Tensor | None, ...],
) -> None:
    values = rows.values.contiguous()
    first, table, layout = locate(weight)
    paired = epilogue == "activate" and activation is not None and activation.gated and not activation.interleaved
    row_map = _describe(values, [tile.rows, tile.depth]) if tile.tma and rows.slots is None else None
    describable = tile.tma and table is None and layout.encoding is None
    weight_map = _describe_weight(first, layout, tile, paired) if describable else None
    if tile.tma and values.is_cuda:
        # Triton encodes descriptors before it makes sure of a CUDA context, which autograd's thread may not have yet.
        with torch.cuda.device_of(values):
            torch.cuda.set_device(values.device)
    plan = _Plan(
        epilogue,
        rows.k,
        paired,
        row_map is not None,
        weight_map is not None,
        power_of_two(layout.experts),
    )

    # Each busy expert adds at most one partial tile. Spare programs find nothing to do.
    row_tiles = rows.size // tile.rows + min(layout.experts, rows.size)
    programs = row_tiles * blocks(layout.width, tile.columns)
    if tile.resident:
        programs = min(programs, tile.resident * card.processors)
    launch(
        _product,
        programs,
        values,
        row_map or values,
        rows.slots,
        offsets,
        rows.size,
        weight_map or first,
        table,
        None if bias is None else bias.contiguous(),
        tensors,
        layout,
        tile,
        plan,
        activation,
        precision(values.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _describe_weight(weight: Tensor, layout: Layout, tile: Tile, paired: bool) -> TensorDescriptor | None:
    if layout.depth_stride != 1:
        return None if paired else _describe(weight.mT, [1, tile.depth, tile.columns])
    if paired:
        return _describe(weight.unflatten(1, (2, layout.width // 2)), [1, 2, tile.columns // 2, tile.depth])
    return _describe(weight, [1, tile.columns, tile.depth])


def _describe(tensor: Tensor, block: list[int]) -> TensorDescriptor | None:
    """A descriptor for the tensor memory accelerator, if it can read this tensor."""
    *pitches, last = tensor.stride()
    aligned = tensor.data_ptr() % 16 == 0 and all(p > 0 and p * tensor.element_size() % 16 == 0 for p in pitches)
    return TensorDescriptor.from_tensor(tensor, block) if aligned and last == 1 and tensor.numel() else None


@triton.jit
def _find_rows(row_tile: tl.tensor, spans: tl.tuple, height: tl.constexpr) -> tl.tuple:
    """The expert that owns a row tile, the tile's first row, and the end of that expert's rows."""
    starts, ends, tiles_before, tiles = spans
    own = (tiles_before <= row_tile) & (row_tile < tiles_before + tiles)
    expert = tl.sum(tl.where(own, tl.arange(0, own.shape[0]), 0))
    first = tl.sum(tl.where(own, starts + (row_tile - tiles_before) * height, 0))
    return expert, first, tl.sum(tl.where(own, ends, 0))


@triton.jit
def _columns(block: tl.tensor, width: tl.constexpr, count: tl.constexpr, paired: tl.constexpr) -> tl.tuple:
    """The weight's rows that a tile's columns stand for, and which of them exist."""
    lane = tl.arange(0, count)
    if paired:
        unit = block * (count // 2) + lane % (count // 2)
        column, exists = unit + lane // (count // 2) * (width // 2), unit < width // 2
    else:
        column = block * count + lane
        exists = column < width
    return column, exists


@triton.jit
def _fetch_weight(
    weight: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    step: tl.tensor,
    layout: tl.constexpr,
    tile: tl.constexpr,
    paired: tl.constexpr,
) -> tl.tensor:
    """[depth, columns] through a descriptor, which fills what lies outside the matrix with zeros."""
    if layout.depth_stride != 1:
        values = weight.load([expert, step, block * tile.columns]).reshape(tile.depth, tile.columns)
    elif paired:
        values = weight.load([expert, 0, block * (tile.columns // 2), step]).reshape(tile.columns, tile.depth).T
    else:
        values = weight.load([expert, block * tile.columns, step]).reshape(tile.columns, tile.depth).T
    return values


@triton.jit(do_not_specialize=["row_count"])
def _product(
    values: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    row_count: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    tensors: tl.tuple,
    layout: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
    activation: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    each = tl.arange(0, plan.expert_block)
    if offsets is None:
        starts, ends = each, each + row_count
    else:
        starts = tl.load(offsets + each, each < layout.experts, 0).to(tl.int32)
        ends = tl.load(offsets + 1 + each, each < layout.experts, 0).to(tl.int32)
    tiles = tl.cdiv(ends - starts, tile.rows)
    spans = (starts, ends, tl.cumsum(tiles, 0) - tiles, tiles)
    row_tiles = tl.sum(tiles)
    count = row_tiles * ((layout.width + tile.columns - 1) // tile.columns)
    operands = (values, slots, weight, table, bias)
    if tile.resident:  # flattened, the next tile's loads run during this one's epilogue
        for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True, disable_licm=True):
            _one_tile(index, row_tiles, spans, operands, tensors, layout, tile, plan, activation, precision)
    elif tl.program_id(0) < count:
        _one_tile(tl.program_id(0), row_tiles, spans, operands, tensors, layout, tile, plan, activation, precision)


@triton.jit
def _one_tile(
    index: tl.tensor,
    row_tiles: tl.tensor,
    spans: tl.tuple,
    operands: tl.tuple,
    tensors: tl.tuple,
    layout: tl.constexpr,
    tile: tl.constexpr,
    plan: tl.constexpr,
    activation: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    values, slots, weight, table, bias = operands
    dtype: tl.constexpr = tensors[0].dtype.element_ty
    column_tiles: tl.constexpr = (layout.width + tile.columns - 1) // tile.columns
    row_tile, block = banded(index, row_tiles, column_tiles)
    expert, first_row, end = _find_rows(row_tile, spans, tile.rows)
    row = first_row + tl.arange(0, tile.rows)[:, None]
    live = row < end
    column, exists = _columns(block, layout.width, tile.columns, plan.paired)
    term = tl.arange(0, tile.depth)
    if not plan.rows_by_tma:
        source = row if slots is None else tl.load(slots + row, live, 0).to(tl.int32) // plan.k
        row_starts = values + source.to(tl.int64) * layout.depth
    if layout.encoding is None and not plan.weight_by_tma:
        column_starts = matrix_of(weight, table, expert, layout) + column.to(tl.int64)[None, :] * layout.width_stride

    # Hopper's tensor cores take only their left operand from registers, so a frozen weight goes on that side.
    total = accumulator(tile.rows, tile.columns) if layout.encoding is None else accumulator(tile.columns, tile.rows)
    for step in range(0, layout.depth, tile.depth):
        at = step + term
        inside = (at < layout.depth) | (layout.depth % tile.depth == 0)
        if plan.rows_by_tma:  # rows past the expert's end come too, but their results are never stored
            left = values.load([first_row, step])
        else:
            left = tl.load(row_starts + at[None, :], live & inside[None, :], 0.0)
        if layout.encoding is not None:
            if layout.transposed:
                right = decoded(weight, table, expert, at, inside, block * tile.columns, tile.columns, layout, dtype).T
            else:
                right = decoded(weight, table, expert, column, exists, step, tile.depth, layout, dtype)
            total = multiply_add(right, left.T, total, precision)
        else:
            if plan.weight_by_tma:
                right = _fetch_weight(weight, expert, block, step, layout, tile, plan.paired)
            else:
                along = at.to(tl.int64)[:, None] * layout.depth_stride
                right = tl.load(column_starts + along, exists[None, :] & inside[:, None], 0.0)
            total = multiply_add(left, narrow(right, dtype), total, precision)
    if layout.encoding is not None:
        total = total.T

    if bias is not None:
        biases = get(bias + expert.to(tl.int64) * layout.width + column[None, :], exists[None, :])
        total += narrow(biases, dtype).to(tl.float32)
    place = (row.to(tl.int64), live)
    if plan.epilogue == "store":
        store(tensors[0], place, block * tile.columns, total, layout.width, layout.width)
    elif plan.epilogue == "activate":
        activate(total, tensors[0], tensors[1], place, block, layout.width, activation)
    else:
        gate = get(tensors[3] + tl.load(slots + row, live, 0), live)
        share = differentiate(
            narrow(total, dtype),
            gate,
            tensors[:3],
            place,
            block * tile.columns,
            layout.width,
            activation,
            32 * tile.warps,
        )
        tl.store(tensors[4] + place[0] * column_tiles + block, share, live)
