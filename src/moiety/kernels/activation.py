"""What an expert does between its two products."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch.nn.functional as F
from torch import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


@dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + up_offset)` when gated, and `function(up)` otherwise.

    `limit` caps the gate from above (after the function if `clamp_after`) and `up` on both sides.
    `slope` makes SiLU `g * sigmoid(slope * g)`. `interleaved` rows alternate gate, up, gate, up.
    """

    function: str = "silu"
    gated: bool = True
    limit: float | None = None
    clamp_after: bool = False
    slope: float = 1.0
    up_offset: float = 0.0
    interleaved: bool = False
    # An operator's schema has no room for an object, so the value crosses it as text.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("limit", "slope", "up_offset"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, float(getattr(self, name)))
        if self.function not in _FUNCTIONS:
            raise ValueError(f"function must be one of {', '.join(_FUNCTIONS)}; got {self.function!r}")
        if not self.gated and (self.limit is not None or self.up_offset or self.interleaved):
            raise ValueError("limit, up_offset and interleaved need a gated activation")
        if self.slope != 1 and self.function != "silu":
            raise ValueError(f"slope applies only to silu, not to {self.function}")
        if self.limit is not None and not 0 < self.limit < float("inf"):
            raise ValueError(f"limit must be positive and finite, or None; got {self.limit}")
        if not abs(self.slope) + abs(self.up_offset) < float("inf"):
            raise ValueError(f"slope and up_offset must be finite; got {self.slope} and {self.up_offset}")
        key = f"'{self.function}', {self.gated}, {self.limit}, {self.clamp_after}, {self.slope}, {self.up_offset}"
        object.__setattr__(self, "key", f"{key}, {self.interleaved}")

    @staticmethod
    def of(activation: "str | Activation") -> "Activation":
        """The value that a name stands for."""
        if isinstance(activation, Activation):
            return activation
        if not isinstance(activation, str) or activation.lower() not in NAMED:
            raise ValueError(f"activation must be an Activation or one of {', '.join(NAMED)}; got {activation!r}")
        return NAMED[activation.lower()]

    @property
    def branches(self) -> int:
        """Rows of `w_up` for each hidden unit."""
        return 2 if self.gated else 1

    def __call__(self, pre: Tensor) -> Tensor:
        """[..., branches * n] -> [..., n]"""
        if not self.gated:
            return self._function(pre)
        gate, up = pre.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else pre.tensor_split(2, -1)
        if self.limit is None:
            return self._function(gate) * (up + self.up_offset if self.up_offset else up)
        if self.clamp_after:
            gate = self._function(gate).clamp(max=self.limit)
        else:
            gate = self._function(gate.clamp(max=self.limit))
        return gate * (up.clamp(-self.limit, self.limit) + self.up_offset)

    def _function(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self.function](x) if self.slope == 1 else x * (self.slope * x).sigmoid()


@cache
def from_key(key: str) -> Activation:
    return Activation(*ast.literal_eval(key))


NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "reglu": Activation("relu"),
    "clamped_swiglu": Activation("silu", limit=7.0),
    "gpt_oss": Activation("silu", limit=7.0, slope=1.702, up_offset=1.0),
    **{name: Activation(name, gated=False) for name in _FUNCTIONS},
}
