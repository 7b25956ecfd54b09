import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import moiety
from moiety.balance import Monitor
from moiety.routing.router import settle
from tests.routing.parts import any_layer, loads, transparent, transparent_layer


def tokens_for(*counts):
    return torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), 0)


def test_the_bias_moves_once_a_step_by_the_whole_steps_loads():
    layer = transparent_layer(3, 1, moiety.BiasBalance(1e-3)).bfloat16()
    layer.router.selection_bias.fill_(0.5)
    layer(tokens_for(3, 0, 0).bfloat16())
    layer(tokens_for(0, 2, 5).bfloat16(), torch.arange(7) < 3)
    assert layer.router.selection_bias.tolist() == [0.5] * 3
    for _ in range(2):  # the second has no tokens to go by
        moiety.update_balance(layer)
        assert_close(layer.router.selection_bias, torch.tensor([0.499, 0.5, 0.501]))


def test_a_step_without_gradients_counts_if_there_was_no_other():
    layer = transparent_layer(2, 1, moiety.BiasBalance(1))
    with torch.inference_mode():
        layer(tokens_for(2, 1))
    layer.eval()(tokens_for(0, 9))
    moiety.update_balance(layer)
    assert layer.router.selection_bias.tolist() == [-1, 1]


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid"}, {"score": "sqrt_softplus"}, {"bias_on": "logits"}])
@pytest.mark.parametrize("T", [8, 1001])
def test_the_quantile_update_follows_the_formula_however_the_batch_is_cut(options, T):
    whole, cut = (transparent_layer(8, 2, moiety.QuantileBalance(), **options) for _ in range(2))
    x = torch.randn(T, 8) + torch.linspace(0, 2, 8)
    for _ in range(2):
        biased, bias = whole.router(x).selection.detach(), whole.router.selection_bias
        margins = biased.topk(3).values[:, -1:] - (biased - bias)
        expected = margins.quantile((T / 4 - 0.5) / (T - 1), 0, interpolation="midpoint" if T == 8 else "nearest")
        bin_width = 0.0084 * (expected - bias).abs().max().item()
        whole(x)
        for piece in x.chunk(3):
            cut(torch.cat([piece, torch.full((2, 8), torch.nan)]), torch.arange(len(piece) + 2) < len(piece))
        moiety.update_balance(nn.ModuleList([whole, cut]))
        assert_close(bias, expected - expected.mean(), rtol=0, atol=2 * bin_width)
        assert_close(cut.router.selection_bias, bias)


def test_causal_expert_choice_tracks_the_score_that_makes_the_cut():
    torch.manual_seed(0)
    layer = moiety.MoE(transparent(4, 1, moiety.ExpertChoiceRouter, causal=True, decay=0.75), 3)
    thresholds, expected = layer.router.thresholds, 0
    for weight, skew in [(1, 1), (0.25, -1)]:
        x, before = torch.randn(4000, 4) + skew * torch.arange(4.0) / 2, thresholds.clone()
        assert torch.equal(layer.router(x).expert_ids < 4, x.softmax(1) > thresholds)
        layer(x)
        assert torch.equal(thresholds, before)
        moiety.update_balance(layer)
        expected = (1 - weight) * expected + weight * x.softmax(1).topk(1000, 0).values[-1]
        assert_close(thresholds, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("only_router", [False, True], ids=["in full", "beside frozen experts"])
def test_a_flipped_route_survives_saving(only_router, tmp_path):
    layer, loaded = (any_layer("sigmoid", balance=moiety.BiasBalance(1e-2)).bfloat16() for _ in range(2))
    x = torch.randn(1, 6).bfloat16()
    before = layer.router(x).expert_ids
    for _ in range(30):
        layer(x)
        moiety.update_balance(layer)
        if not torch.equal(after := layer.router(x).expert_ids, before):
            break
    state = {name: value for name, value in layer.state_dict().items() if "router" in name or not only_router}
    save_file(state, tmp_path / "weights")
    loaded.load_state_dict(load_file(tmp_path / "weights"), strict=not only_router)
    assert torch.equal(loaded.router.selection_bias, layer.router.selection_bias)
    assert loaded.router(x).expert_ids.tolist() == after.tolist() != before.tolist()


class ForeignBlock(nn.Module):
    """A router that is not Moiety's, with its bias somewhere else."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Module()
        self.gate.correction = nn.Parameter(torch.zeros(1, 2), requires_grad=False)
        self.routing_monitor = Monitor(2, 1, [moiety.SwitchLoss(1), moiety.BiasBalance(1)], bias="gate.correction")

    def forward(self, logits, mask):
        call = self.routing_monitor.begin(logits.shape[:-1], logits.device, self.training, mask)
        scores = logits.softmax(1)
        ids = settle((scores + self.gate.correction).argmax(1, keepdim=True), call.forced, call.mask, 2)
        gates = scores.gather(1, ids.clamp(max=1)) * (ids < 2)
        return self.routing_monitor.finish(call, moiety.Routing(ids, gates, logits, scores))


def test_any_module_can_drive_a_monitor():
    model = nn.ModuleDict({"block": ForeignBlock()})
    model.block(torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log().requires_grad_(), torch.tensor([True, False]))
    assert (moiety.balance_loss(model).item(), loads(model)) == (pytest.approx(1.8), [1, 0])
    moiety.update_balance(model)
    assert model.block.gate.correction.tolist() == [[-1, 1]]
    with pytest.raises(TypeError, match="must be float32"):
        moiety.update_balance(model.bfloat16())


def test_layers_that_share_a_router_move_its_bias_once():
    router = transparent(2, 1)
    layers = nn.ModuleList(moiety.MoE(router, 3, balance=moiety.BiasBalance(1)) for _ in range(2))
    layers[0](tokens_for(5, 1)), layers[1](tokens_for(1, 2))
    moiety.update_balance(layers)
    assert router.selection_bias.tolist() == [-1, 1]
    with pytest.raises(ValueError, match="same method"):
        moiety.update_balance(layers.append(moiety.MoE(router, 3, balance=moiety.QuantileBalance())))
