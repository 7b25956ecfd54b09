"""Draws a token from the distribution that transformers would, without sorting or drawing for the whole vocabulary."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Weights = NDArray[np.float32]

_BLOCK = 512
# Shares of the likeliest token's probability. The tokens above one of the first few nearly always hold the nucleus.
_FLOORS = (1e-2, 1e-4, 1e-6)


@dataclass(frozen=True)
class Sampler:
    """A logits processor for one sequence on the CPU. It leaves one token, so greedy search takes that."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, weights = self.candidates(scores[0].numpy())
        choice = _draw(weights)
        result = np.full(scores.shape, -np.inf, np.float32)
        result[0, choice if tokens is None else tokens[choice]] = 0
        return torch.from_numpy(result)

    def candidates(self, logits: Weights) -> tuple[NDArray[np.intp] | None, Weights]:
        """The tokens that pass the filters, or None for all, and their probabilities over the largest."""
        tokens, largest = None, logits.max()
        if not np.isfinite(largest):
            raise ValueError(f"the model gave a score of {largest}, so no token can be drawn")
        if 0 < self.top_k < len(logits):
            tokens = _top(logits, self.top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = logits - largest
            weights /= np.float32(self.temperature)
            np.exp(weights, out=weights)
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            kept = kept[weights[kept] >= self.min_p]
        elif self.min_p > 0:
            kept = np.flatnonzero(weights >= self.min_p)
        else:
            return tokens, weights
        return kept if tokens is None else tokens[kept], weights[kept]


def _top(logits: Weights, k: int) -> NDArray[np.intp]:
    """Ties with the k-th stay."""
    return np.flatnonzero(logits >= np.partition(logits, -k)[-k])


def _nucleus(weights: Weights, top_p: float) -> NDArray[np.intp]:
    """The fewest tokens that hold `top_p` of the weight. Of a tie at the edge, the lower ids stay."""
    wanted = top_p * float(weights.sum())
    for floor in (*_FLOORS, 0):
        tokens = np.flatnonzero(weights > floor)
        near = weights[tokens]
        if float(near.sum()) >= wanted:
            break
    falling = np.sort(near)[::-1]
    count = min(int(falling.cumsum(dtype=np.float64).searchsorted(wanted)) + 1, len(near))
    kept, tied = near > falling[count - 1], np.flatnonzero(near == falling[count - 1])
    kept[tied[: count - np.count_nonzero(kept)]] = True
    return tokens[kept]


def _draw(weights: Weights) -> int:
    """First a block and then its token, because a running sum cannot use vector instructions."""
    first, second = torch.rand(2, dtype=torch.float64).tolist()  # from torch's generator, so its seed holds
    start = _BLOCK * _pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), first)
    return start + _pick(weights[start : start + _BLOCK], second)


def _pick(weights: Weights, uniform: float) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted((1 - uniform) * sums[-1]))  # above 0, so a weight of 0 is never picked
