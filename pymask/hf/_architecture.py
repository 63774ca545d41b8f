"""What a model's layers add to a mask, and whether a mask alone decides what its tokens see."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ._calls import Limits, parameters, reads_text
from ._layer_masks import CHUNKED, FULL, IMPLEMENTATIONS, SLIDING, Layer
from ._upstream import implementation_of, is_stateful

# What no class or config shows. `make sweep` finds these.
_REFUSED = {
    "esm": "its embeddings read attention_mask as padding",
    "tipsv2_text_model": "its pooling reads attention_mask as padding",
}
_COUNT_PADDING = {"opt"}  # to find their positions, unless they are given some
_IGNORES_POSITIONS = "it ignores position_ids, and counts positions along the row"
_NEVER_PACKED = {
    "dpr": _IGNORES_POSITIONS,
    **dict.fromkeys(("nystromformer", "sam3_lite_text_text_model"), "its convolutions mix tokens"),
    "visual_bert": "it asks for one row of the mask",
}
_POSITION_EMBEDDINGS = {"position_embeddings", "position_embedding", "embed_positions", "wpe"}
_BUILDERS = {"create_causal_mask", "create_bidirectional_mask", "create_masks_for_generate"}
_WINDOW_BUILDERS = {"create_sliding_window_causal_mask", "create_bidirectional_sliding_window_mask"}


@dataclass(frozen=True)  # torch 2.10 cannot compile a NamedTuple's property
class Architecture:
    models: list[Any]  # those that hold the text stack, the outermost first, and then the stack itself
    layers: list[Layer]
    first_layers: dict[Layer, int]  # the index of the first layer of each kind
    is_decoder: bool  # whether its own rule is causal
    limits: Limits

    @property
    def stack(self) -> Any:
        return self.models[-1]

    def implementation(self, caller: str) -> str:
        name = implementation_of(self.stack.config)
        if name not in IMPLEMENTATIONS:
            raise ValueError(
                f"{caller} cannot serve attn_implementation={name!r}. Use one of {IMPLEMENTATIONS}"
            )
        return name

    def check_without_positions(self, caller: str, inputs: Tensor | None = None) -> None:
        """Refuses a call whose positions the model would count in its mask."""
        whole = self.models[0].config
        counts_padding = self.stack.config.model_type in _COUNT_PADDING
        if (
            inputs is not None
            and inputs.dim() == 2
            and any(hasattr(each, "get_rope_index") for each in self.models)
        ):
            images = [getattr(whole, f"{kind}_token_id", None) for kind in ("image", "video")]
            counts_padding = any(bool((inputs == token).any()) for token in images if token is not None)
        if counts_padding:
            takers = "mask_for and to the model" if caller == "mask_for" else "the model"
            raise ValueError(
                f"{caller} cannot serve {type(self.models[0]).__name__}: it counts positions in "
                f"attention_mask. Pass position_ids to {takers}"
            )

    def blocks(self) -> list[torch.nn.Module]:
        """The module that takes each layer's `attention_mask`, inside any wrapper."""
        for blocks in self.stack.modules():
            if isinstance(blocks, torch.nn.ModuleList) and len(blocks) == len(self.layers):
                found = [next(filter(_takes_mask, block.modules()), None) for block in blocks]
                if None not in found:
                    return found  # type: ignore[return-value]
        raise ValueError(
            f"attach cannot serve layers= in {type(self.stack).__name__}, which has no list of them"
        )


def _takes_mask(module: torch.nn.Module) -> bool:
    return "attention_mask" in inspect.signature(module.forward).parameters


def describe(model: torch.nn.Module, caller: str) -> Architecture:
    """Describes a model's text stack, through wrappers and multimodal models, or refuses the model."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise TypeError(f"model must be a transformers model, or wrap one, got {type(model).__name__}")
    whole = stack = models[0]
    of_text = [each for each in models if type(each.config) is type(whole.config.get_text_config())]
    for each in of_text:
        if each is of_text[0] or (each.config is stack.config and _holds(stack, each) and _takes_mask(each)):
            stack = each
    config, imported = stack.config, _imported(of_text)
    count = getattr(config, "num_hidden_layers", 1)
    kinds = getattr(config, "layer_types", None) or [_only_kind(config, imported)] * count
    is_causal = _is_causal(config, imported)
    if reason := _refusal(whole, stack, imported, kinds, is_causal):
        raise ValueError(f"{caller} cannot serve {type(whole).__name__}: {reason}")
    sizes = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}
    layers = [Layer(kind, 0 if kind == FULL else getattr(config, sizes[kind]), is_causal) for kind in kinds]
    is_decoder = is_causal and "create_causal_mask" in imported
    if is_decoder and "create_bidirectional_mask" in imported:
        is_decoder = next(
            (bool(each.is_causal) for each in stack.modules() if hasattr(each, "is_causal")), True
        )
    holders = [each for each in models if _holds(each, stack)]
    return Architecture(
        holders, layers, {layer: layers.index(layer) for layer in layers}, is_decoder, limits_of(stack)
    )


def _holds(outer: torch.nn.Module, inner: torch.nn.Module) -> bool:
    return any(each is inner for each in outer.modules())


def _imported(models: list[Any]) -> set[str]:
    """The names in the models' files. Those import the mask builders that they call."""
    return {
        name
        for each in models
        for base in type(each).__mro__
        if issubclass(base, PreTrainedModel) and base is not PreTrainedModel
        for name in getattr(sys.modules.get(base.__module__), "__dict__", ())
    }


def limits_of(model: Any) -> Limits:
    """The limits of a text stack. A model that holds another leaves them to that one."""
    modules, imported = list(model.modules()), _imported([model])
    if not reads_text(model.config) or any(isinstance(each, PreTrainedModel) for each in modules[1:]):
        is_multimodal = (
            not model.config.is_encoder_decoder and model.config.get_text_config() is not model.config
        )
        return Limits(is_multimodal=is_multimodal and _takes_mask(model) and bool(_BUILDERS & imported))
    has_shared_attention = "ALL_ATTENTION_FUNCTIONS" in imported
    reason = _NEVER_PACKED.get(model.config.model_type) or _why_tokens_mix(model)
    if not reason and not {*_BUILDERS, *_WINDOW_BUILDERS} & imported:
        reason = "it builds its masks by itself"
    is_absolute = any(name.rpartition(".")[2] in _POSITION_EMBEDDINGS for name, _ in model.named_modules())
    if not reason and is_absolute and "position_ids" not in parameters(model):
        reason = _IGNORES_POSITIONS
    counters = [each for each in modules if hasattr(each, "create_position_ids_from_inputs_embeds")]
    first_position = counters[0].padding_idx + 1 if counters else 0
    floor_scale = model.config.floor_scale if getattr(model.config, "attn_temperature_tuning", False) else 0
    return Limits(
        reason, first_position, not has_shared_attention, is_absolute=is_absolute, floor_scale=floor_scale
    )


def _why_tokens_mix(stack: Any) -> str:
    if getattr(stack.config, "trigram_input", False):
        return "its embeddings mix tokens with their neighbours, whatever the mask says"
    if is_stateful(stack) or any(map(_mixes_tokens, stack.modules())):
        return "its recurrent or convolutional layers mix tokens whatever the mask says"
    others = sorted(set(getattr(stack.config, "layer_types", None) or ()) - {FULL, SLIDING, CHUNKED})
    if others:
        return f"its layers of the type {others[0]!r} do not follow a mask"
    return ""


def _only_kind(config: Any, imported: set[str]) -> str:
    """The kind of every layer. A config may hold stray keys, so a window counts only if the model has one."""
    if _WINDOW_BUILDERS & imported and getattr(config, "sliding_window", None) is not None:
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
    if {"sliding_window", "attention_chunk_size"} & set(getattr(config, "per_layer_attributes", None) or ()):
        return "each of its layers has a window of its own"
    if reason := _why_tokens_mix(stack):
        return reason
    if "ALL_ATTENTION_FUNCTIONS" not in imported or not _BUILDERS & imported:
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
