"""Sizes that reach every form, block edge and cut of the CPU kernels."""

import ctypes
import mmap
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moiety import Activation, expert_ffn
from moiety.kernels import linear
from moiety.kernels.activation import NAMED
from tests.kernels.problems import DIFFERENTIABLE, assert_matches_oracle, assert_near, problem, results

pytestmark = pytest.mark.usefixtures("each_instruction_set")
INTERLEAVED = Activation(interleaved=True)
widths = st.one_of(st.integers(1, 200), st.sampled_from([16, 32, 64, 128, 256]))


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(1, 90), widths, widths, st.integers(1, 5), st.integers(1, 3)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    activation=st.sampled_from(["swiglu", "gelu", INTERLEAVED]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_size(shape, dtype, activation, flags):
    tokens, d, n, experts, k = shape
    # A single value can cancel to nothing, which leaves no scale to judge its error by.
    assert_matches_oracle(problem(tokens + 3, d + 3, n, experts, k, dtype, activation, *flags), backend="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(2, 4501, 70, 2, 2), (2, 70, 4501, 2, 2), (700, 1100, 70, 2, 2), (40, 70, 1100, 2, 2), (3, 8, 8, 3000, 2)],
    ids=str,
)
def test_sizes_of_several_blocks(shape, transposed, dtype):
    assert_matches_oracle(problem(*shape, dtype, bias=True, transposed=transposed, empty=True), backend="cpu")


def test_output_too_large_for_one_task():
    assert_matches_oracle(problem(70_000, 80, 3, 2, 1, empty=True), backend="cpu")


@pytest.mark.parametrize("tokens", [1, 20, 500])
@pytest.mark.parametrize("transposed", [False, True])
def test_bits_do_not_depend_on_threads(tokens, transposed):
    arguments, before = problem(tokens, 330, 270, 4, 2, bias=True, transposed=transposed), torch.get_num_threads()
    try:
        runs = [torch.set_num_threads(count) or results(expert_ffn, arguments, backend="cpu") for count in (1, 2, 13)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in run)


@pytest.mark.parametrize("name", [name for name, activation in NAMED.items() if not activation.gated])
def test_functions_over_their_whole_range(name):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e10, -100, -88.5, 88.5, 100, 1e10])])[:, None]
    one, wide = torch.ones(1, 1, 1), x.double().requires_grad_()
    y = expert_ffn(x.requires_grad_(), torch.zeros_like(x).long(), torch.ones_like(x), one, one, name, backend="cpu")
    expected = NAMED[name](wide)
    torch.testing.assert_close(y.double(), expected, rtol=1e-6, atol=1e-6)
    slopes = torch.autograd.grad(y.sum(), x)[0].double(), torch.autograd.grad(expected.sum(), wide)[0]
    torch.testing.assert_close(*slopes, rtol=2e-6, atol=2e-6)


def test_bfloat16_results_round_as_torch_does():
    torch.manual_seed(0)
    x = torch.cat([torch.randn(500, 1), torch.tensor([[torch.inf], [torch.nan], [3e38]])]).bfloat16()
    weight = torch.randn(37, 1).bfloat16()
    expected = (x.float() * weight.float().T).bfloat16()
    torch.testing.assert_close(linear(x, weight, backend="cpu"), expected, rtol=0, atol=0, equal_nan=True)


def at_the_edge(tensor):
    """A copy whose last byte is the last that may be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(flat.data_ptr() + tensor.nbytes), mmap.PAGESIZE, 0) == 0
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach()).requires_grad_()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_nothing_is_read_past_the_end(dtype, transposed):
    for shape in [(2, 7, 13), (3, 65, 33), (3, 64, 63), (3, 63, 64), (81, 65, 33), (81, 64, 63), (81, 96, 32)]:
        arguments = problem(*shape, 1, 1, dtype, bias=True, transposed=transposed)
        assert_matches_oracle(arguments | {name: at_the_edge(arguments[name]) for name in DIFFERENTIABLE})


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "d", "n", "experts", "k"), [(131_073, 2048, 16, 4, 8), (3, 2048, 2048, 257, 1)])
def test_no_32_bit_overflow(tokens, d, n, experts, k):
    last = problem(tokens, d, n, 1, k, torch.bfloat16)
    weights = {name: torch.empty(experts, *last[name].shape[1:], dtype=torch.bfloat16) for name in ("w_up", "w_down")}
    for name, weight in weights.items():
        weight[-1] = last[name].detach()[0]
        weight.requires_grad_()
    actual = results(expert_ffn, last | weights | {"expert_ids": last["expert_ids"] + experts - 1}, backend="cpu")
    tail = {name: last[name][-3:] for name in ("x", "expert_ids", "gates")}
    assert_near(actual["y"][-3:], expert_ffn(**last | tail, backend="reference"), torch.bfloat16)
    for name, expected in results(expert_ffn, last, backend="cpu").items():
        assert torch.equal(actual[name][-1], expected[-1]), name
