"""causal_mask and padding_mask."""

import pytest
import torch
from cases import DTYPES, assert_same_bits, rows_of, seeds
from hypothesis import given

import pymask as pm

T = torch.tensor


@pytest.mark.parametrize(
    ("inputs", "valid", "options", "rows"),
    [
        (T([[0, 0, 5, 6]]), [[0, 0, 1, 1]], {}, "0000 0000 0010 0011"),
        (T([[0, 0, 5, 6]]), [[0, 0, 1, 1]], {"unmask_empty_rows": True}, "1111 1111 0010 0011"),
        (torch.zeros(1, 3, 8), [[1, 1, 1]], {"kv_len": 5}, "10000 11000 11100"),
        (torch.zeros(1, 2, 8), [[0, 1, 1, 1]], {"past_len": 2}, "0110 0111"),
        (T([[7]]), [[0, 1, 1]], {"past_len": T(2), "kv_len": 5}, "01100"),
        (T([[7]]), [[1, 1, 0, 1, 1]], {"past_len": 4, "kv_offset": 2, "sliding_window": 3}, "011"),
        (T([[7, 8]]), None, {"past_len": 2, "sliding_window": 2}, "0110 0011"),
    ],
)
def test_causal_mask(inputs, valid, options, rows, backend, device):
    valid = None if valid is None else T(valid, device=device)
    assert rows_of(pm.causal_mask(inputs.to(device), valid, **options, backend=backend)) == rows


def test_a_cell_hidden_twice_is_still_finite(backend):
    mask = pm.causal_mask(T([[0, 5, 6]]), T([[0, 1, 1]]), dtype=torch.float16, backend=backend)
    assert mask.flatten().tolist() == [-65504] * 4 + [0, -65504, -65504, 0, 0]


def test_padding_mask(backend):
    assert rows_of(pm.padding_mask(T([[1.0, 1.0, 0.0]]), 2, backend=backend)) == "110 110"


@pytest.mark.parametrize("valid", [None, torch.ones(1, 3), torch.ones(1, 3, dtype=torch.int64).expand(4, 3)])
def test_samples_share_no_storage(valid, backend):
    masks = [pm.causal_mask(torch.zeros(4, 3), valid, backend=backend)]
    masks.append(pm.padding_mask(torch.ones(1, 3).expand(4, 3), 3, backend=backend))
    for mask in masks:
        assert mask.shape == (4, 1, 3, 3)
        assert mask.is_contiguous()
        assert mask.untyped_storage().nbytes() == 36


def outcome(build):
    try:
        return build()
    except (TypeError, ValueError) as error:
        return type(error), str(error)


@given(seeds)
def test_both_backends_give_the_same_masks_and_errors(kernel_device, monkeypatch, rng):
    def usually(value, *oddities):
        return value if rng.random() < 0.93 else rng.choice(oddities)

    batch, q_len, past = rng.randint(1, 3), usually(rng.choice([1, 5, 40]), 0), rng.choice([0, 3, 150])
    shape = usually(
        (batch, past + q_len), (1, past + q_len), (past + q_len,), (batch, q_len + 1), (batch * 2, 2)
    )
    valid = (torch.rand(shape, device=kernel_device) < rng.choice([0.5, 0.99])).to(
        usually(torch.int64, *DTYPES)
    )
    valid = valid * usually(True, 2, -1)
    monkeypatch.setenv("PYMASK_CHECK", "1")
    window = rng.choice([None, 1, 4, 100])
    kv_offset = usually(rng.choice([0, past // 2]), -1, 1.0, past + q_len + 1)
    dtype = usually(rng.choice(DTYPES), torch.int64, "float32")
    kv_len = usually(rng.choice([None, 200]), 0, True, 2**31)
    pattern = rng.choice([pm.causal(), pm.sliding_window(window or 9), pm.window(left=window, right=2)])
    q_offset = rng.choice([None, usually(past, -2, 2.0, 2**61)])
    inputs = torch.zeros(batch, q_len, device=kernel_device)
    for build in (
        lambda backend: pm.causal_mask(
            inputs,
            valid,
            past_len=past,
            kv_len=kv_len,
            kv_offset=kv_offset,
            sliding_window=window,
            dtype=dtype,
            backend=backend,
        ),
        lambda backend: (pm.padding(valid) & pattern).to_dense(
            q_len, kv_len, q_offset=q_offset, kv_offset=kv_offset, dtype=dtype, backend=backend
        ),
    ):
        actual, expected = (outcome(lambda: build(backend)) for backend in ("native", "python"))  # noqa: B023
        if isinstance(expected, tuple):
            assert actual == expected
        else:
            assert_same_bits(actual, expected)
