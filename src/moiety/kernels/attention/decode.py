"""The decode form: a few heads at one position stream their keys and values once, as they are stored.

Vectors run along the width. A row's state is its peak in every lane, a vector whose lanes sum to its weight, and its
weighted values. Scratch memory holds the queries as words, then each row's scores, and then each row's correction.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product

from moiety.kernels.attention.layout import BLOCK
from moiety.kernels.attention.vectors import LOWEST_PEAK, Shape, number, reciprocal, spread, unless_hidden
from moiety.kernels.cpu.compiler import Writers
from moiety.kernels.cpu.emitter import F32, Emitter, Value, Variable
from moiety.kernels.cpu.layout import LINE
from moiety.kernels.cpu.tiles import sum_lanes

_MOST_ROWS = 8
_KEYS = 4  # that are scored at once

Fetch = Callable[[Value, int], None]  # is told which step this is, and of how many


class Decode:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.lanes, self.vector = shape, shape.lanes, 4 * shape.lanes
        self.rows = max(rows for rows in range(1, _MOST_ROWS + 1) if shape.sharing % rows == 0)
        self.accumulators = 4 * shape.numbers.isa.tile_vectors
        self.row_bytes = (2 + shape.value_vectors) * self.vector
        self.state_bytes = self.rows * self.row_bytes
        self.scores = self.rows * shape.key_vectors * self.vector
        self.corrections = self.scores + self.rows * 4 * BLOCK
        self.scratch_bytes = self.corrections + self.rows * self.vector

    def writers(self) -> Writers:
        return {"begin": self.begin, "attend": self.attend, "finish": self.finish}

    def begin(self, emit: Emitter, state: Value, scratch: Value, query: Value, head_stride: Value) -> None:
        with emit.loop(0, number(emit, self.rows)) as row:
            for v in range(self.shape.key_vectors):
                words = self.shape.key_words(query + head_stride * row, v)
                (scratch + (row * self.shape.key_vectors + v) * self.vector).store(words)
            for v in range(2 + self.shape.value_vectors):
                (state + row * self.row_bytes + v * self.vector).store(
                    emit.zeros(self.lanes).like(0 if v else LOWEST_PEAK)
                )

    def attend(
        self,
        emit: Emitter,
        scratch: Value,
        keys: Value,
        key_stride: Value,
        values: Value,
        value_stride: Value,
        count: Value,
        state: Value,
        visible: Value,
        scale: Value,
        next_keys: Value,
        next_values: Value,
    ) -> None:
        """One block of `count` keys. Each of its two products fetches half of the next block, at an even pace."""
        shape = self.shape
        ahead = [(next_keys, key_stride, shape.key_width), (next_values, value_stride, shape.value_width)]

        def fetch(half: int, step: Value, steps: int) -> None:
            for start, stride, width in ahead:
                lines = -(-width * shape.numbers.size // LINE)
                first = (step + half * steps) * (BLOCK * lines) / (2 * steps)
                for extra in range(-(-BLOCK * lines // (2 * steps))):
                    key = (first + extra) / lines
                    (start + key * stride + (first + extra - key * lines) * LINE).prefetch(1)

        self._score(emit, scratch, keys, key_stride, count, partial(fetch, 0))
        self._weigh(emit, state, scratch, visible, shape.scale(scale))
        self._add_values(emit, state, scratch, values, value_stride, count, partial(fetch, 1))

    def _score(self, emit: Emitter, scratch: Value, keys: Value, stride: Value, count: Value, fetch: Fetch) -> None:
        shape, tiles = self.shape, _parts(self.rows, self.accumulators // _KEYS)
        with emit.loop(0, count, _KEYS) as first:
            starts = [keys + (first + key).at_most(count - 1) * stride for key in range(_KEYS)]
            for index, rows in enumerate(tiles):
                fetch(first / _KEYS * len(tiles) + index, BLOCK // _KEYS * len(tiles))
                totals = {place: emit.zeros(self.lanes) for place in product(rows, range(_KEYS))}
                for v in range(shape.key_vectors):
                    queries = {
                        r: (scratch + (r * shape.key_vectors + v) * self.vector).load(F32, self.lanes) for r in rows
                    }
                    for key, start in enumerate(starts):
                        words = shape.key_words(start, v)
                        for row in rows:
                            totals[row, key] = shape.numbers.multiply_add(words, queries[row], totals[row, key])
                sums = sum_lanes(list(totals.values()))
                for place, row in enumerate(rows):
                    v, lane = divmod(place * _KEYS, self.lanes)
                    (scratch + first * 4 + (self.scores + row * 4 * BLOCK)).store(
                        sums[v].shuffle(range(lane, lane + _KEYS))
                    )

    def _weigh(self, emit: Emitter, state: Value, scratch: Value, visible: Value, scale: Value) -> None:
        """Turns scores into weights, as words, in place."""
        shape, lanes, firsts = self.shape, self.lanes, range(0, BLOCK, self.lanes)
        own_bit = emit.constant(spread(visible, lanes).raw.type, [1 << lane for lane in range(lanes)])
        bits = [spread(visible >> first, lanes) & own_bit for first in firsts]
        with emit.loop(0, number(emit, self.rows)) as row:
            home, at = state + row * self.row_bytes, scratch + row * (4 * BLOCK) + self.scores
            scores = [
                unless_hidden((at + 4 * f).load(F32, lanes) * scale, b) for f, b in zip(firsts, bits, strict=True)
            ]
            before = home.load(F32, lanes)
            peak = _across(Value.at_least, reduce(Value.at_least, scores, before))
            correction = shape.power_of_two(before - peak)
            weights = [shape.power_of_two(score - peak) for score in scores]
            home.store(peak)
            total = home + self.vector
            total.store(total.load(F32, lanes).times_plus(correction, reduce(Value.__add__, weights)))
            (scratch + row * self.vector + self.corrections).store(correction)
            for first, weight in zip(firsts, weights, strict=True):
                depth = shape.numbers.depth
                (at + 4 * first // depth).store(weight if depth == 1 else shape.numbers.narrow(weight))

    def _add_values(
        self, emit: Emitter, state: Value, scratch: Value, values: Value, stride: Value, count: Value, fetch: Fetch
    ) -> None:
        shape, lanes, depth = self.shape, self.lanes, self.shape.numbers.depth
        row_parts = _parts(self.rows, 4)
        tiles = list(product(_parts(shape.value_vectors, self.accumulators // len(row_parts[0])), row_parts))
        for index, (vectors, rows) in enumerate(tiles):
            homes = {(r, v): state + (r * self.row_bytes + (2 + v) * self.vector) for r, v in product(rows, vectors)}
            totals = {place: Variable(emit.zeros(lanes)) for place in homes}
            with emit.loop(0, count, depth) as first:
                starts = [values + (first + key).at_most(count - 1) * stride for key in range(depth)]
                fetch((first + index * BLOCK) / depth, BLOCK // depth * len(tiles))
                at = scratch + first * (4 // depth) + self.scores
                weights = {row: (at + row * 4 * BLOCK).broadcast(lanes) for row in rows}
                for v in vectors:
                    words = shape.value_words(starts, v)
                    for row in rows:
                        totals[row, v].set(shape.numbers.multiply_add(words, weights[row], totals[row, v].get()))
            for (row, v), home in homes.items():
                correction = (scratch + (self.corrections + row * self.vector)).load(F32, lanes)
                home.store(home.load(F32, lanes).times_plus(correction, totals[row, v].get()))

    def finish(self, emit: Emitter, states: Value, chunks: Value, sinks: Value, out: Value) -> None:
        """Merges the states of a context's chunks, in order."""
        shape, lanes = self.shape, self.lanes
        with emit.loop(0, number(emit, self.rows)) as row:
            sink = shape.sink(sinks + row * (shape.sinks.size if shape.sinks else 0)).shuffle([0] * lanes)
            peak = Variable(sink.at_least(LOWEST_PEAK))
            sums = [Variable(emit.zeros(lanes)) for _ in range(1 + shape.value_vectors)]
            each_chunk = partial(emit.loop, states + row * self.row_bytes, states + chunks * self.state_bytes)
            with each_chunk(self.state_bytes) as home:
                peak.set(peak.get().at_least(home.load(F32, lanes)))
            with each_chunk(self.state_bytes) as home:
                correction = shape.power_of_two(home.load(F32, lanes) - peak.get())
                for v, total in enumerate(sums, 1):
                    total.set((home + v * self.vector).load(F32, lanes).times_plus(correction, total.get()))
            factor = reciprocal(_across(Value.__add__, sums[0].get()) + shape.power_of_two(sink - peak.get()))
            for v, total in enumerate(sums[1:]):
                shape.store_result(out + row * (shape.value_width * shape.numbers.size), v, total.get() * factor)


def _parts(count: int, most: int) -> list[range]:
    """The fewest, most equal parts."""
    size = -(-count // -(-count // most))
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def _across(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """All lanes combined, in every lane."""
    for level in range(vector.lanes.bit_length() - 1):
        vector = combine(vector, vector.shuffle([lane ^ (1 << level) for lane in range(vector.lanes)]))
    return vector
