"""Contenders take turns, so that a noisy machine slows them alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count

import torch

Run = Callable[[int], object]  # given a number that is new on each call, by which it picks cold weights

FEWEST_ROUNDS = 3
GRAPH_CALLS = 16
QUEUED_CALLS = 4


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def turns(names: Sequence[str], seconds: float) -> Iterator[str]:
    """Whole rounds, until `seconds` have passed."""
    shuffler, deadline = random.Random(0), time.perf_counter() + seconds
    for done in count():
        if done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        # In a new order each round: a contender finds the caches as the one before it left them.
        yield from shuffler.sample(names, len(names))


def race(runs: Mapping[str, Run], device: torch.device, seconds: float) -> dict[str, float]:
    """Each one's median time, over about `seconds` in all. They must be warm already."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for call, name in enumerate(turns(list(runs), seconds), 1):
        times[name].append(seconds_of(partial(runs[name], call), device))
    return {name: statistics.median(values) for name, values in times.items()}


def queued_race(runs: Mapping[str, Run], device: torch.device, seconds: float) -> dict[str, float]:
    """`race` for a GPU. As in a model, the host prepares one call while the card works on the one before."""

    def several(run: Run, turn: int) -> None:
        for call in range(QUEUED_CALLS):
            run(turn * QUEUED_CALLS + call)

    times = race({name: partial(several, run) for name, run in runs.items()}, device, seconds)
    return {name: taken / QUEUED_CALLS for name, taken in times.items()}


def graph_seconds(run: Run, device: torch.device, seconds: float) -> float:
    """The time of a call inside a CUDA graph, where launches cost nothing."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        for call in range(GRAPH_CALLS):
            run(call)
    return race({"graph": lambda _: graph.replay()}, device, seconds)["graph"] / GRAPH_CALLS


def peak_bytes(run: Run, device: torch.device) -> int:
    """GPU memory that one call takes, over what was in use before."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run(0)
    return torch.cuda.max_memory_allocated(device) - before
