"""The compiled side of a program: walking its list of calls, and the calls that are not generated for a shape."""

from functools import cache
from typing import Any, NamedTuple

from numba import types
from numba.core.compiler_lock import global_compiler_lock

from moiety.kernels.attention.loops import as_job as as_attention
from moiety.kernels.cpu.frozen_blocks import as_matrices, expand
from moiety.kernels.cpu.intrinsics import call, call_for_result, clear, copy, int64s, jit, take_ticket, viewer
from moiety.kernels.cpu.layout import DONE, Team
from moiety.kernels.cpu.loops import compiled
from moiety.kernels.selection import loops as selection
from moiety.kernels.step.crew import CREW_BYTES, as_crew, dismiss, dispatch, find_give_way, follow

# A call is its kind, its function, the number of its arguments, and those.
END, LOOP, JOB, CHECKED = range(4)
MOST_ARGUMENTS = 8
FAULT = -100


class State(NamedTuple):
    team: Team
    position: int  # the address of the next call
    arrivals: int
    result: int


STATE_BYTES, _ARRIVALS = 56, 40


class Past(NamedTuple):
    """Where a layer's keys and values lie: [batch, heads, positions, width], with room for one more position."""

    keys: int
    key_head_stride: int
    values: int
    value_head_stride: int
    span: int  # the address of a `Span`


class Span(NamedTuple):
    first: int  # the oldest position that the query sees
    position: int  # its own
    mask: int  # the address just past the first sequence's mask, or 0
    mask_stride: int


class Functions(NamedTuple):
    run: Any
    top_k: int
    tally: int
    rows: int
    append: int


as_state, as_past, as_span = map(viewer, (State, Past, Span))


def run(address: int, take_part: int, dispatch: int, give_way: int) -> int:
    """Stops at the end, at a fault, or at a job that needs Python's help, and says which."""
    state = as_state(address)
    team, start_team, crew = state.team, state.team.parallel, state.team.workspace
    if not (start_team and team.threads > 1):
        return _walk(address)
    clear(crew, CREW_BYTES)
    as_crew(crew).give_way = give_way
    team.parallel, team.workspace, team.workspace_bytes = dispatch, crew + CREW_BYTES, team.workspace_bytes - CREW_BYTES
    state.arrivals = 0
    call(start_team, (take_part, address, team.threads, 0))
    return state.result


def take_part(address: int) -> None:
    state = as_state(address)
    crew = state.team.workspace - CREW_BYTES
    if take_ticket(address + _ARRIVALS):
        follow(crew)
    else:
        state.result = _walk(address)
        dismiss(crew)


@jit
def _walk(address: int) -> int:
    state = as_state(address)
    position = state.position
    while True:
        entry = int64s(position)
        kind, function = entry[0], entry[1]
        if kind == LOOP:
            call(function, (entry[3], entry[4], entry[5], entry[6]))
        elif kind == CHECKED:
            arguments = (entry[3], entry[4], entry[5], entry[6], entry[7], entry[8], entry[9], entry[10])
            if call_for_result(function, arguments) < 0:
                return FAULT
        else:
            result = DONE
            if kind == JOB:
                copy(entry[3], address, 32)
                result = call_for_result(function, (entry[3], entry[4]))
            if kind == END or result != DONE:
                state.position = position
                return result
        position += 8 * (3 + entry[2])


def top_k(source: int, target: int, count: int, width: int, k: int) -> int:
    selection.top_k(source, target, count, width, k)
    return 0


def tally(target: int, bins: int, source: int, size: int) -> int:
    selection.tally(target, bins, source, size)
    return 0


def rows(weights: int, ids: int, count: int, width: int, out: int, row_bytes: int, room: int, stride: int) -> int:
    """Of a frozen embedding."""
    matrices = as_matrices(weights)
    for index in range(count):
        row = int64s(ids)[index]
        if row < 0 or row >= matrices.columns:
            return FAULT
        copy(out + index * row_bytes, expand(matrices, 0, (row, row + 1), (0, width), room, stride), row_bytes)
    return 0


def append(job_address: int, past_address: int, keys: int, key_bytes: int, values: int, value_bytes: int) -> int:
    """Put the new keys and values after the old, and point an attention job at those that it sees."""
    job, past = as_attention(job_address), as_past(past_address)
    span = as_span(past.span)
    for head in range(job.batch * job.key_heads):
        copy(past.keys + head * past.key_head_stride + span.position * key_bytes, keys + head * key_bytes, key_bytes)
        target = past.values + head * past.value_head_stride + span.position * value_bytes
        copy(target, values + head * value_bytes, value_bytes)
    job.keys = span.position + 1 - span.first
    job.key.address, job.key.head_stride = past.keys + span.first * key_bytes, past.key_head_stride
    job.value.address, job.value.head_stride = past.values + span.first * value_bytes, past.value_head_stride
    job.key.batch_stride, job.key.position_stride = job.key_heads * past.key_head_stride, key_bytes
    job.value.batch_stride, job.value.position_stride = job.key_heads * past.value_head_stride, value_bytes
    job.mask.address, job.mask.batch_stride = span.mask - job.keys if span.mask else 0, span.mask_stride
    return 0


@cache
def functions() -> Functions:
    with global_compiler_lock:
        crew = [compiled(each, types.void).address for each in (take_part, dispatch)] + [find_give_way()]
        start = compiled(run).ctypes
        return Functions(
            lambda state: start(state, *crew), *(compiled(each).address for each in (top_k, tally, rows, append))
        )
