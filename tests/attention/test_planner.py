"""What attention reads and what it skips on the CPU."""

import itertools

import pytest
import torch
from attention_cases import recorded_calls, scores_in, tiny_tiles
from cases import random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._attention import plan, planner
from pymask._backends.binding import GeometryArgs, bind


def calls_of(mask, q_len, kv_len, batch=1, heads=8, **options):
    key = torch.randn(1, 1, kv_len, 64).expand(batch, heads, -1, -1)
    with recorded_calls() as calls:
        pm.attention(key[:, :, :q_len], key, key, mask, **options)
    return calls


@given(seeds)
def test_a_plan_holds_each_seen_cell_once_and_claims_nothing_false(rng):
    case = random_case(rng, longest=90, shortest=1)
    dense = case.dense(backend="python", batch_size=case.batch)
    with tiny_tiles(rng, may_cluster=False):
        planned = planner.plan(case.request(), case.batch, case.heads, 8, rng.choice(list(plan.Kernel)))
    visits = torch.zeros(dense.shape, dtype=torch.int64)
    for *plane, tiles, _ in planned:
        planes = [slice(None) if index is None else slice(index, index + 1) for index in plane]
        assert [row for tile in tiles for row in tile.rows] == list(range(dense.shape[2]))
        for rows, blocks in tiles:
            for keys, kind in blocks:
                cells = (*planes, slice(rows.start, rows.stop), list(itertools.chain(*keys)))
                visits[cells] += 1
                seen = dense[cells]
                assert kind is not plan.FULL or seen.all()
                assert kind is not plan.CAUSAL or torch.equal(seen, torch.ones_like(seen).tril())
    assert visits.max() <= 1
    assert visits[dense].all()


PLACES = torch.arange(2048)


@pytest.mark.parametrize(
    ("mask", "q_len", "expected"),
    [
        (pm.causal(), 2048, (2048, 2048, False, True)),
        (pm.sliding_window(2048) & pm.padding(PLACES >= 0), 2048, (2048, 2048, False, True)),
        (pm.causal(), 1, (1, 2048, False, False)),
        (pm.causal() & pm.padding(PLACES >= 128), 2048, (1920, 1920, False, True)),
        *(
            (pm.causal() & pm.padding(pad <= PLACES), 2048, (2048 - pad, 2048 - pad, False, True))
            for pad in (1, 63, 1000)
        ),
        (pm.padding(PLACES > 5), 2048, (2048, 2042, False, False)),
    ],
)
def test_one_call_without_a_mask(mask, q_len, expected):
    assert calls_of(mask, q_len, 2048) == [(1, 8, *expected)]


@pytest.mark.parametrize("kv_len", [2048, 2**16])
def test_a_decode_step_reads_only_what_it_sees(kv_len):
    def keys_read(mask, **geometry):
        calls = calls_of(mask, 1, kv_len, **geometry)
        assert not any(has_bias for *_, has_bias, _ in calls)
        return scores_in(calls)

    assert keys_read(pm.sliding_window(512)) == 512
    assert keys_read(pm.sliding_window(512, sinks=4)) == 516
    assert keys_read(pm.causal(), q_offset=torch.tensor(60)) == 61
    slots = torch.where(torch.arange(kv_len) < 300, (torch.arange(kv_len) + 7) % 300, -1)
    assert keys_read(pm.causal(), q_offset=299, kv_indices=slots) == 300


def test_a_prefill_does_not_read_the_rest_of_a_static_cache():
    assert calls_of(pm.causal(), 50, 2048, q_offset=0) == [(1, 8, 50, 50, False, True)]


def test_samples_go_apart_only_where_that_pays():
    lengths = torch.tensor([1024, 64, 64, 64])
    assert scores_in(calls_of(pm.padding(lengths=lengths), 1024, 1024, 4)) == 1024 * lengths.sum()
    assert len(calls_of(pm.padding(lengths=torch.randint(1, 65, (512,))), 1, 64, 512)) == 1


def test_each_head_skips_for_itself():
    calls = calls_of(pm.per_head([pm.causal(), *[pm.sliding_window(64)] * 3]), 2048, 2048, heads=4)
    assert sum(heads * scores_in([call]) for call in calls for heads in call[1:2]) < 0.25 * 4 * 2048**2


@pytest.mark.parametrize("kernel", [plan.FLASH, plan.MATH])
def test_blocks_stay_small_at_any_length(kernel):
    def blocks(mask, length):
        planned = planner.plan(bind(mask._formula, GeometryArgs(length)), 1, 1, 64, kernel)
        return [
            (len(rows) * sum(map(len, keys)), kind) for rows, own in planned[0].tiles for keys, kind in own
        ]

    assert sum(cells for cells, _ in blocks(pm.sliding_window(128), 2**19)) < 400 * 2**19
    holes = pm.causal() & pm.padding(torch.arange(2**14) % 50 > 0)
    assert max(cells for cells, kind in blocks(holes, 2**14) if kind is plan.PARTIAL) <= 2**20
