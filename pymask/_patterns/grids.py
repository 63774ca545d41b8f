"""Neighbourhoods on images and video."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._core.checks import MAX_OFFSET, describe, flag, integer
from .._core.expression import all_of
from .._core.geometry import Geometry
from .._core.pattern import PositionPattern
from .._core.primitives import INDEX, Lowered, Ranges, Source, at_index
from .._core.rules import Cells, Rule
from .._mask import Mask

_Value = TypeVar("_Value")


def neighborhood(
    shape: int | Sequence[int],
    size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
) -> Mask:
    """NATTEN's neighbourhood on a grid, such as the patches of an image or a video.

    At an edge the window slides inwards and keeps its size. Positions off the grid see nothing and are
    unseen. Every argument after `shape` is one value, or one for each axis.

    Args:
        shape: The grid's length along each axis. Tokens are in row-major order.
        size: How many keys a query sees along an axis.
        stride: How many neighbouring queries share one window.
        dilation: The distance between the keys of a window.
        causal: Whether the window ends at the query, as it may along time.

    Returns:
        A Mask.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong number of axes, `size * dilation` is more than an axis holds, or
            `stride` is more than `size`.

    >>> print(neighborhood((5,), 3).draw(5))
    ■■■··
    ■■■··
    ·■■■·
    ··■■■
    ··■■■
    """
    return Mask(Neighborhood(shape, size, stride=stride, dilation=dilation, causal=causal))


class _Axis(NamedTuple):
    length: int
    size: int
    stride: int
    dilation: int
    causal: bool
    pitch: int  # the positions between neighbours


class Neighborhood(PositionPattern):
    name = "neighborhood"

    def __init__(
        self, shape: object, size: object, *, stride: object = 1, dilation: object = 1, causal: object = False
    ) -> None:
        rank = len(shape) if isinstance(shape, (tuple, list)) else 1
        if rank == 0:
            raise ValueError("shape must have at least one axis, got ()")
        self.shape, lengths = _for_each_axis("shape", shape, rank, _count)
        self.size, sizes = _for_each_axis("size", size, rank, _count)
        self.stride, strides = _for_each_axis("stride", stride, rank, _count)
        self.dilation, dilations = _for_each_axis("dilation", dilation, rank, _count)
        self.causal, causals = _for_each_axis("causal", causal, rank, flag)
        self._volume = integer("the product of shape", math.prod(lengths), 1, MAX_OFFSET)
        self._axes = [
            _Axis(lengths[i], sizes[i], strides[i], dilations[i], causals[i], math.prod(lengths[i + 1 :]))
            for i in range(rank)
        ]
        for index, axis in enumerate(self._axes):
            if axis.size * axis.dilation > axis.length:
                raise ValueError(
                    f"size * dilation must be at most the length of axis {index}, {axis.length}, "
                    f"got {axis.size} * {axis.dilation}"
                )
            if axis.stride > axis.size:
                raise ValueError(
                    f"stride must be at most size, {axis.size}, on axis {index}, got {axis.stride}"
                )

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        has_q, has_k = ((places >= 0) & (places < self._volume) for places in (q, k))
        along = []
        for n, w, s, d, is_causal, pitch in self._axes:
            x, y = q // pitch % n, k // pitch % n
            u, m = x // d, (n - x % d + d - 1) // d
            if is_causal:
                low, high = torch.minimum(u // s * s + s - 1, m - 1) - w + 1, u
            else:
                centre = torch.minimum(u // s * s + s // 2, m - 1)
                low = torch.minimum((centre - w // 2).clamp(min=0), m - w)
                high = low + w - 1
            along.append((x % d, y % d, low, y // d, high))

        def rule(cells: Cells) -> Tensor:
            seen = cells.query(has_q) & cells.key(has_k)
            for own_phase, phase, low, v, high in along:
                seen = seen & (cells.query(own_phase) == cells.key(phase))
                seen = seen & (cells.query(low) <= cells.key(v)) & (cells.key(v) <= cells.query(high))
            return seen

        return rule

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        q, k = (at.values(side, geometry.device, absent=-1) for side in (geometry.rows, geometry.columns))
        inside_q, inside_k = q.clamp(0, self._volume - 1), k.clamp(0, self._volume - 1)
        tests = []
        for index, axis in enumerate(self._axes):
            x, y = _coordinate(inside_q, axis, index), _coordinate(inside_k, axis, index)
            low, high = _window(x, axis)
            value = _by_phase(y, axis)
            if index == 0:  # it is enough for one axis to hide what is off the grid
                low, value = torch.where(q == inside_q, low, high + 1), torch.where(k == inside_k, value, -1)
            tests.append(Ranges(INDEX, at_index(value), low[:, None, :, None], high[:, None, :, None]))
        return all_of(*tests)


def _coordinate(positions: Tensor, axis: _Axis, index: int) -> Tensor:
    along = positions if axis.pitch == 1 else positions // axis.pitch
    return along if index == 0 else along % axis.length


def _by_phase(x: Tensor, axis: _Axis) -> Tensor:
    """Numbers the coordinates so that those a dilation apart are neighbours."""
    d = axis.dilation
    return x if d == 1 else x % d * (axis.length // d + 1) + x // d


def _window(x: Tensor, axis: _Axis) -> tuple[Tensor, Tensor]:
    """The first and last key of each query, numbered by phase."""
    n, size, stride, d, is_causal, _ = axis
    own = _by_phase(x, axis)
    first: Any = 0 if d == 1 else own - x // d
    last: Any = n - 1 if d == 1 else own + (n - 1 - x) // d
    leader = own if stride == 1 else own - (own - first) % stride + (stride - 1 if is_causal else stride // 2)
    if is_causal:
        return (leader.clamp(max=last) - size + 1).clamp(min=first), own
    low = (leader - size // 2).clamp(first, last - size + 1)
    return low, low + (size - 1)


def _count(name: str, value: object) -> int:
    return integer(name, value, 1, MAX_OFFSET)


def _for_each_axis(
    name: str, given: object, rank: int, check: Callable[[str, object], _Value]
) -> tuple[_Value | tuple[_Value, ...], list[_Value]]:
    """The checked argument, and its value on each axis."""
    if not isinstance(given, (tuple, list)):
        value = check(name, given)
        return value, [value] * rank
    if len(given) != rank:
        raise ValueError(f"{name} must be one value, or one for each of {rank} axes, got {describe(given)}")
    values = [check(name, value) for value in given]
    return tuple(values), values
