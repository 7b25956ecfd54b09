import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import moiety
from moiety.kernels import FrozenWeight, linear
from moiety.kernels.quantizer import quantize
from tests.kernels.frozen import KINDS, frozen, on_the_grid
from tests.kernels.problems import assert_near, exact_results, problem, results

every_kind = pytest.mark.parametrize("kind", KINDS)
integer_kinds = pytest.mark.parametrize("kind", ["int8", "int4"])


def inputs_for(kind, width):
    return -(-width // 32) * 32 if kind == "mxfp4" else width


def check_product(kind, counts, out, width, dtype, backend, device="cpu"):
    """Forward and to the rows. On the grid, integer products are held to the same tolerance as any other."""
    width = inputs_for(kind, width)
    weight, exact = frozen(kind, (len(counts), out, width), dtype, 2 - out % 2, device=device)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    grouping = moiety.group_by_expert(ids[:, None].to(device), len(counts), backend=backend)
    rows = on_the_grid(len(ids), width, dtype=dtype).to(device).requires_grad_()
    bias, grad = (torch.randn(size, out).to(dtype) for size in (len(counts), len(ids)))
    y = moiety.grouped_linear(rows, weight, grouping, bias.to(device), backend)
    parts = list(zip(rows.cpu().double().split(counts), grad.double().split(counts), exact, strict=True))
    assert_near(y.cpu(), torch.cat([x @ w.T for x, _, w in parts]) + bias[ids], dtype)
    assert_near(torch.autograd.grad(y, rows, grad.to(device))[0].cpu(), torch.cat([g @ w for _, g, w in parts]), dtype)


@every_kind
def test_every_back_end_multiplies_it(kind, backend, device):
    check_product(kind, [3, 0, 20], 70, 100, torch.float32, backend, device)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_form_of_the_cpu_product(kind, dtype, every_instruction_set):
    for out, width in [(1, 1), (7, 13), (130, 64), (200, 2200), (1100, 384)]:
        check_product(kind, [1, 2, 3, 0, 4, 5, 6, 7, 11, 13, 26, 40], out, width, dtype, "cpu")


@every_kind
@pytest.mark.parametrize(
    ("T", "d", "n", "activation"),
    [
        (1, 128, 64, "swiglu"),
        (40, 96, 40, "swiglu"),
        (9, 64, 96, moiety.Activation("silu", interleaved=True)),
        (70, 64, 32, "gelu"),
    ],
)
def test_gradients_flow_through_a_frozen_layer(kind, T, d, n, activation, backend, device):
    """Rounding the rows to bytes costs the integer products as much as bfloat16 would."""
    n = inputs_for(kind, n)
    arguments = problem(T, d, n, 3, 2, activation=activation, bias=True, empty=True, device=device)
    weights, exact = {}, {}
    for name, pieces in (("w_up", arguments["activation"].branches), ("w_down", 1)):
        weights[name], values = frozen(kind, arguments[name].shape, torch.float32, pieces, device=device)
        exact[name] = values.to(device)
    actual = results(moiety.expert_ffn, arguments | weights, backend=backend)
    for name, expected in exact_results(arguments | exact).items():
        assert_near(
            actual[name], expected, torch.bfloat16 if "int" in kind and backend == "cpu" else torch.float32, name
        )


@pytest.mark.parametrize(("kind", "n"), [("int8", 31), ("int4", 200), ("mxfp4", 48), ("fp8", 75)])
@pytest.mark.parametrize("T", [2, 70])
def test_the_up_half_of_a_transposed_weight_may_start_inside_a_block(kind, n, T, each_instruction_set):
    arguments = problem(T, 40, n, 3, 2)
    weight, exact = frozen(kind, (3, 40, 2 * n), torch.float32)
    y = moiety.expert_ffn(**arguments | {"w_up": weight.mT}, backend="cpu")
    assert_near(y, exact_results(arguments | {"w_up": exact.mT})["y"], torch.float32)


@pytest.mark.parametrize(("kind", "most_error", "most_bits"), [("int8", 4.5e-5, 8.125), ("int4", 3.8e-3, 4.625)])
def test_the_error_and_the_size_on_normal_weights(kind, most_error, most_bits):
    """Rounding to the nearest of 16 levels, with a float16 scale and offset for every 32, leaves 6e-3 in 5 bits."""
    weight = (
        torch.randn(3, 128, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-20, 20, 128)[:, None]
    )
    result = quantize(weight, kind)
    errors = (result.dequantize() - weight).double().square().sum(2) / weight.double().square().sum(2)
    assert errors.mean() < most_error and 8 * result.nbytes / weight.numel() <= most_bits


@integer_kinds
def test_odd_weights_keep_their_values(kind):
    weight = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2], weight[3, 7] = 0, 3, -weight[2].abs(), 1000
    decoded = quantize(weight, kind).dequantize()
    assert not decoded[0].any() and ((decoded - weight).abs().amax(1) <= weight.abs().amax(1) / 12).all()
    assert_near(linear(torch.eye(128), quantize(weight, kind)).T, decoded, torch.float32)
    for bad in (torch.nan, torch.inf):
        with pytest.raises(ValueError, match="NaN or infinity"):
            quantize(weight.index_fill(1, torch.tensor(3), bad), kind)


@integer_kinds
def test_integer_products_do_not_depend_on_the_batch_and_pass_nan_on(kind, every_instruction_set):
    weight, x = frozen(kind, (1, 300, 700), torch.float32)[0], torch.randn(50, 700)
    weight, x[1], x[2, 5], x[3, 699] = quantize(weight.dequantize()[0], kind), 0, torch.nan, torch.inf
    y = linear(x, weight)
    assert not y[1].any() and not y[2:4].isfinite().any()
    assert torch.equal(y[4:], torch.cat([linear(rows, weight) for rows in x[4:].split([1, 2, 5, 9, 29])]))


@integer_kinds
def test_it_serves_as_any_module_s_parameter(kind):
    layer, x = nn.Linear(40, 70), torch.randn(3, 40)
    layer.weight = nn.Parameter(quantize(layer.weight, kind), requires_grad=False)
    values, ids = layer.weight.dequantize(), torch.tensor([[69, 0], [64, 3]])
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert each.weight.encoding == kind and torch.equal(each(x), F.linear(x, values, layer.bias))
    assert torch.equal(F.embedding(ids, layer.weight), values[ids]) and torch.equal(layer.weight.T[3], values[:, 3])
    with pytest.raises(IndexError, match="70 rows"):
        F.embedding(ids + 1, layer.weight)
    with pytest.raises(RuntimeError, match="in place"):
        layer.weight.mul_(2)
    assert layer.bfloat16().weight.encoding == kind and torch.equal(layer.weight.dequantize(), values.bfloat16())
    with torch.autocast("cpu"):
        assert linear(x, layer.float().weight).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be trained"):
        linear(x, layer.weight.requires_grad_())


@pytest.mark.parametrize("kind", ["int4", "fp8 in pieces"])
def test_it_compiles_as_one_graph(kind):
    arguments = problem(5, 64, 64, 3, 2)
    arguments |= {name: frozen(kind, arguments[name].shape, torch.float32)[0] for name in ("w_up", "w_down")}
    compiled = torch.compile(moiety.expert_ffn, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, arguments), results(moiety.expert_ffn, arguments), rtol=0, atol=0)


def test_tensors_that_do_not_fit_are_refused():
    blocks = quantize(torch.randn(2, 64, 64), "int4").parts[1]
    for encoding, shape, values, reason in [
        ("int8", (2, 64, 64), blocks, "needs contiguous tensors"),
        ("int4", (2, 65, 64), blocks, "needs contiguous tensors"),
        ("int4", (3, 64, 64), list(blocks), "equal experts"),
        ("fp8", (2, 64, 64), blocks, "equal experts"),
        ("int3", (2, 64, 64), blocks, "encoding must be"),
    ]:
        with pytest.raises(ValueError, match=reason):
            FrozenWeight.of(encoding, shape, torch.float32, values)
    header = quantize(torch.randn(1, 128, 64), "int4").parts[0]
    with pytest.raises(ValueError, match="needs contiguous tensors"):
        torch.ops.moiety.grouped_linear(torch.randn(1, 64), [header, blocks], None, None, "auto")


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[:2].zero_(),
        lambda w: w[:, 3][1].data.mul_(2),
        lambda w: w[1][2].__iadd__(1),
        lambda w: w.view(-1).__setitem__(0, 1),
        lambda w: w.chunk(2, 1)[0].copy_(torch.zeros(3, 32, 32)),
        lambda w: nn.init.normal_(w[1:]),
        lambda w: torch.zeros(2, 64, 32, out=w[1:]),
    ],
)
def test_a_write_to_a_part_is_refused_and_not_lost(write):
    weight = frozen("int8", (3, 64, 32), torch.float32)[0]
    with pytest.raises(RuntimeError, match="in place"):
        write(weight)
    assert torch.equal(weight[1:, 5].clone().mul_(2), 2 * weight.dequantize()[1:, 5])
