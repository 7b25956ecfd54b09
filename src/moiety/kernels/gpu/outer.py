"""The product for weights' gradients: `left.T @ right` over each expert's rows, gathering either side."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.gpu.language import accumulator, banded, launch, multiply_add, precision, put
from moiety.kernels.gpu.product import Rows
from moiety.kernels.gpu.tiles import Card, blocks, fitted


def outer(card: Card, left: Rows, right: Rows, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[R, p], [R, q] -> [E, p, q]. One program owns each result, so the order of its sum is fixed."""
    experts, p, q = 1 if offsets is None else len(offsets) - 1, left.values.shape[1], right.values.shape[1]
    out = left.values.new_empty(experts, p, q, dtype=dtype)
    tile = card.tiles["float32" if left.values.dtype == torch.float32 else "outer"]
    tile = fitted(tile, p, q, tile.depth, left.values.dtype)
    launch(
        _outer,
        experts * blocks(p, tile.rows) * blocks(q, tile.columns),
        out,
        left.values.contiguous(),
        left.slots,
        right.values.contiguous(),
        right.slots,
        offsets,
        left.size,
        out,
        p,
        q,
        max(left.k, right.k),
        tile,
        precision(left.values.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit
def _sources(slots: tl.tensor, row: tl.tensor, end: tl.tensor, k: tl.constexpr) -> tl.tensor:
    return row if slots is None else tl.load(slots + row, row < end, 0).to(tl.int32) // k


@triton.jit
def _load(values: tl.tensor, source: tl.tensor, live: tl.tensor, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    pointers = values + source.to(tl.int64)[:, None] * width + column[None, :]
    return tl.load(pointers, live[:, None] & (column < width)[None, :], 0.0)


@triton.jit(do_not_specialize=["row_count"])
def _outer(
    left: tl.tensor,
    left_slots: tl.tensor,
    right: tl.tensor,
    right_slots: tl.tensor,
    offsets: tl.tensor,
    row_count: tl.tensor,
    out: tl.tensor,
    p: tl.constexpr,
    q: tl.constexpr,
    k: tl.constexpr,
    tile: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    down: tl.constexpr = (p + tile.rows - 1) // tile.rows
    across: tl.constexpr = (q + tile.columns - 1) // tile.columns
    expert = tl.program_id(0) // (down * across)
    row_tile, column_tile = banded(tl.program_id(0) % (down * across), down, across)
    i = row_tile * tile.rows + tl.arange(0, tile.rows)
    j = column_tile * tile.columns + tl.arange(0, tile.columns)
    if offsets is None:
        start, end = 0, row_count
    else:
        start, end = tl.load(offsets + expert).to(tl.int32), tl.load(offsets + expert + 1).to(tl.int32)

    term = tl.arange(0, tile.depth)
    total = accumulator(tile.rows, tile.columns)
    # Token numbers are carried from the step before. Otherwise Triton gives them half of the pipeline's stages.
    from_left, from_right = _sources(left_slots, start + term, end, k), _sources(right_slots, start + term, end, k)
    for step in range(start, end, tile.depth):
        row = step + term
        a, b = _load(left, from_left, row < end, i, p), _load(right, from_right, row < end, j, q)
        from_left = _sources(left_slots, row + tile.depth, end, k)
        from_right = _sources(right_slots, row + tile.depth, end, k)
        total = multiply_add(a.T, b, total, precision)
    pointers = out + (expert.to(tl.int64) * p + i[:, None]) * q + j[None, :]
    put(pointers, total, (i < p)[:, None] & (j < q)[None, :])
