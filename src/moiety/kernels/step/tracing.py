"""Records the operators of one call. It is a rehearsal: its values mean nothing, and no older tensor changes."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

from moiety.kernels.frozen import FrozenWeight
from moiety.kernels.step import lowering
from moiety.kernels.step.graph import Loop, Node, Untraceable, View

_LEAKS = {Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__array__, Tensor.untyped_storage}
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# torch notes in a global that some mode is on. Two threads could leave it set, which turns torch.compile off.
_LOCKS: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock that is held


class _NoLeaks(TorchFunctionMode):
    """These read values without an operator, which would freeze them into the trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAKS:
            raise Untraceable(f"it calls {func.__name__}")
        return func(*args, **(kwargs or {}))


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.sizes: list[int] = []  # of the buffers, in bytes
        self.constants: list[Tensor] = []
        self.outside: list[weakref.ref[torch.UntypedStorage]] = []  # the memory that the program reads by address
        self._buffers: dict[torch.UntypedStorage, int | None] = {}
        self.fault = self.own(torch.zeros((), dtype=torch.int64))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper would import the compiler, which takes seconds

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _LOCKS.setdefault(os.getpid(), threading.Lock()), torch.no_grad(), _NoLeaks(), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a caller that adds nodes itself."""
        with torch._C.DisableTorchFunction(), _pop_mode_temporarily():
            yield

    def own(self, tensor: Tensor) -> Tensor:
        """Give a fresh tensor a buffer in the program."""
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = len(self.sizes)
            self.sizes.append(storage.nbytes())
        return tensor

    def forbid(self, tensor: Tensor) -> Tensor:
        """For a stand-in, whose values nothing may use."""
        self._buffers[tensor.untyped_storage()] = None
        return tensor

    def view(self, tensor: Tensor) -> View:
        if not tensor.is_cpu or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_neg() or tensor.is_conj():
            raise Untraceable(f"it computes with a {type(tensor).__name__} on {tensor.device}")
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage, -1)
        if buffer is None:
            raise Untraceable("it computes with the mask or the cache outside attention")
        if buffer < 0:
            self.outside.append(weakref.ref(storage))
        offset = tensor.data_ptr() if buffer < 0 else tensor.storage_offset()
        return View(buffer, int(offset), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def add(self, work: Loop | Callable[..., Any], *tensors: Tensor) -> None:
        self.nodes.append(Node(tuple(map(self.view, tensors)), work))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            return self._constant(args[0])
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            result = self._composite(func, args, kwargs)  # `reshape` and `to` may copy
            result = func(*args, **kwargs) if result is NotImplemented else result
            if type(args[0]) is FrozenWeight and type(result) is not FrozenWeight:
                raise Untraceable("it takes a frozen weight apart")
            return result
        if torch.Tag.inplace_view in func.tags:
            if func.__name__.startswith(("resize", "set_")) or self.view(args[0]).buffer < 0:
                raise Untraceable(f"{func} changes a tensor that may outlive the call")
            return func(*args, **kwargs)
        writes = func._schema.is_mutable and func is not lowering.TALLY
        if writes and not (func.overloadpacket.__name__.endswith("_") and self.view(args[0]).buffer >= 0):
            raise Untraceable(f"{func} changes a tensor that may outlive the call")
        result = lowering.lower(self, func, args, kwargs)
        if result is NotImplemented:
            result = self._composite(func, args, kwargs)
        return self._as_it_is(func, args, kwargs) if result is NotImplemented else result

    def _composite(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Tensors from inference mode bring operators that autograd would have taken apart."""
        if not lowering.is_composite(func):
            return NotImplemented
        with self:
            return func.decompose(*args, **kwargs)

    def _constant(self, tensor: Tensor) -> Tensor:
        """The copy may be written to."""
        self.constants.append(tensor)
        result = self.own(tensor.clone())
        lowering.copy(self, result, tensor)
        return result

    def _as_it_is(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Torch's own operator, called from Python in the middle of the program."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        by_integers = func is torch.ops.aten.index.Tensor and all(t.dtype == torch.int64 for t in tensors[1:])
        if func.namespace not in ("aten", "moiety") or (_UNREPEATABLE.intersection(func.tags) and not by_integers):
            raise Untraceable(f"{func} may do something else the next time")
        for tensor in tensors:
            self.view(tensor)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (not tensors or lowering.reads_no_values(func)):
            return self.own(result) if "empty" in func.__name__ else self._constant(result)
        results = tree_leaves(result)
        if not all(isinstance(each, Tensor) for each in results):
            raise Untraceable(f"{func} returns a value to Python")
        self.add(lowering.in_python(func, args, kwargs), *tensors, *map(self.own, results))
        return result
