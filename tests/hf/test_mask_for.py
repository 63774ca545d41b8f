"""pymask.hf.mask_for."""

import warnings

import pytest
import torch
import transformers
from tiny_models import WINDOW, assert_close, left_padded, needs_version, tiny
from torch.nn.attention.flex_attention import create_mask

import pymask as pm

pytestmark = pytest.mark.usefixtures("tiny_tiles")

PROMPT, DRAFT, PARENTS = [3, 4, 5, 6, 7, 8], [10, 11, 12, 13, 14, 15, 16], [-1, -1, 0, 0, 1, 3, 5]


def rows(mask):
    """Of the first sample and head, in any form."""
    if not isinstance(mask, torch.Tensor):
        mask = create_mask(mask.mask_mod, 1, 1, *mask.shape[2:], "cpu")
    seen = mask if mask.dtype is torch.bool else mask == 0
    return " ".join("".join(str(int(cell)) for cell in row) for row in seen[0, 0].tolist())


def each_branch_alone(name):
    def path(node):
        return [] if node < 0 else [*path(PARENTS[node]), DRAFT[node]]

    model = tiny(name, "eager")
    return torch.stack(
        [model(torch.tensor([PROMPT + path(node)])).logits[0, -1] for node in range(len(DRAFT))]
    )


def tree_inputs():
    positions = torch.cat([torch.arange(len(PROMPT))[None], pm.tree_positions(PARENTS, start=len(PROMPT))], 1)
    return pm.tree(PARENTS, start=len(PROMPT)), torch.tensor([PROMPT + DRAFT]), positions


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("mistral", "eager"),
        ("mistral", "sdpa"),
        ("gemma3_text", "sdpa"),
        *((name, "pymask") for name in ("llama", "gemma2", "gpt_oss", "llama4_text")),
    ],
)
@torch.no_grad()
def test_a_tree_gives_each_branch_alone(name, attention, never_built):
    model, expected = tiny(name, attention), each_branch_alone(name)
    tree, tokens, positions = tree_inputs()
    caches = transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 20)
    for cache, past in ((None, 0), *((cache, len(PROMPT)) for cache in caches)):
        if past:
            model(tokens[:, :past], past_key_values=cache)
        mask = pm.hf.mask_for(model, tree, tokens[:, past:], past_key_values=cache, position_ids=positions)
        output = model(tokens[:, past:], mask, position_ids=positions[:, past:], past_key_values=cache)
        assert_close(output.logits[0, -len(DRAFT) :], expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention", "pymask"])
def test_each_layer_keeps_its_window(attention):
    if attention != "pymask":
        pm.hf.disable()
    model, tokens = tiny("gemma3_text", attention, sliding_window=2), torch.zeros(2, 4, dtype=torch.long)
    masks = pm.hf.mask_for(model, pm.causal() | pm.prefix(2), tokens)
    assert {kind: rows(mask) for kind, mask in masks.items()} == {
        "full_attention": "1100 1100 1110 1111",
        "sliding_attention": "1100 1100 0110 0011",
    }
    mask = masks["full_attention"]
    assert tuple(mask.shape) == (2, 1, 4, 4)
    assert getattr(mask, "dtype", None) == {"sdpa": torch.bool, "flex_attention": None}.get(
        attention, torch.float32
    )


@pytest.mark.parametrize("name", ["mistral", "llama4_text", "gpt2", "bert", "modernbert", "gemma3"])
def test_the_models_own_rule_gives_its_own_result(name):
    needs_version("5" if name in ("gpt2", "bert", "modernbert") else "4", "this model builds its own masks")
    model, inputs = tiny(name, "sdpa"), left_padded()
    tokens, valid = inputs["input_ids"], inputs["attention_mask"]
    mask = pm.hf.mask_for(model, (pm.full() if "bert" in name else pm.causal()) & pm.padding(valid), tokens)
    assert_close(model(tokens, attention_mask=mask)[0][valid.bool()], model(**inputs)[0][valid.bool()])


def test_a_window_that_the_model_ignores_is_ignored():
    model = tiny("llama", "sdpa", sliding_window=1)
    assert rows(pm.hf.mask_for(model, pm.causal(), torch.zeros(1, 2, 32))) == "10 11"


def test_heads_functions_and_gradients(never_built):
    tokens = left_padded()["input_ids"]
    odd = pm.from_mask_mod(lambda b, h, q, k: (q * k) % 3 == 0)
    rule = pm.causal() & pm.per_head([pm.full(), odd, pm.sliding_window(2), pm.dilated(2)])

    def gradients(model, mask):
        return torch.autograd.grad(model(tokens, mask).logits.square().mean(), list(model.parameters()))

    model = tiny("llama", "pymask")
    assert_close(
        gradients(model, pm.hf.mask_for(torch.nn.ModuleList([model]), rule, tokens)),
        gradients(tiny("llama", "eager"), rule.to_dense(11, dtype=torch.float32)),
    )


def test_a_table_is_cut_to_each_layers_cache():
    model = tiny("gemma3_text", "sdpa")
    cache, tokens = transformers.StaticCache(model.config, 8), torch.tensor([PROMPT])
    with torch.no_grad():
        model(tokens[:, :5], past_key_values=cache)
    table = pm.from_dense([[True, False, True]], block_size=2)
    masks = pm.hf.mask_for(model, table, tokens[:, 5:], past_key_values=cache)
    assert (rows(masks["full_attention"]), rows(masks["sliding_attention"])) == ("11001100", "0011")


def test_a_cache_that_dropped_a_needed_key_is_an_error():
    """Three siblings fill the window's slots, while by position the prompt is still inside it."""
    model, parents = tiny("mistral", "sdpa"), [-1] * (WINDOW - 1) + [0]
    tree, tokens = pm.tree(parents, start=2), torch.tensor([PROMPT])
    positions = torch.cat([torch.arange(2)[None], pm.tree_positions(parents, start=2)], 1)
    cache = model(tokens[:, :5], use_cache=True).past_key_values
    with pytest.raises(ValueError, match="has dropped"):
        pm.hf.mask_for(model, tree, tokens[:, 5:], past_key_values=cache, position_ids=positions)
    cache = model(tokens[:, :5], past_key_values=transformers.DynamicCache()).past_key_values
    mask = pm.hf.mask_for(model, tree, tokens[:, 5:], past_key_values=cache, position_ids=positions)
    assert rows(mask) == "111001"


def test_a_compiled_model_keeps_its_skipping(fresh_dynamo):
    needs_version("5", "transformers does not compile this")
    model, graphs = tiny("mistral", "pymask"), []
    tree, tokens, positions = tree_inputs()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    mask = pm.hf.mask_for(compiled, tree, tokens, position_ids=positions)
    logits = compiled(tokens, mask, position_ids=positions).logits
    assert_close(logits[0, -len(DRAFT) :], each_branch_alone("mistral"))
    assert "pymask.attention" in graphs[0].code and "pymask.dense" not in graphs[0].code


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("t5", {"d_model": 8, "d_kv": 2, "d_ff": 8}, "cross-attention"),
        ("mamba", {"hidden_size": 8}, "mix tokens|do not follow"),
        ("bloom", {"hidden_size": 8}, "by itself"),
        ("esm", {"hidden_size": 12, "intermediate_size": 8, "pad_token_id": 0}, "as padding"),
        ("mobilebert", {"hidden_size": 8}, "neighbours"),
        ("opt", {"hidden_size": 12, "ffn_dim": 8}, "Pass position_ids"),
    ],
)
def test_models_that_no_mask_controls(name, options, reason):
    needs_version("5" if name == "mamba" else "4", "Mamba looks for kernels on the Hub")
    needs_version("5" if name == "opt" else "4", "OPT builds its own masks")
    config = transformers.AutoConfig.for_model(name, vocab_size=9, num_hidden_layers=1, **options)
    with pytest.raises(ValueError, match=reason):
        pm.hf.mask_for(transformers.AutoModel.from_config(config), pm.causal(), torch.tensor([PROMPT]))


def test_a_tree_under_a_window_asks_for_its_positions():
    model, (tree, tokens, _) = tiny("mistral", "sdpa"), tree_inputs()
    with pytest.warns(UserWarning, match="Pass position_ids"):
        by_place = pm.hf.mask_for(model, tree, tokens)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        meant = pm.hf.mask_for(model, tree, tokens, position_ids=torch.arange(tokens.shape[1]))
        pm.hf.mask_for(tiny("llama", "sdpa"), tree, tokens)
    assert torch.equal(by_place, meant)


def test_a_mask_that_forgot_the_cache_is_an_error():
    model, tokens = tiny("llama", "pymask"), torch.tensor([PROMPT])
    cache = model(tokens[:, :5], use_cache=True).past_key_values
    mask = pm.hf.mask_for(model, pm.sliding_window(2), tokens[:, 5:])
    with pytest.raises(ValueError, match="past_key_values of this call"):
        model(tokens[:, 5:], mask, past_key_values=cache)


def test_wrong_arguments():
    model, tokens, causal = tiny("llama", "sdpa"), torch.tensor([PROMPT]), pm.causal()
    for error, message, arguments, options in [
        (TypeError, "model must", (torch.nn.Identity(), causal, tokens), {}),
        (TypeError, "mask must", (model, tokens, tokens), {}),
        (TypeError, "inputs must", (model, causal, {"input_ids": tokens}), {}),
        (TypeError, "Cache", (model, causal, tokens), {"past_key_values": ()}),
        (ValueError, "inputs must", (model, causal, tokens[0]), {}),
        (ValueError, "position_ids must cover", (model, causal, tokens), {"position_ids": [0, 1]}),
        (ValueError, "must cover 6 tokens", (model, pm.padding([1, 1]), tokens), {}),
        (ValueError, "batch of 1", (model, pm.prefix([1, 2]), tokens), {}),
        (ValueError, "the model's 4", (model, pm.per_head([causal, pm.full()]), tokens), {}),
    ]:
        with pytest.raises(error, match=message):
            pm.hf.mask_for(*arguments, **options)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="flash_attention_2"):
        pm.hf.mask_for(model, causal, tokens)


@pytest.mark.parametrize(
    "test", [torch.eq, lambda one, other: one * other % 3 == 0], ids=["split", "not split"]
)
def test_later_changes_to_what_a_function_captured_do_not_reach_the_model(test):
    tokens, found = torch.randint(1, 30, (1, 48)), {}
    for attention in ("sdpa", "pymask"):
        model, ids = tiny("llama", attention), torch.arange(48) // 12
        rule = pm.causal() & pm.from_mask_mod(lambda b, h, q, k, ids=ids: test(ids[q], ids[k]))
        mask = pm.hf.mask_for(model, rule, tokens)
        ids[:24] = 0
        logits = model(tokens, mask).logits
        ids.zero_()
        found[attention] = logits, *torch.autograd.grad(logits.square().sum(), model.parameters())
    for actual, expected in zip(found["pymask"], found["sdpa"], strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_two_spellings_of_left_padding_give_the_same_chunks():
    model, inputs = tiny("llama4_text", "sdpa"), left_padded()
    tokens, plain = inputs["input_ids"], pm.causal() & pm.padding(inputs["attention_mask"])
    expected = pm.hf.mask_for(model, plain, tokens)["chunked_attention"]
    assert rows(expected[1:]).split()[4:6] == ["01111000000", "00000100000"]
    for same in (plain | pm.groups([-1] * 11), pm.from_dense(plain.to_dense(11)), ~(~plain | ~pm.full())):
        assert torch.equal(pm.hf.mask_for(model, same, tokens)["chunked_attention"], expected)


def test_the_cache_has_two_names():
    model, tokens = tiny("llama", "sdpa"), torch.tensor([PROMPT])
    cache = model(tokens[:, :5], use_cache=True).past_key_values
    assert rows(pm.hf.mask_for(model, pm.sliding_window(2), tokens[:, 5:], cache=cache)) == "000011"
    with pytest.raises(TypeError, match="got both"):
        pm.hf.mask_for(model, pm.causal(), tokens, cache=cache, past_key_values=cache)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_refuses_it(name):
    needs_version("5", "generate does not check its mask")
    model, tokens = tiny(name, "pymask"), torch.tensor([PROMPT])
    with pytest.raises(ValueError, match="must be 2D"):
        model.generate(tokens, attention_mask=pm.hf.mask_for(model, pm.causal(), tokens), max_new_tokens=2)


def test_it_comes_lazy_from_a_worker(never_built):
    model, tokens = tiny("gemma2", "pymask"), torch.tensor([PROMPT])
    loader = torch.utils.data.DataLoader(
        [tokens],
        batch_size=None,
        collate_fn=lambda ids: pm.hf.mask_for(model, pm.causal(), ids),
        num_workers=1,
    )
    assert_close(model(tokens, next(iter(loader))).logits, tiny("gemma2", "eager")(tokens).logits)


def test_an_image_prompt_whose_positions_come_from_the_mask_is_refused():
    needs_version("5", "this model's config differs")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text, vision = (
        sizes | {"vocab_size": 16, "rope_parameters": rope},
        {"depth": 1, "embed_dim": 16, "hidden_size": 16},
    )
    config = transformers.AutoConfig.for_model(
        "qwen2_vl", text_config=text, vision_config=vision, image_token_id=15
    )
    model = transformers.AutoModel.from_config(config)
    assert rows(pm.hf.mask_for(model, pm.causal(), torch.tensor([[3, 4]]))) == "10 11"
    with pytest.raises(ValueError, match="Pass position_ids"):
        pm.hf.mask_for(model, pm.causal(), torch.tensor([[3, 15]]))
