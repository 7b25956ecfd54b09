"""An accelerated model in two real processes, over Gloo on the loopback interface."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import moiety
from tests.hf.test_replay import MASK, routers, run
from tests.hf.tiny import TOKENS, tiny_model


def train(rows):
    balance = [moiety.BiasBalance(0.05), moiety.SwitchLoss(1, "sequence")]
    model = moiety.accelerate(tiny_model("deepseek_v3"), balance).train()
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    for _ in range(2):
        (0 * run(wrapped, TOKENS[rows], MASK[rows]).logits.sum() + moiety.balance_loss(wrapped)).backward()
        moiety.update_balance(wrapped)
    (router,), (stats,) = routers(model), moiety.routing_stats(wrapped, pooled=True).values()
    return router.weight.grad, router.e_score_correction_bias, stats.loads


def test_two_ranks_equal_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.hf.test_data_parallel", str(tmp_path)]
    processes = [subprocess.Popen([*command, rank], env=environment, cwd=Path(__file__).parents[2]) for rank in "01"]
    assert [process.wait() for process in processes] == [0, 0]
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), train([0, 1]))


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    torch.save(train([rank]), f"{folder}/{rank}")
    dist.destroy_process_group()
