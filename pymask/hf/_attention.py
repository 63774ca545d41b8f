"""The attention function behind `attn_implementation="pymask"`."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._attention.scoring import ScoreOptions
from .._backends.binding import GeometryArgs, bind
from .._core.pattern import Formula
from .._outputs.dense import write
from .._patterns.block_masks import read_block_mask
from .._patterns.functions.pattern import MaskMod
from .._patterns.windows import Causal, Full
from . import _dense_mask
from ._deferred import DeferredMask, MaskState
from ._layers import Route, route
from ._packing import KEYWORDS, Documents, MaskArgs, find_documents, is_causal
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
    chosen = _route(module, kwargs)
    scoring = ScoreOptions(scaling, dropout, kwargs.get("softcap") or None, None, kwargs.get("s_aux"))
    needs_eager = bool(chosen.needs_eager) or not scoring.suits_sdpa()
    state, mask, why_dense = _resolve(module, query, key, attention_mask, needs_eager, kwargs)
    if state is not None:
        if not chosen.needs_eager:
            output, _ = state.dispatcher()(query, key, value, scoring)
            return output.transpose(1, 2).contiguous(), None
        mask = state.seen() if state.mask_args is None else state.dense()

    if chosen.needs_eager or why_dense:
        note_dense(type(module).__name__, chosen.needs_eager or why_dense, query.shape[2], key.shape[2])
    kwargs |= {"dropout": dropout, "scaling": scaling}
    if not needs_eager:
        mask = None if mask is None else _dense_mask.for_sdpa(mask, query.dtype)
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if not chosen.function:
        raise _refusal(module, "softcap or s_aux beside a dense mask")
    eager = getattr(sys.modules[chosen.module], chosen.function)
    if mask is None or (state is not None and state.mask_args is not None):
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


def _resolve(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    given: Tensor | BlockMask | None,
    needs_eager: bool,
    kwargs: dict[str, Any],
) -> tuple[MaskState | None, Tensor | None, str]:
    """The mask with its documents kept apart: as a MaskState, or else as a tensor and why it is one."""
    batch, heads, q_len, _ = query.shape
    kv_len = key.shape[2]

    def documents(mask_args: MaskArgs | None) -> Documents | None:
        return find_documents(
            module, query, kv_len, mask_args, mask_args is None and given is not None, kwargs
        )

    def state_of(formula: Formula, found: Documents | None) -> MaskState:
        state = MaskState(
            bind(formula, GeometryArgs(q_len, kv_len, q_offset=0, device=query.device), trusted=True),
            batch,
            query.dtype,
        )
        return state if found is None else state.within(found)

    if isinstance(given, BlockMask):
        function = MaskMod(given.mask_mod, batch_size=batch, num_heads=heads)
        return state_of(read_block_mask(given, function), documents(None)), None, ""
    if given is None:
        found = documents(None)
        if found is None and (not needs_eager or not ({"softcap", "s_aux"} & _given(kwargs))):
            return None, None, ""
        # Without a mask, eager attention sees every key, and SDPA asks the layer.
        sees_all = q_len == 1 or not is_causal(module, kwargs) or (needs_eager and found is None)
        return state_of(Full() if sees_all else Causal(), found), None, ""

    if isinstance(given, DeferredMask):
        state, mask_args = given.state, given.state.mask_args
        own_batch, own_heads, rows, columns = state.shape
        if mask_args is None and columns < kv_len:  # a single column would broadcast, and hide nothing
            raise ValueError(
                f"attention_mask has {columns} columns, and {type(module).__name__} has {kv_len} keys. "
                "Give pymask.hf.mask_for the past_key_values of this call"
            )
        fits = own_batch in (1, batch) and own_heads in (1, heads) and (rows, columns) == (q_len, kv_len)
        if fits and not state.is_exposed and not given.requires_grad:
            if mask_args is None or is_dynamo_compiling():
                found = documents(mask_args)
                return state if found is None else state.within(found), None, ""
            packing: list[object] = [kwargs.get(name) for name in KEYWORDS]
            if state.packed is None or any(a is not b for a, b in zip(packing, state.packed[0], strict=True)):
                found = documents(mask_args)
                state.packed = packing, None if found is None else state.within(found)
            return state.packed[1] or state, None, ""
        mask, why_dense = given.clone() if given.requires_grad else state.dense(), _CHANGED
    else:
        mask, mask_args = given, getattr(given, "pymask_args", None)
        why_dense = _READY if mask_args is None else _BUILT

    found = documents(mask_args)
    if found is None:
        return None, mask, why_dense
    if why_dense == _BUILT and mask_args is not None and mask_args.chunk_size is not None:
        chunks = found.in_chunks(mask_args.chunk_size, mask_args.valid)
        request = bind(chunks, GeometryArgs(q_len, kv_len, mask_args.past, device=query.device), trusted=True)
        return None, write(request, (batch, 1, q_len, kv_len), mask.dtype), why_dense
    return None, _dense_mask.restricted(mask[..., :kv_len], found.dense()), why_dense


def _given(kwargs: dict[str, Any]) -> set[str]:
    return {name for name, value in kwargs.items() if value is not None}


def _refusal(module: torch.nn.Module, what: str) -> ValueError:
    return ValueError(
        f'attn_implementation="pymask" cannot serve {what} in {type(module).__name__}. '
        'Use attn_implementation="eager"'
    )
