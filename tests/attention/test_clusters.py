"""Plans that gather the keys of rows which see nearly the same ones."""

import math

import pytest
import torch
from attention_cases import assert_same_with_gradients, recorded_calls, reference, scores_in, tiny_tiles
from cases import random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._attention import biases, clusters, plan, planner
from pymask._attention.slicing import gather
from pymask._backends.binding import GeometryArgs, bind


@given(seeds)
def test_clusters_hold_each_seen_cell_once_and_no_other(rng):
    case = random_case(rng, longest=200, shortest=1)
    dense, request = case.dense(backend="python", batch_size=case.batch), case.request()
    if request.backend.__name__.endswith("opaque"):
        return
    with tiny_tiles(rng):
        costs = planner.CPU_COSTS
    planned = clusters.plan(request, case.batch, case.heads, 8, plan.FLASH, costs, cells=0, to_beat=math.inf)
    places = [torch.arange(length).view(1, 1, -1) for length in dense.shape[2:]]
    visits = torch.zeros(dense.shape, dtype=torch.int64)
    for sample, head, _, batches in planned:
        for rows, blocks in batches:
            for keys, _, bits in blocks:
                of_rows, of_keys = gather(places[0], rows).mT, gather(places[1], keys)
                seen = (
                    True
                    if bits is None
                    else biases.bias_from_bits(bits, of_keys.shape[2], torch.float32)[:, 0] == 0
                )
                visits[sample, head or 0].index_put_(
                    (of_rows, of_keys), torch.as_tensor(seen).long(), accumulate=True
                )
    assert torch.equal(visits, dense.long())


def paged():
    """Decodes of 40 sequences and a prefill of 30 tokens, over shuffled pages with unused slots."""
    ends = torch.tensor([0, *torch.randint(40, 100, (41,))]).cumsum(0)
    slots = torch.cat([torch.arange(ends[-1]), torch.full((4096 - ends[-1],), -1)]).view(-1, 16)
    queries = torch.cat([ends[1:-1] - 1, torch.arange(ends[-1] - 30, ends[-1])])
    geometry = {"q_indices": queries, "kv_indices": slots[torch.randperm(256)].flatten()}
    return pm.causal() & pm.documents(cu_seqlens=ends), 70, 4096, geometry


SCATTERED = {
    "paged": paged,
    "dilated": lambda: (pm.dilated(64), 1024, 1024, {}),
    "causal and dilated": lambda: (pm.causal() & pm.dilated(32), 1000, 1000, {}),
    "blocks by head": lambda: (pm.selected(torch.randint(64, (2, 2, 64, 3)), block_size=16), 1024, 1024, {}),
    "neighbourhood": lambda: (pm.neighborhood((16, 64), 5), 1024, 1024, {}),
}


@pytest.mark.parametrize("name", SCATTERED)
def test_scattered_keys_cost_few_scores_in_few_calls(name):
    mask, q_len, kv_len, geometry = SCATTERED[name]()
    seen = mask.to_dense(q_len, kv_len, batch_size=2, **geometry)
    query, *clean = (
        torch.randn(2, n, heads, 128).transpose(1, 2).requires_grad_()
        for n, heads in ((q_len, 4), (kv_len, 2), (kv_len, 2))
    )
    poison = torch.where(seen.any(2)[..., None], 0, torch.nan)
    with recorded_calls() as calls:
        actual = pm.attention(query, *(each + poison for each in clean), mask, enable_gqa=True, **geometry)
    assert scores_in(calls) < 5 * seen.sum()
    assert len(calls) < 30
    assert_same_with_gradients(actual, reference(query, *clean, seen), [query, *clean], 1e-4)


def test_tokens_at_regular_steps_are_not_copied():
    request = bind(pm.dilated(64)._formula, GeometryArgs(1024))
    (planned,) = clusters.plan(request, 1, 1, 8, plan.FLASH, planner.CPU_COSTS, cells=0, to_beat=math.inf)
    tokens = plan.Strided(range(64), range(0, 1024, 64))
    assert planned.batches == [plan.Batch(tokens, [plan.ClusterBlock(tokens, plan.FULL)])]


def test_clusters_that_would_outgrow_the_inputs_are_given_up(monkeypatch):
    request = bind(pm.from_dense(torch.rand(300, 300) < 0.1)._formula, GeometryArgs(300))
    arguments = request, 1, 1, 8, plan.FLASH, planner.CPU_COSTS
    assert clusters.plan(*arguments, cells=0, to_beat=math.inf)
    monkeypatch.setattr(clusters, "_MIN_RECORDS", 0)
    assert clusters.plan(*arguments, cells=0, to_beat=math.inf) is None


def test_a_plan_from_inference_mode_serves_a_second_derivative():
    x, mask = torch.randn(1, 8, 512, 64, requires_grad=True), pm.dilated(37) & pm.causal()
    with torch.inference_mode():
        pm.attention(x, x, x, mask)

    def second(output):
        (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    expected = second(reference(x, x, x, mask.to_dense(512))[0])
    torch.testing.assert_close(second(pm.attention(x, x, x, mask)), expected, atol=1e-2, rtol=1e-3)
