"""Dense linear layers on the CPU kernels."""

from torch import Tensor, nn

from moiety.hf.experts import ORIGINAL
from moiety.hf.swap import Swapped, kernels_serve
from moiety.kernels import linear


class DenseLinear(Swapped):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if _is_served(input, weight):
            return linear(input, weight, self.bias)
        return nn.functional.linear(input, weight, self.bias)

    def path(self) -> str:
        return "dense" if _is_served(self.weight, self.weight) else ORIGINAL


def _is_served(x: Tensor, weight: Tensor) -> bool:
    return weight.is_cpu and kernels_serve(x, weight)  # a GPU's own library is already at the limit
