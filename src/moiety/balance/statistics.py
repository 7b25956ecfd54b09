"""How evenly a layer spread its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor


class RoutingStats(NamedTuple):
    """Tensors on the layer's device. All are zero before the first token."""

    loads: Tensor  # [E]: assignments, before capacity
    cv: Tensor  # the loads' population deviation over their mean
    cv_floor: Tensor  # the CV that a uniformly random router would have: sqrt((E − k) / kT)
    max_violation: Tensor  # MaxVio: (max − mean) / mean
    entropy: Tensor  # of the experts' shares, in nats; ln E when even
    idle_experts: Tensor
    overflow: Tensor  # assignments that capacity dropped or rerouted


def summarize(loads: Tensor, overflow: Tensor, top_k: int) -> RoutingStats:
    experts, used = len(loads), loads.sum() > 0
    total = loads.sum().clamp(min=1).float()
    excess = (loads * experts - loads.sum()).float() / total  # (load − mean) / mean
    return RoutingStats(
        loads=loads,
        cv=excess.square().mean().sqrt(),
        cv_floor=((experts - top_k) / total).sqrt() * used,
        max_violation=excess.max(),
        entropy=torch.special.entr(loads.float() / total).sum(),
        idle_experts=(loads == 0).sum() * used,
        overflow=overflow,
    )
