from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cases import random_case, seeds
from hypothesis import given
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import pymask as pm
from pymask._attention import attender as _attention
from pymask._attention import plan as _plan


def reference(query, key, value, dense, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, dense, **options)


def assert_same_with_gradients(actual, expected, tensors, **tolerances):
    torch.testing.assert_close(actual, expected, **tolerances)
    wanted, weights = [tensor for tensor in tensors if tensor.requires_grad], torch.randn_like(expected)
    if wanted and expected.numel():
        gradients = (
            torch.autograd.grad(output, wanted, weights, materialize_grads=True)
            for output in (actual, expected)
        )
        torch.testing.assert_close(*gradients, **tolerances)


@pytest.fixture
def calls():
    """The (queries, keys, has a mask) of each call of SDPA."""
    seen, sdpa = [], F.scaled_dot_product_attention

    def record(query, key, value, attn_mask=None, *arguments, **options):
        seen.append((query.shape[2], key.shape[2], attn_mask is not None))
        return sdpa(query, key, value, attn_mask, *arguments, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", record):
        yield seen


@pytest.mark.parametrize("like_a_gpu", [False, True])
@given(seeds)
def test_outputs_and_gradients_on_any_formula(device, like_a_gpu, rng):
    case = random_case(rng, device, longest=60)
    geometry = dict(case.geometry)
    q_len, kv_len, _ = (geometry.pop(name) for name in ("q_len", "kv_len", "device"))
    groups, key_batch = rng.choice([1, 2]), rng.choice([case.batch] * 5 + [1])
    heads = rng.choice([case.heads, case.heads // groups]) if case.heads > 1 else 2
    shapes = [
        (case.batch, heads * groups, q_len, 8),
        (key_batch, heads, kv_len, 8),
        (key_batch, heads, kv_len, rng.choice([8, 4])),
    ]
    tensors = [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]
    if rng.random() < 0.5:
        tensors = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]
    tensors = [tensor.requires_grad_(rng.random() < 0.7) for tensor in tensors]
    options = {"enable_gqa": groups > 1, "scale": rng.choice([None, 0.7])}
    # Costs this small cut a small mask into many tiles.
    costs = _plan.Costs(
        call=rng.choice([0, 1]), extra_rows=rng.choice([0, 2]), finest_rows=rng.choice([3, 8])
    )
    with (
        mock.patch.multiple(_plan, _CPU_COSTS=costs, _GPU_COSTS=costs, _FINEST_KEYS=2, _NARROWEST_GAP=3),
        mock.patch.object(_plan, "_READS_FOR_FREE", () if like_a_gpu else ("cpu",)),
        mock.patch.object(_attention, "_FORGIVING_DEVICES", () if like_a_gpu else ("cpu",)),
    ):
        actual = pm.attention(*tensors, case.mask, **geometry, **options)
    dense = case.dense(backend="python", batch_size=case.batch)
    dense = dense.repeat_interleave(heads * groups // case.heads, dim=1)
    assert_same_with_gradients(actual, reference(*tensors, dense, **options), tensors)
    assert not actual.masked_select(~dense.any(-1, keepdim=True)).any()


LENGTH = 2000
PLACES = torch.arange(LENGTH)
SPARSE = {
    "window": pm.sliding_window(100) & pm.padding((PLACES >= 300).tolist()),
    "sinks": pm.sliding_window(100, sinks=4),
    "documents by sample": pm.causal()
    & pm.documents(position_ids=[(PLACES % 130).tolist(), (PLACES % 250).tolist()]),
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 6e-2), (torch.float16, 1e-2)]
)
@pytest.mark.parametrize("name", SPARSE)
def test_a_long_sparse_mask_is_tiled(device, calls, name, dtype, tolerance):
    tensors = [
        torch.randn(2, 2, LENGTH, 32, dtype=dtype, device=device, requires_grad=True) for _ in range(3)
    ]
    with mock.patch.object(_plan, "_GPU_COSTS", _plan._CPU_COSTS):
        actual = pm.attention(*tensors, SPARSE[name])
    assert sum(queries for queries, _, _ in calls) in (LENGTH, 2 * LENGTH), (
        "each row, of both samples or of each"
    )
    assert sum(queries * keys for queries, keys, _ in calls) < 0.3 * LENGTH**2
    expected = reference(
        *(tensor.float() for tensor in tensors), SPARSE[name].to_dense(LENGTH, device=device)
    )
    assert_same_with_gradients(actual, expected.to(dtype), tensors, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("mask", "q_len", "expected"),
    [
        (pm.causal(), LENGTH, (LENGTH, LENGTH, False)),
        (pm.sliding_window(LENGTH) & pm.padding(PLACES >= 0), LENGTH, (LENGTH, LENGTH, False)),
        (pm.causal(), 1, (1, LENGTH, False)),
        (pm.dilated(2), LENGTH, (LENGTH, LENGTH, True)),
        (pm.padding(PLACES > 5), LENGTH, (LENGTH, LENGTH, True)),
    ],
)
def test_one_call_where_tiles_would_not_pay(calls, mask, q_len, expected):
    key = torch.randn(1, 4, LENGTH, 16)
    pm.attention(key[:, :, :q_len], key, key, mask)
    assert calls == [expected]


def test_a_decode_step_reads_only_its_window_and_sinks(calls):
    key = torch.randn(1, 1, 2**16, 64).expand(2, 8, -1, -1)
    pm.attention(key[:, :, :1], key, key, pm.sliding_window(512, sinks=32))
    assert calls == [(1, 544, False)]


def test_a_huge_mask_is_never_built_even_for_little_work(calls, monkeypatch):
    monkeypatch.setattr(_plan, "_CPU_COSTS", _plan._GPU_COSTS)
    key = torch.randn(1, 1, 2**15, 1)
    pm.attention(key, key, key, pm.sliding_window(64))
    assert sum(queries for queries, _, _ in calls) == 2**15
    assert max(queries * keys for queries, keys, _ in calls) <= 2**30 // 32


def test_a_gpu_plans_windows_and_padding_without_reading(monkeypatch):
    monkeypatch.setattr(_plan, "_READS_FOR_FREE", ())
    with mock.patch.object(_plan, "tile_states", wraps=_plan.tile_states) as survey:
        for name in ("window", "documents by sample"):
            pm.attention(*torch.randn(3, 2, 2, LENGTH, 32), SPARSE[name])
    assert [len(call.args[0].operands()) for call in survey.call_args_list] == [0, 1]


def test_dropout_drops_and_rescales_only_seen_keys():
    query, value = torch.zeros(1, 4, LENGTH, 16), torch.ones(1, 4, LENGTH, 16, requires_grad=True)
    output = pm.attention(query, query, value, pm.sliding_window(2), dropout_p=0.5)
    assert output[:, :, 1:].unique().tolist() == [0, 1, 2]
    assert output.mean().item() == pytest.approx(1, abs=0.05)
    # The backward pass drops the same cells.
    assert torch.autograd.grad(output.sum(), value)[0].sum() == output.sum()


def test_gradients_survive_transforms_and_a_second_backward():
    tensors = [torch.randn(1, 4, LENGTH, 16, requires_grad=True) for _ in range(3)]

    def loss(*tensors):
        return pm.attention(*tensors, SPARSE["sinks"]).square().sum()

    total = loss(*tensors)
    first = torch.autograd.grad(total, tensors, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, tensors), first)
    torch.testing.assert_close(
        torch.autograd.grad(checkpoint(loss, *tensors, use_reentrant=False), tensors), first
    )
    torch.testing.assert_close(torch.func.grad(loss, (0, 1, 2))(*tensors), first)


def test_under_vmap_of_grad():
    def loss(key):
        return pm.attention(key, key, key, SPARSE["sinks"]).square().sum()

    keys = torch.randn(2, 1, 1, LENGTH, 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYMASK_BACKEND")
        batched = torch.func.vmap(torch.func.grad(loss))(keys)
    torch.testing.assert_close(batched[1], torch.func.grad(loss)(keys[1]), atol=1e-3, rtol=1e-3)


def test_autocast_and_compile(fresh_dynamo):
    tensors = torch.randn(3, 1, 4, LENGTH, 16)
    expected = pm.attention(*tensors, SPARSE["sinks"])
    with torch.autocast("cpu", torch.bfloat16):
        low = pm.attention(*tensors, SPARSE["sinks"])
    torch.testing.assert_close(low, expected.bfloat16(), atol=5e-2, rtol=5e-2)
    compiled = torch.compile(pm.attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors, SPARSE["sinks"]), expected)
