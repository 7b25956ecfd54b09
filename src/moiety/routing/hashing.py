"""A fixed table from token id to experts."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from moiety.kernels import selection
from moiety.routing.arguments import check_counts
from moiety.routing.router import Router, Scores


class HashRouter(Router):
    """Each token id has `top_k` fixed experts, with gates of `1 / top_k`. Nothing is trained.

    The table is drawn from `seed` or, given each id's frequency in `token_counts`, balanced.
    """

    provides = frozenset()
    table: Tensor

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        vocab_size: int,
        token_counts: Tensor | Sequence[float] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(d_model, num_experts, top_k)
        check_counts(vocab_size=vocab_size)
        self.selection_bias, self.vocab_size, self.seed, self._counts = None, vocab_size, seed, None
        if token_counts is not None:
            counts = self._counts = torch.as_tensor(token_counts, dtype=torch.float64, device="cpu").clone()
            if counts.shape != (vocab_size,) or not (counts.isfinite() & (counts >= 0)).all():
                raise ValueError(f"token_counts must hold {vocab_size} finite counts, none negative: one for each id")
        self.register_buffer("table", torch.empty(vocab_size, top_k, dtype=torch.int32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.table.is_meta:
            return
        if self._counts is None:
            generator = torch.Generator().manual_seed(self.seed)
            for rows in self.table.split(4096):  # all at once, the draws would dwarf the table
                draws = torch.rand(len(rows), self.num_experts, generator=generator, dtype=torch.float32, device="cpu")
                rows.copy_(selection.top_k(draws, self.top_k))
        else:
            self.table.copy_(torch.tensor(_balanced_table(self._counts.tolist(), self.num_experts, self.top_k)))

    def score(self, x: Tensor) -> Scores:
        return Scores()

    def choose(self, scores: Scores, mask: Tensor | None, token_ids: Tensor | None) -> Tensor:
        if token_ids is None:
            raise ValueError("a HashRouter routes by token: pass token_ids")
        try:
            return self.table.index_select(0, token_ids if mask is None else token_ids * mask).long()
        except IndexError as error:
            raise ValueError(f"token_ids must lie between 0 and vocab_size − 1 = {self.vocab_size - 1}") from error

    def weigh(self, scores: Scores, expert_ids: Tensor) -> Tensor:
        return torch.full_like(expert_ids, 1 / self.top_k, dtype=torch.float32)


def _balanced_table(counts: list[float], num_experts: int, top_k: int) -> list[list[int]]:
    """From the most frequent token to the least, give each to the lightest experts."""
    # Unseen tokens add no load, so they would all land on the same experts. They take turns instead.
    table = [[(token * top_k + slot) % num_experts for slot in range(top_k)] for token in range(len(counts))]
    loads = [(0.0, expert) for expert in range(num_experts)]
    for token in sorted((token for token, count in enumerate(counts) if count), key=lambda token: -counts[token]):
        lightest = [heapq.heappop(loads) for _ in range(top_k)]
        table[token] = [expert for _, expert in lightest]
        for load, expert in lightest:
            heapq.heappush(loads, (load + counts[token], expert))
    return table
