"""Fast Mixture-of-Experts for PyTorch.

Names are imported on first use, so that `moiety --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moiety.hf import accelerate as accelerate
    from moiety.hf import load as load
    from moiety.kernels import Activation as Activation
    from moiety.kernels import Grouping as Grouping
    from moiety.kernels import PerExpert as PerExpert
    from moiety.kernels import expert_ffn as expert_ffn
    from moiety.kernels import group_by_expert as group_by_expert
    from moiety.kernels import grouped_linear as grouped_linear

_EXPORTS = {
    "hf": ["accelerate", "load"],
    "kernels": ["Activation", "Grouping", "PerExpert", "expert_ffn", "group_by_expert", "grouped_linear"],
}
_HOMES = {name: folder for folder, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moiety' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"moiety.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
