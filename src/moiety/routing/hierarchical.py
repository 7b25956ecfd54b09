"""A first gate picks groups, and a second picks experts within each."""

import torch
from torch import Tensor, nn

from moiety.kernels import selection
from moiety.routing.arguments import check_flags
from moiety.routing.initialisation import uniform_by_fan_in
from moiety.routing.router import Router, Scores, at, required, spread
from moiety.routing.top_k import check_groups, members_of


class HierarchicalRouter(Router):
    """`g = G(x)[group] · G_group(x)[expert]`: `top_groups` groups, and `top_k / top_groups` experts in each.

    Both gates are softmaxes, and `scores` is their product. By default a level is renormalised if it picks more than
    one. The selection bias shifts the choice within a group, and its mean over a group the choice of groups.
    """

    provides = frozenset({"logits", "scores", "selection"})

    def __init__(
        self, d_model: int, num_experts: int, top_k: int, groups: int, top_groups: int, renormalize: bool | None = None
    ) -> None:
        super().__init__(d_model, num_experts, top_k)
        check_groups(num_experts, top_k, groups, top_groups)
        check_flags(renormalize=renormalize)
        if top_k % top_groups:
            raise ValueError(f"each group gives the same number of experts, but {top_groups} does not divide {top_k}")
        self.groups, self.top_groups, self.renormalize = groups, top_groups, renormalize
        self.group_size, self.per_group = num_experts // groups, top_k // top_groups
        self.group_weight = nn.Parameter(torch.empty(groups, d_model))
        self.weight = nn.Parameter(torch.empty(num_experts, d_model))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        uniform_by_fan_in(self.group_weight, self.d_model)
        uniform_by_fan_in(self.weight, self.d_model)

    def score(self, x: Tensor) -> Scores:
        # One product for all groups costs less than gathering each group's tokens. The others' logits go unused.
        both = selection.project(x, torch.cat([self.group_weight, self.weight]))
        outer, inner = both[:, : self.groups], both[:, self.groups :].unflatten(1, (self.groups, -1))
        totals = inner.logsumexp(2)
        inner = inner - totals[:, :, None]
        logits = (outer[:, :, None] + inner).flatten(1)  # a group's logsumexp is its first gate's logit
        bias = required(self.selection_bias)
        merit = outer.detach().softmax(1) + bias.view(self.groups, -1).mean(1)
        best = selection.top_k(merit, self.top_groups)
        eligible, biased = members_of(best, self.groups, self.group_size), inner.detach().exp().flatten(1) + bias
        return Scores(logits, logits.softmax(1), biased, eligible, inner_logsumexp=totals.gather(1, best))

    def choose(self, scores: Scores, mask: Tensor | None, token_ids: Tensor | None) -> Tensor:
        size = self.group_size
        groups = selection.top_k(required(scores.eligible)[:, ::size].float(), self.top_groups)[:, :, None]
        members = required(scores.selection).unflatten(1, (-1, size)).gather(1, groups.expand(-1, -1, size))
        within = selection.top_k(members.flatten(0, 1), self.per_group).view(-1, self.top_groups, self.per_group)
        return (groups * size + within).flatten(1)

    def weigh(self, scores: Scores, expert_ids: Tensor) -> Tensor:
        logits = required(scores.logits)
        outer = logits.unflatten(1, (self.groups, -1)).logsumexp(2)
        groups = expert_ids[:, :: self.per_group] // self.group_size
        chosen_outer = outer.gather(1, groups)
        inner = logits.gather(1, expert_ids).unflatten(1, (self.top_groups, -1))
        first = chosen_outer.softmax(1) if self._renormalizes(self.top_groups) else outer.softmax(1).gather(1, groups)
        total = inner.logsumexp(2) if self._renormalizes(self.per_group) else chosen_outer
        return (first[:, :, None] * (inner - total[:, :, None]).clamp(max=0).exp()).flatten(1)

    def _divisor_sum(self, values: Tensor, expert_ids: Tensor, others: Tensor) -> Tensor:
        by_expert = spread(values, expert_ids, self.num_experts)
        return at(by_expert.unflatten(1, (self.groups, -1)).sum(2), others // self.group_size)

    def _renormalizes(self, picks: int) -> bool:
        return picks > 1 if self.renormalize is None else self.renormalize
