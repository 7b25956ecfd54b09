"""When a kernel that is neither an operator nor differentiable may stand in for torch's operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moiety.kernels.operators import is_plain


def is_inference(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing traces these tensors, and nothing needs a derivative by them. The first must not be None."""
    return (
        is_plain(tensors)
        and not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors))
        and forward_ad._current_level < 0
    )
