"""Compiled loops over contiguous memory. They are serial and hold no lock, so threads and forks need no care.

They take addresses, because making a NumPy view of a tensor costs as much as routing a token.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import carray, njit, types
from numba.extending import intrinsic

from moiety.kernels.selection.plain import LARGEST_INPUT

_LOWEST = np.iinfo(np.int64).min


def compiled(function: Callable[..., Any]) -> Any:
    # They allocate, and would otherwise take the opposite setting from a caller that compiles them first.
    loop = njit(nogil=True, _nrt=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        loop.enable_caching()
    return loop


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@njit(inline="always")
def _from_bfloat16(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


@njit(inline="always")
def _bounded(value: Any) -> Any:
    limit = np.float32(LARGEST_INPUT)
    value = limit if value > limit else value
    return -limit if value < -limit else value


@njit(inline="always")
def _key(value: Any, index: int) -> Any:
    bits = np.int64(np.float32(value if value == value else np.float32(-np.inf)).view(np.int32))
    return ((-(bits & 0x7FFFFFFF) if bits < 0 else bits) << 32) - index


@njit(inline="always")
def _floats(address: int, rows: int, columns: int) -> Any:
    return carray(_pointer(address), (rows, columns), np.float32)


@njit(error_model="numpy")
def _softmax(values: Any, out: Any) -> None:
    largest, total = values.max(), np.float32(0)
    for i in range(len(values)):
        out[i] = np.exp(values[i] - largest)
        total += out[i]
    for i in range(len(values)):
        out[i] /= total


@compiled
def widen(source: int, is_bfloat16: bool, target: int, size: int, seed: int, jitter: float) -> None:
    """Copy to float32, times noise that depends only on the seed and the position."""
    out = carray(_pointer(target), size, np.float32)
    narrow, wide = carray(_pointer(source), size, np.uint16), carray(_pointer(source), size, np.float32)
    step, lowest = np.float32(2 * jitter / 2**24), np.float32(1 - jitter)
    for i in range(size):
        value = _bounded(_from_bfloat16(narrow[i]) if is_bfloat16 else wide[i])
        if jitter:
            # MurmurHash3's 32-bit finaliser, keyed before each round.
            bits = np.uint32(np.uint32(i) + np.uint32(seed))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
            bits = np.uint32(bits + np.uint32(seed >> 32))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
            value *= lowest + step * np.float32(np.int32(bits >> np.uint32(8)))
        out[i] = value


@compiled
def project(x: int, x_bfloat16: bool, weight: int, bfloat16: bool, target: int, tokens: int, outs: int, d: int) -> None:
    """For a few tokens, where widening the weight would cost more than the product."""
    rows = np.empty((tokens, d), np.float32)
    widen(x, x_bfloat16, np.int64(rows.ctypes.data), tokens * d, 0, 0.0)
    narrow, wide = carray(_pointer(weight), (outs, d), np.uint16), _floats(weight, outs, d)
    out = _floats(target, tokens, outs)
    for e in range(outs):
        for t in range(tokens):
            total = np.float32(0)
            if bfloat16:
                for i in range(d):
                    total += rows[t, i] * _from_bfloat16(narrow[e, i])
            else:
                for i in range(d):
                    total += rows[t, i] * wide[e, i]
            out[t, e] = total


@compiled
def top_k(source: int, target: int, rows: int, width: int, k: int) -> None:
    values, out = _floats(source, rows, width), carray(_pointer(target), (rows, k), np.int64)
    keys = np.empty(width, np.int64)
    for row in range(rows):
        for i in range(width):
            keys[i] = _key(values[row, i], i)
        # k vector passes beat one pass of insertions, whose branches cannot be predicted.
        previous = np.iinfo(np.int64).max
        for choice in range(k):
            best = _LOWEST
            for i in range(width):
                best = max(best, keys[i] if keys[i] < previous else _LOWEST)
            out[row, choice], previous = -best & 0xFFFFFFFF, best


@compiled
def softmax_top_k(
    x: int,
    x_bfloat16: bool,
    weight: int,
    bfloat16: bool,
    shift: int,
    targets: tuple[int, int, int, int, int],
    sizes: tuple[int, int, int, int],
    renormalize: bool,
) -> None:
    tokens, experts, d, k = sizes
    ids, gates = carray(_pointer(targets[0]), (tokens, k), np.int64), _floats(targets[1], tokens, k)
    logits, scores = _floats(targets[2], tokens, experts), _floats(targets[3], tokens, experts)
    biased, bias = _floats(targets[4], tokens, experts), _floats(shift, 1, experts)
    project(x, x_bfloat16, weight, bfloat16, targets[2], tokens, experts, d)
    for t in range(tokens):
        _softmax(logits[t], scores[t])
        for e in range(experts):
            biased[t, e] = scores[t, e] + bias[0, e]
    top_k(targets[4], targets[0], tokens, experts, k)
    for t in range(tokens):
        for slot in range(k):
            gates[t, slot] = logits[t, ids[t, slot]] if renormalize else scores[t, ids[t, slot]]
        if renormalize:
            _softmax(gates[t], gates[t])


@compiled
def best_in_rows(source: int, target: int, rows: int, width: int, count: int) -> None:
    values, out = _floats(source, rows, width), carray(_pointer(target), (rows, width), np.bool_)
    keys = np.empty(width, np.int32)
    for row in range(rows):
        for i in range(width):
            keys[i] = _key(values[row, i], 0) >> 32
        # Bisect for the count-th largest key: 32 vector passes, whatever the data.
        cutoff = np.int64(-(2**31))
        for bit in range(31, -1, -1):
            trial, reached = np.int32(cutoff + (1 << bit)), np.int32(0)
            for i in range(width):
                reached = np.int32(reached + np.int32(keys[i] >= trial))
            if reached >= count:
                cutoff = np.int64(trial)
        ties = count
        for i in range(width):
            out[row, i] = keys[i] > cutoff
            ties -= keys[i] > cutoff
        for i in range(width):
            if keys[i] == cutoff and ties > 0:
                out[row, i], ties = True, ties - 1


@compiled
def admit(source: int, space: int, ranking: int, target: int, tokens: int, k: int, experts: int) -> None:
    """`ranking` is 0 when overflow is dropped."""
    ids, out = carray(_pointer(source), (tokens, k), np.int64), carray(_pointer(target), (tokens, k), np.int64)
    room = carray(_pointer(space), experts, np.int64).copy()
    preferences = _floats(ranking, tokens, experts)
    offers, barred = np.empty(experts, np.int64), _key(np.float32(-np.inf), 0)
    for t in range(tokens):
        has_offers = False
        for slot in range(k):
            expert = ids[t, slot]
            if 0 <= expert < experts and room[expert] <= 0:
                expert = experts
                if ranking:
                    if not has_offers:
                        has_offers = True
                        for e in range(experts):
                            offers[e] = _key(preferences[t, e], e) if room[e] > 0 else barred
                        for own in ids[t]:
                            if 0 <= own < experts:
                                offers[own] = barred
                    best = barred
                    for e in range(experts):
                        best = max(best, offers[e])
                    if best > barred:
                        expert = -best & 0xFFFFFFFF
                        offers[expert] = barred
            if 0 <= expert < experts:
                room[expert] -= 1
            out[t, slot] = expert


@compiled
def tally(target: int, bins: int, source: int, size: int) -> None:
    totals = carray(_pointer(target), bins, np.int64)
    for index in carray(_pointer(source), size, np.int64):
        if 0 <= index < bins:
            totals[index] += 1
