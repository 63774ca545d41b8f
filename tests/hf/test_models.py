"""Whole models give bit-identical outputs under pymask.hf.enable()."""

import pytest
import torch
import transformers
from tiny_models import (
    DECODERS,
    OTHERS,
    VERSION,
    generate,
    left_padded,
    model_inputs,
    needs_version,
    packed,
    tiny,
)

import pymask as pm

CASES = [(name, attention) for name in (*DECODERS, *OTHERS) for attention in ("eager", "sdpa")]


def assert_identical(run, through_masking_utils=True):
    with torch.no_grad():
        expected = run()
        with pm.hf.enabled():
            actual = run()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert pm.hf.stats()["handed_back"] == 0
    assert pm.hf.stats()["native"] > 0 or not through_masking_utils


@pytest.mark.parametrize(("name", "attention"), CASES)
def test_left_padding(name, attention):
    if name == "gemma3":
        needs_version("5.17", "Gemma 3's image blocks are a function of its own")
    model = tiny(name, attention)
    assert_identical(
        lambda: model(**model_inputs(name))[0], VERSION.major >= 5 or name in DECODERS.keys() - {"gpt2"}
    )


@pytest.mark.parametrize(("name", "attention"), [case for case in CASES if case[0] in DECODERS])
class TestDecoders:
    @pytest.fixture
    def model(self, name, attention):
        if name == "gpt2":
            needs_version("5", "GPT-2 builds its own masks")
        return tiny(name, attention)

    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_caches(self, model, cache):
        assert_identical(lambda: generate(model, left_padded(), cache_implementation=cache).logits)

    def test_packing(self, model):
        assert_identical(lambda: model(**packed()).logits)


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "answerdotai/ModernBERT-base"]
)
def test_pretrained(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    batch = tokenizer(
        ["Masks are silent.", "A window of keys slides along. " * 12], padding=True, return_tensors="pt"
    )
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = batch.input_ids[:, -4:]
    assert_identical(lambda: model(**inputs)[0], VERSION.major >= 5 or "Smol" in name)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("attention", ["sdpa", "pymask"])
def test_fullgraph_compile_with_a_static_cache(fresh_dynamo, name, attention):
    def decode(model, forward):
        inputs, cache = left_padded(), transformers.StaticCache(config=model.config, max_cache_len=16)
        valid = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
        outputs = [model(**inputs, past_key_values=cache).logits[:, -1:]]
        for _ in range(3):
            outputs.append(
                forward(outputs[-1].argmax(-1), attention_mask=valid, past_key_values=cache).logits
            )
        return outputs

    needs_version("5", "a static cache needs cache_position")
    graphs, reference = [], tiny(name, "sdpa")
    with torch.no_grad():
        expected = decode(reference, reference)
        with pm.hf.enabled():
            model = tiny(name, attention)
            compiled = torch.compile(
                model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
            )
            torch.testing.assert_close(decode(model, compiled), expected, atol=1e-4, rtol=1e-4)
    assert graphs and all("pymask.dense" in graph.code for graph in graphs)


@pytest.mark.parametrize("name", ["mistral", "llama4_text"])
@pytest.mark.parametrize("attention", ["sdpa", "pymask"])
def test_fullgraph_compile_of_a_packed_training_step(fresh_dynamo, name, attention):
    needs_version("5", "stock does not compile this")
    if (name, attention) == ("llama4_text", "pymask"):
        needs_version("5.27", "its own chunks do not start afresh in each document")
    graphs, expected = [], tiny(name, "sdpa")(**packed()).logits
    with pm.hf.enabled():
        compiled = torch.compile(
            tiny(name, attention), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
        )
        torch.testing.assert_close(compiled(**packed()).logits, expected, atol=1e-4, rtol=1e-4)
    ops = [("pymask.dense" in graph.code, "pymask.attention" in graph.code) for graph in graphs]
    assert ops == [(attention == "sdpa", attention == "pymask")]


@pytest.mark.parametrize("strict", [False, True])
def test_export(fresh_dynamo, strict):
    needs_version("5", "its own masks do not export")
    model, inputs = tiny("mistral", "sdpa"), {**left_padded(), "use_cache": False}
    with pm.hf.enabled():
        program = torch.export.export(model, (), inputs, strict=strict)
    assert "torch.ops.pymask" not in program.graph_module.code
    assert torch.equal(program.module()(**inputs).logits, model(**inputs).logits)


@pytest.mark.slow
def test_flex_attention(fresh_dynamo):
    inputs = left_padded(length=140)
    with torch.no_grad():
        expected = tiny("mistral", "sdpa")(**inputs).logits
        with pm.hf.enabled():
            actual = tiny("mistral", "flex_attention")(**inputs).logits
    assert pm.hf.stats() == {"native": 1, "handed_back": 0}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_packed_flex_attention_at_a_second_length(fresh_dynamo):
    """The second length makes Inductor's sizes symbolic, those of the mask_mod's tensors included."""
    reference, model = tiny("llama", "sdpa"), tiny("llama", "flex_attention")
    for length in (200, 300):
        positions = torch.arange(length)[None] % 90
        inputs = {"input_ids": positions % 50, "position_ids": positions, "use_cache": False}
        with torch.no_grad():
            expected = reference(**inputs).logits
            with pm.hf.enabled():
                torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
        assert pm.hf.stats() == {"native": 1, "handed_back": 0}
