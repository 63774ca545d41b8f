"""to_intervals, and count and to_mha beside it."""

import itertools

import pytest
import torch
from cases import random_case, rows_of, seeds
from hypothesis import given

import pymask as pm


def runs_of(row):
    edges = [j for j, (before, own) in enumerate(itertools.pairwise([False, *row, False])) if before != own]
    return list(zip(edges[::2], edges[1::2], strict=True))


def assert_rows_match(mask, geometry, backend):
    dense = mask.to_dense(**geometry, backend="python")
    counts, (start, end) = (output(**geometry, backend=backend) for output in (mask.count, mask.to_intervals))
    assert counts.dtype is torch.int64
    assert torch.equal(counts, dense.sum(-1))
    runs = [runs_of(row) for row in dense.flatten(0, 2).tolist()]
    most, columns = max([1, *map(len, runs)]), dense.shape[3]
    expected = torch.tensor(
        [own + [(columns, columns)] * (most - len(own)) for own in runs], dtype=torch.int32
    )
    assert start.is_contiguous() and end.is_contiguous()
    assert torch.equal(torch.stack([start, end], -1).cpu(), expected.reshape(*dense.shape[:3], most, 2))


@given(seeds)
def test_counts_and_intervals_of_any_formula(kernel_device, rng):
    case = random_case(rng, kernel_device, rng.choice([20, 70, 200]))
    assert_rows_match(case.mask, case.geometry, rng.choice(["native"] * 4 + ["python"]))


@pytest.mark.parametrize(
    "mask", [pm.sliding_window(4300, sinks=3), pm.causal() & pm.dilated(700), pm.causal()], ids=repr
)
def test_rows_of_many_tiles(kernel_device, mask):
    valid = torch.arange(9000, device=kernel_device) % 4100 != 4095
    assert_rows_match(mask & pm.padding(valid), {"q_len": 35, "kv_len": 9000}, "native")


def test_a_million_tokens():
    """The dense mask would take a terabyte."""
    mask, rows = pm.sliding_window(1000, sinks=4), torch.arange(2**20)
    assert torch.equal(mask.count(2**20).flatten(), (rows + 1).clamp(max=1004))
    start, end = mask.to_intervals(2**20)
    assert (start[0, 0, 0].tolist(), end[0, 0, 0].tolist()) == ([0, 2**20], [1, 2**20])
    assert (start[0, 0, -1].tolist(), end[0, 0, -1].tolist()) == ([0, 2**20 - 1000], [4, 2**20])


def test_count_compiles_and_intervals_say_why_they_do_not(fresh_dynamo):
    def build(valid):
        return (pm.sliding_window(3) & pm.padding(valid)).count(valid.shape[1])

    valid = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 0, 1, 1]])
    assert torch.compile(build, fullgraph=True, dynamic=True, backend="aot_eager")(valid).tolist() == [
        [[0, 1, 2, 3, 3]],
        [[1, 2, 2, 2, 2]],
    ]
    with pytest.raises(RuntimeError, match="cannot be traced"):
        pm.causal().to_intervals(3, device="meta")


def test_mha_has_its_own_polarity_and_no_empty_row(backend):
    padded = pm.causal() & pm.padding([[0, 1, 1], [1, 1, 1]])
    assert rows_of(~padded.to_mha(3, num_heads=1, backend=backend)[None]) == "111 010 011 100 110 111"
    assert pm.causal().to_mha(2, num_heads=4, batch_size=3, backend=backend).tolist() == [
        [False, True],
        [False, False],
    ]


@pytest.mark.parametrize("by_head", [False, True])
def test_mha_gives_each_sample_and_head_its_own_mask(by_head):
    pattern = pm.per_head([pm.causal(), pm.sliding_window(2)]) if by_head else pm.causal()
    layer, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, 5, 8)
    for mask in (pattern & pm.padding(torch.arange(5) >= torch.arange(3)[:, None]), pattern):
        output, weights = layer(
            x, x, x, attn_mask=mask.to_mha(5, num_heads=2, batch_size=3), average_attn_weights=False
        )
        assert output.isfinite().all()
        assert torch.equal(weights > 0, mask.to_dense(5, unmask_empty_rows=True).expand(3, 2, 5, 5))


@given(rng=seeds)
def test_max_runs_fixes_the_size(rng, device, backend):
    case = random_case(rng, device, longest=20)
    least = case.mask.to_intervals(**case.geometry)
    most, spare = least.start.shape[3], rng.randint(0, 2)
    fixed = case.mask.to_intervals(**case.geometry, max_runs=most + spare, backend=backend)
    for actual, expected in zip(fixed, least, strict=True):
        assert torch.equal(
            actual, torch.nn.functional.pad(expected, (0, spare), value=case.geometry["kv_len"])
        )
    pm.testing.assert_same_mask(fixed, case.mask, **case.geometry)
    if most > 1 and device.type == "cpu":
        with pytest.raises(ValueError, match="max_runs must be at least"):
            case.mask.to_intervals(**case.geometry, max_runs=most - 1, backend=backend)
