"""balance, merge_attention, selecting and moving a Mask, and DTensors."""

import functools
import math
import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
from cases import random_case, seeds
from hypothesis import given

import pymask as pm


def lognormal_pack(seed, length=131072):
    rng, ends = random.Random(seed), [0]
    while ends[-1] < length:
        ends.append(min(length, ends[-1] + 1 + int(rng.lognormvariate(math.log(2048), 1.5))))
    return pm.causal() & pm.documents(cu_seqlens=ends)


def test_packs_are_balanced_and_need_few_keys():
    shares = []
    for seed in range(10):
        mask = lognormal_pack(seed)
        (positions,) = pm.balance(mask, 131072, ranks=8)
        work = mask.count(131072).flatten()[positions].sum(1).double()
        assert work.max() <= 1.02 * work.mean()
        start, end = (each.flatten()[positions].long() for each in mask.to_intervals(131072))
        edges = (
            torch.zeros(8, 131073)
            .scatter_add(1, start, torch.ones(8, 16384))
            .scatter_add(1, end, -torch.ones(8, 16384))
        )
        shares.append((edges.cumsum(1) > 0).float().mean())
    assert sum(shares) / len(shares) <= 0.6


@pytest.mark.parametrize(
    "mask",
    [
        pm.window(left=256, right=256) | pm.global_tokens(torch.arange(65536) < 512),
        pm.causal() & pm.documents(lengths=[4096] + [64] * 960),
        pm.causal() & pm.query_padding(torch.arange(65536) < 6000),
    ],
    ids=range(3),
)
def test_work_that_lies_in_one_chunk_is_cut_finer(mask):
    work = mask.count(65536).flatten()[pm.balance(mask, 65536, ranks=8)[0]].sum(1).double()
    assert work.max() <= 1.02 * work.mean()


@given(rng=seeds)
def test_it_deals_each_position_once_in_whole_chunks(rng, device):
    ranks, size = rng.randint(1, 5), rng.choice([None, 1, 3])
    share = rng.randint(0, 20) * (size or 1)
    ids = (torch.rand(2, ranks * share, device=device) < 0.1).cumsum(1)
    positions = pm.balance(
        pm.per_head([pm.causal(), pm.sliding_window(3)]) & pm.documents(ids),
        ranks * share,
        ranks,
        chunk_size=size,
    )
    assert (positions.shape, positions.dtype, positions.device) == (
        (2, ranks, share),
        torch.int64,
        ids.device,
    )
    assert positions.flatten(1).sort().values.tolist() == [list(range(ranks * share))] * 2
    assert (positions.diff() > 0).all()
    assert size is None or (positions % size == torch.arange(share, device=device) % size).all()


@given(rng=seeds)
def test_merged_shards_equal_attention_on_all_keys(rng, device):
    length, has_sinks = rng.randint(2, 12), rng.random() < 0.5
    x, sinks = (
        torch.randn(*shape, device=device, requires_grad=True) for shape in ((3, 2, 2, length, 8), (2,))
    )
    mask = pm.sliding_window(3) & pm.padding(torch.rand(2, length, device=device) < 0.5)
    options = {"q_offset": 0, "return_lse": True}
    shards = torch.randperm(length, device=device).chunk(rng.randint(1, 3))
    parts = [pm.attention(x[0], *x[1:, :, :, own], mask, kv_indices=own, **options) for own in shards]
    actual = pm.merge_attention(*zip(*parts, strict=True), sink_logits=sinks if has_sinks else None)
    expected = pm.attention(*x, mask, sink_logits=sinks if has_sinks else None, **options)

    def gradients(output, lse):
        return torch.autograd.grad(output.sin().sum() + lse.exp().sum(), (x, sinks), materialize_grads=True)

    torch.testing.assert_close(
        (actual, gradients(*actual)), (expected, gradients(*expected)), atol=1e-3, rtol=1e-3
    )


def test_a_row_without_keys_may_hold_anything():
    outputs, lses = torch.tensor([math.nan, 2.0]).view(2, 1, 1, 1, 1).half(), torch.tensor([-math.inf, 1.0])
    output, lse = pm.merge_attention(outputs, lses.view(2, 1, 1, 1))
    assert (output.item(), output.dtype, lse.item()) == (2, torch.float16, 1)


@given(rng=seeds)
def test_select_equals_indexing_the_dense_mask(rng, device):
    case = random_case(rng, device, longest=10)
    dense = case.expected()

    def index(size):
        picks = torch.tensor([rng.randrange(-size, size) for _ in range(rng.randint(1, 4))], device=device)
        return rng.choice([None, slice(rng.randrange(size), None), slice(0, None, 2), picks, picks.tolist()])

    samples, heads, geometry = index(case.batch), index(case.heads), dict(case.geometry)

    def taken(tensor, dim, own):
        return (
            tensor
            if own is None
            else tensor[(slice(None),) * dim + (own.cpu() if torch.is_tensor(own) else own,)]
        )

    for name, rank in (("q_offset", 1), ("kv_offset", 1), ("q_indices", 2), ("kv_indices", 2)):
        if torch.is_tensor(given := geometry.get(name)) and given.dim() == rank and len(given) > 1:
            geometry[name] = taken(given, 0, samples)
    expected = taken(taken(dense, 0, samples), 1, heads)
    mask = pickle.loads(pickle.dumps(case.mask.select(samples=samples, heads=heads)))
    assert torch.equal(mask.to_dense(**geometry).cpu().expand_as(expected), expected)


ONE, LSE, TWO = torch.zeros(1, 2, 3, 4), torch.zeros(1, 2, 3), pm.prefix([1, 2])


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: pm.balance(ONE, 8, 2), TypeError, "mask"),
        (lambda: pm.balance(TWO, 9, 2), ValueError, "multiple of ranks"),
        (lambda: pm.balance(TWO, 8, 0), ValueError, "ranks"),
        (lambda: pm.balance(TWO, 8, 2, chunk_size=3), ValueError, "chunk_size"),
        (lambda: pm.merge_attention([], []), ValueError, "number of results"),
        (lambda: pm.merge_attention([ONE], [LSE[0]]), ValueError, "each lse"),
        (lambda: pm.merge_attention([ONE], [None]), TypeError, "lses"),
        (lambda: pm.merge_attention([ONE], [LSE], sink_logits=torch.zeros(3)), ValueError, "sink_logits"),
        (lambda: TWO.select(samples=0), TypeError, "samples"),
        (lambda: TWO.select(samples=torch.tensor([True, False])), TypeError, "samples"),
        (lambda: TWO.select(samples=[2]), ValueError, "within"),
        (lambda: TWO.select(samples=slice(None, None, -1)), ValueError, "positive step"),
        (lambda: (TWO & pm.prefix([1, 2, 3])).select(samples=slice(2)), ValueError, "agree"),
        (lambda: TWO.to("cpu", non_blocking=1), TypeError, "non_blocking"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.gpu
def test_a_data_loader_pins_a_mask_and_it_moves():
    ids = torch.tensor([0, 0, 1])
    (mask,) = torch.utils.data.DataLoader([ids], batch_size=None, collate_fn=pm.documents, pin_memory=True)
    held = mask._formula.ids.tensor
    assert held.data_ptr() != ids.data_ptr()
    assert held.is_pinned() == ids.pin_memory().is_pinned()  # the mock cannot tell
    dense = mask.to("cuda", non_blocking=True).to_dense(3)
    assert dense.is_cuda
    assert torch.equal(dense.cpu(), ids[:, None] == ids[None, None, None])


def attend_on_shards(rank, folder):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    shard = functools.partial(distribute_tensor, device_mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    whole = [torch.randn(3, heads, 9, 8, requires_grad=True) for heads in (4, 2, 2)]
    extras = {
        "sink_logits": torch.randn(4, requires_grad=True),
        "alibi_slopes": torch.rand(3, 4, requires_grad=True),
    }
    mask = pm.per_head([pm.causal(), pm.sliding_window(2)]) & pm.padding(lengths=[9, 4, 6])
    expected = pm.attention(*whole, mask, **extras, enable_gqa=True, return_lse=True)
    gradients = torch.autograd.grad(expected[0].sin().sum(), (*whole, *extras.values()))
    for placement in (Shard(0), Shard(1), Replicate()):
        parts = [shard(each.detach(), placements=[placement]).requires_grad_() for each in whole]
        actual = [
            each.full_tensor()
            for each in pm.attention(*parts, mask, **extras, enable_gqa=True, return_lse=True)
        ]
        found = torch.autograd.grad(actual[0].sin().sum(), (*parts, *extras.values()))
        torch.testing.assert_close(
            (*actual, *(each.full_tensor() for each in found[:3]), *found[3:]), (*expected, *gradients)
        )
        lazy = mask.to_lazy(9).repeat_interleave(2, 1)
        output = torch.nn.functional.scaled_dot_product_attention(*parts, lazy, enable_gqa=True)
        torch.testing.assert_close(output.full_tensor(), pm.attention(*whole, mask, enable_gqa=True))
    with pytest.raises(ValueError, match="sharded by sample or head"):
        pm.attention(*(shard(each.detach(), placements=[Shard(2)]) for each in whole), mask, enable_gqa=True)
    with pytest.raises(TypeError, match="all be DTensors"):
        pm.attention(whole[0], *parts[1:], mask, enable_gqa=True)
    with pytest.raises(TypeError, match="plain tensor"):
        pm.padding(shard(torch.ones(3, 9), placements=[Replicate()]))
    half = pm.attention(*parts, mask, enable_gqa=True, return_lse=True)
    merged = pm.merge_attention([half[0]], [half[1]], sink_logits=extras["sink_logits"])[0].full_tensor()
    sinks = extras["sink_logits"]
    torch.testing.assert_close(merged, pm.attention(*whole, mask, sink_logits=sinks, enable_gqa=True))
    torch.distributed.barrier()
    os._exit(0)  # the mesh keeps gloo's threads alive, and they can abort an ordinary exit


@pytest.mark.slow
def test_dtensors_on_two_ranks(tmp_path):
    subprocess.run(
        [sys.executable, __file__, tmp_path],
        check=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


if __name__ == "__main__":
    torch.multiprocessing.spawn(attend_on_shards, args=(sys.argv[1],), nprocs=2)
