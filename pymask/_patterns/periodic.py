"""Patterns that repeat along the sequence."""

from torch import Tensor

from .._core.checks import INT64_MAX, integer
from .._core.geometry import Geometry
from .._core.pattern import PositionPattern
from .._core.primitives import Lowered, SameChunk, SameResidue, Source, UpToChunk
from .._core.rules import Rule, at_most, equal
from .._mask import Mask


def chunked(size: int) -> Mask:
    """`q // size == k // size`.

    >>> print(chunked(2).draw(4))
    ■■··
    ■■··
    ··■■
    ··■■
    """
    return Mask(Chunked(size))


class Chunked(PositionPattern):
    name = "chunked"

    def __init__(self, size: int) -> None:
        self.size = integer("size", size, 1, INT64_MAX)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return equal(q // self.size, k // self.size)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return SameChunk(at, at, self.size)


def block_causal(size: int) -> Mask:
    """`k // size <= q // size`.

    >>> print(block_causal(2).draw(4))
    ■■··
    ■■··
    ■■■■
    ■■■■
    """
    return Mask(BlockCausal(size))


class BlockCausal(PositionPattern):
    name = "block_causal"

    def __init__(self, size: int) -> None:
        self.size = integer("size", size, 1, INT64_MAX)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return at_most(q // self.size, k // self.size)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return UpToChunk(at, at, self.size)


def dilated(step: int) -> Mask:
    """`(q - k) % step == 0`.

    >>> print(dilated(2).draw(3))
    ■·■
    ·■·
    ■·■
    """
    return Mask(Dilated(step))


class Dilated(PositionPattern):
    name = "dilated"

    def __init__(self, step: int) -> None:
        self.step = integer("step", step, 1, INT64_MAX)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return equal(q % self.step, k % self.step)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return SameResidue(at, at, self.step)
