"""`expert_ffn` beside its peers, on the same weights and routes."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from moiety.bench.answers import Answers
from moiety.bench.cases import Case, Layer, make_layers, make_routes, make_tokens
from moiety.bench.machine import limit_seconds, peer_dtype
from moiety.bench.report import OURS, Row
from moiety.bench.timing import Run, graph_seconds, peak_bytes, queued_race, race
from moiety.hf.peers import IMPLEMENTATIONS, sparse_block
from moiety.kernels import expert_ffn

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # x, ids, gates

# In training, `eager` builds a gradient the size of all the experts for each one that it used.
_EAGER_GRADIENT_BYTES = {"cpu": 8e9, "cuda": 1e12}
_GRAPHED_TOKENS = 64


class Peer(NamedTuple):
    build: Callable[[Layer], Forward]
    trains: bool = True


def measure_layers(
    cases: Sequence[Case], seconds: float = 1.0, backend: str | None = None, peers: Mapping[str, Peer] | None = None
) -> Iterator[Row]:
    """One row a case. `peers` join transformers' implementations. On a GPU, the default back end is Triton."""
    for _, same_weights in groupby(cases, lambda case: (case.shape, case.dtype, case.device)):
        yield from _measure_shape(list(same_weights), seconds, backend, peers or {})


def too_slow_to_train(name: str, case: Case) -> bool:
    used = min(case.tokens * case.shape.k, case.shape.experts)
    gradient_bytes = case.shape.experts * case.shape.expert_weights * peer_dtype(case.dtype, case.device).itemsize
    return name == "eager" and case.training and used * gradient_bytes > _EAGER_GRADIENT_BYTES[case.device.type]


def _measure_shape(cases: list[Case], seconds: float, backend: str | None, extra: Mapping[str, Peer]) -> Iterator[Row]:
    first = cases[0]
    backend = backend or ("triton" if first.device.type == "cuda" and find_spec("triton") else "auto")
    peers = {name: Peer(partial(_stock_experts, name)) for name in IMPLEMENTATIONS} | dict(extra)
    contenders: dict[str, list[tuple[Forward, Layer]]] = {name: [] for name in (OURS, *peers)}
    # Layer by layer: the first pages that a process gets are scattered and read slower, so no one gets them all.
    for layer in make_layers(first):
        contenders[OURS].append((partial(expert_ffn, **layer._asdict(), backend=backend), layer))
        theirs = layer.to(peer_dtype(first.dtype, first.device))
        for name, peer in peers.items():
            contenders[name].append((peer.build(theirs), theirs))

    for case in cases:
        x, routes = make_tokens(case), make_routes(case)
        answers, runs, notes = Answers(x, *routes[0], contenders[OURS][0][1], case.training), {}, {}
        for name, forwards in contenders.items():
            if name in peers and case.training and not peers[name].trains:
                notes[name] = "forward only"
            elif too_slow_to_train(name, case):
                notes[name] = "too slow"
            elif fault := _fault(run := _runner(forwards, x, routes, case.training), answers, name):
                notes[name] = fault
            else:
                runs[name] = run
        row = _time(case, runs, statistics.mean(len(ids.unique()) for ids, _ in routes), seconds, backend)
        if case.training and _is_gpu(case):
            backward = {name: _time_backward(*contenders[name][0], x, *routes[0], seconds / 4) for name in runs}
            row = row._replace(backward_seconds=backward)
        yield row._replace(notes=notes)


def _stock_experts(implementation: str, layer: Layer) -> Forward:
    experts, d, _ = layer.w_down.shape
    block = sparse_block(*layer, layer.w_down.new_empty(experts, d), 1, implementation)
    return block.get_submodule("experts")


def _runner(
    forwards: Sequence[tuple[Forward, Layer]], x: Tensor, routes: list[tuple[Tensor, Tensor]], training: bool
) -> Callable[[int], Sequence[Tensor]]:
    dtype = forwards[0][1].w_up.dtype
    dy = x.to(dtype)
    x = dy.detach().requires_grad_()
    routes = [(ids, gates.to(dtype).detach().requires_grad_()) for ids, gates in routes]

    def run(call: int) -> Sequence[Tensor]:
        (forward, layer), (ids, gates) = forwards[call % len(forwards)], routes[call % len(routes)]
        with torch.set_grad_enabled(training):
            y = forward(x, ids, gates)
        return (y, *torch.autograd.grad(y, (x, gates, *layer), dy)) if training else (y,)

    return run


def _fault(run: Callable[[int], Sequence[Tensor]], answers: Answers, name: str) -> str | None:
    if name == OURS:
        if not answers.match(run(0)):
            raise AssertionError("Moiety's answer differs from the reference")
        return None
    try:
        return None if answers.match(run(0)) else "wrong answer"
    except RuntimeError:  # such as a width that grouped_mm cannot align, or no memory
        return "fails"


def _is_gpu(case: Case) -> bool:
    return case.device.type == "cuda"


def _time(case: Case, runs: Mapping[str, Run], experts_used: float, seconds: float, backend: str) -> Row:
    weight_bytes = experts_used * case.shape.expert_weights * case.dtype.itemsize * (3 if case.training else 1)
    if not _is_gpu(case):
        times = race(runs, case.device, seconds)
        return Row(case.label, times, limit_seconds(case.flops, weight_bytes, case.dtype, case.device), case.flops)

    times = queued_race(runs, case.device, seconds)
    peaks = {name: peak_bytes(run, case.device) for name, run in runs.items()}
    # On a GPU the limit is what the vendor's library does with a dense layer of the same FLOPs.
    dense, in_graph = _dense_products(case), None
    if case.tokens <= _GRAPHED_TOKENS and not case.training:
        dense_seconds = graph_seconds(dense, case.device, seconds / 4)  # or its launch would pass for the limit
        in_graph = graph_seconds(runs[OURS], case.device, seconds / 4) if backend == "triton" else None
    else:
        dense_seconds = queued_race({"dense": dense}, case.device, seconds / 4)["dense"]
    limit = max(dense_seconds, limit_seconds(0, weight_bytes, case.dtype, case.device))
    return Row(case.label, times, limit, case.flops, peaks, graph_seconds=in_graph)


def _time_backward(forward: Forward, layer: Layer, dy: Tensor, ids: Tensor, gates: Tensor, seconds: float) -> float:
    x, gates = dy.detach().requires_grad_(), gates.detach().requires_grad_()
    y = forward(x, ids, gates)

    def run(_: int) -> object:
        return torch.autograd.grad(y, (x, gates, *layer), dy, retain_graph=True)

    return queued_race({"backward": run}, dy.device, seconds)["backward"]


def _dense_products(case: Case) -> Run:
    d, n, _, k = case.shape
    rows, weight = (torch.randn(size, d, dtype=case.dtype, device=case.device) for size in (case.tokens * k, 3 * n))

    def run(_: int) -> object:
        out = rows @ weight.T
        return (out @ weight, out.T @ rows) if case.training else out

    run(0)
    return run
