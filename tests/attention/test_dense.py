"""One dense call on a GPU."""

from unittest import mock

import pytest
import torch
from attention_cases import assert_same_with_gradients, recorded_calls, reference
from gpu_cases import MASKS, assert_right, attend, inputs, places
from torch.nn.attention import SDPBackend, sdpa_kernel

import pymask as pm
from pymask._attention import dense

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:pymask:RuntimeWarning")]


@pytest.mark.parametrize("rows", [1, 3])
def test_padded_decode_steps_after_the_same_mask_was_built(rows):
    for keys in (9, 10):
        tensors, mask = (
            inputs(rows, keys, batch=2),
            pm.causal() & pm.padding(places(keys) >= places(2)[:, None]),
        )
        mask.to_dense(rows, keys)
        assert_right(attend(*tensors, mask), tensors, mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap(monkeypatch, mapped, dtype):
    monkeypatch.delenv("PYMASK_BACKEND")
    mask, (query, key, _) = MASKS["padded"](places(99)), inputs(99, batch=3, dtype=dtype)
    given = (
        whole[:1] if axis is None else whole[:, None]
        for whole, axis in zip((query, key), mapped, strict=True)
    )
    actual = torch.vmap(lambda query, key: attend(query, key, key, mask), mapped)(*given)
    query, key = (
        whole[:1].expand_as(whole) if axis is None else whole
        for whole, axis in zip((query, key), mapped, strict=True)
    )
    assert_right(actual[:, 0], [query, key, key], mask)


@pytest.mark.parametrize(
    ("mask", "q_len", "geometry", "expected"),
    [
        (pm.sliding_window(512), 1, {}, (512, False, False)),
        (pm.sliding_window(512, sinks=4), 1, {}, (516, False, False)),
        (pm.sliding_window(4000, sinks=4), 1, {}, (5000, True, False)),
        (pm.causal(), 1, {"q_offset": 99}, (100, False, False)),
        (pm.causal(), 40, {"q_offset": 0}, (40, False, True)),
        (
            pm.sliding_window(512) & pm.padding([int(k % 9 > 0) for k in range(5000)]),
            1,
            {},
            (512, True, False),
        ),
        (pm.sliding_window(60), 5, {}, (128, True, False)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_keys_that_sizes_hide_are_cut_off(mask, q_len, geometry, expected):
    tensors = inputs(q_len, 5000, heads=(2, 2), dtype=torch.float32, grad=True)
    with recorded_calls() as calls:
        actual = pm.attention(*tensors, mask, **geometry)
    assert calls == [(1, 2, q_len, *expected)]
    seen = mask.to_dense(q_len, 5000, **geometry, device="cuda")
    assert_same_with_gradients(actual, reference(*tensors, seen), tensors, 1e-4)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("width", "first"), [(33, 0), (40, 3)])
def test_slices_that_are_not_aligned(rows, width, first):
    tensors = [each[..., first : first + 32] for each in inputs(rows, 40, size=width, grad=True)]
    for mask in (pm.causal(), pm.sliding_window(9)):
        assert_right(attend(*tensors, mask), tensors, mask)


def test_decode_steps_avoid_cudnn_unless_it_is_asked_for():
    allowed = []

    def sdpa(*arguments, real=dense.F.scaled_dot_product_attention, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    with mock.patch.object(dense.F, "scaled_dot_product_attention", sdpa):
        for rows in (1, 8, 200):
            attend(*inputs(rows, 200), MASKS["padded"](places(200)))
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            attend(*inputs(1, 200), pm.causal())
    assert allowed == [False, False, True, True]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("mask", [pm.causal(), pm.sliding_window(4)], ids=repr)
def test_more_samples_than_a_grid_holds(nothing_is_small, mask):
    tensors = inputs(17, batch=66000, heads=(1, 1), size=16)
    ends = [0, 65534, 65535, 65999]
    assert_right(attend(*tensors, mask)[ends], [each[ends] for each in tensors], mask)
