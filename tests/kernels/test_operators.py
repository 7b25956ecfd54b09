"""The operators among torch's other machinery."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import moiety
from moiety import expert_ffn
from tests.kernels.problems import DIFFERENTIABLE, assert_matches_oracle, assert_near, problem, results


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(backend, device, transposed):
    x, ids, gates, w_up, w_down, activation, b_up, b_down = problem(
        5, 16, 8, 3, 2, bias=True, transposed=transposed, empty=True, device=device
    ).values()
    checks = {} if transposed else {"test_utils": ("test_schema", "test_faketensor")}
    ffn = (x, ids, gates, [w_up], [w_down], b_up, b_down, activation.key, 10, backend, True)
    torch.library.opcheck(torch.ops.moiety.expert_ffn.default, ffn, **checks)
    torch.library.opcheck(torch.ops.moiety.group.default, (ids, 3, 10, backend), **checks)
    offsets = moiety.group_by_expert(ids[:, :1], 3).offsets
    torch.library.opcheck(torch.ops.moiety.grouped_linear.default, (x, [w_up], b_up, offsets, backend), **checks)


def test_reference_in_float64():
    assert_matches_oracle(problem(9, 7, 13, 3, 2, torch.float64, "gpt_oss", bias=True, empty=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    arguments = problem(9, 16, 8, 3, 2, torch.bfloat16, bias=True)
    expected = torch.autograd.grad(expert_ffn(**arguments).sum(), [arguments[name] for name in DIFFERENTIABLE])
    checkpoint(expert_ffn, *arguments.values(), use_reentrant=reentrant).sum().backward()
    assert all(map(torch.equal, (arguments[name].grad for name in DIFFERENTIABLE), expected))


def test_compiles_whole_and_routing_causes_no_recompile():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(expert_ffn, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (7, 64, 65, 1000):
        arguments = problem(tokens, 16, 12, 5, 3, bias=True)
        for ids in (arguments["expert_ids"], torch.zeros(tokens, 3, dtype=torch.long)):
            routed = arguments | {"expert_ids": ids}
            actual, expected = results(compiled, routed), results(expert_ffn, routed)
            assert all(torch.equal(actual[name], expected[name]) for name in expected)
    assert counter.frame_count == 1


def test_general_path_compiles_whole_under_autocast():
    def layer(x, expert_ids, gates, w_up, w_down, **_):
        with torch.autocast("cpu", torch.bfloat16):
            grouping = moiety.group_by_expert(expert_ids, 3)
            hidden = moiety.grouped_linear(grouping.gather(x), w_up, grouping).tanh()
            routed = grouping.combine(moiety.grouped_linear(hidden, w_down, grouping), gates)
            return routed + expert_ffn(x, expert_ids, gates, w_up, w_down, "relu2")

    arguments = problem(9, 16, 8, 3, 2, activation="relu2", empty=True)
    actual = results(torch.compile(layer, fullgraph=True, backend="aot_eager"), arguments)
    for name, expected in results(layer, arguments).items():
        assert_near(actual[name], expected, torch.bfloat16, name)


def test_inductor():
    arguments = problem(9, 16, 8, 3, 2, transposed=True)  # it checks the strides that the operators promise
    actual, expected = results(torch.compile(expert_ffn, fullgraph=True), arguments), results(expert_ffn, arguments)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_lazily_negated_weight_and_lazy_zero_gradient():
    arguments = problem(9, 16, 8, 3, 2)
    negated = torch.complex(arguments["w_down"], -arguments["w_down"]).conj().imag
    assert_near(expert_ffn(**arguments | {"w_down": negated}), expert_ffn(**arguments), torch.float32)
    assert not torch.autograd.grad(expert_ffn(**arguments).sgn().sum(), arguments["x"])[0].any()


def test_meta_device():
    assert expert_ffn(**problem(9, 16, 8, 3, 2, device="meta")).shape == (9, 16)


def test_default_device_does_not_reach_the_buffers():
    arguments = problem(9, 16, 8, 3, 2)
    expected = expert_ffn(**arguments)
    with torch.device("meta"), torch.no_grad():
        assert torch.equal(expert_ffn(**arguments), expected)


def test_second_derivative_is_an_error_and_not_a_zero():
    arguments = problem(9, 16, 8, 3, 2)
    (dx,) = torch.autograd.grad(expert_ffn(**arguments).sum(), arguments["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="expert_ffn_backward"):
        dx.sum().backward()


def test_forward_mode_is_an_error_and_not_a_zero():
    arguments = problem(9, 16, 8, 3, 2)
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        arguments["x"] = torch.autograd.forward_ad.make_dual(arguments["x"], torch.ones(9, 16))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            expert_ffn(**arguments)
