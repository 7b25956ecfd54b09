"""Steering attention around the slow cases of torch's CPU kernels.

transformers picks the function by a name in the config, which several models can share. So each attention module
gets a view of the config that names our function, and the config itself stays as it is.
"""

import inspect
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moiety.hf import tuned

_NARROW = (torch.bfloat16, torch.float16)
# Below this many queries, widening the cached keys and values costs more than it saves.
_MANY_QUERIES = 16
# torch skips masked keys only in blocks of 512, so at these lengths it does up to twice the work of a causal mask.
_BANDED_LENGTHS = range(384, 1024)
_BAND = 64
# Options that transformers' own function ignores, or that ours take into account.
_HARMLESS = frozenset(
    {"scaling", "is_causal", "sliding_window", "position_ids", "cache_position", "use_cache", "output_router_logits"}
)


class ConfigView:
    """Reads and writes a config, but renames the attention implementations that we wrap."""

    def __init__(self, config: PreTrainedConfig, names: dict[str, str]) -> None:
        self.__dict__.update(_config=config, _names=names)

    @property
    def _attn_implementation(self) -> str:
        name = self._config._attn_implementation
        return self._names.get(name, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_config"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self._config, self._names)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ConfigView":
        return ConfigView(deepcopy(self._config, memo), self._names)


def steer_attention(module: Any) -> None:
    """Does nothing unless the module is an attention layer that finds its function in transformers' table."""
    config = vars(module).get("config")
    if isinstance(config, PreTrainedConfig) and not isinstance(module, PreTrainedModel):
        names = _wrappable(module.__class__)
        if names:
            module.config = ConfigView(config, names)


@cache
def _wrappable(cls: type[nn.Module]) -> dict[str, str]:
    if not cls.__module__.startswith("transformers.models."):
        return {}
    forward = inspect.unwrap(cls.forward)
    used = forward.__code__.co_names
    if (
        "ALL_ATTENTION_FUNCTIONS" not in used
        or forward.__globals__["ALL_ATTENTION_FUNCTIONS"] is not ALL_ATTENTION_FUNCTIONS
    ):
        return {}
    try:
        source = inspect.getsource(forward)
    except OSError:
        return {}
    if '"sdpa"' in source or '"eager"' in source:  # it branches on the name
        return {}
    has_eager = "eager_attention_forward" in used and forward.__module__ == cls.__module__
    return {name: f"moiety_{name}" for name in (("sdpa", "eager") if has_eager else ("sdpa",))}


def _sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """query is [batch, heads, queries, width]; key and value may have fewer heads.

    In training, grad mode must not change the path: a reentrant checkpoint makes its first pass without gradients.
    """
    if query.is_cpu and (dtype := tuned.cpu_product_dtype(query)) in _NARROW:
        many = module.training or query.requires_grad or query.shape[2] >= _MANY_QUERIES
        if dtype in tuned.EMULATED and (many or dtype == torch.float16):
            return _in_float32(_sdpa, module, query, key, value, attention_mask, options)
        if query.shape[2] == 1 and _is_plain(query, key, attention_mask, options):
            return _one_query(query, key, value, attention_mask, options.get("scaling")), None
    if query.is_cpu and attention_mask is None and _is_short_prompt(module, query, key, value, options):
        return _causal_in_bands(query, key, value, options.get("scaling")), None
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)


def _is_plain(query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Whether the call asks for nothing but a scale and a mask that all heads share."""
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and (isinstance(value, Tensor) or value):
            return False
    return query.shape[0] == key.shape[0] and (mask is None or mask.shape[1:] == (1, 1, key.shape[2]))


def _is_short_prompt(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or query.shape[2] not in _BANDED_LENGTHS:
        return False
    causal = options.get("is_causal")
    return (
        (getattr(module, "is_causal", True) if causal is None else causal)
        and query.shape[2:] == key.shape[2:] == value.shape[2:]
        and not (module.training or query.requires_grad or key.requires_grad or value.requires_grad)
        and _is_plain(query, key, None, options)
    )


def _causal_in_bands(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Each band of queries meets only the keys up to its own end."""
    length, bands = query.shape[2], []
    future = query.new_full((_BAND, length + _BAND), -torch.inf).triu(length + 1)
    for start in range(0, length, _BAND):
        stop = min(start + _BAND, length)
        mask = future[: stop - start, length - start : length - start + stop]
        y = nn.functional.scaled_dot_product_attention(
            query[:, :, start:stop], key[:, :, :stop], value[:, :, :stop], mask, scale=scale, enable_gqa=True
        )
        bands.append(y.transpose(1, 2))
    return torch.cat(bands, 1).contiguous()


def _one_query(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """torch is seven times slower on one narrow row than on two, so the heads that share keys become rows."""
    batch, heads, _, width = query.shape
    sharing = heads // key.shape[1]
    rows = query.reshape(batch, -1, sharing, width)
    if sharing == 1:
        rows = rows.repeat(1, 1, 2, 1)
    y = nn.functional.scaled_dot_product_attention(rows, key, value, mask, scale=scale)
    return (y[:, :, :1] if sharing == 1 else y).reshape(batch, 1, heads, -1).contiguous()


def _eager(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **options: Any
) -> Any:
    own = sys.modules[type(module).__module__].eager_attention_forward
    if query.is_cpu and tuned.cpu_product_dtype(query) in tuned.EMULATED and not more:
        return _in_float32(own, module, query, key, value, attention_mask, options)
    return own(module, query, key, value, attention_mask, *more, **options)


def _in_float32(
    own: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    dtype = tuned.cpu_product_dtype(query)
    with torch.autocast("cpu", enabled=False):
        options = {name: _widened(option) for name, option in options.items()}
        y, weights = own(module, query.float(), key.float(), value.float(), _widened(mask), **options)
    return y.to(dtype), None if weights is None else weights.to(dtype)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value


AttentionInterface.register("moiety_sdpa", _sdpa)
AttentionInterface.register("moiety_eager", _eager)
