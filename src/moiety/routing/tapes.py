"""Record the routes of a model's layers, and force them later."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moiety.routing.checkpointing import bookkeeping
from moiety.routing.trace import LayerRoutes, Trace

# The attribute under which a module holds its `balance.Monitor`.
MONITOR = "routing_monitor"
# The attribute under which a routed module that can have none holds the reason.
UNMONITORED = "routing_unmonitored"


def monitored(model: nn.Module) -> list[tuple[str, nn.Module, Any]]:
    """The name, module and monitor of each routed layer."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    layers = []
    for name, module in model.named_modules():
        attributes = vars(module)  # wrappers forward unknown attributes to the module that they wrap
        if UNMONITORED in attributes:
            raise ValueError(attributes[UNMONITORED])
        if MONITOR in attributes:
            layers.append((name, module, attributes[MONITOR]))
    return layers


class Recorder:
    """One layer's calls, each of which continues the same sequences."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts, self._positions = num_experts, 0
        self.pieces: list[Tensor] = []  # [sequences, positions, slots], with −1 for padding

    @bookkeeping
    def add(self, ids: Tensor, shape: tuple[int, int], mask: Tensor | None, start: int | None, again: bool) -> None:
        """`again`: a looped model is sending the last call's tokens through once more, which gives them more slots."""
        ids = ids.to(torch.int16 if self.num_experts < 2**15 else torch.int32)
        piece = (ids if mask is None else ids.where(mask[:, None], -1)).view(*shape, ids.shape[1])
        if again:
            self.pieces[-1] = torch.cat([self.pieces[-1], piece], 2)
            return
        if self.pieces and len(self.pieces[0]) != shape[0]:
            raise ValueError(
                f"a recording follows one batch, but a call with {shape[0]} sequences came after one with "
                f"{len(self.pieces[0])}; record each batch in a block of its own"
            )
        if start is not None and start > self._positions:
            raise ValueError(
                f"the cache holds {start} positions, but {self._positions} were recorded; record from the first token"
            )
        if start is not None and start < self._positions:  # no cache, or one that was cut back
            self.pieces = [torch.cat(self.pieces, 1)[:, :start]]
            self._positions = start
        self.pieces.append(piece)
        self._positions += shape[1]

    def routes(self) -> LayerRoutes:
        ids = torch.cat(self.pieces, 1).cpu() if self.pieces else torch.empty(0, 0, 1, dtype=torch.int16)
        real = ids[:, :, 0] >= 0
        return LayerRoutes.narrowed(ids[real], real.sum(1), self.num_experts)


class Player:
    """Gives a sequence's n-th real token its n-th recorded route, wherever the padding lies."""

    last: Tensor  # what `next` returned

    def __init__(self, routes: LayerRoutes) -> None:
        self.routes, self.played, self._positions = routes, torch.zeros_like(routes.lengths), 0

    @bookkeeping
    def next(self, shape: tuple[int, int], mask: Tensor | None, start: int | None, device: torch.device) -> Tensor:
        """[T, slots], with −1 where nothing was recorded."""
        ids, lengths, _ = self.routes
        if shape[0] != len(lengths):
            raise ValueError(
                f"the trace holds {len(lengths)} sequences, but the batch has {shape[0]}; "
                "replay a micro-batch with its own part, such as trace[2:4]"
            )
        if start and start != self._positions:
            raise ValueError(
                f"the cache holds {start} positions, but {self._positions} were replayed; replay from the first token"
            )
        real = lengths.new_ones(shape, dtype=torch.bool) if mask is None else mask.view(shape).cpu()
        before = torch.zeros_like(lengths) if start == 0 else self.played
        played = before + real.sum(1)
        if (beyond := played > lengths + 1).any():  # only the last sampled token never went through the model
            row = int(beyond.nonzero()[0])
            raise ValueError(
                f"sequence {row} has reached {int(played[row])} tokens, but {int(lengths[row])} were recorded; "
                "pass the padding mask, and replay each forward pass in a block of its own"
            )
        self.played, self._positions = played, (self._positions if start is None else start) + shape[1]
        positions = before[:, None] + real.cumsum(1) - 1
        known = (real & (positions < lengths[:, None])).flatten()
        tokens = (positions + (lengths.cumsum(0) - lengths)[:, None]).flatten()
        forced = lengths.new_full((len(known), ids.shape[1]), -1)
        forced[known] = ids[tokens[known]].long()
        self.last = forced.to(device)
        return self.last


@contextmanager
def record_routes(model: nn.Module) -> Iterator[Trace]:
    """Record one batch, in one forward pass or in the many of `generate`. The trace is filled when the block ends."""
    monitors, trace = _monitors(model), Trace()
    recorders = [Recorder(monitor.num_experts) for monitor in monitors]
    with _attached(monitors, "recorder", recorders):
        yield trace
    trace.layers = [recorder.routes() for recorder in recorders]


@contextmanager
def replay_routes(model: nn.Module, trace: Trace) -> Iterator[None]:
    """Force the recorded experts in one pass over the batch. The gates come from the current router."""
    if not isinstance(trace, Trace):
        raise TypeError(f"trace must come from record_routes or Trace.load; got {type(trace).__name__}")
    monitors = _monitors(model)
    recorded, present = [layer.num_experts for layer in trace.layers], [monitor.num_experts for monitor in monitors]
    if recorded != present:
        raise ValueError(f"the trace has layers of {recorded} experts, but the model has layers of {present}")
    with _attached(monitors, "player", [Player(layer) for layer in trace.layers]):
        yield


def _monitors(model: nn.Module) -> list[Any]:
    monitors = [monitor for _, _, monitor in monitored(model)]
    if not monitors:
        raise ValueError(f"{type(model).__name__} has no layer whose routes Moiety can reach")
    return monitors


@contextmanager
def _attached(monitors: list[Any], role: str, tapes: Sequence[Recorder | Player]) -> Iterator[None]:
    if any(getattr(monitor, role) is not None for monitor in monitors):
        raise RuntimeError(f"the model already has a {role}; blocks of the same kind cannot nest")
    try:
        for monitor, tape in zip(monitors, tapes, strict=True):
            setattr(monitor, role, tape)
        yield
    finally:
        for monitor in monitors:
            setattr(monitor, role, None)
