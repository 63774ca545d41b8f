"""Works out what an attached Mask means for one call, and for one kind of layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._compat import assert_on_device
from .._core.expression import all_of, leaves, map_leaves
from .._core.operands import POSITIONS, Operand
from .._core.pattern import Formula
from .._outputs.counts import count
from .._patterns.functions.pattern import MaskMod
from .._patterns.padding import QueryPadding
from .._patterns.trees import Tree
from .._patterns.windows import Causal
from ._generation import continued, extended, is_causal, repeated
from ._layer_masks import Keys, Layer, for_query_heads, layer_formula, on_keys, real_positions
from ._mask_for import warn_of_tree
from ._packing import Packing, Tokens, by_positions, find_documents, if_packed


class Prompt(NamedTuple):
    """What `generate` was given."""

    handle: object
    batch: int
    length: int


class History(NamedTuple):
    """What later calls must know of the tokens in a cache."""

    first_length: int  # of the call that began it
    documents: Tensor | None  # None if nothing is packed
    position_ids: Tensor | None  # if the documents come from those
    first_position: Tensor | None  # of a document, if the call that began the cache gave position ids

    def keep_in(self, cache: Any) -> None:
        cache.pymask_history = tuple(self)  # so that a saved cache names no class of ours


def history_of(tokens: Tokens, packing: Packing, cache: Any, prompt: Prompt | None) -> History | None:
    """The history with this call's tokens. It is None for a cache that was filled without the handle."""
    batch, q_len, device, past, _ = tokens
    documents = find_documents(packing, tokens)
    positions = None if packing.cu_seq_lens_q is not None else packing.positions(batch, q_len, device)
    kept = getattr(cache, "pymask_history", None)
    history = None if kept is None else History(*kept)
    if isinstance(past, Tensor):
        return history
    given, is_prompt = (
        packing.positions(batch, q_len, device),
        q_len > 1 or (prompt is not None and past < prompt.length),
    )
    if past > 0 and history is not None and history.documents is not None:
        history = history._replace(documents=history.documents[:, :past])  # the cache may have been cropped
        _check_same_samples(history, tokens, given if prompt is None else None)
    if past == 0:
        valid, first = tokens.valid_up_to(q_len), None
        if given is not None and documents is not None:
            first = (given if valid is None else torch.where(valid, given, given.max())).min()
        history = History(q_len, documents, positions, first)
    elif is_prompt and history is not None and history.position_ids is not None and positions is not None:
        earlier = continued(history.position_ids, past, step=1)
        positions = torch.cat([earlier.expand(batch, -1), positions.expand(batch, -1)], 1)
        documents = if_packed(by_positions(positions, tokens.valid_up_to(past + q_len)), tokens)
        history = history._replace(documents=documents, position_ids=positions)
    if cache is not None and history is not None:
        history.keep_in(cache)
    return history


def _check_same_samples(history: History, tokens: Tokens, positions: Tensor | None) -> None:
    """A cache does not tell when its samples are reordered, but their next positions do."""
    documents, first, past = history.documents, history.first_position, tokens.past
    assert documents is not None and not isinstance(past, Tensor)
    fits = documents.shape[0] == 1 or documents.shape[0] == tokens.batch
    if fits and positions is not None and first is not None and tokens.can_be_read():
        valid, documents = tokens.valid_up_to(past + 1), continued(documents, past + 1)
        goes_on = positions[:, 0] - first == real_positions(valid, documents, documents)[:, -1]
        is_right = goes_on | (positions[:, 0] == first)
        fits = bool((is_right if valid is None else is_right | ~valid[:, -1]).all())
    if not fits:
        raise ValueError(
            "attach cannot tell the documents in this cache, since the batch or its position_ids do not go "
            "on from the packed call that filled it. Do not reorder, select or repeat its samples"
        )


def request_for(
    rule: Formula,
    layer: Layer,
    tokens: Tokens,
    keys: Keys,
    history: History | None,
    prompt: Prompt | None,
    config: Any,
) -> Request:
    past = tokens.past
    is_cached = isinstance(past, Tensor) or past > 0
    end = keys.offset + keys.length if isinstance(past, Tensor) else past + tokens.q_len
    if prompt is not None:
        rule = repeated(rule, prompt.batch, max(tokens.batch // prompt.batch, 1))
    if prompt is not None or is_cached:
        # A cache without a history may hold virtual tokens, so nothing is extended past it.
        known = prompt.length if prompt is not None else end if history is None else history.first_length
        rule = map_leaves(rule, lambda pattern: extended(pattern, known, end))
    documents = None if history is None or history.documents is None else continued(history.documents, end)
    if any(isinstance(pattern, Tree) for pattern in leaves(rule)):
        warn_of_tree(rule, layer, end)
        if documents is not None and history is not None and history.position_ids is not None:
            raise ValueError(
                "attach cannot tell a tree's position_ids from those of packed documents, since the least "
                "recurs. Use pymask.hf.mask_for"
            )
    may_see_ahead, valid = not is_causal(rule), tokens.valid_up_to(end)
    has_function = any(isinstance(pattern, MaskMod) for pattern in leaves(rule))
    # A function must not be asked about a static cache's unwritten slots, which these positions lack.
    if valid is not None or documents is not None or (has_function and keys.offset + keys.length > end):
        positions = Operand(
            POSITIONS, real_positions(valid, documents, torch.empty(1, end, device=tokens.device))
        )
        # Those keep the order of a document's tokens, and `causal` is quicker without them.
        rule = map_leaves(rule, lambda pattern: pattern if type(pattern) is Causal else pattern.at(positions))
    formula = layer_formula(rule, layer, tokens, documents)
    try:
        request = on_keys(formula, tokens, keys)
    except IndexError as error:
        raise ValueError(f"the mask's function cannot serve {end} tokens: {error}") from error
    if is_cached and may_see_ahead:
        _check_nothing_sees_ahead(formula, tokens, end)
    heads, own = config.num_attention_heads, request.geometry.heads
    if own == 1 or own == heads:
        return request
    if own != getattr(config, "num_key_value_heads", None):
        raise ValueError(f"a mask must have 1 head, the model's {heads} or those of its keys, got {own}")
    return for_query_heads(request, heads)


def _check_nothing_sees_ahead(formula: Formula, tokens: Tokens, end: int) -> None:
    """The cached tokens attended before the new ones were there."""
    past = tokens.past
    rows = end if isinstance(past, Tensor) else past
    is_cached, valid = torch.arange(rows, device=tokens.device) < past, tokens.valid_up_to(rows)
    queries = QueryPadding(is_cached if valid is None else is_cached & valid)
    args = GeometryArgs(rows, tokens.q_len, 0, kv_offset=past, device=tokens.device)
    is_exact = ~count(bind(all_of(formula, queries), args, batch_size=tokens.batch, trusted=True)).any()
    message = (
        "attach cannot serve a mask under which a cached token sees a later one, since its keys and values "
        "were worked out without that. Use a causal mask, or pass use_cache=False and no prefill_chunk_size"
    )
    if not tokens.can_be_read():
        assert_on_device(is_exact, message)
    elif not is_exact:
        raise ValueError(message)
