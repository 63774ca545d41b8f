"""Patterns that repeat along the sequence."""

from torch import Tensor

from .._core.checks import INT64_MAX, integer
from .._core.geometry import Geometry
from .._core.pattern import PositionPattern
from .._core.primitives import Lowered, SameChunk, SameResidue, Source, UpToChunk
from .._core.rules import Rule, at_most, equal
from .._mask import Mask


def chunked(size: int) -> Mask:
    """A query sees its own chunk, in both directions: `q // size == k // size`.

    Args:
        size: The tokens in a chunk.

    Returns:
        A Mask.

    Raises:
        TypeError: `size` is not an int.
        ValueError: It is less than 1.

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
        self.cache_key = (self.name, self.size)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return equal(q // self.size, k // self.size)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return SameChunk(at, at, self.size)


def block_causal(size: int) -> Mask:
    """A query sees all of its own block, and every earlier one: `k // size <= q // size`.

    Args:
        size: The tokens in a block, such as a frame of video.

    Returns:
        A Mask.

    Raises:
        TypeError: `size` is not an int.
        ValueError: It is less than 1.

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
        self.cache_key = (self.name, self.size)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return at_most(q // self.size, k // self.size)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return UpToChunk(at, at, self.size)


def dilated(step: int) -> Mask:
    """A query sees every `step`th key, in both directions: `(q - k) % step == 0`.

    Args:
        step: The distance between seen keys.

    Returns:
        A Mask.

    Raises:
        TypeError: `step` is not an int.
        ValueError: It is less than 1.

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
        self.cache_key = (self.name, self.step)

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        return equal(q % self.step, k % self.step)

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return SameResidue(at, at, self.step)
