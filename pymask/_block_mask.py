"""FlexAttention's BlockMask."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _fallback, _ops
from ._checks import MAX_LENGTH, describe, integer
from ._definitions import positions, rule_for
from ._request import Request
from ._tiles import EMPTY, FULL, MIXED, tile_states

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class _Cell:
    """The cell that flex_attention asks about, which may lie past a ragged end."""

    def __init__(self, sample: Tensor, row: Tensor, column: Tensor) -> None:
        self.sample = sample
        self.row = row
        self.column = column

    def lookup(self, values: Tensor, index: Tensor) -> Tensor:
        return values[torch.zeros_like(self.sample) if values.shape[0] == 1 else self.sample, index]

    def query(self, values: Tensor) -> Tensor:
        return self.lookup(values, self.row)

    def key(self, values: Tensor) -> Tensor:
        return self.lookup(values, self.column)


def to_block_mask(request: Request, block_size: object) -> "BlockMask":
    from torch.nn.attention.flex_attention import BlockMask

    sizes = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) != 2:
        raise ValueError(f"block_size must be an int or a pair, got {describe(block_size)}")
    rows, columns = (integer("block_size", size, 1, MAX_LENGTH) for size in sizes)
    states = tile_states(request, rows, columns)
    # FlexAttention counts the cells past a ragged end as hidden.
    if request.q_len % rows:
        states[:, -1] |= EMPTY
    if request.kv_len % columns:
        states[:, :, -1] |= EMPTY

    # Every offset and size is folded into these tensors, so new ones do not recompile the kernel.
    rule = rule_for(request.formula, *positions(request))
    last_row = torch.full((), request.q_len - 1, dtype=torch.int64, device=request.device)
    last_column = torch.full((), request.kv_len - 1, dtype=torch.int64, device=request.device)

    def mask_mod(sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return rule(_Cell(sample, torch.minimum(row, last_row), torch.minimum(column, last_column)))

    by_query, by_key = _lists(states, request.native), _lists(states.transpose(1, 2), request.native)
    return BlockMask((request.q_len, request.kv_len), *by_query, *by_key, (rows, columns), mask_mod)


def _lists(states: Tensor, native: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not native:
        return *_fallback.block_list(states == MIXED), *_fallback.block_list(states == FULL)
    batch, lines, tiles = states.shape

    def table(*shape: int) -> Tensor:
        return states.new_empty((batch, 1, *shape), dtype=torch.int32)

    tables = table(lines), table(lines, tiles), table(lines), table(lines, tiles)
    _ops.block_lists(*tables, states)
    return tables
