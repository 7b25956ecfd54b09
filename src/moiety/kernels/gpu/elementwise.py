"""`Activation` in torch's operators and in the rows' own type. SwiGLU, the usual one, takes the fewest passes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moiety.kernels.activation import Activation

_SWIGLU = Activation()


def activate(activation: Activation, pre: Tensor) -> Tensor:
    if activation != _SWIGLU:
        return activation(pre).to(pre.dtype)  # on CUDA, autocast squares in float32
    gate, up = pre.tensor_split(2, 1)
    return F.silu(gate).mul_(up)


def linearize(activation: Activation, pre: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The hidden values, and a function from their gradient, which it may overwrite, to that of `pre`."""
    if activation != _SWIGLU:
        hidden, through, *_ = torch.func.vjp(partial(activate, activation), pre)
        return hidden, lambda d_hidden: through(d_hidden)[0]
    gate, up = pre.tensor_split(2, 1)
    opened = F.silu(gate)

    def through_swiglu(d_hidden: Tensor) -> Tensor:
        """Writes both halves where they belong. Autograd would join them by a copy."""
        d_pre = pre.new_empty(pre.shape)
        d_gate, d_up = d_pre.tensor_split(2, 1)
        torch.mul(d_hidden, opened, out=d_up)
        torch.ops.aten.silu_backward.grad_input(d_hidden.mul_(up), gate, grad_input=d_gate)
        return d_pre

    return opened * up, through_swiglu
