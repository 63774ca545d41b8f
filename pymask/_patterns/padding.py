"""Patterns that test the query and the key each alone."""

from torch import Tensor

from .._core.checks import INT64_MAX, INT64_MIN, integer
from .._core.expression import any_of
from .._core.geometry import Geometry, as_column, as_rows
from .._core.operands import Operand, TensorLike, flags, is_array, operand, per_sample
from .._core.pattern import Pattern, PositionPattern, check_rows
from .._core.primitives import (
    POSITION,
    KeyBelow,
    KeyFlag,
    KeyWithin,
    Lowered,
    QueryFlag,
    Source,
    at_index,
    at_position,
)
from .._core.rules import Rule, keys_where, read
from .._mask import Mask

_VALID, _LENGTHS, _LENGTH = flags("valid"), per_sample("lengths"), per_sample("length")
_VALID_ROWS, _GLOBAL = flags("valid", by_position=False), flags("flags")


def padding(valid: TensorLike | None = None, *, lengths: TensorLike | None = None) -> Mask:
    """Hides padded keys: `valid[b, k] != 0`, or `k < lengths[b]`. Give exactly one argument.

    Args:
        valid: A tokenizer's `attention_mask`, with 1 for a real token and 0 for padding, cached tokens
            included. It is `[N]`, `[B, N]`, `[B, 1, N]` or `[B, 1, 1, N]`, of any real dtype.
        lengths: For right padding, each sample's number of real tokens, as a 0-dim or `[B]` tensor.

    Returns:
        A Mask.

    Raises:
        TypeError: Both arguments are given, or neither, or one has the wrong dtype.
        ValueError: A shape is wrong. An output raises it too if `valid` holds anything but 0 and 1.

    >>> print(padding([0, 1, 1]).draw(2, 3))
    q 1 ·■■  k 0..2
    q 2 ·■■
    """
    if (valid is None) == (lengths is None):
        raise TypeError("padding takes exactly one of valid and lengths")
    return Mask(PaddingLengths(lengths=lengths) if valid is None else Padding(valid))


class Padding(Pattern):
    name = "padding"

    def __init__(self, valid: object) -> None:
        self.valid = operand(_VALID, valid)
        self.operands = (self.valid,)
        self.cache_key = (self.name, self.valid.tensor.dtype)

    def define(self, geometry: Geometry) -> Rule:
        return keys_where(read(self.valid.tensor != 0, geometry.columns.positions(geometry.device))[0] != 0)

    def lower(self, geometry: Geometry) -> Lowered:
        return KeyFlag(at_position(_readable(self.valid.tensor)), is_padding=True)


class PaddingLengths(Pattern):
    name = "padding"

    def __init__(self, *, lengths: object) -> None:
        self.lengths = operand(_LENGTHS, lengths)
        self.operands = (self.lengths,)

    def define(self, geometry: Geometry) -> Rule:
        return keys_where(geometry.columns.positions(geometry.device) < as_column(self.lengths.tensor))

    def lower(self, geometry: Geometry) -> Lowered:
        return KeyBelow(POSITION, self.lengths.tensor, is_padding=True)


def query_padding(valid: TensorLike) -> Mask:
    """A padded query sees nothing: `valid[b, i] != 0`, for row `i`.

    Args:
        valid: `[Q]` or `[B, Q]`, with 1 for a real query and 0 for padding. It is read by row, whatever the
            offsets.

    Returns:
        A Mask.

    Raises:
        TypeError: `valid` is not an array of numbers.
        ValueError: Its rank is wrong. An output raises it too if its length is not `q_len`.

    >>> print(query_padding([1, 1, 0]).draw(3))
    ■■■
    ■■■
    ···
    """
    return Mask(QueryPadding(valid))


class QueryPadding(Pattern):
    name = "query_padding"
    has_sizes = True

    def __init__(self, valid: object) -> None:
        self.valid = operand(_VALID_ROWS, valid)
        self.operands = (self.valid,)

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        check_rows("valid", self.valid.tensor.shape[-1], geometry)
        return 1, 1

    def define(self, geometry: Geometry) -> Rule:
        is_real = as_rows(self.valid.tensor != 0)
        return lambda cells: cells.query(is_real)

    def lower(self, geometry: Geometry) -> Lowered:
        return QueryFlag(at_index(_readable(self.valid.tensor)))


def global_tokens(flags: TensorLike) -> Mask:
    """Flagged tokens see every key, and every query sees them: `flags[b, q] or flags[b, k]`.

    With `|`, those are Longformer's global tokens, or the text of a joint text and video model.

    Args:
        flags: `[N]` or `[B, N]`, with 1 for a global token and 0 for any other.

    Returns:
        A Mask.

    Raises:
        TypeError: `flags` is not an array of numbers.
        ValueError: Its rank is wrong. An output raises it too if it holds anything but 0 and 1.

    >>> print((window(left=0, right=0) | global_tokens([1, 0, 0, 0])).draw(4))
    ■■■■
    ■■··
    ■·■·
    ■··■
    """
    return Mask(GlobalTokens(flags))


class GlobalTokens(Pattern):
    name = "global_tokens"

    def __init__(self, flags: object) -> None:
        self.flags = operand(_GLOBAL, flags)
        self.operands = (self.flags,)

    def define(self, geometry: Geometry) -> Rule:
        of_query, of_key = (read(self.flags.tensor != 0, places)[0] != 0 for places in geometry.positions())
        return lambda cells: cells.query(of_query) | cells.key(of_key)

    def lower(self, geometry: Geometry) -> Lowered:
        source = at_position(_readable(self.flags.tensor))
        return any_of(QueryFlag(source), KeyFlag(source))


def prefix(length: int | TensorLike) -> Mask:
    """Every query sees the first keys: `k < length`. With `causal() |`, that is a prefix LM.

    Args:
        length: An int, or a 0-dim or `[B]` tensor with each sample's length.

    Returns:
        A Mask.

    Raises:
        TypeError: `length` does not hold integers.
        ValueError: It is a negative int, or has another rank.

    >>> print((causal() | prefix(2)).draw(3))
    ■■·
    ■■·
    ■■■
    """
    return Mask(Prefix(length))


class Prefix(PositionPattern):
    name = "prefix"
    reads_query = False

    def __init__(self, length: object) -> None:
        self.length: int | Operand
        if isinstance(length, Operand) or is_array(length):
            self.length = operand(_LENGTH, length)
            self.operands = (self.length,)
        else:
            self.length = integer("length", length, 0, INT64_MAX)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return keys_where(
            k < (as_column(self.length.tensor) if isinstance(self.length, Operand) else self.length)
        )

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        if isinstance(self.length, Operand):
            return KeyBelow(at, self.length.tensor)
        return KeyWithin(at, INT64_MIN, self.length - 1)


def _readable(valid: Tensor) -> Tensor:
    """The flags, in a dtype that the kernels read. The 8-bit floats disagree on which bits are zero."""
    dtype = valid.dtype
    return valid != 0 if dtype.is_floating_point and dtype.itemsize == 1 else valid
