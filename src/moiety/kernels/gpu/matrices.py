"""How a kernel finds an expert's matrix."""

from dataclasses import dataclass
from math import gcd
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.encodings import ENCODINGS
from moiety.kernels.gpu.language import INTERPRETED, launch
from moiety.kernels.weights import Parts, is_frozen, shape_of, stacked, storage_of

_ADDRESSES_PER_LAUNCH = 256  # a kernel's arguments must fit in 4 KB


@dataclass(frozen=True)
class Layout:
    """A weight [experts, width, depth]. Kernels are compiled for it, so they know every loop count and alignment."""

    experts: int
    width: int
    depth: int
    expert_stride: int  # for matrices stored apart, a common divisor of the distances between them
    width_stride: int
    depth_stride: int
    encoding: ClassVar[None] = None


@dataclass(frozen=True)
class FrozenLayout:
    """The same for a frozen weight. Its stored rows are the product's columns unless it is `transposed`."""

    experts: int
    width: int
    depth: int
    encoding: str
    transposed: bool
    pieces: int  # tensors an expert, cut by rows
    piece_rows: int
    inputs: int  # a stored row's length
    stored_inputs: int  # with its padding
    block_rows: int
    block_columns: int
    adjacent: int  # callers take stored rows in aligned runs of so many, even from the middle of a gated weight
    value_stride: int  # between pieces, as `expert_stride`
    scale_stride: int
    scale_table: int  # where the scales' distances begin in the table


def locate(weight: Parts) -> tuple[Any, Tensor | None, Any]:
    """The first matrix, each matrix's distance from it if they are stored apart, and the layout.

    A frozen weight's first matrix is a pair: values and scales.
    """
    if is_frozen(weight):
        return _locate_frozen(weight)
    if len(weight) == 1 or _needs_stacking(weight):
        first = weight[0][None] if len(weight) == 1 and weight[0].dim() == 2 else stacked(weight)
        return first, None, Layout(*first.shape, *first.stride())
    first, table = weight[0], weight[0].new_empty(len(weight), dtype=torch.int64)
    experts, width, depth = shape_of(weight)
    return (
        first,
        table,
        Layout(experts, width, depth, _list_distances(weight, table) // first.itemsize, *first.stride()),
    )


def _locate_frozen(weight: Parts) -> tuple[tuple[Tensor, Tensor], Tensor | None, FrozenLayout]:
    storage, tensors = storage_of(weight), weight[1:]
    count, pieces = storage.count, max(storage.pieces, 1)
    # Words can be read only where they are aligned. A tensor that was cut from a buffer at an odd place is copied.
    is_odd = tensors[0].dtype == torch.uint8 and any(
        (part.data_ptr() | int(part.storage_offset())) % 4 for part in tensors
    )
    must_copy = is_odd or (count > 1 and _needs_stacking(weight))
    table = weight[0].new_empty(len(tensors), dtype=torch.int64) if count > 1 and not must_copy else None
    firsts, strides = [], []
    for start in range(0, len(tensors), count):
        parts = tensors[start : start + count]
        size = parts[0].nbytes * count // (storage.experts * pieces)  # of a piece
        first = _readable(torch.stack(parts) if must_copy else parts[0], size)
        firsts.append(first)
        strides.append((size if table is None else _list_distances(parts, table[start:])) // first.itemsize)
    experts, width, depth = shape_of(weight)
    group = storage.block_columns if storage.is_integer else 1
    layout = FrozenLayout(
        experts=experts,
        width=width,
        depth=depth,
        encoding=ENCODINGS[storage.encoding],
        transposed=bool(storage.transposed),
        pieces=pieces,
        piece_rows=storage.piece_rows,
        inputs=storage.width,
        stored_inputs=storage.width + -storage.width % group,
        block_rows=storage.block_rows,
        block_columns=storage.block_columns,
        adjacent=4 if storage.out % 8 == 0 and strides[0] % 4 == 0 else 1,
        value_stride=strides[0],
        scale_stride=strides[-1],
        scale_table=len(tensors) - count,
    )
    return (firsts[0], firsts[-1]), table, layout


def _readable(tensor: Tensor, piece_bytes: int) -> Tensor:
    """Packed bytes as words, unless they are a number of MXFP4's scales that fills none. Ampere has no FP8 type."""
    if tensor.dtype == torch.uint8 and piece_bytes % 4 == 0:
        return tensor.view(-1).view(torch.int32)
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _needs_stacking(weight: Parts) -> bool:
    """The interpreter copies only a kernel's arguments to the host."""
    return bool(INTERPRETED) and weight[0].is_cuda


def _list_distances(parts: Parts, table: Tensor) -> int:
    """Write each tensor's distance from the first. Returns the unit, in bytes."""
    addresses = tuple(part.data_ptr() for part in parts)
    unit = gcd(16, *addresses)
    # The addresses travel as a kernel's arguments: a CUDA graph keeps those, where it would read host memory again.
    for start in range(0, len(parts), _ADDRESSES_PER_LAUNCH):
        some = addresses[start : start + _ADDRESSES_PER_LAUNCH]
        launch(_write_distances, 1, table, table[start:], addresses[0], some, unit, num_warps=1)
    return unit


@triton.jit
def _write_distances(table: tl.tensor, first: tl.tensor, addresses: tl.tuple, unit: tl.constexpr) -> None:
    for index in tl.static_range(len(addresses)):
        tl.store(table + index, (tl.cast(addresses[index], tl.int64) - first) // unit)


@triton.jit
def matrix_of(first: tl.tensor, table: tl.tensor, expert: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """The address of each given expert's matrix."""
    steps = expert.to(tl.int64) if table is None else tl.load(table + expert)
    return first + steps * layout.expert_stride
