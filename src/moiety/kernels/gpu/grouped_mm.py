"""The two grouped products on torch's `grouped_mm`, with the reference for everything around them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moiety.kernels.reference import Reference
from moiety.kernels.weights import Parts, shape_of, stacked

_MAX_GROUPS = 1023  # torch's CUDA kernel sets up its groups in one thread block
_ALIGNMENT = 16  # bytes


class GroupedMM(Reference):
    """torch waits for the host itself, except in bfloat16 on Hopper and data-centre Blackwell."""

    def product(self, rows: Tensor, weight: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        _, width, _ = shape_of(weight)
        if offsets is None or not _is_supported(rows, width, offsets):
            return super().product(rows, weight, bias, offsets)
        matrices = _aligned(stacked(weight).to(rows.dtype))
        out = F.grouped_mm(_aligned_rows(rows), matrices.mT, offs=offsets[1:].int())[:, :width]
        experts = torch.searchsorted(offsets[1:], torch.arange(len(rows), device=rows.device), right=True)
        if bias is not None:
            out += F.pad(bias.to(rows.dtype), (0, 0, 0, 1))[experts]
        # torch leaves the spare rows unwritten.
        return out.masked_fill_((experts == len(matrices))[:, None], 0).contiguous()

    def outer(self, left: Tensor, right: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        if offsets is None or not _is_supported(left, right.shape[1], offsets):
            return super().outer(left, right, offsets, dtype)
        # With both operands in row order, a group may have any number of rows.
        out = F.grouped_mm(_aligned_rows(left).T, _aligned_rows(right), offs=offsets[1:].int())
        # On Blackwell torch leaves an idle expert's matrix unwritten.
        out.masked_fill_((offsets.diff() == 0)[:, None, None], 0)
        return out[:, : left.shape[1], : right.shape[1]].to(dtype).contiguous()


def _is_supported(rows: Tensor, width: int, offsets: Tensor) -> bool:
    return rows.dtype != torch.float64 and rows.numel() * width > 0 and len(offsets) - 1 <= _MAX_GROUPS


def _aligned_rows(rows: Tensor) -> Tensor:
    return _aligned(rows.contiguous(), axes=1)


def _aligned(tensor: Tensor, axes: int = 2) -> Tensor:
    """The tensor if `grouped_mm` takes it as it lies, or else a copy with its last axes padded by zeros."""
    unit = _ALIGNMENT // tensor.element_size()
    shape = [*tensor.shape[:-axes], *(size + -size % unit for size in tensor.shape[-axes:])]
    dense = -2 if axes == 2 and tensor.stride(-2) == 1 else -1
    *others, _ = tensor.mT.stride() if dense == -2 else tensor.stride()
    if (
        shape == list(tensor.shape)
        and tensor.stride(dense) == 1
        and others[-1] >= shape[dense]
        and all(stride > 0 and stride % unit == 0 for stride in others)
        and tensor.data_ptr() % _ALIGNMENT == 0
    ):
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
