"""Models on inputs that are long enough for the planner to skip at its real costs."""

import pytest
import torch
from attention_cases import recorded_calls, scores_in
from tiny_models import assert_close, generate, left_padded, tiny

from pymask.testing import assert_same_generation

pytestmark = pytest.mark.usefixtures("real_costs")
LENGTH = 1500


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "llama4_text", "gpt_oss"])
def test_training_on_a_left_padded_batch(name):
    inputs = left_padded(LENGTH)

    def step(attention):
        model = tiny(name, attention)
        logits = model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]
        return logits, torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)

    with recorded_calls() as calls:
        actual = step("pymask")
    assert 0 < scores_in(calls) < 0.4 * 2 * 3 * LENGTH**2, "of two layers and three samples"
    assert_close(actual, step("eager"))


def test_packed_documents_equal_the_documents_alone():
    lengths, model = [1100, 37, 363], tiny("llama", "pymask")
    tokens, positions = left_padded(LENGTH)["input_ids"][:1], torch.cat([torch.arange(n) for n in lengths])
    with torch.no_grad():
        packed = model(tokens, position_ids=positions[None]).logits
        alone = [tiny("llama", "eager")(own).logits for own in tokens.split(lengths, 1)]
    assert_close(packed, torch.cat(alone, 1))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    models = (tiny("gemma3_text", attention, sliding_window=200) for attention in ("pymask", "eager"))
    actual, expected = (generate(model, left_padded(LENGTH), cache_implementation=cache) for model in models)
    assert_same_generation(actual, expected)
    assert_close(actual.logits, expected.logits)
