import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import moiety
from tests.routing.parts import ROUTERS, logits_of, transparent

SCORES = {"softmax": lambda z: z.softmax(-1), "sigmoid": torch.sigmoid, "sqrt_softplus": lambda z: F.softplus(z).sqrt()}


@pytest.mark.parametrize("name", ROUTERS)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(2, 9), st.integers(2, 5), st.integers(1, 10), st.integers(0, 99))
def test_every_router_keeps_its_promises(name, d, pairs, k, seed):
    torch.manual_seed(seed)
    assert moiety.check_router(ROUTERS[name](d, 2 * pairs, min(k, 2 * pairs))) is None


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(SCORES)),
    st.booleans(),
    st.sampled_from(["scores", "logits"]),
    st.sampled_from([(1, 1), (4, 2), (3, 1), (12, 5)]),
    st.sampled_from(["max", "top2"]),
    st.integers(1, 4),
    st.integers(0, 999),
)
def test_top_k_follows_the_formula(score, renormalize, bias_on, grouping, group_score, k, seed):
    torch.manual_seed(seed)
    router = moiety.TopKRouter(
        7, 12, k, score, renormalize, *grouping, 2.5, bias=True, bias_on=bias_on, group_score=group_score
    )
    nn.init.normal_(router.bias)
    router.selection_bias.normal_(std=0.1)
    x = torch.randn(3, 3, 7)
    routing = router(x)
    z = F.linear(x.flatten(0, 1).double(), router.weight.double(), router.bias.double())
    s = SCORES[score](z)
    biased = ((s if bias_on == "scores" else z) + router.selection_bias).view(9, grouping[0], -1)
    merit = biased.sort(descending=True).values[:, :, : 1 if group_score == "max" else 2].sum(2)
    barred = merit < merit.topk(grouping[1]).values[:, -1:]
    ids = biased.masked_fill(barred[:, :, None], -torch.inf).flatten(1).topk(k).indices
    gates = 2.5 * s.gather(1, ids) / (s.gather(1, ids).sum(1, keepdim=True) if renormalize else 1)
    assert_close((routing.expert_ids, routing.gates, routing.logits), (ids, gates.float(), z.float()))
    dy = torch.randn(9, k)
    assert_close(*(torch.autograd.grad(each, router.weight, dy) for each in (routing.gates, gates)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("T", [0, 1, 4])
def test_decoding_routes_as_training_does(dtype, renormalize, T):
    torch.manual_seed(0)
    router = moiety.TopKRouter(33, 10, 3, renormalize=renormalize).to(dtype)
    router.selection_bias.normal_(std=0.05)
    for x in (torch.randn(T, 33), torch.zeros(T, 33), torch.full((T, 33), torch.nan), torch.full((T, 33), 3e38)):
        expected = router(x.to(dtype))
        with torch.no_grad():
            assert_close(router(x.to(dtype))[:5], expected[:5], equal_nan=True)


def test_known_gates():
    x = logits_of(0.5, 0.3, 0.15, 0.05)
    assert_close(transparent(4, 2)(x).gates, torch.tensor([[0.625, 0.375]]))
    assert_close(transparent(4, 2, renormalize=False)(x).gates, torch.tensor([[0.5, 0.3]]))


def test_the_default_leaves_top_1_a_gradient():
    x = torch.tensor([[0.0, 1.0]], requires_grad=True)
    gate = transparent(2, 1)(x).gates
    gate.backward()
    assert (gate.item(), x.grad[0, 1].item()) == pytest.approx((0.731, 0.197), abs=5e-4)


def test_the_bias_chooses_differently_on_scores_and_on_logits_and_never_changes_a_gate():
    for bias_on, expert in [("scores", 1), ("logits", 0)]:
        router = transparent(2, 1, bias_on=bias_on)
        router.selection_bias[1] = 0.5
        routing = router(logits_of(0.7, 0.3))
        assert (routing.expert_ids.item(), routing.gates.item()) == (expert, pytest.approx([0.7, 0.3][expert]))


def test_group_scores_default_to_deepseek_v2_for_softmax_and_v3_for_sigmoid():
    x = torch.tensor([2.0, -5, 1, 1])
    assert transparent(4, 2, groups=2, top_groups=1)(x).expert_ids.tolist() == [[0, 1]]
    assert transparent(4, 2, score="sigmoid", groups=2, top_groups=1)(x).expert_ids.tolist() == [[2, 3]]


@pytest.mark.parametrize("score", SCORES)
def test_scores_that_underflow_still_renormalise(score):
    x, router = torch.tensor([0.0, -300, -300], requires_grad=True), transparent(3, 2, score=score)
    router.selection_bias[0] = -9
    gates = router(x).gates
    gates[0, 0].backward()
    assert gates.tolist() == [[0.5, 0.5]] and x.grad.isfinite().all()


def test_a_nan_weight_is_not_hidden():
    router = moiety.TopKRouter(3, 4, 2)
    nn.init.constant_(router.weight, torch.nan)
    assert router(torch.ones(2, 3)).gates.isnan().all()


def test_switch_jitters_only_in_training():
    router, x = moiety.SwitchRouter(3, 3), torch.ones(300, 3)
    nn.init.eye_(router.weight)
    routing = router(x)
    assert 0.009 < (routing.logits - 1).abs().max() <= 0.010001
    assert_close(routing.gates[:, 0], routing.logits.softmax(1).amax(1))
    assert torch.equal(router.eval()(x).logits, x)


def test_noisy_top_k_follows_the_formula():
    torch.manual_seed(0)
    router, x = moiety.NoisyTopKRouter(5, 6, 2), torch.randn(2000, 5)
    nn.init.normal_(router.noise_weight)
    routing = router(x)
    assert_close(routing.noise_scale, F.softplus(x @ router.noise_weight.T))
    draws = routing.noise / routing.noise_scale
    assert abs(draws.mean()) < 0.04 and abs(draws.std() - 1) < 0.04
    best = (x @ router.weight.T + routing.noise).topk(2)
    assert_close((routing.expert_ids, routing.gates), (best.indices, best.values.softmax(1)))
    assert_close(router.eval()(x).gates, (x @ router.weight.T).topk(2).values.softmax(1))


@pytest.mark.parametrize("renormalize", [True, False])
def test_hierarchical_multiplies_two_gates(renormalize):
    def level(logits):
        best = logits.softmax(0).topk(2)
        return zip(best.indices.tolist(), best.values / (best.values.sum() if renormalize else 1), strict=True)

    torch.manual_seed(0)
    router = moiety.HierarchicalRouter(5, 12, 4, groups=4, top_groups=2, renormalize=renormalize)
    for x in torch.randn(6, 5):
        expected = {
            3 * i + j: outer * inner
            for i, outer in level(router.group_weight @ x)
            for j, inner in level(router.weight[3 * i : 3 * i + 3] @ x)
        }
        routing, dy = router(x), torch.randn(4)
        gates = torch.stack([expected[expert] for expert in routing.expert_ids[0].tolist()])
        assert_close(routing.gates[0], gates)
        assert_close(*(torch.autograd.grad(g, list(router.parameters()), dy) for g in (routing.gates[0], gates)))


def test_expert_choice_gives_each_expert_its_best_eight_of_sixteen():
    torch.manual_seed(0)
    router, x = moiety.ExpertChoiceRouter(5, 4, 2), torch.randn(20, 5)
    scores = (x[:16] @ router.weight.T).softmax(1)
    expected = scores * (scores >= scores.topk(8, dim=0).values[-1])
    for routing in (router(x[:16]), router(x, mask=torch.arange(20) < 16)):
        assert (routing.expert_ids == torch.arange(4)).sum(0).tolist() == [8] * 4
        assert_close(routing.gates[:16], expected)


def test_hash_tables():
    x, ids = torch.zeros(4000, 1), torch.arange(4000)
    tables = [moiety.HashRouter(1, 8, 2, 4000, seed=seed)(x, token_ids=ids).expert_ids for seed in (0, 0, 1)]
    assert torch.equal(tables[0], tables[1]) and not torch.equal(tables[0], tables[2])
    assert (tables[0].flatten().bincount() - 1000).abs().max() < 4 * math.sqrt(750)
    balanced = moiety.HashRouter(1, 2, 1, 7, token_counts=[1, 5, 3, 0, 0, 4, 2])
    assert balanced(x[:7], token_ids=ids[:7]).expert_ids.flatten().tolist() == [0, 0, 1, 1, 0, 1, 0]
    assert balanced(x[:1], torch.tensor([False]), torch.tensor([-100])).expert_ids.item() == 2
    for token_ids in (None, torch.tensor([7]), torch.tensor([-1])):
        with pytest.raises(ValueError, match="token_ids"):
            balanced(x[:1], token_ids=token_ids)


def test_the_bias_stays_float32_and_exact():
    router = moiety.TopKRouter(3, 4, 2)
    router.selection_bias.fill_(0.501)
    for convert in (router.bfloat16, router.half, router.double, lambda: router.to("cpu", torch.bfloat16)):
        assert_close(convert().selection_bias, torch.full((4,), 0.501), atol=0, rtol=0)
    router.load_state_dict({name: value.bfloat16() for name, value in router.state_dict().items()}, assign=True)
    assert router.selection_bias.dtype == router.to("meta", torch.float16).selection_bias.dtype == torch.float32


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: moiety.TopKRouter(4, 4, 5), "only 4 experts"),
        (lambda: moiety.TopKRouter(4, 4, 0), "top_k must be"),
        (lambda: moiety.TopKRouter(4, 4.0, 1), "num_experts must be"),
        (lambda: moiety.TopKRouter(4, 8, 2, groups=3, top_groups=1), "does not divide"),
        (lambda: moiety.TopKRouter(4, 8, 2, groups=4), "needs top_groups"),
        (lambda: moiety.TopKRouter(4, 8, 2, groups=2, top_groups=3), "only 2 groups"),
        (lambda: moiety.TopKRouter(4, 8, 3, groups=4, top_groups=1), "hold only 2"),
        (lambda: moiety.TopKRouter(4, 8, 2, score="tanh"), "score must be one of"),
        (lambda: moiety.TopKRouter(4, 8, 2, scale=math.nan), "scale must be"),
        (lambda: moiety.SwitchRouter(4, 8, jitter=1), "jitter must be"),
        (lambda: moiety.HierarchicalRouter(4, 8, 3, 2, 2), "same number"),
        (lambda: moiety.HashRouter(4, 8, 2, 3, token_counts=[1, 2]), "one for each id"),
    ],
)
def test_impossible_routers_are_refused(build, reason):
    with pytest.raises(ValueError, match=reason):
        build()
