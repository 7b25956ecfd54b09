"""Threads, forks and caches, each in a process of its own: the faults looked for here are crashes and hangs."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, torch
from moiety import expert_ffn
from tests.kernels.problems import assert_matches_oracle, problem, results
torch.set_num_threads(2)
arguments = problem(64, 256, 128, 4, 2)
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_first_calls_from_many_threads(layer):
    script = """
from concurrent.futures import ThreadPoolExecutor
runs = list(ThreadPoolExecutor(6).map(lambda _: results(expert_ffn, arguments), range(60)))
assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in run)
assert torch.get_num_threads() == 2
import numba.np.ufunc.parallel
assert not numba.np.ufunc.parallel._is_initialized  # so no layer can matter
"""
    run(script, NUMBA_THREADING_LAYER=layer)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child():
    run("""
import signal
torch.set_grad_enabled(False)
expected = expert_ffn(**arguments).tolist()
if os.fork() == 0:
    signal.alarm(600)
    os._exit(expert_ffn(**arguments).tolist() != expected)
assert os.wait()[1] == 0
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_data_loader_in_deterministic_mode():
    run("""
torch.use_deterministic_algorithms(True)
expert_ffn(**arguments)
assert len(list(torch.utils.data.DataLoader(range(3), num_workers=1, timeout=600))) == 3
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs timers")
def test_interrupts_without_openmp():
    run("""
import signal
from moiety.kernels.cpu import threads
threads._parallel = 0
torch.set_grad_enabled(False)
arguments = problem(2000, 512, 256, 4, 2)
expected = expert_ffn(**arguments)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(1, 30):
    try:
        signal.setitimer(signal.ITIMER_REAL, attempt / 1000)
        for _ in range(1000):
            expert_ffn(**arguments)
        raise SystemExit("the interrupt was swallowed")
    except KeyboardInterrupt:
        assert torch.equal(expert_ffn(**arguments), expected)
""")


def test_compiles_once_with_a_notice(tmp_path):
    folders = {"NUMBA_CACHE_DIR": str(tmp_path), "MOIETY_CACHE": str(tmp_path)}
    assert run("expert_ffn(**arguments)", **folders).count("compiling") == 1
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert run("assert_matches_oracle(arguments)", **folders) == ""
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}


def test_nowhere_to_write():
    nowhere = os.path.join(os.devnull, "cache")
    only_there = "UserProvidedCacheLocator"
    script = "assert_matches_oracle(arguments)"
    assert "compiling" in run(
        script, MOIETY_CACHE=nowhere, NUMBA_CACHE_DIR=nowhere, NUMBA_CACHE_LOCATOR_CLASSES=only_there
    )
