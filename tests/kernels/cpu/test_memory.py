import mmap

import pytest
import torch

from moiety.kernels.cpu import memory

MEGABYTE = 1 << 20
pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="blocks are kept only where they can be freed")


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    monkeypatch.setattr(memory, "_blocks", memory._Blocks())
    return memory._blocks


def take(megabytes, **options):
    return memory.allocate((megabytes, MEGABYTE), torch.uint8, **options)


def test_block_is_used_again_only_when_its_last_view_is_gone(blocks):
    view = take(8).fill_(1)[3:].detach()
    start = view.untyped_storage().data_ptr()
    other = take(8).fill_(2)
    assert other.data_ptr() != start and (view == 1).all()
    del view
    assert len(blocks.idle) == 1 and take(8).data_ptr() == start


def test_zeroed_block_is_never_a_used_one():
    take(8).fill_(1)
    assert not take(8, zeroed=True).any()


def test_changing_sizes_do_not_pile_up(blocks):
    for megabytes in range(4, 100, 3):
        take(megabytes)
    assert sum(map(len, blocks.idle)) <= 1.25 * 98 * MEGABYTE


def test_large_result_can_be_saved_and_shared(tmp_path):
    result = take(8).fill_(7)
    torch.save(result, tmp_path / "result.pt")
    assert torch.equal(torch.load(tmp_path / "result.pt"), result)
    assert (result.share_memory_() == 7).all()
