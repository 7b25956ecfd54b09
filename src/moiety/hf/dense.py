"""Dense linear layers on the CPU kernels. On a GPU, torch's own library is already at the limit."""

from torch import Tensor, nn

from moiety.hf import tuned
from moiety.hf.swap import DENSE, ORIGINAL, Swapped
from moiety.kernels import FrozenWeight, linear

# Where torch has instructions for the type, it is the faster below these: on outputs that leave most of a tile
# empty, and on so few multiplications that the cost of the call decides.
_MIN_OUTPUTS = 32
_MIN_WORK = 2**19
_MIN_WORK_IN_TRAINING = 2**22


class DenseLinear(Swapped):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if type(weight) is FrozenWeight or (
            weight.is_cpu and tuned.kernels_serve(input, weight) and _is_faster(input, weight, self.training)
        ):
            return linear(input, weight, self.bias)
        return nn.functional.linear(input, weight, self.bias)

    def path(self) -> str:
        weight = self.weight
        served = type(weight) is FrozenWeight or (weight.is_cpu and tuned.kernels_serve(weight, weight))
        return DENSE if served else ORIGINAL


def _is_faster(x: Tensor, weight: Tensor, training: bool) -> bool:
    """By the module's mode, and not by grad mode: a checkpoint's two passes must round alike."""
    outputs = weight.shape[0]
    if outputs >= _MIN_OUTPUTS and x.numel() * outputs >= (_MIN_WORK_IN_TRAINING if training else _MIN_WORK):
        return True
    return tuned.cpu_product_dtype(x) in tuned.EMULATED
