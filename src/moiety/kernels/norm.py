"""RMS norm without gradients, on the CPU, in one pass over memory."""

import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moiety.kernels.cpu.emitter import F32, I32, I64, Emitter, Value, Variable
from moiety.kernels.cpu.formats import Format
from moiety.kernels.cpu.memory import allocate
from moiety.kernels.cpu.tiles import sum_lanes
from moiety.kernels.rowwise import RowKernel, format_of, rounded


class Norm(NamedTuple):
    """What families disagree on."""

    rounds_first: bool  # rounds the normalised row to its dtype before the weight multiplies it, as Llama does
    offset: float = 0.0  # is added to the weight


def reference(x: Tensor, weight: Tensor, eps: float, norm: Norm) -> Tensor:
    unit = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return ((unit.to(x.dtype) if norm.rounds_first else unit) * (weight.float() + norm.offset)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, norm: Norm) -> Tensor:
    """x is [..., width] with a contiguous last axis, and weight is [width]; both are plain, and of one tuned dtype."""
    if x.is_contiguous():
        out = allocate(x.shape, x.dtype)
    else:
        out = torch.empty_like(x)  # keeps the order of the axes in memory, as torch's operators do
        x = x if x.stride() == out.stride() else out.copy_(x)
    weight, width = weight.contiguous(), x.shape[-1]
    (eps_bits,) = struct.unpack("i", struct.pack("f", eps))
    integers = (x.data_ptr(), weight.data_ptr(), out.data_ptr(), width, eps_bits)
    _kernel(format_of(x.dtype), norm)(x.numel() // width, width * x.itemsize, *integers)
    return out


@cache
def _kernel(numbers: Format, norm: Norm) -> RowKernel:
    return RowKernel(normalise, 5, numbers, norm=norm)


def normalise(
    emit: Emitter,
    row: Value,
    x: Value,
    weight: Value,
    out: Value,
    width: Value,
    eps: Value,
    *,
    numbers: Format,
    norm: Norm,
) -> None:
    lanes, size = numbers.isa.lanes, numbers.size
    x, out = x + row * width * size, out + row * width * size
    # Four vectors at once, so that no addition waits for the one before.
    totals = {count: Variable(emit.zeros(count)) for count in (4 * lanes, lanes, 1)}

    def add_squares(index: Value, count: int) -> None:
        floats = numbers.load(x + index * size, count)
        totals[count].set(floats.times_plus(floats, totals[count].get()))

    emit.sweep(width, add_squares, 4 * lanes, lanes)
    wide, narrow, total = (sum_lanes([each.get()])[0].shuffle([0]) for each in totals.values())
    mean = (wide + narrow + total) / width.bits_as(I64, 1).cast("sitofp", F32)
    mean += eps.bits_as(I64, 1).cast("trunc", I32).bits_as(F32)
    factor = 1 / emit.call("llvm.sqrt.v1f32", mean.raw.type, mean)

    def scale(index: Value, count: int) -> None:
        unit = numbers.load(x + index * size, count) * factor.shuffle([0] * count)
        gain = numbers.load(weight + index * size, count)
        y = (rounded(numbers, unit) if norm.rounds_first else unit) * (gain + norm.offset if norm.offset else gain)
        (out + index * size).store(numbers.narrow(y))
        (x + (width + index) * size).prefetch(1)

    emit.sweep(width, scale, lanes)
