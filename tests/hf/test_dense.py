import copy

import pytest
import torch
from torch import nn

import moiety
from moiety.hf import tuned
from moiety.hf.dense import DenseLinear
from moiety.hf.swap import swap
from tests.hf.tiny import assert_same_results, operators_run, tiny_model


def pair(width, outputs):
    torch.manual_seed(0)
    original = nn.Linear(width, outputs)
    swap(fast := copy.deepcopy(original), DenseLinear)
    return fast, original


def results(layer, x):
    y = layer(x)
    dx, dw, db = torch.autograd.grad(y.square().sum(), [x, layer.weight, layer.bias])
    return {"y": y, "dx": dx, "dw": dw, "db": db}


@pytest.mark.parametrize("autocast", [False, True])
def test_outputs_and_gradients_are_torchs(autocast):
    fast, original = pair(250, 300)
    x = torch.randn(2, 70, 250, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert "moiety::grouped_linear" in operators_run(lambda: fast(x))
        assert_same_results(results(fast, x), results(original, x), torch.bfloat16 if autocast else torch.float32)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 64), (4096, 8)])
def test_small_products_stay_with_torch_unless_it_emulates_the_type(monkeypatch, rows, outputs):
    fast, x = pair(512, outputs)[0].bfloat16(), torch.randn(rows, 512).bfloat16()
    for emulated in ((), (torch.bfloat16,)):
        monkeypatch.setattr(tuned, "EMULATED", emulated)
        assert ("moiety::grouped_linear" in operators_run(lambda: fast(x))) == bool(emulated)


@pytest.mark.usefixtures("dense_kernels_at_any_size")
def test_what_the_kernels_do_not_take_still_works():
    fast, original = pair(8, 4)
    x = torch.randn(3, 8)
    assert torch.equal(*(torch.func.jacrev(layer)(x) for layer in (fast, original)))
    nested = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    assert torch.equal(fast(nested).values(), original(nested).values())
    with pytest.raises(RuntimeError, match="dtype"):
        fast(x.bfloat16())


@pytest.mark.parametrize("length", [12, 400])
def test_both_kinds_of_checkpointing_give_the_same_bits(length):
    def gradients(reentrant):
        model = tiny_model(hidden_size=256, head_dim=64, max_position_embeddings=512).bfloat16().train()
        moiety.accelerate(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
        ids = torch.arange(length)[None] % model.config.vocab_size
        model(ids, labels=ids).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert all(map(torch.equal, gradients(True), gradients(False)))
