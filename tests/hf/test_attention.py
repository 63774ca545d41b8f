"""attn_implementation="pymask"."""

import copy
import pickle
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import (
    DECODERS,
    OTHERS,
    VERSION,
    assert_close,
    generate,
    left_padded,
    model_inputs,
    needs_version,
    packed,
    tiny,
)
from transformers.models.llama import modeling_llama

import pymask as pm
from pymask._attention import dispatcher as _attention
from pymask._attention import planner as _plan
from pymask.hf._attention import attention_forward
from pymask.testing import assert_same_generation

pytestmark = pytest.mark.usefixtures("tiny_tiles")


def assert_like_eager(name, run, **changes):
    actual, expected = (run(tiny(name, attention, **changes)) for attention in ("pymask", "eager"))
    assert_close(actual, expected)


def at_real_tokens(name):
    inputs = model_inputs(name)
    real = slice(None) if name == "t5" else inputs["attention_mask"].bool()
    return lambda model: model(**inputs)[0][real]


@pytest.mark.parametrize("name", [*DECODERS, *OTHERS])
def test_forward(name):
    if name in (*OTHERS, "gpt2"):
        needs_version("5", "this model builds its own masks")
    assert_like_eager(name, at_real_tokens(name))


@pytest.mark.parametrize("name", ["mistral", "llama4_text"])
def test_packing(name):
    if name == "llama4_text":
        needs_version("5.27", "its own chunks do not start afresh in each document")
    assert_like_eager(name, lambda model: model(**packed()).logits)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "llama4_text", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(name, cache):
    outputs = [
        generate(tiny(name, kind), left_padded(), cache_implementation=cache) for kind in ("pymask", "eager")
    ]
    assert_same_generation(*outputs)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_plans_once_and_builds_no_dense_mask(reentrant, never_built):
    def gradients(model):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        at_real_tokens("mistral")(model.train()).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    with mock.patch.object(_attention, "plan", wraps=_plan.plan) as plan:
        assert_like_eager("mistral", gradients, num_hidden_layers=4, use_cache=False)
    assert plan.call_count == 1


@pytest.mark.parametrize(("name", "changes"), [("gemma2", {"attn_logit_softcapping": 0.1}), ("gpt_oss", {})])
def test_soft_capping_and_sink_logits_build_no_mask(name, changes, never_built):
    def with_gradients(model):
        logits = at_real_tokens(name)(model)
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    assert_like_eager(name, with_gradients, **changes)


def test_a_bool_mask_hides_the_future_when_weights_are_asked_for():
    tokens = torch.tensor([[1, 2, 3]])
    output = tiny("llama", "pymask")(tokens, attention_mask=pm.causal_mask(tokens), output_attentions=True)
    assert (output.attentions[0][0, 0] > 0).tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "t5"])
def test_every_kind_of_ready_mask_means_the_same_on_every_route(name):
    """The padding leaves rows without a key, which must not turn into NaN."""
    needs_version("5.27" if name == "t5" else "4", "T5 has its own attention")
    inputs, changes = left_padded(), {"attn_logit_softcapping": 0.1} if name == "gemma2" else {}
    real = inputs.pop("attention_mask").bool()
    rule = pm.causal() & pm.chunked(5) & pm.padding(real)

    def run(model, mask, **options):
        return (model.encoder if name == "t5" else model)(**inputs, attention_mask=mask, **options)[0]

    additive, model = rule.to_dense(11, dtype=torch.float32), tiny(name, "pymask", **changes)
    expected = run(tiny(name, "eager", **changes), additive)
    of_bool = run(model, rule.to_dense(11))
    assert_close(of_bool[real], expected[real])
    infinite = rule.to_dense(11, dtype=torch.float32, fill=-torch.inf)
    for weights in (False, True):
        assert_close(run(model, additive, output_attentions=weights)[real], expected[real])
        for mask in (
            rule.to_dense(11),
            rule.to_dense(11).long(),
            infinite,
            rule.to_block_mask(11, block_size=4),
        ):
            assert_close(run(model, mask, output_attentions=weights), of_bool)


def test_an_additive_mask_of_integers_is_an_error():
    with pytest.raises(ValueError, match="only 0 and 1"):
        tiny("llama", "pymask")(torch.tensor([[1, 2]]), torch.tensor([[[[0, -9999], [0, 0]]]]))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_subclassed_layer_takes_the_trainers_keywords(name, never_built):
    def run(model):
        for layer in model.model.layers:
            layer.self_attn.__class__ = type("Mine", (type(layer.self_attn),), {"__module__": __name__})
        options = {"output_hidden_states": True, "num_items_in_batch": torch.tensor(5), "my_tag": "a"}
        return model(**packed(), **options).hidden_states

    assert_like_eager(name, run)


def test_an_eager_function_of_ones_own_gets_an_unknown_keyword(monkeypatch):
    def attend(module, query, key, value, mask, plain=modeling_llama.eager_attention_forward, **keywords):
        return plain(module, query * keywords["sharpness"], key, value, mask, **keywords)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    assert_like_eager("llama", lambda model: model(**packed(), sharpness=3.0).logits)


def test_a_newer_transformers_gets_an_unknown_keyword(monkeypatch):
    monkeypatch.setattr(sys.modules["pymask.hf._layers"], "_VERSION", (99, 0))
    with pytest.warns(RuntimeWarning, match="may read sharpness"):
        tiny("llama", "pymask", num_hidden_layers=1)(torch.ones(1, 1024, dtype=torch.long), sharpness=3.0)


def test_soft_capping_that_the_model_lacks_is_an_error():
    with pytest.raises(ValueError, match="cannot serve softcap"):
        tiny("llama", "pymask")(**packed(), softcap=1.0)


@pytest.mark.parametrize("reason", ["output_attentions", "mask_for"])
def test_a_slow_layer_warns_once_and_is_counted(reason):
    def run(length):
        tokens = torch.ones(1, length, dtype=torch.long)
        if reason == "mask_for":
            return model(tokens, pm.causal_mask(tokens))
        return model(tokens, output_attentions=True)

    model = tiny("llama", "pymask")
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        run(100)
        assert (pm.hf.stats()["dense_layers"], len(pm.hf.stats())) == (0, 2)
        run(1024)
    (message,) = (str(each.message) for each in caught if each.category is RuntimeWarning)
    assert "LlamaAttention" in message and reason in message
    assert pm.hf.stats()["dense_layers"] == 2


def test_hooks_can_read_a_deferred_mask():
    def read(module, arguments, keywords):
        mask = keywords["attention_mask"]
        copied = copy.deepcopy(mask)
        seen.extend([mask.tolist(), copied.numpy().tolist(), pickle.loads(pickle.dumps(mask)).tolist()])
        copied += 1
        seen.append((mask + 0).tolist())

    model, seen, low = tiny("llama", "pymask"), [], torch.finfo(torch.float32).min
    model.model.layers[0].register_forward_pre_hook(read, with_kwargs=True)
    with mock.patch(
        "pymask.hf._attention.sdpa_attention_forward", side_effect=AssertionError("it went dense")
    ):
        model(torch.tensor([[1, 2]]))
    assert seen == [[[[[0, low], [0, 0]]]]] * 4


def test_a_bool_mask_keeps_its_meaning_when_joined_to_ours():
    """T5Gemma 2 joins its own causal mask to the caller's mask of the encoder."""
    needs_version("5", "it lacks the model")
    config = transformers.AutoConfig.for_model("t5gemma2", attn_implementation="pymask").decoder
    embeds, masks = torch.zeros(1, 2, 4), transformers.masking_utils
    ours = masks.create_causal_mask(config, embeds, None, None)
    ready = masks.create_bidirectional_mask(config, embeds, torch.tensor([True, False]).expand(1, 1, 2, 2))
    joined = torch.cat([ours, ready], dim=-1)
    assert (joined == 0)[0, 0].tolist() == [[1, 0, 1, 0], [1, 1, 1, 0]] and joined.max() == 0


def test_layers_whose_caches_have_different_lengths():
    needs_version("5.17", "positions come as a tensor, so no mask is known to be plainly causal")

    def run(model):
        cache = model(torch.tensor([[3, 4, 5, 6, 7]])).past_key_values
        kept = cache.layers[0]
        kept.keys, kept.values = kept.keys[:, :, 2:], kept.values[:, :, 2:]
        return model(torch.tensor([[8]]), past_key_values=cache, position_ids=torch.tensor([[5]])).logits

    assert_close(run(tiny("llama", "pymask")), run(tiny("llama", "sdpa")))


def test_tokens_that_are_dropped_between_layers():
    needs_version("5.17", "positions come as a tensor, so no mask is known to be plainly causal")

    def drop(_, args, kwargs):
        keep = torch.tensor([0, 3, 4])
        rotary = [each[:, keep] for each in kwargs["position_embeddings"]]
        return (args[0][:, keep],), kwargs | {"position_ids": keep[None], "position_embeddings": rotary}

    def run(model):
        model.model.layers[1].register_forward_pre_hook(drop, with_kwargs=True)
        return model(torch.tensor([[3, 4, 5, 6, 7]]), use_cache=False).logits

    assert_close(run(tiny("llama", "pymask")), run(tiny("llama", "sdpa")))


@pytest.mark.parametrize("name", ["mistral", "modernbert", "gpt_oss"])
def test_a_layer_keeps_its_window_when_a_wrapper_passes_no_mask(name):
    needs_version("5", "not every layer is told its window")
    model, tokens = tiny(name, "pymask"), left_padded()["input_ids"][:1]
    for layer in model.modules():
        if type(layer).__name__.endswith("Attention"):
            layer.register_forward_pre_hook(
                lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True
            )
    assert_close(model(tokens)[0], tiny(name, "eager")(tokens)[0])


def test_continuous_batching_is_refused_by_name():
    needs_version("5.27", "it wants a name that starts with paged")
    with pytest.raises(ValueError, match="pymask is not supported for continuous batching"):
        tiny("llama", "pymask").generate_batch([[3, 4, 5]])


def test_a_model_that_adds_the_mask_to_its_own_scores_says_so():
    needs_version("5", "BLOOM builds its own masks")
    config = transformers.AutoConfig.for_model("bloom", vocab_size=9, hidden_size=8, n_layer=1, n_head=2)
    with pytest.warns(RuntimeWarning, match="BloomModel.*scores of its own"), torch.no_grad():
        transformers.AutoModel.from_config(config, attn_implementation="pymask")(torch.ones(1, 1024).long())


def test_a_ready_4d_mask_is_obeyed():
    bias = pm.dilated(2).to_dense(11, dtype=torch.float32, batch_size=3)
    assert_like_eager("llama", lambda model: model(left_padded()["input_ids"], attention_mask=bias).logits)


def test_attention_weights_are_returned():
    def weights(model):
        return torch.stack(model(left_padded()["input_ids"], output_attentions=True).attentions)

    assert_like_eager("mistral", weights)


@pytest.mark.parametrize("through_numpy", [False, True])
def test_a_mask_that_the_model_changed_is_obeyed(through_numpy):
    def hide_key_zero(module, arguments, keywords):
        mask = keywords["attention_mask"]
        (mask.numpy() if through_numpy else mask)[:, :, 1:, 0] = -torch.inf

    def run(model):
        model.model.layers[0].register_forward_pre_hook(hide_key_zero, with_kwargs=True)
        return model(left_padded()["input_ids"]).logits

    assert_like_eager("llama", run)


def test_an_unknown_keyword_without_a_dense_path_is_an_error():
    query = torch.zeros(1, 1, 2, 4)
    with pytest.raises(ValueError, match="cannot serve alibi"):
        attention_forward(torch.nn.Identity(), query, query, query, None, alibi=query)


def test_a_keyword_meant_for_a_special_kernel_is_an_error():
    """Off eager and SDPA, this model passes block indices in place of a mask."""
    if "minimax_m3_vl_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    sparse = "minimax_m3_sparse" if (VERSION.major, VERSION.minor) == (5, 17) else "indexed_attention"
    options = {**DECODERS["llama"], "num_hidden_layers": 1, "layer_types": [sparse]}
    options |= {
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "rotary_dim": 8,
        "mlp_layer_types": ["dense"],
    }
    config = transformers.AutoConfig.for_model("minimax_m3_vl_text", **options)
    with pytest.raises(ValueError, match="cannot serve block_indices"):
        transformers.AutoModel.from_config(config, attn_implementation="pymask")(left_padded()["input_ids"])


def test_a_callers_own_keyword_keeps_the_tiles(never_built):
    assert_like_eager("mistral", lambda model: model(**packed(), shift_labels=torch.zeros(1)).logits)


def test_a_bias_added_to_the_mask_gets_its_gradient():
    def gradient(model):
        bias = torch.zeros(11, 11, requires_grad=True)

        def add_bias(module, arguments, keywords):
            keywords["attention_mask"] += bias

        model.model.layers[0].register_forward_pre_hook(add_bias, with_kwargs=True)
        return torch.autograd.grad(model(left_padded()["input_ids"]).logits.square().mean(), bias)

    assert_like_eager("llama", gradient)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_layers_compiled_one_by_one(fresh_dynamo, name):
    def run(model):
        for layer in model.model.layers:
            layer.compile(fullgraph=True, backend="aot_eager")
        inputs = left_padded()
        return model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]

    assert_like_eager(name, run)
