"""The layouts of frozen weights, and their meaning in plain PyTorch. docs/quantisation.md describes each."""

from typing import NamedTuple

import torch
from torch import Tensor

ENCODINGS = ("plain", "int8", "int4", "mxfp4", "fp8")
PLAIN, INT8, INT4, MXFP4, FP8 = range(len(ENCODINGS))
INTEGER_ENCODINGS = (ENCODINGS[INT8], ENCODINGS[INT4])

PANEL = 64  # outputs whose integers lie side by side
RUN = 16  # inputs for which an int4 output has one step and one centre
SCALE_BYTES = 2 * PANEL
RUN_BYTES = {INT8: RUN * PANEL, INT4: RUN * PANEL // 2 + PANEL}
INT4_BASE = 102  # a byte is (code − 8) · step + 4 · centre + this
MXFP4_BLOCK = 32


class Storage(NamedTuple):
    """A frozen weight holds `experts` matrices [out, width], each cut by rows into `pieces`."""

    experts: int
    out: int
    width: int
    encoding: int
    pieces: int  # 0 if one tensor holds all the experts
    block_rows: int  # the rows and columns that share a scale
    block_columns: int
    transposed: int = 0

    @property
    def piece_rows(self) -> int:
        return self.out // max(self.pieces, 1)

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of the tensors of values. As many of scales follow, if those lie apart."""
        return self.experts * self.pieces or 1

    @property
    def is_integer(self) -> bool:
        return self.encoding in (INT8, INT4)

    def shapes(self) -> list[tuple[int, ...]]:
        """Of a tensor of values, and of one of scales."""
        rows, width = self.piece_rows, self.width
        blocks = (-(-rows // self.block_rows), -(-width // self.block_columns))
        shapes: list[tuple[int, ...]]
        if self.is_integer:
            shapes = [(-(-rows // PANEL), blocks[1], group_bytes(self.encoding, self.block_columns))]
        elif self.encoding == MXFP4:
            shapes = [(*blocks, MXFP4_BLOCK // 2), blocks]
        else:
            shapes = [(rows, width), blocks] if self.encoding == FP8 else [(rows, width)]
        return shapes if self.pieces else [(self.experts, *shape) for shape in shapes]

    def dtypes(self) -> list[tuple[torch.dtype, ...]]:
        if self.encoding == PLAIN:
            return [(torch.bfloat16, torch.float16, torch.float32)]
        if self.encoding == FP8:
            return [(torch.float8_e4m3fn,), (torch.float32,)]
        return [(torch.uint8,)] * len(self.shapes())


def group_size(width: int) -> int:
    """The inputs that share a scale in the integer encodings: as many as need no more padding than 32 would."""
    padded = -(-width // 32) * 32
    return min(padded & -padded, 128)


def group_bytes(encoding: int, group: int) -> int:
    return SCALE_BYTES + group // RUN * RUN_BYTES[encoding]


def decode(storage: Storage, tensors: list[Tensor], expert: int) -> Tensor:
    """One expert's matrix [out, width], in float32 unless it is stored plain."""
    if not storage.pieces:
        return _decode_piece(storage, *(tensor[expert] for tensor in tensors))
    indices = range(expert * storage.pieces, (expert + 1) * storage.pieces)
    pieces = [_decode_piece(storage, *tensors[index :: storage.count]) for index in indices]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def _decode_piece(storage: Storage, values: Tensor, scales: Tensor | None = None) -> Tensor:
    rows, width = storage.piece_rows, storage.width
    if storage.is_integer:
        return decode_integers(storage.encoding, values)[:rows, :width]
    if scales is None:
        return values
    if storage.encoding == MXFP4:
        steps = torch.arange(8, dtype=torch.float32, device=values.device)  # a list would be a copy from the host
        magnitudes = (steps / 2).maximum(steps - 2).maximum(2 * steps - 8)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        powers = scales.view(torch.float8_e8m0fnu).float()
        return (torch.cat([magnitudes, -magnitudes])[codes.int()] * powers[:, :, None]).flatten(1)
    spread = scales.repeat_interleave(storage.block_rows, 0)[:rows].repeat_interleave(storage.block_columns, 1)
    return values.float() * spread[:, :width]


def decode_integers(encoding: int, blocks: Tensor, rows: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """[panels, groups, bytes] -> [panels · 64, groups · group], or only the `rows` given by panel and place."""

    def by_row(field: Tensor, size: int) -> Tensor:
        """[panels, ..., 64 · size] -> [rows, ..., size]"""
        field = field.unflatten(-1, (PANEL, size)).movedim(-2, 1)
        return field.flatten(0, 1) if rows is None else field[rows]

    scales = by_row(blocks[..., :SCALE_BYTES], 2).contiguous().view(torch.bfloat16).float()  # [rows, groups, 1]
    runs = blocks[..., SCALE_BYTES:].unflatten(-1, (-1, RUN_BYTES[encoding]))
    if encoding == INT8:
        numbers = by_row(runs.unflatten(-1, (4, -1)), 4).short()  # [rows, groups, runs, 4, 4]
    else:
        settings, pairs = by_row(runs[..., :PANEL], 1).short(), by_row(runs[..., PANEL:].unflatten(-1, (2, -1)), 4)
        codes = torch.stack([pairs & 15, pairs >> 4], -2).flatten(-3).short()
        numbers = (codes - 8) * ((settings & 15) + 1) + 4 * (settings >> 4) + INT4_BASE
    return ((numbers.flatten(2) - 128) * scales).flatten(1)
