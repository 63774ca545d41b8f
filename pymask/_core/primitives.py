"""The tests that patterns are lowered to. Proofs, varlen, plans and kernels read only these.

`q` and `k` are the values that a test's sources give. A token without one fails the test.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from .expression import Expression, leaves, map_leaves
from .geometry import Axis
from .opcodes import Reads, Relation
from .rules import read

_POSITION, _INDEX, _AT_POSITION, _AT_INDEX = map(int, Reads)


@dataclass(slots=True, eq=False)
class Source:
    """What a row or column stands for: its position or its index, or a tensor's entry there.

    The tensor is `[N]`, `[B, N]` or `[B, H, N]`.
    """

    reads: int  # a member of Reads
    tensor: Tensor | None = None
    # Whether equal entries are known to be neighbours, and to hold the first one's index.
    holds_run_starts: bool = False

    def read(self, axis: Axis, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The int64 values along an axis, `[b, N]` or `[b, h, N]`, and which are there, unless all are."""
        if self.tensor is None:
            if self.is_by_index():
                return torch.arange(axis.length, device=device)[None], None
            return axis.positions(device), None
        if self.is_by_index():
            return (self.tensor[None] if self.tensor.dim() == 1 else self.tensor).long(), None
        return read(self.tensor, axis.positions(device))

    def values(self, axis: Axis, device: torch.device, absent: int) -> Tensor:
        values, present = self.read(axis, device)
        return values if present is None else torch.where(present, values, absent)

    def is_position(self) -> bool:
        return self.reads == _POSITION

    def is_by_index(self) -> bool:
        return self.reads == _INDEX or self.reads == _AT_INDEX


POSITION, INDEX = Source(_POSITION), Source(_INDEX)


def at_position(tensor: Tensor, holds_run_starts: bool = False) -> Source:
    return Source(_AT_POSITION, tensor, holds_run_starts)


def at_index(tensor: Tensor) -> Source:
    return Source(_AT_INDEX, tensor)


Field: TypeAlias = int | Tensor | Source


class Primitive:
    __slots__ = ()
    relation: ClassVar[int]
    ignores_query: ClassVar[bool] = False

    def fields(self) -> tuple[Field, ...]:
        """What the kernels get, in the order in which csrc/python/decode.cpp reads it."""
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}  # type: ignore[attr-defined]

    def tensors(self) -> list[Tensor]:
        held = [field.tensor if isinstance(field, Source) else field for field in self.fields()]
        return [field for field in held if isinstance(field, Tensor)]

    def reads_tensors(self) -> bool:
        return len(self.tensors()) > 0


Lowered: TypeAlias = Expression[Primitive]


def ignores_query(lowered: Lowered) -> bool:
    return all(test.ignores_query for test in leaves(lowered))


def map_tensors(lowered: Lowered, change: Callable[[Tensor, bool], Tensor]) -> Lowered:
    """Applies `change` once to each tensor, and tells it whether the first dimension is the batch."""
    done: list[tuple[Tensor, bool, Tensor]] = []

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, Source) and value.tensor is not None:
            return Source(value.reads, changed(name, value.tensor), value.holds_run_starts)
        if not isinstance(value, Tensor):
            return value
        has_samples = value.dim() > (0 if name in ("limits", "shift") else 1)
        for known, had_samples, result in done:
            if known is value and had_samples == has_samples:
                return result
        done.append((value, has_samples, change(value, has_samples)))
        return done[-1][2]

    return map_leaves(
        lowered, lambda test: type(test)(*[changed(name, value) for name, value in test.arguments().items()])
    )


@dataclass(slots=True, eq=False)
class Comparison(Primitive):
    query: Source
    key: Source

    def fields(self) -> tuple[Field, ...]:
        return self.query, self.key

    def on_positions(self) -> bool:
        return self.query.is_position() and self.key.is_position()


@dataclass(slots=True, eq=False)
class Band(Comparison):
    """`q - left <= k <= q + right`, where None is unbounded. With both 0, it tests equality."""

    relation = Relation.BAND.value
    left: int | None
    right: int | None

    def fields(self) -> tuple[Field, ...]:
        left, right = self.left, self.right
        return self.query, self.key, -1 if left is None else left, -1 if right is None else right

    def shared_ids(self) -> Tensor | None:
        """The tensor, if this tests whether its entries at the two positions are equal."""
        is_equality = self.left == 0 and self.right == 0 and self.query.tensor is self.key.tensor
        return self.key.tensor if is_equality and self.query.reads == self.key.reads == _AT_POSITION else None


@dataclass(slots=True, eq=False)
class _Sized(Comparison):
    size: int

    def fields(self) -> tuple[Field, ...]:
        return self.query, self.key, self.size


class Sinks(_Sized):
    """`0 <= k < size` and `k <= q`."""

    __slots__ = ()
    relation = Relation.SINKS.value


class SameChunk(_Sized):
    """`k // size == q // size`."""

    __slots__ = ()
    relation = Relation.SAME_CHUNK.value


class UpToChunk(_Sized):
    """`k // size <= q // size`."""

    __slots__ = ()
    relation = Relation.UP_TO_CHUNK.value


class SameResidue(_Sized):
    """`k % size == q % size`."""

    __slots__ = ()
    relation = Relation.SAME_RESIDUE.value


class SameGroup(Comparison):
    """`k == q >= 0`."""

    __slots__ = ()
    relation = Relation.SAME_GROUP.value


@dataclass(slots=True, eq=False)
class KeyWithin(Primitive):
    """`low <= k <= high`."""

    relation = Relation.KEY_WITHIN.value
    ignores_query = True
    key: Source
    low: int
    high: int

    def fields(self) -> tuple[Field, ...]:
        return self.key, self.low, self.high


@dataclass(slots=True, eq=False)
class KeyBelow(Primitive):
    """`k < limits[b]`. Under `is_padding`, the tokens that it hides are no queries either."""

    relation = Relation.KEY_BELOW.value
    ignores_query = True
    key: Source
    limits: Tensor
    is_padding: bool = False

    def fields(self) -> tuple[Field, ...]:
        return self.key, self.limits


@dataclass(slots=True, eq=False)
class KeyFlag(Primitive):
    """`k != 0`. Under `is_padding`, the tokens that it hides are no queries either."""

    relation = Relation.KEY_FLAG.value
    ignores_query = True
    key: Source
    is_padding: bool = False

    def fields(self) -> tuple[Field, ...]:
        return (self.key,)


@dataclass(slots=True, eq=False)
class QueryFlag(Primitive):
    """`q != 0`."""

    relation = Relation.QUERY_FLAG.value
    query: Source

    def fields(self) -> tuple[Field, ...]:
        return (self.query,)


@dataclass(slots=True, eq=False)
class SameSegment(Primitive):
    """The two positions lie between the same neighbours among sorted `boundaries`, `[n]` or `[B, n]`."""

    relation = Relation.SAME_SEGMENT.value
    boundaries: Tensor

    def fields(self) -> tuple[Field, ...]:
        return (self.boundaries,)


@dataclass(slots=True, eq=False)
class Ancestor(Primitive):
    """The key is the query or one of its ancestors. The tree hangs from a chain of `start + shift[b]`."""

    relation = Relation.ANCESTOR.value
    parents: Tensor
    start: int
    shift: Tensor | None = None

    def fields(self) -> tuple[Field, ...]:
        """What the kernels get, except that they get the nodes' ranks in place of `parents`."""
        return (
            (self.parents, self.start, 0) if self.shift is None else (self.parents, self.start, 1, self.shift)
        )


@dataclass(slots=True, eq=False)
class Ranges(Comparison):
    """`low[b, h, q, r] <= k <= high[b, h, q, r]` for some `r`."""

    relation = Relation.RANGES.value
    low: Tensor
    high: Tensor

    def fields(self) -> tuple[Field, ...]:
        return self.query, self.key, self.low, self.high


@dataclass(slots=True, eq=False)
class _Blocked(Comparison):
    entries: Tensor
    query_block: int = 1
    key_block: int = 1

    def fields(self) -> tuple[Field, ...]:
        return self.query, self.key, self.query_block, self.key_block, self.entries


class Selection(_Blocked):
    """`k // key_block == entries[b, h, q // query_block, r] >= 0` for some `r`."""

    __slots__ = ()
    relation = Relation.SELECTION.value


class Table(_Blocked):
    """`entries[b, h, q // query_block, k // key_block]`."""

    __slots__ = ()
    relation = Relation.TABLE.value


@dataclass(slots=True, eq=False)
class Opaque(Comparison):
    """`function(b, h, q, k)`, which no kernel can run. It lies between `inner` and `outer`."""

    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    has_samples: bool  # whether the function gets the real `b`, or 0. So too for `h`
    has_heads: bool
    inner: Lowered
    outer: Lowered
    reason: str  # why it could not be split, for the warning

    def reads_tensors(self) -> bool:
        return True
