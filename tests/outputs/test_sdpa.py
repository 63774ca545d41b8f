import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, random_case, rows_of, seeds
from hypothesis import given

import pymask as pm

STRUCTURAL = [
    pm.full(),
    pm.causal(),
    *(pm.sliding_window(size, sinks=sinks) for size in (1, 2, 3, 6) for sinks in (0, 1, 2)),
    *(pm.window(left=left, right=right) for left in (0, 1, 3, None) for right in (0, 1, None)),
    *(pm.causal() & pm.chunked(size) for size in (2, 4)),
    *(make(size) for make in (pm.chunked, pm.block_causal, pm.dilated, pm.prefix) for size in (1, 2, 4)),
    pm.causal() | pm.prefix(1),
    ~pm.causal(),
]


def meaning(arguments, q_len, kv_len):
    """The cells that SDPA will see."""
    assert set(arguments) == {"attn_mask", "is_causal"}
    mask = arguments["attn_mask"]
    if mask is None:
        mask = torch.ones(q_len, kv_len, dtype=torch.bool)
        return mask.tril() if arguments["is_causal"] else mask
    assert arguments["is_causal"] is False
    return (mask if mask.dtype is torch.bool else mask == 0).cpu()


@pytest.mark.parametrize("mask", STRUCTURAL, ids=repr)
def test_every_small_size_attends_like_the_dense_mask(mask):
    for q_len, kv_len, q_offset, kv_offset in itertools.product(
        range(1, 6), range(1, 6), (None, 0, 1, 4), (0, 2, -2)
    ):
        geometry = {"q_len": q_len, "kv_len": kv_len, "q_offset": q_offset, "kv_offset": kv_offset}
        dense, arguments = mask.to_dense(**geometry, backend="python"), mask.to_sdpa(**geometry)
        query, (key, value) = torch.randn(1, 2, q_len, 4), torch.randn(2, 1, 2, kv_len, 4)
        difference = F.scaled_dot_product_attention(query, key, value, **arguments) - (
            F.scaled_dot_product_attention(query, key, value, dense)
        )
        assert difference.abs().max() < 1e-5, geometry
        needs_no_tensor = dense.all() or torch.equal(dense, torch.ones_like(dense).tril())
        if needs_no_tensor and q_len == kv_len and q_offset is None and kv_offset >= 0:
            assert arguments["attn_mask"] is None, geometry
        if dense.all() and kv_offset >= 0:
            assert arguments == {"attn_mask": None, "is_causal": False}, geometry


@given(seeds)
def test_any_formula_keeps_its_meaning(device, rng):
    for _ in range(5):
        case = random_case(rng, device, longest=rng.choice([3, 6, 20]))
        arguments = case.mask.to_sdpa(
            **case.geometry, dtype=rng.choice(DTYPES), allow_sync=rng.random() < 0.5
        )
        expected = case.expected()
        assert torch.equal(meaning(arguments, *expected.shape[2:]).expand_as(expected), expected)


@pytest.mark.parametrize(
    ("mask", "sizes", "geometry", "rows"),
    [
        (pm.sliding_window(2), (4,), {}, "1000 1100 0110 0011"),
        (pm.sliding_window(2), (1, 5), {}, "00011"),
        (pm.causal(), (2, 5), {}, "11110 11111"),
        (pm.causal(), (1, 5), {"q_offset": 2}, "11100"),
        (pm.padding([1, 0, 1]), (2, 3), {}, "101"),
    ],
)
def test_a_tensor_is_kept_where_it_hides_something(mask, sizes, geometry, rows):
    assert rows_of(mask.to_sdpa(*sizes, **geometry)["attn_mask"]) == rows


def test_padding_of_all_ones_is_dropped_where_reading_it_is_free(device, backend):
    ones = torch.ones(2, 4, dtype=torch.int64, device=device)
    for padding in (pm.padding(ones), pm.padding(ones.float()), pm.padding(lengths=ones.sum(1))):
        mask = pm.causal() & padding
        assert (mask.to_sdpa(4, backend=backend)["attn_mask"] is None) == (device.type == "cpu")
        assert mask.to_sdpa(4, allow_sync=True, backend=backend) == {"attn_mask": None, "is_causal": True}
        assert mask.to_sdpa(4, 9, q_offset=0, allow_sync=True) == {"attn_mask": None, "is_causal": True}
        assert padding.to_sdpa(3, 4, allow_sync=True) == {"attn_mask": None, "is_causal": False}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_float_mask_holds_minus_infinity_in_aligned_rows(dtype, backend):
    mask = (pm.sliding_window(2) & pm.padding([[1] * 5] * 2)).to_sdpa(3, 5, dtype=dtype, backend=backend)[
        "attn_mask"
    ]
    assert (mask.shape, mask.dtype) == ((2, 1, 3, 5), dtype)
    assert [stride % 8 for stride in mask.stride()] == [0, 0, 0, 1]
    assert mask.unique().tolist() == [-math.inf, 0]
