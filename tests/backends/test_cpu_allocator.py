"""Large CPU outputs reuse freed memory, and are ordinary tensors all the same."""

import copy
import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import pymask as pm
from pymask._backends import cpu_allocator

SIDE = 3000


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    monkeypatch.setattr(cpu_allocator, "_blocks", blocks := [])
    return blocks


def window(size=100, side=SIDE):
    return pm.sliding_window(size).to_dense(side)


def is_window(mask, size=100):
    return torch.equal(mask[0, 0], torch.ones(mask.shape[2:], dtype=torch.bool).tril().triu(1 - size))


def test_a_freed_output_serves_the_next(blocks):
    pm.full().to_dense(SIDE)
    (block,) = blocks
    mask = window()
    assert (mask.data_ptr(), blocks) == (block.storage.data_ptr(), [block])
    assert is_window(mask)
    assert mask._base is None
    assert mask.untyped_storage().nbytes() == mask.nbytes


@pytest.mark.parametrize(
    "hold",
    [
        *(lambda mask: mask, lambda mask: mask[..., 1:], torch.Tensor.detach, torch.Tensor.numpy),
        *(torch.Tensor.untyped_storage, torch.from_dlpack, torch.utils.dlpack.to_dlpack),
        lambda mask: torch.ones((), requires_grad=True).expand(mask.shape).masked_fill(mask, 0).grad_fn,
    ],
)
def test_memory_is_not_reused_while_anything_holds_it(hold):
    mask = window()
    address, _held = mask.data_ptr(), hold(mask)
    del mask
    assert window().data_ptr() != address


@pytest.mark.parametrize(
    "change", [torch.Tensor.share_memory_, torch.Tensor.numpy, lambda mask: mask.untyped_storage().resize_(0)]
)
def test_a_storage_that_was_changed_is_dropped(blocks, change):
    change(window())
    (old,) = blocks
    assert is_window(window())
    assert old not in blocks


def test_free_blocks_of_other_sizes_do_not_pile_up(blocks):
    for side in range(SIDE, 2 * SIDE, 500):
        window(side=side)
    assert len(blocks) == 1


@pytest.mark.parametrize(("setting", "count"), [("0", 0), ("8", 0), ("25", 2), ("", 5)])
def test_what_is_kept_is_bounded(blocks, monkeypatch, setting, count):
    monkeypatch.setenv("PYMASK_CPU_CACHE_MIB", setting)
    _masks = [window() for _ in range(5)]
    assert [block.size for block in blocks] == [SIDE**2] * count


def test_switching_it_off_frees_what_was_kept(blocks, monkeypatch):
    window()
    monkeypatch.setenv("PYMASK_CPU_CACHE_MIB", "0")
    assert is_window(window())
    assert not blocks
    monkeypatch.setenv("PYMASK_CPU_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="PYMASK_CPU_CACHE_MIB"):
        window()


def saved(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "change",
    [lambda mask: mask.resize_(2, 1, SIDE, SIDE), torch.Tensor.share_memory_, saved, copy.deepcopy],
    ids=["resize_", "share_memory_", "save", "deepcopy"],
)
def test_an_output_survives(change):
    changed = change(window())
    assert is_window(window(7), 7)
    assert is_window(changed)


def overwrite(masks):
    masks.clear()
    torch.set_num_threads(1)
    assert is_window(window(7), 7)


def test_a_forked_child_does_not_write_into_its_parent():
    masks = [window()]
    child = multiprocessing.get_context("fork").Process(target=overwrite, args=(masks,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert is_window(masks[0])


def test_outputs_of_a_data_loader_worker():
    masks = list(DataLoader(range(1, 7), batch_size=None, collate_fn=window, num_workers=1))
    assert all(is_window(mask, size) for size, mask in enumerate(masks, 1))


def test_threads_never_share_a_block():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda size: is_window(window(size), size), range(1, 25)))
