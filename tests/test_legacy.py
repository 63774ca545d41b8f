"""pymask.legacy against the originals."""

import importlib
import inspect

import pytest
import torch
from cases import rows_of, seeds
from hypothesis import given

from pymask import legacy

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
original = importlib.import_module("transformers.modeling_attn_mask_utils")
WITH_CACHE_POSITION = "_prepare_4d_causal_attention_mask_with_cache_position"


def assert_same_outcome(call, reference):
    """Values count, and not the sign of a zero."""
    try:
        expected = call(reference)
    except (ValueError, NotImplementedError) as error:
        with pytest.raises(type(error)):
            call(legacy)
    else:
        torch.testing.assert_close(call(legacy), expected, rtol=0, atol=0)


def random_padding(rng, shape, device):
    values = rng.choice([[1], [0, 1], [0, 1, 1, 1, 2]])
    entries = rng.choices(values, k=torch.Size(shape).numel())
    return (
        torch.tensor(entries, device=device)
        .reshape(shape)
        .to(rng.choice([torch.int64, torch.bool, torch.float32]))
    )


@given(seeds)
def test_helpers_equal_the_originals(device, rng):
    batch, queries, past = (
        rng.randint(1, 3),
        rng.choice([1, rng.randint(1, 7)]),
        rng.choice([0, rng.randint(0, 6)]),
    )
    keys, shape, window = past + queries, (batch, queries), rng.choice([None, None, 0, rng.randint(1, 9)])
    dtype, is_causal = rng.choice([torch.float16, torch.bfloat16, torch.float32]), rng.random() < 0.7
    embeds, flat = (
        torch.zeros(*shape, 2, dtype=dtype, device=device),
        random_padding(rng, (batch, keys), device),
    )
    ready = random_padding(rng, (batch, 1, queries, rng.choice([keys, keys, 20])), device).float()
    mask, rows = rng.choice([None, flat, flat, ready]), rng.choice([None, queries])
    additive = torch.finfo(dtype).min * (ready != 1).to(dtype)
    for call in (
        lambda m: m._prepare_4d_causal_attention_mask(mask, shape, embeds, past, window),
        lambda m: m._prepare_4d_causal_attention_mask_for_sdpa(mask, shape, embeds, past, window),
        lambda m: m._prepare_4d_attention_mask(flat, dtype, rows),
        lambda m: m._prepare_4d_attention_mask_for_sdpa(flat, dtype, rows),
        lambda m: m._create_4d_causal_attention_mask(shape, dtype, device, past, window),
        lambda m: m.AttentionMaskConverter(is_causal, window).to_causal_4d(
            batch, queries, keys, dtype, device
        ),
        lambda m: m.AttentionMaskConverter(is_causal, window).to_4d(flat, queries, dtype, rows and keys),
        lambda m: m.AttentionMaskConverter._make_causal_mask(shape, dtype, device, past, window),
        lambda m: m.AttentionMaskConverter._unmask_unattended(additive, torch.finfo(dtype).min),
        lambda m: m.AttentionMaskConverter._ignore_causal_mask_sdpa(mask, embeds, past, window, is_causal),
    ):
        assert_same_outcome(call, original)


def test_signatures_equal_the_originals():
    def parameters(function):
        return [
            (parameter.name, parameter.default)
            for parameter in inspect.signature(function).parameters.values()
        ]

    for ours, theirs in (
        (legacy, original),
        (legacy.AttentionMaskConverter, original.AttentionMaskConverter),
    ):
        for name, function in inspect.getmembers(theirs, inspect.isfunction):
            if function.__module__ == original.__name__ and (name == "__init__" or not name.startswith("__")):
                assert parameters(getattr(ours, name)) == parameters(function), name


def test_a_window_keeps_one_key_more():
    mask = legacy._prepare_4d_causal_attention_mask(None, (1, 4), torch.zeros(1, 4, 8), 0, 2)
    assert rows_of(mask) == "1000 1100 1110 0111"


def test_under_compile_nothing_is_skipped(fresh_dynamo):
    build = torch.compile(
        legacy._prepare_4d_causal_attention_mask_for_sdpa, fullgraph=True, backend="aot_eager"
    )
    assert rows_of(build(torch.ones(1, 2), (1, 2), torch.zeros(1, 2, 8), 0)) == "10 11"


@pytest.mark.parametrize(
    ("valid", "positions", "rows"),
    [
        (None, [2, 3], "11100 11110"),
        ([[0, 1, 2]], [2], "01100"),
        ([[0, 1]], [2, 3], "01100 01110"),
        (None, [0, 0, 4], "10000 11000 11111"),
    ],
)
def test_with_cache_position(valid, positions, rows):
    valid = None if valid is None else torch.tensor(valid)
    mask = getattr(legacy, WITH_CACHE_POSITION)(
        valid, len(positions), 5, torch.float16, "cpu", -9.0, torch.tensor(positions), 1
    )
    assert (rows_of(mask), mask.min()) == (rows, -9)


@given(seeds)
def test_with_cache_position_equals_gemma_2s(rng):
    gemma2 = importlib.import_module("transformers.models.gemma2.modeling_gemma2")
    if not hasattr(gemma2, WITH_CACHE_POSITION):
        pytest.skip("needs transformers 4.44.2, which `make test-transformers` installs")
    batch, queries, keys = rng.randint(1, 3), rng.randint(1, 6), rng.randint(1, 12)
    positions = rng.choice(
        [torch.arange(queries) + rng.randint(0, 6), torch.tensor(rng.choices(range(12), k=queries))]
    )
    shape = rng.choice([(batch, rng.randint(1, keys)), (batch, keys), (1, keys), (batch, 1, queries, keys)])
    mask, dtype = (
        rng.choice([None, *[random_padding(rng, shape, "cpu")] * 3]),
        rng.choice([torch.float16, torch.bfloat16, torch.float32]),
    )
    arguments = mask, queries, keys, dtype, torch.device("cpu"), torch.finfo(dtype).min, positions, batch
    assert_same_outcome(lambda module: getattr(module, WITH_CACHE_POSITION)(*arguments), gemma2)
