import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import moiety
from moiety import SwitchLoss, balance_loss
from tests.routing.parts import Stack, any_layer, gradients, loads, logits_of, transparent_layer

SCOPES = ["micro_batch", "sequence", "global"]
LOSSES = [*(SwitchLoss(1, scope) for scope in SCOPES), moiety.ImportanceLoss(1), moiety.ZLoss(1)]
LEFT, RIGHT = [0.9, 0.1], [0.1, 0.9]


def loss_of(layer, x, **inputs):
    layer(x, **inputs)
    return balance_loss(layer).item()


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    ("x", "k", "score", "expected"),
    [
        (torch.tensor([[0.51, 0.49], [0.51, 0.49], [1e-30, 1]]).log(), 1, "softmax", 0.8933),
        (torch.zeros(3, 4), 2, "softmax", 1.0),
        (logits_of([4, 1.5]), 1, "sigmoid", 1.1429),
    ],
)
def test_known_switch_losses(scope, x, k, score, expected):
    layer = transparent_layer(x.shape[1], k, SwitchLoss(1, scope), moiety.Capacity(0.1), score=score)
    assert loss_of(layer, x) == pytest.approx(expected, abs=1e-4)


def test_layers_are_not_pooled():
    model = nn.ModuleList(transparent_layer(2, 1, SwitchLoss(1)) for _ in range(2))
    model[0](logits_of(LEFT)), model[1](logits_of(RIGHT))
    assert [balance_loss(part).item() for part in (model, *model)] == pytest.approx([3.6, 1.8, 1.8])


@pytest.mark.parametrize("scope", SCOPES)
def test_padding_counts_for_nothing(scope):
    layer, x = transparent_layer(2, 1, SwitchLoss(1, scope)), logits_of(LEFT, RIGHT, LEFT, [math.nan, 1])
    assert loss_of(layer, x, mask=torch.tensor([1, 1, 0, 0])) == pytest.approx(1)
    assert loss_of(layer, x, mask=torch.zeros(4, dtype=torch.bool)) == 0
    assert loads(layer) == [1, 1]


@pytest.mark.parametrize("loss", [*LOSSES, moiety.LoadLoss(1)], ids=repr)
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_no_real_token_gives_zero_loss_and_zero_gradients(loss, shape):
    layer = any_layer("noisy", balance=loss)
    layer(torch.full((*shape, 6), torch.nan), torch.zeros(shape).bool(), document_ids=torch.zeros(shape).long())
    value = balance_loss(layer)
    value.backward()
    assert value == 0 and not layer.router.weight.grad.any()


def test_packed_documents_are_kept_apart():
    layer = transparent_layer(2, 1, SwitchLoss(1, "sequence"))
    assert loss_of(layer, logits_of([LEFT, RIGHT]), document_ids=torch.tensor([[0, 1]])) == pytest.approx(1.8)
    assert loss_of(layer, logits_of([LEFT, RIGHT])) == pytest.approx(1)
    assert loss_of(layer, logits_of([LEFT], [RIGHT]), document_ids=torch.tensor([[7], [7]])) == pytest.approx(1.8)


def test_the_sequence_scope_is_the_mean_over_documents():
    layer, single = (any_layer("sigmoid", balance=SwitchLoss(1, scope)) for scope in ("sequence", "micro_batch"))
    x, documents = torch.randn(3, 6, 6), torch.tensor([[-1, 5, 5, -1, 5, 9], [9, 9, 2, 2, 2, -1], [-1] * 6])
    layer(x, documents >= 0, document_ids=documents)
    actual, expected = balance_loss(layer), 0
    for row, document in [(0, 5), (0, 9), (1, 9), (1, 2)]:
        single(x[row][documents[row] == document])
        expected = expected + balance_loss(single) / 4
    (actual + expected).backward()
    assert_close((actual, gradients(layer)), (expected, gradients(single)))


def test_the_global_scope_pools_the_step_so_far():
    layer = transparent_layer(2, 1, SwitchLoss(1, "global"))
    assert [loss_of(layer, logits_of(token)) for token in (LEFT, RIGHT)] == pytest.approx([1.8, 1])
    moiety.update_balance(layer)
    assert loss_of(layer, logits_of(RIGHT)) == pytest.approx(1.8)


def test_importance_and_z_losses():
    x = logits_of(LEFT, LEFT, [0.4, 0.6]) + torch.tensor([[1.0], [2], [-2]])
    assert loss_of(transparent_layer(2, 1, moiety.ImportanceLoss(2)), x) == pytest.approx(2 * (0.6 / 1.2) ** 2)
    assert loss_of(transparent_layer(2, 1, moiety.ZLoss(2)), x) == pytest.approx(2 * 3)


def test_the_load_loss_follows_the_formula():
    layer, x, seen = any_layer("noisy", E=5, balance=moiety.LoadLoss(1)), torch.randn(7, 6), []
    layer.router.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    layer(x)
    z, sigma, noisy = seen[0].logits, seen[0].noise_scale, seen[0].logits + seen[0].noise
    tau = torch.stack([noisy[:, torch.arange(5) != i].topk(2).values[:, -1] for i in range(5)], 1)
    load = torch.distributions.Normal(0, 1).cdf((z - tau) / sigma).sum(0)
    actual, expected = balance_loss(layer), load.var(correction=0) / load.mean() ** 2
    weights = list(layer.router.parameters())
    assert_close(*((loss, torch.autograd.grad(loss, weights, retain_graph=True)) for loss in (actual, expected)))


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_accumulation_and_loss_scale_change_no_gradient(loss):
    def gradient(pieces, scale):
        layer = any_layer("softmax", balance=loss)
        for x in torch.randn(1, 5, 6).expand(4, 5, 6).chunk(pieces):
            ((layer(x).square().mean() + balance_loss(layer)) * scale / pieces).backward()
        return layer.router.weight.grad / scale

    assert_close(gradient(4, 1), gradient(1, 1))
    assert_close(gradient(1, 1024), gradient(1, 1))


def test_unread_passes_leave_nothing_behind():
    model, other, fresh = (Stack(*(any_layer("softmax", balance=LOSSES[:2], seed=i) for i in (0, 1))) for _ in range(3))
    x, inputs = torch.randn(5, 6), []
    gc.disable()
    try:
        for _ in range(100):
            stale = torch.randn(5, 6, requires_grad=True)
            inputs.append(weakref.ref(stale))
            kept = model(stale)
        assert sum(reference() is not None for reference in inputs) == 1
    finally:
        gc.enable()
    model.eval()(x)
    other(x)
    copies = [model.train(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert balance_loss(copies[1]) == 0 and kept.requires_grad
    for each in copies:
        assert loss_of(each, x) == loss_of(fresh, x)


def test_a_layer_called_twice_counts_twice():
    layer, twin = any_layer("softmax", balance=SwitchLoss(1)), any_layer("softmax", balance=SwitchLoss(1))
    x = torch.randn(5, 6)
    assert loss_of(Stack(layer, layer), x) == loss_of(Stack(twin, copy.deepcopy(twin)), x)
    outputs = [layer(x), layer(x)]
    assert balance_loss(layer).item() == pytest.approx(len(outputs) * loss_of(twin, x))


def test_a_loss_can_be_read_again_but_never_joins_a_later_pass():
    model, x = Stack(*(any_layer("softmax", balance=SwitchLoss(1), seed=i) for i in (0, 1))), torch.randn(5, 6)
    y = model(x)
    y.sum().backward()  # without the loss, and y lives on
    both = loss_of(model, x)
    assert both == balance_loss(model).item() == loss_of(copy.deepcopy(model), x)
    model.layers[0](x)  # as when a layer is dropped
    assert balance_loss(model).item() == loss_of(copy.deepcopy(model.layers[0]), x)
    assert loss_of(model.eval(), x) == 0


def test_a_reference_pass_does_not_disturb_the_loss():
    layer = transparent_layer(2, 1, SwitchLoss(1))
    layer(logits_of(LEFT))
    with torch.no_grad():
        layer(logits_of(LEFT, RIGHT))
    layer.eval()(logits_of(LEFT, RIGHT))
    assert balance_loss(layer).item() == pytest.approx(1.8)


def test_logging_one_layers_loss_leaves_it_in_the_models():
    model, x = Stack(*(any_layer("softmax", balance=SwitchLoss(1), seed=i) for i in (0, 1))), torch.randn(5, 6)
    expected = loss_of(copy.deepcopy(model), x)
    model(x)
    assert 0 < balance_loss(model.layers[0]) < expected == balance_loss(model).item()


def test_the_z_loss_holds_both_gates_of_a_hierarchy():
    layer, x = any_layer("hierarchical", balance=moiety.ZLoss(1)), torch.randn(5, 6)
    outer, inner = x @ layer.router.group_weight.T, (x @ layer.router.weight.T).view(5, 2, 2)
    expected = outer.logsumexp(1).square().mean() + inner.logsumexp(2).square().mean()
    assert loss_of(layer, x) == pytest.approx(expected.item())


def test_a_reentrant_checkpoint_may_run_without_gradients():
    model, x = Stack(any_layer("softmax", balance=SwitchLoss(1)), reentrant=True), torch.randn(5, 6, requires_grad=True)
    with torch.no_grad():
        model(x)
    assert balance_loss(model) == 0
