"""The method "varlen"."""

import pytest
import torch
from attention_cases import (
    assert_same_with_gradients,
    reference,
)
from cases import seeds
from gpu_cases import assert_right, attend, inputs, recorded_methods
from hypothesis import given
from torch._dynamo.testing import CompileCounterWithBackend

import pymask as pm
from pymask._attention import varlen
from pymask._attention.scoring import ScoreOptions


def test_the_installed_varlen_attn_takes_our_call():
    if not varlen.kernel_takes("window_size"):
        pytest.skip("this torch has no varlen_attn with windows")
    query, key = (torch.empty(2, heads, 9, 16, dtype=torch.float16, device="meta") for heads in (4, 2))
    boundaries = torch.empty(3, dtype=torch.int32, device="meta")
    sequences = varlen.Sequences(pm.Ragged(None, None, boundaries, boundaries, 9, 9, (3, 0)))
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


def ragged_cases():
    ends, length = torch.tensor([0, 130, 200, 400], device="cuda"), 400
    packed, shared = (
        pm.causal() & pm.documents(cu_seqlens=ends),
        pm.shared_prompts(ends[1:2], [[100, 170]]).mask,
    )
    return {
        "chunked prefill": (pm.sliding_window(70), 250, {}),
        "ragged prefill": (packed, 270, {"q_indices": pm.ragged_positions([0, 100, 170, 270], ends)}),
        "a rank's share": (packed, 200, {"q_indices": pm.balance(packed, length, 2, chunk_size=100)[0, 1]}),
        "shared prompts": (shared, length, {}),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["chunked prefill", "ragged prefill", "a rank's share", "shared prompts"])
def test_auto_takes_varlen_beyond_self_attention(name, nothing_is_small):
    mask, rows, geometry = ragged_cases()[name]
    tensors = inputs(rows, 400, batch=2, grad=True)
    with recorded_methods() as methods:
        actual = attend(*tensors, mask, **geometry)
    assert methods == ["varlen"]
    expected = reference(*tensors, mask.to_dense(rows, 400, **geometry, device="cuda"))
    assert_same_with_gradients(actual, expected, tensors, 2e-2)


def within_boundaries(query, key, value, ends):
    return attend(query, key, value, pm.sliding_window(90) & pm.documents(cu_seqlens=ends))


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_compiled_code_takes_a_fixed_size(grad, nothing_is_small, fresh_dynamo):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(within_boundaries, backend=counter, fullgraph=True, dynamic=True)
    for length, ends in ((400, [0, 130, 350]), (500, [0, 100, 100, 280, 500])):
        tensors, ends = inputs(length, batch=2, grad=grad, size=64), torch.tensor(ends, device="cuda")
        with torch.compiler.set_stance("default" if length == 400 else "fail_on_recompile"):
            actual = compiled(*tensors, ends)
        assert_right(actual, tensors, pm.sliding_window(90) & pm.documents(cu_seqlens=ends))
    assert "varlen_attn" in counter.graphs[-1].code


@pytest.mark.gpu
def test_a_graph_replays_varlen_on_new_boundaries(nothing_is_small):
    tensors, ends, graph = inputs(400), torch.tensor([0, 130, 400], device="cuda"), torch.cuda.CUDAGraph()
    within_boundaries(*tensors, ends)
    with recorded_methods() as methods, torch.cuda.graph(graph):
        output = within_boundaries(*tensors, ends)
    ends.copy_(torch.tensor([0, 20, 300]))
    graph.replay()
    assert methods == ["varlen"]
    assert_right(output, tensors, pm.sliding_window(90) & pm.documents(cu_seqlens=ends))
