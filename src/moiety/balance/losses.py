"""Auxiliary losses. Each is a frozen setting, so one list can serve every layer."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moiety.balance.call import Call
from moiety.kernels import selection
from moiety.routing.arguments import check_choice, check_number
from moiety.routing.router import TINY, Routing, required, spread


@dataclass(frozen=True)
class Loss:
    coefficient: float
    needs: ClassVar[str]  # an entry of `Router.provides`

    def __post_init__(self) -> None:
        check_number("coefficient", self.coefficient)

    def value(self, routing: Routing, call: Call, num_experts: int) -> Tensor:
        """The loss at coefficient 1, from the routing before capacity."""
        raise NotImplementedError


@dataclass(frozen=True)
class SwitchLoss(Loss):
    """`E Σ f_i P_i`: f is each expert's share of the assignments, and P its mean share of the scores.

    scope: "micro_batch"; "sequence", the mean over sequences or packed documents; or "global", where f pools all ranks
    and the step's micro-batches so far.
    """

    coefficient: float = 0.01
    scope: str = "micro_batch"
    needs = "scores"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("scope", self.scope, ("micro_batch", "sequence", "global"))

    def value(self, routing: Routing, call: Call, num_experts: int) -> Tensor:
        scores, ids = required(routing.scores), routing.expert_ids
        totals = scores.sum(1).clamp(min=TINY)
        if self.scope != "sequence":
            counts = required(call.pooled_counts) if self.scope == "global" else count(ids, num_experts)
            return num_experts * call.real_mean((scores * _shares(counts)).sum(1) / totals)
        # Each token brings its own term of its document's sum, so only integers are scattered.
        document, bound = call.documents(ids.device)
        cells = torch.where(ids < num_experts, document[:, None] * num_experts + ids, bound * num_experts)
        shares = _shares(count(cells, bound * num_experts).view(bound, num_experts)).index_select(0, document)
        sizes = count(document if call.mask is None else document.where(call.mask, bound), bound)
        terms = (scores * shares).sum(1) / totals / sizes.clamp(min=1)[document]
        return num_experts * call.real_sum(terms) / (sizes > 0).sum().clamp(min=1)


@dataclass(frozen=True)
class ImportanceLoss(Loss):
    """CV² of the experts' summed gates."""

    coefficient: float = 0.1
    needs = "scores"

    def value(self, routing: Routing, call: Call, num_experts: int) -> Tensor:
        return _cv_squared(call.real_sum(spread(routing.gates.float(), routing.expert_ids, num_experts)))


@dataclass(frozen=True)
class LoadLoss(Loss):
    """CV² of the experts' expected loads, were each one's noise drawn again. It needs the noisy router."""

    coefficient: float = 0.1
    needs = "noise"

    def value(self, routing: Routing, call: Call, num_experts: int) -> Tensor:
        noisy, top_k = required(routing.selection), routing.expert_ids.shape[1]
        edge = noisy.gather(1, selection.top_k(noisy, top_k + 1)[:, -2:])
        last_in, first_out = edge[:, :1], edge[:, 1:]
        to_beat = torch.where(noisy >= last_in, first_out, last_in)
        lead = (noisy - required(routing.noise) - to_beat) / required(routing.noise_scale).clamp(min=1e-9)
        return _cv_squared(call.real_sum(torch.special.ndtr(lead)))


@dataclass(frozen=True)
class ZLoss(Loss):
    """The mean of `logsumexp(logits)²`, which keeps the logits small."""

    coefficient: float = 1e-3
    needs = "logits"

    def value(self, routing: Routing, call: Call, num_experts: int) -> Tensor:
        squares, inner = required(routing.logits).logsumexp(1).square(), routing.inner_logsumexp
        return call.real_mean(squares if inner is None else squares + inner.square().mean(1))


def count(indices: Tensor, bins: int) -> Tensor:
    """[bins], leaving out the index `bins`. Unlike `torch.bincount` it does not wait for the device."""
    flat = indices.flatten()
    return flat.new_zeros(bins + 1).scatter_add(0, flat, torch.ones_like(flat))[:bins]


def _shares(counts: Tensor) -> Tensor:
    return counts.float() / counts.sum(-1, keepdim=True).clamp(min=1).float()


def _cv_squared(values: Tensor) -> Tensor:
    mean = values.mean()
    return ((values - mean) / mean.clamp(min=TINY)).square().mean()
