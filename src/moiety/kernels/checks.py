"""Argument checks. Kernels work on raw addresses, so nothing reaches one without passing these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moiety.kernels.weights import Parts, PerExpert, Weight

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, value: Tensor, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}; got {value.dtype}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got layout {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {device}")


def shape_error(name: str, shape: Sequence[int], legend: str, expected: Sequence[int] | None = None) -> ValueError:
    sizes = "" if expected is None else f" = {list(expected)}"
    return ValueError(f"{name} must have shape {legend}{sizes}; got {list(shape)}")


def checked_weight(name: str, weight: Weight, x: Tensor, autocast: bool) -> Parts:
    per_expert = isinstance(weight, PerExpert)
    parts = weight.matrices if isinstance(weight, PerExpert) else [weight]
    if not parts:
        raise ValueError(f"{name} holds no experts")
    first, dtypes, device = parts[0], FLOATS[:3] if autocast else (x.dtype,), x.device
    check_tensor(name, first, dtypes, device)
    if per_expert:
        for part in parts:
            check_tensor(name, part, (first.dtype,), device)
            if part.dim() != 2 or part.shape != first.shape or part.stride() != first.stride():
                raise ValueError(f"{name} must hold matrices [out, in] that all have the same shape and strides")
    elif first.dim() != 3:
        raise shape_error(name, first.shape, "[E, out, in]")
    elif first.shape[0] == 0:
        raise ValueError(f"{name} holds no experts")
    return in_product_dtype(parts, x) if autocast else parts


def in_product_dtype(weight: Parts, x: Tensor) -> Parts:
    """For autocast. float32 stays as it is, and the kernels narrow it as they read."""
    return weight if weight[0].dtype in (x.dtype, torch.float32) else [part.to(x.dtype) for part in weight]


def checked_bias(name: str, bias: Tensor | None, weight: Parts, shape: tuple[int, ...]) -> Tensor | None:
    if bias is None:
        return None
    check_tensor(name, bias, FLOATS, weight[0].device)
    if bias.shape != shape:
        raise shape_error(name, bias.shape, "[E, out]" if len(shape) == 2 else "[out]", shape)
    return bias.to(weight[0].dtype)


def checked_max_rows(expert_ids: Tensor, max_assignments: int | None) -> int:
    if expert_ids.dim() != 2:
        raise shape_error("expert_ids", expert_ids.shape, "[T, k]")
    if max_assignments is None:
        return expert_ids.numel()
    if not isinstance(max_assignments, (int, torch.SymInt)) or max_assignments < 0:
        raise ValueError(f"max_assignments must be a count; got {max_assignments!r}")
    return min(max_assignments, expert_ids.numel())
