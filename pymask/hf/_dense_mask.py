"""Gives a ready mask one meaning, whichever attention function reads it."""

from typing import Any

import torch
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._core.pattern import Formula
from .._core.tracing import has_values, mode_for
from .._outputs.dense import write


def for_sdpa(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if not mask.is_floating_point():
        return _as_bool(mask)
    if mask.dtype in (dtype, torch.float32):
        return mask
    return mask.to(torch.promote_types(dtype, torch.float32))


def for_eager(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The additive mask, and its rows without a key, to which only SDPA would give zeros."""
    if not mask.is_floating_point():
        seen = _as_bool(mask)
        return additive(seen, dtype), ~seen.any(-1, keepdim=True)
    is_empty = mask.amax(-1, keepdim=True) == -torch.inf
    return mask.masked_fill(is_empty, 0), is_empty


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(seen, torch.zeros((), dtype=dtype, device=seen.device), torch.finfo(dtype).min)


def within(mask: Any, documents: Formula) -> Tensor:
    """Hides what lies outside a query's document, in a mask whose rows and columns start at 0."""
    if not isinstance(mask, Tensor):
        raise ValueError("pymask cannot keep documents apart in a BlockMask that the model built. Use sdpa")
    args = GeometryArgs(mask.shape[-2], mask.shape[-1], q_offset=0, device=mask.device)
    request = bind(documents, args, trusted=True)
    seen = write(request, request.geometry.shape())
    # A row of finite minimums spreads its weight evenly, which must not reach other documents.
    return torch.where(seen, mask, -torch.inf) if mask.is_floating_point() else _as_bool(mask) & seen


def _as_bool(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return mask
    if mask.is_cpu and has_values(mode_for([mask])) and ((mask != 0) & (mask != 1)).any():
        raise ValueError(
            "an integer attention_mask must hold only 0 and 1. Give an additive mask a floating dtype"
        )
    return mask != 0
