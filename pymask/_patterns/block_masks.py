"""Reads a FlexAttention BlockMask back as patterns."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import ceil_div
from .._core.expression import all_of, any_of
from .._core.pattern import Formula
from .._core.tracing import has_values, mode_for
from .tables import FromDense


def read_block_mask(blocks: Any, function: Formula) -> Formula:
    """What FlexAttention sees: the full blocks, and its `mask_mod`, here `function`, in the partial ones."""
    lines, tiles = map(ceil_div, blocks.seq_lengths, blocks.BLOCK_SIZE)

    def listed(counts: Tensor, indices: Tensor) -> Formula:
        if counts.is_cpu and counts.numel() and has_values(mode_for([counts])):
            indices = indices[..., : int(counts.max())]  # most of a long mask's slots are unused
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        table = is_listed.new_zeros(*counts.shape, tiles + 1)
        table.scatter_(-1, torch.where(is_listed, indices.long(), tiles).clamp(max=tiles), True)
        return FromDense(table[..., :lines, :tiles], block_size=tuple(blocks.BLOCK_SIZE))

    partly = all_of(listed(blocks.kv_num_blocks, blocks.kv_indices), function)
    if blocks.full_kv_num_blocks is None:
        return partly
    return any_of(partly, listed(blocks.full_kv_num_blocks, blocks.full_kv_indices))
