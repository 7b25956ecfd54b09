"""Routers in which each token takes its k best experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moiety.kernels import selection
from moiety.routing.arguments import check_choice, check_counts, check_flags, check_number, flat_tokens
from moiety.routing.initialisation import uniform_by_fan_in
from moiety.routing.router import TINY, Router, Routing, Scores, at, required


def _log_sqrt_softplus(logits: Tensor) -> Tensor:
    # Below −20 softplus is exp to float32's precision, and further down it would underflow.
    return 0.5 * torch.where(logits < -20, logits, F.softplus(logits.clamp(min=-20)).log())


# Each score, and its logarithm up to a constant for each token.
_SCORES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "softmax": (lambda logits: logits.softmax(1), lambda logits: logits),
    "sigmoid": (torch.sigmoid, F.logsigmoid),
    "sqrt_softplus": (lambda logits: _log_sqrt_softplus(logits).exp(), _log_sqrt_softplus),
}


class TopKRouter(Router):
    """`S = top_k(s + selection_bias)` and `g = scale · s[S]`, with `s = score(weight @ x + bias)`.

    renormalize: divide the gates by their sum. The default is `top_k > 1`, since one renormalised gate is a constant.
    bias_on: "logits" takes the top k of the logits plus the selection bias instead.
    groups, top_groups: only the best `top_groups` of `groups` contiguous blocks of experts are eligible.
    group_score: "max" or "top2" (their sum). The default is "max" for softmax and "top2" otherwise.
    jitter: in training, multiply the router's input by U(1 − jitter, 1 + jitter).
    straight_through: in training, also give the router gradient from the experts that it passed over.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        score: str = "softmax",
        renormalize: bool | None = None,
        groups: int = 1,
        top_groups: int | None = None,
        scale: float = 1.0,
        *,
        bias: bool = False,
        bias_on: str = "scores",
        group_score: str | None = None,
        jitter: float = 0.0,
        straight_through: bool = False,
    ) -> None:
        super().__init__(d_model, num_experts, top_k)
        if top_groups is None and groups != 1:
            raise ValueError(f"groups={groups} needs top_groups, the number of groups that a token may use")
        self.groups, self.top_groups = groups, 1 if top_groups is None else top_groups
        self.group_score = group_score or ("max" if score == "softmax" else "top2")
        check_groups(num_experts, top_k, self.groups, self.top_groups)
        check_choice("score", score, _SCORES)
        check_choice("bias_on", bias_on, ("scores", "logits"))
        check_choice("group_score", self.group_score, ("max", "top2"))
        check_flags(renormalize=renormalize, bias=bias, straight_through=straight_through)
        check_number("scale", scale, zero=False)
        check_number("jitter", jitter, below=1)
        self.score_function, self.bias_on, self.scale, self.jitter = score, bias_on, float(scale), float(jitter)
        self.renormalize = top_k > 1 if renormalize is None else renormalize
        self.straight_through = straight_through
        if self.top_groups < self.groups:  # no margin tells when a bias would bring in another group
            self.provides = self.provides - {"margins"}
        self.weight = nn.Parameter(torch.empty(num_experts, d_model))
        self.bias = nn.Parameter(torch.empty(num_experts)) if bias else None
        TopKRouter.reset_parameters(self)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        uniform_by_fan_in(self.weight, self.d_model)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None, expert_ids: Tensor | None = None
    ) -> Routing:
        if mask is None and expert_ids is None and self._is_plain_softmax():
            tokens, bias = flat_tokens(x, self.d_model), required(self.selection_bias)
            if (fused := selection.softmax_top_k(tokens, self.weight, bias, self.top_k, self.renormalize)) is not None:
                return Routing(*fused)
        return super().forward(x, mask, token_ids, expert_ids)

    def _is_plain_softmax(self) -> bool:
        settings = (self.score_function, self.bias_on, self.scale, self.jitter if self.training else 0, self.groups)
        return type(self) is TopKRouter and settings == ("softmax", "scores", 1, 0, 1) and self.bias is None

    def score(self, x: Tensor) -> Scores:
        logits = self._with_bias(self._project(x, self.weight))
        return Scores(logits, *self._rank(logits))

    def weigh(self, scores: Scores, expert_ids: Tensor) -> Tensor:
        if self.renormalize:  # from the logits, because every chosen score may have underflowed to zero
            logits = required(scores.logits) if scores.noise is None else required(scores.logits) + scores.noise
            gates = _SCORES[self.score_function][1](logits.gather(1, expert_ids)).softmax(1)
        else:
            gates = super().weigh(scores, expert_ids)
        return gates if self.scale == 1 else gates * self.scale

    def gate_per_score(self, routing: Routing, others: Tensor) -> Tensor:
        if not self.renormalize:
            return routing.gates.new_full((len(others), 1), self.scale)
        scores = required(routing.scores)
        chosen = at(scores, routing.expert_ids).sum(1, keepdim=True)
        own = at(scores, others)
        return self.scale / own.where(own > chosen, chosen).clamp(min=TINY)

    def _project(self, x: Tensor, weight: Tensor) -> Tensor:
        return selection.project(x, weight, self.jitter if self.training else 0.0)

    def _with_bias(self, logits: Tensor) -> Tensor:
        return logits if self.bias is None else logits + self.bias.float()

    def _rank(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The scores, the selection scores and the eligible experts."""
        scores = _SCORES[self.score_function][0](logits)
        biased = (scores if self.bias_on == "scores" else logits) + required(self.selection_bias)
        if self.top_groups == self.groups:
            return scores, biased, None
        size = self.num_experts // self.groups
        members = biased.detach().reshape(-1, size)
        if self.group_score == "max":
            merit = members.amax(1)
        else:
            merit = members.gather(1, selection.top_k(members, min(2, size))).sum(1)
        best = selection.top_k(merit.view(-1, self.groups), self.top_groups)
        return scores, biased, members_of(best, self.groups, size)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, score={self.score_function!r}, renormalize={self.renormalize}"


class SwitchRouter(TopKRouter):
    """Top-1 with the raw probability as the gate, and jitter in training."""

    def __init__(self, d_model: int, num_experts: int, jitter: float = 0.01) -> None:
        super().__init__(d_model, num_experts, 1, jitter=jitter)


class NoisyTopKRouter(TopKRouter):
    """Top-k of `H = logits + ε · softplus(noise_weight @ x)`, with ε ~ N(0, 1) in training and 0 in evaluation."""

    provides = TopKRouter.provides | {"noise"}

    def __init__(
        self, d_model: int, num_experts: int, top_k: int, renormalize: bool | None = None, *, bias: bool = False
    ) -> None:
        super().__init__(d_model, num_experts, top_k, renormalize=renormalize, bias=bias, bias_on="logits")
        self.noise_weight = nn.Parameter(torch.zeros(num_experts, d_model))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.noise_weight)

    def score(self, x: Tensor) -> Scores:
        if not self.training:
            return super().score(x)
        logits, spread = self._project(x, torch.cat([self.weight, self.noise_weight])).chunk(2, 1)
        logits, noise_scale = self._with_bias(logits).contiguous(), F.softplus(spread.contiguous())
        noise = torch.randn_like(noise_scale) * noise_scale
        return Scores(logits, *self._rank(logits + noise), noise, noise_scale)


def check_groups(num_experts: int, top_k: int, groups: int, top_groups: int) -> None:
    check_counts(groups=groups, top_groups=top_groups)
    if num_experts % groups:
        raise ValueError(f"groups must divide num_experts; {groups} does not divide {num_experts}")
    if top_groups > groups:
        raise ValueError(f"top_groups is {top_groups}, but there are only {groups} groups")
    if top_k > (eligible := top_groups * (num_experts // groups)):
        raise ValueError(f"top_k is {top_k}, but {top_groups} of {groups} groups hold only {eligible} experts")


def members_of(chosen_groups: Tensor, groups: int, size: int) -> Tensor:
    """[T, top_groups] -> [T, E]: whether each expert lies in a chosen group."""
    flags = chosen_groups.new_zeros((chosen_groups.shape[0], groups), dtype=torch.bool).scatter(1, chosen_groups, True)
    return flags[:, :, None].expand(-1, -1, size).flatten(1)
