"""`assert_same_mask`."""

import re

import pytest
import torch
from cases import some_cases
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import pymask as pm
from pymask.testing import assert_same_mask


def test_the_count_and_the_first_cell_are_those_of_the_dense_masks():
    for case, dense, rng in some_cases(40, 400):
        assert_same_mask(case.mask, dense, **case.geometry)
        other = dense.clone()
        for _ in range(rng.randint(1, 3)):
            place = [rng.randrange(size) for size in dense.shape]
            other[(*place[:2], *(slice(at, at + rng.choice([1, 300])) for at in place[2:]))] ^= True
        differing = (other != dense).nonzero().tolist()
        if differing:
            sample, head, row, column = differing[0]
            text = (
                f" {len(differing)} cells?. The first is .{row}, {column}. of sample {sample} and head {head}"
            )
            with pytest.raises(AssertionError, match=text):
                assert_same_mask(other, case.mask, **case.geometry)


def test_the_message_has_a_picture():
    with pytest.raises(AssertionError) as caught:
        assert_same_mask(pm.sliding_window(2), lambda b, h, q, k: (k <= q) & (q - k <= 2), 4)
    assert str(caught.value).splitlines() == [
        "The masks differ in 2 cells. The first is (2, 0) of sample 0 and head 0, which b sees and a hides.",
        "Columns 0 to 3:",
        "       a     b     differ",
        "row 0  ■···  ■···  ····",
        "row 1  ■■··  ■■··  ····",
        "row 2  ·■■·  ■■■·  X···",
        "row 3  ··■■  ·■■■  ·X··",
    ]


def test_a_window_off_by_one_in_a_million_tokens():
    with pytest.raises(AssertionError, match=re.escape(f"{10**6 - 4096} cells. The first is (4096, 0)")):
        assert_same_mask(pm.sliding_window(4096), lambda b, h, q, k: (k <= q) & (q - k <= 4096), 10**6)


def test_every_form_agrees_with_every_other():
    valid = torch.arange(300) >= torch.tensor([[0], [40]])
    mask = pm.sliding_window(200) & pm.padding(valid)

    def function(b, h, q, k):
        return (k <= q) & (q - k < 200) & valid[b, k]

    forms = [
        *(mask, function, mask.to_dense(300), mask.to_dense(300, dtype=torch.bfloat16)[:, 0]),
        *(
            mask.to_block_mask(300, block_size=(64, 32)),
            create_block_mask(function, 2, None, 300, 300, "cpu"),
        ),
    ]
    for form in forms:
        assert_same_mask(mask, form, 300)
        assert_same_mask(form, function, 300, batch_size=2)
        with pytest.raises(AssertionError, match="of sample 1"):
            assert_same_mask(form, pm.sliding_window(200), 300, batch_size=2)


def test_tables_are_read_by_row_and_functions_by_position():
    mask, geometry = pm.sliding_window(3), {"q_offset": 7, "kv_offset": 4}
    for form in (mask.to_dense(2, 5, **geometry), mask.to_block_mask(2, 5, **geometry)):
        assert_same_mask(form, lambda b, h, q, k: (k <= q) & (q - k < 3), 2, 5, **geometry)
    assert_same_mask(pm.padding([0, 1]), pm.padding_mask([0, 1], dtype=torch.float16), 2)


def test_a_block_mask_is_what_flex_would_attend_to():
    """Its function is right, but one block is listed as full and another is left out."""
    counts, indices = torch.tensor([[[1, 0]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    blocks = BlockMask.from_kv_blocks(
        counts, indices, 1 - counts, indices, BLOCK_SIZE=2, mask_mod=lambda b, h, q, k: k <= q
    )
    with pytest.raises(AssertionError, match=r"5 cells. The first is \(2, 0\)"):
        assert_same_mask(pm.causal(), blocks, 4)


def test_a_function_is_not_tried_on_only_one_of_its_samples():
    valid = torch.tensor([[True, True], [False, True]])
    with pytest.raises(ValueError, match="batch_size"):
        assert_same_mask(pm.full(), lambda b, h, q, k: valid[b, k], 2)
    assert_same_mask(pm.full(), lambda b, h, q, k: valid[:1][b, k], 2)
    alike, unlike = (pm.padding(rows).to_block_mask(1, 2).mask_mod for rows in (valid[:1], valid))
    assert_same_mask(pm.full(), alike, 1, 2, q_offset=0)
    with pytest.raises(ValueError, match="batch_size"):
        assert_same_mask(pm.full(), unlike, 1, 2, q_offset=0)


@pytest.mark.parametrize(
    ("other", "options", "error"),
    [
        (torch.ones(2, 3, dtype=torch.bool), {}, AssertionError),
        (torch.ones(3, 2, 2, dtype=torch.bool), {}, AssertionError),
        (pm.full().to_block_mask(3), {}, AssertionError),
        (torch.ones(2, 2), {}, ValueError),
        (torch.ones(2, 2, dtype=torch.int64), {}, TypeError),
        ("causal", {}, TypeError),
        (pm.full(), {"offset": 1}, TypeError),
    ],
)
def test_what_cannot_be_compared(other, options, error):
    with pytest.raises(error):
        assert_same_mask(pm.padding(torch.ones(2, 2)), other, 2, **options)


def test_metadata_that_was_built_by_hand():
    packed, ends = pm.causal() & pm.documents(cu_seqlens=[0, 2, 5]), torch.tensor([0, 2, 5])
    ragged = pm.Ragged(None, None, ends, ends, 3, 3, (-1, 0))
    slices = pm.Slices(torch.tensor([[0, 2], [2, 5]]), torch.tensor([[0, 2], [2, 5]]), torch.tensor([1, 1]))
    for right in (ragged, slices, packed.to_intervals(5)):
        pm.testing.assert_same_mask(right, packed, 5)
    for wrong, text in [
        (ragged._replace(window_size=(1, 0)), r"first is \(4, 2\)"),
        (ragged._replace(max_seqlen_k=2), "past its maximum"),
        (ragged._replace(columns=torch.tensor([0, 1, 2, 2, 4])), "some key twice"),
        (slices._replace(types=torch.tensor([1, 2])), r"first is \(2, 3\)"),
        (slices._replace(k_ranges=torch.tensor([[0, 2], [2, 6]])), "outside its own sample"),
        (pm.Slices(*(each[[0, 1, 1]] for each in slices)), "some key twice"),
        (pm.causal().to_intervals(5), r"first is \(2, 0\)"),
    ]:
        with pytest.raises(AssertionError, match=text):
            pm.testing.assert_same_mask(wrong, packed, 5)
