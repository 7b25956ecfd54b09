"""The vector code that each dtype and activation needs, compiled on first use."""

from functools import cache, partial

import numpy as np

from moiety.kernels.activation import Activation, from_key
from moiety.kernels.cpu import compiler, epilogues, expansion, integers, packing, tiles
from moiety.kernels.cpu.compiler import Writers
from moiety.kernels.cpu.formats import Format
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.cpu.layout import TILE_ROWS, Decoders, Kernels
from moiety.kernels.encodings import INT4, INT8, RUN_BYTES

_tables: list[np.ndarray] = []  # jobs hold only their addresses


def product_writers(weights: Format) -> Writers:
    rows = weights._replace(dtype=weights.row_dtype)
    return {
        "copy_row": partial(packing.copy_row, rows=rows),
        "pack_along": partial(packing.pack_along, weights=weights),
        "pack_across": partial(packing.pack_across, source=weights),
        "pack_rows": partial(packing.pack_across, source=rows),
        "add_bias": partial(epilogues.add_bias, weights=weights),
        "accumulate": partial(epilogues.accumulate, rows=rows),
        "store_row": partial(epilogues.store, target=rows),
        "store_weight": partial(epilogues.store, target=weights),
        **{
            f"{kind}{height}": partial(tiles.tile, weights=weights, height=height, kind=kind)
            for kind in ("tile", "direct", "outer")
            for height in range(1, TILE_ROWS + 1)
        },
        **{f"dot{h}": partial(tiles.dot, weights=weights, height=h) for h in range(1, weights.isa.dot_rows + 1)},
    }


def activation_writers(rows: Format, activation: Activation) -> Writers:
    return {
        "activate": partial(epilogues.activate, rows=rows, activation=activation),
        "differentiate": partial(epilogues.differentiate, rows=rows, activation=activation),
    }


@cache
def products(isa: InstructionSet, row_dtype: object, weight_dtype: object) -> int:
    """The address of a `Kernels` record."""
    weights, rows = Format.of(isa, weight_dtype, row_dtype), Format.of(isa, row_dtype, row_dtype)
    code = compiler.load(isa, weights, product_writers(weights))
    tables = _tables_of(code, "tile", "direct", "dot", "outer")
    widened = weights.size == 2 and weights.depth == 1  # streaming would widen the weights again for each tile
    kernels = Kernels(
        lanes=isa.lanes,
        panel=isa.lanes * isa.tile_vectors,
        depth=weights.depth,
        unroll=tiles.unroll(weights),
        dot_rows=isa.dot_rows,
        block_bytes=isa.block_bytes,
        row_size=rows.size,
        weight_size=weights.size,
        dot_limit=15 if widened and isa.dot_rows < 6 else 30,
        direct_limit=24,
        dot_prefetches=tiles.dot_prefetches(weights),
        direct_prefetches=tiles.direct_prefetches(weights),
        **code,
        **tables,
    )
    return keep(list(kernels))


def decoder_writers(rows: Format, encoding: int, stored: str) -> Writers:
    if encoding not in (INT8, INT4):
        return {"expand": partial(expansion.expand_row, rows=rows, encoding=encoding, stored=stored)}
    isa = rows.isa
    return {
        "expand": partial(expansion.expand_integers, rows=rows, encoding=encoding),
        "round_row": partial(integers.round_row, rows=rows, encoding=encoding),
        "unpack": partial(integers.unpack, isa=isa),
        **{
            f"stream{height}": partial(integers.tile, isa=isa, encoding=encoding, height=height, streams=True)
            for height in range(1, TILE_ROWS + 1)
        },
        **{
            f"tile{height}": partial(integers.tile, isa=isa, encoding=encoding, height=height, streams=False)
            for height in range(1, TILE_ROWS + 1)
            if integers.stream_limit(isa, encoding) < integers.ANY_ROWS
        },
    }


@cache
def decoders(isa: InstructionSet, row_dtype: object, encoding: int, stored_dtype: object) -> int:
    """The address of a `Decoders` record."""
    rows, stored = Format.of(isa, row_dtype, row_dtype), Format.of(isa, stored_dtype, row_dtype).dtype
    code = compiler.load(isa, (rows, encoding, stored), decoder_writers(rows, encoding, stored))
    if encoding in (INT8, INT4):
        code |= _tables_of(code, "stream", "tile") | {
            "run_bytes": RUN_BYTES[encoding],
            "staged_run": integers.staged_run(isa, encoding),
            "stream_limit": integers.stream_limit(isa, encoding),
        }
    return keep(list(Decoders(encoding, **code)))


@cache
def activations(isa: InstructionSet, row_dtype: object, key: str) -> dict[str, int]:
    rows = Format.of(isa, row_dtype, row_dtype)
    return compiler.load(isa, (rows, key), activation_writers(rows, from_key(key)))


def _tables_of(code: dict[str, int], *kinds: str) -> dict[str, int]:
    """Takes the functions for each number of rows out of `code`."""
    return {kind: keep([code.pop(f"{kind}{h}", 0) for h in range(TILE_ROWS + 1)]) for kind in kinds}


def keep(values: list[int]) -> int:
    table = np.array(values, np.int64)
    _tables.append(table)
    return table.ctypes.data
