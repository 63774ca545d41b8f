"""Patterns that keep tokens with their own kind."""

import torch
from torch import Tensor

from .._core.geometry import Geometry
from .._core.operands import Role, TensorLike, operand, per_token, refuse_any
from .._core.pattern import Pattern
from .._core.primitives import Band, Lowered, SameGroup, SameSegment, at_position
from .._core.rules import Rule, equal, only_for, read
from .._core.tracing import PORTABLE
from .._mask import Mask


def _check_boundaries(name: str, cu_seqlens: Tensor) -> None:
    boundaries = cu_seqlens.long()
    refuse_any(boundaries[:1] != 0, cu_seqlens, f"{name} must start at 0")
    refuse_any(boundaries < boundaries.cummax(0).values, cu_seqlens, f"{name} must be sorted")


_DOCUMENT_IDS, _GROUP_IDS, _POSITION_IDS = per_token("ids", None), per_token("ids"), per_token("position_ids")
_CU_SEQLENS = Role("cu_seqlens", (1,), "1-D", 2, _check_boundaries)


def documents(
    ids: TensorLike | None = None,
    *,
    position_ids: TensorLike | None = None,
    cu_seqlens: TensorLike | None = None,
) -> Mask:
    """`q` and `k` are in the same document.

    Give `ids`, which may recur; `position_ids`, where a document starts wherever a position is not
    the previous one plus 1; or `cu_seqlens`, the boundaries `[0, ..., total]`.

    >>> print((causal() & documents(position_ids=[0, 1, 0, 1])).draw(4))
    ■···
    ■■··
    ··■·
    ··■■
    """
    if (ids is not None) + (position_ids is not None) + (cu_seqlens is not None) != 1:
        raise TypeError("documents takes exactly one of ids, position_ids and cu_seqlens")
    if ids is not None:
        return Mask(DocumentIds(ids))
    if position_ids is not None:
        return Mask(DocumentPositions(position_ids=position_ids))
    return Mask(DocumentBoundaries(cu_seqlens=cu_seqlens))


def _define_by_ids(ids: Tensor, geometry: Geometry) -> Rule:
    (of_query, has_query), (of_key, has_key) = (read(ids, places) for places in geometry.positions())
    return only_for(equal(of_query, of_key), has_query, has_key)


def _lower_by_ids(ids: Tensor) -> Lowered:
    source = at_position(ids)
    return Band(source, source, 0, 0)


class DocumentIds(Pattern):
    name = "documents"

    def __init__(self, ids: object) -> None:
        self.ids = operand(_DOCUMENT_IDS, ids)
        self.operands = (self.ids,)

    def define(self, geometry: Geometry) -> Rule:
        return _define_by_ids(self.ids.tensor, geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        return _lower_by_ids(self.ids.tensor)


class DocumentPositions(Pattern):
    name = "documents"

    def __init__(self, *, position_ids: object) -> None:
        self.position_ids = operand(_POSITION_IDS, position_ids)
        self.operands = (self.position_ids,)

    def _ids(self) -> Tensor:
        """Numbers the runs in which each position is the previous one plus 1."""
        current = self.position_ids.tensor.long()
        previous = torch.cat([current[..., :1], current], dim=-1)[..., :-1]
        return ((current - previous != 1) | (current < previous)).cumsum(-1)

    def define(self, geometry: Geometry) -> Rule:
        return _define_by_ids(self._ids(), geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        return _lower_by_ids(self._ids())


class DocumentBoundaries(Pattern):
    name = "documents"

    def __init__(self, *, cu_seqlens: object) -> None:
        self.cu_seqlens = operand(_CU_SEQLENS, cu_seqlens)
        self.operands = (self.cu_seqlens,)
        if self.cu_seqlens.tensor.shape[0] == 0:
            raise ValueError("cu_seqlens must be [0, ..., total], got no entries")

    def define(self, geometry: Geometry) -> Rule:
        boundaries = self.cu_seqlens.tensor.long().contiguous()

        def passed(places: Tensor) -> Tensor:
            if geometry.mode is PORTABLE:  # ONNX has no searchsorted
                return (places[..., None] >= boundaries).sum(-1)
            return torch.searchsorted(boundaries, places, right=True)

        of_query, of_key = map(passed, geometry.positions())
        return only_for(equal(of_query, of_key), of_query > 0, of_key < boundaries.shape[0])

    def lower(self, geometry: Geometry) -> Lowered:
        return SameSegment(self.cu_seqlens.tensor)


def groups(ids: TensorLike) -> Mask:
    """`ids[b, q] == ids[b, k] >= 0`, such as the tokens of one image. Text is -1.

    >>> print((causal() | groups([-1, 0, 0, -1])).draw(4))
    ■···
    ■■■·
    ■■■·
    ■■■■
    """
    return Mask(Groups(ids))


class Groups(Pattern):
    name = "groups"

    def __init__(self, ids: object) -> None:
        self.ids = operand(_GROUP_IDS, ids)
        self.operands = (self.ids,)

    def define(self, geometry: Geometry) -> Rule:
        (group, has_query), (of_key, has_key) = (
            read(self.ids.tensor, places) for places in geometry.positions()
        )
        return only_for(equal(group, of_key), has_query & (group >= 0), has_key)

    def lower(self, geometry: Geometry) -> Lowered:
        source = at_position(self.ids.tensor)
        return SameGroup(source, source)
