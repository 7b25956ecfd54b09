"""Giving one module a new `forward`, by making it an instance of a subclass of its own class.

The subclass keeps the name and adds no parameters, so checkpoints, `isinstance` and hooks see no change. A function
stored on the instance would instead keep the weights alive in a cycle, and point copies back at the original.
"""

import sys
from functools import cache, partial, wraps
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

from torch import nn

# The paths that a layer can take.
FUSED, GROUPED, DENSE, ORIGINAL = "fused", "grouped", "dense", "original"
_LIBRARIES = {"transformers", "torch", "moiety", "peft", "accelerate", "kernels", "huggingface_hub", "numpy"}
_LIBRARIES |= sys.stdlib_module_names - {"unittest"}  # a mock counts its calls


class Swapped(nn.Module):
    """Base of the mixins. In one of them, `super().forward` is what the module ran before."""

    def path(self) -> str:
        """What a call would run now, for an input of the weights' device and dtype."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # pickle cannot find a generated class by name.
        return _blank, type(self).__bases__, self.__getstate__()


def swap(module: nn.Module, mixin: type[Swapped]) -> None:
    before = type(module).forward
    bases: tuple[type, type] = mixin, type(module)
    module.__class__ = subclass(*bases)
    # The device hooks of the `accelerate` package hold on to the bound method, also once they are removed.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is before:
            setattr(module, name, type(module).forward.__get__(module))


def is_wrapped(module: nn.Module) -> bool:
    """Whether someone else's `forward` on the instance hides that of the class."""
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def is_unobserved(module: nn.Module) -> bool:
    """Whether nobody would notice if the module's result were computed without calling it."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_capturing_hook(hook: Any) -> bool:
    """transformers' own, which stays on a module and does nothing unless a call asks for its outputs."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def is_foreign(value: Any) -> bool:
    """Whether calling it runs a user's code, which may count its calls or keep its inputs."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        return is_foreign(value.__func__)
    if isinstance(value, partial):
        return any(map(is_foreign, (value.func, *value.args, *value.keywords.values())))
    if not callable(value) or isinstance(value, type):
        return False
    # By the names that a function runs with: `functools.wraps` copies `__module__`.
    home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else type(value).__module__
    return home.partition(".")[0] not in _LIBRARIES or is_foreign(getattr(value, "__wrapped__", None))


@cache
def subclass(mixin: type, original: type[nn.Module]) -> type[nn.Module]:
    @wraps(original.__init__)
    def as_original(self: nn.Module, *args: Any, **options: Any) -> None:
        """`type(model)(config)` gives an ordinary model, since nothing has prepared it for the mixin."""
        self.__class__ = original
        original.__init__(self, *args, **options)

    # transformers looks classes up by their name and their module.
    return type(original.__name__, (mixin, original), {"__module__": original.__module__, "__init__": as_original})


def _blank(mixin: type, original: type) -> nn.Module:
    return object.__new__(subclass(mixin, original))
