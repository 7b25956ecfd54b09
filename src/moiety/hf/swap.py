"""Giving one module a new `forward`, by making it an instance of a subclass of its own class.

The subclass keeps the name and adds no parameters, so checkpoints, `isinstance` and hooks see no change. A function
stored on the instance would instead keep the weights alive in a cycle, and point copies back at the original.
"""

from functools import cache
from typing import Any, SupportsIndex

from torch import nn

# The paths that a layer can take.
FUSED, GROUPED, DENSE, ORIGINAL = "fused", "grouped", "dense", "original"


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
    module.__class__ = _subclass(*bases)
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


@cache
def _subclass(mixin: type, original: type) -> type[nn.Module]:
    # transformers looks classes up by their name and their module.
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})


def _blank(mixin: type, original: type) -> nn.Module:
    return object.__new__(_subclass(mixin, original))
