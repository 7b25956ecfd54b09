"""Forcing the choice of a transformers router, while its own code computes the gates.

The routers come in dozens of variants, but each chooses with one torch call and derives the gates from that call's
result. So a mode replaces that result and nothing else, and every family keeps its formula and its rounding.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moiety.routing.checkpointing import bookkeeping
from moiety.routing.router import settle

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "softplus": lambda logits: F.softplus(logits).clamp(min=torch.finfo(logits.dtype).tiny).sqrt(),
}


class Steering(TorchFunctionMode):
    """One call of a router. It runs the same operators whether forced or not, as checkpointing requires."""

    def __init__(self, num_experts: int, forced: Tensor | None, training: bool) -> None:
        super().__init__()
        self.training = training
        self.num_experts, self.forced = num_experts, forced  # [T, k], and −1 where the router is free
        self.score: Callable[[Tensor], Tensor] | None = None  # the family's function from logits to scores
        self.selection: Tensor | None = None  # what the choice compared, before any group was ruled out
        self.ruled_out: Tensor | None = None
        self._scored: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name in _SCORES:
            self.score, self._scored = _SCORES[name], (result, args[0])
        return self.revise(name, args, result)

    def revise(self, name: str, args: Any, result: Any) -> Any:
        """What the router gets in place of the result of the torch function `name`."""
        raise NotImplementedError

    def logits(self, returned: Tensor) -> Tensor:
        """Gemma returns its scores where the others return their logits."""
        return self._scored[1] if self._scored is not None and self._scored[0] is returned else returned

    @bookkeeping
    def settled(self, own: Tensor, slots: slice = slice(None)) -> Tensor:
        if self.forced is None or self.forced[:, slots].numel() != own.numel():
            return own
        return settle(own, self.forced[:, slots].reshape(own.shape), None, self.num_experts)


class TopKSteering(Steering):
    """The choice is a `topk` over all experts. One that scores a single group looks alike, and cannot matter."""

    _masked: tuple[Tensor, Tensor] | None = None

    def revise(self, name: str, args: Any, result: Any) -> Any:
        if name == "masked_fill" and args[0].shape[-1] == self.num_experts:
            self._masked, self.ruled_out = (result, args[0]), args[1]
        if name != "topk" or args[0].shape[-1] != self.num_experts:
            return result
        self.selection, ids = args[0], self.settled(result.indices)
        values = args[0].gather(-1, ids)
        if self._masked is not None and self._masked[0] is args[0]:
            # A forced expert may lie in a group that is now ruled out, where some families would read a gate of zero.
            self.selection = self._masked[1]
            values = values.where(ids == result.indices, self.selection.gather(-1, ids))
        return torch.return_types.topk((values, ids))


class TableSteering(Steering):
    """DeepSeek-V4's first layers look their experts up by token id."""

    def revise(self, name: str, args: Any, result: Any) -> Any:
        return self.settled(result) if name == "long" else result


class MixerSteering(Steering):
    """PhiMoE fills its slots in turn. Each gate is a softmax over the experts near the best one that is left."""

    _slot, _maxima = -1, 0

    def revise(self, name: str, args: Any, result: Any) -> Any:
        if name == "max":
            self._maxima += 1
            # Each slot's first maximum is its choice. In training a second one samples, and a third only compares.
            slot, step = divmod(self._maxima - 1, 3 if self.training else 1)
            if step < 2:
                self._slot = slot
                return torch.return_types.max((result.values, self.settled(result.indices, slice(slot, slot + 1))))
        if name == "masked_fill":
            return result.where(self._unforced(result), args[0])
        return result

    @bookkeeping
    def _unforced(self, logits: Tensor) -> Tensor:
        """[T, E]: false for the forced expert, which takes part in the softmax however far behind it is."""
        if self.forced is None:
            return torch.ones_like(logits, dtype=torch.bool)
        return torch.arange(self.num_experts, device=logits.device) != self.forced[:, self._slot, None]
