"""Methods that move a router's state between steps, without gradients.

Each gathers integer counts over the step. Counts add up exactly, however the batch is cut across calls and ranks.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moiety.kernels import selection
from moiety.routing.arguments import check_number
from moiety.routing.router import Routing, required

# Histogram bins are even in sign(m) · log(1 + |m| / _FINEST): 0.8% wide, out to ±250, and finest near balance.
_BINS, _PER_LOG, _FINEST = 4096, 120.0, 1e-5


class Update:
    needs: ClassVar[str | None] = None  # an entry of `Router.provides`
    bins: ClassVar[int] = 1  # counters for each expert

    def observe(self, routing: Routing, mask: Tensor | None, top_k: int) -> Tensor:
        """The counters, of E · bins, to which this call adds one. Larger indices are ignored."""
        raise NotImplementedError

    def updated(self, state: Tensor, counts: Tensor, top_k: int) -> Tensor:
        """The next state [E], from the step's counts [E, bins]."""
        raise NotImplementedError


@dataclass(frozen=True)
class BiasBalance(Update):
    """`b_i += rate · sign(mean(c) − c_i)`, with c the step's loads over all ranks (DeepSeek-V3)."""

    rate: float = 1e-3

    def __post_init__(self) -> None:
        check_number("rate", self.rate)

    def observe(self, routing: Routing, mask: Tensor | None, top_k: int) -> Tensor:
        return routing.expert_ids

    def updated(self, state: Tensor, counts: Tensor, top_k: int) -> Tensor:
        return state + self.rate * (counts.sum() - len(counts) * counts[:, 0]).sign().float()


@dataclass(frozen=True)
class QuantileBalance(Update):
    """Set each bias to where its expert would have made the cut for k/E of the step's tokens, and centre them."""

    needs = "margins"
    bins = _BINS

    def observe(self, routing: Routing, mask: Tensor | None, top_k: int) -> Tensor:
        values = required(routing.selection).detach()
        first_out = values.gather(1, selection.top_k(values, top_k + 1)[:, -1:])
        return _counters(first_out - values, mask)

    def updated(self, state: Tensor, counts: Tensor, top_k: int) -> Tensor:
        bias = state + _quantile(counts, top_k)
        return bias - bias.mean()


@dataclass(frozen=True)
class ThresholdAverage(Update):
    """Causal Expert Choice: a moving average of the score that k/E of the step's tokens beat."""

    decay: float
    bins = _BINS

    def observe(self, routing: Routing, mask: Tensor | None, top_k: int) -> Tensor:
        return _counters(-required(routing.selection).detach(), mask)

    def updated(self, state: Tensor, counts: Tensor, top_k: int) -> Tensor:
        is_first = (state == 1 / len(state)).all()  # the starting value is no measurement, so it gets no weight
        return state - _quantile(counts, top_k) * torch.where(is_first, 1.0, 1 - self.decay)


def _counters(margins: Tensor, mask: Tensor | None) -> Tensor:
    """[T, E]: each margin's bin in its expert's histogram."""
    experts = margins.shape[1]
    position = (margins.abs() / _FINEST + 1).log().copysign(margins) * _PER_LOG + _BINS // 2
    bins = position.nan_to_num(_BINS // 2).clamp(0, _BINS - 1).long()
    counters = bins + torch.arange(0, experts * _BINS, _BINS, device=bins.device)
    return counters if mask is None else counters.where(mask[:, None], experts * _BINS)


def _quantile(histograms: Tensor, top_k: int) -> Tensor:
    """[E]: the k/E quantile of each expert's margins, midway between two of them if it falls between."""
    experts = len(histograms)
    below = histograms.cumsum(1) * experts
    rank = histograms.sum(1, keepdim=True) * top_k
    edges = [torch.searchsorted(below, rank), torch.searchsorted(below, rank, right=True)]
    bins = torch.cat(edges, 1).minimum(torch.searchsorted(below, below[:, -1:].contiguous()))
    inside = histograms.gather(1, bins) * experts
    position = bins + 1 - _BINS // 2 - (below.gather(1, bins) - rank).float() / inside.clamp(min=1).float()
    return ((position.abs() / _PER_LOG).expm1() * _FINEST).copysign(position).mean(1)
