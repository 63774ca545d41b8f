"""Decides, from an attention call's keywords, whether pymask.attention gives what the model's own code would.

`make sweep` holds these tables to the installed transformers, and names whatever they lack.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import transformers

from .._compat import constant_when_compiled
from ._upstream import supports_sdpa

# These reach the attention function, and say nothing that the mask and the packing do not.
REDUNDANT = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "deterministic",
        "is_causal",
        "kernel_options",
        "max_length_k",
        "max_length_q",
        "position_ids",
        "sliding_window",
        "use_cache",
    }
)
# Callers mean these for other parts of the model.
PASSING_BY = frozenset(
    {
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "seq_idx",
        "shift_labels",
    }
)
SCORING = frozenset({"s_aux", "softcap"})
FOR_EAGER = frozenset({"head_mask", "output_attentions", "position_bias", "sinks"})
# A sparse indexer's choice of keys, which some models leave out of the mask unless they know the kernel.
FOR_SPECIAL_KERNELS = frozenset({"block_indices", "indices"})

# The layers of a modeling file that has several eager functions.
EAGER_NAMES = {
    "Llama4TextAttention": "eager_attention_forward",
    "Llama4VisionAttention": "vision_eager_attention_forward",
    "Phi4MultimodalAttention": "eager_attention_forward",
    "Phi4MultimodalAudioAttention": "simple_eager_attention_forward",
    "Phi4MultimodalVisionAttention": "simple_eager_attention_forward",
    "Tipsv2TextAttention": "text_eager_attention_forward",
    "Tipsv2VisionAttention": "eager_attention_forward",
}
# A model that refuses SDPA may do more in its attention than its keywords show. These do not.
_SHOW_ALL = frozenset(
    {
        "deepseek_v4",
        "flint",
        "gemma2",
        "gemma4",
        "gpt_oss",
        "granite_swa",
        "granitemoe_swa",
        "mimo_v2_flash",
        "openai_privacy_filter",
        "t5gemma",
        "vaultgemma",
        "videoprism",
    }
)
# Up to this version, no eager function of transformers reads a keyword outside its signature and the tables.
_LAST_SWEPT = (5, 27)
_VERSION = tuple(int(number) for number in transformers.__version__.split(".")[:2])


class Route(NamedTuple):
    """How a layer's call is served. It holds only strings, so that torch.compile takes it as a constant."""

    module: str  # where the layer's eager function is, if it has one
    function: str
    needs_eager: str  # why only that function will do
    refusal: str  # why nothing will


@constant_when_compiled
def route(layer_type: type, config_name: str, keywords: tuple[str, ...]) -> tuple[str, str, str, str]:
    """The fields of a Route, for the keywords that are neither None nor False."""
    module, function = _find_eager(layer_type)
    eager = getattr(sys.modules[module], function) if function else None
    named = _named_by(eager) if eager else frozenset()
    is_familiar = eager is None or _is_from_transformers(eager)
    unserved, reasons = [], []
    for name in keywords:
        if name in REDUNDANT or (name in PASSING_BY and name not in named):
            continue
        if name in SCORING and is_familiar:
            if name == "softcap" and eager and name not in named:
                unserved.append(name)
        elif name in named or (eager and name in FOR_EAGER):
            reasons.append(f"only the model's eager attention serves {name}")
        elif name in FOR_SPECIAL_KERNELS or eager is None:
            unserved.append(name)
        elif not is_familiar or _VERSION > _LAST_SWEPT:
            reasons.append(f"the model's eager attention may read {name}, which pymask does not know")
    if not _shows_all(module or layer_type.__module__, config_name):
        if eager is None:
            unserved.append("a model without SDPA support")
        reasons.append("the model does not support SDPA")
    return module, function, " and ".join(reasons), ", ".join(unserved)


@functools.cache
def _find_eager(layer_type: type) -> tuple[str, str]:
    """The module and name of a layer's eager function, a global of the nearest class with a `forward`."""
    for base in layer_type.__mro__:
        if "forward" not in vars(base) or base.__module__ not in sys.modules:
            continue
        scope = vars(sys.modules[base.__module__])
        names = [name for name, value in scope.items() if "eager_attention" in name and _attends(value)]
        if len(names) > 1:
            chosen = EAGER_NAMES.get(base.__name__)
            return (base.__module__, chosen) if chosen in names and chosen else ("", "")
        if names:
            return base.__module__, names[0]
    return "", ""


def _attends(value: object) -> bool:
    """Whether it could take a layer, its query, key and value, and a mask."""
    if not inspect.isfunction(value):
        return False
    try:
        inspect.signature(value).bind_partial(*[None] * 5)
    except TypeError:
        return False
    return True


@functools.cache
def _named_by(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _is_from_transformers(function: Callable[..., Any]) -> bool:
    # A wrapper copies the __module__ of what it wraps, but keeps its own globals.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(home.startswith("transformers."))


@functools.cache
def _shows_all(module: str, config_name: str) -> bool:
    if module.startswith("transformers.models.") and module.split(".")[2] in _SHOW_ALL:
        return True
    models = [
        value
        for value in getattr(sys.modules.get(module), "__dict__", {}).values()
        if isinstance(value, type)
        and issubclass(value, transformers.PreTrainedModel)
        and value.__module__ == module
    ]
    owners = [model for model in models if getattr(model.config_class, "__name__", "") == config_name]
    return all(supports_sdpa(model) for model in owners or models)
