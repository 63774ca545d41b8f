"""Patterns that see the keys near a query."""

import torch
from torch import Tensor

from .._core.checks import INT64_MAX, INT64_MIN, integer
from .._core.expression import ALWAYS, any_of
from .._core.geometry import Geometry
from .._core.pattern import Pattern, PositionPattern
from .._core.primitives import Band, Lowered, Sinks, Source
from .._core.rules import Rule, at_most, earlier_by, keys_where, later_by
from .._core.tracing import statically_known_true
from .._mask import Mask


def full() -> Mask:
    """Every query sees every key."""
    return Mask(Full())


class Full(Pattern):
    name = "full"

    def define(self, geometry: Geometry) -> Rule:
        return keys_where(torch.ones(1, geometry.columns.length, dtype=torch.bool, device=geometry.device))

    def lower(self, geometry: Geometry) -> Lowered:
        return ALWAYS


def causal() -> Mask:
    """Each query sees itself and the keys before it: `k <= q`, for positions `q` and `k`.

    Returns:
        A Mask.

    >>> print(causal().draw(3))
    ■··
    ■■·
    ■■■
    """
    return Mask(Causal())


class Causal(PositionPattern):
    name = cache_key = "causal"

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return at_most(q, k)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return Band(at, at, None, 0)


def sliding_window(size: int, *, sinks: int = 0) -> Mask:
    """A causal window: `k <= q and (k > q - size or 0 <= k < sinks)`.

    Args:
        size: How many keys a query sees, its own included. This is transformers' `config.sliding_window`.
        sinks: How many keys at the start of the sequence stay visible.

    Returns:
        A Mask.

    Raises:
        TypeError: An argument is not an int.
        ValueError: `size` is less than 1, or `sinks` is negative.

    >>> print(sliding_window(2, sinks=1).draw(5))
    ■····
    ■■···
    ■■■··
    ■·■■·
    ■··■■
    """
    return Mask(SlidingWindow(size, sinks=sinks))


class SlidingWindow(PositionPattern):
    name = "sliding_window"

    def __init__(self, size: int, *, sinks: int = 0) -> None:
        self.size = integer("size", size, 1, INT64_MAX, ". For no window, use pymask.causal()")
        self.sinks = integer("sinks", sinks, 0, INT64_MAX)
        self.cache_key = (self.name, self.size, self.sinks)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        first, is_sink = earlier_by(q, self.size - 1), (k >= 0) & (k < self.sinks)
        return lambda cells: (
            (cells.key(k) <= cells.query(q)) & ((cells.key(k) >= cells.query(first)) | cells.key(is_sink))
        )

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        band = Band(at, at, self.size - 1, 0)
        return band if statically_known_true(self.sinks == 0) else any_of(band, Sinks(at, at, self.sinks))


def window(*, left: int | None, right: int | None) -> Mask:
    """A window on both sides: `q - left <= k <= q + right`. This is FlashAttention's `window_size`.

    Args:
        left, right: How many keys a query sees before and after its own. None means all of them.

    Returns:
        A Mask.

    Raises:
        TypeError: An argument is neither an int nor None.
        ValueError: It is negative. FlashAttention's -1 is None here.

    >>> print(window(left=1, right=1).draw(4))
    ■■··
    ■■■·
    ·■■■
    ··■■
    """
    return Mask(Window(left=left, right=right))


class Window(PositionPattern):
    name = "window"

    def __init__(self, *, left: int | None, right: int | None) -> None:
        advice = ". Use None for no bound"
        self.left = None if left is None else integer("left", left, 0, INT64_MAX, advice)
        self.right = None if right is None else integer("right", right, 0, INT64_MAX, advice)
        self.cache_key = (self.name, self.left, self.right)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        first = torch.full_like(q, INT64_MIN) if self.left is None else earlier_by(q, self.left)
        last = torch.full_like(q, INT64_MAX) if self.right is None else later_by(q, self.right)
        return lambda cells: (cells.query(first) <= cells.key(k)) & (cells.key(k) <= cells.query(last))

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return Band(at, at, self.left, self.right)
