"""Indexing a captured tensor, and searching a row of one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.primitives import INDEX, Lowered, Ranges, Table, at_index
from ..._core.tracing import statically_known_true
from .sides import KEY, QUERY, Side, Term, Value, axes_of, side_of

_MAX_ENTRIES = 2**31 - 1
_LARGEST_COPY = 2**26


class Lookup(Value):
    """`table[indices]`, not yet carried out, since more indices may follow or they may mix the sides."""

    def __init__(self, table: Tensor, indices: tuple[Term, ...]) -> None:
        super().__init__(axes_of(*indices), table.dtype, tuple(table.shape[len(indices) :]))
        self.table = table
        self.indices = indices

    def gathered(self) -> Side:
        """Carries out the lookup, whose indices are all of one side."""
        indices = [index.data() if isinstance(index, Side) else index for index in self.indices]
        if len(self.shape) > 0:
            count = torch.broadcast_shapes(
                *[index.shape for index in indices if isinstance(index, Tensor)]
            ).numel()
            if count * torch.Size(self.shape).numel() > max(_LARGEST_COPY, 128 * self.table.numel()):
                raise MemoryError("it reads a long row of a table for every token")
        return side_of(self.axes, self.table[tuple(indices)])

    def _dims(self) -> tuple[list[int], list[int]]:
        """The table's dimensions that rows index, and those that keys do."""
        of_keys = [dim for dim, index in enumerate(self.indices) if axes_of(index) & KEY]
        return [dim for dim in range(len(self.indices)) if dim not in of_keys], of_keys

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Lookup":
        """Changes each entry of a table that both sides index. Rows that no query asks for are not read."""
        of_rows, of_keys = self._dims()
        terms = [self.indices[dim] for dim in of_rows]
        shape = torch.broadcast_shapes(*[term.data().shape for term in terms if isinstance(term, Side)])
        if not statically_known_true(
            2 * math.prod(shape) <= math.prod([self.table.shape[d] for d in of_rows])
        ):
            return Lookup(change(self.table), self.indices)
        table = self.table.permute([*of_rows, *of_keys, *range(len(self.indices), self.table.dim())])
        asked = table[tuple([term.data() if isinstance(term, Side) else term for term in terms])].flatten(
            0, 2
        )
        row = side_of(axes_of(*terms), torch.arange(asked.shape[0], device=asked.device).view(shape))
        return Lookup(change(asked), (row, *[self.indices[dim] for dim in of_keys]))

    def as_test(self) -> Lowered | None:
        """The Table primitive of a bool tensor that both sides index."""
        of_rows, of_keys = self._dims()
        (row, rows), (column, columns) = self._flat_index(of_rows), self._flat_index(of_keys)
        if rows > _MAX_ENTRIES or columns > _MAX_ENTRIES:
            return None
        return Table(
            at_index(row),
            at_index(column),
            self.table.permute(of_rows + of_keys).reshape(1, 1, rows, columns),
        )

    def _flat_index(self, dims: list[int]) -> tuple[Tensor, int]:
        flat, count = torch.zeros((1, 1, 1), dtype=torch.int64, device=self.table.device), 1
        for dim in dims:
            size, index = self.table.shape[dim], self.indices[dim]
            # Indexing counts a negative index from the end, and refuses a wild one, as the function would.
            own = torch.arange(size, device=flat.device)[index.data() if isinstance(index, Side) else index]
            flat, count = flat * size + own, count * size
        return flat, count


class Matches(Value):
    """`entries == key`, where each query has a row of entries."""

    def __init__(self, entries: Side, key: Side) -> None:
        super().__init__(entries.axes | key.axes, torch.bool, entries.shape)
        self.entries = entries
        self.key = key

    def any(self) -> Lowered:
        entries, key = self.entries.data(), self.key.data()
        return Ranges(INDEX, at_index(key[..., 0] if len(self.key.shape) else key), entries, entries)


def matches(one: Side, other: Side) -> Matches | None:
    entries, key = (one, other) if one.axes & QUERY else (other, one)
    if len(entries.shape) != 1 or key.shape not in ((), (1,)):
        return None
    # Beside a row of entries, torch may narrow a single value.
    return (
        Matches(entries, key)
        if key.shape or torch.promote_types(entries.dtype, key.dtype) == entries.dtype
        else None
    )
