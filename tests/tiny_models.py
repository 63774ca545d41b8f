"""Tiny random transformers models, and inputs for them."""

import pytest
import torch
import transformers
from packaging.version import Version

VERSION = Version(transformers.__version__)
WINDOW, VOCABULARY = 4, 64

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_ENCODER = {
    name: value
    for name, value in _DECODER.items()
    if name not in ("num_key_value_heads", "head_dim", "eos_token_id")
}
_SLIDING = {**_DECODER, "sliding_window": WINDOW}
_HYBRID = {**_SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_TOKEN = 63

DECODERS = {
    "llama": _DECODER,
    "mistral": _SLIDING,
    "mixtral": _SLIDING | _EXPERTS,
    "starcoder2": _SLIDING,
    "gemma2": _HYBRID | {"attn_logit_softcapping": None},
    "gemma3_text": _HYBRID,
    "llama4_text": _DECODER
    | _EXPERTS
    | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]},
    "gpt_oss": _HYBRID | _EXPERTS,
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "bos_token_id": 1,
        "eos_token_id": None,
        "pad_token_id": 0,
    },
}
OTHERS = {
    "bert": _ENCODER,
    "modernbert": _ENCODER
    | {
        "local_attention": WINDOW,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 1,
        "sep_token_id": 2,
        "eos_token_id": 2,
    },
    "longformer": _ENCODER | {"attention_window": WINDOW},
    "t5": {
        "vocab_size": VOCABULARY,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "gemma3": {
        "text_config": _HYBRID,
        "vision_config": _VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
    },
}


def require_support(name, attention):
    """Skips what transformers itself does not offer for a model."""
    model = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[name]]
    if attention == "sdpa" and not model._supports_sdpa:
        pytest.skip(f"{name} has no SDPA in this transformers")


def needs_version(least, reason):
    if Version(least) > VERSION:
        pytest.skip(f"before transformers {least}, {reason}")


def tiny(name, attention, seed=0, **changes):
    """The same weights for the same seed, whatever the attention."""
    require_support(name, attention)
    config = transformers.AutoConfig.for_model(name, **{**(DECODERS | OTHERS)[name], **changes})
    factory = transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModel
    torch.manual_seed(seed)
    return factory.from_config(config, attn_implementation=attention).eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def left_padded(length=11, seed=0):
    ids = torch.randint(3, IMAGE_TOKEN, (3, length), generator=torch.Generator().manual_seed(seed))
    valid = (torch.arange(length) >= torch.tensor([[0], [1], [length // 2]])).long()
    return {"input_ids": ids * valid, "attention_mask": valid}


def model_inputs(name):
    inputs = left_padded()
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, -5:]
    if name == "gemma3":
        inputs["input_ids"][:, 6:10] = IMAGE_TOKEN
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
        inputs["pixel_values"] = torch.linspace(-1, 1, 3 * 3 * 64).reshape(3, 3, 8, 8)
    return inputs


def packed():
    return {
        "input_ids": left_padded()["input_ids"][:1],
        "position_ids": torch.arange(11)[None] % 6,
        "use_cache": False,
    }


def generate(model, inputs, steps=6, **options):
    is_static = options.get("cache_implementation") == "static"
    if is_static and model.config.model_type == "llama4_text" and Version("5.17.0") == VERSION:
        pytest.skip("this transformers raises TypeError on a chunked static cache")
    return model.generate(
        **inputs,
        max_new_tokens=steps,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
