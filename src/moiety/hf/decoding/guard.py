"""Whether a module would still run the operators that were traced. It is asked for each token, so every check is one
call that loops in C."""

import inspect
import sys
import weakref
from collections.abc import Iterable
from copy import deepcopy
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from moiety.hf.attention import ConfigView
from moiety.hf.passes import is_binder_hook
from moiety.kernels import FrozenWeight

STEPS = "_moiety_steps"  # the attribute that holds a module's traces
# Other code may count its calls or keep its inputs, which no trace would repeat.
_KNOWN_CODE = ("transformers.", "kernels._internals.", "torch.nn.", "torch.utils._contextlib", "moiety.", "peft.")
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_modules"}
_header = attrgetter("part0")


def obstacle(root: nn.Module) -> str | None:
    """Why the module's code has to run for each call. Its own hooks run outside its `forward`."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a hook watches every module"
    for name, module in root.named_modules():
        hooks = () if module is root else (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(is_binder_hook(hook) or getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks):
            return f"{name} has a hook"
        if module.training:
            return f"{name or 'it'} is in training mode"
        if (module is not root and "forward" in vars(module)) or not all(map(_is_known, type(module).__mro__)):
            return f"{name or 'it'} runs code of its own"
    return None


def _is_known(cls: type) -> bool:
    """By the names that each function runs with: `functools.wraps` copies `__module__`."""
    function = vars(cls).get("forward")
    while inspect.isfunction(function):
        if not function.__globals__.get("__name__", "").startswith(_KNOWN_CODE):
            return False
        function = getattr(function, "__wrapped__", None)
    return function is None


class Guard:
    """Remembers settings, classes and where each weight lies. Weights that change in place need no new trace."""

    def __init__(self, root: nn.Module) -> None:
        _, *self._modules = modules = list(root.modules())
        self._root = _copied(vars(root) | {STEPS: None})  # holding the root's own would keep the model alive
        self._classes = list(map(type, self._modules))
        found = (vars(module).get("config") for module in modules)
        configs = {id(c): c for c in map(ConfigView.unwrap, found) if isinstance(c, PreTrainedConfig)}.values()
        classes = {base for module in modules for base in type(module).__mro__ if "forward" in vars(base)}
        files = [
            sys.modules[name] for name in {c.__module__ for c in classes} if name.startswith("transformers.models")
        ]
        self._settings = [vars(each) for each in (*self._modules, *configs, *classes, *files)]
        self._expected = [
            *map(_copied, map(vars, self._modules)),
            *(deepcopy(vars(config)) for config in configs),
            *(dict(vars(each)) for each in (*classes, *files)),
        ]
        self._tables: list[Any] = [
            table for module in modules for table in (module._parameters, module._buffers) if table
        ]
        tensors = self._tensors()
        self._types = list(map(type, tensors))
        self._is_frozen = [kind is FrozenWeight for kind in self._types]
        self._is_plain = [kind in (Tensor, nn.Parameter) for kind in self._types]
        self._headers, self._places = list(map(_header, compress(tensors, self._is_frozen))), self._where(tensors)
        self._hooks, self._freed, self._watched = RemovableHandle.next_id, list[Any](), list[Any]()

    def watch(self, storages: Iterable["weakref.ref[torch.UntypedStorage]"]) -> None:
        """Memory that the trace reads. Once it is freed, another tensor could take its address."""
        for storage in {reference() for reference in storages}:
            if storage is None:
                self._freed.append(None)
            else:
                self._watched.append(weakref.ref(storage, self._freed.append))

    @property
    def is_safe(self) -> bool:
        """Whether all that the trace reads is still there."""
        return not self._freed

    def holds(self, root: nn.Module) -> bool:
        if self._hooks != RemovableHandle.next_id:  # some hook, somewhere, is new
            if obstacle(root):
                return False
            self._hooks = RemovableHandle.next_id
        tensors = self._tensors()
        try:
            return (
                self.is_safe
                and self._root == vars(root) | {STEPS: None}
                and self._settings == self._expected
                and self._classes == list(map(type, self._modules))
                and self._types == list(map(type, tensors))
                and all(map(is_, self._headers, map(_header, compress(tensors, self._is_frozen))))
                and self._places == self._where(tensors)
            )
        except (RuntimeError, ValueError):  # an attribute is now another tensor or array, which `==` cannot judge
            return False

    def _tensors(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _where(self, tensors: list[Any]) -> list[Any]:
        plain = list(compress(tensors, self._is_plain))
        return [*map(Tensor.data_ptr, plain), *map(Tensor.numel, plain), *map(Tensor.is_contiguous, plain)]


def _copied(settings: dict[str, Any]) -> dict[str, Any]:
    """With copies of the lists and tables that code changes in place, such as the scale of an adapter."""
    return {
        name: value.copy() if isinstance(value, list | dict | set) and name not in _TORCHS_OWN else value
        for name, value in settings.items()
    }
