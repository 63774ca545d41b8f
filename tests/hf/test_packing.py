"""Under attn_implementation="pymask", packed documents stay apart, and nothing else is split."""

import pytest
import torch
import transformers
from tiny_models import assert_close, left_padded, needs_version, tiny

import pymask as pm
from pymask.hf._attention import attention_forward

pytestmark = pytest.mark.usefixtures("tiny_tiles")

DOCUMENTS = [[5, 6, 7], [8], [9, 10, 11, 12, 13, 14, 15], [16, 17]]


def flattened(boundaries=False, positions=True, documents=DOCUMENTS):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=boundaries, return_position_ids=positions
    )
    batch = collate([{"input_ids": ids} for ids in documents])
    del batch["labels"]
    return batch


def alone(name, documents=DOCUMENTS, **changes):
    model = tiny(name, "eager", **changes)
    return torch.cat([model(torch.tensor([ids]))[0] for ids in documents], 1)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("boundaries", [False, True])
def test_the_flattening_collator(name, boundaries, no_dense_mask):
    assert_close(tiny(name, "pymask")(**flattened(boundaries)).logits, alone(name))


def test_an_encoder():
    needs_version("5", "this model builds its own masks")
    assert_close(tiny("modernbert", "pymask")(**flattened(boundaries=True))[0], alone("modernbert"))


def test_chunks_start_afresh_in_each_document(fresh_dynamo):
    needs_version("5", "Llama 4 passes no keyword on")
    model, expected = tiny("llama4_text", "pymask"), alone("llama4_text")
    assert_close(model(**flattened(boundaries=True)).logits, expected)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(**flattened(boundaries=True)).logits, expected)


def test_boundaries_alone():
    """Rotary embeddings are relative, so positions that run on change nothing."""
    assert_close(tiny("llama", "pymask")(**flattened(True, positions=False)).logits, alone("llama"))


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("beside", ["ones", "static", "weights", "hook"])
def test_beside(beside, boundaries):
    def touch(module, arguments, keywords):
        keywords["attention_mask"] = keywords["attention_mask"] + 0

    model = tiny("llama", "pymask")
    options = {
        "ones": {"attention_mask": torch.ones(1, 13, dtype=torch.long)},
        "static": {"past_key_values": transformers.StaticCache(config=model.config, max_cache_len=16)},
        "weights": {"output_attentions": True},
        "hook": {},
    }
    if beside == "hook":
        model.model.layers[0].register_forward_pre_hook(touch, with_kwargs=True)
    with torch.no_grad():
        assert_close(model(**flattened(boundaries), **options[beside]).logits, alone("llama"))


@pytest.mark.parametrize("given", ["positions", "boundaries", "boundaries without padding"])
def test_packed_rows_with_padding(given):
    inputs = {
        "input_ids": torch.tensor([[0, 5, 6, 7, 8, 9], [10, 11, 12, 13, 0, 0]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]),
    }
    if given == "positions":
        inputs["position_ids"] = torch.tensor([[0, 0, 1, 0, 1, 2], [0, 0, 1, 2, 0, 0]])
    else:
        ends = [0, 3, 6, 7, 12] if given == "boundaries" else [0, 2, 5, 6, 9]
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor(ends)
    logits = tiny("llama", "pymask")(**inputs).logits[inputs["attention_mask"].bool()]
    assert_close(logits, alone("llama", [[5, 6], [7, 8, 9], [10], [11, 12, 13]])[0])


@pytest.mark.parametrize("fill", [0, 1])
def test_padding_splits_nothing(fill):
    valid = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1]])
    positions = (valid.cumsum(1) - 1).masked_fill(valid == 0, fill)
    inputs = {"input_ids": left_padded(6)["input_ids"], "attention_mask": valid, "position_ids": positions}
    assert_close(*(tiny("llama", each)(**inputs).logits[valid.bool()] for each in ("pymask", "eager")))


def attend(keywords, keys=6, causal=True, **config):
    """With equal scores, a row of the output is the row's weights."""
    layer = torch.nn.Identity()
    layer.is_causal = causal
    if config:
        layer.config = transformers.PretrainedConfig(**config)
    query, key, value = torch.zeros(1, 1, 6, keys), torch.zeros(1, 1, keys, keys), torch.eye(keys)[None, None]
    output = attention_forward(layer, query, key, value, None, **keywords)[0]
    return " ".join("".join(str(int(weight > 0)) for weight in row) for row in output[0, :, 0])


CAUSAL = "100000 110000 111000 111100 111110 111111"


@pytest.mark.parametrize(
    ("positions", "rows"),
    [
        ([[2, 3, 4, 2, 3, 4]], "100000 110000 111000 000100 000110 000111"),
        ([[7, 8, 0, 1, 2, 3]], "100000 110000 001000 001100 001110 001111"),
        ([[0, 1, 2, 2, 2, 5]], CAUSAL),  # an image's tokens share one position
        ([[0, 1, 5, 6, 9, 10]], CAUSAL),
        ([[[0, 0, 0, 0, 2, 3]], [[0, 0, 1, 1, 2, 3]], [[0, 1, 0, 1, 2, 3]]], CAUSAL),
    ],
)
def test_which_position_ids_start_a_document(positions, rows):
    assert attend({"position_ids": torch.tensor(positions)}) == rows


def test_cross_attention():
    keywords = {"cu_seq_lens_q": torch.tensor([0, 4, 6]), "cu_seq_lens_k": torch.tensor([0, 1, 3])}
    assert attend(keywords, keys=3, causal=False) == "100 100 100 100 011 011"
    keywords["cu_seq_lens_k"] = keywords["cu_seq_lens_q"]
    assert attend(keywords, keys=3, causal=False) == "111 111 111 111 111 111"


def test_an_image_encoder_ignores_the_boundaries_of_the_text():
    keywords = {"cu_seq_lens_q": torch.tensor([0, 2, 4]), "position_ids": torch.tensor([[0, 1, 0, 1, 0, 1]])}
    assert attend(keywords, causal=False, patch_size=4) == " ".join(["111111"] * 6)


def test_boundaries_that_cannot_be_followed_are_an_error():
    model, batch = tiny("llama", "pymask"), flattened(boundaries=True)
    with pytest.raises(ValueError, match="ends at 13, for 1 rows of 5 tokens"):
        model(batch["input_ids"][:, :5], cu_seq_lens_q=batch["cu_seq_lens_q"])
    with pytest.raises(ValueError, match="beside a cache"):
        model(**batch, past_key_values=model(**batch).past_key_values)


def test_a_ready_mask_is_not_split_by_its_position_ids():
    parents = [-1, -1, 0, 1]
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "position_ids": pm.tree_positions(parents)}
    inputs["attention_mask"] = pm.tree(parents).to_dense(4)
    assert_close(*(tiny("llama", each)(**inputs).logits for each in ("pymask", "sdpa")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_under_checkpointing(reentrant, no_dense_mask):
    ours, theirs = tiny("gpt_oss", "pymask").train(), tiny("gpt_oss", "eager")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours(**flattened(boundaries=True)).logits.square().mean().backward()
    torch.cat([theirs(torch.tensor([ids])).logits for ids in DOCUMENTS], 1).square().mean().backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (ours, theirs)))


@pytest.mark.parametrize("whole", [False, True])
def test_compiled(fresh_dynamo, whole):
    needs_version("5", "transformers does not compile this")
    model = tiny("llama", "pymask", num_hidden_layers=1)
    (model if whole else model.model.layers[0]).compile(fullgraph=True, backend="eager")
    for documents in (DOCUMENTS, [list(range(5, 18))]):
        expected = alone("llama", documents, num_hidden_layers=1)
        assert_close(model(**flattened(documents=documents)).logits, expected)


def test_other_implementations_keep_the_behaviour_of_transformers():
    model = tiny("llama", "sdpa")
    enabled = model(**flattened(boundaries=True)).logits
    pm.hf.disable()
    assert torch.equal(enabled, model(**flattened(boundaries=True)).logits)
