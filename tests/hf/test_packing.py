"""Under attn_implementation="pymask", packed documents stay apart, and nothing else is split."""

import contextlib
import warnings

import pytest
import torch
import transformers
from tiny_models import IMAGE_TOKEN, assert_close, left_padded, needs_version, tiny

import pymask as pm
from pymask._attention.choice import MaskKind
from pymask._attention.dispatcher import Dispatcher
from pymask._attention.varlen import kind_of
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
def test_the_flattening_collator(name, boundaries, never_built):
    assert_close(tiny(name, "pymask")(**flattened(boundaries)).logits, alone(name))


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("how", ["called", "forward", "config", "compiled", "exported"])
def test_a_model_that_tells_its_layers_and_its_mask_function_nothing(how, boundaries, fresh_dynamo):
    needs_version("5", "this model builds its own masks")
    model, batch = tiny("modernbert", "sdpa" if how == "config" else "pymask"), flattened(boundaries)
    model.config._attn_implementation = "pymask"
    forward = {
        "forward": lambda: model.forward,
        "compiled": lambda: torch.compile(model, backend="eager", fullgraph=True),
        "exported": lambda: torch.export.export(model, (), batch).module(),
    }.get(how, lambda: model)()
    assert_close(forward(**batch)[0], alone("modernbert"))


def test_an_interrupted_call_leaves_no_documents_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, tokens = tiny("llama", "pymask"), flattened()["input_ids"]
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**flattened(boundaries=True))
    expected = tiny("llama", "eager").model(tokens)[0]
    assert_close(model.model.forward(tokens)[0], expected)
    assert_close(model.model(tokens)[0], expected)


@pytest.mark.parametrize("has_source_mask", [False, True])
def test_a_padded_decoder_sees_all_of_a_source_that_is_as_long(has_source_mask):
    needs_version("5", "BERT builds its own masks")
    inputs = left_padded()
    real = inputs["attention_mask"].bool()
    inputs |= {
        "position_ids": (real.cumsum(1) - 1).clamp(min=0),
        "encoder_hidden_states": torch.randn(3, 11, 32),
    }
    inputs |= {"encoder_attention_mask": torch.ones(3, 11)} if has_source_mask else {}
    models = (tiny("bert", each, is_decoder=True, add_cross_attention=True) for each in ("pymask", "sdpa"))
    assert_close(*(model(**inputs)[0][real] for model in models))


def test_an_exported_second_turn_sees_its_whole_cache():
    class Turn(torch.nn.Module):
        def __init__(self, attention):
            super().__init__()
            self.model = tiny("llama", attention, num_hidden_layers=1)

        def forward(self, tokens, valid, positions, keys):
            cache = transformers.DynamicCache()
            cache.update(keys, keys, 0)
            return self.model(tokens, attention_mask=valid, position_ids=positions, past_key_values=cache)[0]

    needs_version("5", "its own masks do not export")
    valid, any_size = torch.tensor([[1, 1, 1, 1, 1, 0, 0, 1, 1]]), torch.export.Dim.DYNAMIC
    inputs = torch.tensor([[3, 4, 5, 6]]), valid, torch.tensor([[0, 0, 5, 6]]), torch.randn(1, 2, 5, 16)
    program = torch.export.export(
        Turn("pymask"), inputs, dynamic_shapes=(*[{1: any_size}] * 3, {2: any_size})
    )
    assert_close(program.module()(*inputs)[:, 2:], Turn("sdpa")(*inputs)[:, 2:])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_checkpoint_that_copies_its_inputs(name, reentrant, never_built):
    """These models pass the mask by position, so a checkpoint saves it."""
    needs_version("5", "this model builds its own masks")
    dropouts = (
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "attn_pdrop",
        "resid_pdrop",
        "embd_pdrop",
    )
    ours, theirs = (tiny(name, each, **dict.fromkeys(dropouts, 0.0)).train() for each in ("pymask", "eager"))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: torch.empty_like(x).copy_(x.detach()), lambda x: x
    ):
        ours(**flattened(), attention_mask=torch.ones(1, 13))[0].sin().mean().backward()
    torch.cat([theirs(torch.tensor([ids]))[0] for ids in DOCUMENTS], 1).sin().mean().backward()
    assert_close(*(model.get_input_embeddings().weight.grad for model in (ours, theirs)))


def test_a_window_stays_a_window_beside_an_equal_chunk_size():
    assert_close(
        tiny("mistral", "pymask", attention_chunk_size=4)(**flattened(True)).logits, alone("mistral")
    )


@pytest.mark.parametrize("form", ["dense", "mask_for", "shifted"])
def test_boundaries_hold_beside_a_ready_mask(form):
    model, batch = tiny("llama", "pymask"), flattened(boundaries=True)
    mask = {
        "dense": pm.causal().to_dense(13),
        "mask_for": pm.hf.mask_for(model, pm.causal(), batch["input_ids"]),
        "shifted": pm.causal().to_lazy(13, kv_offset=5),
    }[form]
    assert_close(model(**batch, attention_mask=mask).logits, alone("llama"))
    with pytest.raises(ValueError, match="beside a ready mask"):
        model(batch["input_ids"], mask, cu_seq_lens_q=torch.tensor([0, 3, 9]))


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("roberta", {"hidden_size": 12, "intermediate_size": 8}, "counts positions from 2"),
        ("mamba", {"hidden_size": 8}, "mix tokens"),
        ("deberta-v2", {"hidden_size": 24, "intermediate_size": 8}, "builds its masks by itself"),
    ],
)
def test_a_model_that_cannot_keep_documents_apart_says_so(name, options, reason):
    needs_version("5", "most models build their own masks")
    config = transformers.AutoConfig.for_model(name, vocab_size=20, num_hidden_layers=1, **options)
    model, batch = transformers.AutoModel.from_config(config, attn_implementation="pymask"), flattened()
    with pytest.warns(UserWarning, match=reason):
        model(**batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*packed batch")
        model(batch["input_ids"], position_ids=torch.arange(13)[None])
        if name == "roberta":
            model(batch["input_ids"], position_ids=batch["position_ids"] + 2)
            valid = torch.arange(13)[None] < 12
            model(batch["input_ids"], valid, position_ids=(batch["position_ids"] + 2) * valid)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_packed_batch_is_one_that_varlen_kernels_serve(name, monkeypatch):
    """A GPU would otherwise take flex, with the same result."""
    needs_version("5", "its masks count positions in a tensor")
    kinds, call = set(), Dispatcher.__call__

    def record(self, *arguments):
        kinds.add(kind_of(self._request))
        return call(self, *arguments)

    monkeypatch.setattr(Dispatcher, "__call__", record)
    tiny(name, "pymask")(**flattened(), use_cache=False)
    assert kinds == {MaskKind.DOCUMENTS}


def test_gradients_by_torch_func():
    model, batch = tiny("mistral", "pymask"), dict(flattened(), use_cache=False)
    weights = dict(model.named_parameters())

    def loss(weights):
        return torch.func.functional_call(model, weights, (), batch).logits.square().mean()

    expected = torch.autograd.grad(loss(weights), list(weights.values()))
    assert_close(tuple(torch.func.grad(loss)(weights).values()), expected)


@pytest.mark.parametrize("attention", ["pymask", "sdpa"])
@pytest.mark.parametrize("floor_scale", [13, 14])
def test_llama_4_says_when_its_temperature_follows_the_column(attention, floor_scale):
    needs_version("5", "this model builds its own masks")
    model = tiny("llama4_text", attention, floor_scale=floor_scale, attn_temperature_tuning=True)
    batch = flattened()
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        if attention == "sdpa":
            stack.enter_context(pm.hf.attach(model))
        first = -len(DOCUMENTS[-1])
        last, alone = model(**batch).logits[:, first:], model(batch["input_ids"][:, first:]).logits
    has_warned = any("temperature" in str(each.message) for each in caught)
    assert has_warned == (floor_scale == 13) == (not torch.allclose(last, alone, atol=1e-5))


@pytest.mark.parametrize(
    ("name", "kind"), [("minimax", "linear_attention"), ("deepseek_v4", "heavily_compressed_attention")]
)
def test_a_model_with_a_layer_that_follows_no_mask_says_so(name, kind):
    needs_version("5", "most models build their own masks")
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 8, "num_local_experts": 8}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=20, num_hidden_layers=1, layer_types=[kind], **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="pymask")
    with pytest.warns(UserWarning, match="packed batch"):
        model(**flattened(), use_cache=False)


@pytest.mark.parametrize("name", ["bart", "marian", "pegasus"])
def test_a_decoder_that_takes_no_position_ids_says_so(name):
    needs_version("5", "these build their own masks")
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8, "vocab_size": 20, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="pymask")
    with pytest.warns(UserWarning, match="ignores position_ids"):
        model(**flattened(boundaries=True))


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_boundaries_alone_are_too_little_for_embedded_positions(name):
    needs_version("5" if name == "bert" else "4", "BERT takes no other attention")
    with pytest.warns(UserWarning, match="given no position_ids"):
        tiny(name, "pymask")(**flattened(True, positions=False))


@pytest.mark.parametrize("attention", ["pymask", "sdpa"])
@torch.no_grad()
def test_each_document_keeps_its_own_image(attention):
    needs_version("5", "Gemma 3 passes no position ids to its masks")
    documents = [[5, *[IMAGE_TOKEN] * 4, 6], [7, 8, 9, 10, 11], [12, 13, 14, *[IMAGE_TOKEN] * 4]]

    def run(model, input_ids, **rest):
        types = (input_ids == IMAGE_TOKEN).long()
        pixels = torch.ones(int(types.sum()) // 4, 3, 8, 8) if types.any() else None
        return model(input_ids, pixel_values=pixels, token_type_ids=types, **rest)[0]

    model, eager = tiny("gemma3", attention), tiny("gemma3", "eager")
    if attention == "sdpa":
        pm.hf.attach(model)
    expected = torch.cat([run(eager, torch.tensor([ids])) for ids in documents], 1)
    assert_close(run(model, **flattened(documents=documents)), expected)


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
        ([[0, 0, 0, 0, 0, 0]], CAUSAL),  # a set of words
        ([[4, 6, 2, 3, 5, 7]], CAUSAL),  # one text, stored out of order
        ([[0, 0, 0, 0, 0, 1]], "100000 010000 001000 000100 000010 000011"),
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
    with pytest.raises(ValueError, match="ends at 6, for 2 rows of 6 tokens"):
        model(torch.ones(2, 6).long(), cu_seq_lens_q=torch.tensor([0, 3, 6]))
    with pytest.warns(UserWarning, match="soft prompt"):
        model(torch.ones(1, 15).long(), cu_seq_lens_q=batch["cu_seq_lens_q"])
    with pytest.raises(ValueError, match="beside a cache"):
        model(**batch, past_key_values=model(**batch).past_key_values)


def test_a_ready_mask_is_not_split_by_its_position_ids():
    parents = [-1, -1, 0, 1]
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "position_ids": pm.tree_positions(parents)}
    inputs["attention_mask"] = pm.tree(parents).to_dense(4)
    assert_close(*(tiny("llama", each)(**inputs).logits for each in ("pymask", "sdpa")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_under_checkpointing(reentrant, never_built):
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
