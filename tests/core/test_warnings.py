"""Calls that are legal and surely not meant, and input whose meaning is plain."""

import re
import warnings

import pytest
import torch

import pymask as pm

pytestmark = pytest.mark.filterwarnings("error::pymask.MaskWarning")

VALID = torch.tensor([[0, 0, 1, 1, 1, 1]])
CROPPED = pm.sliding_window(3) & pm.padding(VALID)
FLATTENED = pm.documents(cu_seqlens=[0, 2, 3, 4, 6])
TREE = pm.tree([-1, 0, 0], start=4)
STEP = torch.zeros(1, 1)


def attend(mask, batch, q_len, kv_len, **geometry):
    return pm.attention(torch.ones(batch, 1, q_len, 4), *torch.ones(2, batch, 1, kv_len, 4), mask, **geometry)


def rows(mask):
    return " ".join("".join(map(str, row)) for row in mask.flatten(0, 2).int().tolist())


SLIPS = {
    "dense": (lambda: CROPPED.to_dense(1, 3), "kv_len=6.*kv_offset=3.*q_offset=2"),
    "sdpa": (lambda: CROPPED.to_sdpa(1), "kv_len=6"),
    "blocks": (lambda: CROPPED.to_block_mask(1, 3), "kv_offset=3"),
    "mha": (lambda: CROPPED.to_mha(1, 3, num_heads=1), "kv_offset=3"),
    "intervals": (lambda: CROPPED.to_intervals(1, 3), "kv_offset=3"),
    "count": (lambda: CROPPED.count(1, 3), "kv_offset=3"),
    "attention": (lambda: attend(CROPPED, 1, 1, 3), "kv_offset=3"),
    "varlen": (lambda: CROPPED.to_varlen(3), r"to_varlen\(6\)"),
    "ids": (lambda: pm.documents(VALID).to_dense(3), "ids covers 6"),
    "positions": (lambda: pm.causal().at(VALID).to_dense(3), "positions covers 6"),
    "tree": (lambda: TREE.to_dense(3), "kv_len=7"),
    "tree with an offset": (lambda: TREE.to_dense(3, q_offset=4), "kv_len=7"),
    "trees": (lambda: pm.tree([-1], start=torch.tensor([1, 4])).to_dense(1, 4), "kv_len=5"),
    "outrun": (lambda: pm.causal_mask(STEP, VALID, past_len=5, kv_len=3), "kv_offset=3"),
    "outrun by a tensor": (lambda: pm.causal_mask(STEP, past_len=torch.tensor([3]), kv_len=3), "kv_offset=1"),
    "flattened": (lambda: FLATTENED.to_dense(3, batch_size=2), "seq_len=3"),
    "flattened beside padding": (lambda: (FLATTENED & pm.padding(torch.ones(2, 3))).to_sdpa(3), "seq_len=3"),
    "flattened blocks": (lambda: FLATTENED.to_block_mask(3), "seq_len=3"),
    "flattened attention": (lambda: attend(FLATTENED, 2, 3, 3), "seq_len=3"),
    "flattened varlen": (lambda: FLATTENED.to_varlen(3, batch_size=2), "seq_len=3"),
    "at": (lambda: pm.documents(VALID).at(VALID), "q_indices and kv_indices"),
    "at twice": (lambda: pm.causal().at(VALID).at(VALID), "innermost"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_warns_at_the_callers_line(name):
    call, advice = SLIPS[name]
    with pytest.warns(pm.MaskWarning, match=advice) as caught:
        call()
    assert [warning.filename for warning in caught] == [__file__]


def test_the_advice_gives_the_right_mask_or_the_same_one_quietly():
    assert rows(CROPPED.to_dense(1, 6)) == "000111"
    assert rows(CROPPED.to_dense(1, 3, kv_offset=3)) == "111"
    assert rows(CROPPED.to_dense(1, 3, q_offset=2)) == "001"
    assert rows(TREE.to_dense(3, 7)) == "1111100 1111110 1111101"
    assert rows(TREE.to_dense(1, 3, q_offset=4)) == "111"
    assert rows(pm.causal_mask(STEP, VALID, past_len=5, kv_len=3, kv_offset=3)) == "111"
    assert (
        rows(FLATTENED.to_dense(3, batch_size=1)) == rows(FLATTENED.to_dense(3, q_offset=0)) == "110 110 001"
    )
    assert rows(pm.documents(cu_seqlens=[0, 2, 3, 4, 6], seq_len=3).to_dense(3)) == "110 110 001 100 011 011"


def test_sound_calls_pictures_and_traces_are_quiet(fresh_dynamo):
    assert rows(FLATTENED.to_dense(1, 3)) == "001"  # a decode step part of the way through
    assert rows(FLATTENED.to_dense(6, batch_size=2)[1:, :, :1]) == "110000"
    assert rows(pm.causal_mask(STEP, VALID, past_len=2, kv_len=6)) == "001000"
    assert rows(CROPPED.to_dense(1, 3, q_indices=[4])) == "001"
    assert (pm.causal() & pm.documents(VALID)).at(VALID).count(6).shape == (1, 1, 6)
    assert CROPPED.draw(1, 3).startswith("q 2 ··■")

    def traced(valid):
        return (pm.padding(valid).at(valid) & TREE).to_dense(3), pm.causal_mask(valid, past_len=5, kv_len=3)

    assert rows(torch.compile(traced, fullgraph=True, backend="eager")(VALID)[0]) == "000 000 001"


@pytest.mark.parametrize(("valid", "past_len"), [(VALID, 3), (VALID[:, 2:], 5)])
def test_the_advice_for_a_cropped_cache_leads_to_its_mask(valid, past_len):
    """The cache holds the last three of five tokens, and the caller mixed up the two counts."""
    with pytest.raises(ValueError, match="must cover") as caught:
        pm.causal_mask(STEP, valid, past_len=past_len, sliding_window=3)
    advice = {
        name: int(value) for name, value in re.findall(r"(past_len|kv_offset)=(\d+)", str(caught.value))
    }
    assert rows(pm.causal_mask(STEP, valid, sliding_window=3, **advice)) == "0111"


def test_the_advice_for_a_forgotten_past_len_crops_nothing():
    with pytest.raises(ValueError, match=r"pass past_len=5\.") as caught:
        pm.causal_mask(STEP, VALID)
    assert "kv_offset" not in str(caught.value)
    assert rows(pm.causal_mask(STEP, VALID, past_len=5)) == "001111"


@pytest.mark.parametrize("kv_offset", [0, 10, torch.tensor(10)])
def test_the_advice_for_a_function_on_few_queries_allows_for_kv_offset(kv_offset):
    mask = pm.from_mask_mod(lambda b, h, q, k: k <= q)
    with pytest.raises(ValueError, match="needs q_offset") as caught:
        mask.to_dense(1, 4, kv_offset=kv_offset)
    advised = [
        eval(each, {"kv_offset": kv_offset}) for each in re.findall(r"q_offset=([^.]+)", str(caught.value))
    ]
    found = [rows(mask.to_dense(1, 4, q_offset=offset, kv_offset=kv_offset)) for offset in advised]
    assert found == ["1111", "1000"]


def test_a_0_dim_integer_is_a_size():
    two, three = torch.tensor(2), torch.tensor(3, dtype=torch.int32)
    assert repr(pm.sliding_window(two) & pm.chunked(three)) == "sliding_window(2) & chunked(3)"
    assert rows(pm.causal().to_dense(two, three, batch_size=torch.tensor(1))) == "110 111"
    assert rows(pm.causal_mask(STEP, past_len=two, sliding_window=two)) == "011"
    for unclear in (torch.tensor(2.0), torch.tensor(True), torch.tensor([2]), two.to("meta")):
        with pytest.raises(TypeError, match="q_len must be an int"):
            pm.causal().to_dense(unclear)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(2, 1, 3), (2, 1, 1, 3)])
def test_padding_may_have_unit_dimensions(dtype, shape):
    valid = torch.tensor([[0, 1, 1], [1, 1, 0]], dtype=dtype).view(shape)
    assert rows(pm.padding(valid).to_dense(1, 3)) == rows(pm.padding_mask(valid)) == "011 110"
    assert rows(pm.causal_mask(torch.zeros(2, 1), valid, past_len=2)) == "011 110"


@pytest.mark.parametrize(
    "unclear",
    [torch.zeros(2, 1, 1, 3), torch.tensor([[[[0, -1e4]]]]), torch.ones(2, 2, 3), torch.ones(2, 1, 3, 3)],
)
def test_an_additive_or_square_mask_is_not_padding(unclear):
    with pytest.raises(ValueError, match=r"additive|\[B, 1, 1, N\]"):
        pm.padding(unclear)


def test_the_warning_is_a_user_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert rows(CROPPED.to_dense(1, 3)) == "001"
