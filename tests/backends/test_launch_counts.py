"""How many launches and syncs usual calls cost. At these sizes they, and not the GPU, set the time."""

import mock_gpu
import pytest
import torch
import torch.nn.functional as F
from gpu_cases import attend, inputs, places, recorded_methods
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm

pytestmark = [pytest.mark.gpu]
LENGTH = 4096


def usual(name):
    tokens = places(LENGTH).repeat(2, 1)
    return {
        "causal": pm.causal(),
        "padded": pm.causal() & pm.padding((tokens > 30).long()),
        "position_ids": pm.causal() & pm.documents(position_ids=tokens % 700),
        "ids": pm.causal() & pm.documents(tokens // 700 * 5 % 7),
        "cu_seqlens": pm.causal() & pm.documents(cu_seqlens=places(5) * 1024),
        "window": pm.sliding_window(512) & pm.documents(position_ids=tokens % 700) & pm.padding(tokens > 30),
        "odd window": pm.sliding_window(501) & pm.padding(tokens > 30),
        "heads": pm.per_head([pm.causal(), pm.sliding_window(501)] * 4) & pm.padding(tokens > 30),
    }[name]


def as_models_have_it(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def cost_of(work):
    work()
    with mock_gpu.counted() as counts:
        work()
    print(dict(counts))
    return counts


def launches_of_sdpa():
    """Of a decode step under a ready mask. It is 1, or 3 where torch's kernel splits the keys."""
    tensors = inputs(1, LENGTH, batch=2, heads=(8, 8))
    bias = tensors[0].new_zeros(2, 1, 1, LENGTH)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return cost_of(lambda: F.scaled_dot_product_attention(*tensors, bias))["launches"]


@pytest.mark.parametrize("name", ["causal", "padded", "position_ids", "ids"])
def test_to_block_mask(name):
    mask = usual(name)
    counts = cost_of(lambda: mask.to_block_mask(LENGTH, device="cuda"))
    assert 0 < counts["launches"] <= 10
    assert counts["syncs"] == counts["uploads"] == 0


@pytest.mark.parametrize("name", ["padded", "position_ids", "ids", "cu_seqlens", "window"])
def test_to_varlen(name):
    mask = usual(name)
    assert cost_of(lambda: mask.to_varlen(LENGTH))["syncs"] == 1


def test_attention_on_a_padded_batch(fresh_dynamo):
    mask, tensors = usual("padded"), inputs(LENGTH, batch=2, heads=(32, 8), new=torch.empty)
    with mock_gpu.dry_run(), recorded_methods() as methods:
        counts = cost_of(lambda: attend(*tensors, mask))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        output = attend(*tensors, mask)
    assert set(methods) == {"flex"}
    assert 0 < counts["launches"] <= 12
    assert counts["syncs"] == 0
    assert torch.cuda.max_memory_allocated() - before < 1.5 * output.nbytes


def test_a_padded_decode_step_with_sink_logits():
    mask, sinks = usual("padded"), torch.zeros(32, device="cuda")
    tensors = inputs(1, LENGTH, batch=2, heads=(32, 8), dtype=torch.bfloat16)
    tensors = list(map(as_models_have_it, tensors))
    counts = cost_of(lambda: attend(*tensors, mask, sink_logits=sinks))
    assert 0 < counts["launches"] <= 15
    assert counts["syncs"] == 0


@pytest.mark.parametrize("name", ["position_ids", "cu_seqlens", "padded"])
def test_each_later_layer_of_training_under_a_lazy_mask(name, fresh_dynamo):
    lazy, tensors = usual(name).to_lazy(LENGTH), inputs(LENGTH, batch=2, heads=(32, 8), new=torch.empty)
    query, key, value = (as_models_have_it(each).requires_grad_() for each in tensors)
    with mock_gpu.dry_run():
        counts = cost_of(lambda: F.scaled_dot_product_attention(query, key, value, lazy, enable_gqa=True))
    assert 0 < counts["launches"] <= 4
    assert counts["syncs"] == counts["uploads"] == 0


@pytest.mark.parametrize("heads", [(32, 8), (8, 8)])
@pytest.mark.parametrize("length", [LENGTH, LENGTH - 3])
@pytest.mark.parametrize("name", ["padded", "window", "odd window", "heads"])
def test_each_later_layer_of_a_decode_step_under_a_lazy_mask(name, length, heads):
    lazy, tensors = usual(name).to_lazy(1, length), inputs(1, length, batch=2, heads=heads)
    attention = (
        pm.attention if name == "heads" else F.scaled_dot_product_attention
    )  # which takes no key heads
    counts = cost_of(lambda: attention(*tensors, lazy, enable_gqa=True))
    assert 0 < counts["launches"] <= launches_of_sdpa() + 1
    assert counts["syncs"] == counts["uploads"] == 0
