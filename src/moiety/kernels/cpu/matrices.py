"""Describes a weight to the compiled loops."""

from array import array
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from moiety.kernels.cpu import catalogue
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.cpu.layout import AS_INTEGERS, DIRECTLY, EXPANDED, Frozen
from moiety.kernels.encodings import PANEL, PLAIN, Storage
from moiety.kernels.weights import Parts

_NOT_FROZEN = Frozen()


class Described(NamedTuple):
    kernels: int
    fields: tuple[int, ...]  # of `layout.Matrices`
    table: array  # the fields hold only its address


def describe(isa: InstructionSet, weight: Parts, bias: Tensor | None, dtype: torch.dtype, halves: bool) -> Described:
    """`halves`: the product takes the gate rows and the up rows side by side."""
    first = weight[0]
    shape, strides, size = first.shape, first.stride(), first.dtype.itemsize
    if len(shape) > 3:
        return _describe_frozen(isa, Storage(*shape[1:]), weight[1:], bias, dtype, halves)
    if len(shape) == 3:
        table = _even_table(address_of(first), strides[0] * size, shape[0])
    else:
        table = array("q", map(address_of, weight))
    fields = (table.buffer_info()[0], strides[-2] * size, strides[-1] * size, shape[-2], address_of(bias), *_NOT_FROZEN)
    return Described(catalogue.products(isa, dtype, first.dtype), fields, table)


def _describe_frozen(
    isa: InstructionSet, storage: Storage, tensors: Parts, bias: Tensor | None, dtype: torch.dtype, halves: bool
) -> Described:
    values, scales, size, pieces = tensors[0], tensors[-1], dtype.itemsize, max(storage.pieces, 1)
    if storage.pieces:
        table = array("q", map(address_of, tensors))
    else:
        table = array("q")
        for tensor in tensors:
            table += _even_table(address_of(tensor), tensor.stride(0) * tensor.dtype.itemsize, storage.experts)
    if storage.is_integer:
        reading = EXPANDED if storage.transposed or (halves and storage.out % (2 * PANEL)) else AS_INTEGERS
    else:
        is_whole = pieces == 1 or (pieces == 2 and halves and not storage.transposed)
        reading = DIRECTLY if storage.encoding == PLAIN and values.dtype == dtype and is_whole else EXPANDED
    start, row_axis = table.buffer_info()[0], 0 if storage.pieces else 1
    frozen = (
        reading,
        0 if reading == DIRECTLY else catalogue.decoders(isa, dtype, storage.encoding, values.dtype),
        pieces,
        storage.piece_rows,
        values.shape[row_axis + 1 :].numel() * values.dtype.itemsize,
        storage.block_rows,
        storage.block_columns,
        start + 8 * storage.experts * pieces * (len(tensors) > storage.count),
        scales.shape[-1] * scales.dtype.itemsize,
    )
    # An expanded row is longer than one number, or it would seem to run the other way.
    row = size * (storage.width if reading == DIRECTLY else storage.width + 1)
    plain = (size, row, storage.width) if storage.transposed else (row, size, storage.out)
    return Described(catalogue.products(isa, dtype, dtype), (start, *plain, address_of(bias), *frozen), table)


def address_of(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * tensor.dtype.itemsize:
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: it was freed, or sharded away")
    return address


@lru_cache(4096)
def _even_table(first: int, step: int, count: int) -> array:
    return array("q", (first + step * index for index in range(count)))
