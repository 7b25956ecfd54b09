"""Products of bytes. A word holds four neighbouring inputs of one output, so a vector needs no sum across its lanes.

Rows are rounded to bytes too, with a scale for each group. A staged group is its numbers, its scale, and −128 times
its sum, which takes the weights' offset out again.
"""

from collections.abc import Callable

from llvmlite import ir

from moiety.kernels.cpu.emitter import F32, I8, I16, I32, Emitter, Value, Variable
from moiety.kernels.cpu.formats import Format
from moiety.kernels.cpu.isa import InstructionSet
from moiety.kernels.cpu.layout import LINE, TILE_ROWS
from moiety.kernels.cpu.tiles import Prefetcher
from moiety.kernels.encodings import INT4, INT4_BASE, INT8, PANEL, RUN, RUN_BYTES, SCALE_BYTES

TILE_PREFETCHES = 8  # for each run of a panel


def row_size(isa: InstructionSet) -> int:
    """Without an instruction for bytes, rows are staged in 16 bits: inputs 0 and 2 of a word, and then 1 and 3."""
    return 1 if isa.bytes_dot else 2


def stream_rows(isa: InstructionSet, encoding: int) -> int:
    """Unpacking int4 takes registers."""
    return TILE_ROWS if encoding == INT8 else 4


def run_words(encoding: int, run: Value, column: Value | int, lanes: int) -> list[Value]:
    """The four vectors of unsigned bytes that `lanes` outputs have in one run."""
    if encoding == INT8:
        return [(run + column * 4 + 4 * PANEL * quad).load(I32, lanes) for quad in range(4)]
    settings = (run + column).load(I8, lanes).shuffle([i // 2 for i in range(2 * lanes)]).cast("zext", I16)
    step = (settings & 15) + 1
    # No byte overflows, so arithmetic on 16 bits serves two at once.
    lowest = ((settings >> 4) * 4 - step * 8 + INT4_BASE) * 0x0101
    pairs = [(run + PANEL + column * 4 + 4 * PANEL * half).load(I16, 2 * lanes) for half in (0, 1)]
    return [((codes & 0x0F0F) * step + lowest).bits_as(I32, lanes) for pair in pairs for codes in (pair, pair >> 4)]


def round_row(emit: Emitter, source: Value, groups: Value, group: Value, staged: Value, *, rows: Format) -> None:
    lanes, size = rows.isa.lanes, row_size(rows.isa)
    with emit.loop(0, groups) as index:
        start, target = source + index * group * rows.size, staged + index * (group * size + 8)
        # As integers, NaN is the largest magnitude, and so reaches the result.
        largest, total = (Variable(emit.zeros(lanes).bits_as(I32)) for _ in range(2))
        with emit.loop(0, group, lanes) as at:
            largest.set(largest.get().at_least(rows.load(start + at * rows.size, lanes).bits_as(I32) & 0x7FFFFFFF))
        scale = (_fold(largest.get(), Value.at_least).bits_as(F32) * (1 / 127)).at_least(1e-37)
        inverse, shift = 1 / scale, 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
        with emit.loop(0, group, lanes) as at:
            shifted = rows.load(start + at * rows.size, lanes).times_plus(inverse, shift)
            numbers = shifted.bits_as(I32) - 0x4B400000
            total.set(total.get() + numbers)
            if size == 2:
                numbers = numbers.shuffle([i & ~3 | (i & 1) << 1 | (i & 2) >> 1 for i in range(lanes)])
            (target + at * size).store(numbers.cast("trunc", ir.IntType(8 * size)))
        (target + group * size).store(scale.shuffle([0]))
        (target + group * size + 4).store(_fold(total.get(), Value.__add__).shuffle([0]) * -128)


def unpack(
    emit: Emitter, source: Value, groups: Value, runs: Value, target: Value, cursor: Value, *, isa: InstructionSet
) -> None:
    """From int4 to the layout of int8."""
    ahead = Prefetcher(cursor, 2, level=2)
    with emit.loop(0, groups) as index:
        block, out = (
            base + index * (runs * RUN_BYTES[e] + SCALE_BYTES) for base, e in ((source, INT4), (target, INT8))
        )
        out.store(block.load(I8, SCALE_BYTES))
        with emit.loop(0, runs) as run:
            for column in range(0, PANEL, isa.lanes):
                for quad, words in enumerate(
                    run_words(INT4, block + SCALE_BYTES + run * RUN_BYTES[INT4], column, isa.lanes)
                ):
                    (out + SCALE_BYTES + run * RUN_BYTES[INT8] + 4 * (PANEL * quad + column)).store(words)
            ahead.advance()
    ahead.save()


def tile(
    emit: Emitter,
    rows: Value,
    row_stride: Value,
    source: Value,
    panels: Value,
    groups: Value,
    runs: Value,
    sums: Value,
    sums_stride: Value,
    resume: Value,
    cursor: Value,
    *,
    isa: InstructionSet,
    encoding: int,
    height: int,
    streams: bool,
) -> None:
    """`height` rows times `panels` panels. Integers are summed in registers over a group, and floats in `sums`."""
    lanes, size, run_bytes = isa.lanes, row_size(isa), RUN_BYTES[encoding]
    vectors = min(isa.tile_vectors * (2 if height <= 2 else 1), PANEL // lanes)
    lines = run_bytes // LINE + 1 if streams else TILE_PREFETCHES
    ahead = Prefetcher(cursor, -(-lines * vectors * lanes // PANEL), level=1 if streams else 2)
    bfloat16 = Format(isa, "bfloat16", "float32")

    with (
        emit.loop(0, panels) as panel,
        emit.loop(0, groups) as group,
        emit.loop(0, groups.like(PANEL), vectors * lanes) as first,
    ):
        block = source + (panel * groups + group) * (runs * run_bytes + SCALE_BYTES)
        starts = [rows + row_stride * row + group * (runs * (RUN * size) + 8) for row in range(height)]
        ends = [start + runs * (RUN * size) for start in starts]
        totals = [[Variable(_first_total(isa, end + 4)) for _ in range(vectors)] for end in ends]
        with emit.loop(0, runs) as run:
            at = block + SCALE_BYTES + run * run_bytes
            inputs = [start + run * (RUN * size) for start in starts]
            words = (
                [run_words(encoding, at, first + v * lanes, lanes) for v in range(vectors)] if encoding == INT4 else []
            )
            for quad in range(4):
                loaded = words or [run_words(encoding, at, first + v * lanes, lanes) for v in range(vectors)]
                for half in range(size):
                    operands = [_operand(isa, each[quad], half) for each in loaded]
                    for row_inputs, row_totals in zip(inputs, totals, strict=True):
                        word = (row_inputs + 4 * (quad * size + half)).broadcast(lanes).bits_as(I32)
                        for total, operand in zip(row_totals, operands, strict=True):
                            total.set(_multiply_add(isa, operand, word, total.get()))
            ahead.advance()

        corner = sums + (panel * PANEL + first) * 4
        homes = [[corner + sums_stride * row + 4 * lanes * v for v in range(vectors)] for row in range(height)]
        with emit.when((resume | group) < 1):
            for home in (home for row_homes in homes for home in row_homes):
                home.store(emit.zeros(lanes))
        scales = [bfloat16.load(block + (first + v * lanes) * 2, lanes) for v in range(vectors)]
        for end, row_totals, row_homes in zip(ends, totals, homes, strict=True):
            row_scale = end.broadcast(lanes)
            for total, home, scale in zip(row_totals, row_homes, scales, strict=True):
                home.store((total.get().cast("sitofp", F32) * scale).times_plus(row_scale, home.load(F32, lanes)))
    ahead.save()


def _is_signed(isa: InstructionSet) -> bool:
    """Arm multiplies only bytes of one kind, so the weights lose their offset first."""
    return isa.bytes_dot and isa.architecture == "aarch64"


def _first_total(isa: InstructionSet, correction: Value) -> Value:
    return (correction.emitter.zeros(isa.lanes) if _is_signed(isa) else correction.broadcast(isa.lanes)).bits_as(I32)


def _operand(isa: InstructionSet, words: Value, half: int) -> Value:
    if isa.bytes_dot:
        return words ^ -0x7F7F7F80 if _is_signed(isa) else words
    pairs = words.bits_as(I16, 2 * isa.lanes)
    return (pairs >> 8 if half else pairs & 255).bits_as(I32, isa.lanes)


def _multiply_add(isa: InstructionSet, weights: Value, inputs: Value, total: Value) -> Value:
    emit, lanes, kind = total.emitter, isa.lanes, total.raw.type
    if _is_signed(isa):
        return emit.call(
            "llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, weights.bits_as(I8, 16), inputs.bits_as(I8, 16)
        )
    if isa.bytes_dot:
        return emit.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, total, weights, inputs)
    left, right = weights.bits_as(I16, 2 * lanes), inputs.bits_as(I16, 2 * lanes)
    if isa.architecture == "x86_64":
        name = "llvm.x86.avx2.pmadd.wd" if lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return total + emit.call(name, kind, left, right)
    # A product of two bytes fits 16 bits.
    return total + emit.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", kind, left * right)


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    for distance in (1, 2, 4, 8):
        if distance < vector.lanes:
            vector = combine(vector, vector.shuffle([i ^ distance for i in range(vector.lanes)]))
    return vector
