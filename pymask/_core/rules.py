"""What a pattern's definition is written with.

A definition first works out what it needs for each query and each key, in time linear in the
length. It returns a rule that only compares those, on whichever cells it is asked about.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import INT64_MAX
from .geometry import as_rows
from .tracing import statically_known_true

EVERY = slice(None)


class Cells(NamedTuple):
    """Some cells of a mask. Each method's result broadcasts against `[samples, heads, rows, columns]`."""

    samples: slice = EVERY
    heads: slice = EVERY
    rows: slice = EVERY
    columns: slice | Tensor = EVERY

    def query(self, values: Tensor) -> Tensor:
        """Each row's value, from `[1 or B, Q]`."""
        return _some(values, 0, self.samples)[:, None, self.rows, None]

    def key(self, values: Tensor) -> Tensor:
        """Each column's value, from `[1 or B, K]`."""
        return _some(values, 0, self.samples)[:, self.columns][:, None, None, :]

    def planes(self, values: Tensor) -> Tensor:
        """Each sample's and head's values, from `[1 or B, 1 or H, ...]`."""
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


def earlier_by(q: Tensor, distance: int) -> Tensor:
    """`q - distance`, stopping at the least int64."""
    room = torch.where(q < 0, q, -1) + INT64_MAX + 1
    return q - torch.where(room < distance, room, distance)


def later_by(q: Tensor, distance: int) -> Tensor:
    return -1 - earlier_by(-1 - q, distance)  # -1 - x mirrors int64 onto itself


def count_at_most(ascending: Tensor, values: Tensor) -> Tensor:
    """How many of a sample's ascending entries are at most each value. Both are `[1 or B, n]`."""
    if ascending.shape[0] == 1:
        ascending = ascending[0]
    else:
        values = values.expand(ascending.shape[0], -1)
    return torch.searchsorted(ascending.contiguous(), values.contiguous(), right=True)


def keys_where(seen: Tensor) -> Rule:
    return lambda cells: cells.key(seen)


def equal(of_query: Tensor, of_key: Tensor) -> Rule:
    return lambda cells: cells.query(of_query) == cells.key(of_key)


def at_most(of_query: Tensor, of_key: Tensor) -> Rule:
    """The key's value is at most the query's."""
    return lambda cells: cells.key(of_key) <= cells.query(of_query)


def only_for(rule: Rule, queries: Tensor, keys: Tensor) -> Rule:
    return lambda cells: rule(cells) & cells.query(queries) & cells.key(keys)


def ancestor_jumps(parents: Tensor) -> list[Tensor]:
    """Entry `i` is each node's ancestor `2**i` levels up, `[b, nodes + 1]`, as far as any path can reach.

    The last node is added. It stands above every root, and is its own parent.
    """
    given = as_rows(parents).long()
    count = given.shape[-1]
    above = F.pad(given, (0, 1), value=-1)
    jumps = [torch.where((above >= 0) & (above < torch.arange(count + 1, device=given.device)), above, count)]
    # A tree has fewer than 2**31 nodes, so 31 jumps reach any ancestor.
    while len(jumps) < 31 and not statically_known_true(count <= 2 ** len(jumps)):
        jumps.append(jumps[-1].gather(1, jumps[-1]))
    return jumps
