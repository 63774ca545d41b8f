"""Any Mask, in the form that a model's attention wants."""

import inspect
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._compat import new_wrapper_tensor
from .._core.checks import ceil_div
from .._core.expression import all_of, factors, leaves, map_leaves
from .._core.operands import POSITIONS, Operand, TensorLike, operand
from .._core.pattern import Formula, Pattern
from .._core.tracing import has_values, mode_for
from .._mask import Mask
from .._outputs.block_mask import to_block_mask
from .._outputs.counts import count
from .._outputs.dense import write
from .._patterns.padding import Padding, Prefix
from .._patterns.periodic import Chunked
from .._patterns.tables import FromDense
from .._patterns.trees import Tree
from .._patterns.windows import Window
from ._deferred import DeferredMask, MaskState

if TYPE_CHECKING:
    from ._architecture import Architecture

_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "pymask")


def mask_for(
    model: torch.nn.Module,
    mask: Mask,
    inputs: Tensor,
    *,
    past_key_values: Any = None,
    position_ids: TensorLike | None = None,
) -> Any:
    """What to pass as `attention_mask`, so that `model` attends under `mask`.

    `mask` replaces the model's causal or bidirectional rule. Each layer keeps its own window or chunks.
    Only a model whose attention implementation is "pymask" needs `enable()`.

    Args:
        model: A transformers model, or a module that wraps one. Its attention implementation is
            "eager", "sdpa", "flex_attention" or "pymask".
        mask: The rule, padding included. Its positions count from the first cached token. It has one
            head, or one for each of the model's query heads.
        inputs: The `input_ids` `[B, Q]` or `inputs_embeds` `[B, Q, D]` of the call.
        past_key_values: The cache of the call, before the call adds to it.
        position_ids: `[N]`, `[1, N]` or `[B, N]`, for the cached tokens and then the new ones. Windows
            and chunks are measured on these. By default they are measured on each token's place in its row.

    Returns:
        An additive tensor for "eager", a bool one for "sdpa", a BlockMask for "flex_attention", and for
        "pymask" a tensor that is built only if something reads it. For a model with several kinds of
        layer, a dict of these by layer type. It serves any call with the same sizes and cache length.
        It holds copies of the mask's tensors, but not of what a function that cannot be split captures.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The sizes do not fit, or the result would not be exact. That is so for FlashAttention,
            encoder-decoder models, models that mix tokens outside attention or build their own masks,
            and a sliding cache that has dropped a key which the mask needs.

    Warns:
        UserWarning: The mask has a `tree`, the row is longer than a layer's window or chunk, and there
            are no `position_ids` to measure that on.
    """
    from ._architecture import describe  # it imports transformers

    if not isinstance(mask, Mask):
        raise TypeError(f"mask must be a pymask.Mask, got {type(mask).__name__}")
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be the tensor input_ids or inputs_embeds, got {type(inputs).__name__}")
    if inputs.dim() != (3 if inputs.is_floating_point() else 2):
        raise ValueError(
            "inputs must be input_ids [B, Q] or inputs_embeds [B, Q, D], "
            f"got {inputs.dtype} of shape {list(inputs.shape)}"
        )
    if past_key_values is not None and not hasattr(past_key_values, "get_mask_sizes"):
        raise TypeError(f"past_key_values must be a transformers Cache, got {type(past_key_values).__name__}")
    architecture = describe(model, has_positions=position_ids is not None)
    implementation = architecture.config._attn_implementation
    if implementation not in _IMPLEMENTATIONS:
        raise ValueError(
            f"mask_for cannot serve attn_implementation={implementation!r}. Use one of {_IMPLEMENTATIONS}"
        )
    positions = (
        None if position_ids is None else operand(replace(POSITIONS, name="position_ids"), position_ids)
    )
    dtype = inputs.dtype if inputs.is_floating_point() else architecture.dtype
    masks = {
        kind: _in_form(
            _request(architecture, kind, mask._formula, inputs, past_key_values, positions),
            implementation,
            inputs.shape[0],
            dtype,
        )
        for kind in architecture.first_layers
    }
    return masks if len(masks) > 1 else next(iter(masks.values()))


def _request(
    architecture: "Architecture",
    kind: str,
    formula: Formula,
    inputs: Tensor,
    cache: Any,
    positions: Operand | None,
) -> Request:
    batch, q_len = inputs.shape[:2]
    past, kv_len, kv_offset = _cache_sizes(cache, architecture.first_layers[kind], q_len)
    tokens = past + q_len
    if positions is not None and positions.tensor.shape[-1] != tokens:
        raise ValueError(
            f"position_ids must cover the {past} cached tokens and the {q_len} new ones, "
            f"got shape {list(positions.tensor.shape)}"
        )
    if kv_offset + kv_len < tokens:
        raise ValueError(f"past_key_values has room for {kv_offset + kv_len} tokens, got {tokens}")
    own = _layer_patterns(architecture, kind, formula, positions, tokens)

    def on_keys(first: int, length: int) -> Request:
        parts = [map_leaves(formula, lambda pattern: _on_keys(pattern, tokens, first, length)), *own]
        if first + length > tokens:  # a static cache's unwritten slots
            parts.append(Prefix(tokens))
        args = GeometryArgs(q_len, length, past, kv_offset=first, device=inputs.device)
        request = bind(all_of(*parts), args, batch_size=batch)
        request.fit_batch(batch, "inputs")
        return request

    request = on_keys(kv_offset, kv_len)
    if request.geometry.heads != 1:
        heads = getattr(architecture.config, "num_attention_heads", None)
        if request.geometry.heads != heads:
            raise ValueError(f"mask must have 1 head, or the model's {heads}, got {request.geometry.heads}")
    # The cache drops its oldest slots, which by position may still be inside the window.
    if kv_offset > 0 and positions is not None and count(on_keys(0, kv_offset)).any():
        raise ValueError(
            f"the {kind} layers need keys among the first {kv_offset}, which past_key_values has dropped. "
            "Use a cache that keeps every key: transformers.DynamicCache(), made without a config"
        )
    return request


def _cache_sizes(cache: Any, layer: int, q_len: int) -> tuple[int, int, int]:
    """The tokens before the queries, the layer's count of keys, and the first key's position."""
    if cache is None:
        return 0, q_len, 0
    past = int(getattr(cache, "get_query_offset", cache.get_seq_length)(layer))
    wants_positions = "cache_position" in inspect.signature(cache.get_mask_sizes).parameters
    kv_len, kv_offset = cache.get_mask_sizes(
        torch.arange(past, past + q_len) if wants_positions else q_len, layer
    )
    return past, int(kv_len), int(kv_offset)


def _layer_patterns(
    architecture: "Architecture", kind: str, formula: Formula, positions: Operand | None, tokens: int
) -> list[Formula]:
    """The layer's window or chunks, without its causality."""
    config = architecture.config
    own: Pattern
    is_by_place = positions is None
    if kind == "sliding_attention":
        size = config.sliding_window
        own = Window(left=size - 1, right=None) if architecture.is_causal else Window(left=size, right=size)
    elif kind == "chunked_attention":
        size = config.attention_chunk_size
        own = Chunked(size)
        positions = positions or _after_left_padding(formula, tokens)
    else:
        return []
    has_tree = any(isinstance(pattern, Tree) for pattern in leaves(formula))
    if is_by_place and has_tree and has_values(mode_for()) and tokens > size:
        warnings.warn(
            f"the {kind} layers see up to {size} tokens, counted by their places in the row, so a tree's "
            "branches will differ from the same text run alone. Pass position_ids to mask_for, for the "
            "cached tokens and the new ones. To count by place, pass torch.arange there",
            stacklevel=2,
        )
    return [own if positions is None else own.at(positions)]


def _after_left_padding(formula: Formula, tokens: int) -> Operand | None:
    """Positions that start at each row's first real token, as transformers' chunks do."""
    for part in factors(formula):
        if isinstance(part, Padding):
            valid = part.valid.tensor
            skipped = ((valid != 0).cumsum(-1) == 0).sum(-1, keepdim=True)
            return Operand(POSITIONS, torch.arange(tokens, device=valid.device) - skipped)
    return None


def _on_keys(pattern: Pattern, tokens: int, first: int, length: int) -> Formula:
    """Fits a table, which has a column for every token, to the keys that a layer's cache holds."""
    if not isinstance(pattern, FromDense) or (first, length) == (0, tokens):
        return pattern
    size = pattern.arguments()["block_size"]
    rows, columns = (size, size) if isinstance(size, int) else size
    table = pattern.table.tensor
    if table.shape[-1] != ceil_div(tokens, columns):
        raise ValueError(
            f"table must have {ceil_div(tokens, columns)} columns for {tokens} tokens, cached ones included, "
            f"got {table.shape[-1]}"
        )
    held = table[..., torch.arange(first, min(first + length, tokens), device=table.device) // columns]
    return FromDense(F.pad(held, (0, length - held.shape[-1])), block_size=(rows, 1))


def _in_form(request: Request, implementation: str, batch: int, dtype: torch.dtype) -> Any:
    geometry = request.geometry
    if implementation == "flex_attention":
        return to_block_mask(replace(request, geometry=replace(geometry, batch=batch)))
    if implementation == "pymask" and geometry.has_values() and new_wrapper_tensor is not None:
        return DeferredMask(MaskState(request, batch, dtype))
    built = write(request, geometry.shape(), dtype if implementation == "eager" else torch.bool)
    return built.expand(batch, -1, -1, -1)
