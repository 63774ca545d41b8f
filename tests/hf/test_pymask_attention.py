"""attn_implementation="pymask"."""

from unittest import mock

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
from pymask._attention import attender as _attention
from pymask._attention import plan as _plan
from pymask.hf._attention import attention_forward
from pymask.hf._deferred import Source
from pymask.testing import assert_same_generation


@pytest.fixture(autouse=True)
def _enabled_with_tiny_tiles():
    costs = _plan.CPU_COSTS._replace(call=0, extra_rows=0, line_rows=3, long=6, narrowest_gap=2)
    with pm.hf.enabled(), mock.patch.object(_plan, "CPU_COSTS", costs):
        yield


def assert_like_eager(name, run, **changes):
    actual, expected = (run(tiny(name, attention, **changes)) for attention in ("pymask", "eager"))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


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
def test_training_plans_once_and_builds_no_dense_mask(reentrant):
    def gradients(model):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        at_real_tokens("mistral")(model.train()).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    with (
        mock.patch.object(_attention, "plan", wraps=_plan.plan) as plan,
        mock.patch.object(Source, "dense") as dense,
    ):
        assert_like_eager("mistral", gradients, num_hidden_layers=4, use_cache=False)
    assert (plan.call_count, dense.call_count) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["dense", "tiles", "flex", "varlen"])
def test_each_method_on_a_gpu(method):
    """Packed documents under a window, with grouped heads, forwards and backwards."""
    position_ids = (torch.arange(1500, device="cuda") % 400)[None]
    inputs = {"input_ids": position_ids % 20, "position_ids": position_ids, "use_cache": False}

    def run(attention, dtype):
        model = tiny("mistral", attention, head_dim=32, sliding_window=200).to("cuda", dtype)
        assert model.config.num_key_value_heads < model.config.num_attention_heads
        logits = model(**inputs).logits.float()
        return logits, torch.autograd.grad(logits.square().mean(), model.model.embed_tokens.weight)[0].float()

    with mock.patch.object(_attention, "choose", return_value=[method]) as choose:
        actual = run("pymask", torch.float16)
    assert choose.called
    torch.testing.assert_close(actual, run("eager", torch.float32), atol=2e-2, rtol=2e-2)


def test_soft_capping_is_not_dropped():
    assert_like_eager("gemma2", at_real_tokens("gemma2"), attn_logit_softcapping=0.1)


def test_a_ready_4d_mask_is_obeyed():
    bias = pm.dilated(2).to_dense(11, dtype=torch.float32, batch_size=3)
    assert_like_eager("llama", lambda model: model(left_padded()["input_ids"], attention_mask=bias).logits)


def test_attention_weights_are_returned():
    def weights(model):
        return torch.stack(model(left_padded()["input_ids"], output_attentions=True).attentions)

    assert_like_eager("mistral", weights)


def test_a_mask_that_the_model_changed_is_obeyed():
    def hide_key_zero(module, arguments, keywords):
        keywords["attention_mask"][:, :, 1:, 0] = -torch.inf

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


def test_a_callers_own_keyword_keeps_the_tiles():
    with mock.patch.object(Source, "dense") as dense:
        assert_like_eager("mistral", lambda model: model(**packed(), shift_labels=torch.zeros(1)).logits)
    assert dense.call_count == 0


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
