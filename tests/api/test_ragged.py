"""ragged_positions and shared_prompts."""

import itertools

import pytest
import torch
from cases import rows_of, seeds
from hypothesis import given

import pymask as pm


@given(rng=seeds)
def test_each_sequences_queries_are_its_last_tokens(rng, device):
    keys = [rng.randint(0, 5) for _ in range(rng.randint(0, 5))]
    queries = [rng.randint(0, length) for length in keys]
    of_queries, of_keys = (
        torch.tensor([0, *itertools.accumulate(each)], device=device).int() for each in (queries, keys)
    )
    expected = [
        end - back
        for end, count in zip(of_keys[1:].tolist(), queries, strict=True)
        for back in range(count, 0, -1)
    ]
    assert pm.ragged_positions(of_queries, of_keys).tolist() == expected
    assert pm.ragged_positions(of_queries, of_keys, q_len=len(expected) + 2).tolist() == [*expected, -1, -1]


def test_a_ragged_causal_batch_hides_the_future_and_its_natural_spelling_warns():
    natural = pm.causal() & pm.documents([0, 0, 0, 1, 1, 1, 1], query_ids=[0, 0, 0, 1])
    with pytest.warns(pm.MaskWarning, match="ragged_positions"):
        natural.count(4, 7)
    positions = pm.ragged_positions([0, 3, 4], [0, 3, 7])
    for mask in (natural, pm.causal() & pm.documents(cu_seqlens=[0, 3, 7])):
        assert rows_of(mask.to_dense(4, 7, q_indices=positions)) == "1000000 1100000 1110000 0001111"


def test_positions_compile_with_a_length(fresh_dynamo):
    compiled = torch.compile(lambda q, k: pm.ragged_positions(q, k, q_len=3), backend="eager", fullgraph=True)
    assert compiled(torch.tensor([0, 1, 3]), torch.tensor([0, 4, 7])).tolist() == [3, 5, 6]


@given(rng=seeds)
def test_each_answer_is_its_prompt_and_itself(rng, device):
    prompts, width = [rng.randint(0, 3) for _ in range(rng.randint(1, 3))], rng.randint(0, 3)
    answers = [[rng.randint(0, 3) for _ in range(width)] for _ in prompts]
    texts = []  # for each token, the tokens of its text up to it
    for prompt, own in zip(prompts, answers, strict=True):
        shared = list(range(len(texts), len(texts) + prompt))
        texts += [shared[: i + 1] for i in range(prompt)]
        for length in own:
            texts += [shared + list(range(len(texts), len(texts) + i + 1)) for i in range(length)]
    mask, positions, previous = pm.shared_prompts(torch.tensor(prompts, device=device), answers)
    assert [row.nonzero().flatten().tolist() for row in mask.to_dense(len(texts))[0, 0]] == texts
    assert positions.tolist() == [[len(text) - 1 for text in texts]]
    assert previous.tolist() == [[[-1, *text][-2] for text in texts]]


def test_a_mask_from_lists_goes_with_any_device():
    assert (pm.shared_prompts([1], [[1]]).mask & pm.padding(torch.ones(2, device="meta"))).to_dense(2).is_meta


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: pm.ragged_positions([0, 3], [0, 2]), ValueError, "as many keys"),
        (lambda: pm.ragged_positions([0, 3], [0, 3, 5]), ValueError, "same sequences"),
        (lambda: pm.ragged_positions([0, 3, 2], [0, 3, 5]), ValueError, "sorted"),
        (lambda: pm.ragged_positions([0, 3], [0, 3], q_len=2), ValueError, "q_len"),
        (lambda: pm.ragged_positions([0.0, 3], [0, 3]), TypeError, "cu_seqlens_q"),
        (lambda: pm.shared_prompts([1], [[1], [2]]), ValueError, r"\[1, G\]"),
        (lambda: pm.shared_prompts([1], [1]), ValueError, "answer_lengths"),
        (lambda: pm.shared_prompts([-1], [[1]]), ValueError, "prompt_lengths"),
        (lambda: pm.shared_prompts([1.5], [[1]]), TypeError, "prompt_lengths"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
