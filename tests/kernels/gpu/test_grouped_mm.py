"""torch's `grouped_mm` is lenient on the CPU, so these tests hold it to the rules of its CUDA kernel."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from moiety.kernels.gpu.grouped_mm import GroupedMM
from moiety.kernels.reference import Call, Needs, Reference
from tests.kernels.problems import assert_matches_oracle, assert_near, problem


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
