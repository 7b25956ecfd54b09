"""A task on which routing collapses: all tokens share a direction, so the experts that lead early take everything."""

import pytest
import torch

import moiety


def final_stats(router, balance):
    torch.manual_seed(0)
    layer = moiety.MoE(router(16, 8, 2), 16, balance=balance)
    teacher, shared = torch.randn(16, 16) / 4, 1.5 * torch.randn(16)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for step in range(250):
        x = torch.randn(128, 16) / 2 + shared
        ((layer(x) - x @ teacher).square().mean() + moiety.balance_loss(layer)).backward()
        optimizer.step()
        optimizer.zero_grad()
        moiety.update_balance(layer)
        if step == 200:
            moiety.routing_stats(layer, reset=True)
    return moiety.routing_stats(layer)[""]


@pytest.mark.parametrize("router", [moiety.TopKRouter, moiety.NoisyTopKRouter])
def test_routing_collapses_without_balancing(router):
    stats = final_stats(router, None)
    assert stats.cv > 1.2 and (stats.loads < stats.loads.sum() / 100).sum() >= 3


@pytest.mark.parametrize(
    ("router", "balance"),
    [
        *((moiety.TopKRouter, moiety.SwitchLoss(0.1, scope)) for scope in ("micro_batch", "sequence", "global")),
        (moiety.NoisyTopKRouter, moiety.ImportanceLoss(1.0)),
        (moiety.NoisyTopKRouter, moiety.LoadLoss()),
        (moiety.TopKRouter, moiety.BiasBalance(0.02)),
        (moiety.TopKRouter, moiety.QuantileBalance()),
        (lambda *sizes: moiety.ExpertChoiceRouter(*sizes, causal=True), None),
    ],
)
def test_each_method_prevents_it(router, balance):
    stats = final_stats(router, balance)
    assert stats.cv < 0.3 and stats.loads.min() > stats.loads.sum() / 16
