"""Two real processes, over Gloo on the loopback interface."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moiety
from tests.balance.test_updates import ForeignBlock
from tests.routing.parts import Stack, any_layer, gradients, loads, transparent_layer

CASES = {
    "micro_batch": ("softmax", [moiety.SwitchLoss(1)], True),
    "running global": ("softmax", [moiety.SwitchLoss(1, "global")], True),
    "sequence": ("sigmoid", [moiety.SwitchLoss(1, "sequence"), moiety.ZLoss(1), moiety.BiasBalance(0.05)], False),
    "quantile": ("softmax", [moiety.QuantileBalance()], False),
    "thresholds": ("causal_expert_choice", [], False),
}


def train(case, rank=0, ranks=1, pieces=1):
    """Two steps on four sequences."""
    name, balance, equal_sequences = CASES[case]
    model = Stack(any_layer(name, balance=balance), reentrant=False if ranks > 1 else None)
    wrapped = DistributedDataParallel(model) if ranks > 1 else model
    for batch in torch.randn(2, 4, 5, 6):
        for x in (batch[:1].expand(4, 5, 6) if equal_sequences else batch).chunk(ranks)[rank].chunk(pieces):
            ((wrapped(x).square().mean() + moiety.balance_loss(wrapped)) / pieces).backward()
        moiety.update_balance(wrapped)
    return gradients(model), model.state_dict(), loads(wrapped, pooled=True)


def uneven(rank, group):
    balance = [moiety.BiasBalance(1), moiety.SwitchLoss(1, "global")]
    layer = copy.deepcopy(moiety.MoE(transparent_layer(2, 1).router, 3, balance=balance, process_group=group))
    layer(torch.eye(2)[[[0, 0, 0, 1], [1, 1, 1, 1]][rank]] * 50)
    loss = moiety.balance_loss(layer).item()
    moiety.update_balance(layer)
    return layer.router.selection_bias.tolist(), loads(layer), loads(layer, pooled=True), loss


def fully_sharded():
    """From the meta device, with one seed on both ranks, and with a residual that is added in place."""
    with torch.device("meta"):
        layer = any_layer("softmax")
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    layer.to_empty(device="cpu").reset_parameters()
    twin, x = any_layer("softmax"), torch.randn(2, 5, 6)
    twin.load_state_dict({name: p.full_tensor() for name, p in layer.named_parameters()}, strict=False)
    for each in (layer, twin):
        y = each(x)
        y += x
        y.square().sum().backward()
    return twin.experts.w_up.detach(), {name: g.full_tensor() for name, g in gradients(layer).items()}, gradients(twin)


def with_a_sharded_bias(rank):
    block = fully_shard(ForeignBlock(), mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    block(torch.eye(2)[[[0, 0, 0, 1], [1, 1, 1, 1]][rank]], None)
    moiety.update_balance(block)
    return block.gate.correction.full_tensor().tolist()


def run_rank(rank, folder):
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    results = {case: train(case, rank, 2, pieces=2) for case in CASES}
    results["uneven"] = uneven(rank, None)
    results["alone"] = uneven(rank, [dist.new_group([each]) for each in range(2)][rank])
    results["sharded"] = fully_sharded()
    results["sharded bias"] = with_a_sharded_bias(rank)
    torch.save(results, f"{folder}/{rank}")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.balance.test_data_parallel", str(folder)]
    processes = [subprocess.Popen([*command, rank], env=environment, cwd=Path(__file__).parents[2]) for rank in "01"]
    assert [process.wait() for process in processes] == [0, 0]
    return [torch.load(folder / rank) for rank in "01"]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_that_accumulate_and_checkpoint_equal_one_pass(ranks, case):
    for results in ranks:
        assert_close(results[case], train(case))


def test_both_ranks_update_from_the_pooled_counts(ranks):
    assert [results["uneven"] for results in ranks] == [
        ([1, -1], [3, 1], [3, 5], pytest.approx(2 * (3 / 8 * 3 / 4 + 5 / 8 / 4))),
        ([1, -1], [0, 4], [3, 5], pytest.approx(2 * 5 / 8)),
    ]


def test_a_process_group_limits_the_pool(ranks):
    assert [results["alone"][:3] for results in ranks] == [([-1, 1], [3, 1], [3, 1]), ([1, -1], [0, 4], [0, 4])]


def test_fsdp_draws_different_experts_and_gives_one_process_s_gradients(ranks):
    weights, sharded, whole = ranks[0]["sharded"]
    assert len(weights.unique(dim=0)) == len(weights)
    assert_close(sharded, whole)


def test_a_bias_that_fsdp_has_sharded_is_updated(ranks):
    assert [results["sharded bias"] for results in ranks] == [[[1, -1]]] * 2


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
