"""The definition of attention."""

from typing import NamedTuple

import torch
from torch import Tensor


class Settings(NamedTuple):
    """The queries stand at the positions of the last keys."""

    scale: float
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value
    window: int | None = None  # a query sees no key that lies this many positions or more before it
    causal: bool = False  # a query sees no key that lies after it


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    (scale, sinks, window, causal), wide = settings, torch.promote_types(query.dtype, torch.float32)
    (_, heads, queries, _), keys = query.shape, key.shape[2]
    key, value = (tensor.to(wide).repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
    distance = torch.arange(keys - queries, keys, device=key.device)[:, None] - torch.arange(keys, device=key.device)
    visible = (distance >= (0 if causal else -keys - queries)) & (distance < (window or keys))
    scores = (query.to(wide) @ key.mT * scale).where(visible if mask is None else visible & mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.to(wide)[:, None, None])
    weights = (scores - total.where(total != -torch.inf, 0)).exp()
    return (weights @ value).transpose(1, 2).contiguous().to(query.dtype)
