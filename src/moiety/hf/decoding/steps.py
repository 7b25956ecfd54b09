"""One traced step, and running it on a call's own tensors and cache."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten
from transformers import Cache
from transformers.utils import ModelOutput

from moiety.hf.decoding.guard import Guard, patch
from moiety.hf.decoding.rehearsal import PAST_FIELDS, Rehearsal
from moiety.hf.decoding.rooms import ROOMS, Kind, Room
from moiety.hf.passes import cache_start, running, without_finished
from moiety.kernels.step.graph import Untraceable


class Step:
    """`failure` tells why it could not be traced. That is remembered for as long as the guard holds, too."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], given: dict[str, Any], cache_name: str | None, rows: int
    ) -> None:
        self.guard, self.failure, rehearsal = Guard(module), "", Rehearsal(module, rows)
        try:
            if name := patch(module):
                raise Untraceable(f"{name} runs code of its own")
            self.program = rehearsal.run(forward, given, cache_name)
            self.guard.watch(rehearsal.tracer.outside)
            if not self.guard.holds(module):
                raise Untraceable("it changes its own attributes")
        except Exception as error:  # a stand-in can trip a model in any way; a true fault shows in the real call
            self.failure = str(error) if isinstance(error, Untraceable) else f"tracing raised {error!r}"
            self.guard = Guard(module)
            return
        self._structure, self._leaves, self._pasts = rehearsal.structure, rehearsal.leaves, rehearsal.pasts
        blank = tree_unflatten([torch.empty(0)] * len(self._leaves), self._structure)
        is_flat = isinstance(blank, ModelOutput) and all(isinstance(value, Tensor) for value in blank.values())
        self._fields = (type(blank), vars(blank), list(blank)) if is_flat else None
        self._monitors = [monitor for monitor, _ in rehearsal.routes]
        self._layers: dict[Kind, list[int]] = {}
        for layer, kind in sorted(rehearsal.kinds.items()):
            self._layers.setdefault(kind, []).append(layer)
        self._linked: dict[Kind, array[int]] = {}  # the span of the room that `_pasts` points to
        *self._inputs, length, real = self.program.inputs
        self._length, self._real = length.numpy(), real.numpy()[:, 0]

    def __call__(self, given: dict[str, Any], cache: Any, mask: Any) -> Any:
        """The module's output, or None if this call must run as usual."""
        taped = [monitor for monitor in self._monitors if monitor.player or monitor.recorder]
        if taped and (cache is None or any(monitor.player for monitor in taped)):
            return None
        real = running.passes[0].mask if running.passes else None
        held: Any = ()
        if cache is not None:
            self._length[...] = length = cache.get_seq_length()
            if mask is not None and mask.shape != (len(self._real), length + 1):
                return None
            visible = (
                None
                if mask is None or np.count_nonzero(flags := mask.numpy()) == flags.size
                else np.not_equal(flags, 0, order="C")
            )
            if (held := self._enter(cache, visible)) is None:
                return None
            if len(self._real) > 1 or (visible is not None and not visible[0, -1]):
                real = without_finished(None if mask is None else mask[:, -1].bool(), len(self._real))
        if real is not None and real.shape != self._real.shape:
            return None
        start = cache_start(given | {"cache": cache}) if taped else None

        self._real[:] = True if real is None else real.numpy()
        for target, value in zip(self._inputs, (v for v in given.values() if isinstance(v, Tensor)), strict=True):
            target.copy_(value)
        _pinned = self.guard.pinned()
        if not (self.guard.is_safe and self.program.run()):
            return None
        for room, layers in held:
            room.advance(layers)
        outputs = iter(self.program.outputs)
        leaves = [
            next(outputs).clone() if kind is Tensor else cache if kind is Cache else None for kind in self._leaves
        ]
        for index, (monitor, ids) in enumerate(zip(self._monitors, outputs, strict=True) if taped else ()):
            if monitor.recorder:
                monitor.recorder.add(ids, (len(ids), 1), real, start, self._monitors[:index].count(monitor))
        if self._fields is None:
            return tree_unflatten(leaves, self._structure)
        kind, settings, names = self._fields  # its constructor would take longer than a layer
        output: Any = OrderedDict.__new__(kind)
        vars(output).update(settings)
        for name, leaf in zip(names, leaves, strict=True):
            output[name] = leaf
        return output

    def _enter(self, cache: Any, visible: Any) -> list[tuple[Room, list[Any]]] | None:
        """Point the program at the cache's rooms, and at the mask."""
        own, held = ROOMS.setdefault(cache, {}), []
        mask = (0, 0) if visible is None else (visible.ctypes.data + visible.shape[1], visible.shape[1])
        for kind, indices in self._layers.items():
            if indices[-1] >= len(cache.layers):
                return None
            layers = list(map(cache.layers.__getitem__, indices))
            room = Room.of(kind, layers, own.get(kind))
            if room is None or room.stop - room.first > self._length:
                return None
            own[kind], room.span[:] = room, array("q", (room.first, room.stop, *mask))
            if self._linked.get(kind) is not room.span:
                self._linked.pop(kind, None)  # Ctrl-C may come at any point
                for index, place in zip(indices, room.places(), strict=True):
                    self._pasts[index * PAST_FIELDS : (index + 1) * PAST_FIELDS] = array("q", place)
                self._linked[kind] = room.span
            held.append((room, layers))
        return held
