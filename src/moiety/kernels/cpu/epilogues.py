"""What happens to one row of float32 sums while it is still in the cache."""

from collections.abc import Callable

from moiety.kernels.activation import Activation
from moiety.kernels.cpu.emitter import F32, Emitter, Value, Variable
from moiety.kernels.cpu.formats import Format
from moiety.kernels.cpu.functions import hidden_unit
from moiety.kernels.cpu.layout import GRANULE
from moiety.kernels.cpu.tiles import sum_lanes


def store(emit: Emitter, sums: Value, count: Value, out: Value, *, target: Format) -> None:
    def body(index: Value, lanes: int) -> None:
        (out + index * target.size).store(target.narrow((sums + index * 4).load(F32, lanes)))

    emit.sweep(count, body, target.isa.lanes)


def add_bias(emit: Emitter, sums: Value, count: Value, bias: Value, *, weights: Format) -> None:
    def body(index: Value, lanes: int) -> None:
        at = sums + index * 4
        at.store(at.load(F32, lanes) + weights.load(bias + index * weights.size, lanes))

    emit.sweep(count, body, weights.isa.lanes)


def accumulate(emit: Emitter, sums: Value, count: Value, gate: Value, totals: Value, *, rows: Format) -> None:
    factor = gate.load(F32, 1)

    def body(index: Value, lanes: int) -> None:
        at = totals + index * 4
        at.store((sums + index * 4).load(F32, lanes).times_plus(factor.shuffle([0] * lanes), at.load(F32, lanes)))

    emit.sweep(count, body, rows.isa.lanes)


def activate(
    emit: Emitter,
    sums: Value,
    sums_gap: Value,
    count: Value,
    pre: Value,
    pre_gap: Value,
    hidden: Value,
    *,
    rows: Format,
    activation: Activation,
) -> None:
    """The pre-activation is rounded even when it is not kept, so that training and inference give the same bits."""

    def body(index: Value, lanes: int) -> None:
        places = zip(
            _runs(activation, sums, sums_gap, index, lanes, 4),
            _runs(activation, pre, pre_gap, index, lanes, rows.size),
            strict=True,
        )
        runs = []
        for source, target in places:
            stored = rows.narrow(source.load(F32, lanes))
            target.store(stored)
            runs.append(rows.widen(stored))
        (hidden + index * rows.size).store(rows.narrow(hidden_unit(activation, _branches(activation, runs))[0]))

    # The exponential is one long chain, so several vectors go through it side by side.
    emit.sweep(count, body, 4 * rows.isa.lanes, rows.isa.lanes)


def differentiate(
    emit: Emitter,
    sums: Value,
    count: Value,
    pre: Value,
    d_pre: Value,
    pre_gap: Value,
    gate: Value,
    gated_hidden: Value,
    gate_terms: Value,
    *,
    rows: Format,
    activation: Activation,
) -> None:
    """The sums are `dy @ w_down`. Each granule leaves one term of the gate's gradient."""
    factor, widths = gate.load(F32, 1), (2 * rows.isa.lanes, rows.isa.lanes)
    with emit.loop(0, count, GRANULE) as start:
        terms = {lanes: Variable(emit.zeros(lanes)) for lanes in (*widths, 1)}

        def body(offset: Value, lanes: int) -> None:
            index, gates = start + offset, factor.shuffle([0] * lanes)
            runs = [rows.load(at, lanes) for at in _runs(activation, pre, pre_gap, index, lanes, rows.size)]
            hidden, slopes = hidden_unit(activation, _branches(activation, runs))
            d_hidden = (sums + index * 4).load(F32, lanes)
            terms[lanes].set(d_hidden.times_plus(hidden, terms[lanes].get()))
            gradients = [d_hidden * gates * slope for slope in slopes]
            if activation.interleaved:
                gradients = _reorder(gradients, lambda i: i // 2 + i % 2 * lanes)
            for at, run in zip(_runs(activation, d_pre, pre_gap, index, lanes, rows.size), gradients, strict=True):
                at.store(rows.narrow(run))
            (gated_hidden + index * rows.size).store(rows.narrow(hidden * gates))

        emit.sweep((count - start).at_most(GRANULE), body, *widths)
        wide, narrow, single = (term.get() for term in terms.values())
        lanes = narrow.lanes
        total = wide.shuffle(range(lanes)) + wide.shuffle(range(lanes, 2 * lanes)) + narrow
        (gate_terms + start / GRANULE * 4).store(sum_lanes([total])[0].shuffle([0]) + single)


def _runs(activation: Activation, row: Value, gap: Value, index: Value, lanes: int, size: int) -> list[Value]:
    """Where the pre-activation of `lanes` hidden units lies: one run of `lanes` numbers for each branch."""
    if activation.interleaved:
        return [row + index * (2 * size) + run * lanes * size for run in (0, 1)]
    return [row + index * size + gap * branch for branch in range(activation.branches)]


def _branches(activation: Activation, runs: list[Value]) -> list[Value]:
    lanes = runs[0].lanes
    return _reorder(runs, lambda i: i % lanes * 2 + i // lanes) if activation.interleaved else runs


def _reorder(pair: list[Value], source_of: Callable[[int], int]) -> list[Value]:
    first, second = pair
    return [first.shuffle([source_of(start + i) for i in range(first.lanes)], second) for start in (0, first.lanes)]
