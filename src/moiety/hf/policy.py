"""Which of a model's tensors get which encoding."""

from torch import nn

from moiety.hf.acceleration import _layers
from moiety.kernels.quantizer import quantize


def quantize_model(model: nn.Module, weights: str) -> None:
    done = {}
    for _, module, mixin in _layers(model):
        for name, weight in module.named_parameters(recurse=False) if mixin else ():
            if name in ("weight", "gate_up_proj", "up_proj", "down_proj"):
                flipped = getattr(module, "is_transposed", False)
                result = quantize(weight.mT, weights).mT if flipped else quantize(weight, weights)
                done[id(weight)] = nn.Parameter(result, requires_grad=False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, done.get(id(weight), weight))
