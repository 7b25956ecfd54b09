"""Frozen weights as floats of the rows' dtype. They are expanded a block at a time, in the cache, and then dropped."""

from llvmlite import ir

from moiety.kernels.cpu.emitter import F32, I8, I16, I32, Emitter, Value
from moiety.kernels.cpu.formats import SIZES, Format
from moiety.kernels.cpu.integers import run_words
from moiety.kernels.encodings import FP8, MXFP4, MXFP4_BLOCK, RUN, RUN_BYTES, SCALE_BYTES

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

    if encoding == MXFP4:
        with emit.loop(first, stop, MXFP4_BLOCK) as start:
            at, power = values + (start >> 1), (scales + (start >> 5)).load(I8, 1).cast("zext", I32)
            (at + _AHEAD).prefetch(1)
            scale = (power << 23).at_least(1 << 22).where(power < 255, 0x7FC00000).bits_as(F32)
            for offset, numbers in _mxfp4(at, scale, rows):
                (out + (start + offset) * rows.size).store(numbers)
    elif encoding == FP8:
        with emit.loop(first / block, (stop + block - 1) / block) as index:
            start, scale = (index * block).at_least(first), (scales + index * 4).load(F32, 1) * 256

            def widen(offset: Value, width: int) -> None:
                at = start + offset
                (values + at + _AHEAD).prefetch(1)
                # Sign, exponent and mantissa in the places of a float16's, which is then 2^8 too small.
                bits = (values + at).load(I8, width).cast("sext", I16) << 7 & -0x4080
                numbers = bits.bits_as(ir.HalfType()).cast("fpext", F32) * scale.shuffle([0] * width)
                (out + at * rows.size).store(rows.narrow(numbers))

            emit.sweep((index * block + block).at_most(stop) - start, widen, 2 * lanes)
    else:
        source = rows._replace(dtype=stored)

        def convert(offset: Value, width: int) -> None:
            at = values + (first + offset) * SIZES[stored]
            (at + _AHEAD).prefetch(1)
            (target + offset * rows.size).store(rows.narrow(source.load(at, width)))

        emit.sweep(stop - first, convert, lanes)


def _mxfp4(at: Value, scale: Value, rows: Format) -> list[tuple[int, Value]]:
    """A block's 32 numbers, by their offsets. The low half of a byte comes first."""
    emit, lanes = at.emitter, rows.isa.lanes
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    if lanes == 16:  # the block's 16 values fit a register, and each code picks one
        table = emit.constant(ir.VectorType(F32, 16), [sign * m for sign in (1.0, -1.0) for m in magnitudes])
        table, pairs = table * scale.shuffle([0] * 16), at.load(I8, 16).cast("zext", I32)
        if rows.size == 2:
            narrow, codes = rows.narrow(table).shuffle([*range(16)] * 2), (pairs | pairs << 12).bits_as(I16, 32)
            return [(0, emit.call("llvm.x86.avx512.permvar.hi.512", narrow.raw.type, narrow, codes))]
        low, high = (emit.call("llvm.x86.avx512.permvar.sf.512", table.raw.type, table, c) for c in (pairs, pairs >> 4))
        return [(0, low.shuffle([i // 2 + i % 2 * 16 for i in range(32)], high))]
    # Each code picks the upper byte of its float16.
    upper = [0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46]
    table, pairs = emit.constant(ir.VectorType(I8, 16), upper + [byte - 128 for byte in upper]), at.load(I8, 16)
    lookup = "llvm.x86.ssse3.pshuf.b.128" if rows.isa.architecture == "x86_64" else "llvm.aarch64.neon.tbl1.v16i8"
    low, high = (emit.call(lookup, table.raw.type, table, codes) for codes in (pairs & 15, pairs >> 4))
    halves = (low.shuffle([i // 2 + i % 2 * 16 for i in range(32)], high).cast("zext", I16) << 8).bits_as(ir.HalfType())
    numbers = halves.cast("fpext", F32) * scale.shuffle([0] * 32)
    # Every such number is a bfloat16 already.
    return [(0, (numbers.bits_as(I32) >> 16).cast("trunc", I16) if rows.dtype == "bfloat16" else rows.narrow(numbers))]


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
        order = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
        early, late = a.shuffle(order, b), c.shuffle(order, d)
        for row in range(lanes):
            words = early.shuffle([2 * row, 2 * row + 1, 2 * (lanes + row), 2 * (lanes + row) + 1], late)
            numbers = (words ^ -0x7F7F7F80).bits_as(I8, RUN).cast("sext", I32).cast("sitofp", F32)
            scale = bfloat16.load(block + (output + row) * 2, 1).shuffle([0] * RUN)
            (target + (output - column + row) * stride + (start - first) * rows.size).store(
                rows.narrow(numbers * scale)
            )
