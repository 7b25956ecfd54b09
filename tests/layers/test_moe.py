import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import moiety
from moiety.layers import Dispatcher
from tests.routing.parts import RANDOM, ROUTERS, VOCABULARY, any_layer, gradients, logits_of, set_outputs, transparent

every_router = pytest.mark.parametrize("name", ROUTERS)


def every_output(experts, x):
    """[T, E, d]"""
    pre = torch.einsum("td,end->ten", x, experts.w_up) + (0 if experts.b_up is None else experts.b_up)
    outputs = torch.einsum("ten,edn->ted", experts.activation(pre), experts.w_down)
    outputs = outputs + (0 if experts.b_down is None else experts.b_down)
    if experts.norm_weight is None:
        return outputs
    return outputs * (outputs.square().mean(2, keepdim=True) + 1e-6).rsqrt() * experts.norm_weight


def dense_gates(routing, E):
    return (F.one_hot(routing.expert_ids, E + 1)[:, :, :E] * routing.gates[:, :, None]).sum(1)


def assert_same_function(actual, expected, leaves):
    dy = torch.randn_like(actual)
    results = [(y, torch.autograd.grad(y, leaves, dy, materialize_grads=True)) for y in (actual, expected)]
    assert_close(*results, atol=1e-4, rtol=1e-4)


@every_router
@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(1, 4), st.booleans(), st.booleans(), st.booleans(), st.integers(0, 99))
def test_the_layer_is_the_gated_sum_of_its_experts(name, T, k, norm, bias, gated, seed):
    layer = any_layer(name, k=k, seed=seed, shared_experts=2, shared_gate=gated, expert_norm=norm, expert_bias=bias)
    for parameter in layer.eval().parameters():
        nn.init.normal_(parameter, std=0.4)
    x, token_ids = torch.randn(T, 6, requires_grad=True), torch.randint(VOCABULARY, (T,))
    routed = torch.einsum(
        "te,ted->td", dense_gates(layer.router(x, None, token_ids), 4), every_output(layer.experts, x)
    )
    shared = every_output(layer.shared, x)[:, 0] * ((x @ layer.shared_gate.T).sigmoid() if gated else 1)
    assert_same_function(layer(x, token_ids=token_ids), routed + shared, [x, *layer.parameters()])


@pytest.mark.parametrize(("renormalize", "expected"), [(True, 0.5), (False, 0.4)])
def test_known_outputs(renormalize, expected):
    layer = moiety.MoE(transparent(4, 2, renormalize=renormalize), 3, expert_bias=True)
    set_outputs(layer.experts, [2.0, -2, 100, 100])
    assert_close(layer(logits_of(0.5, 0.3, 0.15, 0.05)), torch.full((4,), expected))


def test_the_scale_does_not_touch_the_shared_experts():
    layer = moiety.MoE(moiety.TopKRouter(3, 4, 2, scale=2.5), 3, shared_experts=1, expert_bias=True)
    set_outputs(layer.experts, [1.0] * 4)
    set_outputs(layer.shared, [1.0])
    assert_close(layer(torch.randn(2, 3)), torch.full((2, 3), 3.5))


@pytest.mark.parametrize(("E", "k", "total", "active"), [(4, 2, 6, 4), (4, 1, 6, 3), (5, 2, 7, 4)])
def test_total_and_active_parameters(E, k, total, active):
    torch.manual_seed(0)
    layer = moiety.MoE(moiety.TopKRouter(1000, E, k), 500, shared_experts=2, activation="silu")
    layer(torch.randn(1, 1000)).sum().backward()
    weights = [*layer.experts.parameters(), *layer.shared.parameters()]
    assert sum(weight.numel() for weight in weights) == total * 10**6
    assert sum(weight.grad.count_nonzero() for weight in weights) == active * 10**6


def test_fine_grained_experts_can_express_the_coarse_ones():
    coarse = moiety.MoE(moiety.TopKRouter(6, 4, 2), 6, activation="gelu")
    fine = moiety.MoE(moiety.TopKRouter(6, 12, 6, scale=3), 2, activation="gelu")
    with torch.no_grad():
        fine.router.weight.copy_(coarse.router.weight.repeat_interleave(3, 0))
        fine.experts.w_up.copy_(coarse.experts.w_up.view(12, 2, 6))
        fine.experts.w_down.copy_(coarse.experts.w_down.mT.reshape(12, 2, 6).mT)
    x = torch.randn(9, 6)
    assert_close(fine(x), coarse(x))


@pytest.mark.parametrize(("k", "renormalize"), [(1, True), (2, True), (2, False)])
def test_straight_through_changes_only_the_routers_gradient(k, renormalize):
    torch.manual_seed(0)
    layer = moiety.MoE(moiety.TopKRouter(6, 5, k, "sigmoid", renormalize, scale=2, straight_through=True), 4)
    x = torch.randn(9, 6, requires_grad=True)
    routing, outputs = layer.router(x), every_output(layer.experts, x)
    gates, s = dense_gates(routing, 5), routing.scores
    q = 2 * s / ((s * (gates > 0)).sum(1, keepdim=True).detach() if renormalize else 1)
    expected = (gates[:, :, None] * outputs + ((q - q.detach()) * (gates == 0))[:, :, None] * outputs.detach()).sum(1)
    assert_same_function(layer(x), expected, [x, *layer.parameters()])
    assert torch.equal(layer(x), layer.eval()(x))


@every_router
@pytest.mark.parametrize("norm", [False, True])
def test_padding_that_holds_nan_changes_nothing(name, norm):
    def run(padded):
        balance = [] if "hash" in name else [moiety.SwitchLoss(1), moiety.ZLoss(1), moiety.ImportanceLoss(1)]
        options = {"shared_experts": 1, "shared_gate": True, "expert_norm": norm, "capacity": moiety.Capacity(1)}
        layer = any_layer(name, balance=balance, **options).train(name not in RANDOM)
        x, token_ids, mask = torch.randn(12, 6), torch.randint(VOCABULARY, (12,)), torch.arange(12) % 3 > 0
        x = x.where(mask[:, None], torch.nan).requires_grad_()
        y = layer(x, mask, token_ids) if padded else layer(x[mask], None, token_ids[mask])
        (y.square().sum() + moiety.balance_loss(layer)).backward()
        moiety.update_balance(layer)
        assert not padded or not y[~mask].any()
        return y[mask] if padded else y, x.grad, gradients(layer), moiety.routing_stats(layer), layer.state_dict()

    assert_close(run(True), run(False), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in ROUTERS if name != "expert_choice"])
@pytest.mark.parametrize("overflow", [None, "drop", "reroute"])
def test_no_later_token_of_any_row_changes_an_earlier_output(name, overflow):
    overflow = overflow if overflow is None or "selection" in ROUTERS[name](6, 4, 2).provides else "drop"
    layer = any_layer(name, capacity=overflow and moiety.Capacity(0.6, overflow))
    x, token_ids, outputs = torch.randn(3, 8, 6), torch.randint(VOCABULARY, (3, 8)), []
    for seed in (1, 2):
        torch.manual_seed(seed)
        x[:, 5:], token_ids[:, 5:] = torch.randn(3, 3, 6), torch.randint(VOCABULARY, (3, 3))
        torch.manual_seed(0)
        outputs.append(layer(x, token_ids=token_ids)[:, :5])
    assert_close(*outputs)


@every_router
@pytest.mark.parametrize("shape", [(6,), (0, 6), (2, 0, 6), (2, 1, 3, 6)])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "float64"])
def test_shapes_and_dtypes_pass_through(name, shape, precision):
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    layer = any_layer(name, shared_experts=1, shared_gate=True, capacity=moiety.Capacity()).to(dtype)
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        y = layer(x, token_ids=torch.zeros(shape[:-1], dtype=torch.int32))
    y.sum().backward()
    assert (y.shape, y.dtype) == (shape, torch.bfloat16 if precision == "autocast" else dtype)
    assert x.grad.isfinite().all()


@every_router
@pytest.mark.parametrize("how", ["reset", "assign"])
def test_a_layer_built_on_the_meta_device_equals_one_built_in_place(name, how):
    options = {"shared_experts": 1, "shared_gate": True, "expert_bias": True, "expert_norm": True}
    with torch.device("meta"):
        late = any_layer(name, **options)
    early = any_layer(name, **options)
    if how == "assign":
        late.load_state_dict(early.state_dict(), assign=True)
    else:
        for value in late.to_empty(device="cpu").state_dict().values():
            value.fill_(77)
        torch.manual_seed(0)
        late.reset_parameters()
    x, token_ids = torch.randn(5, 6), torch.arange(5)
    assert_close(
        *((each.state_dict(), each.eval()(x, None, token_ids), moiety.routing_stats(each)) for each in (late, early))
    )


def test_experts_start_independent_and_at_the_scale_of_a_linear_layer():
    torch.manual_seed(0)
    experts = moiety.Experts(64, 256, 16)
    for weight, linear in [(experts.w_up, nn.Linear(64, 512)), (experts.w_down, nn.Linear(256, 64))]:
        assert_close(weight.std((1, 2)), linear.weight.std().expand(16), rtol=0.03, atol=0)
        assert (torch.corrcoef(weight.flatten(1)) - torch.eye(16)).abs().max() < 0.04


def test_a_router_that_cannot_initialise_itself_says_so():
    router = moiety.Router(6, 4, 2)
    router.centres = nn.Parameter(torch.empty(4, 6))
    with pytest.raises(NotImplementedError, match="reset_parameters"):
        moiety.MoE(router, 5).reset_parameters()


def test_the_dispatcher_can_be_swapped():
    class Reversed(Dispatcher):
        def __call__(self, experts, x, expert_ids, gates, **options):
            return -experts(x.flip(0), expert_ids.flip(0), gates.flip(0), **options).flip(0)

    layer, x = any_layer("softmax"), torch.randn(5, 6)
    expected, layer.dispatcher = -layer(x), Reversed()
    assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("expert_choice", {"causal": True}, "later tokens"),
        ("softmax", {"capacity": moiety.Capacity(priority="score")}, "causal=False"),
        ("softmax", {"capacity": 1.25}, "moiety.Capacity"),
        ("softmax", {"balance": [moiety.LoadLoss()]}, "noise"),
        ("softmax", {"balance": [moiety.BiasBalance(), moiety.QuantileBalance()]}, "keep one"),
        ("softmax", {"balance": [moiety.QuantileBalance()], "k": 4}, "left out"),
        ("softmax", {"balance": [moiety.SwitchLoss]}, "must list methods"),
        ("softmax", {"shared_gate": True}, "shared_experts"),
        ("softmax", {"shared_experts": -1}, "shared_experts"),
        ("softmax", {"activation": "swish"}, "activation"),
        ("hash", {"balance": [moiety.SwitchLoss()]}, "needs scores"),
        ("hash", {"balance": [moiety.BiasBalance()]}, "selection bias"),
        ("hash", {"capacity": moiety.Capacity(overflow="reroute")}, "next best"),
        ("hierarchical", {"balance": [moiety.QuantileBalance()]}, "one list of scores"),
        ("grouped", {"balance": [moiety.QuantileBalance()]}, "no groups"),
        ("causal_expert_choice", {"E": 1, "k": 1}, "two experts"),
        ("softmax", {"causal": "false"}, "True or False"),
    ],
)
def test_impossible_layers_are_refused_when_built(name, options, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        any_layer(name, **options)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"x": torch.zeros(2, 3, 12)}, r"x must have shape \[..., 6\]"),
        ({"x": torch.zeros(2, 3, 6).long()}, "x must have dtype"),
        ({"mask": torch.ones(3, 2).bool()}, "mask must have shape"),
        ({"mask": torch.zeros(2, 3)}, "mask must have dtype"),
        ({"document_ids": torch.zeros(2).long()}, "document_ids must have shape"),
    ],
)
def test_bad_input_is_named(inputs, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        any_layer("softmax")(**{"x": torch.zeros(2, 3, 6)} | inputs)
