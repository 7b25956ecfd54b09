"""torch's `grouped_mm` is lenient on the CPU, so these tests hold it to the rules of its CUDA kernel."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import moiety
from moiety.kernels import Activation, PerExpert
from moiety.kernels.activation import NAMED
from moiety.kernels.gpu import batched, elementwise, grouped_mm
from moiety.kernels.gpu.grouped_mm import GroupedMM
from moiety.kernels.reference import Call, Needs, Reference
from tests.kernels.problems import assert_matches_oracle, assert_near, exact_results, problem, results


@pytest.fixture(autouse=True, scope="module")
def strict_grouped_mm():
    lenient = F.grouped_mm

    def strict(a, b, *, offs):
        assert len(offs) < 1024
        for operand in (a, b):
            assert operand.data_ptr() % 16 == 0
            assert all(stride == 1 or stride * operand.element_size() % 16 == 0 for stride in operand.stride())
        # A group may have any size only if it is not along the dense axis.
        assert a.stride(-1 if b.dim() == 3 else -2) == 1 and (b.dim() == 3 or b.stride(-1) == 1)
        out = lenient(a, b, offs=offs)
        if out.is_meta:
            return out
        if b.dim() == 3:
            out[offs[-1] :] = torch.nan
        else:
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "grouped_mm", strict)
        patch.setattr(grouped_mm, "_skips_idle_experts", lambda device: True)
        yield


LAYOUTS = {
    "plain": lambda w: w,
    "transposed": lambda w: w.mT.contiguous().mT,
    "shifted": lambda w: F.pad(w.flatten(), (1, 0))[1:].view(w.shape),
    "padded": lambda w: F.pad(w, (0, 8))[..., :-8],
    "every other": lambda w: w.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda w: w[:1].expand_as(w),
}
SIZES = st.sampled_from([0, 1, 7, 8, 16])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
    st.integers(0, 2),
    SIZES,
    SIZES,
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
)
def test_both_products_equal_the_reference(sizes, spare, out, width, layout, dtype):
    torch.manual_seed(0)
    offsets, R, E = torch.tensor([0, *sizes]).cumsum(0), sum(sizes) + spare, len(sizes)
    rows, grad, bias = (torch.randn(shape).to(dtype) for shape in ((R, width), (R, out), (E, out)))
    weight = [LAYOUTS[layout](torch.randn(E, out, width).to(dtype))]
    for method, arguments in (("product", (rows, weight, bias, offsets)), ("outer", (grad, rows, offsets, dtype))):
        actual, expected = (getattr(backend, method)(*arguments) for backend in (GroupedMM(), Reference()))
        assert actual.is_contiguous() and actual.dtype == dtype
        assert_near(actual, expected, dtype, method)


def test_more_experts_than_torch_takes():
    assert_matches_oracle(problem(9, 8, 8, 1024, 2), backend="grouped_mm")


def test_nothing_around_the_products_reads_a_value_on_the_host():
    """Meta tensors have no values to read, and no shape may depend on one."""
    arguments = problem(9, 7, 13, 3, 2, torch.bfloat16, bias=True, device="meta")
    tensors = [arguments[name].detach() for name in ("x", "expert_ids", "gates", "w_up", "w_down", "b_up", "b_down")]
    call = Call(*tensors[:3], [tensors[3]], [tensors[4]], *tensors[5:], arguments["activation"], 18)
    y, pre = GroupedMM().ffn_forward(call, True)
    gradients = GroupedMM().ffn_backward(call, pre, y, Needs(*[True] * 6))
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in (tensors[0], *tensors[2:])]


CLAMPED = Activation(limit=1.0, slope=1.702, up_offset=1.0, interleaved=True)
LAYERS = st.builds(
    problem,
    st.integers(1, 6),
    st.sampled_from([7, 16]),
    st.sampled_from([8, 13]),
    st.sampled_from([1, 3, 24]),
    st.integers(1, 4),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from(["swiglu", "gelu", CLAMPED]),
    bias=st.booleans(),
    transposed=st.booleans(),
    empty=st.booleans(),
    seed=st.integers(0, 9),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(LAYERS, st.booleans())
def test_unwritten_rows_reach_no_result(arguments, bounded):
    live = arguments["expert_ids"] < len(arguments["w_up"])
    options = {"backend": "grouped_mm", "max_assignments": int(live.sum()) if bounded else None}
    assert_matches_oracle(arguments, **options)
    expected = exact_results(arguments)["y"]
    arguments["gates"] = arguments["gates"].where(live, torch.nan)
    with torch.no_grad():
        assert_near(moiety.expert_ffn(**arguments, **options), expected, arguments["x"].dtype)


@pytest.fixture
def as_on_a_card(monkeypatch):
    """Where a bad id cannot raise."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


@pytest.mark.parametrize("bad", [-1, 9, 2**32, -(2**63)])
@pytest.mark.parametrize("bound", [None, 17])
@pytest.mark.parametrize("T", [3, 9])
def test_a_bad_id_spoils_its_own_token_alone(as_on_a_card, T, bad, bound):
    arguments = problem(T, 8, 8, 8, 2, bias=True)
    arguments["expert_ids"][1:3, 0] = 8
    expected = exact_results(arguments)
    arguments["expert_ids"][1, 0] = bad
    actual = results(moiety.expert_ffn, arguments, backend="grouped_mm", max_assignments=bound)
    with torch.no_grad():
        inferred = moiety.expert_ffn(**arguments, backend="grouped_mm", max_assignments=bound)
    others = torch.arange(T) != 1
    for name, value in (("y", inferred), ("y", actual.pop("y")), ("x", actual.pop("x"))):
        assert value[1].isnan().all()
        assert_near(value[others], expected[name][others], torch.float32, name)
    for name, value in actual.items():
        assert_near(value, expected[name], torch.float32, name)


def test_slots_beyond_the_bound_spoil_their_tokens(as_on_a_card):
    arguments = problem(5, 8, 8, 2, 1) | {"expert_ids": torch.tensor([[1], [0], [1], [0], [2]])}
    y = moiety.expert_ffn(**arguments, backend="grouped_mm", max_assignments=3)
    assert y.isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(("experts", "bound"), [(1, None), (1, 512), (513, None)], ids=["sorted", "bounded", "batched"])
def test_a_token_is_summed_in_float32(experts, bound):
    """In bfloat16, a running sum of ones would stop at 256."""
    ids, ones = torch.tensor([[0] * 512 + [experts]]), torch.ones(experts, 1, 1, dtype=torch.bfloat16)
    x = ones[0].clone().requires_grad_(experts == 1)
    y = moiety.expert_ffn(x, ids, torch.ones(1, 513), ones, ones, "relu", backend="grouped_mm", max_assignments=bound)
    assert y.item() == 512
    assert not x.requires_grad or torch.autograd.grad(y, x)[0].item() == 512


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_generation_needs_no_grouped_product(monkeypatch, dtype):
    arguments = problem(2, 16, 8, 8, 4, bias=True, empty=True)
    with torch.enable_grad():
        expected = exact_results(arguments)["y"]
    monkeypatch.delattr(F, "grouped_mm")
    with torch.autocast("cpu", dtype):
        y = moiety.expert_ffn(**arguments | {"w_up": PerExpert(arguments["w_up"])}, backend="grouped_mm")
    assert y.dtype == dtype
    assert_near(y, expected, dtype)


@pytest.mark.parametrize("activation", NAMED.values(), ids=NAMED)
def test_cuda_s_autocast_does_not_widen_the_rows(activation):
    """It has other rules than the CPU's. Fake tensors follow them without a card."""
    with FakeTensorMode():
        pre = torch.empty(3, 8, dtype=torch.bfloat16, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert elementwise.activate(activation, pre).dtype == torch.bfloat16
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_large_experts_are_not_copied():
    shapes = ((1, 4096), (1, 2), (1, 2), (8, 28672, 4096), (8, 4096, 14336))
    x, ids, gates, w_up, w_down = (torch.empty(shape, device="meta") for shape in shapes)
    assert not batched.suits(Call(x, ids, gates, [w_up], [w_down], None, None, Activation(), 2))
