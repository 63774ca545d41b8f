"""Values of a mask_mod that depend on the query or on the key, but not on both."""

import operator
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core.checks import INT64_MAX, INT64_MIN
from ..._core.expression import ALWAYS, NEVER, negated
from ..._core.primitives import POSITION, Band, KeyFlag, KeyWithin, Lowered, QueryFlag, Source, at_index

# What a value varies with.
SAMPLE, HEAD, QUERY, KEY = 1, 2, 4, 8
BOTH = QUERY | KEY

# torch does little arithmetic in the other unsigned types.
INT_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
SMALL_INT = 2**32


class Value:
    """What a tensor inside the function stands for. `shape` and `dtype` are as the function sees them."""

    def __init__(self, axes: int, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> None:
        self.axes = axes
        self.dtype = dtype
        self.shape = shape


class Side(Value):
    """A value of one side. Its data is `[1 or B, 1 or H, 1 or length, *shape]`, and is made when needed."""

    def __init__(
        self,
        axes: int,
        dtype: torch.dtype,
        make: Callable[[], Tensor],
        shape: tuple[int, ...] = (),
        max_abs: int | None = None,
    ) -> None:
        super().__init__(axes, dtype, shape)
        self._make: Callable[[], Tensor] | None = make
        self._data: Tensor | None = None
        # No value is larger than this in size. Past its dtype's range, it may have wrapped.
        self.max_abs = 2**63 if max_abs is None or dtype not in INT_DTYPES else max_abs
        self.cannot_overflow = max_abs is not None and can_hold(dtype, max_abs)
        if not self.cannot_overflow and dtype in INT_DTYPES:
            self.max_abs = torch.iinfo(dtype).max + 1
        self.affine: tuple[int, int] | None = None  # it is `sign * position + shift`
        self.source: Source | None = None  # the kernels can read it from here
        self.test: Lowered | None = None  # this holds exactly where it is true
        self.is_nonnegative = False  # it is a position, and none is negative

    def data(self) -> Tensor:
        if self._data is None:
            assert self._make is not None
            self._data, self._make = self._make(), None
        return self._data

    def is_integer(self) -> bool:
        return self.dtype in INT_DTYPES and len(self.shape) == 0

    def as_source(self) -> Source:
        if self.source is None:
            self.source = at_index(self.data())
        return self.source

    def as_test(self, kv_len: int) -> Lowered:
        """The primitive that holds where this bool is true."""
        if self.test is not None:
            return self.test
        if self.axes & QUERY:
            return QueryFlag(self.as_source())
        return KeyFlag(self.as_source() if self.axes & KEY else at_index(self.data().expand(-1, -1, kv_len)))


Term: TypeAlias = Side | int


def side_of(axes: int, data: Tensor, max_abs: int | None = None) -> Side:
    return Side(axes, data.dtype, lambda: data, tuple(data.shape[3:]), max_abs)


def can_hold(dtype: torch.dtype, max_abs: int) -> bool:
    return dtype in INT_DTYPES and dtype is not torch.uint8 and max_abs <= torch.iinfo(dtype).max


def max_abs_of(term: Term) -> int:
    if isinstance(term, Side):
        return term.max_abs
    if isinstance(term, torch.SymInt) or is_dynamo_compiling():  # one guard serves every usual number
        return SMALL_INT if -SMALL_INT <= term <= SMALL_INT else 2**63
    return abs(term)


def axes_of(*terms: object) -> int:
    axes = 0
    for term in terms:
        if isinstance(term, Value):
            axes |= term.axes
    return axes


def arithmetic(name: str, one: Term, other: Term, dtype: torch.dtype) -> Side:
    """`add`, `sub`, `mul` or, by a positive int, `floordiv` or `mod`. It wraps in `dtype`."""
    first, second = max_abs_of(one), max_abs_of(other)
    max_abs = {"mul": first * second, "floordiv": first, "mod": second}.get(name, first + second)

    def make() -> Tensor:
        operands = [term.data().to(dtype) if isinstance(term, Side) else term for term in (one, other)]
        result: Tensor = getattr(operator, name)(*operands)
        return result

    result = Side(axes_of(one, other), dtype, make, max_abs=max_abs)
    if result.cannot_overflow and name in ("add", "sub"):
        sign = 1 if name == "add" else -1
        if isinstance(one, Side) and one.affine is not None and not isinstance(other, Side):
            result.affine = one.affine[0], one.affine[1] + sign * other
        elif isinstance(other, Side) and other.affine is not None and not isinstance(one, Side):
            result.affine = sign * other.affine[0], one + sign * other.affine[1]
    return result


def constant_gap(one: Side, other: Side) -> int | None:
    """By how much one exceeds the other at equal positions, if both count positions in the same direction."""
    if one.affine is None or other.affine is None or one.affine[0] != other.affine[0]:
        return None
    return one.affine[1] - other.affine[1]


def at_most(one: Side, other: Side) -> Lowered:
    """`one <= other`, where one is of queries and the other of keys."""
    query, key = (one, other) if one.axes & QUERY else (other, one)
    slack, limits_past = constant_gap(other, one), query is one
    if slack is None or query.affine is None:
        return _band(query.as_source(), key.as_source(), limits_past, 0)
    limits_past = limits_past == (query.affine[0] > 0)
    if slack < 0:  # a band has no negative bound, so this is the complement of the opposite one
        return negated(_band(POSITION, POSITION, not limits_past, -slack - 1))
    return _band(POSITION, POSITION, limits_past, slack)


def _band(query: Source, key: Source, limits_past: bool, width: int) -> Band:
    width = min(width, INT64_MAX)
    return Band(query, key, width if limits_past else None, None if limits_past else width)


def same(one: Side, other: Side) -> Lowered:
    query, key = (one, other) if one.axes & QUERY else (other, one)
    return Band(query.as_source(), key.as_source(), 0, 0)


def position_test(name: str, side: Side, bound: int) -> Lowered | None:
    """A comparison of a position with a number, where that needs no tensor."""
    if side.is_nonnegative and name in ("ge", "lt") and bound <= 0:
        return ALWAYS if name == "ge" else NEVER
    if side.affine is None or side.affine[0] < 0 or not side.axes & KEY or max_abs_of(bound) >= 2**62:
        return None
    position = bound - side.affine[1]
    if abs(side.affine[1]) >= 2**62 or name not in ("le", "lt", "ge", "gt"):
        return None
    if name in ("le", "lt"):
        return KeyWithin(POSITION, INT64_MIN, position if name == "le" else position - 1)
    return KeyWithin(POSITION, position if name == "ge" else position + 1, INT64_MAX)
