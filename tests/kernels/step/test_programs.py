"""A function is traced on one input and replayed on another, beside torch itself."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import moiety
from moiety.kernels import linear
from moiety.kernels.cpu import threads
from moiety.kernels.quantizer import quantize
from moiety.kernels.step.graph import Untraceable
from moiety.kernels.step.program import Program
from moiety.kernels.step.tracing import Tracer
from tests.kernels.problems import assert_near, problem

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def traced(function, *inputs):
    tracer = Tracer()
    stand_ins = [tracer.own(torch.zeros_like(each)) for each in inputs]
    with tracer.recording():
        outputs = function(*stand_ins)
    program = Program(tracer, stand_ins, outputs)
    program.function = function  # which holds the weights
    return program


def replayed(program, *inputs):
    for target, value in zip(program.inputs, inputs, strict=True):
        target.copy_(value)
    assert program.run()
    return [output.clone() for output in program.outputs]


def exact(x, y, ids):
    """Operators with one right answer in each type."""
    changed = x.clone()
    changed[:, 1:, ::2] *= y[0, 1:, ::2]
    changed[0].zero_()
    return [
        *(x + y, x - y[0], x * y[:, :1], x / y, -x, x.pow(2), x.mT.contiguous(), changed),
        *(x + 0.1, 0.3 - x, x * 0.22, x / 6.0, x * y[0, 0, 0], x + y.float(), x * ids[..., :1], x.float().to(x.dtype)),
        *(x.clamp(-0.5, 0.7), x.clamp(max=0.1), x.maximum(y), x.relu()),
        *(x.where(x > y, 0.5), x.masked_fill(~(x <= 0.1), -torch.inf)),
        *(x.relu() == y.relu(), x != 0, ids + 3, ids * ids > 7, ids.to(x.dtype), (x * 5).long(), ids.int(), x.bool()),
        *(torch.cat([-x[..., 5:], y[..., :5].float()], -1), torch.stack([x, y], -1)),
        *(x.amax(1), x.amax(-1, keepdim=True)),
        *(x.gather(2, ids), x.gather(1, ids.clamp(max=2)), x.scatter(2, ids[..., :1], y)),
        torch.zeros_like(x).scatter_(2, ids, 1.0),
        *(x + torch.arange(x.shape[2]), x * torch.tensor([2.0]).to(x.dtype)),
        *(x[:, :, :1] @ y[:, :1], x.unsqueeze(0).squeeze_(0)),
        *(x.clone().gt_(0), ids.clone().lt_(9), (ids + 2**40).masked_fill(ids > 9, 0.0)),
    ]  # fmt: skip


def rounded(x, y, _):
    """These may differ in the last place."""
    return [
        *(x.sum(-1), x.sum(0, keepdim=True), x.mean(-1), x.softmax(-1), x.softmax(1, dtype=torch.float32)),
        *(x.exp(), x.sigmoid(), (x * 1e4).cos(), (x * 1e4).sin()),
        *((x * x + 1).rsqrt(), (x * x).sqrt(), (x * x + 0.5).log()),
        *(F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), (y * y + 1).reciprocal()),
    ]  # fmt: skip


def drawn(width, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, 2, 3, width, generator=generator).to(dtype)
    return x, y, torch.randint(width, (2, 3, 4), generator=generator)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_operators_equal_torchs(dtype, each_instruction_set):
    inputs = drawn(87, dtype)
    program = traced(lambda *each: exact(*each) + rounded(*each), *inputs)
    assert program.python_calls == 0
    results, expected = replayed(program, *inputs), exact(*inputs)
    assert_close(results[: len(expected)], expected, rtol=0, atol=0)
    assert_close(results[len(expected) :], rounded(*inputs))


def test_the_top_k_is_sorted_and_ties_go_to_the_lower_index():
    x = torch.tensor([[1.0, 3, 3, -2, 5], [0, 0, 0, 0, 0]]).bfloat16()
    values, ids = replayed(traced(lambda x: x.topk(3), x), x)
    assert ids.tolist() == [[4, 1, 2], [0, 1, 2]] and torch.equal(values, x.gather(1, ids))


def test_other_operators_are_torchs_own_between_the_compiled_ones():
    def function(x, y, ids):
        z = (x * 2).tanh_()
        return [(z.double().cumsum(1) + y).float() * 3, *z.sort(), x[0][:, ids[0, 0]] + 1]

    program = traced(function, *drawn(9, torch.float32))
    assert program.python_calls
    for seed in (1, 2):
        inputs = drawn(9, torch.float32, seed)
        assert_close(replayed(program, *inputs), function(*inputs))


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("encoding", [None, "int4"])
def test_products_equal_the_kernels_own(encoding, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_parallel", 0)
    given = {n: v.detach() for n, v in problem(3, 512, 256, 4, 2, bias=True).items() if isinstance(v, torch.Tensor)}
    x, ids, gates, w_up, w_down, b_up, b_down = given.values()
    table, others = torch.randn(700, 512), [torch.randn(size, 512) for size in (640, 130)]
    if encoding:
        w_up, w_down, table, *others = (quantize(weight, encoding) for weight in (w_up, w_down, table, *others))
    router = torch.randn(5, 512).bfloat16()

    def function(x, ids, gates):
        y = moiety.expert_ffn(x + F.embedding(ids[:, 0] * 200, table), ids, gates, w_up, w_down, "swiglu", b_up, b_down)
        first = linear(y, others[0]) * 2
        return y, first, linear(y, table), linear(y, others[1], b_up[0, :130]), F.linear(y, router.float(), b_up[0, :5])

    program = traced(function, x, ids, gates)
    *results, logits = replayed(program, x, ids, gates)
    *expected, expected_logits = function(x, ids, gates)
    assert program.python_calls == 0
    assert_close(results, expected, rtol=0, atol=0)
    assert_near(logits, expected_logits, torch.float32)
    for bad in (-1, 4, 5):  # outside the embedding, or the experts
        program.inputs[1].copy_(ids)[0, int(bad == 5)] = bad
        assert not program.run()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, kept: x * x.sum().item(),
        lambda x, kept: x * x.tolist()[0],
        lambda x, kept: x * float(x.numpy()[0]),
        lambda x, kept: x if x.sum() > 0 else -x,
        lambda x, kept: x[x > 0],
        lambda x, kept: x + torch.rand(3),
        lambda x, kept: kept.add_(1),
        lambda x, kept: kept.unsqueeze_(0),
    ],
)
def test_what_could_not_be_repeated_is_refused_and_changes_nothing(function):
    kept = torch.zeros(3)
    with pytest.raises(Untraceable):
        traced(lambda x: [function(x, kept)], torch.ones(3))
    assert torch.equal(kept, torch.zeros(3))


def test_two_threads_that_trace_leave_no_mode_on():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        traced(lambda x: [first_in.set(), second_in.wait(0.2), x + 1][2:], torch.ones(3))
        first_out.set()

    (thread := threading.Thread(target=first)).start()
    first_in.wait()
    traced(lambda x: [second_in.set(), first_out.wait(5), x + 1][2:], torch.ones(3))
    thread.join()
    assert not is_in_torch_dispatch_mode()
