import pytest


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    monkeypatch.setattr("moiety.bench.machine.COLD_BYTES", 1 << 20)
    monkeypatch.setattr("moiety.kernels.cpu.limits._PASSES", 1000)
