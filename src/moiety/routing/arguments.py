"""Checks of settings and inputs that routers, balancing methods and layers share."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

from moiety.kernels.checks import FLOATS, INTEGERS, check_tensor, shape_error


def check_counts(least: int = 1, **counts: object) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}")


def check_number(name: str, value: object, *, zero: bool = True, below: float = math.inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < below or (value == 0 and not zero):
        upper = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be a number, {'at least' if zero else 'above'} 0 and {upper}; got {value!r}")


def check_flags(**flags: object) -> None:
    """None leaves the default. Text such as "false" would count as true."""
    for name, value in flags.items():
        if value not in (None, True, False):
            raise ValueError(f"{name} must be True or False; got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def flat_tokens(x: Tensor, d_model: int) -> Tensor:
    """[..., d] -> [T, d]"""
    check_tensor("x", x, FLOATS)
    if x.dim() == 0 or x.shape[-1] != d_model:
        raise shape_error("x", x.shape, f"[..., {d_model}]")
    return x if x.dim() == 2 else x.reshape(-1, d_model)


def per_token(name: str, values: Tensor | None, x: Tensor, dtype: torch.dtype = torch.int64) -> Tensor | None:
    """One integer or flag for each token of x [..., d], as [T]."""
    if values is None:
        return None
    # A float mask is refused because it may be additive, where 0 marks the real tokens.
    check_tensor(name, values, (torch.bool, *INTEGERS) if dtype == torch.bool else INTEGERS, x.device)
    if values.shape != x.shape[:-1]:
        raise shape_error(name, values.shape, "x.shape[:-1]", x.shape[:-1])
    return values.reshape(-1).to(dtype)


def without_padding(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the padded rows. They may hold NaN, which would reach the weights' gradients even at a factor of zero."""
    return tokens if mask is None else torch.where(mask[:, None], tokens, 0)
