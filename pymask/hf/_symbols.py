"""Stand-ins for the indices of a mask function, whose operators build a formula.

Any operation that is not spelt out here raises Inexpressible, so nothing is ever guessed.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

import pymask

from .._internal import INTEGERS, surely

# What a value varies with. Stock's mask has a stride of 0 along the other axes.
SAMPLE, QUERY, KEY = 1, 2, 4

_ORDERED = (torch.int32, torch.int64)  # narrower types would wrap in stock's arithmetic


class Inexpressible(Exception):
    pass


class Symbol:
    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise Inexpressible

    def __bool__(self) -> NoReturn:
        raise Inexpressible

    # Python would answer == and != by identity. The others keep dynamo from failing to compile.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __truediv__ = __mod__ = (
        _refuse
    )
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __invert__ = __neg__ = __abs__ = __getitem__ = _refuse


class Truth(Symbol):
    """A Boolean. `formula` is True or False only for the start of stock's and_masks and or_masks."""

    device = None

    def __init__(self, formula: "pymask.Mask | bool", axes: int, compared: "Index | None" = None) -> None:
        self.formula = formula
        self.axes = axes
        self.compared = compared  # the ids that it says are equal for query and key

    def to(self, device: None) -> "Truth":
        if device is not None:
            raise Inexpressible
        return self

    def _join(self, other: Any, is_and: bool) -> "Truth":
        if not isinstance(other, Truth):
            raise Inexpressible
        axes = self.axes | other.axes
        if isinstance(self.formula, bool):
            return Truth(other.formula if self.formula is is_and else self.formula, axes)
        if isinstance(other.formula, bool):
            return other._join(self, is_and)
        return Truth(self.formula & other.formula if is_and else self.formula | other.formula, axes)

    def __and__(self, other: Any) -> "Truth":
        if (
            isinstance(other, NonNegative)
            and self.compared is not None
            and self.compared.reads_like(other.ids)
        ):
            return Truth(pymask.groups(other.ids.table()), self.axes)
        return self._join(other, True)

    def __or__(self, other: Any) -> "Truth":
        return self._join(other, False)

    def __invert__(self) -> "Truth":
        return self.negated()

    def negated(self) -> "Truth":
        return Truth(not self.formula if isinstance(self.formula, bool) else ~self.formula, self.axes)


class NonNegative(Truth):
    """`ids[q] >= 0`. Beside `ids[q] == ids[k]`, the two are one pattern."""

    def __init__(self, ids: "Index") -> None:
        signs = ids.table().clamp(-1, 0)
        # The query's sign is 0 if it is a key's that is 0, or is above a key's.
        super().__init__(pymask.groups(signs) | ~pymask.window(left=0, right=None).at(signs), SAMPLE | QUERY)
        self.ids = ids


class Sample(Symbol):
    def __init__(self, batch: int, end: int) -> None:
        self.batch = batch
        self.end = end

    def pick(self, table: Tensor, index: "Symbol | None") -> Symbol:
        """`table[sample]` or `table[sample, index]`, where stock's would be in bounds."""
        if table.dim() != (1 if index is None else 2) or table.shape[0] < self.batch:
            raise Inexpressible
        if index is None:
            if table.dtype not in _ORDERED:
                raise Inexpressible
            return PerSample(table, self.end)
        if (
            not isinstance(index, Index)
            or index.origins is not None
            or index.plus != 0
            or not index.is_ordered()
        ):
            raise Inexpressible
        if len(index.tables) == 0 and index.end is not None and table.shape[1] < index.end:
            raise Inexpressible
        read = Index(index.axis, index.end, self.batch, (*index.tables, table))
        if table.dtype is torch.bool and index.axis == KEY:
            return Truth(pymask.padding(read.table()), SAMPLE | KEY)
        if table.dtype not in INTEGERS:
            raise Inexpressible
        return read


class PerSample(Symbol):
    def __init__(self, values: Tensor, end: int) -> None:
        self.values = values
        self.end = end


class _Comparable(Symbol):
    """Derives every comparison from `self <= other + slack`."""

    _at_most = Symbol._refuse

    def __le__(self, other: Any) -> Any:
        return self._at_most(other, 0)

    def __lt__(self, other: Any) -> Any:
        return self._at_most(other, -1)

    def __ge__(self, other: Any) -> Any:
        return self._at_most(other, -1).negated()

    def __gt__(self, other: Any) -> Any:
        return self._at_most(other, 0).negated()

    def __eq__(self, other: Any) -> Any:
        return (self <= other) & (self >= other)

    def __ne__(self, other: Any) -> Any:
        return (self == other).negated()


class Index(_Comparable):
    """`tables[-1][b, ... tables[0][b, i]] - origins[b] + plus`, for a query or key position `i`.

    Positions are from 0 to before `end`, which is None where only a tensor knows it.
    """

    def __init__(
        self,
        axis: int,
        end: int | None,
        batch: int,
        tables: tuple[Tensor, ...] = (),
        origins: PerSample | None = None,
        plus: int = 0,
    ) -> None:
        self.axis = axis
        self.end = end
        self.batch = batch
        self.tables = tables
        self.origins = origins
        self.plus = plus

    def new_ones(self, shape: tuple[int, ...], dtype: Any = None) -> Truth:
        if shape != () or dtype is not torch.bool:
            raise Inexpressible
        return Truth(True, 0)

    def new_zeros(self, shape: tuple[int, ...], dtype: Any = None) -> Truth:
        return self.new_ones(shape, dtype).negated()

    def is_ordered(self) -> bool:
        return len(self.tables) == 0 or self.tables[-1].dtype in _ORDERED

    def reads_like(self, other: "Index") -> bool:
        if getattr(self.origins, "values", None) is not getattr(other.origins, "values", None) or len(
            self.tables
        ) != len(other.tables):
            return False
        return all(mine is theirs for mine, theirs in zip(self.tables, other.tables, strict=True))

    def table(self) -> Tensor:
        values = _first(self.tables[0], self.batch)
        for outer in self.tables[1:]:
            values = outer[torch.arange(self.batch, device=outer.device)[:, None], values]
        return values

    def leaf(self, mask: "pymask.Mask", axes: int) -> Truth:
        """A position pattern, read at this index's coordinates."""
        if not self.is_ordered():
            raise Inexpressible
        if len(self.tables) == 0 and self.origins is None:
            return Truth(mask, axes)
        if self.origins is None:
            return Truth(mask.at(self.table()), axes | SAMPLE)
        origins = _first(self.origins.values, self.batch)[:, None]
        places = (
            self.table() if len(self.tables) > 0 else torch.arange(self.origins.end, device=origins.device)
        )
        return Truth(mask.at(places - origins), axes | SAMPLE)

    def __add__(self, other: Any) -> "Index":
        return Index(self.axis, self.end, self.batch, self.tables, self.origins, self.plus + _number(other))

    def __radd__(self, other: Any) -> "Index":
        return self.__add__(other)

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, Index):
            return Difference(self, other)
        if isinstance(other, PerSample) and self.origins is None:
            return Index(self.axis, self.end, self.batch, self.tables, other, self.plus)
        return self + -_number(other)

    def __floordiv__(self, other: Any) -> "Chunk":
        if self.plus != 0 or _number(other) < 1:
            raise Inexpressible
        return Chunk(self, other)

    def __ge__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0 and self.plus == 0 and self.origins is None:
            if len(self.tables) == 0:
                return Truth(True, self.axis)
            if self.axis == QUERY and self.is_ordered():
                return NonNegative(self)
        return super().__ge__(other)

    def __eq__(self, other: Any) -> Any:
        if (
            isinstance(other, Index)
            and len(self.tables) > 0
            and self.origins is None
            and self.plus == other.plus == 0
        ):
            _require_query_and_key(self, other)
            return Truth(pymask.documents(self.table()), SAMPLE | QUERY | KEY, self)
        return super().__eq__(other)

    def _at_most(self, other: Any, slack: int) -> Truth:
        if isinstance(other, Index):
            return Difference(self, other)._at_most(0, slack)
        if self.axis != KEY:
            raise Inexpressible
        return self.leaf(pymask.prefix(_number(other) + slack - self.plus + 1), KEY)


class Difference(_Comparable):
    """A query index minus a key index, or the reverse."""

    def __init__(self, first: Index, second: Index) -> None:
        _require_query_and_key(first, second)
        self.first = first
        self.second = second

    def __add__(self, other: Any) -> "Difference":
        return Difference(self.first + other, self.second)

    def __sub__(self, other: Any) -> "Difference":
        return Difference(self.first, self.second + other)

    def __neg__(self) -> "Difference":
        return Difference(self.second, self.first)

    def __abs__(self) -> "Distance":
        return Distance(self)

    def abs(self) -> "Distance":
        return Distance(self)

    def _at_most(self, other: Any, slack: int) -> Truth:
        bound = _number(other) + slack - self.first.plus + self.second.plus
        # Windows have no negative bounds, so that case is the complement of the opposite window.
        limits_past = (self.first.axis == QUERY) == (bound >= 0)
        reach = bound if bound >= 0 else -bound - 1
        sides = {"left": reach, "right": None} if limits_past else {"left": None, "right": reach}
        window = self.first.leaf(pymask.window(**sides), QUERY | KEY)
        return window if bound >= 0 else window.negated()


class Distance(_Comparable):
    def __init__(self, difference: Difference) -> None:
        self.difference = difference

    def _at_most(self, other: Any, slack: int) -> Truth:
        return self.difference._at_most(other, slack) & (-self.difference)._at_most(other, slack)


class Chunk(Symbol):
    def __init__(self, index: Index, size: int) -> None:
        self.index = index
        self.size = size

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, Chunk) or other.size != self.size:
            raise Inexpressible
        _require_query_and_key(self.index, other.index)
        return self.index.leaf(pymask.chunked(self.size), QUERY | KEY)


def _number(value: Any) -> int:
    # A larger one could wrap in stock's arithmetic.
    if isinstance(value, int) and not surely(abs(value) > 2**30):
        return value
    raise Inexpressible


def _first(tensor: Tensor, batch: int) -> Tensor:
    return tensor if tensor.shape[0] == batch else tensor[:batch]


def _require_query_and_key(one: Index, other: Index) -> None:
    if one.axis == other.axis or not one.reads_like(other):
        raise Inexpressible
