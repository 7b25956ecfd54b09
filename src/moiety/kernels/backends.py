"""Which back end serves a call."""

from functools import cache

import torch
from torch import Tensor

from moiety.kernels.cpu import amx, isa
from moiety.kernels.gpu import choice as gpu
from moiety.kernels.reference import Reference

NAMES = ("auto", "reference", "cpu", "triton", "grouped_mm")
REFERENCE, AMX = Reference(), amx.Amx()
_CPU_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


@torch.compiler.assume_constant_result
def _has_vectors() -> bool:
    return isa.selected() is not None


def is_tuned(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `backend="auto"` runs Moiety's own kernels on such tensors."""
    if device.type == "cpu":
        return dtype in _CPU_DTYPES and _has_vectors()
    return gpu.is_tuned(device, dtype)


def choose(name: str, x: Tensor, rows_per_expert: int = 0) -> Reference:
    if name == "auto":
        if not x.is_cpu:
            return gpu.automatic(x)
        instructions = isa.selected()
        if instructions is None or x.dtype not in _CPU_DTYPES:
            return REFERENCE
        if rows_per_expert >= amx.FEWEST_ROWS and x.dtype == torch.bfloat16 and isa.has_amx():
            return AMX
        return _cpu(instructions)
    if name == "cpu":
        if not x.is_cpu or x.dtype not in _CPU_DTYPES:
            raise ValueError(
                f"backend 'cpu' takes float32, bfloat16 or float16 on the CPU; got {x.dtype} on {x.device}"
            )
        if (instructions := isa.selected()) is None:
            raise ValueError("backend 'cpu' needs a processor with AVX2 or NEON")
        return _cpu(instructions)
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {name!r}")
    return REFERENCE if name == "reference" else gpu.by_name(name, x)


@cache
def _cpu(instructions: isa.InstructionSet) -> Reference:
    from moiety.kernels.cpu.backend import Cpu  # imports Numba, which a GPU user never needs

    return Cpu(instructions)
