import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import moiety
from moiety import Capacity
from tests.routing.parts import logits_of, transparent_layer, watch


def dispatched(x, k, capacity, mask=None, **options):
    layer = transparent_layer(x.shape[-1], k, capacity=capacity, causal=capacity.priority == "position", **options)
    seen = watch(layer)
    layer(x, mask)
    return *seen[0], moiety.routing_stats(layer)[""]


@pytest.mark.parametrize("priority", ["position", "score"])
def test_four_tokens_that_want_the_same_two_experts(priority):
    x = logits_of(0.5, 0.3, 0.15, 0.05).expand(4, 4)
    ids, gates, stats = dispatched(x, 2, Capacity(1, "drop", priority))
    assert (stats.loads.tolist(), stats.overflow) == ([4, 4, 0, 0], 4)
    assert ids.tolist() == [[0, 1], [0, 1], [4, 4], [4, 4]]
    assert_close(gates[1:3], torch.tensor([[0.625, 0.375], [0, 0]]))
    for renormalize, divisor in [(False, 1), (True, 0.8)]:
        ids, gates, stats = dispatched(x, 2, Capacity(1, "reroute", priority), renormalize=renormalize)
        assert (ids.tolist(), stats.overflow) == ([[0, 1], [0, 1], [2, 3], [2, 3]], 4)
        assert_close(gates[1:3], torch.tensor([[0.5, 0.3], [0.15, 0.05]]) / divisor)


@pytest.mark.parametrize("priority", ["position", "score"])
def test_negative_logits_and_roomy_experts_drop_nothing(priority):
    x = torch.tensor([[-1.0, -2], [-1, -2], [-2, -1], [-2, -1]])
    assert dispatched(x, 1, Capacity(1, priority=priority))[0].flatten().tolist() == [0, 0, 1, 1]
    assert dispatched(x[:2], 1, Capacity(1e9, priority=priority))[0].flatten().tolist() == [0, 0]


@pytest.mark.parametrize(("priority", "survivors"), [("position", [0, 1]), ("score", [1, 3])])
def test_the_policy_names_the_survivors(priority, survivors):
    x = torch.tensor([[1.0, 0], [4, 0], [2, 0], [5, 0], [3, 0]])
    ids = dispatched(x, 1, Capacity(0.8, priority=priority))[0]
    assert (ids[:, 0] == 0).nonzero().flatten().tolist() == survivors


def test_survivors_are_not_renormalised():
    ids, gates, _ = dispatched(logits_of([0.5, 0.3, 0.1, 0.1], [0.5, 0.1, 0.3, 0.1]), 2, Capacity(1))
    assert ids[1].tolist() == [4, 2]
    assert_close(gates[1], torch.tensor([0, 0.375]))


def test_the_limit_is_not_rounded_up_by_float_error():
    assert (dispatched(torch.zeros(100, 2), 1, Capacity(1.1))[0] == 0).sum() == 55


def test_rerouting_stays_within_the_chosen_groups():
    x = torch.tensor([3.0, 0, 2, 2]).expand(4, 4)
    assert dispatched(x, 1, Capacity(1, "reroute"), groups=2, top_groups=1)[0].flatten().tolist() == [0, 1, 4, 4]


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.sampled_from(["drop", "reroute"]),
    st.sampled_from(["position", "score"]),
    st.sampled_from([0.25, 1, 1.25]),
    st.integers(1, 3),
    st.integers(0, 9),
    st.integers(0, 999),
)
def test_no_expert_is_overfilled_and_no_room_is_wasted(overflow, priority, factor, k, length, seed):
    torch.manual_seed(seed)
    x, mask = torch.randn(2, length, 5) + torch.arange(5.0), torch.rand(2, length) < 0.8
    ids, gates, stats = dispatched(x, k, Capacity(factor, overflow, priority), mask)
    limit, taken = math.ceil(factor * k * mask.sum() / 5), ids.flatten().bincount(minlength=6)[:5]
    assert (taken <= limit).all() and (ids[~mask.flatten()] == 5).all() and (gates[ids == 5] == 0).all()
    if overflow == "drop":
        assert taken.tolist() == stats.loads.clamp(max=limit).tolist()
    for row in ids[mask.flatten()].tolist():
        live = [expert for expert in row if expert < 5]
        assert len(set(live)) == len(live)
        if overflow == "reroute" and len(live) < k:
            assert all(taken[expert] == limit for expert in range(5) if expert not in live)


@pytest.mark.parametrize(("renormalize", "gate"), [(True, 2.0), (False, 2 * 0.97)])
def test_a_rerouted_gate_stays_bounded_when_the_bias_chose_weak_experts(renormalize, gate):
    layer = transparent_layer(4, 2, capacity=Capacity(1, "reroute"), renormalize=renormalize, scale=2)
    layer.router.selection_bias[:2] = 5
    seen = watch(layer)
    layer(logits_of(0.01, 0.01, 0.97, 0.01).expand(2, 4))
    assert (seen[0][0][1, 0], seen[0][1][1, 0]) == (2, pytest.approx(gate))


def test_a_rerouted_hierarchical_gate_keeps_its_groups_divisor():
    router = moiety.HierarchicalRouter(8, 8, 4, groups=2, top_groups=2)
    with torch.no_grad():
        router.group_weight.zero_(), router.weight.copy_(torch.eye(8))
    layer = moiety.MoE(router, 3, capacity=Capacity(1, "reroute"))
    seen = watch(layer)
    layer(logits_of(0.4, 0.3, 0.2, 0.1, 0.6, 0.3, 0.06, 0.04).expand(2, 8))
    assert seen[0][0][1].tolist() == [2, 3, 6, 7]
    assert_close(seen[0][1][1], 0.5 * torch.tensor([0.2 / 0.7, 0.1 / 0.7, 0.06 / 0.9, 0.04 / 0.9]))
