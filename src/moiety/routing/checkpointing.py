"""Carry a value from a checkpoint's first pass to its recomputation.

torch gives a module no way to tell which pass it is repeating: several micro-batches may await their backward pass,
and one checkpoint may call a layer twice. So the value is stored on torch's own object for that checkpoint. That also
frees it together with the graph.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _autograd
from torch.autograd.function import FunctionCtx
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from moiety.kernels.selection import in_backward

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


@dataclass
class _Notes:
    """What one layer left in one checkpoint."""

    values: list[Any] = field(default_factory=list)
    recomputation: object = None
    position: int = 0


@dataclass
class Checkpoints:
    """The checkpoints around the running code."""

    first_passes: list[Any] = field(default_factory=list)
    reentrant: list[Any] = field(default_factory=list)  # those first passes that run without a graph
    repeated: Any = None
    recomputation: object = None  # tells one recomputation from the next, under `retain_graph`

    def remember(self, key: object, value: Any) -> None:
        for checkpoint in self.first_passes:
            vars(checkpoint).setdefault("moiety_notes", {}).setdefault(key, _Notes()).values.append(value)

    def recall(self, key: object) -> Any:
        """The value of the call that is being repeated, or None."""
        notes = getattr(self.repeated, "moiety_notes", {}).get(key)
        if notes is None:
            return None
        if notes.recomputation != self.recomputation:
            notes.recomputation, notes.position = self.recomputation, 0
        notes.position += 1
        return notes.values[(notes.position - 1) % len(notes.values)]


def surrounding_checkpoints() -> Checkpoints | None:
    hooked = _autograd._top_saved_tensors_default_hooks(True) is not None
    # Only inference mode and the forward of an autograd.Function turn forward-mode gradients off.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if not (hooked or in_function or in_backward()):
        return None
    reentrant = _running_functions() if in_function else []
    found = Checkpoints([*reentrant], reentrant, torch._C._current_autograd_node(), torch._C._current_graph_task_id())
    for pack in _pack_hooks():
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
            variables = _closure(inspect.unwrap(pack))
            if "target_frame_ref" in variables:
                found.repeated, found.recomputation = variables["target_frame_ref"](), variables["gid"]
            else:
                found.first_passes.append(variables["frame"])
    return found


def bookkeeping(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Mark work that only one of the two passes does. Selective checkpointing pairs the passes' operators by their
    order, so it must not see these."""

    @wraps(function)
    def hidden(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        in_mode = not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack()
        if in_mode and isinstance(_get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode):
            with _pop_mode_temporarily():
                return hidden(*arguments, **options)
        return function(*arguments, **options)

    return hidden


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _pack_hooks() -> list[Any]:
    """Outermost first. torch shows only the top of the stack."""
    stack: list[Any] = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.insert(0, hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in stack:
        _autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack]


def _running_functions() -> list[Any]:
    """The `ctx` of each autograd.Function whose forward is running. It is the graph's node during the backward pass."""
    contexts = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_back is not None and frame.f_back.f_code is _APPLY:
            arguments = inspect.getargvalues(frame)
            values = [arguments.locals.get(name) for name in arguments.args[:1]]
            values += arguments.locals[arguments.varargs][:1] if arguments.varargs else ()  # behind a decorator
            contexts += [value for value in values if isinstance(value, FunctionCtx)]
        frame = frame.f_back
    return contexts
