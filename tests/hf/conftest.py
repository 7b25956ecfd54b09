import pytest

from moiety.hf import dense


@pytest.fixture
def dense_kernels_at_any_size(monkeypatch):
    """A tiny model's linear layers would otherwise all stay with torch."""
    for name in ("_MIN_OUTPUTS", "_MIN_WORK", "_MIN_WORK_IN_TRAINING"):
        monkeypatch.setattr(dense, name, 0)
