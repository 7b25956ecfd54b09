"""The products, summed in registers. Each sum runs over the inner dimension in order, whatever the tile's shape."""

from llvmlite import ir

from moiety.kernels.cpu.emitter import F32, I32, I64, Emitter, Value, Variable
from moiety.kernels.cpu.formats import Format
from moiety.kernels.cpu.layout import DOT_COLUMNS, LINE, PAGE, PREFETCHES, Cursor


def unroll(weights: Format) -> int:
    """Steps in each pass of a tile's loop: about 24 cycles."""
    return 8 // weights.isa.tile_vectors


def direct_prefetches(weights: Format) -> int:
    """Enough to fetch as fast as the kernel reads, and one more for rows that do not start on a cache line."""
    return unroll(weights) * weights.isa.tile_vectors * _vector_bytes(weights) // LINE + 1


def dot_prefetches(weights: Format) -> int:
    return DOT_COLUMNS * _vector_bytes(weights) // LINE or 1


def _vector_bytes(weights: Format) -> int:
    return weights.isa.lanes * weights.depth * weights.size


def touch_later_page(position: Value) -> None:
    """Mapped weights lie in small pages, and a stream would wait at each for its translation."""
    (position + 8 * PAGE & -PAGE).prefetch(2)


class Prefetcher:
    """A `Cursor`, held in registers. Prefetching never faults, so it may run past the weights."""

    def __init__(self, cursor: Value, count: int, level: int) -> None:
        self.cursor, self.count, self.level = cursor, count, level
        position, row_end, self.step, self.row_bytes, self.stride = (
            (cursor + 8 * field).load(I64) for field in range(len(Cursor._fields))
        )
        self.position, self.row_end = Variable(position), Variable(row_end)

    def advance(self) -> None:
        position, row_end = self.position.get(), self.row_end.get()
        if self.level == 1:
            touch_later_page(position)
        for _ in range(self.count):
            position.prefetch(self.level)
            position += self.step
        inside, next_end = position < row_end, row_end + self.stride
        self.position.set(position.where(inside, next_end - self.row_bytes))
        self.row_end.set(row_end.where(inside, next_end))

    def save(self) -> None:
        self.cursor.store(self.position.get())
        (self.cursor + 8).store(self.row_end.get())


def tile(
    emit: Emitter,
    rows: Value,
    row_stride: Value,
    source: Value,
    source_stride: Value,
    steps: Value,
    panels: Value,
    sums: Value,
    sums_stride: Value,
    resume: Value,
    cursor: Value,
    *,
    weights: Format,
    height: int,
    kind: str,
) -> None:
    """The broadcast form: `height` rows times `panels` panels of columns, one word of the inner dimension a step.

    kind "tile": the source is packed, [panel, step, word], and `source_stride` leads from panel to panel.
    kind "direct": the source is the weights as stored, [in, out], and `source_stride` leads along `in`.
    kind "outer": as "tile", but the rows are neighbouring columns of another packed panel.
    """
    lanes, vectors = weights.isa.lanes, weights.isa.tile_vectors
    panel_bytes = 4 * lanes * vectors
    starts = [rows + (4 * row if kind == "outer" else row_stride * row) for row in range(height)]
    row_step = panel_bytes if kind == "outer" else 4
    ahead = Prefetcher(cursor, direct_prefetches(weights) if kind == "direct" else PREFETCHES, level=2)

    with emit.loop(0, panels) as panel:
        columns = Variable(source + panel * (lanes * vectors * weights.size if kind == "direct" else source_stride))
        totals = [[Variable(emit.zeros(lanes)) for _ in range(vectors)] for _ in range(height)]

        def homes() -> list[tuple[Variable, Value]]:
            corner = sums + panel * panel_bytes
            return [
                (total, corner + sums_stride * row + 4 * lanes * v)
                for row, row_totals in enumerate(totals)
                for v, total in enumerate(row_totals)
            ]

        def multiply(first: Value, count: int) -> None:
            for step in range(count):
                at = columns.get()
                if kind == "direct":
                    words = weights.words_across(at, at + source_stride)
                    columns.set(at + source_stride * weights.depth)
                else:
                    words = [(at + 4 * lanes * v).load(F32, lanes) for v in range(vectors)]
                    columns.set(at + panel_bytes)
                for start, row_totals in zip(starts, totals, strict=True):
                    word = (start + first * row_step + step * row_step).broadcast(lanes)
                    for total, column_words in zip(row_totals, words, strict=True):
                        total.set(weights.multiply_add(column_words, word, total.get()))
            if count > 1:
                ahead.advance()

        with emit.when(resume > 0):
            for total, home in homes():
                total.set(home.load(F32, lanes))
        emit.sweep(steps, multiply, unroll(weights))
        for total, home in homes():
            home.store(total.get())
    ahead.save()


def dot(
    emit: Emitter,
    rows: Value,
    row_stride: Value,
    source: Value,
    source_stride: Value,
    inner: Value,
    columns: Value,
    sums: Value,
    sums_stride: Value,
    resume: Value,
    cursor: Value,
    *,
    weights: Format,
    height: int,
) -> None:
    """The dot form, for few rows: vectors run along weights stored [out, in]. A row has at least one vector."""
    lanes, depth = weights.isa.lanes, weights.depth
    span = lanes * depth
    starts = [rows + row_stride * row for row in range(height)]
    ahead = Prefetcher(cursor, dot_prefetches(weights), level=1)

    with emit.loop(0, columns, DOT_COLUMNS) as column:
        # Past the last column, compute that one again; the sums have room for it.
        sources = [source + (column + c).at_most(columns - 1) * source_stride for c in range(DOT_COLUMNS)]
        totals = [[Variable(emit.zeros(lanes)) for _ in sources] for _ in starts]

        def multiply(index: Value, keep: Value | None = None) -> None:
            def kept(words: Value) -> Value:
                return words if keep is None else (words.bits_as(I32) & keep).bits_as(F32)

            row_words = [kept((start + index * (4 // depth)).load(F32, lanes)) for start in starts]
            for c, at in enumerate(sources):
                column_words = kept(weights.words_along(at + index * weights.size))
                for words, row_totals in zip(row_words, totals, strict=True):
                    row_totals[c].set(weights.multiply_add(column_words, words, row_totals[c].get()))

        with emit.loop(0, inner & -span, span) as index:
            multiply(index)
            ahead.advance()
        with emit.when((inner & (span - 1)) > 0):
            # The last vector overlaps the one before, so nothing is read past the end.
            multiply(inner - span, _last_numbers(inner & (span - 1), lanes, depth))

        reduced = sum_lanes([total.get() for row_totals in totals for total in row_totals])
        for row in range(height):
            vector, first = divmod(row * DOT_COLUMNS, lanes)
            home = sums + sums_stride * row + column * 4
            earlier = home.load(F32, DOT_COLUMNS).where(resume > 0, 0)
            home.store(earlier + reduced[vector].shuffle(range(first, first + DOT_COLUMNS)))
    ahead.save()


def _last_numbers(count: Value, lanes: int, depth: int) -> Value:
    """A mask over a vector of words."""
    number, span = ir.IntType(32 // depth), lanes * depth
    from_end = count.emitter.constant(ir.VectorType(number, span), list(reversed(range(span))))
    counts = count.bits_as(I64, 1).cast("trunc", number).shuffle([0] * span)
    return (from_end < counts).cast("sext", number).bits_as(I32, lanes)


def sum_lanes(vectors: list[Value]) -> list[Value]:
    """Lane i of the results, read in sequence, is the sum of vector i. Two vectors share each addition."""
    lanes = run = vectors[0].lanes
    while run > 1:
        run //= 2
        low = [i for i in range(2 * lanes) if not i & run]
        high = [i + run for i in low]
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return vectors
