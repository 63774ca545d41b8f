"""The attention function behind `attn_implementation="pymask"`."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._attention.scoring import ScoreOptions
from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._core.expression import all_of
from .._core.pattern import Formula
from .._lazy import sdpa as lazy
from .._lazy.description import Description
from .._lazy.tensor import LazyMask
from .._outputs.dense import write
from .._outputs.proofs import prove_is_causal
from .._patterns.block_masks import read_block_mask
from .._patterns.documents import DocumentIds
from .._patterns.functions.pattern import MaskMod
from .._patterns.windows import Causal, Full, Window
from . import _dense_mask
from ._calls import reads_text
from ._layer_masks import COMPLETE
from ._layers import Route, route
from ._packing import Packing, Tokens, crossed, find_documents
from ._stats import note_dense

_READY = "its mask is a dense tensor. For a mask of your own, use pymask.hf.attach or mask_for"


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> Any:
    chosen = _route(module, kwargs)
    scoring = ScoreOptions(scaling, dropout, kwargs.get("softcap") or None, None, kwargs.get("s_aux"))
    needs_eager = bool(chosen.needs_eager) or not scoring.suits_sdpa()
    found, mask = _obeyed(module, query, key, attention_mask, not scoring.suits_sdpa(), kwargs), None
    if isinstance(found, (Description, Request)):
        if not chosen.needs_eager:
            output, _ = lazy.attend(found, query, key, value, scoring)
            return output.transpose(1, 2).contiguous(), None
        request = found if isinstance(found, Request) else found.request()
        is_own = isinstance(found, Description) and found.tag == COMPLETE  # its empty rows are as in eager's
        mask = write(request, request.geometry.shape(), query.dtype if is_own else torch.bool)
        mask = mask.expand(query.shape[0], -1, -1, -1)
    elif found is not None:
        mask = lazy.cells_of(found)

    if chosen.needs_eager or mask is not None:
        why_dense = lazy.why_built(found) if isinstance(found, LazyMask) else _READY
        note_dense(type(module).__name__, chosen.needs_eager or why_dense, query.shape[2], key.shape[2])
    kwargs |= {"dropout": dropout, "scaling": scaling}
    if not needs_eager:
        mask = None if mask is None else _dense_mask.for_sdpa(mask, query.dtype)
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if not chosen.function:
        raise _refusal(module, "softcap or s_aux beside a dense mask")
    eager = getattr(sys.modules[chosen.module], chosen.function)
    if mask is None:
        return eager(module, query, key, value, mask, **kwargs)
    mask, is_empty = _dense_mask.for_eager(mask, query.dtype)
    output, weights = eager(module, query, key, value, mask, **kwargs)
    is_empty = is_empty.expand(*query.shape[:3], 1)
    if weights is not None:
        weights = weights.masked_fill(is_empty, 0)
    return output.masked_fill(is_empty.transpose(1, 2), 0), weights


def _route(module: torch.nn.Module, kwargs: dict[str, Any]) -> Route:
    config = getattr(module, "config", None)
    keywords = [name for name, given in kwargs.items() if given is not None and given is not False]
    if getattr(config, "output_attentions", False) and "output_attentions" not in keywords:
        keywords.append("output_attentions")
    chosen = Route(*route(type(module), type(config).__name__, tuple(keywords)))
    if chosen.refusal:
        raise _refusal(module, chosen.refusal)
    return chosen


def _obeyed(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    given: Tensor | BlockMask | None,
    changes_scores: bool,
    kwargs: dict[str, Any],
) -> Description | Request | Tensor | None:
    """The layer's mask, in a form that skips if there is one. None leaves it to the layer's own function."""
    (batch, heads, q_len, _), kv_len = query.shape, key.shape[2]
    described = None
    if isinstance(given, LazyMask):
        described = lazy.described(given, (batch, heads, q_len, kv_len), lazy.MOST_HIDDEN)
        if described is None or given.shape[-1] != kv_len:
            given, described = _of_other_sizes(module, given, q_len, kv_len), None
        elif described.tag == COMPLETE:
            return described
    # Any other mask was made without the call's boundaries, which hold as they do in FlashAttention.
    packing, tokens = Packing.among(kwargs), Tokens(batch, q_len, query.device)
    must_fit = given is None and reads_text(getattr(module, "config", None))
    documents = crossed(packing, tokens, kv_len, must_fit=must_fit)
    if described is not None and documents is None:
        return described
    if isinstance(given, Tensor) and described is None:
        return (
            given
            if documents is None
            else _dense_mask.within(given[..., :kv_len].expand(*given.shape[:-2], q_len, -1), documents)
        )

    def bound(formula: Formula | None, q_offset: int = 0) -> Request:
        parts = [part for part in (formula, documents) if part is not None]
        return bind(all_of(*parts), GeometryArgs(q_len, kv_len, q_offset, device=query.device), trusted=True)

    if described is not None:
        if described.columns.places is not None or described.columns.offset != 0:
            return _dense_mask.within(given, documents or Full())
        return described.with_lowered(all_of(described.lowered, bound(None).lowered()))
    if isinstance(given, BlockMask):
        return bound(read_block_mask(given, MaskMod(given.mask_mod, batch_size=batch, num_heads=heads)))

    is_causal = bool(
        getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    )
    if documents is None and must_fit and is_causal and q_len == kv_len:
        ids = find_documents(Packing(packing.position_ids), tokens)
        documents = None if ids is None else DocumentIds(ids)
    window = kwargs.get("sliding_window")
    if documents is None and window is None and not changes_scores:
        return None
    rule: Formula = Causal() if is_causal else Full()
    if window is not None:
        rule = Window(left=window - 1, right=0 if is_causal else window - 1)
    return bound(rule, kv_len - 1 if q_len == 1 else 0)


def _of_other_sizes(module: torch.nn.Module, mask: Tensor, q_len: int, kv_len: int) -> Tensor | None:
    """A lazy mask that a layer cannot use as it is. It is None if transformers would give SDPA none."""
    if mask.dim() != 4 or mask.shape[2:] == (q_len, kv_len):
        return mask
    whole = lazy.described(mask, tuple(mask.shape), lazy.MOST_HIDDEN)
    if whole is not None and whole.tag == COMPLETE:
        return mask if prove_is_causal(whole.request(), allow_sync=True) is None else None
    if whole is not None and mask.shape[3] < kv_len:  # a single column would broadcast, and hide nothing
        raise ValueError(
            f"attention_mask has {mask.shape[3]} columns, and {type(module).__name__} has {kv_len} keys. "
            "Give pymask.hf.mask_for the cache or past_key_values of this call"
        )
    return mask


def _refusal(module: torch.nn.Module, what: str) -> ValueError:
    return ValueError(
        f'attn_implementation="pymask" cannot serve {what} in {type(module).__name__}. '
        'Use attn_implementation="eager"'
    )
