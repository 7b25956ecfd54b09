"""Experts that stay on the CPU while the rest of the model is on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moiety.layers.dispatcher import Dispatcher


def is_left_behind(weight: Tensor, x: Tensor) -> bool:
    """Asked at each call, so that it follows `.to()`."""
    return weight.is_cpu and not x.is_cpu


class ToCpu(Dispatcher):
    """Moves the tokens, which are far smaller than the weights that they need. Gradients take the same way back."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # the experts': a GPU's autocast does not reach the CPU

    def __call__(
        self, experts: Callable[..., Tensor], x: Tensor, expert_ids: Tensor, gates: Tensor, **options: Any
    ) -> Tensor:
        return experts(x.cpu().to(self.dtype), expert_ids.cpu(), gates.cpu(), **options).to(x.device, x.dtype)
