"""to_slices, decoded back to cells by MagiAttention's rules."""

import pytest
import torch
from cases import random_case, seeds
from hypothesis import given

import pymask as pm


@given(rng=seeds)
def test_each_seen_cell_is_in_one_slice(rng, device, backend):
    case = random_case(rng, device, longest=20)
    mask, dense = case.mask.select(heads=slice(1)), case.expected()
    slices = mask.to_slices(**case.geometry, batch_size=case.batch, backend=backend)
    expected = torch.block_diag(*dense[:, 0].long())
    shown = torch.zeros_like(expected)
    for (q0, q1), (k0, k1), kind in zip(*(each.tolist() for each in slices), strict=True):
        for q in range(q0, q1):
            shown[q, k0 + (q - q0) * (kind >> 1) : k1 - (q1 - 1 - q) * (kind & 1)] += 1
    assert torch.equal(shown, expected)
    assert {each.dtype for each in slices} == {torch.int32}
    pm.testing.assert_same_mask(slices, mask, **case.geometry, batch_size=case.batch)


IDS = torch.arange(1024) // 256


@pytest.mark.parametrize(
    ("mask", "count"),
    [
        (pm.causal(), 1),
        (pm.causal() | pm.prefix(100), 2),
        (pm.sliding_window(64, sinks=4), 3),
        (pm.causal() & pm.documents(IDS), 4),
        (pm.shared_prompts([256], [[256] * 3]).mask, 4),
        (pm.sliding_window(64) & pm.documents(IDS), 8),
        (pm.block_causal(2), 512),
        (pm.neighborhood((32, 32), 7), 672),
    ],
)
def test_rows_join(mask, count):
    assert len(mask.to_slices(1024).types) == count


def test_literal_slices():
    slices = pm.sliding_window(3).to_slices(8, batch_size=2)
    assert slices.q_ranges.tolist() == [[0, 3], [3, 8], [8, 11], [11, 16]]
    assert (slices.k_ranges.tolist(), slices.types.tolist()) == (
        [[0, 3], [1, 8], [8, 11], [9, 16]],
        [1, 3, 1, 3],
    )


def test_a_million_tokens():
    assert len((pm.causal() & pm.chunked(4096)).to_slices(2**20).types) == 256


def test_heads_and_tracing_are_refused():
    with pytest.raises(ValueError, match="all heads"):
        pm.per_head([pm.causal(), pm.full()]).to_slices(4)
    with pytest.raises(RuntimeError, match=r"to_slices.*cannot be traced"):
        pm.causal().to_slices(4, device="meta")
