"""Input as people pass it gives what clean input gives, and mistakes get clear errors."""

import sys

import numpy as np
import pytest
import torch
from cases import rows_of

import pymask as pm

T = torch.tensor
VALID = T([[0, 1, 1, 1], [1, 1, 0, 1]])
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
OTHERS = [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]


def spellings(clean, dtypes):
    array = clean.numpy()
    frozen = array.copy()
    frozen.flags.writeable = False
    yield from (clean.to(dtype) for dtype in dtypes)
    yield from (clean.tolist(), tuple(clean.tolist()), list(array), array, frozen)
    yield from (
        array.astype(">i4"),
        array.astype(np.uint8),
        np.asfortranarray(array),
        array[::-1].copy()[::-1],
    )
    yield from (
        clean.t().contiguous().t(),
        clean.repeat_interleave(3, -1)[..., 1::3],
        torch._neg_view(-clean),
    )
    yield torch.nn.Parameter(clean, requires_grad=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("build", "clean", "dtypes"),
    [
        (lambda x, **options: (pm.causal() & pm.padding(x)).to_dense(4, **options), VALID, INTEGERS + OTHERS),
        (lambda x, **options: pm.causal_mask(VALID, x, **options), VALID, INTEGERS + OTHERS),
        (lambda x, **options: pm.padding_mask(x, **options), VALID, INTEGERS + OTHERS),
        (lambda x, **options: pm.padding(x).to_sdpa(4, **options)["attn_mask"], VALID, INTEGERS + OTHERS),
        (lambda x, **options: pm.padding(x).to_varlen(4).indices, VALID, INTEGERS + OTHERS),
        (lambda x, **options: pm.padding(lengths=x).to_sdpa(4, **options)["attn_mask"], T([1, 3]), INTEGERS),
        (lambda x, **options: pm.documents(x).to_dense(4, **options), VALID * 100, INTEGERS),
        (lambda x, **options: pm.groups(x).to_dense(4, **options), VALID, INTEGERS),
        (lambda x, **options: pm.documents(position_ids=x).to_dense(4, **options), VALID.cumsum(1), INTEGERS),
        (lambda x, **options: pm.documents(cu_seqlens=x).to_dense(4, **options), T([0, 1, 4]), INTEGERS),
        (lambda x, **options: pm.chunked(2).at(x).to_dense(4, **options), VALID.cumsum(1), INTEGERS),
        (lambda x, **options: pm.query_padding(x).to_dense(4, **options), VALID, INTEGERS + OTHERS),
        (lambda x, **options: pm.documents(lengths=x).to_dense(4, **options), VALID, INTEGERS),
        (lambda x, **options: pm.documents(VALID, query_ids=x).to_dense(4, **options), VALID, INTEGERS),
        (lambda x, **options: pm.key_ranges(VALID, x).to_dense(4, **options), VALID.cumsum(1), INTEGERS),
        (lambda x, **options: pm.tree([-1, -1], start=x).to_dense(4, **options), T([0, 2]), INTEGERS),
        (lambda x, **options: pm.prefix(x).to_dense(4, **options), T([1, 3]), INTEGERS),
        (lambda x, **options: pm.causal().to_dense(2, 4, q_offset=x, **options), T([0, 2]), INTEGERS),
        (
            lambda x, **options: pm.causal().to_dense(4, q_offset=0, kv_indices=x, **options),
            VALID.cumsum(1),
            INTEGERS,
        ),
        (lambda x, **options: pm.causal().to_dense(4, q_indices=x, **options), VALID.cumsum(1), INTEGERS),
    ],
)
def test_every_spelling_of_a_tensor(build, clean, dtypes, backend):
    expected = build(clean, backend="python")
    for spelling in spellings(clean, dtypes):
        for name in ("auto", backend):
            assert torch.equal(build(spelling, backend=name), expected), spelling


def test_numpy_scalars_ranges_and_padding_that_requires_grad():
    two = np.int32(2)
    mask = pm.sliding_window(two) & pm.prefix(np.int64(3)) & pm.padding(torch.ones(4, requires_grad=True))
    dense = mask.to_dense(two, np.uint8(4), q_indices=range(1, 3), dtype=torch.float32, fill=np.float32(-9))
    assert rows_of(dense) == "1100 0110"
    assert not dense.requires_grad
    assert rows_of(pm.causal().to_dense(1, 3, q_offset=np.int64(1), unmask_empty_rows=np.True_)) == "110"


def test_a_batch_of_one_goes_with_any_batch(backend):
    shared = pm.documents([0, 0, 1, 1])
    expected = pm.padding(VALID).to_dense(4) & shared.to_dense(4)
    assert torch.equal((shared & pm.padding(VALID)).to_dense(4, backend=backend), expected)
    out = torch.empty(3, 1, 4, 4, dtype=torch.bool)
    assert torch.equal(shared.to_dense(4, out=out, backend=backend), shared.to_dense(4, batch_size=3))


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 0, 0)])
def test_empty_sizes(batch, q_len, kv_len, backend):
    ids = torch.zeros(batch, kv_len, dtype=torch.int64)
    mask = pm.padding(ids) & pm.documents(position_ids=ids) & pm.tree(ids - 1) & pm.causal().at(ids)
    dense = mask.to_dense(q_len, kv_len, backend=backend, unmask_empty_rows=True, dtype=torch.float16)
    assert dense.shape == (batch, 1, q_len, kv_len)
    assert mask.to_block_mask(q_len, kv_len, backend=backend).kv_indices.shape == (
        batch,
        1,
        q_len > 0,
        kv_len > 0,
    )
    assert pm.padding_mask([[]]).shape == (1, 1, 1, 0)


def test_lists_and_0_dim_cpu_tensors_go_with_any_device():
    mask = pm.padding(VALID.to("meta")) & pm.documents([0, 0, 1, 1])
    assert mask.to_dense(4, q_offset=T(0)).is_meta
    assert pm.padding(VALID).to_dense(4, device="meta").is_meta
    with torch.device("meta"):
        assert pm.documents([0, 0]).to_dense(2).is_meta
        assert pm.padding(VALID).to_dense(4).is_cpu


def many(count):
    mask = pm.causal()
    for _ in range(count - 1):
        mask &= pm.causal()
    return mask


def heads(count):
    return pm.per_head([pm.sliding_window(head + 1) for head in range(count)])


def test_the_limit_on_patterns_is_for_each_head():
    mask = pm.per_head([many(63), many(1)]) & pm.per_head([~many(1), many(63)])
    assert rows_of(mask.to_dense(2)) == "00 00 10 11"


def test_repeated_negation_and_at_do_not_nest():
    mask = many(64)
    for _ in range(3001):
        mask = ~mask.at([0, 1]) if _ % 1000 == 0 else ~mask
    assert rows_of(mask.to_dense(2)) == "01 00"


QKV = torch.zeros(3, 2, 4, 4, 8)
WRONG_CONSTRUCTIONS = [
    (lambda: pm.sliding_window(0), ValueError, "size must be from 1.*got 0"),
    (lambda: pm.sliding_window(2.0), TypeError, r"size must be an int, got 2.0"),
    (lambda: pm.sliding_window(True), TypeError, "size"),
    (lambda: pm.sliding_window(T([2])), TypeError, "size"),
    (lambda: pm.sliding_window(2, sinks=-1), ValueError, "sinks"),
    (lambda: pm.sliding_window(sys.maxsize + 1), ValueError, "size"),
    (lambda: pm.chunked(10**5000), ValueError, "size.*bits"),
    (lambda: pm.window(left=-1, right=0), ValueError, "left.*Use None"),
    (lambda: pm.window(left=1), TypeError, "right"),
    (lambda: pm.dilated(0), ValueError, "step"),
    (lambda: pm.prefix(1.5), TypeError, "length"),
    (lambda: pm.prefix(np.True_), TypeError, "length"),
    (lambda: pm.prefix(VALID), ValueError, r"length must be 0-dim or \[B\], got shape \[2, 4\]"),
    (lambda: pm.padding(), TypeError, "exactly one"),
    (lambda: pm.padding(VALID, lengths=[1, 2]), TypeError, "exactly one"),
    (lambda: pm.padding(VALID[:, :, None]), ValueError, r"valid must be \[N\], \[B, N\]"),
    (lambda: pm.padding([[1, 1], [1]]), ValueError, "valid"),
    (lambda: pm.padding(["1"]), TypeError, "valid"),
    (lambda: pm.padding("11"), TypeError, "valid"),
    (lambda: pm.padding(np.array(["1"])), TypeError, "valid"),
    (lambda: pm.padding(VALID.to_sparse()), TypeError, "dense"),
    (lambda: pm.padding(VALID.cfloat()), TypeError, "complex"),
    (lambda: pm.padding(torch.ones(1).expand(2**31)), ValueError, "no size above"),
    (lambda: pm.documents(VALID.float()), TypeError, "ids must have an integer dtype, got torch.float32"),
    (lambda: pm.documents([2**63]), ValueError, "ids"),
    (lambda: pm.documents(range(2**40)), ValueError, "ids"),
    (lambda: pm.documents(VALID, position_ids=VALID), TypeError, "exactly one"),
    (lambda: pm.documents(cu_seqlens=[]), ValueError, "cu_seqlens"),
    (lambda: pm.documents(cu_seqlens=VALID), ValueError, "1-D"),
    (lambda: pm.documents(lengths=[2], query_ids=[0]), TypeError, "query_ids only with ids"),
    (lambda: pm.documents(VALID, seq_len=4), TypeError, "seq_len only with cu_seqlens"),
    (lambda: pm.neighborhood((), 1), ValueError, "at least one axis"),
    (lambda: pm.neighborhood((4, 4), (3,)), ValueError, "one for each of 2 axes"),
    (lambda: pm.neighborhood((4, 5), 3, dilation=2), ValueError, r"axis 0, 4, got 3 \* 2"),
    (lambda: pm.neighborhood(9, 3, stride=4), ValueError, "stride must be at most size"),
    (lambda: pm.neighborhood(9, 3.0), TypeError, "size must be an int"),
    (lambda: pm.neighborhood(9, 3, causal="yes"), TypeError, "causal"),
    (lambda: pm.key_ranges([0, 1], VALID), ValueError, "end must have the rank"),
    (lambda: pm.key_ranges([0.5], [1]), TypeError, "start must have an integer dtype"),
    (lambda: pm.selected(VALID), ValueError, r"indices must be \[B, Q, n\]"),
    (lambda: pm.selected(VALID[None], block_size=0), ValueError, "block_size must"),
    (lambda: pm.from_dense(VALID.float()), TypeError, "== 0"),
    (lambda: pm.from_mask_mod(lambda q, k: k <= q), TypeError, "must take"),
    (lambda: pm.tree_positions([0]), ValueError, "an earlier node"),
    (lambda: pm.causal().to_mha(2, num_heads=0), ValueError, "num_heads must"),
    (lambda: pm.causal().to(1.5), TypeError, "device must"),
    (lambda: pm.causal() and pm.full(), TypeError, "no truth value"),
    (lambda: pm.causal() & VALID, TypeError, "another Mask"),
    (lambda: pm.Mask("causal"), TypeError, "pattern"),
    (lambda: many(65), ValueError, "at most 64 patterns for each head, got 65"),
    (lambda: pm.per_head([many(64), many(2)]) & pm.full(), ValueError, "for each head, got 65"),
    (lambda: pm.per_head([]), ValueError, "got none"),
    (lambda: pm.per_head(pm.causal()), TypeError, "masks must be a list"),
    (lambda: pm.per_head([pm.causal(), VALID]), TypeError, r"masks\[1\]"),
    (lambda: (heads(2) & heads(3)).to_dense(2), ValueError, "1 head, or 2 like the rest.*got 3"),
    (lambda: heads(2).to_varlen(2), ValueError, "one mask for all heads"),
    (lambda: heads(2).draw(2, head=2), ValueError, "head must be from 0 to 1"),
    (lambda: pm.attention(*QKV, heads(2)), ValueError, "1 head, query's 4"),
    (lambda: pm.causal().to_block_mask(4, block_size=0), ValueError, "block_size"),
    (lambda: pm.causal().to_block_mask(4, block_size=(1, 2, 3)), ValueError, "block_size"),
    (lambda: pm.causal().to_block_mask(2**31 - 1), ValueError, "at most"),
    (lambda: pm.causal().to_varlen(2**30, batch_size=4), ValueError, "int32"),
    (lambda: pm.padding(VALID).draw(4, sample=2), ValueError, "sample"),
    (lambda: pm.causal().to_dense(2, backend="cuda"), ValueError, "backend"),
    (lambda: pm.causal().to_sdpa(2, dtype=torch.int8), TypeError, "dtype"),
    (lambda: pm.causal_mask([[1]]), TypeError, "inputs"),
    (lambda: pm.causal_mask(VALID[0]), ValueError, "inputs"),
    (lambda: pm.causal_mask(T([[7]]), T([[1, 1]]), past_len=4), ValueError, "5 tokens, got 2"),
    (lambda: pm.causal_mask(T([[7]]), T([[1, 1]])), ValueError, "1 tokens, got 2"),
    (lambda: pm.causal_mask(VALID, past_len=T([1])), ValueError, "kv_len"),
    (lambda: pm.causal_mask(VALID, past_len=-1), ValueError, "past_len"),
    (lambda: pm.causal_mask(VALID[:1], VALID), ValueError, "batch"),
    (lambda: pm.causal_mask(VALID, VALID.to("meta")), ValueError, "device"),
    (lambda: pm.causal_mask(VALID, VALID * 2), ValueError, "attention_mask must hold only 0 and 1"),
    (lambda: pm.padding_mask(T([[-1e9, 0.0, 0.0]])), ValueError, "additive"),
    (lambda: pm.padding_mask(T([[1, 1, 2, 2, 0]])), ValueError, r"documents\), got 2 at index \[0, 2\]"),
    (lambda: pm.attention(*QKV, VALID), TypeError, "mask"),
    (lambda: pm.attention(*QKV[:, 0], pm.causal()), ValueError, "query"),
    (lambda: pm.attention(QKV[0], *QKV[1:, :, :2], pm.causal()), ValueError, "enable_gqa"),
    (lambda: pm.attention(*QKV[:2], QKV[2, :, :, :3], pm.causal()), ValueError, "value"),
    (lambda: pm.attention(*QKV[:2], QKV[2].half(), pm.causal()), TypeError, "dtype"),
    (lambda: pm.attention(*QKV[:, :1], pm.padding(VALID)), ValueError, "batch"),
    (lambda: pm.attention(*QKV, pm.causal(), q_offset=T([0, 1], device="meta")), ValueError, "device"),
    (lambda: pm.attention(*QKV, pm.causal(), dropout_p=2), ValueError, "dropout_p"),
]


@pytest.mark.parametrize(
    ("call", "kind", "message"), WRONG_CONSTRUCTIONS, ids=[c[2] for c in WRONG_CONSTRUCTIONS]
)
def test_mistakes(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert type(caught.value) is kind


WRONG_OUTPUTS = [
    (pm.causal(), {"q_len": 4.0}, TypeError, "q_len"),
    (pm.causal(), {"kv_len": True}, TypeError, "kv_len"),
    (pm.causal(), {"q_len": -1}, ValueError, "q_len"),
    (pm.causal(), {"q_len": 2**31}, ValueError, "q_len"),
    (pm.causal(), {"q_len": 2**30, "out": None}, ValueError, r"2\*\*40"),
    (pm.causal(), {"q_len": 3}, ValueError, r"out must be \[B, 1, 3, 3\]"),
    (pm.causal(), {"q_offset": 2**60 + 1}, ValueError, "q_offset"),
    (pm.causal(), {"q_offset": T(-(2**63))}, ValueError, "q_offset"),
    (pm.causal(), {"q_offset": T(1.0)}, TypeError, "q_offset"),
    (pm.causal(), {"q_offset": 0, "q_indices": range(4)}, ValueError, "both"),
    (pm.causal(), {"q_indices": [0, 1]}, ValueError, "q_len=4"),
    (pm.causal(), {"kv_indices": range(4)}, ValueError, "needs q_offset or q_indices"),
    (
        pm.causal(),
        {"kv_indices": range(4), "kv_offset": 1, "q_offset": 0},
        ValueError,
        "kv_offset or kv_indices",
    ),
    (pm.causal(), {"kv_indices": [0, 1], "kv_len": 4, "q_offset": 0}, ValueError, "kv_len=4"),
    (pm.causal(), {"kv_indices": [0.5] * 4, "q_offset": 0}, TypeError, "kv_indices"),
    (heads(2), {}, ValueError, r"out must be \[B, 2, 4, 4\]"),
    (heads(2), {"out": torch.zeros(1, 1, 4, 4).expand(1, 2, 4, 4)}, ValueError, "overlap itself"),
    (pm.causal(), {"dtype": torch.float32}, ValueError, "dtype must be that of out"),
    (pm.causal(), {"dtype": torch.int32}, TypeError, "dtype"),
    (pm.causal(), {"fill": -1e9}, ValueError, "fill.*65504"),
    (pm.causal(), {"fill": float("nan")}, ValueError, "fill"),
    (pm.causal(), {"fill": "-inf"}, TypeError, "fill"),
    (pm.causal(), {"fill": -1.0, "out": None}, ValueError, "floating dtype"),
    (pm.causal(), {"batch_size": 3}, ValueError, "batch_size"),
    (pm.causal(), {"device": "meta"}, ValueError, "device"),
    (pm.causal(), {"device": "gpu"}, ValueError, "device"),
    (pm.causal(), {"unmask_empty_rows": "no"}, TypeError, "unmask_empty_rows"),
    (pm.causal(), {"out": torch.zeros(1, 1, 1, 4).expand(1, 1, 4, 4)}, ValueError, "overlap itself"),
    (
        pm.causal(),
        {"out": torch.zeros(40).as_strided((2, 1, 4, 4), (8, 0, 4, 1))},
        ValueError,
        "overlap itself",
    ),
    (pm.causal(), {"out": torch.zeros(1, 1, 4, 4).mT}, ValueError, "last stride"),
    (pm.causal(), {"out": torch.zeros(1, 1, 4, 4, requires_grad=True)}, ValueError, "grad"),
    (pm.causal(), {"out": torch.zeros(1, 1, 4, 4, dtype=torch.uint8)}, TypeError, "out"),
    (pm.causal(), {"out": np.zeros((1, 1, 4, 4))}, TypeError, "out"),
    (pm.padding(VALID[:, :3]), {}, ValueError, "4 tokens.*got 3"),
    (pm.chunked(2).at([0, 1]), {}, ValueError, "positions must cover"),
    (pm.padding(VALID.repeat(2, 1)), {}, ValueError, "batch of 1, or 2 like out, got 4"),
    (
        pm.padding(VALID) & pm.prefix([1, 2, 3]),
        {},
        ValueError,
        "length must have a batch of 1, or 2 like valid",
    ),
    (pm.padding(VALID.to("meta")), {}, ValueError, "device of out"),
    (pm.padding(VALID) & pm.groups(VALID.to("meta")), {"out": None}, ValueError, "device of valid"),
    (pm.padding(-VALID), {}, ValueError, "only 0 and 1"),
    (pm.padding(VALID / 0), {}, ValueError, "only 0 and 1"),
    (pm.documents(cu_seqlens=[0, 3, 2]), {}, ValueError, "sorted"),
    (pm.documents(cu_seqlens=[1, 4]), {}, ValueError, "start at 0"),
    (pm.documents(lengths=[5, -1]), {}, ValueError, "lengths must each be from 0"),
    (pm.documents(cu_seqlens=[0, 7], seq_len=4), {}, ValueError, "a batch times seq_len=4"),
    (pm.documents(VALID, query_ids=[0]), {}, ValueError, "query_ids is read by row"),
    (pm.query_padding([1]), {}, ValueError, "valid is read by row"),
    (pm.key_ranges([0], [1]), {}, ValueError, "start is read by row"),
    (pm.selected([[[0]]], block_size=2), {}, ValueError, "must have 2 rows"),
    (pm.from_dense(VALID.T.bool()), {}, ValueError, "must have 4 columns"),
    (pm.tree([-1], start=T(-1)), {}, ValueError, "start must be from 0"),
    (pm.tree([-1, 1]), {}, ValueError, "earlier node"),
    (pm.tree([-2, 0]), {}, ValueError, "earlier node"),
    (pm.groups(np.full(4, 2**63, np.uint64)), {}, ValueError, "fit int64"),
]


@pytest.mark.parametrize(
    ("mask", "arguments", "kind", "message"), WRONG_OUTPUTS, ids=[c[3] for c in WRONG_OUTPUTS]
)
def test_mistakes_are_caught_before_out_is_written(mask, arguments, kind, message, backend):
    out = torch.full((2, 1, 4, 4), 7, dtype=torch.float16)
    with pytest.raises(kind, match=message) as caught:
        mask.to_dense(**{"q_len": 4, "out": out, **arguments}, backend=backend)
    assert type(caught.value) is kind
    assert (out == 7).all()


def test_out_may_not_overlap_an_input(backend):
    memory = torch.ones(20, dtype=torch.bool)
    out = memory[:16].view(1, 1, 4, 4)
    with pytest.raises(ValueError, match="overlaps valid"):
        pm.padding(memory[15:19]).to_dense(4, out=out, backend=backend)
    assert (
        rows_of((pm.padding(memory[16:]) & pm.causal()).to_dense(4, out=out, backend=backend))[:4] == "1000"
    )


def test_autograd_notices_a_saved_out_being_overwritten(backend):
    out, weight = torch.zeros(1, 1, 2, 2), torch.ones(2, requires_grad=True)
    loss = (out * weight).sum()
    pm.causal().to_dense(2, out=out, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_one_wrong_flag_is_found_anywhere(dtype, step):
    valid = torch.ones(2, 300 * step, dtype=dtype)[:, ::step]
    assert pm.padding(valid).to_dense(1, 300).all()
    for sample, token in torch.ones(2, 300).nonzero().tolist():
        valid[sample, token] = (2, torch.iinfo(dtype).min)[token % 2]
        with pytest.raises(ValueError, match="only 0 and 1"):
            pm.padding(valid).to_dense(1, 300)
        valid[sample, token] = 1
