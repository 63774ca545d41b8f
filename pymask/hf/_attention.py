"""The attention function behind `attn_implementation="pymask"`."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._attention.scoring import Scoring
from .._backends.binding import bind
from .._core.pattern import Formula
from .._outputs.dense import write
from .._patterns.block_masks import read_block_mask
from .._patterns.functions.pattern import MaskMod
from .._patterns.windows import Causal, Full
from . import _ready
from ._deferred import DeferredMask, Source
from ._layers import Route, route
from ._packing import KEYWORDS, Asked, Documents, find_documents, is_causal
from ._stats import note_dense

_CHANGED = "the model or a hook took a view of the mask, or changed it"
_READY = "its mask is already a dense tensor. For a mask of your own, use pymask.hf.mask_for"
_BUILT = (
    "the mask had to be built, as it is in a model that is compiled whole. "
    "Compile the layers one by one, or pass a mask from pymask.hf.mask_for"
)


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
    way = _route(module, kwargs)
    scoring = Scoring(scaling, dropout, kwargs.get("softcap") or None, None, kwargs.get("s_aux"))
    needs_eager = bool(way.needs_eager) or not scoring.suits_sdpa()
    source, mask, why_dense = _resolve(module, query, key, attention_mask, needs_eager, kwargs)
    if source is not None:
        if not way.needs_eager:
            output, _ = source.attender()(query, key, value, scoring)
            return output.transpose(1, 2).contiguous(), None
        mask = source.seen() if source.asked is None else source.dense()

    if way.needs_eager or why_dense:
        note_dense(type(module).__name__, way.needs_eager or why_dense, query.shape[2], key.shape[2])
    kwargs |= {"dropout": dropout, "scaling": scaling}
    if not needs_eager:
        mask = None if mask is None else _ready.for_sdpa(mask, query.dtype)
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if not way.function:
        raise _refusal(module, "softcap or s_aux beside a dense mask")
    eager = getattr(sys.modules[way.module], way.function)
    if mask is None or (source is not None and source.asked is not None):
        return eager(module, query, key, value, mask, **kwargs)
    mask, is_empty = _ready.for_eager(mask, query.dtype)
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
    way = Route(*route(type(module), type(config).__name__, tuple(keywords)))
    if way.refusal:
        raise _refusal(module, way.refusal)
    return way


def _resolve(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    given: Tensor | BlockMask | None,
    needs_eager: bool,
    kwargs: dict[str, Any],
) -> tuple[Source | None, Tensor | None, str]:
    """The mask with its documents kept apart: as a Source, or else as a tensor and why it is one."""
    batch, heads, q_len, _ = query.shape
    kv_len = key.shape[2]

    def documents(asked: Asked | None) -> Documents | None:
        return find_documents(module, query, kv_len, asked, asked is None and given is not None, kwargs)

    def source_of(formula: Formula, found: Documents | None) -> Source:
        source = Source(
            bind(formula, q_len, kv_len, 0, device=query.device, trusted=True), batch, query.dtype
        )
        return source if found is None else source.within(found)

    if isinstance(given, BlockMask):
        function = MaskMod(given.mask_mod, batch_size=batch, num_heads=heads)
        return source_of(read_block_mask(given, function), documents(None)), None, ""
    if given is None:
        found = documents(None)
        if found is None and (not needs_eager or not ({"softcap", "s_aux"} & _given(kwargs))):
            return None, None, ""
        # Without a mask, eager attention sees every key, and SDPA asks the layer.
        sees_all = q_len == 1 or not is_causal(module, kwargs) or (needs_eager and found is None)
        return source_of(Full() if sees_all else Causal(), found), None, ""

    if isinstance(given, DeferredMask):
        source, asked = given.source, given.source.asked
        own_batch, own_heads, rows, columns = source.shape
        if asked is None and columns < kv_len:  # a single column would broadcast, and hide nothing
            raise ValueError(
                f"attention_mask has {columns} columns, and {type(module).__name__} has {kv_len} keys. "
                "Give pymask.hf.mask_for the past_key_values of this call"
            )
        fits = own_batch in (1, batch) and own_heads in (1, heads) and (rows, columns) == (q_len, kv_len)
        if fits and not source.is_exposed and not given.requires_grad:
            if asked is None or is_dynamo_compiling():
                found = documents(asked)
                return source if found is None else source.within(found), None, ""
            packing: list[object] = [kwargs.get(name) for name in KEYWORDS]
            if source.packed is None or any(
                a is not b for a, b in zip(packing, source.packed[0], strict=True)
            ):
                found = documents(asked)
                source.packed = packing, None if found is None else source.within(found)
            return source.packed[1] or source, None, ""
        mask, why_dense = given.clone() if given.requires_grad else source.dense(), _CHANGED
    else:
        mask, asked = given, getattr(given, "pymask_asked", None)
        why_dense = _READY if asked is None else _BUILT

    found = documents(asked)
    if found is None:
        return None, mask, why_dense
    if why_dense == _BUILT and asked is not None and asked.chunk_size is not None:
        chunks = found.in_chunks(asked.chunk_size, asked.valid)
        request = bind(chunks, q_len, kv_len, asked.past, device=query.device, trusted=True)
        return None, write(request, (batch, 1, q_len, kv_len), mask.dtype), why_dense
    return None, _ready.restricted(mask[..., :kv_len], found.dense()), why_dense


def _given(kwargs: dict[str, Any]) -> set[str]:
    return {name for name, value in kwargs.items() if value is not None}


def _refusal(module: torch.nn.Module, what: str) -> ValueError:
    return ValueError(
        f'attn_implementation="pymask" cannot serve {what} in {type(module).__name__}. '
        'Use attn_implementation="eager"'
    )
