"""What a model's layers add to a mask, and whether a mask alone decides what its tokens see."""

import sys
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"

# What no class or config shows. `make sweep` finds these.
_REFUSED = {
    "esm": "its embeddings read attention_mask as padding",
    "tipsv2_text_model": "its pooling reads attention_mask as padding",
}
_COUNT_PADDING = {"opt"}  # to find their positions, unless they are given some


class Architecture(NamedTuple):
    config: Any  # of the text stack
    dtype: torch.dtype
    first_layers: dict[str, int]  # the index of the first layer of each kind
    is_causal: bool  # whether its window is that of a decoder


def describe(model: torch.nn.Module, has_positions: bool) -> Architecture:
    """Describes a model's text stack, through wrappers and multimodal models, or refuses the model."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise TypeError(f"model must be a transformers model, or wrap one, got {type(model).__name__}")
    whole = models[0]
    config = whole.config.get_text_config()
    stack = next((each for each in models if type(each.config) is type(config)), whole)
    config = stack.config
    # A modeling file imports the mask builders that its models call.
    imported = {
        name
        for each in models
        if type(each.config) is type(config)
        for base in type(each).__mro__
        if issubclass(base, PreTrainedModel) and base is not PreTrainedModel
        for name in getattr(sys.modules.get(base.__module__), "__dict__", ())
    }
    kinds = getattr(config, "layer_types", None) or [_only_kind(config, imported)]
    is_causal = _is_causal(config, imported)
    reason = _refusal(whole, stack, imported, kinds, is_causal)
    if not has_positions and config.model_type in _COUNT_PADDING:
        reason = "it counts positions in attention_mask. Pass position_ids to mask_for and to the model"
    if reason:
        raise ValueError(f"mask_for cannot serve {type(whole).__name__}: {reason}")
    return Architecture(config, stack.dtype, {kind: kinds.index(kind) for kind in kinds}, is_causal)


def _only_kind(config: Any, imported: set[str]) -> str:
    """The kind of every layer. A config may hold stray keys, so a window counts only if the model has one."""
    slides = {"create_sliding_window_causal_mask", "create_bidirectional_sliding_window_mask"} & imported
    if slides and getattr(config, "sliding_window", None) is not None:
        return SLIDING
    if "create_chunked_causal_mask" in imported and getattr(config, "attention_chunk_size", None) is not None:
        return CHUNKED
    return FULL


def _is_causal(config: Any, imported: set[str]) -> bool:
    """Whether the model's window is that of a decoder."""
    if not getattr(config, "is_causal", True):
        return False
    if "create_bidirectional_sliding_window_mask" not in imported:
        return True
    return "create_sliding_window_causal_mask" in imported and not _asks_for_both_ways(config)


def _asks_for_both_ways(config: Any) -> bool:
    return getattr(config, "use_bidirectional_attention", False) in (True, "all")


def _refusal(whole: Any, stack: Any, imported: set[str], kinds: list[str], is_causal: bool) -> str:
    config = stack.config
    for model_type in (whole.config.model_type, config.model_type):
        if model_type in _REFUSED:
            return _REFUSED[model_type]
    if getattr(whole.config, "is_encoder_decoder", False):
        return "it gives one attention_mask to both its encoder and its cross-attention"
    others = sorted(set(kinds) - {FULL, SLIDING, CHUNKED})
    if others:
        return f"its layers of the type {others[0]!r} do not follow a mask"
    if {"sliding_window", "attention_chunk_size"} & set(getattr(config, "per_layer_attributes", None) or ()):
        return "each of its layers has a window of its own"
    if getattr(config, "trigram_input", False):
        return "its embeddings mix tokens with their neighbours, whatever the mask says"
    if getattr(stack, "_is_stateful", False) or any(map(_mixes_tokens, stack.modules())):
        return "its recurrent or convolutional layers mix tokens whatever the mask says"
    builders = {"create_causal_mask", "create_bidirectional_mask", "create_masks_for_generate"}
    if "ALL_ATTENTION_FUNCTIONS" not in imported or not builders & imported:
        return (
            "it builds its masks or its attention by itself, and not through transformers' shared functions"
        )
    if SLIDING in kinds and is_causal and _asks_for_both_ways(config):
        return "it has a bidirectional window of its own"
    return ""


def _mixes_tokens(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.RNNBase) or (
        isinstance(module, torch.nn.Conv1d) and module.kernel_size[0] > 1
    )
