import functools
import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from cases import seeds
from hypothesis import given

import pymask as pm


def implied_mask(varlen, tokens):
    """Who sees whom among the flattened tokens, by FlashAttention's rules."""
    seen = torch.zeros(tokens, tokens, dtype=torch.bool)
    left, right = varlen.window_size
    for begin, end in itertools.pairwise(varlen.cu_seqlens.tolist()):
        members = varlen.indices[begin:end].tolist()
        for (i, q), (j, k) in itertools.product(enumerate(members), repeat=2):
            seen[q, k] = (left < 0 or i - j <= left) and (right < 0 or j - i <= right)
    return seen


@given(seeds)
def test_is_exact_or_refuses(device, rng):
    batch, length = rng.randint(1, 3), rng.randint(1, 12)

    def per_token(choices):
        rows = [rng.choices(choices, k=length) for _ in range(rng.choice([1, batch]))]
        return torch.tensor(rows, device=device)

    valid = per_token([1] * rng.choice([1, 9]) + [0])
    valid = rng.choice([valid, valid.sort().values, valid.sort(descending=True).values])
    ids, total = per_token([0, 1, 2]), rng.randint(0, length + 1)
    in_a_document = pm.documents(cu_seqlens=sorted([0, rng.randint(0, total), total]))
    factors = [
        pm.padding(valid),
        pm.padding(lengths=valid.sum(1)),
        pm.documents(ids.sort().values if rng.random() < 0.7 else ids),
        pm.documents(position_ids=per_token([1, 1, 1, 0]).cumsum(1)),
        in_a_document,
        pm.causal(),
        pm.sliding_window(rng.randint(1, 5)),
        pm.window(left=rng.choice([None, 0, 2, 2**40]), right=rng.choice([None, 0, 1, 3])),
    ]
    chosen = rng.sample(factors, rng.randint(0, 4))

    def cells(parts):
        dense = functools.reduce(operator.and_, parts, pm.full()).to_dense(
            length, batch_size=batch, device=device
        )
        return torch.block_diag(*dense[:, 0].cpu())

    dense, mask = cells(chosen), functools.reduce(operator.and_, chosen, pm.full())
    real = dense.diagonal()
    try:
        varlen = mask.to_varlen(length, batch_size=batch, device=device)
    except ValueError as error:
        together = cells([factor for factor in chosen if factor not in factors[-3:]])[real][:, real]
        starts = torch.cat([torch.ones(1), ~together.diagonal(1)]).cumsum(0)
        is_contiguous = torch.equal(together, starts[:, None] == starts)
        assert ("padding hole" if is_contiguous else "recur") in str(error)
        if is_contiguous:  # the window, counted in real tokens, must then give another mask
            window = cells([factor for factor in chosen if factor in factors[-3:]])[:length, :length]
            ranks = torch.arange(len(together))
            ahead = (ranks - ranks[:, None]).clamp(1 - length, length - 1)
            counted = torch.where(ahead >= 0, window[0, ahead.abs()], window[ahead.abs(), 0])
            assert not torch.equal(together & counted, dense[real][:, real])
        return
    assert (varlen.indices.dtype, varlen.cu_seqlens.dtype) == (torch.int64, torch.int32)
    assert varlen.indices.tolist() == real.nonzero().flatten().tolist()
    sizes = varlen.cu_seqlens.diff().tolist()
    assert 0 not in sizes
    assert varlen.max_seqlen == max(sizes, default=0)
    assert torch.equal(implied_mask(varlen, batch * length)[real], dense[real])


def attend_separately(query, key, value, varlen):
    outputs = []
    left, right = varlen.window_size
    for begin, end in itertools.pairwise(varlen.cu_seqlens.tolist()):
        band = torch.ones(end - begin, end - begin, dtype=torch.bool, device=query.device)
        band = band.triu(-left if left >= 0 else -end).tril(right if right >= 0 else end)
        tensors = (tensor[begin:end].transpose(0, 1) for tensor in (query, key, value))
        outputs.append(F.scaled_dot_product_attention(*tensors, band).transpose(0, 1))
    return torch.cat(outputs)


def attend_with_torch(query, key, value, varlen):
    from torch.nn.attention.varlen import varlen_attn

    boundaries, longest = varlen.cu_seqlens, varlen.max_seqlen
    return varlen_attn(
        query, key, value, boundaries, boundaries, longest, longest, window_size=varlen.window_size
    )


@pytest.mark.parametrize(
    "pattern", [pm.full(), pm.causal(), pm.sliding_window(9), pm.window(left=3, right=5)], ids=repr
)
def test_attention_equals_that_of_the_dense_mask(device, pattern):
    on_gpu = device.type == "cuda"
    places = torch.arange(70, device=device)
    mask = pattern & pm.documents(places // 25) & pm.padding(torch.stack([places >= 30, places < 61]))
    tensors = torch.randn(3, 2, 70, 4, 64, device=device, dtype=torch.float16 if on_gpu else torch.float32)
    varlen = mask.to_varlen(70)
    actual = (attend_with_torch if on_gpu else attend_separately)(
        *tensors.flatten(1, 2)[:, varlen.indices], varlen
    )
    expected = F.scaled_dot_product_attention(*tensors.float().transpose(2, 3), mask.to_dense(70))
    expected = expected.transpose(1, 2).flatten(0, 1)[varlen.indices]
    torch.testing.assert_close(actual.float(), expected, atol=5e-3 if on_gpu else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("mask", "length", "indices", "boundaries", "window"),
    [
        (pm.documents(position_ids=[[5, 6, 0, 1, 2]]), 5, [0, 1, 2, 3, 4], [0, 2, 5], (-1, -1)),
        (
            pm.documents(position_ids=[[0, 1, 0, 0, 1]]) & pm.causal(),
            5,
            [0, 1, 2, 3, 4],
            [0, 2, 3, 5],
            (-1, 0),
        ),
        (pm.padding([[1, 0, 1, 1], [0, 0, 1, 1]]), 4, [0, 2, 3, 6, 7], [0, 3, 5], (-1, -1)),
        (pm.padding([[0, 0], [1, 1]]) & pm.sliding_window(2), 2, [2, 3], [0, 2], (1, 0)),
        (pm.padding([1, 0, 1]) & pm.sliding_window(3), 3, [0, 2], [0, 2], (2, 0)),
        (pm.padding([0, 1, 0]) & pm.documents([0, 1, 0]), 3, [1], [0, 1], (-1, -1)),
        (pm.causal(), 0, [], [0], (-1, 0)),
    ],
)
def test_literal_metadata(mask, length, indices, boundaries, window):
    varlen = mask.to_varlen(length)
    assert (varlen.indices.tolist(), varlen.cu_seqlens.tolist(), varlen.window_size) == (
        indices,
        boundaries,
        window,
    )


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (pm.documents([0, 1, 0]), "recur"),
        (pm.padding([1, 0, 1]) & pm.sliding_window(2), "padding hole"),
        (pm.sliding_window(1, sinks=1), "sinks"),
        (pm.causal() | pm.prefix(2), r"causal\(\) \| prefix"),
        (~pm.causal(), "~causal"),
        (pm.causal().at([2, 1, 0]), r"\.at"),
        (pm.groups([0, 0, -1]), "groups"),
        (pm.prefix([2]), "prefix"),
    ],
)
def test_what_it_cannot_express_is_refused(mask, reason):
    with pytest.raises(ValueError, match=reason):
        mask.to_varlen(3)


def test_it_cannot_be_traced():
    with pytest.raises(RuntimeError, match="cannot be traced"):
        pm.padding(torch.ones(2, 3, device="meta")).to_varlen(3)
