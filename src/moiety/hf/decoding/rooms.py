"""Keys and values with room to grow. transformers would copy the whole cache for each token.

The cache's layers stay transformers' own, and hold views. Nothing that a view shows is ever written to, and a layer
whose tensors are not the latest views, because it was cut, reordered or copied, moves to a new room.
"""

from array import array
from collections.abc import Sequence
from operator import attrgetter, is_, methodcaller
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

_keys, _values = attrgetter("keys"), attrgetter("values")
_SPARE = 1024  # positions, and as many again as are held. Pages that nothing has touched take no memory


class Kind(NamedTuple):
    """Layers of one kind share a room."""

    batch: int
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int | None

    def fits(self, layer: Any) -> bool:
        if type(layer) is not (DynamicSlidingWindowLayer if self.window else DynamicLayer) or not layer.is_initialized:
            return False
        length = layer.keys.shape[-2] if layer.keys.dim() == 4 else 0
        if self.window and (layer.sliding_window != self.window or length >= self.window):
            return False
        return length > 0 and all(
            type(tensor) is torch.Tensor
            and tensor.is_cpu
            and (tensor.shape, tensor.dtype) == ((self.batch, self.heads, length, width), self.dtype)
            for tensor, width in ((layer.keys, self.key_width), (layer.values, self.value_width))
        )


class Room:
    def __init__(self, kind: Kind, layers: Sequence[Any]) -> None:
        self.kind, self.first, self.stop = kind, 0, layers[0].keys.shape[2]
        self.span = array("q", bytes(32))  # a `runtime.Span`
        shape = (kind.batch, kind.heads, 2 * self.stop + _SPARE)
        with torch.inference_mode(False):  # each has memory of its own, because pickle writes all that a view is of
            self.keys, self.values = (
                [torch.empty(*shape, width, dtype=kind.dtype, device="cpu") for _ in layers] for width in kind[2:4]
            )
        self._view()
        for layer, keys, values in zip(layers, *self._views, strict=True):  # one at a time, so each old copy goes
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)

    @staticmethod
    def of(kind: Kind, layers: Sequence[Any], last: "Room | None") -> "Room | None":
        """The room that holds these layers, or None if they are not of this kind."""
        if kind.window and any(getattr(layer, "record_past", False) for layer in layers):
            return None
        if last is not None and last._holds(layers):
            return last
        if all(map(kind.fits, layers)) and len({layer.keys.shape[2] for layer in layers}) == 1:
            return Room(kind, layers)
        return None

    def places(self) -> list[tuple[int, ...]]:
        """The fields of each layer's `runtime.Past`."""
        size, span = self.kind.dtype.itemsize, self.span.buffer_info()[0]
        return [
            (keys.data_ptr(), keys.stride(1) * size, values.data_ptr(), values.stride(1) * size, span)
            for keys, values in zip(self.keys, self.values, strict=True)
        ]

    def advance(self, layers: Sequence[Any]) -> None:
        """Show the position that a step has written."""
        self.stop += 1
        if self.kind.window:
            self.first = max(self.first, self.stop + 1 - self.kind.window)
            for layer in layers:
                layer.cumulative_length += 1
        self._view()
        for layer, keys, values in zip(layers, *self._views, strict=True):
            layer.keys, layer.values = keys, values

    def _view(self) -> None:
        held = methodcaller("narrow", 2, self.first, self.stop - self.first)
        with torch._C._AutoDispatchBelowADInplaceOrView():  # autograd's record of each view is half of its cost
            self._views = [list(map(held, each)) for each in (self.keys, self.values)]

    def _holds(self, layers: Sequence[Any]) -> bool:
        keys, values = self._views
        return (
            self.stop < self.keys[0].shape[2]
            and len(layers) == len(keys)
            and all(map(is_, map(_keys, layers), keys))
            and all(map(is_, map(_values, layers), values))
        )


ROOMS: WeakKeyDictionary[Cache, dict[Kind, Room]] = WeakKeyDictionary()


def vacate(cache: Cache) -> None:
    """Leave the cache as transformers would, with no spare room to be copied or saved along with it."""
    if ROOMS.pop(cache, None):
        for layer in cache.layers:
            if isinstance(layer, DynamicLayer) and layer.keys is not None and layer.values is not None:
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
