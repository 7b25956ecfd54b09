"""The adapter of every family's router, against that router itself."""

import copy
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import moiety
from moiety.routing.trace import LayerRoutes
from tests.hf.families import BLOCKS, D, blocks, router_of
from tests.hf.test_experts import SOURCES
from tests.hf.tiny import logits, tiny_model

T = 12
LLAMA4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextMoe")


def inputs(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(T, D, generator=generator).to(dtype), torch.randint(64, (T,), generator=generator)


def route(block, x, tokens):
    """The router's result for x [T, d], called as its block calls it."""
    router = router_of(block)
    names = list(inspect.signature(stock_class(router).forward).parameters)[2:]
    extra = [tokens if name == "input_ids" else getattr(block, name, None) for name in names]
    return router(x[None] if re.match("Afmoe|Zaya", type(router).__name__) else x.clone(), *extra)


def stock_class(router):
    return [cls for cls in type(router).__mro__ if cls.__name__ == type(router).__name__][-1]


def chosen(output):
    """The ids [T, k] in a stock router's result."""
    ids = next((each for each in output if not each.is_floating_point()), None)
    return output[0].nonzero()[:, 1].view(T, -1) if ids is None else ids


def gates_of(output):
    return output[0 if len(output) == 2 else 1]


def logits_of(block, output):
    name = type(router_of(block)).__name__
    return (
        output[0].log()
        if "Gemma" in name
        else output[1 if len(output) == 2 else 0 if output[0].is_floating_point() else 2]
    )


def gradients(block, output):
    weights = torch.randn(gates_of(output).shape, generator=torch.Generator().manual_seed(5))
    trained = [p for p in router_of(block).parameters() if p.requires_grad]
    return torch.autograd.grad((gates_of(output) * weights).sum(), trained, materialize_grads=True)


def identical(first, second):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.fixture(scope="module", params=[*BLOCKS, LLAMA4], ids=lambda each: each[1])
def originals(request):
    made = blocks(*request.param)
    if type(router_of(made[0])) is torch.nn.Linear:
        with pytest.raises(ValueError, match=f"Linear in {request.param[1]}"):
            adapted(made[0], moiety.ZLoss())
        pytest.skip("in this release of transformers the block itself chooses the experts")
    return made


def adapted(block, balance=None):
    return moiety.accelerate(copy.deepcopy(block), balance)


def test_the_search_misses_no_family():
    assert {module for module, _ in BLOCKS} == set(SOURCES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_and_gradients_keep_their_bits_and_are_counted(originals, dtype):
    for original in originals:
        original = copy.deepcopy(original)
        if not re.match("Inkling2", type(original).__name__):  # it keeps its router in float32
            original.to(dtype)
        block, x = adapted(original, moiety.ZLoss()), inputs(0, dtype)
        for training in (False, True):
            results = []
            for each in (block.train(training), original.train(training)):
                torch.manual_seed(0)
                output = route(each, *x)
                results.append([*output, *gradients(each, output)])
            assert identical(*results)

        block, expected = adapted(original.eval()), route(original, *x)
        with torch.no_grad():
            assert identical(route(block, *x), expected)
        (stats,) = moiety.routing_stats(block).values()
        ids = (
            chosen(expected).masked_fill(gates_of(expected) == 0, 8)
            if "Zaya" in type(block).__name__
            else chosen(expected)
        )
        assert stats.loads.tolist() == ids.flatten().bincount(minlength=len(stats.loads)).tolist()


def test_replay_forces_the_ids_and_takes_the_familys_gates(originals):
    for original in originals:
        block, first, second = adapted(original), inputs(0), inputs(1)
        with torch.no_grad(), moiety.record_routes(block) as trace:
            recorded = route(block, *first)
        with moiety.replay_routes(block, trace):
            assert identical(route(block, *first), route(original, *first))

        with moiety.replay_routes(block, trace):
            replayed = route(block, *second)
        free = route(original, *second)
        assert torch.equal(chosen(replayed), chosen(recorded))
        assert not torch.equal(chosen(replayed), chosen(free))
        assert identical([logits_of(block, replayed)], [logits_of(block, free)])
        assert not torch.equal(gates_of(replayed), gates_of(recorded))
        # No forced expert has lost its gate, even in a group that the router would now rule out.
        assert gates_of(replayed).count_nonzero() == gates_of(recorded).count_nonzero()
        assert any(gradient.abs().sum() > 0 for gradient in gradients(block, replayed))


def test_a_recomputation_repeats_the_first_choice(originals):
    for original in originals:
        block, passes = adapted(original).train(), []

        def run(x, block=block, passes=passes):
            output = route(block, x + inputs(len(passes))[0], inputs(len(passes))[1])
            passes.append(chosen(output))
            return gates_of(output).square()

        checkpoint(run, torch.zeros(T, D, requires_grad=True), use_reentrant=False).sum().backward()
        assert torch.equal(*passes)
        (stats,) = moiety.routing_stats(block).values()
        assert stats.loads.sum() == passes[0].numel()


def score_function(router):
    """Read from the family's source and settings, where the adapter watches it run."""
    source = inspect.getsource(stock_class(router).forward)
    names = ("score_fn", "scoring_function", "expert_selection_fn")
    setting = next((getattr(router, name) for name in names if hasattr(router, name)), None)
    if callable(setting):
        return setting
    return torch.sigmoid if "sigmoid" in (setting or source) else lambda z: F.softmax(z, 1)


def test_the_switch_loss_uses_the_familys_scores(originals):
    original = originals[-1]
    block = adapted(original, moiety.SwitchLoss(1.0)).train()
    output = route(block, *inputs(0))
    scores = score_function(router_of(original))(logits_of(block, output))
    (stats,) = moiety.routing_stats(block).values()
    expected = len(stats.loads) * (stats.loads / stats.loads.sum()) @ (scores / scores.sum(1, keepdim=True)).mean(0)
    assert moiety.balance_loss(block).item() == pytest.approx(expected.item(), rel=1e-5)


def test_the_bias_update_moves_the_familys_own_bias_or_is_refused(originals):
    original = copy.deepcopy(originals[-1]).bfloat16()
    names = [name for name in original.state_dict() if re.search("correction_bias|expert_bias|balancing_bias", name)]
    if not names or re.match("Zaya|Longcat", type(original).__name__):
        reason = "skips the experts" if names else "this router has none"
        with pytest.raises(ValueError, match=f"{type(router_of(original)).__name__}: .*{reason}"):
            adapted(original, moiety.BiasBalance())
        return
    block = adapted(originals[-1], moiety.BiasBalance(1e-4)).train()
    loads = chosen(route(block, *inputs(0))).flatten().bincount(minlength=8)
    moiety.update_balance(block)
    (name,) = names
    moved = (block.state_dict()[name] - originals[-1].state_dict()[name]).flatten()
    torch.testing.assert_close(moved, 1e-4 * (loads.float().mean() - loads).sign(), atol=1e-7, rtol=0)
    assert adapted(original, moiety.BiasBalance()).state_dict()[name].dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "name"),
    [("dbrx", "DbrxRouter"), ("jetmoe", "JetMoeTopKGating"), ("switch_transformers", "SwitchTransformersTop1Router")],
)
def test_a_family_that_is_not_covered_says_so_by_name(family, name):
    model = tiny_model(family)
    with pytest.raises(ValueError, match=f"cannot reach the routes of {name}"):
        moiety.accelerate(model, moiety.SwitchLoss())
    assert set(moiety.hf.layer_paths(model).values()) == {"original"}
    moiety.accelerate(model)
    for function in (moiety.routing_stats, moiety.balance_loss, moiety.update_balance):
        with pytest.raises(ValueError, match=name):
            function(model)
    with pytest.raises(ValueError, match=name), moiety.record_routes(model):
        pass


def test_a_router_of_the_users_own_runs_but_is_not_vouched_for():
    class Tempered(MixtralTopKRouter):
        def forward(self, hidden_states):
            return super().forward(hidden_states / 2)

    model = tiny_model()
    router_of(model.model.layers[1].mlp).__class__ = Tempered
    expected = logits(model)
    torch.testing.assert_close(logits(moiety.accelerate(model)), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="Tempered"):
        moiety.routing_stats(model)


def test_a_router_that_was_subclassed_as_by_fsdp_is_still_reached():
    model = moiety.accelerate(tiny_model())
    router = router_of(model.model.layers[0].mlp)
    router.__class__ = type("Sharded", (type("Sharding", (), {}), type(router)), {})
    logits(moiety.accelerate(model, moiety.ZLoss()).train())
    assert moiety.balance_loss(model) > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_traced_router_is_the_familys_own():
    router, x = router_of(moiety.accelerate(tiny_model()).model.layers[0].mlp), inputs(1)[0]
    traced = torch.jit.trace(router, inputs(0)[0])
    assert identical(traced(x), router(x))


def test_attaching_draws_no_random_numbers_and_calls_no_hooks():
    model, calls = tiny_model("deepseek_v3"), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    moiety.accelerate(model)
    assert not calls
    assert torch.equal(state, torch.get_rng_state())


def test_a_trace_of_another_top_k_is_refused():
    block = adapted(blocks(*next(each for each in BLOCKS if "Mixtral" in each[1]))[0])
    trace = moiety.Trace([LayerRoutes.narrowed(torch.arange(3).expand(T, 3), torch.tensor([T]), 8)])
    with pytest.raises(ValueError, match="3 experts a token"), moiety.replay_routes(block, trace):
        route(block, *inputs(0))
