"""A stable counting sort of the slots by expert, on the device and without atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.gpu.language import launch
from moiety.kernels.gpu.tiles import blocks
from moiety.kernels.grouping import Grouping

_FEW_SLOTS = 2048  # up to here, comparing every pair in one launch takes less time than four launches
_CHUNK = tl.constexpr(128)
_QUERIES, _KEYS = tl.constexpr(16), tl.constexpr(512)


def sort_slots(expert_ids: Tensor, experts: int, max_rows: int) -> Grouping:
    ids, count = expert_ids.contiguous(), expert_ids.numel()
    if count >= 2**31 - 2**16:
        raise ValueError(f'backend="triton" numbers the slots in 32 bits, and expert_ids has {count}')
    if count == 0:
        return Grouping(*(ids.new_zeros(shape, dtype=torch.int64) for shape in (experts + 1, 0, ids.shape)))
    offsets, slots, rows = (ids.new_empty(shape, dtype=torch.int64) for shape in (experts + 1, max_rows, ids.shape))
    if count <= _FEW_SLOTS:
        programs = blocks(count + experts + 1, _QUERIES.value)
        launch(_sort_few, programs, ids, ids, offsets, slots, rows, count, max_rows, experts)
    else:
        chunks = blocks(count, _CHUNK.value)
        counts = ids.new_zeros(1 + (experts + 1) * chunks, dtype=torch.int32)
        ranks = ids.new_empty(count, dtype=torch.int32)
        launch(_count, chunks, ids, ids, counts, ranks, count, experts)
        starts = counts.cumsum(0, dtype=torch.int32)
        launch(_place_chunks, chunks, ids, ids, starts, ranks, offsets, slots, rows, count, max_rows, experts)
    return Grouping(offsets, slots, rows)


@triton.jit
def read_ids(ids: tl.tensor, slot: tl.tensor, present: tl.tensor, experts: tl.constexpr) -> tl.tuple:
    """Each slot's expert, with E for a slot that is absent, empty or faulty; and whether it is faulty."""
    raw = tl.load(ids + slot, present, 0).to(tl.int64)
    faulty = (raw < 0) | (raw > experts)
    return tl.where(present & ~faulty, raw, experts).to(tl.int32), faulty


@triton.jit
def _place(
    ids: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    sizes: tl.tuple,
    experts: tl.constexpr,
) -> None:
    """Record that `slot` is number `row` in sorted order. Slots that are not live sort last, onto the spare rows."""
    count, max_rows = sizes
    expert, faulty = read_ids(ids, slot, slot < count, experts)
    live = expert < experts
    tl.store(slots + row, tl.where(live, slot, count), (slot < count) & (row < max_rows))
    row = tl.where(faulty | (live & (row >= max_rows)), max_rows + 1, tl.where(live, row, max_rows))
    tl.store(rows + slot, row, slot < count)


@triton.jit(do_not_specialize=["count", "max_rows"])
def _sort_few(
    ids: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    max_rows: tl.tensor,
    experts: tl.constexpr,
) -> None:
    """A slot's row is the number of slots that sort before it. An offset is the same for a made-up first slot."""
    query = tl.program_id(0) * _QUERIES + tl.arange(0, _QUERIES)
    is_slot = query < count
    expert = tl.where(is_slot, read_ids(ids, query, is_slot, experts)[0], query - count)
    position = tl.where(is_slot, query, 0)
    before = tl.zeros((_QUERIES,), tl.int32)
    for start in range(0, count, _KEYS):
        key = start + tl.arange(0, _KEYS)
        other = read_ids(ids, key, key < count, experts)[0][None, :]
        earlier = (other < expert[:, None]) | ((other == expert[:, None]) & (key[None, :] < position[:, None]))
        before += tl.sum(earlier.to(tl.int32), 1)
    _place(ids, slots, rows, query, before, (count, max_rows), experts)
    tl.store(offsets + expert, tl.minimum(before, max_rows), ~is_slot & (expert <= experts))


@triton.jit(do_not_specialize=["count"])
def _count(ids: tl.tensor, counts: tl.tensor, ranks: tl.tensor, count: tl.tensor, experts: tl.constexpr) -> None:
    """Count each expert's slots in one chunk, into counts[1:] as [E + 1, chunks], and number them."""
    chunk = tl.program_id(0)
    slot = chunk * _CHUNK + tl.arange(0, _CHUNK)
    expert = read_ids(ids, slot, slot < count, experts)[0]
    same = expert[:, None] == expert[None, :]
    rank = tl.sum((same & (slot[:, None] < slot[None, :])).to(tl.int32), 0)
    tl.store(ranks + slot, rank, slot < count)
    tl.store(counts + 1 + expert.to(tl.int64) * tl.num_programs(0) + chunk, tl.sum(same.to(tl.int32), 0), rank == 0)


@triton.jit(do_not_specialize=["count", "max_rows"])
def _place_chunks(
    ids: tl.tensor,
    starts: tl.tensor,
    ranks: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    max_rows: tl.tensor,
    experts: tl.constexpr,
) -> None:
    chunk, chunks = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    slot = chunk * _CHUNK + tl.arange(0, _CHUNK)
    expert = read_ids(ids, slot, slot < count, experts)[0]
    row = tl.load(starts + expert * chunks + chunk) + tl.load(ranks + slot, slot < count, 0)
    _place(ids, slots, rows, slot, row, (count, max_rows), experts)
    if chunk == 0:
        for first in range(0, experts + 1, _CHUNK):
            each = first + tl.arange(0, _CHUNK)
            start = tl.load(starts + each * chunks, each <= experts)
            tl.store(offsets + each, tl.minimum(start, max_rows), each <= experts)
