"""Holds the kernels to budgets of work, counted by running nvcc's PTX. `-s` prints the counts.

An H100 can issue about 75 warp instructions in the time that its memory takes a warp's 16-byte stores.
"""

import functools
import math

import pytest
import torch
from usual_masks import MASKS, document_ids, left_padding, per_head

import pymask as pm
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
    return count_per_store(simulator, mask, shape, dtype)


def count_per_store(simulator, mask, shape, dtype, **geometry):
    out = memory().view(dtype)[: math.prod(shape)].view(shape)
    simulator.reset()
    simulator.use_ptx()
    controls = simulator.controls
    controls.sampled_blocks = SAMPLED_BLOCKS
    mask.to_dense(*shape[2:], **geometry, out=out)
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


def ring(batch, length):
    """The positions in a full ring buffer, whose oldest key lies at another slot in each sample."""
    return (torch.arange(length) + torch.arange(batch)[:, None] * 397) % length + 10_000


@pytest.mark.parametrize(
    ("describe", "shape", "geometry", "budget"),
    [
        pytest.param(
            lambda: pm.causal() & left_padding(8192, 128), (8192, 1, 128, 128), {}, 75, id="128 keys"
        ),
        pytest.param(lambda: pm.causal() & pm.dilated(3), (8, 1, 4096, 4096), {}, 75, id="dilated"),
        pytest.param(
            lambda: pm.sliding_window(1024),
            (8, 1, 4096, 4096),
            {"q_offset": 10_000, "kv_indices": ring(8, 4096)},
            100,
            id="ring buffer",
        ),
        pytest.param(lambda: pm.causal() & left_padding(256, 4096), (256, 1, 1, 4096), {}, 1200, id="decode"),
    ],
)
def test_instructions_beside_the_usual_masks(ptx_simulator, request, describe, shape, geometry, budget):
    """In bool, which has the most cells for each store. All but the decode step write 128 MiB."""
    count = count_per_store(ptx_simulator, describe(), shape, torch.bool, **geometry)
    print(f"\n{request.node.callspec.id}: {count:.0f}")
    assert 5 < count <= budget


def test_a_block_mask_of_unsorted_ids_costs_about_what_sorted_ones_do(ptx_simulator):
    """This counts all of its kernels."""
    ids, counts = document_ids(1, 16384), []
    for given in (torch.randint(2**62, (int(ids.max()) + 1,))[ids], ids):
        ptx_simulator.reset()
        ptx_simulator.use_ptx()
        (pm.causal() & pm.documents(given)).to_block_mask(16384)
        counts.append(ptx_simulator.controls.weighted_instructions)
    print(f"\nunsorted ids: {counts[0]:.0f}, sorted: {counts[1]:.0f}")
    assert 0 < counts[0] <= 3 * counts[1]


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
