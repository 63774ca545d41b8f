"""What torch's operations do to a mask_mod's values, wherever that is known to be exact."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._core.checks import FLOATS, INT64_MAX, INT64_MIN
from ..._core.expression import ALWAYS, NEVER, all_of, any_of, leaves, negated
from ..._core.primitives import Lowered, Primitive
from .lookups import Lookup, matches
from .sides import (
    BOTH,
    INT_DTYPES,
    Side,
    Value,
    arithmetic,
    at_most,
    axes_of,
    max_abs_of,
    position_test,
    same,
    side_of,
)
from .sums import Difference, Distance, Remainder, TwoSided

_MAX_TESTS = 128

_SPELLINGS = {
    "add": "radd",
    "sub": "subtract",
    "rsub": "",
    "mul": "multiply rmul",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "neg": "negative",
    "abs": "absolute",
    "and": "and_ rand bitwise_and logical_and",
    "or": "or_ ror bitwise_or logical_or",
    "xor": "rxor bitwise_xor logical_xor",
    "invert": "bitwise_not logical_not",
    "eq": "",
    "ne": "not_equal",
    "le": "less_equal",
    "lt": "less",
    "ge": "greater_equal",
    "gt": "greater",
    "clamp": "clip clamp_min clamp_max",
    "minimum": "",
    "maximum": "",
    "where": "",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
NAMES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())}

_MIRRORED = {"eq": "eq", "ne": "ne", "le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_NEVER_GROW = ("abs", "clamp", "minimum", "maximum", "where")


class Predicate(Value):
    """A bool that mixes the sides."""

    def __init__(self, axes: int, test: Lowered) -> None:
        super().__init__(axes, torch.bool)
        self.test = test if len(leaves(test)) <= _MAX_TESTS else Undecided(f"it has over {_MAX_TESTS} tests")


class Undecided(Primitive):
    """A test of which nothing is known. It never reaches a backend."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Unknown(Value):
    """Anything else that mixes the sides."""

    def __init__(self, axes: int, dtype: torch.dtype, shape: tuple[int, ...], reason: str) -> None:
        super().__init__(axes, dtype, shape)
        self.reason = reason


def as_test(value: object, kv_len: int) -> Lowered | None:
    if isinstance(value, bool):
        return ALWAYS if value else NEVER
    if not isinstance(value, Value) or value.dtype is not torch.bool or len(value.shape) > 0:
        return None
    if isinstance(value, Predicate):
        return value.test
    if isinstance(value, Side):
        return value.as_test(kv_len)
    test = value.as_test() if isinstance(value, Lookup) else None
    return (
        Undecided(value.reason if isinstance(value, Unknown) else "a table is too large")
        if test is None
        else test
    )


def _are_exact(operands: list[Any]) -> bool:
    """Whether all are single integers or bools, and each number fits the dtype that it meets.

    torch's operations disagree on numbers that do not, and on how they round floats.
    """
    dtype = torch.bool
    for operand in operands:
        if isinstance(operand, Value):
            if len(operand.shape) > 0 or (
                operand.dtype not in INT_DTYPES and operand.dtype is not torch.bool
            ):
                return False
            dtype = torch.promote_types(dtype, operand.dtype)
        elif not (operand is None or isinstance(operand, (int, torch.SymInt))):
            return False
    limits = torch.iinfo(torch.int64 if dtype is torch.bool else dtype)
    numbers = [number for number in operands if not (number is None or isinstance(number, (Value, bool)))]
    return all(
        (max_abs_of(number) <= limits.max and limits.min < 0) or limits.min <= number <= limits.max
        for number in numbers
    )


def integer_bound(name: str, bound: float) -> int | bool | None:
    """For comparing an integer with a float: an int that does the same, the result if it is fixed, or None.

    torch rounds both to float32 first. That moves no integer past a bound of less than 2**24 in size.
    """
    if is_dynamo_compiling() or torch.get_default_dtype() not in (torch.float32, torch.float64):
        return None
    if math.isinf(bound):
        return name == "ne" or name in (("lt", "le") if bound > 0 else ("gt", "ge"))
    bound = torch.tensor(bound, device="cpu").item()
    if not abs(bound) < 2**24:
        return None
    if name in ("eq", "ne") and bound % 1 != 0:
        return name == "ne"
    return math.floor(bound) if name in ("le", "gt") else math.ceil(bound)


def _is_integer(operand: object) -> bool:
    return (
        operand.dtype in INT_DTYPES
        if isinstance(operand, Value)
        else operand is not None and not isinstance(operand, bool)
    )


def _promoted(operands: list[Any]) -> torch.dtype:
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    return torch.promote_types(dtypes[0], dtypes[-1])


def _as_subtraction(name: str, operands: list[Any]) -> tuple[str, list[Any]]:
    if name == "neg":
        return "sub", [0, operands[0]]
    return ("sub", operands[::-1]) if name == "rsub" else (name, operands)


def on_one_side(name: str, operands: list[Any], run: Callable[[], torch.Tensor]) -> Side | None:
    """Applies an operation to single values of one side. `run` does it on their data, without vmap."""
    if not _are_exact(operands):
        return None
    axes = axes_of(*operands)
    name, operands = _as_subtraction(name, operands)
    if len(operands) == 2 and all(_is_integer(operand) for operand in operands):
        one, other = operands
        is_number = not isinstance(other, Side)
        if name in ("add", "sub", "mul") or (name in ("floordiv", "mod") and is_number and other > 0):
            return arithmetic(name, one, other, _promoted(operands))
        if name in _MIRRORED and is_number:
            result = Side(axes, torch.bool, run)
            result.test = position_test(name, one, other)
            return result
    if name in ("and", "or") and all(
        isinstance(operand, Side) and operand.dtype is torch.bool for operand in operands
    ):
        for constant, other in (operands, operands[::-1]):
            # This is how and_masks and or_masks begin.
            if constant.test is (ALWAYS if name == "and" else NEVER) and (other.axes ^ axes) & BOTH == 0:
                result = Side(axes, torch.bool, other.data)
                result.test, result.source = other.test, other.source
                return result
    if name == "where":  # its condition does not bound its result
        _, *operands = operands
    max_abs = max(max_abs_of(operand) for operand in operands if operand is not None)
    return side_of(axes, run(), max_abs if name in _NEVER_GROW else None)


def _as_ranks(name: str, operands: list[Any]) -> list[Side] | None:
    """For comparing two single floats, or wide unsigned ids: int64 values that compare the same."""
    if not all(isinstance(operand, Side) and len(operand.shape) == 0 for operand in operands):
        return None
    one, other = operands
    if one.dtype == other.dtype and one.dtype in _UNSIGNED and name in ("eq", "ne"):
        return [side_of(side.axes, side.data().long()) for side in operands]
    if not all(side.dtype in FLOATS or side.dtype in INT_DTYPES for side in operands):
        return None
    dtype = torch.promote_types(one.dtype, other.dtype)
    if dtype not in FLOATS:
        return None

    def rank(side: Side, of_nan: int) -> Side:
        values = side.data().to(dtype).double()
        bits = values.view(torch.int64)  # a sign, and a magnitude that counts up
        return side_of(
            side.axes, torch.where(bits < 0, -(bits & INT64_MAX), bits).masked_fill(values.isnan(), of_nan)
        )

    # NaN goes to the end at which the comparison fails.
    ends = (INT64_MIN, INT64_MAX) if name in ("ge", "gt") else (INT64_MAX, INT64_MIN)
    return [rank(one, ends[0]), rank(other, ends[1])]


def across_sides(name: str, operands: list[Any], kv_len: int) -> Value | None:
    axes = axes_of(*operands)
    are_sides = all(isinstance(operand, Side) and operand.dtype in INT_DTYPES for operand in operands)
    if name == "eq" and are_sides and len(operands[0].shape) + len(operands[1].shape) > 0:
        return matches(*operands)
    if name in _MIRRORED and (ranks := _as_ranks(name, operands)) is not None:
        operands = ranks
    if not _are_exact(operands):
        return None
    if all(_is_integer(operand) for operand in operands):
        if not all(
            isinstance(operand, (Side, TwoSided)) or not isinstance(operand, Value) for operand in operands
        ):
            return None
        if name not in _MIRRORED:
            return _calculated(*_as_subtraction(name, operands))
        test = _compared(name, *operands)
    else:
        tests = [as_test(operand, kv_len) for operand in operands]
        test = None if any(test is None for test in tests) else _logic(name, tests)  # type: ignore[arg-type]
    return None if test is None else Predicate(axes, test)


def _logic(name: str, tests: list[Lowered]) -> Lowered | None:
    if name == "invert":
        return negated(tests[0])
    if name in ("and", "mul", "minimum"):
        return all_of(*tests)
    if name in ("or", "add", "maximum"):
        return any_of(*tests)
    if name in ("xor", "ne", "eq"):
        other = tests[1] if name == "eq" else negated(tests[1])
        tests = [tests[0], other, negated(other)]
    elif name != "where" or len(tests) != 3:
        return None
    return any_of(all_of(tests[0], tests[1]), all_of(negated(tests[0]), tests[2]))


def _compared(name: str, one: Any, other: Any) -> Lowered | None:
    if isinstance(one, Side) and isinstance(other, Side):
        if name in ("eq", "ne"):
            test = (
                same(one, other)
                if one.affine is None or other.affine is None
                else all_of(at_most(one, other), at_most(other, one))
            )
        else:
            test = at_most(one, other) if name in ("le", "gt") else at_most(other, one)
        return test if name in ("eq", "le", "ge") else negated(test)
    if not isinstance(one, TwoSided):
        name, one, other = _MIRRORED[name], other, one
    assert isinstance(one, TwoSided)
    if not isinstance(other, TwoSided):
        return one.compare(name, other)
    if not (
        isinstance(one, Difference)
        and isinstance(other, Difference)
        and one.cannot_overflow
        and other.cannot_overflow
    ):
        return None
    gap = Difference(one.plus, one.minus, torch.int64).moved("sub", other)
    return gap.compare(name, 0) if gap is not None and gap.cannot_overflow else None


def _calculated(name: str, operands: list[Any]) -> TwoSided | None:
    one, other = operands[0], operands[-1]
    if name == "abs":
        return Distance(one) if isinstance(one, Difference) and one.dtype is not torch.uint8 else None
    if name == "mod" and not isinstance(other, Value) and other > 0:
        difference = one.difference if isinstance(one, Distance) else one
        return (
            Remainder(one, other)
            if isinstance(difference, Difference) and difference.cannot_overflow
            else None
        )
    if (
        name not in ("add", "sub", "mul")
        or isinstance(one, (Distance, Remainder))
        or isinstance(other, (Distance, Remainder))
    ):
        return None
    if name == "mul":
        difference, factor = (one, other) if isinstance(one, Difference) else (other, one)
        return None if isinstance(factor, Value) else difference.times(factor)
    if isinstance(one, Difference):
        return one.moved(name, other)
    if isinstance(other, Difference):
        if name == "sub" and not other.cannot_overflow and _promoted(operands) != other.dtype:
            return None
        return (other if name == "add" else other.negative()).moved("add", one)
    dtype = _promoted(operands)
    return Difference(one, other if name == "sub" else arithmetic("sub", 0, other, dtype), dtype)
