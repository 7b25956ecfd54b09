import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import moiety
from tests.layers.test_moe import assert_same_function, every_output


@pytest.mark.parametrize("normalize", [False, True])
def test_each_sequence_follows_the_formula_without_its_padding(normalize):
    torch.manual_seed(0)
    layer = moiety.SoftMoE(6, 3, 5, slots_per_expert=2, causal=False, normalize=normalize, expert_bias=True)
    torch.nn.init.normal_(layer.experts.b_down)
    mask = torch.arange(7) >= torch.tensor([[0], [4], [7]])
    x = torch.randn(3, 7, 6).where(mask[:, :, None], torch.nan).requires_grad_()
    expected = torch.zeros_like(x)
    for row in range(2):
        tokens = x[row][mask[row]]
        logits = (
            F.normalize(tokens) @ F.normalize(layer.weight).T * layer.scale if normalize else tokens @ layer.weight.T
        )
        outputs = every_output(layer.experts, logits.softmax(0).T @ tokens)[torch.arange(6), torch.arange(6) // 2]
        expected[row, mask[row]] = logits.softmax(1) @ outputs
    assert_close(layer(x[0]), expected[0])
    assert_same_function(layer(x, mask), expected, [x, *layer.parameters()])


@pytest.mark.parametrize("shape", [(0, 3, 6), (2, 0, 6), (2, 2, 3, 6)])
def test_shapes_pass_through_under_autocast_after_a_start_on_the_meta_device(shape):
    with torch.device("meta"):
        layer = moiety.SoftMoE(6, 3, 5, causal=False, normalize=True)
    layer.to_empty(device="cpu").reset_parameters()
    with torch.autocast("cpu"):
        y = layer(torch.randn(shape))
    y.sum().backward()
    assert (y.shape, y.dtype, layer.scale.item()) == (shape, torch.bfloat16, 1) and layer.weight.grad.isfinite().all()


def test_a_causal_model_is_refused():
    with pytest.raises(ValueError, match="causal=False"):
        moiety.SoftMoE(6, 3, 5)
