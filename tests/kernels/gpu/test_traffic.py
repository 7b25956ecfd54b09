"""The default on a GPU must not cost more than the layer that it replaces."""

import pytest

from moiety.kernels.gpu.grouped_mm import GroupedMM
from tests.kernels.gpu.traffic import costs


@pytest.mark.parametrize("shape", [(32768, 2048, 768, 128, 8), (24576, 1536, 256, 128, 8)], ids=str)
def test_no_more_bytes_moved_or_held_than_by_transformers(shape):
    theirs = costs(*shape)
    for work, ours in costs(*shape, GroupedMM()).items():
        assert 0 < ours.moved <= theirs[work].moved, work
        assert 0 < ours.peak <= theirs[work].peak, work
