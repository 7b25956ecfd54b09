"""Frozen weights as floats of the rows' dtype. They are expanded a block at a time, in the cache, and then dropped."""

import torch
from llvmlite import ir
from torch.utils._python_dispatch import _disable_current_modes

from moiety.kernels.cpu.emitter import F32, I8, I16, I32, I64, Emitter, Value
from moiety.kernels.cpu.formats import SIZES, Format
from moiety.kernels.cpu.integers import run_words
from moiety.kernels.cpu.tiles import touch_later_page
from moiety.kernels.encodings import FP8, MXFP4, MXFP4_BLOCK, RUN, RUN_BYTES, SCALE_BYTES, Storage, decode

INTEGER_ROWS = 16  # expanded at once
_AHEAD = 4096


def expand_row(
    emit: Emitter,
    values: Value,
    scales: Value,
    block: Value,
    first: Value,
    stop: Value,
    target: Value,
    *,
    rows: Format,
    encoding: int,
    stored: str,
) -> None:
    """Inputs `first` to `stop` of one stored row, `block` of which share a scale."""
    out, lanes = target - first * rows.size, rows.isa.lanes
    touch_later_page(values)

    if encoding == MXFP4:
        table = emit.table(_mxfp4_table(rows))
        with emit.loop(first / MXFP4_BLOCK, (stop + MXFP4_BLOCK - 1) / MXFP4_BLOCK) as index:
            at, power = values + index * (MXFP4_BLOCK // 2), (scales + index).load(I8, 1).cast("zext", I64)
            (at + _AHEAD).prefetch(1)
            (out + index * (MXFP4_BLOCK * rows.size)).store(_mxfp4(at, table + power.first() * (16 * rows.size), rows))
    elif encoding == FP8:
        with emit.loop(first / block, (stop + block - 1) / block) as index:
            start, scale = (index * block).at_least(first), (scales + index * 4).load(F32, 1) * 256

            def widen(offset: Value, width: int) -> None:
                at = start + offset
                (values + at + _AHEAD).prefetch(1)
                # Sign, exponent and mantissa in the places of a float16's, which is then 2^8 too small.
                bits = (values + at).load(I8, width).cast("sext", I16) << 7 & -0x4080
                numbers = bits.bits_as(ir.HalfType()).cast("fpext", F32) * scale.shuffle([0] * width)
                if (
                    rows.dtype == "bfloat16" and not rows.isa.bfloat16
                ):  # without a care for ties, at a third of the cost
                    (out + at * 2).store((numbers.bits_as(I32) + 0x8000 >> 16).cast("trunc", I16))
                else:
                    (out + at * rows.size).store(rows.narrow(numbers))

            emit.sweep((index * block + block).at_most(stop) - start, widen, 2 * lanes)
    else:
        source = rows._replace(dtype=stored)

        def convert(offset: Value, width: int) -> None:
            at = values + (first + offset) * SIZES[stored]
            (at + _AHEAD).prefetch(1)
            (target + offset * rows.size).store(rows.narrow(source.load(at, width)))

        emit.sweep(stop - first, convert, lanes)


def _mxfp4_table(rows: Format) -> bytes:
    """For each scale, the 16 values of a code. Without wide permutations they are looked up a byte at a time."""
    with torch.device("cpu"), _disable_current_modes():
        codes, powers = (torch.arange(16, dtype=torch.uint8) * 17).repeat(256, 1, 1), torch.arange(256).byte()[:, None]
        values = decode(Storage(1, 256, MXFP4_BLOCK, MXFP4, 1, 1, MXFP4_BLOCK), [codes, powers], 0)[:, ::2]
        table = values.to(getattr(torch, rows.dtype)).contiguous().view(torch.uint8).view(256, 16, -1)
        return (table if rows.isa.lanes == 16 else table.mT).numpy().tobytes()


def _mxfp4(at: Value, table: Value, rows: Format) -> Value:
    """A block's 32 numbers. The low half of a byte comes first."""
    emit, pairs = at.emitter, at.load(I8, 16)
    if rows.isa.lanes == 16 and rows.size == 2:
        wide, values = pairs.cast("zext", I32), table.load(I16, 16).shuffle([*range(16)] * 2)
        return emit.call(
            "llvm.x86.avx512.permvar.hi.512", values.raw.type, values, (wide | wide << 12).bits_as(I16, 32)
        )
    if rows.isa.lanes == 16:
        wide, values = pairs.cast("zext", I32), table.load(F32, 16)
        return _zipped(
            *(emit.call("llvm.x86.avx512.permvar.sf.512", values.raw.type, values, c) for c in (wide, wide >> 4))
        )
    codes = _zipped(pairs & 15, pairs >> 4)
    planes = [_look_up((table + 16 * byte).load(I8, 16), codes, rows) for byte in range(rows.size)]
    halves = [_zipped(*planes[byte : byte + 2]).bits_as(I16, 32) for byte in range(0, rows.size, 2)]
    return halves[0] if rows.size == 2 else _zipped(*halves)


def _look_up(table: Value, codes: Value, rows: Format) -> Value:
    if rows.isa.architecture == "x86_64":
        return table.emitter.call("llvm.x86.avx2.pshuf.b", codes.raw.type, table.shuffle([*range(16)] * 2), codes)
    halves = (codes.shuffle(range(start, start + 16)) for start in (0, 16))
    low, high = (table.emitter.call("llvm.aarch64.neon.tbl1.v16i8", table.raw.type, table, half) for half in halves)
    return low.shuffle(range(32), high)


def _zipped(even: Value, odd: Value) -> Value:
    return even.shuffle([i // 2 + i % 2 * even.lanes for i in range(2 * even.lanes)], odd)


def expand_integers(
    emit: Emitter,
    panel: Value,
    column: Value,
    group: Value,
    first: Value,
    stop: Value,
    target: Value,
    stride: Value,
    *,
    rows: Format,
    encoding: int,
) -> None:
    """Inputs `first` to `stop`, in whole runs, of 16 outputs that start at `column` of a panel."""
    lanes, run_bytes, bfloat16 = rows.isa.lanes, RUN_BYTES[encoding], Format(rows.isa, "bfloat16", "float32")
    with emit.loop(first, stop, RUN) as start, emit.loop(column, column + INTEGER_ROWS, lanes) as output:
        index = start / group
        block = panel + index * (group / RUN * run_bytes + SCALE_BYTES)
        a, b, c, d = run_words(encoding, block + SCALE_BYTES + (start - index * group) / RUN * run_bytes, output, lanes)
        early, late = _zipped(a, b), _zipped(c, d)
        for row in range(lanes):
            words = early.shuffle([2 * row, 2 * row + 1, 2 * (lanes + row), 2 * (lanes + row) + 1], late)
            numbers = (words ^ -0x7F7F7F80).bits_as(I8, RUN).cast("sext", I32).cast("sitofp", F32)
            scale = bfloat16.load(block + (output + row) * 2, 1).shuffle([0] * RUN)
            (target + (output - column + row) * stride + (start - first) * rows.size).store(
                rows.narrow(numbers * scale)
            )
