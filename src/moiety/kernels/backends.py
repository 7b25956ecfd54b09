"""Which back end serves a call."""

from functools import cache

import torch
from torch import Tensor

from moiety.kernels.reference import Reference

NAMES = ("auto", "reference", "cpu")


def is_tuned(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `backend="auto"` runs Moiety's own kernels on such tensors."""
    return False


def choose(name: str, x: Tensor, rows_per_expert: int = 0) -> Reference:
    return _load("reference")


@cache
def _load(name: str) -> Reference:
    return Reference()
