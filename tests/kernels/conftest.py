from importlib.util import find_spec

import pytest
import torch

from moiety.kernels import backends
from moiety.kernels.cpu import isa

ALL_CPU_SETS = [f"cpu-{instructions.name}" for instructions in isa.runnable()]
# The sets that differ only in their products of bytes are left to the tests of those.
CPU_SETS = [name for name in ALL_CPU_SETS if not name.endswith(("_vnni", "_dot"))]


def select(name, monkeypatch):
    backend, _, instructions = name.partition("-")
    if instructions:
        monkeypatch.setattr(isa, "selected", lambda: isa.INSTRUCTION_SETS[instructions])
    if backend == "amx":  # torch's products, so it runs on any processor
        monkeypatch.setattr(backends, "_cpu", lambda _: backends.AMX)
        return "cpu"
    if backend == "triton" and not find_spec("triton"):
        pytest.skip("needs Triton")
    return backend


@pytest.fixture(params=["reference", *CPU_SETS, "amx", "grouped_mm", "triton"])
def backend(request, monkeypatch):
    """Every back end, and the CPU's once for each instruction set that runs here."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=CPU_SETS)
def each_instruction_set(request, monkeypatch):
    select(request.param, monkeypatch)


@pytest.fixture(params=ALL_CPU_SETS)
def every_instruction_set(request, monkeypatch):
    select(request.param, monkeypatch)


@pytest.fixture
def device(backend):
    return "cuda" if backend in ("grouped_mm", "triton") and torch.cuda.is_available() else "cpu"
