"""The attention function behind `attn_implementation="pymask"`."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._tracing import constant_when_compiled
from ._deferred import DeferredMask

# Keywords that SDPA serves, or that say nothing which the mask does not.
_SDPA_KEYWORDS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "deterministic",
        "is_causal",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    needs = [name for name, given in kwargs.items() if name not in _SDPA_KEYWORDS and _is_set(given)]
    config = getattr(module, "config", None)
    if getattr(config, "output_attentions", False):
        needs.append("output_attentions")
    if not _supports_sdpa(type(module).__module__, type(config).__name__):
        needs.append("a model without SDPA support")

    if isinstance(attention_mask, DeferredMask):
        source = attention_mask.source
        # Once built, the model may have written into it.
        untouched = source.built is None and source.shape == (query.shape[0], 1, query.shape[2], key.shape[2])
        if untouched and not needs:
            grouped = key.shape[1] != query.shape[1]
            output = source.attender(query, key, value, scale=scaling, dropout_p=dropout, enable_gqa=grouped)
            return output.transpose(1, 2).contiguous(), None
        attention_mask = source.dense()

    attend: Callable[..., tuple[Tensor, Tensor | None]] = (
        _eager(module, needs) if needs else sdpa_attention_forward
    )
    return attend(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs)


def _is_set(value: object) -> bool:
    return value is not None and value is not False


@constant_when_compiled
def _supports_sdpa(module_name: str, config_name: str) -> bool:
    """A model that refuses SDPA may do more in its attention than its keywords show."""
    key = module_name, config_name
    if key not in _sdpa_support:
        models = [
            value
            for value in vars(sys.modules[module_name]).values()
            if isinstance(value, type)
            and issubclass(value, PreTrainedModel)
            and value.__module__ == module_name
        ]
        owners = [model for model in models if getattr(model.config_class, "__name__", "") == config_name]
        _sdpa_support[key] = all(model._supports_sdpa for model in owners or models)
    return _sdpa_support[key]


_sdpa_support: dict[tuple[str, str], bool] = {}


def _eager(module: torch.nn.Module, needs: list[str]) -> Any:
    """The model's own eager attention, which defines what those keywords mean."""
    scope = sys.modules[type(module).__module__]
    name = _eager_name(type(module))
    if name is None:
        raise ValueError(
            f'attn_implementation="pymask" cannot serve {", ".join(needs)} in {type(module).__name__}. '
            'Use attn_implementation="eager"'
        )
    return getattr(scope, name)


@constant_when_compiled
def _eager_name(layer: type[torch.nn.Module]) -> str | None:
    """A modeling file may hold several eager functions, so this finds the one that the layer names."""
    forward = inspect.unwrap(layer.forward)
    scope = vars(sys.modules[layer.__module__])
    names = [name for name in forward.__code__.co_names if "eager_attention" in name and name in scope]
    return names[0] if len(names) == 1 else None
