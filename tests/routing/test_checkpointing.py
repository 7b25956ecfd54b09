import itertools
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moiety
from tests.routing.parts import ROUTERS, VOCABULARY, any_layer, gradients, loads, transparent_layer, watch

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


@both_kinds
@pytest.mark.parametrize("capacity", [None, moiety.Capacity(1, priority="score")])
def test_a_recomputation_keeps_the_first_choice_at_a_near_tie(reentrant, capacity):
    layer = transparent_layer(2, 1, capacity=capacity, causal=False)
    nudges = iter([torch.zeros(2, 2), torch.tensor([[0, 1e-6], [1e-6, 0]])])
    x = torch.tensor([[5e-7, 0], [3e-7, 0]], requires_grad=True)
    seen = watch(layer)
    checkpoint(lambda x: layer(x + next(nudges)), x, use_reentrant=reentrant).sum().backward()
    assert [ids.flatten().tolist() for ids, _ in seen] == [[0, 0 if capacity is None else 2]] * 2


@both_kinds
@pytest.mark.parametrize("name", ROUTERS)
def test_checkpointing_changes_no_gradient_and_no_count(name, reentrant):
    def run(wrap):
        layer = any_layer(name, capacity=moiety.Capacity(1))
        x, token_ids = torch.randn(2, 5, 6, requires_grad=True), torch.randint(VOCABULARY, (2, 5))
        wrap(lambda x: layer(x, token_ids=token_ids), x).square().sum().backward()
        moiety.update_balance(layer)
        return x.grad, gradients(layer), moiety.routing_stats(layer, "training"), layer.state_dict()

    assert_close(run(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), run(lambda f, x: f(x)))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([False, True], [None, False, True])))
def test_each_recomputation_finds_its_own_call(outer, inner):
    """Two micro-batches, a layer that each calls twice, nested checkpoints, and two backward passes."""

    def run(checkpointed):
        layer, total = any_layer("softmax"), 0
        bound = {}  # as with transformers' models, the mask is not among the checkpoint's arguments

        def once(x):
            return x + layer(x, bound["mask"])

        def twice(x):
            for _ in range(2):
                x = checkpoint(once, x, use_reentrant=inner) if checkpointed and inner is not None else once(x)
            return x

        for _ in range(2):
            x, bound["mask"] = torch.randn(9, 6, requires_grad=True), torch.rand(9) < 0.7
            total = total + (checkpoint(twice, x, use_reentrant=outer) if checkpointed else twice(x)).square().sum()
        layer.router.selection_bias[0] = 9  # a fresh choice would now differ
        total.backward(retain_graph=True)
        total.backward()
        return gradients(layer), loads(layer, passes="training")

    assert_close(run(True), run(False))


@pytest.mark.parametrize("scope", ["micro_batch", "sequence", "global"])
@pytest.mark.parametrize("policy", [None, CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_SAVE])
def test_losses_survive_checkpointing_selective_or_not(scope, policy):
    selective = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    options = {} if policy is None else {"context_fn": selective}

    def run(wrap):
        balance = [moiety.SwitchLoss(1, scope), moiety.LoadLoss(1), moiety.QuantileBalance()]
        layer, total = any_layer("noisy", balance=balance, capacity=moiety.Capacity(1, "reroute")), 0
        for x in torch.randn(2, 3, 5, 6):
            total = total + wrap(layer, x).square().sum() + moiety.balance_loss(layer)
        total.backward()
        return gradients(layer), loads(layer), moiety.balance_loss(layer)

    assert_close(run(lambda f, x: checkpoint(f, x, use_reentrant=False, **options)), run(lambda f, x: f(x)))


def test_a_checkpointed_loss_gives_a_gradient_that_doubles_or_a_clear_error():
    def gradient(coefficient, reentrant):
        layer = transparent_layer(2, 1, moiety.SwitchLoss(coefficient))
        y = checkpoint(layer, torch.tensor([[2.0, 0]] * 3, requires_grad=True), use_reentrant=reentrant)
        (0 * y.sum() + moiety.balance_loss(layer)).backward()
        return layer.router.weight.grad

    assert gradient(1, False).any()
    assert_close(gradient(2, False), 2 * gradient(1, False))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradient(1, True)


@both_kinds
def test_one_checkpointed_step_and_an_evaluation_count_once(reentrant):
    layer, x = any_layer("softmax", balance=moiety.BiasBalance(1)), torch.randn(4, 6, requires_grad=True)
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    with torch.no_grad():
        checkpoint(layer, torch.ones(7, 6, requires_grad=True), use_reentrant=reentrant)
    layer.eval()(torch.ones(50, 6))
    counts = torch.tensor(loads(layer))
    assert (counts.sum(), sum(loads(layer, passes="evaluation"))) == (8, 114)
    moiety.update_balance(layer)
    assert_close(layer.router.selection_bias, (2.0 - counts).sign())
