"""Bad input gets an error that names the argument."""

import pytest
import torch

import moiety
from moiety import Activation, PerExpert, expert_ffn
from tests.kernels.problems import problem

zeros = torch.zeros
FAULTS = [
    ("x", zeros(2, 5, 8)),
    ("x", zeros(5, 8, dtype=torch.long)),
    ("x", [[0.0] * 8] * 5),
    ("x", zeros(5, 8).to_sparse()),
    ("expert_ids", zeros(5, 2)),
    ("expert_ids", zeros(4, 2, dtype=torch.long)),
    ("expert_ids", zeros(5, dtype=torch.long)),
    ("expert_ids", torch.full((5, 2), 4)),
    ("expert_ids", torch.full((5, 2), -1)),
    ("expert_ids", torch.full((5, 2), 2**32)),
    ("gates", zeros(5, 3)),
    ("gates", zeros(5, 2, device="meta")),
    ("gates", None),
    ("w_up", zeros(3, 12, 9)),
    ("w_up", zeros(3, 11, 8)),
    ("w_up", zeros(12, 8)),
    ("w_up", zeros(0, 12, 8)),
    ("w_up", zeros(3, 12, 8, dtype=torch.bfloat16)),
    ("w_up", PerExpert([])),
    ("w_up", PerExpert([zeros(12, 8), zeros(12, 8), zeros(12, 4)])),
    ("w_up", PerExpert([zeros(12, 8), zeros(12, 8), zeros(8, 12).T])),
    ("w_down", zeros(3, 6, 8)),
    ("w_down", zeros(2, 8, 6)),
    ("w_down", zeros(3, 8, 6, device="meta")),
    ("b_up", zeros(3, 6)),
    ("b_down", zeros(8)),
    ("activation", "swish"),
    ("activation", torch.relu),
    ("backend", "cuda"),
    ("max_assignments", -1),
    ("max_assignments", 3),
]


@pytest.mark.parametrize("backend_name", ["auto", "reference"])
@pytest.mark.parametrize(("name", "value"), FAULTS, ids=[name for name, _ in FAULTS])
def test_expert_ffn(name, value, backend_name):
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        expert_ffn(**problem(5, 8, 6, 3, 2) | {"backend": backend_name, name: value})


def test_cpu_back_end_refuses_float64():
    with pytest.raises(ValueError, match="float64"):
        expert_ffn(**problem(5, 8, 6, 3, 2, torch.float64), backend="cpu")


def test_traced_graph_on_another_width():
    x, *others = (value.detach() for value in list(problem(5, 8, 6, 3, 2).values())[:5])
    for operator, arguments in [
        (
            torch.ops.moiety.expert_ffn,
            (*others[:2], [others[2]], [others[3]], None, None, Activation().key, 10, "auto", False),
        ),
        (torch.ops.moiety.grouped_linear, ([others[2][0]], None, None, "auto")),
    ]:
        operator(x, *arguments)
        with pytest.raises(ValueError, match="must have shape"):
            operator(zeros(5, 9), *arguments)


@pytest.mark.parametrize("first", [0, 1])
def test_freed_weight(first):
    arguments = problem(5, 8, 6, 3, 2) | {"w_up": zeros(4, 12, 8)[first : first + 3]}
    arguments["w_up"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        expert_ffn(**arguments, backend="cpu")


@pytest.mark.parametrize("offsets", [[0, 9, 9], [0, 3, 2], [1, 2, 4], [0, -1, 4], [0, 4]])
def test_grouping_made_by_hand(offsets):
    grouping = moiety.group_by_expert(zeros(4, 1, dtype=torch.long), 2)._replace(offsets=torch.tensor(offsets))
    with pytest.raises(ValueError, match="grouping"):
        moiety.grouped_linear(zeros(4, 8), zeros(2, 3, 8), grouping)


def test_rows_that_were_not_gathered():
    with pytest.raises(ValueError, match=r"^rows"):
        moiety.grouped_linear(zeros(4, 8), zeros(2, 3, 8), moiety.group_by_expert(zeros(4, 2, dtype=torch.long), 2))


@pytest.mark.parametrize(
    "settings",
    [{"function": "tanh"}, {"limit": 0}, {"interleaved": True, "gated": False}, {"slope": 2, "function": "gelu"}],
    ids=str,
)
def test_activation(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Activation(**settings)


def test_activation_from_numpy_and_tensor_numbers():
    arguments = problem(5, 8, 6, 3, 2, activation=Activation(limit=0.5, slope=2))
    other = Activation(limit=torch.tensor(0.5), slope=torch.tensor(2).numpy()[()])
    assert torch.equal(expert_ffn(**arguments | {"activation": other}), expert_ffn(**arguments))
