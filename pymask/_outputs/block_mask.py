"""FlexAttention's BlockMask."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.request import Request
from .._compat import add_write_order
from .._core.checks import flag
from .._core.opcodes import FULL, PARTIAL
from .._core.optional import flex_attention
from .mask_mod import mask_mod_for
from .tiles import tile_states

BLOCK_SIZE = 128  # FlexAttention's default
_OPTIONS = {"separate_full_blocks": True, "compute_dq_write_order": False, "dq_kv_order": True}


def to_block_mask(
    request: Request,
    block_size: tuple[int, int] = (BLOCK_SIZE, BLOCK_SIZE),
    options: dict[str, Any] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
) -> "flex_attention.BlockMask":
    from torch.nn.attention.flex_attention import BlockMask

    rows, columns = block_size
    chosen = _checked(options) if options else _OPTIONS
    batch, heads, q_len, kv_len = request.geometry.shape()
    request.geometry.check_size(block_size)
    request = request.with_numbered_documents()
    if mask_mod is None:
        mask_mod, request = mask_mod_for(request, rows, columns)
    states = tile_states(request, rows, columns).flatten(0, 1)
    if not chosen["separate_full_blocks"]:
        states = torch.where(states == FULL, PARTIAL, states)

    tables: list[Any] = []
    is_ragged = bool(q_len % rows), bool(kv_len % columns)
    # The kv lists come first, and then the q lists.
    for lines in ((states, is_ragged), (states.transpose(1, 2), is_ragged[::-1])):
        counts, indices, *full = (
            each.unflatten(0, (batch, heads)) for each in request.backend.block_lists(*lines)
        )
        tables += [counts, indices, *(full if chosen["separate_full_blocks"] else (None, None))]
    arguments: list[Any] = [(q_len, kv_len), *tables, (rows, columns), mask_mod]
    block_mask = BlockMask(*arguments)
    if chosen["compute_dq_write_order"]:
        add_write_order(block_mask, chosen["dq_kv_order"])
    return block_mask


def _checked(options: dict[str, Any]) -> dict[str, bool]:
    from torch.nn.attention.flex_attention import create_block_mask

    offered = [name for name in _OPTIONS if name in inspect.signature(create_block_mask).parameters]
    for name, value in options.items():
        if name not in offered and (name not in _OPTIONS or value is not _OPTIONS[name]):
            raise TypeError(
                f"to_block_mask got the unexpected keyword {name!r}. With torch {torch.__version__}, "
                f"its options are {offered}"
            )
    return {name: flag(name, options.get(name, default)) for name, default in _OPTIONS.items()}
