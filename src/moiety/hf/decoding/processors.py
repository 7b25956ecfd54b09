"""Logits processors of transformers that would cost a tenth of a token's time, with the same results for less."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    PrefixConstrainedLogitsProcessor,
    TopPLogitsWarper,
)


def is_stock(callback: Any) -> bool:
    """Whether it leaves the model alone."""
    known = type(callback).__module__.startswith(("transformers.generation.", "moiety."))
    return known and not isinstance(callback, PrefixConstrainedLogitsProcessor)


def quicker(processor: Any) -> Any:
    if type(processor) in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
        return _NoEnd(processor)
    return (
        _TopP(processor) if type(processor) is TopPLogitsWarper and processor.filter_value == -torch.inf else processor
    )


class _NoEnd:
    """Theirs searches the whole vocabulary for the end tokens, on every step."""

    def __init__(self, own: Any) -> None:
        is_new = isinstance(own, MinNewTokensLengthLogitsProcessor)
        self.length = own.prompt_length_to_skip + own.min_new_tokens if is_new else own.min_length
        self.own, self.ends = own, own.eos_token_id.flatten().tolist()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[-1] >= self.length:
            return scores
        if scores.dtype != torch.float32:
            return self.own(input_ids, scores)
        values = scores.numpy().copy()  # torch would wake its threads for this
        values[:, [end for end in self.ends if 0 <= end < values.shape[1]]] = -torch.inf
        return torch.from_numpy(values)


class _TopP:
    """Theirs sorts the whole vocabulary, though top-k has usually left only a few tokens."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        left = torch.from_numpy((scores.float().numpy() != -torch.inf).any(0).nonzero()[0])
        if not 0 < len(left) <= scores.shape[-1] // 2:
            return self.own(input_ids, scores)
        return scores.index_copy(1, left, self.own(input_ids, scores.index_select(1, left)))
