"""Balance losses and bias updates, through whole transformers models."""

import copy
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moiety
from tests.hf.test_replay import MASK, routers, run, totals
from tests.hf.tiny import TOKENS, tiny_model

A, B = 3, 4  # two tokens


def scripted(layers, balance, family="mixtral", k=1, **changes):
    """A model whose router in layer i gives the token A + t the logits layers[i][t]."""
    experts = len(layers[0][0])
    sizes = {"num_local_experts": experts, "num_experts_per_tok": k, "num_hidden_layers": len(layers)}
    model, seen = moiety.accelerate(tiny_model(family, **sizes | changes), balance).train(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten()))
    for router, logits in zip(routers(model), layers, strict=True):
        router.weight.data.zero_()[:, : len(logits)] = torch.tensor(logits).T
        router.register_forward_pre_hook(lambda *_: F.one_hot(seen[-1] - A, 32).float())
    return model


def ln(*values):
    return [math.log(value) for value in values]


def loss_of(model, tokens, **inputs):
    model(torch.tensor(tokens), use_cache=False, **{name: torch.tensor(value) for name, value in inputs.items()})
    return moiety.balance_loss(model).item()


def test_layers_are_not_pooled():
    assert loss_of(scripted([[ln(0.9, 0.1)], [ln(0.1, 0.9)]], moiety.SwitchLoss(1)), [[A]]) == pytest.approx(2 * 1.8)


def test_balance_is_one_and_not_k():
    assert loss_of(scripted([[[0.0] * 4]], moiety.SwitchLoss(1), k=2), [[A]]) == pytest.approx(1)


def test_sigmoid_scores_are_normalised():
    settings = {"n_routed_experts": 2, "n_group": 1, "first_k_dense_replace": 0}
    model = scripted([[ln(4, 1.5)]], moiety.SwitchLoss(1), "deepseek_v3", **settings)
    assert loss_of(model, [[A]]) == pytest.approx(8 / 7)


def test_padding_is_left_out():
    model = scripted([[ln(0.9, 0.1), ln(0.1, 0.9)]], moiety.SwitchLoss(1))
    assert loss_of(model, [[A, B, A, A]], attention_mask=[[1, 1, 0, 0]]) == pytest.approx(1)
    assert loss_of(model, [[A, A]], attention_mask=[[0, 0]]) == 0
    assert [stats.loads.tolist() for stats in moiety.routing_stats(model).values()] == [[1, 1]]


def test_packed_documents_are_apart():
    model = scripted([[ln(0.9, 0.1), ln(0.1, 0.9)]], moiety.SwitchLoss(1, "sequence"))
    assert loss_of(model, [[A, A, B, B]], position_ids=[[0, 1, 0, 1]]) == pytest.approx(1.8)
    assert loss_of(model, [[A, A, B, B]], position_ids=[[0, 1, 2, 3]]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("positions", "expected"), [([0, 1, 1, 1], 1), ([0, 0, 0, 1], 1), ([0, 1, 2, 3], 1), ([0, 1, 2, 0], 1.8)]
)
def test_padding_within_a_document_does_not_split_it(positions, expected):
    model = scripted([[ln(0.9, 0.1), ln(0.1, 0.9)]], moiety.SwitchLoss(1, "sequence"))
    loss = loss_of(model, [[A, A, A, B]], attention_mask=[[1, 0, 0, 1]], position_ids=[positions])
    assert loss == pytest.approx(expected)


def router_gradients(balance, batches, family="qwen3_moe", checkpointing=None, scale=1, compiled=False):
    """Of the balance loss alone. Every forward pass comes before the one backward pass."""
    model = moiety.accelerate(tiny_model(family), balance).train()
    if checkpointing is not None:
        model.gradient_checkpointing_enable(checkpointing)
    runner, total = torch.compile(model, backend="aot_eager") if compiled else model, 0
    for rows in batches:
        total = total + 0 * run(runner, TOKENS[rows], MASK[rows]).logits.sum() + moiety.balance_loss(model)
    (total * scale / len(batches)).backward()
    return torch.stack([router.weight.grad / scale for router in routers(model)])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "llama4_text"])
def test_a_batch_means_the_same_however_it_is_cut(family):
    balance = moiety.SwitchLoss(1, "sequence")
    expected = router_gradients(balance, [[0, 1]], family)
    assert expected.abs().max() > 1e-3
    for options in ({}, {"scale": 1024}, {"checkpointing": {"use_reentrant": False}}):
        torch.testing.assert_close(router_gradients(balance, [[0], [1]], family, **options), expected)


@pytest.mark.parametrize("loss", [moiety.SwitchLoss, moiety.ImportanceLoss, moiety.ZLoss])
def test_checkpointing_gives_a_gradient_or_an_error(loss):
    single = router_gradients(loss(1), [[0, 1]])
    assert single.abs().max() > 1e-3
    torch.testing.assert_close(router_gradients(loss(2), [[0, 1]], checkpointing={"use_reentrant": False}), 2 * single)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        router_gradients(loss(1), [[0, 1]], checkpointing={"use_reentrant": True})


def test_a_compiled_model_has_the_same_loss():
    torch.compiler.reset()
    balance = moiety.SwitchLoss(1)
    torch.testing.assert_close(router_gradients(balance, [[0, 1]], compiled=True), router_gradients(balance, [[0, 1]]))


def test_a_checkpointed_step_compiled_as_one_graph_counts_once():
    torch.compiler.reset()
    model = moiety.accelerate(tiny_model()).train()
    for layer in model.model.layers:
        layer.mlp = checkpoint_wrapper(layer.mlp)
    run(torch.compile(model, backend="aot_eager", fullgraph=True), TOKENS, MASK).logits.sum().backward()
    assert totals(model, "training") == {2 * int(MASK.sum())}


def test_unread_passes_leave_nothing_behind():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model, fresh = (moiety.accelerate(tiny_model(), moiety.SwitchLoss(1)).train() for _ in range(2))
    model(TOKENS[:1])
    before = tensors()
    for _ in range(100):
        model(TOKENS[:1])
    assert tensors() <= before
    model.eval()(TOKENS[1:])
    twin = copy.deepcopy(model.train())
    assert len({loss_of(each, TOKENS.tolist()) for each in (model, twin, fresh)}) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_step_counts_once(reentrant):
    model = moiety.accelerate(tiny_model("deepseek_v3"), moiety.BiasBalance()).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(TOKENS[:1, :4], labels=TOKENS[:1, :4]).loss.backward()
    model.eval()(TOKENS)
    (stats,) = moiety.routing_stats(model).values()
    assert totals(model) == {8}
    moiety.update_balance(model)
    assert torch.equal(routers(model)[0].e_score_correction_bias, 1e-3 * (1 - stats.loads).sign())


@pytest.mark.parametrize("method", [moiety.BiasBalance(0.02), moiety.QuantileBalance()], ids=repr)
@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2"])  # the second would load its bias in bfloat16
def test_an_updated_bias_evens_the_loads_and_survives_saving(family, method, tmp_path):
    settings = {"n_group": 1} if family == "deepseek_v3" else {}
    model = moiety.accelerate(tiny_model(family, num_hidden_layers=2, **settings).bfloat16(), method).train()
    tokens, spreads = torch.randint(3, 64, (4, 32), generator=torch.Generator().manual_seed(0)), []
    for _ in range(12):
        model(tokens)
        moiety.update_balance(model)
        spreads.append(sum(stats.cv for stats in moiety.routing_stats(model, reset=True).values()))
    assert spreads[-1] < spreads[0] / 2

    model.save_pretrained(tmp_path)
    loaded = moiety.load(tmp_path)
    assert type(loaded) is type(model)
    biases = {name: value for name, value in model.state_dict().items() if name.endswith("correction_bias")}
    assert biases
    torch.testing.assert_close({name: loaded.state_dict()[name] for name in biases}, biases, atol=0, rtol=0)


def test_a_router_that_an_adapter_copies_is_followed_or_refused():
    def with_copied_routers(family, method):
        model = moiety.accelerate(tiny_model(family), method).train()
        model.model.layers[1].mlp.gate = copy.deepcopy(model.model.layers[1].mlp.gate)
        run(model, TOKENS, MASK)
        return model

    assert totals(with_copied_routers("deepseek_v3", moiety.BiasBalance())) == {2 * 18}
    assert totals(with_copied_routers("minimax_m2", moiety.SwitchLoss())) == {2 * 18}
    with pytest.raises(ValueError, match="copied without its block"):
        with_copied_routers("minimax_m2", moiety.BiasBalance())


def test_a_block_that_an_adapter_copies_updates_its_own_bias():
    model = moiety.accelerate(tiny_model("minimax_m2"), moiety.BiasBalance()).train()
    block = model.model.layers[1].mlp = copy.deepcopy(model.model.layers[1].mlp)
    run(model, TOKENS, MASK)
    moiety.update_balance(model)
    assert block.e_score_correction_bias.any()


def test_a_bias_that_was_narrowed_again_is_refused():
    model = moiety.accelerate(tiny_model("deepseek_v3"), moiety.BiasBalance()).bfloat16()
    with pytest.raises(TypeError, match="must be float32"):
        moiety.update_balance(model)


@pytest.mark.parametrize(
    ("family", "method", "message"),
    [
        ("mixtral", moiety.BiasBalance(), "MixtralTopKRouter: BiasBalance moves the selection bias"),
        ("mixtral", moiety.LoadLoss(), "needs the noise"),
        ("deepseek_v3", moiety.QuantileBalance(), "top k of one list"),
    ],
)
def test_a_method_that_cannot_work_is_refused_and_nothing_changes(family, method, message):
    model = tiny_model(family)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        moiety.accelerate(model, [method])
    assert classes == [type(module) for module in model.modules()]


def test_a_later_call_keeps_or_replaces_the_methods():
    model = moiety.accelerate(tiny_model(), moiety.SwitchLoss()).train()
    assert loss_of(moiety.accelerate(model), TOKENS.tolist()) > 0
    assert loss_of(moiety.accelerate(model, []), TOKENS.tolist()) == 0


def test_transformers_own_loss_is_not_added_on_top():
    model = moiety.accelerate(tiny_model(), moiety.SwitchLoss()).train()
    with pytest.raises(ValueError, match="router_aux_loss_coef=0"):
        model(TOKENS, labels=TOKENS, output_router_logits=True)
    model.config.output_router_logits = True
    with pytest.raises(ValueError, match="router_aux_loss_coef=0"):
        model(TOKENS, labels=TOKENS)
    assert len(model.eval()(TOKENS).router_logits) == 2

    model = moiety.accelerate(tiny_model(router_aux_loss_coef=0.0), moiety.SwitchLoss()).train()
    output = model(TOKENS, labels=TOKENS, output_router_logits=True)
    assert len(output.router_logits) == 2
    assert output.loss == model(TOKENS, labels=TOKENS).loss
