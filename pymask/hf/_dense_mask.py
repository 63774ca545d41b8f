"""Gives a ready mask one meaning, whichever attention function reads it."""

import torch
from torch import Tensor

from .._core.tracing import has_values, mode_for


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


def restricted(mask: Tensor, seen: Tensor) -> Tensor:
    if not mask.is_floating_point():
        return _as_bool(mask) & seen
    # A row of finite minimums spreads its weight evenly, which must not reach other documents.
    return torch.where(seen, mask, -torch.inf)


def _as_bool(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return mask
    if mask.is_cpu and has_values(mode_for([mask])) and ((mask != 0) & (mask != 1)).any():
        raise ValueError(
            "an integer attention_mask must hold only 0 and 1. Give an additive mask a floating dtype"
        )
    return mask != 0
