"""What a pattern's definition is written with.

A definition first works out what it needs for each query and each key, in time linear in the
length. It returns a rule that only compares those, on whichever cells it is asked about.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import as_rows

EVERY = slice(None)


class Cells(NamedTuple):
    """Some cells of a mask. Each method's result broadcasts against `[samples, heads, rows, columns]`."""

    samples: slice = EVERY
    heads: slice = EVERY
    rows: slice = EVERY
    columns: slice | Tensor = EVERY

    def query(self, values: Tensor) -> Tensor:
        """From `[1 or B, Q]`."""
        return _some(values, 0, self.samples)[:, None, self.rows, None]

    def key(self, values: Tensor) -> Tensor:
        """From `[1 or B, K]`."""
        return _some(values, 0, self.samples)[:, self.columns][:, None, None, :]

    def planes(self, values: Tensor) -> Tensor:
        """From `[1 or B, 1 or H, ...]`. The further dimensions are kept whole."""
        return _some(_some(values, 0, self.samples), 1, self.heads)

    def lookup(self, values: Tensor, index: Tensor) -> Tensor:
        """`values[b, index]`, from `[1 or B, N]`."""
        values = _some(values, 0, self.samples)
        return values[torch.arange(values.shape[0], device=values.device)[:, None, None, None], index]


def _some(values: Tensor, dim: int, wanted: slice) -> Tensor:
    if wanted.stop is None or values.shape[dim] == 1:
        return values
    return values[:, wanted] if dim else values[wanted]


Rule: TypeAlias = Callable[[Cells], Tensor]


def read(table: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """`table[b, places]` as int64, and whether each place is in the table."""
    count = table.shape[-1]
    inside = (places >= 0) & (places < count)
    padded = F.pad(as_rows(table).long(), (0, 1))
    samples = torch.arange(padded.shape[0], device=padded.device)[:, None]
    return padded[samples, torch.where(inside, places, count)], inside


def keys_where(seen: Tensor) -> Rule:
    return lambda cells: cells.key(seen)


def equal(of_query: Tensor, of_key: Tensor) -> Rule:
    return lambda cells: cells.query(of_query) == cells.key(of_key)


def at_most(of_query: Tensor, of_key: Tensor) -> Rule:
    """The key's value is at most the query's."""
    return lambda cells: cells.key(of_key) <= cells.query(of_query)


def only_for(rule: Rule, queries: Tensor, keys: Tensor) -> Rule:
    return lambda cells: rule(cells) & cells.query(queries) & cells.key(keys)
