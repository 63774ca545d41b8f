"""The keys that each block of queries sees."""

import itertools

import torch
from cases import random_case, seeds
from hypothesis import given, settings

from pymask._attention import kv_ranges
from pymask._backends import native


@settings(max_examples=settings().max_examples // 2)
@given(seeds)
def test_the_table_is_true_to_the_dense_mask(backend, rng):
    case, rows, gap = (
        random_case(rng, longest=200, shortest=1),
        rng.choice([5, 16, 64]),
        rng.choice([1, 5, 70]),
    )
    request = case.request(backend)
    table, dense = (
        kv_ranges.with_every_range(kv_ranges.find(request, rows, gap), request, rows, gap),
        case.dense(backend="python"),
    )
    for records, plane in zip(table.flatten(0, 1).tolist(), dense.flatten(0, 1), strict=True):
        for (cells, common, core_end, is_triangle, count, keys, *bounds), seen in zip(
            records, plane.split(rows), strict=True
        ):
            ranges = [
                range(*pair) for pair in zip(bounds[::2], bounds[1::2], strict=True) if pair[0] < pair[1]
            ]
            used = seen.any(0).nonzero()[:, 0].tolist()
            assert set(used) <= set(itertools.chain(*ranges))
            assert seen[:, common:core_end].all()
            assert cells <= seen.sum()
            assert count > len(ranges) or keys == sum(map(len, ranges))
            if request.backend is native:
                assert cells == seen.sum()
                assert all(span[0] in used and span[-1] in used for span in ranges)
                hull = seen[:, used[0] : used[-1] + 1] if used else seen
                steps = torch.ones_like(hull).tril(hull.shape[1] - len(hull))
                assert is_triangle == (hull.any() and torch.equal(hull, steps))
