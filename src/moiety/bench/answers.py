"""Checks a contender against the reference in float32, on the tokens of one expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moiety.bench.cases import Layer
from moiety.kernels import Activation
from moiety.kernels.reference import Call, Needs, Reference

# Of the error's norm over the answer's. Rounding stays far below; a missing or wrong expert does not.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # float32 allows for TF32


def is_near(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    return bool((actual.float() - expected.float()).norm() <= _TOLERANCE[dtype] * expected.float().norm())


class Answers:
    """An expert's gradient depends on its own tokens alone, so these few check every kind of result in full."""

    @torch.no_grad()
    def __init__(self, x: Tensor, ids: Tensor, gates: Tensor, layer: Layer, training: bool) -> None:
        self.dtype, self.expert = x.dtype, int(ids.max())
        self.tokens = (ids == self.expert).any(1)
        x, ids, gates = x[self.tokens].float(), ids[self.tokens], gates[self.tokens].float()
        weights = ([weight[expert] for expert in ids.unique().tolist()] for weight in layer)
        renumbered = ids.unique(return_inverse=True)[1]
        call = Call(x, renumbered, gates, next(weights), next(weights), None, None, Activation(), ids.numel())
        y, pre = Reference().ffn_forward(call, keep_pre=True)
        self.expected = [y]
        if training and pre is not None:
            gradients = Reference().ffn_backward(call, pre, x, Needs(True, True, True, True, False, False))
            dx, d_gates, dw_up, dw_down = (gradient for gradient in gradients if gradient is not None)
            self.expected += [dx, d_gates, dw_up[-1].clone(), dw_down[-1].clone()]

    def match(self, results: Sequence[Tensor]) -> bool:
        """The output and, in training, the gradients of x, the gates, w_up and w_down, where dy is x."""
        parts = [result[self.tokens] for result in results[:3]] + [result[self.expert] for result in results[3:]]
        return all(is_near(*pair, self.dtype) for pair in zip(parts, self.expected, strict=True))
