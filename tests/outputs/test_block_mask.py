import inspect

import pytest
import torch
import torch.nn.functional as F
from cases import TABLES, assert_same_bits, random_case, seeds
from hypothesis import given, settings
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import pymask as pm


@settings(max_examples=settings.default.max_examples // 2)
@given(seeds)
def test_equals_create_block_mask(device, backend, rng):
    case = random_case(rng, device, longest=rng.choice([30, 280]), shortest=1)
    block_size = rng.choice([128, 16, 5, (32, 8), (7, 64)])
    dense = case.dense(backend="python")
    batch, heads, q_len, kv_len = dense.shape
    expected = create_block_mask(
        lambda b, h, q, k: dense[b, h, q, k], batch, heads, q_len, kv_len, device, block_size
    )
    actual = case.mask.to_block_mask(**case.geometry, block_size=block_size, backend=backend)
    assert (actual.seq_lengths, actual.BLOCK_SIZE) == (expected.seq_lengths, expected.BLOCK_SIZE)
    for name in TABLES:
        assert_same_bits(getattr(actual, name), getattr(expected, name))
        assert getattr(actual, name).is_contiguous()
    whole_blocks = [
        length + -length % size for length, size in zip(actual.seq_lengths, actual.BLOCK_SIZE, strict=True)
    ]
    past_the_end = create_mask(actual.mask_mod, case.batch, heads, *whole_blocks, device)
    assert torch.equal(past_the_end[:, :, :q_len, :kv_len], dense.expand(case.batch, -1, -1, -1))


def test_literal_counts(backend):
    def packed(*boundaries):
        return (pm.causal() & pm.documents(cu_seqlens=boundaries)).to_block_mask(
            boundaries[-1], backend=backend
        )

    assert packed(0, 256, 512).full_kv_num_blocks.flatten().tolist() == [0, 1, 0, 1]
    assert packed(0, 100, 130).kv_num_blocks.flatten().tolist() == [1, 2]


def test_mask_mod_keeps_copies():
    ids, rows, offset = torch.tensor([0, 0, 1, 1]), torch.tensor([[3, 1]]), torch.tensor(0)
    mask = pm.causal() & pm.documents(ids) & pm.padding(ids >= 0)
    geometry = {"q_len": 2, "kv_len": 4, "q_indices": rows, "kv_offset": offset}
    block_mask, expected = mask.to_block_mask(**geometry), mask.to_dense(**geometry)
    ids.zero_(), rows.zero_(), offset.add_(1)
    assert torch.equal(create_mask(block_mask.mask_mod, 1, 1, 2, 4, "cpu"), expected)


def test_a_quarter_million_tokens():
    """The dense mask would take 64 GiB."""
    length = 2**18
    mask = (pm.causal() & pm.documents(torch.arange(length) // 512)).to_block_mask(length)
    assert mask.full_kv_num_blocks.flatten().tolist() == [0, 1, 2, 3] * 512
    assert mask.full_q_num_blocks.flatten().tolist() == [3, 2, 1, 0] * 512
    assert mask.kv_indices[0, 0, :, 0].tolist() == list(range(2048))


def packed(seed, device):
    ids = torch.randint(100, (2, 310), generator=torch.Generator().manual_seed(seed)).eq(0).cumsum(1)
    return pm.sliding_window(150 + seed, sinks=2) & pm.documents(ids.to(device))


def everything_else(seed, device):
    places = torch.arange(310, device=device)
    parents = (places[:9] - 1 - seed).clamp(min=-1)
    local = pm.chunked(64).at(places - seed) & pm.documents(cu_seqlens=places[::103]) & ~pm.dilated(5)
    return (local | pm.tree(parents, start=140) | pm.groups(places // 50 % 3 - 1)) & pm.padding(
        places >= seed
    )


@pytest.mark.parametrize("describe", [packed, everything_else])
def test_compiled_flex_attention_matches_sdpa_and_compiles_once(device, fresh_dynamo, describe):
    """Eager flex_attention ignores the block lists, so only a compiled run tests them."""
    counter = CompileCounterWithBackend("inductor")
    attend = torch.compile(flex_attention, backend=counter, fullgraph=True)
    query, (key, value) = (
        torch.randn(2, 2, 200, 32, device=device),
        torch.randn(2, 2, 2, 300, 32, device=device),
    )
    for seed, q_offset in enumerate([100, 0, torch.tensor(57)]):
        mask, geometry = describe(seed, device), {"q_offset": q_offset, "kv_offset": seed}
        actual = attend(query, key, value, block_mask=mask.to_block_mask(200, 300, **geometry))
        expected = F.scaled_dot_product_attention(query, key, value, mask.to_dense(200, 300, **geometry))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{"separate_full_blocks": False}, {"compute_dq_write_order": True}])
def test_takes_the_options_of_create_block_mask(backend, options):
    if not set(options) <= set(inspect.signature(create_block_mask).parameters):
        pytest.skip("this torch lacks the option")
    actual = pm.causal().to_block_mask(300, backend=backend, **options)
    expected = create_block_mask(lambda b, h, q, k: k <= q, 1, 1, 300, 300, "cpu", **options)
    torch.testing.assert_close(*({**vars(mask), "mask_mod": None} for mask in (actual, expected)))
    with pytest.raises(TypeError, match="unexpected keyword 'BLOCK_SIZE'"):
        pm.causal().to_block_mask(300, BLOCK_SIZE=64)
