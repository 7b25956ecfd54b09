import math

import pytest
import torch

import moiety
from tests.routing.parts import Stack, any_layer, loads, transparent_layer


@pytest.mark.parametrize(("factor", "overflow"), [(1, 14), (1.25, 7)])
def test_known_values(factor, overflow):
    counts = [12, 6, 3, 10, 7, 2, 9, 15]
    layer = transparent_layer(8, 1, capacity=moiety.Capacity(factor))
    layer(torch.eye(8).repeat_interleave(torch.tensor(counts), 0))
    stats = moiety.routing_stats(layer)[""]
    assert (stats.loads.tolist(), stats.overflow, stats.idle_experts) == (counts, overflow, 0)
    expected = (0.5154, 0.875, math.sqrt(7 / 64), -sum(count / 64 * math.log(count / 64) for count in counts))
    assert (stats.cv, stats.max_violation, stats.cv_floor, stats.entropy) == pytest.approx(expected, abs=1e-4)


def test_a_random_router_sits_at_the_floor():
    layer, squares = transparent_layer(16, 6), []
    for x in torch.randn(100, 50, 16):
        layer(x)
        stats = moiety.routing_stats(layer, reset=True)[""]
        squares.append(stats.cv.item() ** 2)
    assert sum(squares) / 100 == pytest.approx(stats.cv_floor.item() ** 2, rel=0.1)


def test_layers_are_named_and_a_reset_clears_only_what_it_read():
    model = Stack(transparent_layer(4, 1), transparent_layer(4, 2))
    assert not any(value.any() for value in moiety.routing_stats(model)["layers.0"])
    model(torch.zeros(3, 4))
    model.eval()(torch.zeros(5, 4))
    stats = moiety.routing_stats(model, "training", reset=True)
    assert {name: int(each.idle_experts) for name, each in stats.items()} == {"layers.0": 3, "layers.1": 2}
    assert (stats["layers.0"].loads.tolist(), loads(model.layers[0])) == ([3, 0, 0, 0], [5, 0, 0, 0])


@pytest.mark.parametrize("name", ["grouped", "sigmoid", "switch", "noisy", "hierarchical", "causal_expert_choice"])
def test_nothing_reads_a_value_from_the_device(name):
    """The meta device takes a GPU's path, and has no values to read."""
    balance = [moiety.SwitchLoss(scope="global"), moiety.SwitchLoss(scope="sequence"), moiety.ZLoss()]
    balance += {"noisy": [moiety.LoadLoss(), moiety.BiasBalance()], "sigmoid": [moiety.QuantileBalance()]}.get(name, [])
    capacity = moiety.Capacity(1, "drop" if "choice" in name else "reroute", "score")
    layer = any_layer(name, balance=balance, capacity=capacity, causal=False).to("meta")
    x, ones = torch.empty(2, 5, 6, device="meta"), torch.ones(2, 5, dtype=torch.int64, device="meta")
    (layer(x, ones, document_ids=ones).sum() + moiety.balance_loss(layer)).backward()
    moiety.update_balance(layer)
    assert all(value.is_meta for value in moiety.routing_stats(layer)[""])
