"""The GPU branches of `moiety bench`. Without a card, the CPU stands in, and only torch.cuda's calls are replaced."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from moiety import bench
from tests.kernels.gpu import rates
from tests.kernels.gpu.cards import DEVICE


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr("moiety.bench.timing.FEWEST_ROUNDS", 1)
    if DEVICE.type == "cuda":
        return
    monkeypatch.setattr("moiety.bench.layers._is_gpu", lambda case: True)
    monkeypatch.setattr("moiety.bench.layers.limit_seconds", lambda *_: 0.0)
    monkeypatch.setattr(rates, "limit_seconds", lambda *_: 0.0)
    monkeypatch.setattr("moiety.bench.timing.GRAPH_CALLS", 1)
    monkeypatch.setattr("moiety.bench.timing.QUEUED_CALLS", 1)
    for name in ("device", "graph", "Stream", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 2)


def test_the_table_holds_every_figure_that_the_targets_name():
    cases = bench.cases(["32,16,4,2"], [3], routings=["even"], dtype="float32", device=DEVICE.type)
    forward, training = bench.measure_layers(cases, 0, "triton")
    assert forward.graph_seconds > 0 and not forward.backward_seconds and training.graph_seconds is None
    assert list(training.backward_seconds) == list(training.peak_bytes) == ["moiety", "eager", "grouped_mm"]

    training = training._replace(flops=3e12, seconds={"moiety": 0.01}, backward_seconds={"moiety": 0.004})
    console = Console(width=240)
    with console.capture() as capture:
        console.print(bench.table([training]))
    header, _, row = (line.split("|") for line in capture.get().strip().splitlines())
    cells = {name.strip(): cell.strip() for name, cell in zip(header, row, strict=True)}
    assert (cells["TFLOP/s"], cells["backward TFLOP/s"]) == ("300", "500")


def test_frozen_weights_are_timed():
    (case,) = bench.cases(["32,32,2,1"], [1], ["forward"], ["even"], device=DEVICE.type)
    assert "% of bandwidth" in rates.measure("mxfp4", case, 0)
