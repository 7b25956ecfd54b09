"""Token slots, sorted by expert."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Grouping(NamedTuple):
    """Each live slot has one row. An expert's rows are adjacent and in token order; spare rows come last."""

    offsets: Tensor  # [E + 1]: expert e owns rows offsets[e] to offsets[e + 1]
    slots: Tensor  # [R]: each row's slot, as token * k + choice; T * k for a spare row
    rows: Tensor  # [T, k]: each slot's row; R if the slot is empty, R + 1 if it is faulty (never on the CPU)

    @property
    def expert_ids(self) -> Tensor:
        """[R]: each row's expert, and E for a spare row."""
        rows = torch.arange(self.slots.shape[0], device=self.slots.device)
        return torch.searchsorted(self.offsets[1:], rows, right=True)

    def gather(self, x: Tensor) -> Tensor:
        """[T, d] -> [R, d]: each row's token. Spare rows are zero."""
        return _Gather.apply(x, self.slots, self.rows)

    def per_row(self, values: Tensor) -> Tensor:
        """[T, k] -> [R]. Spare rows are zero."""
        return F.pad(values.flatten(), (0, 1))[self.slots]

    def combine(self, rows: Tensor, gates: Tensor | None = None) -> Tensor:
        """[R, d] -> [T, d]: the sum of each token's rows, times their gates if given."""
        terms = rows if gates is None else rows * widen(self.per_row(gates))[:, None]
        return _Sum.apply(terms, self.slots, self.rows).to(rows.dtype)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the type that sums use."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _gather(x: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1)).index_select(0, slots // max(rows.shape[1], 1))


def _sum(terms: Tensor, rows: Tensor) -> Tensor:
    if rows.numel() == 0 or terms.shape[1] == 0:
        return terms.new_zeros(rows.shape[0], terms.shape[1])
    empty = terms.new_zeros(1, terms.shape[1])
    table = torch.cat([terms, empty, torch.full_like(empty, torch.nan)])
    return F.embedding_bag(rows, table, mode="sum")  # which adds 16-bit rows in float32


# Each of these is the other's gradient. Autograd's own would add with atomics, and in the rows' narrow type.
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _gather(x, slots, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum(grad, *ctx.saved_tensors), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(slots, rows)
        return _sum(terms, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gather(grad, *ctx.saved_tensors), None, None
