"""Soft MoE: experts process mixtures of a sequence's tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moiety.kernels import Activation, selection
from moiety.kernels.functional import reshaped
from moiety.layers.dispatcher import Dispatcher
from moiety.layers.experts import Experts
from moiety.routing.arguments import check_counts, flat_tokens, per_token, without_padding
from moiety.routing.initialisation import uniform_by_fan_in
from moiety.routing.router import without_autocast


class SoftMoE(nn.Module):
    """For each sequence X: `L = X Φ`, `slots = softmax_tokens(L)ᵀ X` and `Y = softmax_slots(L) · experts(slots)`.

    Every output depends on the whole sequence, so the layer must be built with `causal=False`.
    With `normalize`, L uses unit rows of X and unit columns of Φ, times a learned scale.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        d_expert: int,
        slots_per_expert: int = 1,
        *,
        causal: bool = True,
        normalize: bool = False,
        activation: str | Activation = "swiglu",
        expert_bias: bool = False,
        expert_norm: bool = False,
    ) -> None:
        super().__init__()
        if causal:
            raise ValueError(
                "SoftMoE mixes later tokens into earlier ones, which would leak them in a causal model; "
                "pass causal=False if the model is not causal"
            )
        check_counts(slots_per_expert=slots_per_expert)
        self.d_model, self.slots_per_expert, self.dispatcher = d_model, slots_per_expert, Dispatcher()
        self.experts = Experts(d_model, d_expert, num_experts, activation, bias=expert_bias, norm=expert_norm)
        self.weight = nn.Parameter(torch.empty(num_experts * slots_per_expert, d_model))  # Φᵀ
        self.scale = nn.Parameter(torch.ones(1)) if normalize else None
        uniform_by_fan_in(self.weight, d_model)

    def reset_parameters(self) -> None:
        """Initialise the whole layer again, as is needed after `to_empty`."""
        self.experts.reset_parameters()
        uniform_by_fan_in(self.weight, self.d_model)
        if self.scale is not None:
            nn.init.ones_(self.scale)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x is [..., positions, d], and `mask` [..., positions]. Padding's output is zero."""
        tokens = flat_tokens(x, self.d_model)
        if x.dim() < 2:
            raise ValueError(f"x must have shape [..., positions, {self.d_model}]; got {list(x.shape)}")
        mask = per_token("mask", mask, x, torch.bool)
        tokens = without_padding(tokens, mask)
        rows, length, slots = math.prod(x.shape[:-2]), x.shape[-2], self.weight.shape[0]
        with without_autocast(x):
            logits = self._logits(tokens).view(rows, length, slots)
            combine = logits.softmax(2)
            if mask is not None:  # not −∞, which would make a sequence of nothing but padding NaN
                real = mask.view(rows, length, 1)
                logits, combine = logits.where(real, torch.finfo(logits.dtype).min), combine * real
            dispatch = logits.softmax(1)
        mixed = (dispatch.mT.to(x.dtype) @ tokens.view(rows, length, self.d_model)).flatten(0, 1)
        ids = (torch.arange(slots, device=x.device) // self.slots_per_expert).repeat(rows)[:, None]
        outputs = self.dispatcher(self.experts, mixed, ids, torch.ones_like(ids, dtype=torch.float32))
        return reshaped(combine.to(outputs.dtype) @ outputs.view(rows, slots, self.d_model), x.shape)

    def _logits(self, tokens: Tensor) -> Tensor:
        if self.scale is None:
            return selection.project(tokens, self.weight)
        directions = F.normalize(self.weight.float(), dim=1) * self.scale.float()
        return selection.project(F.normalize(tokens.float(), dim=1), directions)
