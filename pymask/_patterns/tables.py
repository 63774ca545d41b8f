"""Patterns that list what each row sees. Their tensors are read by row, whatever the offsets."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.checks import INT64_MIN, block_sizes, ceil_div
from .._core.geometry import Geometry
from .._core.operands import BOOLS, Role, TensorLike, check_signed, operand
from .._core.pattern import Pattern, check_rows
from .._core.primitives import INDEX, POSITION, Lowered, Ranges, Selection, Table
from .._core.rules import Cells, Rule
from .._mask import Mask

_RANGE_SHAPES = "[Q], [B, Q], [B, Q, R] or [B, H, Q, R]"
_START, _END = (Role(name, (1, 2, 3, 4), _RANGE_SHAPES, 2, check_signed) for name in ("start", "end"))
_INDICES = Role("indices", (3, 4), "[B, Q, n] or [B, H, Q, n]", 3, check_signed)
_TABLE = Role("table", (2, 3, 4), "[Q, K], [B, Q, K] or [B, H, Q, K]", 3, dtypes=BOOLS)

# A definition compares this many of a row's entries at once, which bounds its memory.
_ITEMS_AT_ONCE = 8


def key_ranges(start: TensorLike, end: TensorLike) -> Mask:
    """Each row sees the keys in its own ranges: `start <= k < end` for one of them.

    Args:
        start, end: Key positions, read by row whatever the offsets. They are `[Q]` or `[B, Q]` for one range
            a row, and `[B, Q, R]` or `[B, H, Q, R]` for R ranges, which may overlap or be empty.

    Returns:
        A Mask.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: The shapes differ. An output raises it too if Q is not `q_len`.

    >>> print(key_ranges([0, 0, 2], [2, 2, 5]).draw(3, 5, q_offset=0))
    ■■···
    ■■···
    ··■■■
    """
    return Mask(KeyRanges(start, end))


class KeyRanges(Pattern):
    name = "key_ranges"
    has_sizes = True

    def __init__(self, start: object, end: object) -> None:
        self.start, self.end = operand(_START, start), operand(_END, end)
        self.operands = (self.start, self.end)
        first, second = self.start.tensor.shape, self.end.tensor.shape
        if len(first) != len(second) or (len(first) > 2 and first[-1] != second[-1]):
            raise ValueError(
                f"end must have the rank and the ranges of start, {list(first)}, got {list(second)}"
            )

    def _ranges(self) -> tuple[Tensor, Tensor]:
        start, end = self.start.tensor, self.end.tensor
        if start.dim() <= 2:
            start, end = start[..., None], end[..., None]
        return _with_heads(start), _with_heads(end)

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        for name, tensor in zip(("start", "end"), self._ranges(), strict=True):
            check_rows(name, tensor.shape[2], geometry)
        return 1, 1

    def define(self, geometry: Geometry) -> Rule:
        k = geometry.columns.positions(geometry.device)
        start, end = (tensor.long() for tensor in self._ranges())

        def holds(cells: Cells, items: slice) -> Tensor:
            first, after = (cells.planes(tensor)[:, :, cells.rows, None, items] for tensor in (start, end))
            return (first <= cells.key(k)[..., None]) & (cells.key(k)[..., None] < after)

        return _for_some_item(holds, start.shape[3], geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        start, end = self._ranges()
        return Ranges(INDEX, POSITION, start, end.long().clamp(min=INT64_MIN + 1) - 1)


def selected(indices: TensorLike, *, block_size: int | tuple[int, int] = 1) -> Mask:
    """Each row sees its chosen tokens or blocks: `k // bk` is among `indices[b, h, i // bq]`, for row `i`.

    Args:
        indices: `[B, Q, n]` or `[B, H, Q, n]`, such as a `topk`'s, with Q counted in blocks. Negative entries
            select nothing, and repeats are fine.
        block_size: The rows and keys in a block, as one int or as `(bq, bk)`.

    Returns:
        A Mask.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: A rank or a block size is wrong. An output raises it too if Q does not match `q_len`.

    >>> print(selected([[[0, -1], [0, 2]]], block_size=2).draw(4, 6, q_offset=0))
    ■■····
    ■■····
    ■■··■■
    ■■··■■
    """
    return Mask(Selected(indices, block_size=block_size))


class _InBlocks(Pattern):
    has_sizes = True

    def _set_blocks(self, block_size: object) -> None:
        self._rows, self._columns = block_sizes("block_size", block_size)
        self.block_size = (self._rows, self._columns) if isinstance(block_size, (tuple, list)) else self._rows

    def _entry_of_row(self, geometry: Geometry) -> Tensor:
        return torch.arange(geometry.rows.length, device=geometry.device) // self._rows


class Selected(_InBlocks):
    name = "selected"

    def __init__(self, indices: object, *, block_size: object = 1) -> None:
        self.indices = operand(_INDICES, indices)
        self.operands = (self.indices,)
        self._set_blocks(block_size)

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        check_rows("indices", self.indices.tensor.shape[-2], geometry, self._rows)
        return 1, 1

    def define(self, geometry: Geometry) -> Rule:
        blocks = geometry.columns.positions(geometry.device) // self._columns
        indices, entries = _with_heads(self.indices.tensor).long(), self._entry_of_row(geometry)

        def holds(cells: Cells, items: slice) -> Tensor:
            own = cells.planes(indices)[..., items][:, :, entries[cells.rows]][:, :, :, None]
            return (own == cells.key(blocks)[..., None]) & (own >= 0)

        return _for_some_item(holds, indices.shape[3], geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        return Selection(INDEX, POSITION, _with_heads(self.indices.tensor), self._rows, self._columns)


def from_dense(table: TensorLike, *, block_size: int | tuple[int, int] = 1) -> Mask:
    """A mask that is already a table: `table[b, h, i // bq, j // bk]`, for row `i` and column `j`.

    Args:
        table: bool, with True for "may attend". It is `[Q, K]`, `[B, Q, K]` or `[B, H, Q, K]`, counted in
            blocks, and is read by row and column whatever the offsets.
        block_size: The rows and keys in a block, as one int or as `(bq, bk)`.

    Returns:
        A Mask.

    Raises:
        TypeError: `table` is not bool. For an additive mask, pass `table == 0`.
        ValueError: A rank or a block size is wrong. An output raises it too if the table has another size.

    >>> print((from_dense([[True, False], [True, True]], block_size=2) & causal()).draw(4))
    ■···
    ■■··
    ■■■·
    ■■■■
    """
    return Mask(FromDense(table, block_size=block_size))


class FromDense(_InBlocks):
    name = "from_dense"

    def __init__(self, table: object, *, block_size: object = 1) -> None:
        self.table = operand(_TABLE, table)
        self.operands = (self.table,)
        self._set_blocks(block_size)

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        rows, columns = self.table.tensor.shape[-2:]
        check_rows("table", rows, geometry, self._rows)
        wanted = ceil_div(geometry.columns.length, self._columns)
        if columns != wanted:
            raise ValueError(
                f"table must have {wanted} columns for kv_len={geometry.columns.length}, got {columns}"
            )
        return 1, 1

    def define(self, geometry: Geometry) -> Rule:
        table, entries = _with_heads(self.table.tensor), self._entry_of_row(geometry)
        items = torch.arange(geometry.columns.length, device=geometry.device) // self._columns
        return lambda cells: cells.planes(table)[:, :, entries[cells.rows]][..., items[cells.columns]]

    def lower(self, geometry: Geometry) -> Lowered:
        return Table(INDEX, INDEX, _with_heads(self.table.tensor), self._rows, self._columns)


def _with_heads(tensor: Tensor) -> Tensor:
    """`[B, H, rows, items]`, also from `[B, rows, items]` or `[rows, items]`."""
    return tensor if tensor.dim() == 4 else tensor[:, None] if tensor.dim() == 3 else tensor[None, None]


def _for_some_item(holds: Callable[[Cells, slice], Tensor], items: int, geometry: Geometry) -> Rule:
    def rule(cells: Cells) -> Tensor:
        if not geometry.has_values():
            return holds(cells, slice(None)).any(-1)
        seen = holds(cells, slice(_ITEMS_AT_ONCE)).any(-1)
        for first in range(_ITEMS_AT_ONCE, items, _ITEMS_AT_ONCE):
            seen |= holds(cells, slice(first, first + _ITEMS_AT_ONCE)).any(-1)
        return seen

    return rule
