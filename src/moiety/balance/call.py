"""One call of one layer."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True)
class Call:
    """All that a call's result depends on beyond its input and weights. A recomputation gets its first pass's."""

    shape: tuple[int, int]  # sequences, positions
    mask: Tensor | None  # [T], False for padding
    document_ids: Tensor | None  # [T]
    start: int | None  # how many positions a cache holds, if that is known
    training: bool  # the module's mode
    learns: bool  # in training mode, and with a backward pass to come
    visit: int | None = None  # how often the same tokens have passed this layer before, if that is known
    repeated: bool = False
    replayed: bool = False
    forced: Tensor | None = None  # [T, slots]: the ids to use in place of the router's, and −1 where it is free
    admitted: Tensor | None = None  # [T, slots]: the first pass's ids after capacity
    pooled_counts: Tensor | None = None  # [E]: over all ranks and the step so far

    def real_sum(self, values: Tensor) -> Tensor:
        """[T, ...] -> [...], without padding."""
        if self.mask is not None:
            values = values.where(self.mask if values.dim() == 1 else self.mask[:, None], 0)
        return values.sum(0)

    def real_mean(self, values: Tensor) -> Tensor:
        """Zero if all is padding."""
        return self.real_sum(values) / (max(len(values), 1) if self.mask is None else self.mask.sum().clamp(min=1))

    def documents(self, device: torch.device) -> tuple[Tensor, int]:
        """Each token's document [T], and a bound on their number. A document is a run of equal ids within a row."""
        rows, length = self.shape
        row = torch.arange(rows, device=device)[:, None].expand(rows, length)
        if self.document_ids is None:
            return row.flatten(), rows
        ids = self.document_ids.view(rows, length)
        if self.mask is not None:  # padding joins the document before it, so that it cannot split one
            ids = ids.gather(1, (torch.arange(length, device=device) * self.mask.view(rows, length)).cummax(1).values)
        starts = ids != torch.cat([ids[:, :1], ids[:, :-1]], 1)
        return (row * length + starts.cumsum(1)).flatten(), rows * length
