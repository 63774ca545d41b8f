"""pymask.hf's mask functions against the installed transformers' own."""

import inspect

import pytest
import torch
from cases import DTYPES, assert_same_bits, assert_same_tables, seeds
from hypothesis import given
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from transformers import masking_utils as stock

import pymask as pm

REGISTRY = stock.ALL_MASK_ATTENTION_FUNCTIONS
TAKES_CACHE_POSITION = "cache_position" in inspect.signature(stock.sdpa_mask).parameters


def sizes(batch, q_len, kv_len, q_offset=0, device="cpu"):
    rows = {"q_length": q_len, "q_offset": q_offset, "device": device}
    if TAKES_CACHE_POSITION:
        rows = {"cache_position": torch.arange(q_len, device=device) + q_offset}
    return {"batch_size": batch, "kv_length": kv_len, **rows}


def random_request(rng, device):
    batch, q_len, past = (
        rng.randint(1, 3),
        rng.choice([1, rng.randint(1, 9)]),
        rng.choice([0, rng.randint(0, 9)]),
    )
    kv_offset, size = rng.choice([0, rng.randint(0, past)]), rng.randint(1, 12)
    kv_len = past + q_len - kv_offset + rng.choice([0, 0, 3])

    def table(choices, length=kv_offset + kv_len):
        return torch.tensor([rng.choices(choices, k=length) for _ in range(batch)], device=device)

    def offered(name, *arguments):
        return getattr(stock, name)(*arguments) if hasattr(stock, name) else stock.causal_mask_function

    function, local_size = rng.choice(
        [
            (stock.causal_mask_function, None),
            (getattr(stock, "bidirectional_mask_function", stock.causal_mask_function), None),
            (offered("sliding_window_causal_mask_function", size), size),
            (offered("sliding_window_bidirectional_mask_function", size), size),
            (offered("chunked_causal_mask_function", size, table([0, 1, 2], 1)[:, 0]), size),
        ]
    )
    for _ in range(rng.choice([0, 0, 1, 2, 3])):
        overlay = rng.choice(
            [
                offered("blockwise_overlay", table([-1, 0, 1])),
                offered("packed_sequence_mask_function", table([0, 0, 1]).cumsum(1)),
                offered("sliding_window_overlay", rng.randint(0, 5)),
                offered("padding_mask_function", table([True, True, False])),
            ]
        )
        function = rng.choice([stock.and_masks, stock.or_masks])(function, overlay)
        if rng.random() < 0.3 and hasattr(stock, "remap_positions_for_packed_sequence"):
            function = stock.remap_positions_for_packed_sequence(function, table(range(kv_len)))
    if rng.random() < 0.3 and hasattr(stock, "remap_positions_for_packed_sequence"):
        positions = table([1, 1, 1, 1, -2, 3]).cumsum(1) % (kv_offset + kv_len)
        ids = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
        function = stock.and_masks(
            stock.remap_positions_for_packed_sequence(function, positions),
            stock.packed_sequence_mask_function(rng.choice([ids, ids, ids // 2, ids % 2])),
        )
    valid = rng.choice([None, *(table([True] * ones + [False], past + q_len) for ones in (3, 30, 1000))])
    return {
        **sizes(batch, q_len, kv_len, rng.choice([past, past, torch.tensor(past, device=device)]), device),
        "kv_offset": kv_offset,
        "mask_function": function,
        "attention_mask": valid,
        "local_size": local_size,
        "allow_is_causal_skip": rng.random() < 0.5,
        "allow_is_bidirectional_skip": rng.random() < 0.3,
        "dtype": rng.choice(DTYPES[1:]),
        "use_vmap": rng.random() < 0.2,
    }


def assert_like_stock(actual, expected):
    assert (actual is None) == (expected is None)
    if expected is not None:
        assert_same_bits(actual.contiguous(), expected.contiguous())
        assert actual.untyped_storage().nbytes() <= expected.untyped_storage().nbytes()
        assert actual.is_contiguous() or not expected.is_contiguous()  # models write into these


@pytest.mark.parametrize("name", ["sdpa", "eager"])
@given(seeds)
def test_dense_masks_and_skips_equal_stock(device, name, rng):
    for _ in range(3):
        request = random_request(rng, device)
        expected = REGISTRY[name](**request)
        with pm.hf.enabled():
            assert_like_stock(REGISTRY[name](**request), expected)
        assert pm.hf.stats() == {"native": 1, "handed_back": 0}


@given(seeds)
def test_block_masks_equal_stock(monkeypatch, rng):
    # Stock compiles create_block_mask, which changes its speed and not its result.
    monkeypatch.setattr(stock, "create_block_mask", lambda _compile, **options: create_block_mask(**options))
    request = random_request(rng, "cpu")
    expected = REGISTRY["flex_attention"](**request)
    with pm.hf.enabled():
        actual = REGISTRY["flex_attention"](**request)
    assert pm.hf.stats() == {"native": 1, "handed_back": 0}
    assert (actual.shape, actual.BLOCK_SIZE) == (expected.shape, expected.BLOCK_SIZE)
    assert_same_tables(actual, expected)
    assert torch.equal(*(create_mask(mask.mask_mod, *mask.shape, "cpu") for mask in (actual, expected)))


IDS = torch.tensor([[0, 0, 1, 1, 0, 2], [3, 3, 3, -1, -1, 4]])
EXPRESSIBLE = [
    lambda b, h, q, k: q - k < 3,
    lambda b, h, q, k: k - q >= 2,
    lambda b, h, q, k: (q > k + 1) | (k == q),
    lambda b, h, q, k: (q - k).abs() > 1,
    lambda b, h, q, k: abs(q - k - 1) <= 2,
    lambda b, h, q, k: ~(k < 2) & (k != q - 1),
    lambda b, h, q, k: k >= 3,
    lambda b, h, q, k: (IDS[b, q] >= 0) & (k <= q),
    lambda b, h, q, k: IDS[b, q] >= 0,
    lambda b, h, q, k: IDS[b, q] >= IDS[b, k],
    lambda b, h, q, k: IDS[b, q] != IDS[b, k],
    lambda b, h, q, k: IDS[b, q] // 2 == IDS[b, k] // 2,
    lambda b, h, q, k: (q + k) % 2 == 0,
    lambda b, h, q, k: (k <= q) & (h == 0),
    lambda b, h, q, k: (k <= q) | (b == 1),
    lambda b, h, q, k: (q < 3) & (k <= q),
    lambda b, h, q, k: torch.where(q > 2, k <= q, k >= q),
    lambda b, h, q, k: IDS[b, q] == IDS.flip(0)[b, k],
    lambda b, h, q, k: IDS[0][q] == IDS[0][k],
    lambda b, h, q, k: IDS[b, q - 1] == IDS[b, k - 1],
    lambda b, h, q, k: (IDS > 0)[b, q] & (k <= q),
    lambda b, h, q, k: (q + 1) // 2 == k // 2,
    lambda b, h, q, k: q // 2 == k // 3,
    lambda b, h, q, k: k <= q - torch.tensor(1),
    lambda b, h, q, k: k <= q - 0.5,
]
INEXPRESSIBLE = [
    lambda b, h, q, k: (q * k) % 2 == 0,
    lambda b, h, q, k: (k <= q) & (IDS[b, q - k] > 0),
]


@pytest.mark.parametrize("function", EXPRESSIBLE + INEXPRESSIBLE)
def test_a_users_function_is_built_exactly_or_handed_back(function):
    request = {**sizes(2, 6, 6), "mask_function": function, "allow_is_causal_skip": False, "use_vmap": True}
    expected = REGISTRY["sdpa"](**request)
    with pm.hf.enabled():
        assert_like_stock(REGISTRY["sdpa"](**request), expected)
    assert pm.hf.stats() == {"native": function in EXPRESSIBLE, "handed_back": function in INEXPRESSIBLE}


def test_stocks_errors_are_not_hidden():
    request = {
        **sizes(2, 7, 7),
        "mask_function": stock.packed_sequence_mask_function(IDS),
        "allow_is_causal_skip": False,
    }
    with pm.hf.enabled(), pytest.raises(IndexError):
        REGISTRY["sdpa"](**request)


@pytest.mark.parametrize(
    ("make", "is_native"),
    [
        (lambda ids: stock.sliding_window_causal_mask_function(3), True),
        (lambda ids: stock.chunked_causal_mask_function(2, ids[:, 0]), True),
        (
            lambda ids: stock.and_masks(stock.causal_mask_function, stock.packed_sequence_mask_function(ids)),
            True,
        ),
        (lambda ids: EXPRESSIBLE[5], True),
        (lambda ids: INEXPRESSIBLE[0], False),
        (lambda ids: EXPRESSIBLE[-1], True),
    ],
)
def test_under_fullgraph_compile(fresh_dynamo, make, is_native):
    def build(ids):
        return REGISTRY["eager"](**sizes(2, 6, 6), mask_function=make(ids), attention_mask=ids > 0)

    graphs, expected = [], build(IDS)
    compiled = torch.compile(build, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with pm.hf.enabled():
        for _ in range(2):
            assert_same_bits(compiled(IDS), expected)
            build(IDS)  # counting this must not recompile
    assert ["pymask.dense" in graph.code for graph in graphs] == [is_native]
    assert sum(pm.hf.stats().values()) == 2


def test_a_block_mask_under_fullgraph_compile(fresh_dynamo):
    def build(valid):
        function = stock.sliding_window_causal_mask_function(150)
        return REGISTRY["flex_attention"](**sizes(2, 300, 400), mask_function=function, attention_mask=valid)

    valid = torch.arange(300) >= torch.tensor([[0], [140]])
    with pm.hf.enabled():
        actual, expected = torch.compile(build, fullgraph=True, backend="aot_eager")(valid), build(valid)
    assert_same_tables(actual, expected)
