"""Products of bytes. A word holds four neighbouring inputs of one output, so a vector needs no sum across its lanes.

Rows are rounded to bytes too, with a scale for each group. A staged group is its numbers, its scale, and its sum,
which takes the weights' offset out again. For int4, each run is followed by −8 and 4 times its sum.

Few rows multiply the codes of int4 as they are, and apply each run's step and centre to the sums. Many rows share the
cost of unpacking them to int8. Both give the same integers.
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
ANY_ROWS = 1 << 30


def _takes_codes(isa: InstructionSet, encoding: int) -> bool:
    """x86 always has a product of bytes that codes, unlike whole bytes, cannot overflow."""
    return encoding == INT4 and (isa.bytes_dot or isa.architecture == "x86_64")


def row_size(isa: InstructionSet, encoding: int) -> int:
    """Without an instruction for bytes, rows are staged in 16 bits: inputs 0 and 2 of a word, and then 1 and 3."""
    return 1 if isa.bytes_dot or _takes_codes(isa, encoding) else 2


def staged_run(isa: InstructionSet, encoding: int) -> int:
    """In bytes."""
    return RUN * row_size(isa, encoding) + 8 * _takes_codes(isa, encoding)


def stream_limit(isa: InstructionSet, encoding: int) -> int:
    return ANY_ROWS if _takes_codes(isa, encoding) and not isa.bytes_dot else TILE_ROWS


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


def round_row(
    emit: Emitter,
    source: Value,
    groups: Value,
    group: Value,
    staged: Value,
    streams: Value,
    *,
    rows: Format,
    encoding: int,
) -> None:
    """In two passes, so that no group waits for its own scale. The first leaves the inverse in the place of the sum."""
    lanes, size, stride = rows.isa.lanes, row_size(rows.isa, encoding), staged_run(rows.isa, encoding)
    group_bytes = group / RUN * stride + 8
    with emit.loop(0, groups) as index:
        # As integers, NaN is the largest magnitude, and so reaches the result.
        bits, width = ir.IntType(8 * rows.size), 4 * lanes // rows.size
        start, largest = source + index * group * rows.size, Variable(emit.constant(ir.VectorType(bits, width), 0))
        with emit.loop(0, group, width) as at:
            largest.set(largest.get().at_least((start + at * rows.size).load(bits, width) & (1 << bits.width - 1) - 1))
        top = _fold(largest.get(), Value.at_least)
        scale = ((top.bits_as(F32) if rows.size == 4 else rows.widen(top)) * (1 / 127)).at_least(1e-37)
        (staged + (index + 1) * group_bytes - 8).store(scale.shuffle([0, 1], 1 / scale))
    with emit.loop(0, groups) as index:
        start, target = source + index * group * rows.size, staged + index * group_bytes
        end, total = target + group_bytes - 8, Variable(emit.zeros(lanes).bits_as(I32))
        inverse = (end + 4).broadcast(lanes)
        with emit.loop(0, group / RUN) as run:
            for first in range(0, RUN, lanes):
                # Adding this leaves the nearest integer in the low bits.
                shifted = rows.load(start + (run * RUN + first) * rows.size, lanes).times_plus(inverse, 1.5 * 2**23)
                numbers = shifted.bits_as(I32) - 0x4B400000
                total.set(total.get() + numbers)
                if size == 2:
                    numbers = numbers.shuffle([i & ~3 | (i & 1) << 1 | (i & 2) >> 1 for i in range(lanes)])
                (target + run * stride + first * size).store(numbers.cast("trunc", ir.IntType(8 * size)))
        (end + 4).store(_fold(total.get(), Value.__add__))
        if _takes_codes(rows.isa, encoding):
            with emit.when(streams > 0), emit.loop(target, end, stride) as at:
                run_sum = _fold(at.load(I8, RUN).cast("sext", I16), Value.__add__).shuffle([0, 0])
                sums = run_sum.cast("sext", I32) * emit.constant(ir.VectorType(I32, 2), [-8, 4])
                (at + RUN).store(sums if rows.isa.bytes_dot else sums & 0xFFFF)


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
    """`height` rows times `panels` panels. Integers are summed in registers over a group, and floats in `sums`.

    Unless it `streams`, int4 has been unpacked.
    """
    lanes, stride, stored = isa.lanes, staged_run(isa, encoding), encoding if streams else INT8
    run_bytes, takes_codes = RUN_BYTES[stored], _takes_codes(isa, stored)
    # Codes, and halves of bytes, take registers of their own.
    is_crowded = height > 3 and (stored == INT4 or not isa.bytes_dot)
    vectors = min(isa.tile_vectors * (4 if height <= 2 else 1 if is_crowded else 2) // 2, PANEL // lanes)
    lines = run_bytes // LINE + 1 if streams else TILE_PREFETCHES
    ahead = Prefetcher(cursor, -(-lines * vectors * lanes // PANEL), level=1 if streams else 2)
    offset = INT4_BASE - 128 if takes_codes else 0 if _is_signed(isa) else -128
    bfloat16 = Format(isa, "bfloat16", "float32")

    with (
        emit.loop(0, panels) as panel,
        emit.loop(0, groups) as group,
        emit.loop(0, groups.like(PANEL), vectors * lanes) as first,
    ):
        block = source + (panel * groups + group) * (runs * run_bytes + SCALE_BYTES)
        starts = [rows + row_stride * row + group * (runs * stride + 8) for row in range(height)]
        ends = [start + runs * stride for start in starts]
        offsets = [((end + 4).load(I32, 1) * offset).shuffle([0] * lanes) for end in ends]
        totals = [[Variable(row_offset) for _ in range(vectors)] for row_offset in offsets]
        with emit.loop(0, runs) as run:
            at, columns = block + SCALE_BYTES + run * run_bytes, [first + v * lanes for v in range(vectors)]
            inputs = [start + run * stride for start in starts]
            if takes_codes:
                _add_codes(isa, at, columns, inputs, totals)
            else:
                _add_bytes(isa, stored, at, columns, inputs, totals)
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


def _add_bytes(
    isa: InstructionSet,
    encoding: int,
    run: Value,
    columns: list[Value],
    inputs: list[Value],
    totals: list[list[Variable]],
) -> None:
    halves = 1 if isa.bytes_dot else 2
    for quad in range(4):
        words = [run_words(encoding, run, column, isa.lanes)[quad] for column in columns]  # LLVM drops the others
        for half in range(halves):
            operands = [_operand(isa, each, half) for each in words]
            for row_inputs, row_totals in zip(inputs, totals, strict=True):
                word = _word(isa, row_inputs + 4 * (quad * halves + half))
                for total, operand in zip(row_totals, operands, strict=True):
                    total.set(add_products(isa, operand, word, total.get()))


def _add_codes(
    isa: InstructionSet,
    run: Value,
    columns: list[Value],
    inputs: list[Value],
    totals: list[list[Variable]],
) -> None:
    """Σ ((code − 8) · step + 4 · centre) · x. Each sum of a run fits 16 bits."""
    emit, lanes = run.emitter, isa.lanes
    for v, column in enumerate(columns):
        settings = (run + column).load(I8, lanes).cast("zext", I32)
        step, centre = (settings & 15) + 1, settings >> 4
        pairs = [(run + PANEL + column * 4 + 4 * PANEL * half).load(I32, lanes) for half in (0, 1)]
        codes = [each & 0x0F0F0F0F for pair in pairs for each in (pair, pair >> 4)]
        step = step if isa.bytes_dot else step | step << 16  # a word then holds two halves of the sum
        for row_inputs, row_totals in zip(inputs, totals, strict=True):
            product = _word(isa, row_inputs + RUN)
            for quad, words in enumerate(codes):
                word = _word(isa, row_inputs + 4 * quad)
                if isa.bytes_dot:
                    product = add_products(isa, words, word, product)
                else:
                    name = "llvm.x86.avx2.pmadd.ub.sw" if lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
                    halves = emit.call(
                        name, ir.VectorType(I16, 2 * lanes), *(w.bits_as(I8, 4 * lanes) for w in (words, word))
                    )
                    product = (product.bits_as(I16, 2 * lanes) + halves).bits_as(I32, lanes)
            total = _add_pairs(isa, centre, _word(isa, row_inputs + RUN + 4), row_totals[v].get())
            row_totals[v].set(_add_pairs(isa, product, step, total))


def _word(isa: InstructionSet, address: Value) -> Value:
    return address.broadcast(isa.lanes).bits_as(I32)


def _add_pairs(isa: InstructionSet, left: Value, right: Value, total: Value) -> Value:
    """On x86, both 16-bit halves of each word are multiplied. Elsewhere the words are."""
    emit, lanes, kind = total.emitter, isa.lanes, total.raw.type
    if isa.architecture != "x86_64":
        return total + left * right
    name = "llvm.x86.avx2.pmadd.wd" if lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return total + emit.call(name, kind, left.bits_as(I16, 2 * lanes), right.bits_as(I16, 2 * lanes))


def _is_signed(isa: InstructionSet) -> bool:
    """Arm multiplies only bytes of one kind, so the weights lose their offset first."""
    return isa.bytes_dot and isa.architecture == "aarch64"


def _operand(isa: InstructionSet, words: Value, half: int) -> Value:
    if isa.bytes_dot:
        return words ^ -0x7F7F7F80 if _is_signed(isa) else words
    pairs = words.bits_as(I16, 2 * isa.lanes)
    return (pairs >> 8 if half else pairs & 255).bits_as(I32, isa.lanes)


def add_products(isa: InstructionSet, weights: Value, inputs: Value, total: Value) -> Value:
    emit, lanes, kind = total.emitter, isa.lanes, total.raw.type
    if _is_signed(isa):
        return emit.call(
            "llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, weights.bits_as(I8, 16), inputs.bits_as(I8, 16)
        )
    if isa.bytes_dot:
        return emit.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, total, weights, inputs)
    if isa.architecture == "x86_64":
        return _add_pairs(isa, weights, inputs, total)
    products = weights.bits_as(I16, 2 * lanes) * inputs.bits_as(I16, 2 * lanes)  # of two bytes, so they fit
    return total + emit.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", kind, products)


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined into one."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
