"""Each expert picks its tokens."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from moiety.kernels import selection
from moiety.routing.arguments import check_flags, check_number
from moiety.routing.initialisation import uniform_by_fan_in
from moiety.routing.router import Router, Scores, required

Count = TypeVar("Count", int, Tensor)


class ExpertChoiceRouter(Router):
    """Each expert takes its `ceil(top_k · T / E)` best tokens, at their raw softmax scores. Slot e belongs to expert e.

    With `causal=True` a token goes to every expert whose threshold it beats. The thresholds start at `1 / E`, and
    `update_balance` moves them, as an average with this `decay`, to the score that would have made the cut.
    """

    fills_every_slot = False
    provides = frozenset({"logits", "scores"})
    thresholds: Tensor | None

    def __init__(self, d_model: int, num_experts: int, top_k: int, causal: bool = False, decay: float = 0.9) -> None:
        super().__init__(d_model, num_experts, top_k)
        check_number("decay", decay, below=1)
        check_flags(causal=causal)
        if causal and num_experts == 1:
            raise ValueError("causal Expert Choice needs two experts: with one, every token has the same score")
        self.selection_bias, self.causal, self.decay = None, causal, decay
        self.weight = nn.Parameter(torch.empty(num_experts, d_model))
        self.register_buffer("thresholds", torch.empty(num_experts, dtype=torch.float32) if causal else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        uniform_by_fan_in(self.weight, self.d_model)
        if self.thresholds is not None:
            self.thresholds.fill_(1 / self.num_experts)

    def score(self, x: Tensor) -> Scores:
        logits = selection.project(x, self.weight)
        scores = logits.softmax(1)
        return Scores(logits, scores, scores if self.thresholds is None else scores.detach() - self.thresholds)

    def choose(self, scores: Scores, mask: Tensor | None, token_ids: Tensor | None) -> Tensor:
        values, experts = required(scores.selection).detach(), self.num_experts
        if self.causal:
            taken = values > 0
        elif mask is None:
            count = values.new_full((), self._share(values.shape[0]), dtype=torch.int64)
            taken = selection.best_in_rows(values.T, count).T
        else:
            taken = selection.best_in_rows(values.where(mask[:, None], -1).T, self._share(mask.sum())).T
        return torch.where(taken.contiguous(), torch.arange(experts, device=values.device), experts)

    def max_assignments(self, expert_ids: Tensor) -> int | None:
        if expert_ids.is_cpu and not torch.compiler.is_compiling():
            return int(torch.count_nonzero(expert_ids != self.num_experts))
        return None if self.causal else self.num_experts * self._share(expert_ids.shape[0])

    def _share(self, tokens: Count) -> Count:
        return (tokens * self.top_k + self.num_experts - 1) // self.num_experts
