"""The forward pass for so few tokens that they rarely share an expert: two launches, and no sort.

Each slot reads its expert's matrices as vectors times a matrix. Tokens vary fastest over the programs, so slots that do
share an expert ask for the same lines at the same time, and L2 serves all but the first.
"""

import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.gpu.activation import gated, plain
from moiety.kernels.gpu.language import get, launch, narrow, put
from moiety.kernels.gpu.matrices import locate, matrix_of
from moiety.kernels.gpu.sorting import read_ids
from moiety.kernels.gpu.tiles import Card, Tile, blocks, power_of_two
from moiety.kernels.reference import Call
from moiety.kernels.weights import Parts, is_transposed, shape_of

_MAX_K = 16
_MAX_SLOTS = 64


def suits(call: Call) -> bool:
    tokens, k = call.expert_ids.shape
    rarely_shared = tokens == 1 or tokens * k <= min(shape_of(call.w_up)[0] // 4, _MAX_SLOTS)
    return rarely_shared and 0 < k <= _MAX_K and call.max_rows == tokens * k


def decode(card: Card, call: Call) -> Tensor:
    x, ids, gates = call.x.contiguous(), call.expert_ids.contiguous(), call.gates.contiguous()
    b_up, b_down = (None if bias is None else bias.contiguous() for bias in (call.b_up, call.b_down))
    (tokens, k), (_, width, n) = ids.shape, shape_of(call.w_down)
    hidden, y = x.new_empty(tokens * k, n), x.new_empty(tokens, width)
    (up, up_table, up_layout), (down, down_table, down_layout) = locate(call.w_up), locate(call.w_down)

    tile = _tile(card, call.w_up)
    launch(
        _up,
        tokens * k * blocks(n, tile.columns),
        x,
        x,
        ids,
        up,
        up_table,
        b_up,
        hidden,
        tokens * k,
        k,
        up_layout,
        tile,
        call.activation,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    tile = _tile(card, call.w_down)
    launch(
        _down,
        tokens * blocks(width, tile.columns),
        x,
        hidden,
        ids,
        gates,
        down,
        down_table,
        b_down,
        y,
        tokens,
        k,
        power_of_two(k),
        down_layout,
        tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


def _tile(card: Card, weight: Parts) -> Tile:
    return card.tiles["vector_transposed" if is_transposed(weight) else "vector"]


@triton.jit
def _project(
    vectors: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    layout: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """[parts, columns]: each part's vector times some rows of its expert's matrix, rounded as a stored row would be.

    `vectors` and `expert` are [parts, 1]; `column` and `mask` are [parts, columns].
    """
    dtype: tl.constexpr = vectors.dtype.element_ty
    live = expert < layout.experts
    expert = tl.where(live, expert, 0)
    mask &= live
    starts = matrix_of(weight, table, expert, layout) + column.to(tl.int64) * layout.width_stride
    total = tl.zeros((column.shape[0], column.shape[1], depth), tl.float32)
    for step in tl.range(0, layout.depth, depth, loop_unroll_factor=2):
        at = step + tl.arange(0, depth)[None, None, :]
        inside = (at < layout.depth) | (layout.depth % depth == 0)
        values = tl.load(starts[:, :, None] + at.to(tl.int64) * layout.depth_stride, mask[:, :, None] & inside, 0.0)
        total += narrow(values, dtype).to(tl.float32) * get(vectors[:, :, None] + at, live[:, :, None] & inside)
    result = tl.sum(total, 2)
    if bias is not None:
        result += narrow(get(bias + expert.to(tl.int64) * layout.width + column, mask), dtype).to(tl.float32)
    return narrow(result, dtype).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _up(
    x: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    k: tl.constexpr,
    layout: tl.constexpr,
    tile: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    """Some hidden units of one slot."""
    n: tl.constexpr = layout.width // activation.branches
    slot = tl.program_id(0) % count
    unit = tl.program_id(0) // count * tile.columns + tl.arange(0, tile.columns)
    branch = tl.arange(0, activation.branches)[:, None]
    column = 2 * unit[None, :] + branch if activation.interleaved else unit[None, :] + n * branch
    same = tl.zeros_like(branch) + slot
    expert = read_ids(ids, same, same < count, layout.experts)[0]
    mask = tl.broadcast_to(unit[None, :] < n, column.shape)
    pre = _project(x + same // k * layout.depth, weight, table, bias, expert, column, mask, layout, tile.depth)
    if activation.gated:
        gate, up = tl.split(pre.T)
        value = gated(gate, up, activation)[0]
    else:
        value = plain(tl.reshape(pre, (tile.columns,)), activation)[0]
    put(hidden + slot * n + unit, value, unit < n)


@triton.jit(do_not_specialize=["tokens"])
def _down(
    hidden: tl.tensor,
    ids: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    k: tl.constexpr,
    parts: tl.constexpr,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Some columns of one token, from all its slots at once."""
    token = tl.program_id(0) % tokens
    column = tl.program_id(0) // tokens * tile.columns + tl.arange(0, tile.columns)
    choice = tl.arange(0, parts)[:, None]
    slot = token * k + choice
    expert, faulty = read_ids(ids, slot, choice < k, layout.experts)
    columns = tl.broadcast_to(column[None, :], (parts, tile.columns))
    outputs = _project(
        hidden + slot * layout.depth, weight, table, bias, expert, columns, columns < layout.width, layout, tile.depth
    )
    terms = tl.where(faulty, float("nan"), outputs * get(gates + slot, expert < layout.experts))
    put(y + token * layout.width + column, tl.sum(terms, 0), column < layout.width)
