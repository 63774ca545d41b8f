"""Anchors the fallback, which every kernel is then held to."""

import sys

import pytest
import torch
from cases import INT64_MAX, INT64_MIN, random_case, rows_of, seeds
from hypothesis import given

import pymask as pm

PACKED = [0, 1, 2, 0, 1]

LITERALS = [
    (pm.full(), (2, 3), {}, "111 111"),
    (pm.causal(), (3,), {}, "100 110 111"),
    (~pm.causal(), (3,), {}, "011 001 000"),
    (pm.causal(), (5, 2), {}, "00 00 00 10 11"),
    (pm.causal(), (2, 4), {"q_offset": 0}, "1000 1100"),
    (pm.causal(), (1, 5), {"q_offset": torch.tensor(2)}, "11100"),
    (pm.causal(), (2, 4), {"q_indices": [3, 0]}, "1111 1000"),
    (pm.sliding_window(2), (4,), {}, "1000 1100 0110 0011"),
    (pm.sliding_window(1, sinks=2), (4,), {}, "1000 1100 1110 1101"),
    (pm.sliding_window(2), (2, 3), {"kv_offset": 2**40}, "110 011"),
    (pm.sliding_window(1, sinks=1), (4,), {"kv_offset": -2}, "1000 0100 0010 0011"),
    (pm.sliding_window(2).at([0, 1, 2, 3, -1, -1]), (1, 6), {"q_indices": [3]}, "001100"),
    (pm.sliding_window(3), (1, 5), {"q_offset": 5, "kv_indices": [4, 5, 2, 3, -1]}, "11010"),
    (~pm.causal(), (1,), {"q_offset": 3, "kv_indices": [4, -1, 2]}, "100"),
    (
        pm.causal() & pm.documents(cu_seqlens=[0, 2, 4]),
        (2, 4),
        {"q_indices": [0, 3], "kv_indices": [0, 3, 1, 2]},
        "1000 0101",
    ),
    (pm.per_head([pm.sliding_window(1), pm.sliding_window(2)]), (3,), {}, "100 010 001 100 110 011"),
    (~pm.per_head([pm.causal(), pm.full(), pm.causal()]) | pm.prefix(1), (2,), {}, "11 10 10 10 11 10"),
    (pm.sliding_window(sys.maxsize), (3, 2), {}, "00 10 11"),
    (pm.window(left=2, right=0), (4,), {}, "1000 1100 1110 0111"),
    (pm.window(left=0, right=None), (3,), {}, "111 011 001"),
    (pm.window(left=sys.maxsize, right=sys.maxsize).at([INT64_MIN, 0, INT64_MAX]), (3,), {}, "100 011 011"),
    (pm.padding([1, 0, 1]), (2, 3), {}, "101 101"),
    (pm.padding([1, 1]), (2, 4), {"q_offset": 0}, "1100 1100"),
    (pm.padding(lengths=[2]), (1, 3), {}, "110"),
    (
        pm.sliding_window(3) & pm.padding([0, 0, 0, 1, 1, 1]),
        (2, 4),
        {"q_offset": 4, "kv_offset": 2},
        "0110 0111",
    ),
    (pm.documents([7, 3, 7]), (3,), {}, "101 010 101"),
    (pm.documents([INT64_MIN, INT64_MAX, INT64_MIN]), (3,), {}, "101 010 101"),
    (pm.documents(position_ids=[5, 6, 0, 0]), (4,), {}, "1100 1100 0010 0001"),
    (pm.documents(position_ids=[INT64_MAX, INT64_MIN]), (2,), {}, "10 01"),
    (pm.documents(position_ids=torch.tensor([255, 0], dtype=torch.uint8)), (2,), {}, "10 01"),
    (pm.documents(cu_seqlens=[0, 1, 1, 3]), (4,), {}, "1000 0110 0110 0000"),
    (
        pm.causal() & pm.documents(position_ids=PACKED) & pm.padding([1] * 5),
        (5,),
        {},
        "10000 11000 11100 00010 00011",
    ),
    (pm.global_tokens([0, 1, 0, 0]), (4,), {}, "0100 1111 0100 0100"),
    (pm.global_tokens([0, 1, 0, 0]), (2, 5), {"q_offset": 0}, "01000 11111"),
    (pm.groups([-1, -1, 4, 4]), (4,), {}, "0000 0000 0011 0011"),
    (
        (pm.causal() | pm.groups([-1, 0, 0, 0, -1])) & pm.window(left=1, right=None),
        (5,),
        {},
        "10000 11110 01110 00110 00011",
    ),
    (pm.chunked(2), (4, 3), {}, "000 110 110 001"),
    (
        pm.causal() & pm.chunked(2).at([-1, 0, 1, 2, 3]) & pm.padding([0, 1, 1, 1, 1]),
        (5,),
        {},
        "00000 01000 01100 00010 00011",
    ),
    (pm.block_causal(2), (3,), {}, "110 110 111"),
    (pm.causal() | pm.prefix(2), (3,), {}, "110 110 111"),
    (
        (pm.prefix(1) & pm.documents(position_ids=PACKED)).at(PACKED),
        (5,),
        {},
        "10000 10000 10000 00010 00010",
    ),
    (pm.causal().at([1, 0]).at([0, 1]), (2,), {}, "11 01"),
    (pm.padding(lengths=[1]).at([1, 0]), (2,), {}, "10 10"),
    (pm.dilated(2), (2, 4), {}, "1010 0101"),
    (pm.tree([-1, 0, 0, 1], start=1), (6,), {}, "100000 110000 111000 110100 111010 000000"),
    (pm.tree([-1, -1, 1]), (3,), {}, "100 010 011"),
    (pm.tree([-1, -1], start=[2, 1]), (2, 4), {"q_offset": [2, 1]}, "1110 1101 1100 1010"),
    (pm.documents(cu_seqlens=[0, 2, 3, 4, 6], seq_len=3), (3,), {}, "110 110 001 100 011 011"),
    (pm.documents(lengths=[1, 0, 2]), (4,), {}, "1000 0110 0110 0000"),
    (pm.documents([0, 0, 1, 1, 1], query_ids=[0, 0, 1]), (3, 5), {}, "11000 11000 00111"),
    (pm.query_padding([1, 0]), (2, 3), {"q_offset": 7}, "111 000"),
    (pm.neighborhood((5,), 3), (5,), {}, "11100 11100 01110 00111 00111"),
    (pm.neighborhood(4, 2), (5,), {}, "11000 11000 01100 00110 00000"),
    (pm.neighborhood(6, 2, dilation=3), (3, 6), {"q_offset": 0}, "100100 010010 001001"),
    (pm.neighborhood(6, 3, stride=2), (6,), {}, "111000 111000 001110 001110 000111 000111"),
    (pm.neighborhood((2, 3), (2, 1), causal=(True, False)), (4, 6), {}, "001000 100100 010010 001001"),
    (pm.neighborhood(2, 1).at([-1, 0, 0, 1]), (4,), {}, "0000 0110 0110 0001"),
    (pm.key_ranges([[[5, 8], [6, 9]]], [[[7, 9], [6, 3]]]), (2, 4), {"kv_offset": 5}, "1101 0000"),
    (pm.selected([[[2, 2], [-1, 1]]], block_size=(1, 2)), (2, 4), {"kv_offset": 1}, "0001 0110"),
    (pm.from_dense([[True, False]], block_size=2), (2, 3), {"kv_offset": 9}, "110 110"),
    (pm.from_mask_mod(lambda b, h, q, k: q - k == 1), (2, 4), {"q_offset": 2}, "0100 0010"),
    (pm.from_mask_mod(lambda b, h, q, k: q * k == h, num_heads=2), (2,), {}, "11 10 00 01"),
]


@pytest.mark.parametrize(("mask", "sizes", "geometry", "rows"), LITERALS, ids=lambda v: repr(v)[:40])
def test_literal_matrices(mask, sizes, geometry, rows, backend, device):
    assert rows_of(mask.to_dense(*sizes, **geometry, backend=backend, device=device)) == rows


@given(seeds)
def test_fallback_equals_plain_python(device, rng):
    case = random_case(rng, device, longest=20)
    assert torch.equal(case.dense(backend="python", batch_size=case.batch).cpu(), case.expected())


@pytest.mark.parametrize(
    ("dtype", "fill", "hidden"),
    [
        (torch.float16, None, 0xFBFF),
        (torch.bfloat16, None, 0xFF7F),
        (torch.float32, None, 0xFF7FFFFF),
        (torch.float64, None, 0xFFEFFFFFFFFFFFFF),
        (torch.float16, float("-inf"), 0xFC00),
        (torch.bfloat16, -10000, 0xC61C),
        (torch.float32, -0.0, 0x80000000),
    ],
)
def test_float_cells_are_positive_zero_and_fill(dtype, fill, hidden, backend):
    seen_cell, hidden_cell = (
        pm.causal().to_dense(2, dtype=dtype, fill=fill, backend=backend)[0, 0, 0].split(1)
    )
    assert not seen_cell.view(torch.uint8).any()
    assert int.from_bytes(bytes(hidden_cell.view(torch.uint8).tolist()), "little") == hidden


def test_batch_is_one_until_something_varies(backend):
    expanded = pm.causal().to_dense(3, batch_size=4, backend=backend)
    assert (expanded.shape, expanded.stride(0)) == ((4, 1, 3, 3), 0)
    varying = pm.causal().to_dense(1, 3, q_offset=torch.tensor([0, 2]), backend=backend)
    assert varying.is_contiguous()
    assert varying.flatten().tolist() == [True, False, False, True, True, True]


def test_tensors_are_held_by_reference(backend):
    position_ids, parents = torch.tensor([0, 1, 2]), torch.tensor([-1, 0, 1])
    mask = pm.documents(position_ids=position_ids) & pm.tree(parents)
    assert rows_of(mask.to_dense(3, backend=backend)) == "100 110 111"
    position_ids[0], parents[2] = 9, 0
    assert rows_of(mask.to_dense(3, backend=backend)) == "100 010 001"
