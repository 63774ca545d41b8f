"""Builds the mask of one kind of layer. `attach`, `mask_for` and "pymask" all do so here."""

import inspect
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._core.expression import all_of
from .._core.operands import ATTENTION_MASK, POSITIONS, Operand
from .._core.pattern import Formula, Pattern
from .._lazy.description import describe
from .._lazy.indexing import of_heads
from .._lazy.storage import Values
from .._lazy.tensor import to_lazy
from .._outputs.block_mask import to_block_mask
from .._outputs.dense import write
from .._patterns.documents import DocumentIds
from .._patterns.padding import Padding, Prefix
from .._patterns.periodic import Chunked
from .._patterns.windows import Window
from ._packing import Tokens

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "pymask")
# The tag of a lazy mask that was made from the call's own arguments, and so has its documents.
COMPLETE = "complete"


class Layer(NamedTuple):
    """A kind of layer, and the size of its window or chunks."""

    kind: str = FULL
    size: int = 0
    is_causal: bool = True  # whether its window is that of a decoder


class Keys(NamedTuple):
    """The keys that a layer's cache gives it."""

    length: int
    offset: int = 0


def cached_tokens(cache: Any, layer: int) -> int | Tensor:
    found: int | Tensor = (
        0 if cache is None else getattr(cache, "get_query_offset", cache.get_seq_length)(layer)
    )
    return found


def keys_of(cache: Any, layer: int, tokens: Tokens) -> Keys:
    if cache is None:
        return Keys(tokens.q_len)
    wants_positions = "cache_position" in inspect.signature(cache.get_mask_sizes).parameters
    queries = torch.arange(tokens.q_len) + tokens.past if wants_positions else tokens.q_len
    length, offset = [
        int(each) if isinstance(each, Tensor) else each for each in cache.get_mask_sizes(queries, layer)
    ]
    if not isinstance(tokens.past, Tensor) and offset + length < tokens.past + tokens.q_len:
        raise ValueError(f"the cache has room for {offset + length} tokens, got {tokens.past + tokens.q_len}")
    return Keys(length, offset)


def real_positions(valid: Tensor | None, documents: Tensor | None, like: Tensor) -> Tensor:
    """For each token of `like`, how many real tokens of its document lie before it or at it, less 1."""
    real = torch.ones_like(like, dtype=torch.bool) if valid is None else valid
    counted = real.cumsum(1)
    if documents is None:
        return counted - 1
    is_first = documents != F.pad(documents, (1, 0), value=-1)[:, :-1]
    return counted - 1 - ((counted - real.long()) * is_first).cummax(1).values


def layer_formula(
    rule: Formula,
    layer: Layer,
    tokens: Tokens,
    documents: Tensor | None = None,
    positions: Operand | None = None,
) -> Formula:
    """The rule, within the layer's window or chunks, the documents and the padding.

    The window or chunks are measured on `positions`, or else on columns. Chunks then start afresh at
    each document's first real token.
    """
    parts, valid = [rule], tokens.valid
    if layer.kind != FULL:
        own: Pattern = Chunked(layer.size)
        like = valid if documents is None else documents
        if layer.kind == SLIDING:
            left, right = (layer.size - 1, None) if layer.is_causal else (layer.size, layer.size)
            own = Window(left=left, right=right)
        elif positions is None and like is not None:
            real, columns = tokens.valid_up_to(like.shape[1]), torch.arange(like.shape[1], device=like.device)
            is_first = real_positions(real, documents, like) == 0
            firsts = (columns * (is_first if real is None else is_first & real)).cummax(1).values
            positions = Operand(POSITIONS, columns - firsts)
        parts.append(own if positions is None else own.at(positions))
    if documents is not None:
        parts.append(DocumentIds(documents))
    if valid is not None:
        parts.append(Padding(Operand(ATTENTION_MASK, valid)))
    return all_of(*parts)


def on_keys(formula: Formula, tokens: Tokens, keys: Keys) -> Request:
    """Binds a caller's formula to a layer's keys, of which a static cache may not have written all."""
    end = tokens.past + tokens.q_len
    if isinstance(end, Tensor) or keys.offset + keys.length > end:
        formula = all_of(formula, Prefix(end))
    args = GeometryArgs(tokens.q_len, keys.length, tokens.past, kv_offset=keys.offset, device=tokens.device)
    request = bind(formula, args, batch_size=tokens.batch)
    request.fit_batch(tokens.batch, "inputs")
    return request


def for_query_heads(request: Request, heads: int) -> Request:
    """Repeats a mask that has a head for each head of keys."""
    groups = heads // request.geometry.heads
    return of_heads(describe(request), tuple([head // groups for head in range(heads)])).request()


def in_form(
    request: Request, implementation: str, batch: int, dtype: torch.dtype, *, is_lazy: bool, tag: str = ""
) -> Any:
    """The mask as an implementation takes it. "pymask" gets eager's, which some models add by themselves."""
    geometry = request.geometry
    if implementation == "flex_attention":
        return to_block_mask(replace(request, geometry=replace(geometry, batch=batch)))
    values = Values.of(torch.bool if implementation == "sdpa" else dtype, torch.finfo(dtype).min)
    if is_lazy and implementation != "eager":
        return to_lazy(request, batch, values, tag=tag)
    return write(request, geometry.shape(), values.dtype).expand(batch, -1, -1, -1)
