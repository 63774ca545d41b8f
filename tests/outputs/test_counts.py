"""count by prefix sums. test_intervals.py has it by the kernel."""

import functools
import operator

import pytest
import torch
from cases import random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._outputs import counts


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(counts, "_MIN_CELLS_FOR_SUMS", 0)


@given(seeds)
def test_any_formula_thinned_out(device, rng):
    case = random_case(rng, device, shortest=1)
    dilations = [pm.dilated(rng.randint(1, 6)) for _ in range(rng.randint(1, 3))]
    if case.mask._size > 60:
        dilations = []  # they would pass the limit on patterns
    parts = [rng.choice([part, part, ~part]) for part in (case.mask, *dilations)]
    mask = functools.reduce(lambda *pair: rng.choice([operator.and_, operator.or_])(*pair), parts)
    for each in (case.mask, mask):
        expected = each.to_dense(**case.geometry, backend="python").sum(3)
        assert torch.equal(each.count(**case.geometry), expected)


@pytest.mark.parametrize(
    "pattern",
    [
        pm.causal(),
        pm.causal() & pm.dilated(3),
        pm.sliding_window(40, sinks=4) & pm.dilated(4) & pm.dilated(6),
        pm.causal() & (pm.sliding_window(9) | pm.dilated(7)),
        pm.per_head([pm.dilated(2), pm.chunked(50) & ~pm.dilated(5)]),
        pm.documents(position_ids=torch.arange(300) % 70) & pm.dilated(2),
    ],
    ids=range(6),
)
@pytest.mark.parametrize(
    "geometry", [{}, {"kv_offset": [7, -3]}, {"q_indices": [2**63 - 1, -(2**63), *range(98)]}]
)
def test_the_kernel_never_walks_a_thinned_row(monkeypatch, pattern, geometry):
    mask, real = pattern & pm.padding(torch.rand(2, 300) < 0.8), pm._backends.native.row_runs
    expected = mask.to_dense(100, 290, **geometry, backend="python").sum(3)

    def row_runs(request, slots):
        results = real(request, slots)
        assert results[1].max() <= min(slots, 3)
        return results

    monkeypatch.setattr("pymask._backends.native.row_runs", row_runs)
    assert torch.equal(mask.count(100, 290, **geometry), expected)


def test_a_million_tokens_whose_holes_are_no_queries_either():
    valid = torch.rand(2**20) < 0.9
    mask = pm.causal() & pm.padding(valid) & pm.query_padding(valid)
    assert torch.equal(mask.count(2**20).flatten(), valid.cumsum(0) * valid)


def test_two_million_dilated_tokens():
    rows = torch.arange(2**21)
    assert torch.equal((pm.causal() & pm.dilated(3)).count(2**21).flatten(), rows // 3 + 1)
