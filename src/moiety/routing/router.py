"""What every router produces, and the steps that all of them share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moiety.kernels import selection
from moiety.kernels.checks import INTEGERS, check_tensor, shape_error
from moiety.kernels.operators import is_plain
from moiety.routing.arguments import check_counts, flat_tokens, per_token, without_padding
from moiety.routing.checkpointing import bookkeeping

# The floor of a sum of scores that divides. Its square, which the gradient needs, is still a normal float32.
TINY = 1e-18


class Scores(NamedTuple):
    """How well each expert suits each token. All are [T, E], and None where the method has no such thing."""

    logits: Tensor | None = None
    scores: Tensor | None = None
    selection: Tensor | None = None  # what the choice compares; by default the scores plus the selection bias
    eligible: Tensor | None = None  # False outside the token's chosen groups
    noise: Tensor | None = None  # the part of `selection` that was drawn at random
    noise_scale: Tensor | None = None  # and its standard deviation
    inner_logsumexp: Tensor | None = None  # [T, m]: of each further softmax, which `logits` does not show


class Routing(NamedTuple):
    """Each token's experts and gates, [T, slots], and the `Scores` behind them. An empty slot has id E and gate 0."""

    expert_ids: Tensor
    gates: Tensor
    logits: Tensor | None = None
    scores: Tensor | None = None
    selection: Tensor | None = None
    eligible: Tensor | None = None
    noise: Tensor | None = None
    noise_scale: Tensor | None = None
    inner_logsumexp: Tensor | None = None


class Router(nn.Module):
    """A router scores, chooses and weighs. Subclass it and write `score`; the other two steps default to top-k.

    The steps are apart so that a choice can be forced, by a replay or a checkpoint, while the gates stay current.
    """

    causal = True  # whether a token's route ignores the other tokens
    fills_every_slot = True  # whether `choose` never returns E
    straight_through = False
    # Which fields of `Scores` it fills, and "margins" if `selection` alone decides. Layers check their parts by this.
    provides = frozenset({"logits", "scores", "selection", "margins"})
    selection_bias: Tensor | None

    def __init__(self, d_model: int, num_experts: int, top_k: int) -> None:
        super().__init__()
        check_counts(d_model=d_model, num_experts=num_experts, top_k=top_k)
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts")
        self.d_model, self.num_experts, self.top_k = int(d_model), int(num_experts), int(top_k)
        self.register_buffer("selection_bias", torch.zeros(num_experts, dtype=torch.float32))

    def score(self, x: Tensor) -> Scores:
        """Score the tokens x [T, d] in float32. Autocast is off, and padded rows are zero."""
        raise NotImplementedError(f"{type(self).__name__} must define score(self, x)")

    def choose(self, scores: Scores, mask: Tensor | None, token_ids: Tensor | None) -> Tensor:
        """The ids [T, slots], as int64."""
        return selection.top_k(preferences(scores), self.top_k)

    def weigh(self, scores: Scores, expert_ids: Tensor) -> Tensor:
        """The gates [T, slots] of these ids, which all lie below E."""
        return required(scores.scores).gather(1, expert_ids)

    def gate_per_score(self, routing: Routing, others: Tensor) -> Tensor:
        """The scale over the divisor, [T, m] or [T, 1], which turns the scores of experts not chosen into gates.

        A bias can choose experts whose scores are all tiny. A better one then gets no more than they have together.
        """
        scores, ids = required(routing.scores), routing.expert_ids
        gates, chosen = (self._divisor_sum(values, ids, others) for values in (routing.gates, at(scores, ids)))
        return (gates / chosen.clamp(min=TINY)).minimum((gates / at(scores, others).clamp(min=TINY)).clamp(min=1))

    def _divisor_sum(self, values: Tensor, expert_ids: Tensor, others: Tensor) -> Tensor:
        """The sum of `values` over the slots whose divisor each of `others` would share."""
        return values.sum(1, keepdim=True)

    def max_assignments(self, expert_ids: Tensor) -> int | None:
        """A bound on the live slots of the router's own choice, where most are empty."""
        return None

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
        expert_ids: Tensor | None = None,
    ) -> Routing:
        """Route x [..., d]. Padding gets empty slots. `expert_ids` [T, slots] forces the choice, but where it is −1."""
        tokens = flat_tokens(x, self.d_model)
        mask, token_ids = per_token("mask", mask, x, torch.bool), per_token("token_ids", token_ids, x)
        with without_autocast(x):
            scores = self.score(without_padding(tokens, mask))
            if scores.selection is None and scores.scores is not None:
                bias = self.selection_bias
                biased = scores.scores if bias is None else scores.scores + bias
                scores = Scores(scores.logits, scores.scores, biased, *scores[3:])
            ids = settle(self.choose(scores, mask, token_ids), expert_ids, mask, self.num_experts)
            # Only without a graph: a recomputation forces its ids, and must save the tensors that its first pass did.
            if mask is None and expert_ids is None and self.fills_every_slot and not torch.is_grad_enabled():
                return Routing(ids, self.weigh(scores, ids), *scores)
            empty = self.num_experts
            return Routing(ids, self.weigh(scores, ids.clamp(max=empty - 1)).masked_fill(ids == empty, 0), *scores)

    def reset_parameters(self) -> None:
        """A subclass with parameters of its own extends this, to be initialised after a start on the meta device."""
        if type(self).reset_parameters is Router.reset_parameters and any(True for _ in self.parameters()):
            raise NotImplementedError(f"{type(self).__name__} has parameters, so it must define reset_parameters")
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, num_experts={self.num_experts}, top_k={self.top_k}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Buffers follow the device but not the dtype: in bfloat16, a bias of 0.5 would not move by 1e-3."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            if (new := getattr(self, name)).dtype != old.dtype:
                setattr(self, name, new.to(old.dtype) if old.is_meta else old.to(new.device))
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        dtypes = {name: buffer.dtype for name, buffer in self.named_buffers(recurse=False)}
        super()._load_from_state_dict(*arguments, **options)
        for name, dtype in dtypes.items():  # `assign=True` brings the file's own dtype
            setattr(self, name, getattr(self, name).to(dtype))


@bookkeeping
def settle(chosen: Tensor, forced: Tensor | None, mask: Tensor | None, num_experts: int) -> Tensor:
    """The ids to use: `forced` where it is not negative, E for padding, and otherwise the router's own."""
    if forced is not None:
        check_tensor("the forced expert_ids", forced, INTEGERS, chosen.device)
        if forced.shape != chosen.shape:
            raise shape_error("the forced expert_ids", forced.shape, "[T, slots]", chosen.shape)
        if forced.is_cpu and is_plain((forced,)) and forced.numel() and int(forced.max()) > num_experts:
            raise ValueError(f"the forced expert_ids must be at most {num_experts}, which marks an empty slot")
        chosen = torch.where(forced < 0, chosen, forced)
    return chosen if mask is None else chosen.where(mask[:, None], num_experts)


def required(value: Tensor | None) -> Tensor:
    if value is None:
        raise ValueError("the router left out logits, scores or noise that this layer needs; see Router.provides")
    return value


def preferences(scores: Scores | Routing) -> Tensor:
    """The selection scores, and −∞ for the experts that a token may not use."""
    values = required(scores.selection)
    return values if scores.eligible is None else values.detach().where(scores.eligible, -torch.inf)


def at(values: Tensor, expert_ids: Tensor) -> Tensor:
    """[T, E] -> [T, slots], with zero for an empty slot."""
    return F.pad(values, (0, 1)).gather(1, expert_ids)


def spread(values: Tensor, expert_ids: Tensor, num_experts: int) -> Tensor:
    """[T, slots] -> [T, E], with zero for the experts that a token does not use."""
    return values.new_zeros(values.shape[0], num_experts + 1).scatter(1, expert_ids, values)[:, :num_experts]


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    if torch._C._is_any_autocast_enabled() and not x.is_meta:
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()
