"""Compiled FlexAttention under each pattern's BlockMask, as training runs it.

A mask_mod is inlined in flex's kernels, and a heavy one runs out of shared memory at the larger head size.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from cases import KINDS, _Generator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_mask, flex_attention

BATCH, HEADS, LENGTH = 2, 2, 300


def example_of(kind, device):
    """The first random one that both shows and hides cells, and its dense mask."""
    for seed in itertools.count():
        generator = _Generator(random.Random(seed), device, LENGTH, LENGTH, KINDS)
        generator.batch, generator.heads, generator.kv_offset = BATCH, HEADS, 0
        generator.q_len = generator.kv_len = generator.tokens = LENGTH
        generator.is_aligned = True
        mask = generator.leaf(kind, None)[0]
        dense = mask.to_dense(LENGTH, **where(device), backend="python")
        if kind == "full" or 0 < dense.sum() < dense.numel():
            return mask, dense


def where(device):
    return {"device": device, "q_offset": 0}


def exact_attention(query, key, value, seen):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), seen)


def rehearsal(query, key, value, block_mask):
    """Flex has no backward on the CPU."""
    seen = create_mask(block_mask.mask_mod, BATCH, HEADS, LENGTH, LENGTH, "cpu")
    return exact_attention(query, key, value, seen).to(query.dtype)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("kind", KINDS)
def test_output_and_gradients_in_bfloat16(request, device, kind, head_size):
    attend = rehearsal
    if device.type == "cuda":
        request.getfixturevalue("fresh_dynamo")
        attend = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    mask, dense = example_of(kind, device)
    upstream, *inputs = (
        torch.randn(BATCH, HEADS, LENGTH, head_size, dtype=torch.bfloat16, device=device, requires_grad=i > 0)
        for i in range(4)
    )
    outputs = (
        attend(*inputs, block_mask=mask.to_block_mask(LENGTH, **where(device))),
        exact_attention(*inputs, dense),
    )
    actual, expected = ([out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))] for out in outputs)
    for one, other in zip(actual, expected, strict=True):
        # bfloat16 keeps 8 bits, and a gradient sums many rounded terms.
        tolerance = 0.02 * (1 + other.abs().max().item())
        torch.testing.assert_close(one.float(), other.float(), atol=tolerance, rtol=0)
