"""From rows back to tokens. Each token reads its own rows in slot order, so no result needs an atomic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.gpu.language import get, launch, put
from moiety.kernels.gpu.tiles import blocks, power_of_two

_BLOCK = tl.constexpr(1024)  # values a program handles at once: 16 bytes a thread


def combine(values: Tensor, rows: Tensor, gates: Tensor | None) -> Tensor:
    """[R, d] -> [T, d]: the sum of each token's `rows` [T, k], times their gates if given."""
    (tokens, k), width = rows.shape, values.shape[1]
    out = values.new_empty(tokens, width)
    columns = min(power_of_two(width), _BLOCK.value)
    programs = blocks(tokens, _BLOCK.value // columns) * blocks(width, columns)
    launch(_combine, programs, out, values, rows, gates, out, tokens, len(values), k, width, columns)
    return out


def gate_gradient(
    shares: Tensor, rows: Tensor, expert_ids: Tensor, dy: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """[T, k]: the sum of each slot's `shares` [R, ?], plus `<dy, bias>` of its expert."""
    out = rows.new_empty(rows.shape, dtype=dtype)
    columns = min(power_of_two(shares.shape[1] if bias is None else dy.shape[1]), 128)
    launch(
        _gate_gradient,
        blocks(out.numel(), _BLOCK.value // columns),
        out,
        shares,
        rows,
        expert_ids.contiguous(),
        dy,
        None if bias is None else bias.contiguous(),
        out,
        out.numel(),
        len(shares),
        rows.shape[1],
        shares.shape[1],
        dy.shape[1],
        columns,
    )
    return out


def clear_spare_rows(values: Tensor, offsets: Tensor, programs: int) -> None:
    if values.numel():
        launch(_clear, programs, values, values, offsets, len(values), len(offsets) - 1, values.shape[1])


@triton.jit(do_not_specialize=["tokens", "row_count"])
def _combine(
    values: tl.tensor,
    rows: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    row_count: tl.tensor,
    k: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    height: tl.constexpr = _BLOCK // columns
    across: tl.constexpr = (width + columns - 1) // columns
    token = (tl.program_id(0) // across).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.program_id(0) % across * columns + tl.arange(0, columns)[None, :]
    total = tl.zeros((height, columns), tl.float32)
    for choice in tl.range(k, loop_unroll_factor=8):
        row = tl.load(rows + token * k + choice, token < tokens, row_count)
        term = get(values + row * width + column, (row < row_count) & (column < width))
        if gates is not None:
            term *= get(gates + token * k + choice, row < row_count)
        total += tl.where(row > row_count, float("nan"), term)
    put(out + token * width + column, total, (token < tokens) & (column < width))


@triton.jit(do_not_specialize=["count", "row_count"])
def _gate_gradient(
    shares: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    dy: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    row_count: tl.tensor,
    k: tl.constexpr,
    share_count: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    height: tl.constexpr = _BLOCK // columns
    slot = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    row = tl.load(rows + slot, slot < count, row_count)
    live, lane = row < row_count, tl.arange(0, columns)[None, :]
    total = tl.zeros((height, columns), tl.float32)
    for start in range(0, share_count, columns):
        total += get(shares + row * share_count + start + lane, live & (start + lane < share_count))
    if bias is not None:
        expert = tl.load(ids + slot, live, 0).to(tl.int64)
        for start in range(0, width, columns):
            column = start + lane
            mask = live & (column < width)
            total += get(dy + slot // k * width + column, mask) * get(bias + expert * width + column, mask)
    put(out + slot, tl.sum(total, 1, keep_dims=True), slot < count)


@triton.jit(do_not_specialize=["row_count"])
def _clear(
    values: tl.tensor, offsets: tl.tensor, row_count: tl.tensor, experts: tl.constexpr, width: tl.constexpr
) -> None:
    end = row_count.to(tl.int64) * width
    first = tl.load(offsets + experts) * width + tl.program_id(0) * _BLOCK
    for start in range(first, end, tl.num_programs(0) * _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        put(values + index, tl.zeros((_BLOCK,), tl.float32), index < end)
