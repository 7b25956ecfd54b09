"""The definitions, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Inputs are cut off here, far above any activation, so that a finite input cannot overflow into a NaN logit.
LARGEST_INPUT = 1e30


def project(x: Tensor, weight: Tensor, jitter: float) -> Tensor:
    wide = x.float().clamp(-LARGEST_INPUT, LARGEST_INPUT)
    if jitter:
        wide = wide * torch.empty_like(wide).uniform_(1 - jitter, 1 + jitter)
    return F.linear(wide, weight.float())


def _keys(values: Tensor) -> Tensor:
    """Distinct integers in the values' order: NaN counts as −∞, and the lower index wins a tie."""
    bits = values.masked_fill(values.isnan(), -torch.inf).view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ordered * 2**32 - torch.arange(values.shape[1], device=values.device)


def top_k(values: Tensor, k: int) -> Tensor:
    return _keys(values).topk(k).indices


def best_in_rows(values: Tensor, count: Tensor) -> Tensor:
    order = _keys(values).argsort(descending=True)
    is_best = torch.arange(values.shape[1], device=values.device) < count
    return torch.empty_like(values, dtype=torch.bool).scatter(1, order, is_best.expand_as(order))


def admit(ids: Tensor, room: Tensor, preferences: Tensor | None) -> Tensor:
    experts = room.shape[0]

    def listed(ids: Tensor) -> Tensor:
        return ids.new_zeros(ids.shape[0], experts + 1).scatter(1, ids, 1)[:, :experts]

    def is_open(ids: Tensor) -> Tensor:
        """[T, E]: whether the earlier tokens left room."""
        taken = listed(ids)
        return taken.cumsum(0) - taken < room

    def overflows(has_room: Tensor) -> Tensor:
        return ~F.pad(has_room, (0, 1), value=True).gather(1, ids)

    has_room = is_open(ids)
    if preferences is None:
        return ids.masked_fill(overflows(has_room), experts)
    unused = preferences.masked_fill(listed(ids).bool(), -torch.inf)
    # Each round settles when at least one more expert fills up. Stopping early would mean waiting for the device.
    for _ in range(experts + 1):
        offers, moved = unused.masked_fill(~has_room, -torch.inf), overflows(has_room)
        spare = top_k(offers, ids.shape[1])
        spare = spare.where(offers.gather(1, spare) > -torch.inf, experts)
        admitted = torch.where(moved, spare.gather(1, (moved.cumsum(1) - 1).clamp(min=0)), ids)
        has_room = has_room & is_open(admitted)
    return admitted


def tally(totals: Tensor, indices: Tensor) -> None:
    indices = indices.flatten()
    inside = (indices >= 0) & (indices < totals.shape[0])
    totals.scatter_add_(0, indices * inside, inside.long())
