"""Recorded routes, and their file."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moiety.storage import load_tensors, save_tensors

FORMAT, VERSION = "moiety.routes", 1
_ID_TYPES = (torch.uint8, torch.int16, torch.int32)


class LayerRoutes(NamedTuple):
    """One layer's routes, without padding: the first sequence's tokens, then the second's, and so on."""

    expert_ids: Tensor  # [tokens, slots], in the narrowest type that holds them
    lengths: Tensor  # [sequences]
    num_experts: int

    @staticmethod
    def narrowed(expert_ids: Tensor, lengths: Tensor, num_experts: int) -> "LayerRoutes":
        largest = int(expert_ids.max()) if expert_ids.numel() else 0
        dtype = next(dtype for dtype in _ID_TYPES if largest <= torch.iinfo(dtype).max)
        return LayerRoutes(expert_ids.to("cpu", dtype), lengths.cpu(), num_experts)


class Trace:
    """The experts that each layer chose for each real token of a batch. Index it as you would the batch."""

    def __init__(self, layers: Sequence[LayerRoutes] = ()) -> None:
        self.layers = list(layers)

    def __len__(self) -> int:
        return max((len(layer.lengths) for layer in self.layers), default=0)

    def __getitem__(self, sequences: int | slice | Sequence[int] | Tensor) -> "Trace":
        index = list(sequences) if isinstance(sequences, Sequence) else sequences
        rows = torch.arange(len(self))[index.cpu() if isinstance(index, Tensor) else index].reshape(-1)
        return Trace([_select(layer, rows) if len(layer.lengths) else layer for layer in self.layers])

    def __repr__(self) -> str:
        return f"Trace({len(self.layers)} layers, {len(self)} sequences)"

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        if not self.layers:
            raise ValueError("the trace is empty: it is filled when the `with record_routes(...)` block ends")
        tensors = {"num_experts": torch.tensor([layer.num_experts for layer in self.layers])}
        for index, layer in enumerate(self.layers):
            tensors |= {f"{index}.expert_ids": layer.expert_ids, f"{index}.lengths": layer.lengths}
        save_tensors(path, tensors, FORMAT, VERSION, overwrite)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Trace":
        tensors = load_tensors(path, FORMAT, VERSION)
        try:
            layers = [
                LayerRoutes(tensors[f"{index}.expert_ids"], tensors[f"{index}.lengths"], experts)
                for index, experts in enumerate(tensors["num_experts"].flatten().tolist())
            ]
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks the tensor {error}") from None
        for index, layer in enumerate(layers):
            if not _is_consistent(layer):
                raise ValueError(f"{path} is damaged: layer {index} has ids out of range, or lengths that do not fit")
        return Trace(layers)


def _select(layer: LayerRoutes, rows: Tensor) -> LayerRoutes:
    lengths = layer.lengths[rows]
    shifts = layer.lengths.cumsum(0)[rows] - lengths.cumsum(0)
    tokens = torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)
    return LayerRoutes(layer.expert_ids[tokens], lengths, layer.num_experts)


def _is_consistent(layer: LayerRoutes) -> bool:
    ids, lengths, experts = layer
    if ids.dtype not in _ID_TYPES or ids.dim() != 2 or lengths.dtype != torch.int64 or lengths.dim() != 1:
        return False
    in_range = ids.numel() == 0 or (int(ids.min()) >= 0 and int(ids.max()) <= experts)
    return in_range and bool((lengths >= 0).all()) and sum(lengths.tolist()) == len(ids)
