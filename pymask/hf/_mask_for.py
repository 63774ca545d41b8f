"""Any Mask, in the form that a model's attention wants."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._compat import flatten_as_dict
from .._core.checks import ceil_div
from .._core.expression import leaves, map_leaves
from .._core.operands import POSITIONS, Operand, TensorLike, operand
from .._core.pattern import Formula, Pattern
from .._core.tracing import has_values, mode_for
from .._mask import Mask
from .._outputs.counts import count
from .._patterns.tables import FromDense
from .._patterns.trees import Tree
from ._generation import ROW_PATTERNS
from ._layer_masks import CHUNKED, FULL, Keys, Layer, cached_tokens, in_form, keys_of, layer_formula, on_keys
from ._packing import Tokens

if TYPE_CHECKING:
    from ._architecture import Architecture


@flatten_as_dict
class MasksByLayerType(dict[str, Any]):
    """A dict with its masks' shape, by which `generate` refuses it as it does any other 4D mask."""

    @property
    def shape(self) -> Any:
        return next(iter(self.values())).shape

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def mask_for(
    model: torch.nn.Module,
    mask: Mask,
    inputs: Tensor,
    *,
    past_key_values: Any = None,
    position_ids: TensorLike | None = None,
    cache: Any = None,
) -> Any:
    """What to pass as `attention_mask`, so that `model` attends under `mask`.

    `mask` replaces the model's causal or bidirectional rule. Each layer keeps its own window or chunks.
    Only a model whose attention implementation is "pymask" needs `enable()`.

    Args:
        model: A transformers model, or a module that wraps one. Its attention implementation is
            "eager", "sdpa", "flex_attention" or "pymask".
        mask: The rule, padding and documents included. Its positions count from the first cached token. It
            has one head, or one for each of the model's query heads.
        inputs: The `input_ids` `[B, Q]` or `inputs_embeds` `[B, Q, D]` of the call.
        cache, past_key_values: The cache of the call, before the call adds to it, under either name.
        position_ids: `[N]`, `[1, N]` or `[B, N]`, for the cached tokens and then the new ones. Windows
            and chunks are measured on these. By default they are measured on each token's place in its row.

    Returns:
        An additive tensor for "eager", a bool one for "sdpa", a BlockMask for "flex_attention", and an
        additive lazy mask for "pymask". For a model with several kinds of layer, a dict of these by layer
        type. It serves any call with the same sizes and cache length. It holds copies of the mask's tensors.

    Raises:
        TypeError: An argument has the wrong type, or the cache is given under both names.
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
    if cache is not None and past_key_values is not None:
        raise TypeError("give cache or past_key_values, got both")
    cache = past_key_values if cache is None else cache
    if cache is not None and not hasattr(cache, "get_mask_sizes"):
        raise TypeError(f"cache must be a transformers Cache, got {type(cache).__name__}")
    architecture = describe(model, "mask_for")
    implementation = architecture.implementation("mask_for")
    if position_ids is None:
        architecture.check_without_positions("mask_for", inputs)
    positions = (
        None if position_ids is None else operand(replace(POSITIONS, name="position_ids"), position_ids)
    )
    dtype = inputs.dtype if inputs.is_floating_point() else architecture.stack.dtype
    masks = MasksByLayerType()
    for layer, index in architecture.first_layers.items():
        tokens = Tokens(inputs.shape[0], inputs.shape[1], inputs.device, int(cached_tokens(cache, index)))
        request = _request(
            architecture, layer, mask._formula, tokens, keys_of(cache, index, tokens), positions
        )
        masks[layer.kind] = in_form(
            request, implementation, tokens.batch, dtype, is_lazy=implementation == "pymask"
        )
    return masks if len(masks) > 1 else next(iter(masks.values()))


def _request(
    architecture: "Architecture",
    layer: Layer,
    rule: Formula,
    tokens: Tokens,
    keys: Keys,
    positions: Operand | None,
) -> Request:
    end = int(tokens.past + tokens.q_len)
    if positions is not None and positions.tensor.shape[-1] != end:
        raise ValueError(
            f"position_ids must cover the {tokens.past} cached tokens and the {tokens.q_len} new ones, "
            f"got shape {list(positions.tensor.shape)}"
        )
    if positions is None:
        warn_of_tree(rule, layer, end)
        positions = _after_left_padding(rule, tokens) if layer.kind == CHUNKED else None

    def bound(keys: Keys) -> Request:
        cut = map_leaves(rule, lambda pattern: _cut_table(pattern, end, keys))
        return on_keys(layer_formula(cut, layer, tokens, positions=positions), tokens, keys)

    request, heads = bound(keys), getattr(architecture.stack.config, "num_attention_heads", None)
    if request.geometry.heads not in (1, heads):
        raise ValueError(f"mask must have 1 head, or the model's {heads}, got {request.geometry.heads}")
    # The cache drops its oldest slots, which by position may still be inside the window.
    if keys.offset > 0 and positions is not None and count(bound(Keys(keys.offset))).any():
        raise ValueError(
            f"the {layer.kind} layers need keys among the first {keys.offset}, which the cache has dropped. "
            "Use a cache that keeps every key: transformers.DynamicCache(), made without a config"
        )
    return request


def warn_of_tree(rule: Formula, layer: Layer, tokens: int) -> None:
    has_tree = any(isinstance(pattern, Tree) for pattern in leaves(rule))
    if layer.kind != FULL and has_tree and has_values(mode_for()) and tokens > layer.size:
        warnings.warn(
            f"the {layer.kind} layers see up to {layer.size} tokens, counted by their places in the row, so "
            "a tree's branches will differ from the same text run alone. Pass position_ids to mask_for, for "
            "the cached tokens and the new ones. To count by place, pass torch.arange there",
            stacklevel=2,
        )


def _after_left_padding(rule: Formula, tokens: Tokens) -> Operand:
    """Positions that start, as transformers' chunks do, after the first keys that no query sees."""
    end = int(tokens.past + tokens.q_len)
    has_rows = any(isinstance(pattern, ROW_PATTERNS) for pattern in leaves(rule))
    args = GeometryArgs(tokens.q_len if has_rows else end, end, end - (tokens.q_len if has_rows else end))
    request = bind(rule, args._replace(device=tokens.device), batch_size=tokens.batch)
    request = request.with_numbered_documents()
    _, _, starts, _ = request.backend.row_runs(request, 1)
    return Operand(
        POSITIONS, torch.arange(end, device=tokens.device) - starts.flatten(1).amin(1, keepdim=True)
    )


def _cut_table(pattern: Pattern, tokens: int, keys: Keys) -> Formula:
    """Fits a table, which has a column for every token, to the keys that a layer's cache holds."""
    length, first = keys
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
