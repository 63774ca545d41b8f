"""The method "varlen"."""

import pytest
import torch
from attention_cases import (
    assert_same_with_gradients,
    reference,
)
from cases import seeds
from hypothesis import given

import pymask as pm
from pymask._attention import varlen
from pymask._attention.scoring import ScoreOptions


def test_the_installed_varlen_attn_takes_our_call():
    if varlen.kernel() is None:
        pytest.skip("this torch has no varlen_attn with windows")
    query, key = (torch.empty(2, heads, 9, 16, dtype=torch.float16, device="meta") for heads in (4, 2))
    sequences = varlen.Sequences(None, torch.empty(3, dtype=torch.int32, device="meta"), 9, (3, 0))
    assert varlen.attend(sequences, query, key, key, ScoreOptions(scale=0.3))[0].shape == query.shape


@pytest.mark.gpu
@given(seeds)
def test_varlen_is_exact_or_refuses(rng):
    device = "cuda"
    batch, length = rng.randint(1, 3), rng.randint(1, 40)
    places, cut = torch.arange(length), torch.randint(0, length, (batch, 1))
    served = [
        pm.causal(),
        pm.sliding_window(rng.randint(1, 9)),
        pm.window(left=rng.choice([None, 0, 3]), right=rng.choice([None, 2, 2**40])),
        pm.documents((torch.rand(batch, length) < 0.2).cumsum(1).tolist()),
        pm.documents(cu_seqlens=sorted([0, length, rng.randint(0, length)])),
        pm.causal() & pm.padding((places >= cut).tolist()),
    ]
    doubtful = [pm.padding((places <= cut).tolist()), pm.documents((places % 3).tolist()), pm.dilated(2)]
    parts = rng.sample(served, rng.randint(1, 3)) + rng.sample(doubtful, is_doubtful := rng.random() < 0.3)
    mask = pm.full()
    for partition in parts:
        mask &= partition
    key_shape = rng.choice([1, batch]), rng.choice([1, 2, 4])
    tensors = [
        torch.randn(*sizes, length, 16, dtype=torch.float16, device=device, requires_grad=True)
        for sizes in ((batch, 4), key_shape, key_shape)
    ]
    try:
        actual = pm.attention(*tensors, mask, scale=0.3, enable_gqa=True, method="varlen")
    except ValueError as error:
        assert is_doubtful, error
        return
    expected = reference(*tensors, mask.to_dense(length, device=device), scale=0.3)
    assert_same_with_gradients(actual, expected, tensors, 2e-2)
