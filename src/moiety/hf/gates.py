"""Recognising what a transformers module does between its two products, so that the kernels can fuse it."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import activations

from moiety.hf.swap import is_unobserved
from moiety.kernels import Activation

# By exact type: a subclass may compute anything.
_FUNCTIONS = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}
_PLAIN = {(name, gated): Activation(name, gated) for name in _FUNCTIONS.values() for gated in (False, True)}


def plain_activation(act_fn: Any, gated: bool) -> Activation | None:
    """`act_fn(gate) * up` or `act_fn(up)`, if the kernels have that function."""
    if act_fn is F.silu:
        return _PLAIN["silu", gated]
    name = _FUNCTIONS.get(type(act_fn))
    return _PLAIN[name, gated] if name is not None and is_unobserved(act_fn) else None


def _clamped(act_fn: Any, limit: Any, after: bool = False) -> Activation | None:
    plain = plain_activation(act_fn, gated=True)
    if plain is None or limit is None:
        return plain
    return Activation(plain.function, limit=limit, clamp_after=after) if _is_positive(limit) else None


def _gpt_oss(limit: Any, slope: Any, interleaved: bool = False) -> Activation | None:
    if not (_is_positive(limit) and _is_positive(slope)):
        return None
    return Activation("silu", limit=limit, slope=slope, up_offset=1.0, interleaved=interleaved)


def _is_positive(setting: Any) -> bool:
    return isinstance(setting, (int, float)) and 0 < setting < inf


# By the module of transformers that defines `_apply_gate`. Each rule reads the settings that the method reads.
_RULES: dict[str, Callable[[Any], Activation | None]] = {
    "transformers.integrations.moe": lambda m: plain_activation(m.act_fn, gated=True),
    **{
        f"transformers.models.{family}.modeling_{family}": rule
        for families, rule in [
            ("beam", lambda m: plain_activation(m.act_fn, gated=True)),
            ("deepseek_v4", lambda m: _clamped(m.act_fn, m.limit)),
            ("glm5_next hy_v4 hy_v4_vl", lambda m: _clamped(F.silu, m.swiglu_limit)),
            ("bailing_hybrid step3p7", lambda m: _clamped(m.act_fn, m.limit, after=True)),
            ("gpt_oss", lambda m: _gpt_oss(m.limit, m.alpha, interleaved=True)),
            ("openai_privacy_filter", lambda m: _gpt_oss(m.limit, m.alpha)),
            ("minimax_m3_vl", lambda m: _gpt_oss(m.swiglu_limit, m.swiglu_alpha)),
        ]
        for family in families.split()
    },
}


def known_gate(experts: Any) -> Activation | None:
    """The gate of a hooked experts module as it is set now, or None unless it is transformers' own and known."""
    if not experts.has_gate:
        return plain_activation(experts.act_fn, gated=False)
    method = type(experts)._apply_gate
    rule = _RULES.get(getattr(method, "__module__", ""))
    if rule is None or hasattr(method, "__wrapped__") or "_apply_gate" in experts.__dict__:
        return None
    return rule(experts)


def rule_holds(experts: Any) -> bool:
    """Whether `known_gate` agrees with the module, in case another release of transformers changes a formula."""
    try:
        activation = known_gate(experts)
    except AttributeError:
        return False
    if activation is None:
        return False
    # Every pair of values, from near zero to far past any clamp, in both orders that a layout could read them in.
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    pairs = torch.cartesian_prod(values, values)
    pre = torch.cat([pairs, pairs.flip(1) / 2], 1)
    own = experts._apply_gate if experts.has_gate else experts.act_fn
    return torch.allclose(own(pre.clone()), activation(pre), rtol=1e-4, atol=1e-2)
