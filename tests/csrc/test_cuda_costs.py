"""Holds the kernels to budgets of work, counted by running nvcc's PTX. `-s` prints the counts.

An H100 can issue about 75 warp instructions in the time that its memory takes a warp's 16-byte stores.
"""

import functools

import pytest
import torch
from usual_masks import MASKS, per_head

from pymask._backends import native

pytestmark = pytest.mark.toolchain

MIB = 2**20
WARP_STORE_BYTES = 32 * 16
SAMPLED_BLOCKS = 128


@functools.cache
def memory():
    return torch.empty(130 * MIB, dtype=torch.uint8)


def instructions_per_store(simulator, describe, dtype, size, is_odd):
    """For about `size` bytes, in rows of 4096 keys at 128 MiB and of 1024 at 8 MiB."""
    length = (4096 if size > 8 * MIB else 1024) + 3 * is_odd
    planes = round(size / length**2 / dtype.itemsize)
    heads = 2 if describe is per_head else 1
    mask, shape = describe(planes // heads, length), (planes // heads, heads, length, length)
    out = memory().view(dtype)[: planes * length**2].view(shape)
    simulator.reset()
    simulator.use_ptx()
    controls = simulator.controls
    controls.sampled_blocks = SAMPLED_BLOCKS
    mask.to_dense(length, dtype=dtype, out=out)
    assert sum(event.startswith("launch") for event in simulator.take_events()) == 1
    scale = controls.blocks / controls.blocks_run * WARP_STORE_BYTES / out.nbytes
    return controls.weighted_instructions * scale


@pytest.mark.parametrize("size", [128 * MIB, 8 * MIB], ids=["128 MiB", "8 MiB"])
@pytest.mark.parametrize("name", MASKS)
def test_instructions_for_each_store(ptx_simulator, name, size):
    describe, large_budget, small_budget = MASKS[name]
    counts = [
        instructions_per_store(ptx_simulator, describe, dtype, size, is_odd)
        for dtype in (torch.bool, torch.bfloat16, torch.float32)
        for is_odd in (False, True)
    ]
    print(f"\n{name}, {size // MIB} MiB:", *(f"{count:.0f}" for count in counts))
    assert 5 < min(counts) <= max(counts) <= (large_budget if size > 8 * MIB else small_budget)


@pytest.mark.parametrize("transposed", [False, True])
def test_block_lists_use_every_byte_that_they_fetch(ptx_simulator, transposed):
    states = torch.randint(1, 4, (1, 256, 512), dtype=torch.uint8)
    native.block_lists(states.transpose(1, 2) if transposed else states, (True, True))
    assert ptx_simulator.controls.loaded_bytes == 32 * ptx_simulator.controls.loaded_sectors > 0


@pytest.mark.parametrize("shape", ["chain", "binary", "star"])
def test_no_warp_walks_a_large_tree_alone(ptx_simulator, shape):
    """One thread that took every node would issue over 100 instructions for each."""
    nodes = torch.arange(5000)
    native.rank_tree({"chain": nodes - 1, "binary": (nodes - 1) // 2, "star": nodes.sign() - 1}[shape])
    per_node = ptx_simulator.controls.longest_warp / len(nodes)
    print(f"\n{shape}: {per_node:.1f} instructions for each node")
    assert 0 < per_node <= 20
