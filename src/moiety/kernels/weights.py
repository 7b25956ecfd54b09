"""How the experts' matrices are stored."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class PerExpert:
    """One `[out, in]` tensor for each expert, used where it lies in place of a stacked `[E, out, in]` tensor."""

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        self.matrices = list(matrices)


Weight = Tensor | PerExpert

# A weight as operators and back ends see it: one [E, out, in] tensor, or E tensors [out, in] of equal strides.
Parts = list[Tensor]


def shape_of(weight: Parts) -> Sequence[int]:
    """(E, out, in)"""
    first = weight[0]
    return first.shape if first.dim() == 3 else (len(weight), *first.shape)


def from_parts(weight: Parts) -> Weight:
    return weight[0] if len(weight) == 1 and weight[0].dim() == 3 else PerExpert(weight)


def matrix(weight: Parts, expert: int) -> Tensor:
    return weight[0][expert] if weight[0].dim() == 3 else weight[expert]


def stacked(weight: Parts) -> Tensor:
    """Copies per-expert storage."""
    return weight[0] if weight[0].dim() == 3 else torch.stack(weight)


def transposed(weight: Parts) -> Parts:
    return [part.mT for part in weight]


def is_transposed(weight: Parts) -> bool:
    """Whether memory holds `[in, out]`. A gradient takes its weight's order, or autograd would copy it."""
    return weight[0].stride(-2) == 1 and weight[0].stride(-1) != 1
