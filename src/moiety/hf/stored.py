"""Reading MXFP4 and block-scaled FP8 tensors as frozen weights, and cutting and joining those without copying."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moiety.kernels import FrozenWeight
from moiety.kernels.encodings import MXFP4_BLOCK, PANEL
from moiety.kernels.weights import storage_of

METHODS = ("mxfp4", "fp8")  # as a config's `quant_method`


def with_scales(tensors: dict[str, Tensor], quantization: dict[str, Any]) -> dict[str, Tensor]:
    """Each pair of values and scales as one weight, under the name that it would have unquantised.

    The files decide what is encoded, since `modules_to_not_convert` is often absent or names another library's modules.
    """
    result = dict(tensors)
    for name, values in tensors.items():
        if name.endswith("_blocks") and values.dtype == torch.uint8:
            name = name.removesuffix("_blocks")
            scales = _take(result, f"{name}_blocks", [f"{name}_scales"])
            result[name] = _mxfp4(name, values.flatten(-2), scales).mT  # gpt-oss holds its experts as [E, in, out]
        elif values.dtype in (torch.float8_e4m3fn, torch.int8) and values.dim() > 1:
            stem = name.removesuffix("weight")
            scales = _take(result, name, [f"{name}_scale_inv", f"{stem}scale", f"{stem}qscale_weight"])
            if values.dtype == torch.int8:  # DeepSeek-V4's experts
                result[name] = _mxfp4(name, values, scales)
            else:
                result[name] = _fp8(name, values, scales, quantization.get("weight_block_size"))
    return result


def _take(tensors: dict[str, Tensor], name: str, scale_names: list[str]) -> Tensor:
    """Remove the values and their scales, and return the scales."""
    del tensors[name]
    for scale_name in scale_names:
        if scale_name in tensors:
            return tensors.pop(scale_name)
    raise ValueError(f"{name} has no scales: {scale_names[0]} is missing")


def _mxfp4(name: str, values: Tensor, scales: Tensor) -> FrozenWeight:
    """`values` is [..., out, in / 2]."""
    shape = (*values.shape[:-1], 2 * values.shape[-1])
    if shape[-1] % MXFP4_BLOCK or scales.itemsize != 1:
        raise ValueError(f"{name} is not MXFP4, with one byte of scale for every {MXFP4_BLOCK} inputs")
    blocks = values.view(torch.uint8).unflatten(-1, (-1, MXFP4_BLOCK // 2))
    return frozen(name, "mxfp4", shape, torch.float32, blocks, scales.view(torch.uint8))


def _fp8(name: str, values: Tensor, scales: Tensor, block: Sequence[int] | None) -> FrozenWeight:
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if scales.numel() == values.shape[:-2].numel():  # one for each matrix
        scales, block = scales.reshape(*values.shape[:-2], 1, 1), values.shape[-2:]
    return frozen(name, "fp8", values.shape, torch.float32, values, scales, tuple(block or (128, 128)))


def frozen(name: str, *arguments: Any) -> FrozenWeight:
    """`FrozenWeight.of`, with the tensor's name in its errors."""
    try:
        return FrozenWeight.of(*arguments)
    except ValueError as error:
        raise ValueError(f"{name} does not fit its encoding: {error}") from None


def kind_of(matrix: Tensor) -> tuple[Any, ...]:
    """Matrices can be joined if this is equal."""
    if isinstance(matrix, FrozenWeight):
        return storage_of(matrix.parts), matrix.parts[1].dtype
    return matrix.shape, matrix.dtype


def joined(matrices: Sequence[Tensor], experts: int, dtype: torch.dtype) -> FrozenWeight:
    """[E, out, in] from matrices of one kind, each expert's in turn."""
    first = matrices[0]
    shape = (experts, len(matrices) // experts * first.shape[0], first.shape[1])
    if not isinstance(first, FrozenWeight):
        return FrozenWeight.of("plain", shape, dtype, matrices)
    stored = zip(*(matrix.parts[1:] for matrix in matrices), strict=True)  # type: ignore[attr-defined]
    return FrozenWeight.of(first.encoding, shape, dtype, *stored, block=_block(first))  # type: ignore[misc]


def expert_matrices(stack: Tensor, expert: int) -> list[Tensor]:
    """`stack[expert]`, cut by rows into whole panels. The FP8 experts of the largest models are left to decode."""
    if not isinstance(stack, FrozenWeight):
        return [stack[expert]]
    storage, tensors = storage_of(stack.parts), stack.parts[1:]
    if stack.encoding != "fp8" or not storage.pieces or storage.transposed or storage.piece_rows % PANEL:
        return [FrozenWeight([stack.parts[0].float(), *tensors]).matrix(expert)]
    own = range(expert * storage.pieces, (expert + 1) * storage.pieces)
    pairs = [tensors[index :: storage.count] for index in own]
    return [
        FrozenWeight.of("fp8", values.shape, torch.float32, values, scales, _block(stack)) for values, scales in pairs
    ]


def float_rows(matrix: Tensor, start: int, stop: int) -> Tensor:
    """`matrix[start:stop]` in float32, which of an FP8 matrix decodes only the blocks around those rows."""
    if isinstance(matrix, FrozenWeight) and matrix.encoding == "fp8" and not storage_of(matrix.parts).transposed:
        block = _block(matrix)
        first, end = start // block[0], -(-stop // block[0])
        values, scales = matrix.parts[1][first * block[0] : end * block[0]], matrix.parts[2][first:end]
        matrix = FrozenWeight.of("fp8", values.shape, torch.float32, values, scales, block)
        start, stop = start - first * block[0], stop - first * block[0]
    return matrix[start:stop].float()


def _block(weight: FrozenWeight) -> tuple[int, int]:
    storage = storage_of(weight.parts)
    return storage.block_rows, storage.block_columns
