"""Copies into the layouts that tiles read. Weights are packed a block at a time, in the cache, and then dropped."""

from moiety.kernels.cpu.emitter import F32, I16, I32, Emitter, Value
from moiety.kernels.cpu.formats import Format


def copy_row(emit: Emitter, source: Value, count: Value, words: Value, *, rows: Format) -> None:
    def copy(index: Value, lanes: int) -> None:
        at = source + index * rows.size
        (words + index * (4 // rows.depth)).store(at.load(I16, lanes) if rows.depth == 2 else rows.load(at, lanes))

    emit.sweep(count, copy, rows.isa.lanes * rows.depth)
    if rows.depth == 2:
        (words + count * 2).store(emit.constant(I16, 0))  # completes the last pair of an odd row


def pack_across(
    emit: Emitter, first: Value, second: Value, panels: Value, packed: Value, panel_stride: Value, *, source: Format
) -> None:
    """One step of each panel, from rows that run across the panels."""
    isa = source.isa
    with emit.loop(0, panels) as panel:
        offset = panel * (isa.lanes * isa.tile_vectors * source.size)
        for v, words in enumerate(source.words_across(first + offset, second + offset)):
            (packed + panel * panel_stride + 4 * isa.lanes * v).store(words)


def pack_along(
    emit: Emitter, source: Value, stride: Value, row_bytes: Value, packed: Value, *, weights: Format
) -> None:
    """One vector's width of a panel, from as many rows that run along the steps. `row_bytes` is whole vectors."""
    lanes = weights.isa.lanes
    step_bytes = 4 * lanes * weights.isa.tile_vectors
    # Transposing bfloat16 before widening it halves the shuffles.
    widen_after = weights.dtype == "bfloat16" and weights.depth == 1
    word_bytes = weights.depth * weights.size
    with emit.loop(0, row_bytes, lanes * (4 if widen_after else word_bytes)) as offset:
        starts = [source + stride * row + offset for row in range(lanes)]
        steps = transpose([at.load(F32, lanes) if widen_after else weights.words_along(at) for at in starts])
        if widen_after:
            steps = [half for pair in steps for half in (pair.bits_as(I32) << 16, pair.bits_as(I32) & -0x10000)]
        for step, words in enumerate(steps):
            (packed + offset * (step_bytes // word_bytes) + step * step_bytes).store(words)


def transpose(vectors: list[Value]) -> list[Value]:
    """Squares of four within 128 bits first, where shuffles are cheapest; then whole squares change places."""
    lanes = len(vectors)

    def interleave(a: Value, b: Value, pattern: tuple[int, ...]) -> list[Value]:
        return [a.shuffle([i + half + p for i in range(0, lanes, 4) for p in pattern], b) for half in (0, 2)]

    result = []
    for a, b, c, d in zip(*[iter(vectors)] * 4, strict=True):
        singles = (0, lanes, 1, lanes + 1)
        for ab, cd in zip(interleave(a, b, singles), interleave(c, d, singles), strict=True):
            result += interleave(ab, cd, (0, 1, lanes, lanes + 1))
    for size in (4, 8):
        low = [i - size + lanes if i & size else i for i in range(lanes)]
        for i in range(lanes - size):
            if not i & size:
                a, b = result[i], result[i + size]
                result[i], result[i + size] = a.shuffle(low, b), a.shuffle([lane + size for lane in low], b)
    return result
