"""Gives a ready mask one meaning, whichever attention function reads it."""

from typing import Any

import torch
from torch import Tensor

from .._internal import Formula, FromDense, MaskMod, all_of, any_of, has_values, mode_for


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
        zero = torch.zeros((), dtype=dtype, device=mask.device)
        return torch.where(seen, zero, torch.finfo(dtype).min), ~seen.any(-1, keepdim=True)
    is_empty = mask.amax(-1, keepdim=True) == -torch.inf
    return mask.masked_fill(is_empty, 0), is_empty


def restricted(mask: Tensor, seen: Tensor) -> Tensor:
    if not mask.is_floating_point():
        return _as_bool(mask) & seen
    # A row of finite minimums spreads its weight evenly, which must not reach other documents.
    return torch.where(seen, mask, -torch.inf)


def formula_of(block_mask: Any, batch: int, heads: int) -> Formula:
    """As FlexAttention reads a BlockMask: the mask_mod decides only in the blocks that are partly seen."""
    size = block_mask.BLOCK_SIZE
    columns = -(-block_mask.seq_lengths[1] // size[1])

    def blocks(counts: Tensor, indices: Tensor) -> Formula:
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        table = is_listed.new_zeros(*counts.shape, columns + 1)
        table.scatter_(-1, torch.where(is_listed, indices.long(), columns), True)
        return FromDense(table[..., :columns], block_size=size)

    partly = all_of(
        blocks(block_mask.kv_num_blocks, block_mask.kv_indices),
        MaskMod(block_mask.mask_mod, batch_size=batch, num_heads=heads),
    )
    if block_mask.full_kv_num_blocks is None:
        return partly
    return any_of(blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices), partly)


def _as_bool(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return mask
    if mask.is_cpu and has_values(mode_for([mask])) and ((mask != 0) & (mask != 1)).any():
        raise ValueError(
            "an integer attention_mask must hold only 0 and 1. Give an additive mask a floating dtype"
        )
    return mask != 0
