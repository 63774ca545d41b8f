"""Patterns that keep tokens with their own kind."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import native
from .._core.checks import MAX_LENGTH, integer
from .._core.geometry import Geometry, as_rows
from .._core.operands import Operand, Requirement, Role, TensorLike, operand, per_token
from .._core.pattern import Pattern, check_rows
from .._core.primitives import Band, Lowered, SameGroup, SameSegment, at_index, at_position
from .._core.rules import Rule, count_at_most, equal, only_for, read
from .._core.tracing import ATEN_ONLY, is_capturing
from .._mask import Mask


def check_boundaries(name: str, cu_seqlens: Tensor) -> Iterator[Requirement]:
    boundaries = cu_seqlens.long()
    yield Requirement(boundaries[:1] != 0, cu_seqlens, f"{name} must start at 0")
    yield Requirement(boundaries < boundaries.cummax(0).values, cu_seqlens, f"{name} must be sorted")


def check_lengths(name: str, lengths: Tensor) -> Iterator[Requirement]:
    signed = lengths.long()
    yield Requirement(
        (signed < 0) | (signed > MAX_LENGTH), lengths, f"{name} must each be from 0 to {MAX_LENGTH}"
    )


_QUERY_IDS = Role("query_ids", (1, 2), "[Q] or [B, Q]", 2)
_LENGTHS = Role("lengths", (1, 2), "[n] or [B, n]", 2, check_lengths)
_DOCUMENT_IDS, _GROUP_IDS, _POSITION_IDS = per_token("ids", None), per_token("ids"), per_token("position_ids")
_CU_SEQLENS = Role("cu_seqlens", (1,), "1-D", 2, check_boundaries)


def documents(
    ids: TensorLike | None = None,
    *,
    position_ids: TensorLike | None = None,
    cu_seqlens: TensorLike | None = None,
    lengths: TensorLike | None = None,
    query_ids: TensorLike | None = None,
    seq_len: int | None = None,
) -> Mask:
    """A query sees the keys of its own document, in both directions.

    Give exactly one of `ids`, `position_ids`, `cu_seqlens` and `lengths`. Tokens after the last document see
    nothing and are unseen.

    Args:
        ids: Each token's document, `[N]` or `[B, N]`. Ids may be any integers, in any order, and may recur.
        position_ids: `[N]` or `[B, N]`. A document starts wherever a position is not the previous one plus 1,
            so multimodal positions, and those that skip padding, do not belong here.
        cu_seqlens: The sorted boundaries `[0, ..., total]`, which every sample shares.
        lengths: The documents' lengths, `[n]` or `[B, n]`. Zeros are fine.
        query_ids: For cross-attention, beside `ids`: each row's document, `[Q]` or `[B, Q]`.
        seq_len: Beside `cu_seqlens`, it says that they run over a flattened `[B, seq_len]` batch, as
            FlashAttention's do. Unless the output knows B, finding it syncs a GPU.

    Returns:
        A Mask.

    Raises:
        TypeError: The arguments do not go together, or one does not hold integers.
        ValueError: A rank is wrong. An output raises it too for unsorted boundaries or a negative length.

    >>> print((causal() & documents(position_ids=[0, 1, 0, 1])).draw(4))
    ■···
    ■■··
    ··■·
    ··■■
    """
    if (ids is not None) + (position_ids is not None) + (cu_seqlens is not None) + (lengths is not None) != 1:
        raise TypeError("documents takes exactly one of ids, position_ids, cu_seqlens and lengths")
    if (query_ids is not None and ids is None) or (seq_len is not None and cu_seqlens is None):
        raise TypeError("documents takes query_ids only with ids, and seq_len only with cu_seqlens")
    if ids is not None:
        return Mask(DocumentIds(ids) if query_ids is None else CrossDocuments(ids, query_ids=query_ids))
    if position_ids is not None:
        return Mask(DocumentPositions(position_ids=position_ids))
    if lengths is not None:
        return Mask(DocumentLengths(lengths=lengths))
    if seq_len is not None:
        return Mask(FlattenedBoundaries(cu_seqlens=cu_seqlens, seq_len=seq_len))
    return Mask(DocumentBoundaries(cu_seqlens=cu_seqlens))


def _define_by_ids(ids: Tensor, geometry: Geometry) -> Rule:
    (of_query, has_query), (of_key, has_key) = (read(ids, places) for places in geometry.positions())
    return only_for(equal(of_query, of_key), has_query, has_key)


def _define_by_boundaries(boundaries: Tensor, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
    """The rule that both tokens lie between the same two of the boundaries, `[1 or B, n]`."""

    def passed(places: Tensor) -> Tensor:
        if geometry.mode is ATEN_ONLY:  # ONNX has no searchsorted
            return (places[..., None] >= boundaries[:, None]).sum(-1)
        return count_at_most(boundaries, places)

    of_query, of_key = passed(q), passed(k)
    return only_for(equal(of_query, of_key), of_query > 0, of_key < boundaries.shape[1])


def _lower_by_ids(ids: Tensor, holds_run_starts: bool = False) -> Lowered:
    source = at_position(ids, holds_run_starts)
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


class CrossDocuments(Pattern):
    name = "documents"
    has_sizes = has_query_ids = True

    def __init__(self, ids: object, *, query_ids: object) -> None:
        self.ids, self.query_ids = operand(_DOCUMENT_IDS, ids), operand(_QUERY_IDS, query_ids)
        self.operands = (self.ids, self.query_ids)

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        check_rows("query_ids", self.query_ids.tensor.shape[-1], geometry)
        return 1, 1

    def define(self, geometry: Geometry) -> Rule:
        of_key, has_key = read(self.ids.tensor, geometry.columns.positions(geometry.device))
        same = equal(as_rows(self.query_ids.tensor).long(), of_key)
        return lambda cells: same(cells) & cells.key(has_key)

    def lower(self, geometry: Geometry) -> Lowered:
        return Band(at_index(self.query_ids.tensor), at_position(self.ids.tensor), 0, 0)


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
        if not geometry.has_kernels:
            return _lower_by_ids(self._ids())
        return _lower_by_ids(native.run_starts(as_rows(self.position_ids.tensor)), holds_run_starts=True)


class DocumentBoundaries(Pattern):
    name = "documents"
    has_sizes = True

    def __init__(self, *, cu_seqlens: object) -> None:
        self.cu_seqlens = operand(_CU_SEQLENS, cu_seqlens)
        self.operands = (self.cu_seqlens,)
        if self.cu_seqlens.tensor.shape[0] == 0:
            raise ValueError("cu_seqlens must be [0, ..., total], got no entries")

    def warning(self, geometry: Geometry, batch: int | None) -> str:
        boundaries, keys = self.cu_seqlens.tensor, geometry.columns.length
        if not (boundaries.is_cpu and geometry.is_unplaced() and keys):
            return ""
        samples, rest = divmod(int(boundaries[-1]), keys)
        # A BlockMask is never told its batch, so there a square mask must do as a sign.
        if rest or samples < 2 or (geometry.rows.length != keys if batch is None else samples != batch):
            return ""
        return (
            f"cu_seqlens ends at {samples} x {keys}, so it seems to run over a flattened batch, and every "
            f"sample would get the first one's documents. documents(cu_seqlens=..., seq_len={keys}) was "
            f"probably meant. For the first {keys} tokens of one sequence, give q_offset or batch_size=1"
        )

    def define(self, geometry: Geometry) -> Rule:
        return _define_by_boundaries(self.cu_seqlens.tensor.long()[None], *geometry.positions(), geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        return SameSegment(self.cu_seqlens.tensor)


class FlattenedBoundaries(DocumentBoundaries):
    def __init__(self, *, cu_seqlens: object, seq_len: int) -> None:
        super().__init__(cu_seqlens=cu_seqlens)
        self.seq_len = integer("seq_len", seq_len, 1, MAX_LENGTH)

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        boundaries = self.cu_seqlens.tensor
        if batch is not None and not (geometry.has_values() and boundaries.is_cpu):
            return batch, 1
        if not geometry.has_values() or is_capturing(boundaries.device):
            raise ValueError(
                "documents(seq_len=) finds its batch in the values of cu_seqlens, which traced or "
                "captured code cannot read. Pass batch_size, or use documents(lengths=) with lengths [B, n]"
            )
        total = int(boundaries[-1])
        if total % self.seq_len or not 0 <= total // self.seq_len <= MAX_LENGTH:
            raise ValueError(f"cu_seqlens must end at a batch times seq_len={self.seq_len}, got {total}")
        return total // self.seq_len, 1

    def warning(self, geometry: Geometry, batch: int | None) -> str:
        return ""

    def with_explicit_samples(self) -> Pattern:
        ends = self.cu_seqlens.tensor.long()
        starts = torch.arange(0, max(int(ends[-1]), 1), self.seq_len, device=ends.device)[:, None]
        lengths = (ends - starts).clamp(0, self.seq_len).diff()
        return DocumentLengths(lengths=Operand(_LENGTHS, lengths, self.cu_seqlens.portable))

    def _starts(self, geometry: Geometry) -> Tensor:
        """Each sample's first token, `[B, 1]`. Boundaries of one sample go with any batch."""
        starts = torch.arange(geometry.batch, device=geometry.device)[:, None] * self.seq_len
        return starts * (self.cu_seqlens.tensor[-1:].long() != self.seq_len)

    def define(self, geometry: Geometry) -> Rule:
        (q, k), starts = geometry.positions(), self._starts(geometry)
        has_q, has_k = ((places >= 0) & (places < self.seq_len) for places in (q, k))
        same = _define_by_boundaries(self.cu_seqlens.tensor.long()[None], q + starts, k + starts, geometry)
        return only_for(same, has_q, has_k)

    def lower(self, geometry: Geometry) -> Lowered:
        return SameSegment((self.cu_seqlens.tensor.long() - self._starts(geometry)).clamp(0, self.seq_len))


class DocumentLengths(Pattern):
    name = "documents"

    def __init__(self, *, lengths: object) -> None:
        self.lengths = operand(_LENGTHS, lengths)
        self.operands = (self.lengths,)

    def _boundaries(self) -> Tensor:
        return F.pad(as_rows(self.lengths.tensor).long(), (1, 0)).cumsum(-1)

    def define(self, geometry: Geometry) -> Rule:
        return _define_by_boundaries(self._boundaries(), *geometry.positions(), geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        return SameSegment(self._boundaries())


def groups(ids: TensorLike) -> Mask:
    """The tokens of a group, such as one image, see each other: `ids[b, q] == ids[b, k] >= 0`.

    Args:
        ids: Each token's group, `[N]` or `[B, N]`, with -1 for text. Each image needs an id of its own, so
            `token_type_ids` will not do.

    Returns:
        A Mask.

    Raises:
        TypeError: `ids` does not hold integers.
        ValueError: Its rank is wrong.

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
