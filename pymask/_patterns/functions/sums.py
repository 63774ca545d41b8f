"""Integers that mix the sides by adding them, and what comparing one means.

Moving a term across a comparison is exact only if nothing wraps. Where sizes do not prove that, the
comparison is made on the circle of the dtype's values, which is exact whatever wraps.
"""

import torch

from ..._core.expression import ALWAYS, NEVER, all_of, any_of, negated
from ..._core.primitives import POSITION, KeyFlag, Lowered, QueryFlag, SameResidue
from .sides import (
    BOTH,
    QUERY,
    Side,
    Term,
    Value,
    arithmetic,
    at_most,
    axes_of,
    can_hold,
    constant_gap,
    same,
    side_of,
)


class TwoSided(Value):
    """An integer that depends on both sides. Each comparison gives None where it cannot be exact."""

    def at_most(self, bound: Term) -> Lowered | None:
        raise NotImplementedError

    def at_least(self, bound: Term) -> Lowered | None:
        raise NotImplementedError

    def equals(self, bound: Term) -> Lowered | None:
        low, high = self.at_least(bound), self.at_most(bound)
        return None if low is None or high is None else all_of(low, high)

    def compare(self, name: str, bound: Term) -> Lowered | None:
        if name in ("eq", "ne"):
            test = self.equals(bound)
        else:
            test = self.at_most(bound) if name in ("le", "gt") else self.at_least(bound)
        return test if test is None or name in ("eq", "le", "ge") else negated(test)


class Difference(TwoSided):
    """`plus - minus`, of opposite sides, wrapped in its dtype."""

    def __init__(self, plus: Side, minus: Side, dtype: torch.dtype) -> None:
        super().__init__(plus.axes | minus.axes, dtype)
        self.plus = plus
        self.minus = minus
        self.max_abs = plus.max_abs + minus.max_abs
        self.cannot_overflow = can_hold(dtype, self.max_abs)

    def negative(self) -> "Difference":
        return Difference(self.minus, self.plus, self.dtype)

    def moved(self, name: str, other: "Term | Difference") -> "Difference | None":
        """This plus or minus another value."""
        dtype = torch.promote_types(self.dtype, other.dtype) if isinstance(other, Value) else self.dtype
        if dtype != self.dtype and not self.cannot_overflow:
            return None
        if isinstance(other, Difference):
            if dtype != other.dtype and not other.cannot_overflow:
                return None
            half = Difference(self.plus, self.minus, dtype)._with(name, other.plus)
            return half._with("sub" if name == "add" else "add", other.minus)
        return Difference(self.plus, self.minus, dtype)._with(name, other)

    def _with(self, name: str, term: Term) -> "Difference":
        if axes_of(term) & self.minus.axes & BOTH:
            opposite = "sub" if name == "add" else "add"
            return Difference(self.plus, arithmetic(opposite, self.minus, term, self.dtype), self.dtype)
        return Difference(arithmetic(name, self.plus, term, self.dtype), self.minus, self.dtype)

    def times(self, factor: int) -> "Difference":
        plus, minus = (arithmetic("mul", side, factor, self.dtype) for side in (self.plus, self.minus))
        return Difference(plus, minus, self.dtype)

    def at_most(self, bound: Term) -> Lowered | None:
        return self._between(None, bound)

    def at_least(self, bound: Term) -> Lowered | None:
        return self._between(bound, None)

    def equals(self, bound: Term) -> Lowered | None:
        if constant_gap(self.plus, self.minus) is not None and not isinstance(bound, Side):
            return super().equals(bound)
        dtype = self._dtype_beside(bound)
        if dtype is None:
            return None
        rest = Difference(self.plus, self.minus, dtype)._with("sub", bound)
        return same(arithmetic("add", rest.plus, 0, dtype), arithmetic("add", rest.minus, 0, dtype))

    def _dtype_beside(self, bound: Term) -> torch.dtype | None:
        if self.cannot_overflow:
            return torch.int64
        is_wider = isinstance(bound, Side) and torch.promote_types(self.dtype, bound.dtype) != self.dtype
        return None if is_wider else self.dtype

    def _between(self, low: Term | None, high: Term | None) -> Lowered | None:
        bound = high if low is None else low
        assert bound is not None
        dtype = self._dtype_beside(bound)
        if dtype is None:
            return None
        rest = Difference(self.plus, self.minus, dtype)._with("sub", bound)
        if self.cannot_overflow and rest.cannot_overflow:
            return at_most(rest.plus, rest.minus) if low is None else at_most(rest.minus, rest.plus)
        low, high = (
            torch.iinfo(dtype).min if low is None else low,
            torch.iinfo(dtype).max if high is None else high,
        )
        if axes_of(bound) & self.minus.axes & BOTH:
            value, ends = self.plus, [arithmetic("add", self.minus, end, dtype) for end in (low, high)]
        else:
            value, ends = self.minus, [arithmetic("sub", self.plus, end, dtype) for end in (high, low)]
        return _in_wrapped_range(arithmetic("add", value, 0, dtype), ends[0], ends[1])


def _in_wrapped_range(value: Side, first: Side, last: Side) -> Lowered:
    """Tests that `value` is from `first` to `last`, going up and wrapping round if need be."""
    goes_round = side_of(first.axes | last.axes, first.data() > last.data()).as_source()
    flag = QueryFlag(goes_round) if first.axes & QUERY else KeyFlag(goes_round)
    from_first, to_last = at_most(first, value), at_most(value, last)
    return any_of(all_of(from_first, to_last), all_of(flag, any_of(from_first, to_last)))


class Distance(TwoSided):
    """`abs(difference)`, in a signed dtype."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(difference.axes, difference.dtype)
        self.difference = difference

    def _lowest(self) -> Lowered | None:
        """Where `abs` wraps, and stays below every bound."""
        return (
            NEVER if self.difference.cannot_overflow else self.difference.equals(torch.iinfo(self.dtype).min)
        )

    def at_most(self, bound: Term) -> Lowered | None:
        if not self.difference.cannot_overflow and isinstance(bound, Side):
            return None
        above, below, lowest = (
            self.difference.at_most(bound),
            self.difference.negative().at_most(bound),
            self._lowest(),
        )
        if above is None or below is None or lowest is None:
            return None
        return any_of(all_of(above, below), lowest)

    def at_least(self, bound: Term) -> Lowered | None:
        # The least value negates to itself, so it needs no case of its own here.
        above, below = self.difference.at_least(bound), self.difference.negative().at_least(bound)
        return None if above is None or below is None else any_of(above, below)


class Remainder(TwoSided):
    """`value % modulus`, of a value that cannot have wrapped, by a positive number."""

    def __init__(self, value: Difference | Distance, modulus: int) -> None:
        super().__init__(value.axes, value.dtype)
        self.value = value
        self.modulus = modulus

    def at_most(self, bound: Term) -> Lowered | None:
        return None if isinstance(bound, Side) else self._between(0, bound)

    def at_least(self, bound: Term) -> Lowered | None:
        return None if isinstance(bound, Side) else self._between(bound, self.modulus - 1)

    def equals(self, bound: Term) -> Lowered | None:
        return None if isinstance(bound, Side) else self._between(bound, bound)

    def _between(self, low: int, high: int) -> Lowered:
        low, high = max(low, 0), min(high, self.modulus - 1)
        if low > high or high - low + 1 == self.modulus:
            return NEVER if low > high else ALWAYS
        if isinstance(self.value, Difference):
            return self._of(self.value, low, high)
        ahead, behind = self.value.difference, self.value.difference.negative()
        if high == 0:
            return self._of(ahead, 0, 0)
        is_ahead = at_most(ahead.minus, ahead.plus)
        return any_of(
            all_of(is_ahead, self._of(ahead, low, high)),
            all_of(negated(is_ahead), self._of(behind, low, high)),
        )

    def _of(self, difference: Difference, low: int, high: int) -> Lowered:
        plus, minus, modulus = difference.plus, difference.minus, self.modulus
        ahead = constant_gap(plus, minus)
        if low == high and ahead is not None and (ahead - low) % modulus == 0:
            return SameResidue(POSITION, POSITION, modulus)

        def residue(side: Side, less: int) -> Side:
            own = arithmetic("mod", side, modulus, torch.int64)
            return (
                own
                if less == 0
                else arithmetic("mod", arithmetic("sub", own, less, torch.int64), modulus, torch.int64)
            )

        if low == high:
            return same(residue(plus, low), residue(minus, 0))
        return _in_wrapped_range(residue(minus, 0), residue(plus, high), residue(plus, low))
