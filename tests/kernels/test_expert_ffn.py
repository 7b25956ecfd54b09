"""What holds on every back end."""

import pytest
import torch

import moiety
from moiety import Activation, PerExpert, expert_ffn
from moiety.kernels.activation import NAMED
from tests.kernels.problems import DIFFERENTIABLE, assert_matches_oracle, assert_near, exact_results, problem, results

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Limits of 1, because small random inputs never reach 7.
ACTIVATIONS = [
    *NAMED,
    Activation(limit=1.0),
    Activation(limit=0.5, clamp_after=True),
    Activation(interleaved=True),
    Activation(limit=1.0, slope=1.702, up_offset=1.0, interleaved=True),
]


def dirty_memory(device):
    """Leave NaN where the next allocations will land."""
    for size in (16, 64, 256, 1024, 4096, 16384):
        [torch.full((size,), torch.nan, device=device) for _ in range(8)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(9, 7, 13, 3, 2), (2, 128, 64, 4, 2), (70, 72, 40, 3, 2)], ids=str)
def test_outputs_and_gradients(backend, device, dtype, transposed, shape):
    arguments = problem(*shape, dtype, bias=True, transposed=transposed, empty=True, device=device)
    assert_matches_oracle(arguments, backend=backend)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a if isinstance(a, str) else a.key)
def test_activations(backend, device, activation):
    assert_matches_oracle(problem(6, 16, 37, 2, 2, activation=activation, device=device), backend=backend)


@pytest.mark.parametrize(("activation", "expected"), [("swiglu", 100.0), ("clamped_swiglu", 48.96), ("gpt_oss", 56.0)])
def test_known_values_past_the_clamp(backend, device, activation, expected):
    one = torch.ones(1, 1, device=device)
    y = expert_ffn(one, (one * 0).long(), one, one.expand(1, 2, 1) * 10, one[None], activation, backend=backend)
    assert y.item() == pytest.approx(expected, abs=0.005)


def test_idle_expert_has_exactly_zero_gradient(backend, device):
    arguments = problem(3, 8, 8, 3, 1, bias=True, device=device)
    arguments["expert_ids"] = torch.tensor([[0], [2], [0]], device=device)
    dirty_memory(device)
    gradients = results(expert_ffn, arguments, backend=backend)
    for name in ("w_up", "w_down", "b_up", "b_down"):
        assert not gradients[name][1].any() and gradients[name][0].any()


@pytest.mark.parametrize("shape", [(0, 8, 8, 3, 2), (3, 8, 8, 3, 0), (3, 0, 8, 3, 2), (3, 8, 0, 3, 2)], ids=str)
def test_empty_dimensions(backend, device, shape):
    dirty_memory(device)
    assert_matches_oracle(problem(*shape, bias=True, device=device), backend=backend)


@pytest.mark.parametrize("ids", [[0, 3], [3, 3]])
def test_empty_slot_adds_nothing(backend, device, ids):
    arguments = problem(1, 8, 8, 3, 2, bias=True, device=device)
    arguments["expert_ids"] = torch.tensor([ids], device=device)
    for _ in range(2):
        dirty_memory(device)
        assert_matches_oracle(arguments, backend=backend)
        assert results(expert_ffn, arguments, backend=backend)["gates"][0, 1] == 0


def test_zero_gate_still_has_a_gradient(backend, device):
    arguments = problem(4, 8, 8, 3, 2, device=device)
    arguments["gates"] = torch.zeros(4, 2, device=device, requires_grad=True)
    assert_matches_oracle(arguments, backend=backend)
    assert results(expert_ffn, arguments, backend=backend)["gates"].all()


def test_nan_stays_in_its_token(backend, device):
    arguments = problem(40, 33, 17, 2, 2, torch.bfloat16, device=device)
    arguments["x"].data[5, 32] = torch.nan
    y = expert_ffn(**arguments, backend=backend)
    assert y.isnan().any(1).nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("trained", DIFFERENTIABLE)
def test_one_argument_trained(backend, device, trained):
    arguments = problem(5, 16, 8, 3, 2, bias=True, device=device)
    for name in DIFFERENTIABLE:
        arguments[name].requires_grad_(name == trained)
    assert_matches_oracle(arguments, backend=backend)


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.uint8], ids=str)
def test_float32_gates_and_narrow_ids(backend, device, ids_dtype):
    arguments = problem(5, 16, 8, 3, 2, torch.bfloat16, device=device)
    arguments["gates"] = arguments["gates"].detach().float().requires_grad_()
    arguments["expert_ids"] = arguments["expert_ids"].to(ids_dtype)
    assert_matches_oracle(arguments, backend=backend)


def test_any_strides(backend, device):
    arguments = problem(9, 40, 24, 3, 2, bias=True, device=device)
    for name in (*DIFFERENTIABLE, "expert_ids"):
        spread = torch.stack([arguments[name].detach()] * 2, -1)[..., 1]
        arguments[name] = spread.requires_grad_(name != "expert_ids")
    assert_matches_oracle(arguments, backend=backend)


def test_broadcast_weights_and_output_gradient(backend, device):
    arguments = problem(9, 16, 8, 3, 2, device=device)
    arguments["w_up"] = arguments["w_up"][:1].expand(3, -1, -1)
    (actual,) = torch.autograd.grad(expert_ffn(**arguments, backend=backend).sum(), arguments["x"])
    arguments["w_up"] = arguments["w_up"].contiguous()
    y = expert_ffn(**arguments, backend="reference")
    assert_near(actual, torch.autograd.grad(y, arguments["x"], torch.ones_like(y))[0], torch.float32)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("transposed", [False, True])
def test_autocast_with_float32_weights(backend, device, tokens, transposed):
    arguments = problem(tokens, 64, 64, 2, 2, bias=True, transposed=transposed, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = results(expert_ffn, arguments, backend=backend)
    assert actual["y"].dtype == torch.bfloat16 and actual["w_up"].dtype == torch.float32
    for name, expected in exact_results(arguments).items():
        assert_near(actual[name], expected, torch.bfloat16, name)


def test_autocast_with_float32_input_and_bfloat16_weights(backend, device):
    arguments = problem(5, 7, 13, 3, 2, torch.bfloat16, device=device)
    expected = expert_ffn(**arguments, backend=backend)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(expert_ffn(**arguments | {"x": arguments["x"].float()}, backend=backend), expected)


def test_per_expert_storage(backend, device):
    arguments = problem(9, 16, 24, 3, 2, device=device)
    expected = results(expert_ffn, arguments, backend=backend)

    def scattered(w_up, w_down, **others):
        apart = [PerExpert(matrix.clone() for matrix in weight) for weight in (w_up, w_down)]
        return expert_ffn(w_up=apart[0], w_down=apart[1], **others, backend=backend)

    for name, actual in results(scattered, arguments).items():
        assert_near(actual, expected[name], torch.float32, name)


def saved_bytes(arguments, **options):
    given = {value.untyped_storage().data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        expert_ffn(**arguments, **options)
    return sum(tensor.nbytes for tensor in saved if tensor.untyped_storage().data_ptr() not in given)


def test_saves_only_its_arguments_and_the_pre_activation(backend, device):
    arguments = problem(10, 32, 16, 4, 3, torch.bfloat16, device=device)
    assert saved_bytes(arguments, backend=backend) == 4 * 10 * 3 * 16


def test_bound_on_assignments(backend, device):
    arguments = problem(12, 16, 8, 6, 6, bias=True, device=device)
    arguments["expert_ids"][:, 1:] = 6
    assert_matches_oracle(arguments, backend=backend, max_assignments=14)
    assert saved_bytes(arguments, backend=backend, max_assignments=14) == 14 * 16 * 4


def test_same_bits_every_time_and_arguments_untouched(backend, device):
    arguments = problem(40, 32, 24, 3, 2, torch.bfloat16, bias=True, device=device)
    before = {name: arguments[name].clone() for name in (*DIFFERENTIABLE, "expert_ids")}
    first, second = (results(expert_ffn, arguments, backend=backend) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert all(torch.equal(arguments[name], before[name]) for name in before)
    with torch.no_grad():
        assert torch.equal(expert_ffn(**arguments, backend=backend), first["y"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_composed_from_grouped_linear(backend, device, dtype):
    def composed(x, expert_ids, gates, w_up, w_down, activation, b_up, b_down):
        grouping = moiety.group_by_expert(expert_ids, len(w_up), backend=backend)
        pre = moiety.grouped_linear(grouping.gather(x), w_up, grouping, b_up, backend)
        assert not pre[grouping.expert_ids == len(w_up)].any()
        return grouping.combine(moiety.grouped_linear(activation(pre), w_down, grouping, b_down, backend), gates)

    arguments = problem(30, 24, 13, 4, 2, dtype, bias=True, empty=True, device=device)
    dirty_memory(device)
    actual = results(composed, arguments)
    for name, expected in exact_results(arguments).items():
        assert_near(actual[name], expected, dtype, name)


@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 40)], ids=str)
def test_dense_linear(backend, device, leading):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((*leading, 45), (70, 45), (70,))]
    actual, expected = moiety.kernels.linear(*leaves, backend), torch.nn.functional.linear(*leaves)
    dy = torch.randn_like(expected)
    assert_near(actual, expected, torch.float32)
    for pair in zip(*(torch.autograd.grad(y, leaves, dy) for y in (actual, expected)), strict=True):
        assert_near(*pair, torch.float32)
