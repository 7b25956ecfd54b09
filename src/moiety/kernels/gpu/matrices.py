"""How a kernel finds an expert's matrix."""

from dataclasses import dataclass
from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from moiety.kernels.gpu.language import INTERPRETED, launch
from moiety.kernels.weights import Parts, shape_of, stacked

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


def locate(weight: Parts) -> tuple[Tensor, Tensor | None, Layout]:
    """The first matrix, each matrix's distance from it if they are stored apart, and the layout."""
    if len(weight) == 1 or (INTERPRETED and weight[0].is_cuda):  # the interpreter copies only its arguments to the host
        first = weight[0][None] if len(weight) == 1 and weight[0].dim() == 2 else stacked(weight)
        return first, None, Layout(*first.shape, *first.stride())
    first, addresses = weight[0], tuple(part.data_ptr() for part in weight)
    unit = gcd(16, *addresses)
    # The addresses travel as a kernel's arguments: a CUDA graph keeps those, where it would read host memory again.
    table = first.new_empty(len(weight), dtype=torch.int64)
    for start in range(0, len(weight), _ADDRESSES_PER_LAUNCH):
        some = addresses[start : start + _ADDRESSES_PER_LAUNCH]
        launch(_write_distances, 1, first, table[start:], first, some, unit, num_warps=1)
    experts, width, depth = shape_of(weight)
    return first, table, Layout(experts, width, depth, unit // first.element_size(), *first.stride())


@triton.jit
def _write_distances(table: tl.tensor, first: tl.tensor, addresses: tl.tuple, unit: tl.constexpr) -> None:
    for index in tl.static_range(len(addresses)):
        tl.store(table + index, (addresses[index] - first.to(tl.int64)) // unit)


@triton.jit
def matrix_of(first: tl.tensor, table: tl.tensor, expert: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """The address of each given expert's matrix."""
    steps = expert.to(tl.int64) if table is None else tl.load(table + expert)
    return first + steps * layout.expert_stride
