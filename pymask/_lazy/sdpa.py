"""Attention under a lazy mask."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._attention.dense import Result
from .._attention.dispatcher import Dispatcher
from .._attention.inputs import check_tensors
from .._attention.scoring import ScoreOptions
from .._backends.ops import realize
from .._backends.request import Request
from .._core.checks import FLOATS
from .._core.tracing import ATEN_ONLY, has_values, mode_for
from . import sharded
from .description import Description, describe
from .flattening import unflattened
from .ops import seen_in
from .storage import Values
from .tensor import LazyMask, warn_if_large

# transformers hides a cell by the least finite value of its dtype, and float16 has the greatest of those.
MOST_HIDDEN = -65504


def described(mask: Tensor, size: tuple[int, ...], most_hidden: float = float("-inf")) -> Description | None:
    """Describes the cells that attend in `mask.expand(size)`, if it is lazy and holds no bias."""
    if not isinstance(mask, LazyMask) or mask.requires_grad or _must_be_read(mask):
        return None
    if not broadcasts(mask, size):
        return None
    if is_dynamo_compiling():
        # A copy is described in plain Python, which dynamo need not trace.
        copy = mask.expand(size).clone(memory_format=torch.contiguous_format)
        if not isinstance(copy, LazyMask):
            return None
        spec, both, names = copy.flat_form
        planes, values = unflattened(spec, {name: getattr(copy, name) for name in names}), Values(*both)
    else:
        storage, layout = mask.view_
        shown, values = storage.shown_by(layout.expanded(size)), storage.values
        if shown is None:
            return None
        planes = shown
    return seen_in(planes, values, most_hidden) if planes.shape() == size else None


def _must_be_read(mask: Tensor) -> bool:
    """By torch's own ops: an export's input may be another mask later, and ours would drop a tangent."""
    return mode_for() is ATEN_ONLY or (_compat.has_forward_ad() and unpack_dual(mask).tangent is not None)


def attend(
    mask: Request | Description,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    method: str = "auto",
) -> Result:
    """Attends on inputs that are already checked. A description keeps its plan for later calls."""
    if sharded.has_dtensor(query, key, value):
        whole = describe(mask) if isinstance(mask, Request) else mask
        return sharded.attend(whole, query, key, value, scoring, method)
    dispatcher = Dispatcher(mask) if isinstance(mask, Request) else mask.dispatcher(query)
    return dispatcher(query, key, value, scoring, method)


def cells_of(mask: Tensor) -> Tensor:
    """The plain tensor that a lazy mask stands for, or the mask itself where torch must read that."""
    return realize(mask) if isinstance(mask, LazyMask) and not _must_be_read(mask) else mask


def seen_cells(mask: Tensor) -> Tensor:
    """Which cells of a mask attend, as a plain bool tensor. One that holds a bias is a ValueError."""
    cells = cells_of(mask)
    if cells.dtype is torch.bool:
        return cells
    seen = cells == 0
    if not has_values(mode_for([cells])) or not (seen | (cells <= MOST_HIDDEN)).all():
        raise ValueError(
            f"mask must be bool, or hold only 0 and -inf, got a {cells.dtype} tensor that may be a bias. "
            "scaled_dot_product_attention adds one to the scores"
        )
    return seen


def broadcasts(mask: Tensor, size: tuple[int, ...]) -> bool:
    shape = mask.shape
    return len(shape) <= len(size) and all(
        own == 1 or own == wanted for own, wanted in zip(shape[::-1], size[::-1], strict=False)
    )


def why_built(mask: Tensor) -> str:
    if not is_dynamo_compiling() and isinstance(mask, LazyMask) and mask.view_.storage.cause:
        return f"{mask.view_.storage.cause} built it"
    if mode_for() is ATEN_ONLY:
        return "it is being exported, traced or mapped"
    if mask.requires_grad or _must_be_read(mask):
        return "it requires a gradient, or has a tangent"
    if mask.dtype is not torch.bool:
        return "it holds other values than 0 and -inf, or is a view that mixes its axes"
    return "it was written to, or is a view that mixes its axes, such as a transpose"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function. Any call that `attention` would not serve in the same way gets the dense mask."""
    query, key, value = cells_of(query), cells_of(key), cells_of(value)
    if isinstance(attn_mask, LazyMask):
        reason = "SDPA got is_causal=True as well"
        if not is_causal:
            reason = "query, key and value are not plain [B, H, L, D] tensors that fit it and each other"
        if not is_causal and 0 <= dropout_p <= 1 and _fit(query, key, value, attn_mask, enable_gqa):
            found = described(attn_mask, (*query.shape[:3], key.shape[2]))
            if found is not None:
                scoring = ScoreOptions(scale, 0.0 if dropout_p == 0 else dropout_p)
                return attend(found, query, key, value, scoring)[0]
            reason = why_built(attn_mask)
        if query.dim() > 1 and key.dim() > 1 and not query.is_nested:
            warn_if_large(attn_mask, query.shape[-2], key.shape[-2], reason)
        attn_mask = cells_of(attn_mask)
    is_lazy = any(isinstance(each, LazyMask) for each in (query, key, value, attn_mask))
    with _compat.without_subclass_functions() if is_lazy else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def _fit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, enable_gqa: bool) -> bool:
    try:
        check_tensors(query, key, value, enable_gqa)
    except (TypeError, ValueError):
        return False
    is_cast = not query.is_meta and torch.is_autocast_enabled(query.device.type) and mask.dtype in FLOATS[:3]
    has_dtype = is_cast or mask.dtype in (torch.bool, torch.float32, query.dtype)
    return has_dtype and mask.dim() > 1 and mask.device == query.device
