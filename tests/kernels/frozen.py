"""Random frozen weights, each beside its values as worked out here, number by number."""

import torch

from moiety.kernels import FrozenWeight
from moiety.kernels.quantizer import quantize

KINDS = ["int8", "int4", "mxfp4", "fp8", "fp8 in pieces", "plain in pieces", "wider in pieces"]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def frozen(kind, shape, dtype, pieces=1, seed=0, device="cpu"):
    """The weight, and its values in float64. Only MXFP4 needs a multiple of 32 inputs."""
    generator, (experts, out, width) = torch.Generator().manual_seed(seed), shape
    weight = torch.randn(shape, generator=generator) * width**-0.5
    if kind.startswith("int"):
        result = quantize(weight.to(dtype), kind)
        return result.to(device), result.double().dequantize()
    if kind == "mxfp4":
        values = torch.randint(256, (experts, out, width // 32, 16), generator=generator, dtype=torch.uint8)
        powers = torch.randint(120, 124, values.shape[:-1], generator=generator, dtype=torch.uint8)
        codes = torch.stack([values % 16, values // 16], -1).flatten(-2).long()
        exact = (torch.tensor(E2M1).double()[codes] * 2.0 ** (powers[..., None].double() - 127)).flatten(-2)
        return FrozenWeight.of(kind, shape, dtype, values, powers).to(device), exact
    pieces = pieces if "pieces" in kind else 1
    matrices = weight.view(experts * pieces, out // pieces, width)
    if "fp8" not in kind:
        matrices = matrices.to(dtype if "plain" in kind else torch.float32)
        return FrozenWeight.of("plain", shape, dtype, list(matrices)).to(device), matrices.view(shape).double()
    block = (128, 128) if kind == "fp8" else (8, 48)
    rows, columns = torch.arange(out // pieces)[:, None] // block[0], torch.arange(width) // block[1]
    scales = (torch.rand(len(matrices), rows.max() + 1, columns.max() + 1, generator=generator) + 0.5) / 20
    values = (matrices * 20).to(torch.float8_e4m3fn)
    exact = (values.double() * scales.double()[:, rows, columns]).view(shape)
    stored = (values, scales) if kind == "fp8" else (list(values), list(scales))
    return FrozenWeight.of("fp8", shape, dtype, *stored, block=block).to(device), exact


def on_the_grid(*shape, dtype, seed=0):
    """Rows that the integer products round to themselves: every 32 numbers are integers, one of them ±127."""
    rows = torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(seed)).float()
    rows[..., ::32] = 127 * rows[..., ::32].sign().clamp(min=0).mul(2).sub(1)
    return (rows / 64).to(dtype)
