"""Losses that wait for `balance_loss`."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moiety.routing.checkpointing import bookkeeping


@dataclass(eq=False)
class _Entry:
    loss: Tensor
    scope: int = 0  # the most layers that it was read with; logging one layer does not use it up for the model
    closed: bool = False  # its pass is over, so it does not add to a later one

    def close(self, *_: Any) -> None:
        self.closed = True


class PendingLosses:
    """The loss of a layer's last call, and of earlier calls whose output still awaits a backward pass.

    An earlier loss belongs to its output's graph and is freed with it. So a layer that a model calls twice counts
    twice, while forward passes that nobody uses leave nothing behind.
    """

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return PendingLosses, ()  # a copy of the model has run no pass

    def clear(self) -> None:
        self._entries: list[weakref.ref[_Entry]] = []
        self._kept: list[_Entry] = []

    def _alive(self) -> list[_Entry]:
        return [entry for reference in self._entries if (entry := reference()) is not None]

    @bookkeeping
    def add(self, loss: Tensor, gates: Tensor) -> Tensor:
        """Returns the gates that the layer's output must be computed from."""
        entry = _Entry(loss)
        self._entries = [weakref.ref(each) for each in (*self._alive(), entry) if not each.closed]
        self._kept = [entry]
        gates = gates.view_as(gates)  # a node that no loss depends on, or the two would keep each other alive
        if gates.grad_fn is not None:
            gates.grad_fn.register_prehook(entry.close)
        return gates

    def has_unread(self, scope: int = 1) -> bool:
        return any(entry.scope < scope for entry in self._alive())

    def read(self, scope: int) -> list[Tensor]:
        self._kept = self._alive()
        for entry in self._kept:
            entry.scope, entry.closed = max(entry.scope, scope), True
        return [entry.loss for entry in self._kept]

    def close(self) -> None:
        """An evaluation has begun. Unread losses can still be read, until the next training call."""
        if self._entries:
            if not self.has_unread():
                self.clear()
            for entry in self._alive():
                entry.close()
