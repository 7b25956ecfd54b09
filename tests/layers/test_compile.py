import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moiety
from tests.routing.parts import Stack, any_layer, gradients, loads


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(model, run, x, *inputs):
    model.zero_grad()
    y = run(x, *inputs)
    (y.square().sum() + moiety.balance_loss(model)).backward()
    moiety.update_balance(model)
    return y, gradients(model), moiety.routing_stats(model), model.state_dict()


def test_the_default_layer_is_one_graph_for_any_length_and_routing():
    layer = any_layer("softmax")
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for T in (7, 64, 65, 1000):
        for x in (torch.randn(T, 6), torch.ones(T, 6)):
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_close(step(compiled, compiled, x)[0], step(twin, twin, x)[0])
            assert_close((gradients(layer), loads(layer)), (gradients(twin), loads(twin)))
    with torch.no_grad():
        assert_close(compiled.eval()(x[:1]), twin.eval()(x[:1]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grouped", {"balance": moiety.BiasBalance(), "capacity": moiety.Capacity(1, "reroute"), "shared_experts": 1}),
        ("switch", {"capacity": moiety.Capacity(1, "reroute", "score"), "causal": False}),
        ("straight_through", {"balance": moiety.QuantileBalance()}),
        *((name, {}) for name in ("noisy", "hierarchical", "hash", "expert_choice", "causal_expert_choice")),
    ],
)
def test_any_layer_without_a_loss_is_one_graph(name, options):
    layer, twin = any_layer(name, **options), any_layer(name, **options)
    inputs = torch.randn(2, 5, 6), torch.rand(2, 5) < 0.8, torch.arange(10).view(2, 5)
    results = []
    for model, run in [(layer, torch.compile(layer, fullgraph=True, backend="aot_eager")), (twin, twin)]:
        torch.manual_seed(1)
        results.append(step(model, run, *inputs))
    assert_close(*results)


@pytest.mark.parametrize("balance", [[moiety.BiasBalance(0.1)], [moiety.SwitchLoss(1, "global")]], ids=["bias", "loss"])
@pytest.mark.parametrize("outside", ["compile", "checkpoint"])
def test_compiling_with_checkpoints_changes_nothing(balance, outside):
    model, twin = Stack(any_layer("softmax", balance=balance)), Stack(any_layer("softmax", balance=balance))
    inner = model if outside == "compile" else torch.compile(model, backend="aot_eager")

    def checkpointed(x):
        return checkpoint(inner, x, use_reentrant=False)

    run = torch.compile(checkpointed, backend="aot_eager") if outside == "compile" else checkpointed
    for x in torch.randn(2, 9, 6):
        assert_close(step(model, run, x), step(twin, twin, x))


def test_a_compiled_layer_records_and_replays():
    layer = any_layer("softmax")
    compiled, (x, other) = torch.compile(layer, backend="aot_eager"), torch.randn(2, 5, 6)
    compiled(x)
    with moiety.record_routes(compiled) as trace:
        compiled(x)
    with moiety.replay_routes(compiled, trace):
        y = compiled(other)
    forced = layer.router(other, expert_ids=layer.router(x).expert_ids)
    assert_close(y, layer.experts(other, forced.expert_ids, forced.gates))


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_compiled_checkpoint_recomputes_a_replay_after_its_block_has_ended(whole_model):
    results = []
    for compiles in (False, True):
        model, (x, other) = Stack(any_layer("softmax", E=8)), torch.randn(2, 5, 6)
        with torch.no_grad(), moiety.record_routes(model) as trace:
            model(x)
        inner = model if whole_model else model.layers[0]
        run = torch.compile(inner, backend="aot_eager") if compiles else inner
        for _ in range(10):  # more than torch would recompile
            with moiety.replay_routes(model, trace), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
                y = checkpoint(run, other, use_reentrant=False)
            y.square().sum().backward()
        results.append(gradients(model))
    assert_close(*results)
