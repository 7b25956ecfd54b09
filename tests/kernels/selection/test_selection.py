"""The compiled loops and the plain definitions, each against a direct statement of the rule."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moiety.kernels import selection
from moiety.kernels.selection import operators, plain

quick = settings(max_examples=60, derandomize=True, deadline=None)
both = pytest.mark.parametrize("module", [selection, plain], ids=["loops", "plain"])
AWKWARD = torch.tensor([0.0, -0.0, 1, -1, 0.5, 1e-45, -1e-45, 3e38, torch.inf, -torch.inf, torch.nan])


def awkward_values(rows, width, seed):
    torch.manual_seed(seed)
    special = AWKWARD[torch.randint(len(AWKWARD), (width, rows))]
    return torch.where(torch.rand(width, rows) < 0.6, special, torch.randn(width, rows)).T


def ranked(row):
    return sorted(range(len(row)), key=lambda i: math.inf if math.isnan(row[i]) else -row[i])


@both
@quick
@given(st.integers(0, 5), st.integers(1, 70), st.integers(0, 72), st.integers(0, 999))
def test_ranking_puts_nan_last_and_ties_to_the_left(module, rows, width, count, seed):
    values = awkward_values(rows, width, seed)
    best = [ranked(row)[:count] for row in values.tolist()]
    assert module.top_k(values, min(count, width)).tolist() == best
    assert module.best_in_rows(values, torch.tensor(count)).tolist() == [[i in b for i in range(width)] for b in best]


@both
@quick
@given(st.integers(0, 30), st.integers(1, 7), st.integers(1, 7), st.booleans(), st.integers(0, 999))
def test_admit_fills_token_by_token(module, T, E, k, reroute, seed):
    preferences = awkward_values(T, E, seed)
    ids = (torch.rand(T, E) + torch.linspace(0, 1, E)).argsort(descending=True)[:, :k]
    ids = ids.masked_fill(torch.rand(ids.shape) < 0.1, E)
    room = torch.randint(T // 2 + 2, (E,))
    left, expected = [*room.tolist(), math.inf], []
    for own, row in zip(ids.tolist(), preferences.tolist(), strict=True):
        spare = [e for e in ranked(row) if reroute and row[e] > -math.inf and left[e] and e not in own]
        expected.append([e if left[e] else spare.pop(0) if spare else E for e in own])
        for expert in expected[-1]:
            left[expert] -= 1
    assert module.admit(ids, room, preferences if reroute else None).tolist() == expected


@both
def test_tally_ignores_indices_outside(module):
    totals = torch.tensor([5, 0, 0])
    module.tally(totals, torch.tensor([[0, 2, 3], [2, -1, 99]]).T)
    assert totals.tolist() == [6, 0, 2]


@both
@pytest.mark.parametrize("T", [0, 1, 4, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_projection_is_float32_whatever_comes_in(module, T, dtype):
    torch.manual_seed(0)
    x, weight = (torch.randn(67, rows).to(dtype).T.requires_grad_() for rows in (T, 5))
    logits, exact, dy = module.project(x, weight, 0.0), x.double() @ weight.double().T, torch.randn(T, 5)
    torch.testing.assert_close(logits, exact.float())
    actual, expected = torch.autograd.grad(logits, (x, weight), dy), torch.autograd.grad(exact, (x, weight), dy)
    torch.testing.assert_close(actual, expected, **({"atol": 1e-5, "rtol": 1e-5} if dtype == torch.float64 else {}))


@both
def test_jitter_is_uniform_and_independent_and_the_gradients_see_the_same_draw(module):
    torch.manual_seed(0)
    x, weight = torch.ones(2000, 16, requires_grad=True), torch.eye(16, requires_grad=True)
    noise = module.project(x, weight, 0.5)
    noise.sum().backward()
    torch.testing.assert_close((x.grad, weight.grad[0]), (noise, noise.sum(0)))
    assert noise.min() >= 0.5 and noise.max() <= 1.5
    assert (noise.detach().histc(10, 0.5, 1.5) - 3200).abs().max() < 220  # four standard deviations
    draws = torch.cat([noise, module.project(x, weight, 0.5)], 1)
    assert (torch.corrcoef(draws.T) - torch.eye(32)).abs().max() < 0.1


def test_operators_describe_themselves_correctly():
    x, weight, values = torch.randn(6, 5, requires_grad=True), torch.randn(3, 5, requires_grad=True), torch.randn(6, 3)
    ids, checks = selection.top_k(values, 2), ("test_schema", "test_faketensor", "test_autograd_registration")
    for operator, arguments in [
        (operators._project_operator, (x, weight, torch.tensor(1), 0.1)),
        (operators._top_k_operator, (values, 2)),
        (operators._best_in_rows_operator, (values.T, torch.tensor(2))),
        (operators._admit_operator, (ids, torch.tensor([2, 2, 2]), values)),
        (operators._tally_operator, (torch.zeros(3, dtype=torch.int64), ids)),
    ]:
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_threads_share_nothing():
    values = [awkward_values(500, 64, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: selection.top_k(each, 8), values))
    torch.testing.assert_close(results, [plain.top_k(each, 8) for each in values])


def test_nothing_misshapen_reaches_a_loop():
    ids, room = torch.zeros(2, 1, dtype=torch.int64), torch.ones(3, dtype=torch.int64)
    for call in [
        lambda: selection.top_k(torch.zeros(2, 3), 4),
        lambda: selection.top_k(torch.zeros(2, 3).half(), 1),
        lambda: selection.project(torch.zeros(1, 3), torch.zeros(2, 4)),
        lambda: selection.project(torch.zeros(1, 3), torch.zeros(2, 3, device="meta")),
        lambda: selection.admit(ids, room, torch.zeros(2, 2)),
        lambda: selection.tally(room.int(), ids),
    ]:
        with pytest.raises((ValueError, TypeError)):
            call()
