"""FlexAttention's BlockMask."""

from typing import Any

import torch
from torch import Tensor

from .._backends.reference import rule_of
from .._backends.request import Request
from .._core.checks import block_sizes
from .._core.optional import flex_attention
from .._core.wire import EMPTY
from .tiles import tile_states


class _Cell:
    """The cell that flex_attention asks about, which may lie past a ragged end."""

    def __init__(self, sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> None:
        self.sample = sample
        self.head = head
        self.row = row
        self.column = column

    def lookup(self, values: Tensor, index: Tensor) -> Tensor:
        return values[torch.zeros_like(self.sample) if values.shape[0] == 1 else self.sample, index]

    def query(self, values: Tensor) -> Tensor:
        return self.lookup(values, self.row)

    def key(self, values: Tensor) -> Tensor:
        return self.lookup(values, self.column)

    def planes(self, values: Tensor) -> Tensor:
        return self.lookup(
            values[:, :, 0, 0], torch.zeros_like(self.head) if values.shape[1] == 1 else self.head
        )


def to_block_mask(request: Request, block_size: object) -> "flex_attention.BlockMask":
    from torch.nn.attention.flex_attention import BlockMask

    rows, columns = block_sizes("block_size", block_size)
    batch, heads, q_len, kv_len = request.geometry.shape()
    states = tile_states(request, rows, columns).flatten(0, 1)
    # FlexAttention counts the cells past a ragged end as hidden.
    if q_len % rows:
        states[:, -1] |= EMPTY
    if kv_len % columns:
        states[:, :, -1] |= EMPTY

    # Every offset and size is folded into these tensors, so new ones do not recompile the kernel.
    rule: Any = rule_of(request)
    last_row = torch.full((), q_len - 1, dtype=torch.int64, device=states.device)
    last_column = torch.full((), kv_len - 1, dtype=torch.int64, device=states.device)

    def mask_mod(sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        seen: Tensor = rule(
            _Cell(sample, head, torch.minimum(row, last_row), torch.minimum(column, last_column))
        )
        return seen

    lists = (*request.backend.block_lists(states), *request.backend.block_lists(states.transpose(1, 2)))
    tables = [table.unflatten(0, (batch, heads)) for table in lists]
    return BlockMask(*[(q_len, kv_len), *tables, (rows, columns), mask_mod])  # type: ignore[arg-type]
