"""Large results in huge pages. Faulting in small pages can cost more than the arithmetic."""

import math

import numpy as np
import torch
from torch import Tensor

LARGE = 4 << 20  # from this size on, NumPy asks Linux for huge pages


def allocate(shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    """A contiguous tensor. Large zeroed ones come from the system untouched, so zeros that stay zero are free."""
    count = math.prod(shape)
    if count * dtype.itemsize < LARGE:
        return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device="cpu")
    memory = (np.zeros if zeroed else np.empty)(count * dtype.itemsize + 64, np.uint8)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % 64).resize_(shape)
