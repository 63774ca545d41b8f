"""Three faults that transformers once shipped."""

import os
from types import SimpleNamespace

import pytest
import torch
from tiny_models import WINDOW, generate, left_padded, tiny

import pymask as pm
from pymask.testing import assert_same_generation


@pytest.fixture(autouse=True)
def _enabled():
    with pm.hf.enabled(), torch.no_grad():
        yield


def flash_attention_bias(length, left):
    """FlashAttention's window_size=(left, 0), written out."""
    rows = [[0.0 if q - left <= k <= q else -torch.inf for k in range(length)] for q in range(length)]
    return torch.tensor(rows)[None, None]


@pytest.mark.parametrize("name", ["mistral", "mixtral", "starcoder2"])
@pytest.mark.parametrize("prompt", [WINDOW - 2, WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW])
def test_sdpa_keeps_the_sliding_window(name, prompt):
    ids = left_padded(prompt + 3)["input_ids"][:1]
    bias = flash_attention_bias(prompt + 3, WINDOW - 1)
    expected = tiny(name, "eager")(ids, attention_mask=bias, use_cache=False).logits
    for attention in ("eager", "sdpa", "pymask"):
        model = tiny(name, attention)
        outputs = [model(ids[:, :prompt], use_cache=True)]
        for step in range(prompt, prompt + 3):
            outputs.append(model(ids[:, step : step + 1], past_key_values=outputs[-1].past_key_values))
        torch.testing.assert_close(
            torch.cat([output.logits for output in outputs], 1), expected, atol=1e-4, rtol=0
        )
    assert pm.hf.stats() == {"native": 12, "handed_back": 0}


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "pymask"])
def test_generating_from_embeddings_equals_generating_from_ids(name, cache, attention):
    """Gemma's caches are hybrid: sliding and full layers take turns."""
    model, inputs = tiny(name, attention), left_padded()
    from_ids = generate(model, inputs, cache_implementation=cache)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    from_embeddings = generate(model, inputs, cache_implementation=cache)
    assert torch.equal(from_embeddings.sequences, from_ids.sequences[:, -6:])
    torch.testing.assert_close(from_embeddings.logits, from_ids.logits, atol=1e-5, rtol=0)
    assert_same_generation(from_ids, from_embeddings)
    assert pm.hf.stats()["native"] > 0 == pm.hf.stats()["handed_back"]


def test_comparing_eager_with_sdpa_raises_no_false_alarm():
    """Twin tokens make near-ties common. PYMASK_TEST_SEEDS=500 is the long run."""
    flips = 0
    for seed in range(int(os.environ.get("PYMASK_TEST_SEEDS", 10))):
        outputs = []
        for attention in ("eager", "sdpa"):
            model = tiny("mistral", attention, seed, initializer_range=0.02)
            head = model.lm_head.weight
            head[1::2] = head[::2] + 1e-8 * torch.randn_like(head[::2])
            outputs.append(generate(model, left_padded(seed=seed)))
        assert_same_generation(*outputs)
        flips += not torch.equal(outputs[0].sequences, outputs[1].sequences)
    print(f"{flips} seeds flipped a token")
    assert flips > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_window_off_by_one_is_caught(seed):
    right, wrong = (tiny("mistral", "sdpa", seed, sliding_window=size) for size in (WINDOW, WINDOW + 1))
    with pytest.raises(AssertionError, match=r"sample \d first differs at step \d.*gap of"):
        assert_same_generation(generate(right, left_padded()), generate(wrong, left_padded()))


def output(*steps):
    logits = torch.tensor(steps)
    return SimpleNamespace(sequences=logits.argmax(-1).T, logits=tuple(logits))


def test_runs_that_part_at_no_near_tie_differ():
    best = output([[0.0, 3.0]])
    worst = SimpleNamespace(sequences=1 - best.sequences, logits=best.logits)
    with pytest.raises(AssertionError, match="token 1 and token 0 are no near-tie: 3 against 0"):
        assert_same_generation(best, worst)
    best.scores = (torch.tensor([[1.0, 1.000001]]),)  # as after a penalty
    assert_same_generation(best, worst)


def test_each_sample_is_judged_at_its_own_first_difference():
    tie, flipped, high, low = [1.0, 1.000001], [1.000001, 1.0], [0.0, 3.0], [3.0, 0.0]
    assert_same_generation(output([tie, high], [high, tie]), output([flipped, high], [low, flipped]))
    with pytest.raises(
        AssertionError, match=r"sample 1 first differs at step 1, token 1 against 0.*gap of 3 "
    ):
        assert_same_generation(output([tie, high], [high, high]), output([flipped, high], [low, low]))
    with pytest.raises(AssertionError, match="run 1 and 2"):
        assert_same_generation(output([high]), output([high], [high]))
    with pytest.raises(TypeError, match="output_logits"):
        assert_same_generation(torch.zeros(1, 2), output([high]))
