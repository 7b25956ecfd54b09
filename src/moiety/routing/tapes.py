"""Record the routes of a model's layers, and force them later."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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


class Tape:
    """Follows one layer through a batch. A looped model sends the same tokens through it on several visits."""

    def __init__(self) -> None:
        self.positions = 0
        self.calls: int | None = None  # in the model's running forward pass

    def locate(self, length: int, start: int | None, visit: int | None) -> tuple[int, int]:
        """The call's first position and its visit, where the caller does not know them."""
        if visit is None:
            visit, self.calls = self.calls or 0, None if self.calls is None else self.calls + 1
        if start is None:  # without a cache, each step brings every earlier position again, and one more
            start = 0 if length == self.positions + 1 else self.positions
        return start, visit


class Recorder(Tape):
    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.pieces: list[Tensor] = []  # [sequences, positions, visits, slots], with −1 for padding

    @bookkeeping
    def add(
        self, ids: Tensor, shape: tuple[int, int], mask: Tensor | None, start: int | None, visit: int | None
    ) -> None:
        start, visit = self.locate(shape[1], start, visit)
        ids = ids.to(torch.int16 if self.num_experts < 2**15 else torch.int32)
        piece = (ids if mask is None else ids.where(mask[:, None], -1)).view(*shape, 1, ids.shape[1])
        if visit:
            if self.pieces[-1].shape[:2] != shape:
                raise ValueError("a layer that one forward pass calls several times must get the same tokens each time")
            self.pieces[-1] = torch.cat([self.pieces[-1], piece], 2)
            return
        if start == 0 and 0 < shape[1] <= self.positions:
            raise ValueError("a recording follows one batch, but another began; record each in a block of its own")
        if self.pieces and len(self.pieces[0]) != shape[0]:
            raise ValueError(
                f"a recording follows one batch, but a call with {shape[0]} sequences came after one with "
                f"{len(self.pieces[0])}; record each batch in a block of its own"
            )
        if start > self.positions:
            raise ValueError(
                f"the cache holds {start} positions, but {self.positions} were recorded; record from the first token"
            )
        if start < self.positions:  # no cache, or one that was cut back
            self.pieces = [self._joined()[:, :start]] if start else []
        self.pieces.append(piece)
        self.positions = start + shape[1]

    def routes(self) -> LayerRoutes:
        ids = self._joined().cpu() if self.pieces else torch.empty(0, 0, 1, 1, dtype=torch.int16)
        real = ids[:, :, 0, 0] >= 0
        tokens = ids[real].flatten(1)
        if (tokens < 0).any():
            raise ValueError("a layer that one forward pass calls several times must get the same mask each time")
        return LayerRoutes.narrowed(tokens, real.sum(1), self.num_experts, ids.shape[2])

    def _joined(self) -> Tensor:
        if len({piece.shape[2] for piece in self.pieces}) > 1:
            raise ValueError("every recorded forward pass must call a layer the same number of times")
        return torch.cat(self.pieces, 1)


class Player(Tape):
    """Gives a sequence's n-th real token its n-th recorded route, wherever the padding lies."""

    def __init__(self, routes: LayerRoutes) -> None:
        super().__init__()
        self.routes, self.played = routes, torch.zeros_like(routes.lengths)
        self._visits: Sequence[Tensor] = ()

    @bookkeeping
    def next(
        self, shape: tuple[int, int], mask: Tensor | None, start: int | None, visit: int | None, device: torch.device
    ) -> Tensor:
        """[T, slots], with −1 where nothing was recorded."""
        start, visit = self.locate(shape[1], start, visit)
        if not visit:
            self._visits = self._advance(shape, mask, start).to(device).tensor_split(self.routes.visits, 1)
        if visit >= len(self._visits):
            raise ValueError("this forward pass calls a layer more often than the recorded ones did")
        return self._visits[visit]

    def _advance(self, shape: tuple[int, int], mask: Tensor | None, start: int) -> Tensor:
        ids, lengths = self.routes.expert_ids, self.routes.lengths
        if shape[0] != len(lengths):
            raise ValueError(
                f"the trace holds {len(lengths)} sequences, but the batch has {shape[0]}; "
                "replay a micro-batch with its own part, such as trace[2:4]"
            )
        if start and start != self.positions:
            raise ValueError(
                f"the cache holds {start} positions, but {self.positions} were replayed; replay from the first token"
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
        self.played, self.positions = played, start + shape[1]
        positions = before[:, None] + real.cumsum(1) - 1
        known = (real & (positions < lengths[:, None])).flatten()
        tokens = (positions + (lengths.cumsum(0) - lengths)[:, None]).flatten()
        forced = lengths.new_full((len(known), ids.shape[1]), -1)
        forced[known] = ids[tokens[known]].long()
        return forced


@contextmanager
def record_routes(model: nn.Module) -> Iterator[Trace]:
    """Record one batch, in one forward pass or in the many of `generate`. The trace is filled when the block ends."""
    monitors, trace = _monitors(model), Trace()
    recorders = [Recorder(monitor.num_experts) for monitor in monitors]
    with _attached(model, monitors, "recorder", recorders):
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
    with _attached(model, monitors, "player", [Player(layer) for layer in trace.layers]):
        yield


def _monitors(model: nn.Module) -> list[Any]:
    monitors = [monitor for _, _, monitor in monitored(model)]
    if not monitors:
        raise ValueError(f"{type(model).__name__} has no layer whose routes Moiety can reach")
    return monitors


@contextmanager
def _attached(model: nn.Module, monitors: list[Any], role: str, tapes: Sequence[Tape]) -> Iterator[None]:
    if any(getattr(monitor, role) is not None for monitor in monitors):
        raise RuntimeError(f"the model already has a {role}; blocks of the same kind cannot nest")

    @torch._disable_dynamo
    def set_calls(calls: int | None, *_: Any) -> None:
        for tape in tapes:
            tape.calls = calls

    with (
        model.register_forward_pre_hook(partial(set_calls, 0)),
        model.register_forward_hook(partial(set_calls, None), always_call=True),
    ):
        try:
            for monitor, tape in zip(monitors, tapes, strict=True):
                setattr(monitor, role, tape)
            yield
        finally:
            for monitor in monitors:
                setattr(monitor, role, None)
