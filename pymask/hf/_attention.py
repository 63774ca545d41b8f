"""The attention function behind `attn_implementation="pymask"`."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._internal import Scoring
from ._deferred import DeferredMask
from ._layers import route


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> Any:
    config = getattr(module, "config", None)
    keywords = [name for name, given in kwargs.items() if given is not None and given is not False]
    if getattr(config, "output_attentions", False):
        keywords.append("output_attentions")
    eager, unserved = route(type(module), type(config).__name__, tuple(keywords))
    if unserved:
        raise ValueError(
            f'attn_implementation="pymask" cannot serve {unserved} in {type(module).__name__}. '
            'Use attn_implementation="eager"'
        )

    if isinstance(attention_mask, DeferredMask):
        source = attention_mask.source
        # Once built, the model may have written into it.
        untouched = source.built is None and not attention_mask.requires_grad
        if untouched and not eager and source.shape == (query.shape[0], 1, query.shape[2], key.shape[2]):
            output, _ = source.attender()(query, key, value, Scoring(scaling, dropout))
            return output.transpose(1, 2).contiguous(), None
        attention_mask = attention_mask.clone() if attention_mask.requires_grad else source.dense()

    attend = getattr(sys.modules[type(module).__module__], eager) if eager else sdpa_attention_forward
    return attend(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs)
