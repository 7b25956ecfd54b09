"""The forward pass for so few tokens that they rarely share an expert: two launches, and no sort.

Each slot reads its expert's matrices as vectors times a matrix. Tokens vary fastest over the programs, so slots that do
share an expert ask for the same lines at the same time, and L2 serves all but the first.
"""

import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.gpu.activation import gated, plain
from moiety.kernels.gpu.language import accumulator, get, launch, narrow, put
from moiety.kernels.gpu.matrices import locate, matrix_of
from moiety.kernels.gpu.sorting import read_ids
from moiety.kernels.gpu.tiles import Card, blocks, power_of_two
from moiety.kernels.reference import Call
from moiety.kernels.weights import shape_of

_MAX_K = 16
_MAX_SLOTS = 64


def suits(call: Call) -> bool:
    tokens, k = call.expert_ids.shape
    rarely_shared = tokens == 1 or tokens * k <= min(shape_of(call.w_up)[0] // 4, _MAX_SLOTS)
    rows_are_dense = call.w_up[0].stride(-1) == call.w_down[0].stride(-1) == 1
    return rarely_shared and rows_are_dense and 0 < k <= _MAX_K and call.max_rows == tokens * k


def decode(card: Card, call: Call) -> Tensor:
    x, ids, gates = call.x.contiguous(), call.expert_ids.contiguous(), call.gates.contiguous()
    b_up, b_down = (None if bias is None else bias.contiguous() for bias in (call.b_up, call.b_down))
    (tokens, k), (_, width, n) = ids.shape, shape_of(call.w_down)
    hidden, y = x.new_empty(tokens * k, n), x.new_empty(tokens, width)
    (up, up_table, up_layout), (down, down_table, down_layout) = locate(call.w_up), locate(call.w_down)

    tile = card.tiles["vector"]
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
    )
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
    )
    return y


@triton.jit
def _project(
    vectors: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    spacing: tl.constexpr,
    count: tl.tensor,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """[parts, columns]: each part's vector times `count` rows of its expert's matrix, rounded as a stored row would be.

    `vectors`, `expert` and `first` are [parts, 1]. The rows start at `first` and are `spacing` apart.
    """
    dtype: tl.constexpr = vectors.dtype.element_ty
    parts: tl.constexpr = expert.shape[0]
    columns: tl.constexpr = tile.columns
    depth: tl.constexpr = tile.depth // parts
    live = expert < layout.experts
    expert, count = tl.where(live, expert, 0), tl.where(live, count, 0)
    starts = matrix_of(weight, table, expert, layout) + first.to(tl.int64) * layout.width_stride

    # One block a column, each shaped like the vectors. A single block would be shuffled through shared memory.
    totals = ()
    for _index in tl.static_range(columns):
        totals += (accumulator(parts, depth),)  # type: ignore[assignment]
    for step in tl.range(0, layout.depth, depth, num_stages=tile.stages):
        at = step + tl.arange(0, depth)[None, :]
        mask = live & (at < layout.depth)
        vector, added = get(vectors + at, mask), ()
        for index in tl.static_range(columns):
            values = tl.load(starts + index * spacing * layout.width_stride + at, mask & (index < count), 0.0)
            added += (totals[index] + narrow(values, dtype).to(tl.float32) * vector,)  # type: ignore[assignment]
        totals = added

    column = tl.arange(0, columns)[None, :]
    result = accumulator(parts, columns)
    for index in tl.static_range(columns):
        result = tl.where(column == index, tl.sum(totals[index], 1, keep_dims=True), result)
    if bias is not None:
        biases = get(bias + expert.to(tl.int64) * layout.width + first + column * spacing, column < count)
        result += narrow(biases, dtype).to(tl.float32)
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
    """Some hidden units of one slot, from both branches at once."""
    n: tl.constexpr = layout.width // activation.branches
    spacing: tl.constexpr = 2 if activation.interleaved else 1
    slot, start = tl.program_id(0) % count, tl.program_id(0) // count * tile.columns
    branch = tl.arange(0, activation.branches)[:, None]
    first = 2 * start + branch if activation.interleaved else start + n * branch
    expert = tl.zeros_like(branch) + read_ids(ids, slot, slot < count, layout.experts)[0]
    pre = _project(x + slot // k * layout.depth, weight, table, bias, expert, first, spacing, n - start, layout, tile)
    unit = start + tl.arange(0, tile.columns)
    if activation.gated:
        gate, up = tl.split(pre.T)
        value = gated(gate, up, activation)[0]
    else:
        value = plain(tl.reshape(pre, unit.shape), activation)[0]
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
    token, start = tl.program_id(0) % tokens, tl.program_id(0) // tokens * tile.columns
    choice = tl.arange(0, parts)[:, None]
    slot = token * k + choice
    expert, faulty = read_ids(ids, slot, choice < k, layout.experts)
    vectors, first = hidden + slot * layout.depth, tl.zeros_like(choice) + start
    outputs = _project(vectors, weight, table, bias, expert, first, 1, layout.width - start, layout, tile)
    terms = tl.where(faulty, float("nan"), outputs * get(gates + slot, expert < layout.experts))
    column = start + tl.arange(0, tile.columns)
    put(y + token * layout.width + column, tl.sum(terms, 0), column < layout.width)
