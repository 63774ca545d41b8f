"""Recognises a mask that a varlen kernel may serve, and says which of its tokens belong together."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._backends.request import Request
from .._core import primitives as p
from .._core.checks import INT64_MAX, MAX_LENGTH
from .._core.expression import AnyOf, factors
from .._core.geometry import Axis, Geometry, as_column, as_rows
from .._core.primitives import Lowered, Source
from .._core.rules import count_at_most
from .._core.tracing import statically_known_true, sym_min

Documents = p.Band | p.SameChunk | p.SameSegment


@dataclass
class VarlenTerms:
    """A lowered mask that is an `&` of what varlen kernels know, sorted by kind."""

    left: int | None = None  # the tightest bound on each side, by position
    right: int | None = None
    documents: list[Documents] = field(default_factory=list)  # tests of equality, such as of chunks
    padding: list[p.KeyFlag | p.KeyBelow] = field(default_factory=list)
    query_padding: list[p.QueryFlag] = field(default_factory=list)
    has_empty_slots: bool = False
    # Keys that all of a document's answers see, and the test that keeps the others to their own answer.
    shared: tuple[p.KeyFlag, p.Band] | None = None

    def has_band(self) -> bool:
        return self.left is not None or self.right is not None

    def has_one_list_of_tokens(self) -> bool:
        """Whether each token is a query exactly where it is a key, once padding is dropped."""
        is_symmetric = all(
            isinstance(test, p.SameSegment)
            or (test.query.tensor is test.key.tensor and test.query.reads == test.key.reads)
            for test in self.documents
        )
        return is_symmetric and self.shared is None and all(test.is_padding for test in self.padding)

    def window_size(self) -> tuple[int, int]:
        return kernel_bound(self.left), kernel_bound(self.right)


def kernel_bound(bound: int | None) -> int:
    """Kernels take an int32, and a wider window hides nothing."""
    return -1 if bound is None or statically_known_true(bound > MAX_LENGTH) else bound


def varlen_terms(lowered: Lowered) -> VarlenTerms | None:
    terms = VarlenTerms()
    for test in factors(lowered):
        if isinstance(test, p.KeyFlag) or (isinstance(test, p.KeyBelow) and test.is_padding):
            terms.padding.append(test)
        elif isinstance(test, p.QueryFlag):
            terms.query_padding.append(test)
        elif (
            isinstance(test, p.KeyWithin)
            and test.key.is_position()
            and (test.low, test.high) == (0, INT64_MAX)
        ):
            terms.has_empty_slots = True
        elif isinstance(test, p.Band) and test.on_positions():
            terms.left, terms.right = _tighter(terms.left, test.left), _tighter(terms.right, test.right)
        elif isinstance(test, (p.SameChunk, p.SameSegment)) or (
            isinstance(test, p.Band) and _is_equality(test)
        ):
            terms.documents.append(test)
        elif isinstance(test, AnyOf) and len(test.parts) == 2 and terms.shared is None:
            flag, own = test.parts
            if not (isinstance(flag, p.KeyFlag) and isinstance(own, p.Band) and _is_equality(own)):
                return None
            terms.shared = flag, own
        else:
            return None
    return terms


def _is_equality(test: p.Band) -> bool:
    return test.left == 0 and test.right == 0


def _tighter(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else sym_min(one, other)


def _read(source: Source, axis: Axis, device: torch.device) -> tuple[Tensor, Tensor]:
    """The values along an axis, `[1 or B, N]`, and which are there. The mask has one head."""
    values, present = source.read(axis, device)
    values = values.flatten(0, -2)
    return values, torch.ones_like(values, dtype=torch.bool) if present is None else present


def is_set(source: Source, axis: Axis, device: torch.device) -> Tensor:
    assert source.tensor is not None
    return _read(Source(source.reads, source.tensor != 0), axis, device)[0] != 0


def real_tokens(terms: VarlenTerms, geometry: Geometry, batch: int) -> tuple[Tensor, Tensor]:
    """Which of the `[B, Q]` rows and `[B, K]` columns no padding hides."""
    rows, columns, device = geometry.rows, geometry.columns, geometry.device
    has_row, has_key = [
        torch.ones(batch, axis.length, dtype=torch.bool, device=device) for axis in (rows, columns)
    ]
    for flags in terms.query_padding:
        has_row = has_row & is_set(flags.query, rows, device)
    for test in terms.padding:
        if isinstance(test, p.KeyFlag):
            has_key = has_key & is_set(test.key, columns, device)
        else:
            has_key = has_key & (columns.positions(device) < as_column(test.limits))
    return has_row, has_key & (columns.positions(device) >= 0) if terms.has_empty_slots else has_key


def label_tokens(request: Request, tests: list[Documents], batch: int) -> Tensor:
    """Numbers the documents of the rows and then the columns, `[B, Q + K]`, with -1 outside all of them.

    A number is the flat index at which that document first occurs, so contiguous documents are in order.
    """
    geometry = request.geometry
    axes, device = (geometry.rows, geometry.columns), geometry.device
    length = axes[0].length + axes[1].length
    labels, is_inside = torch.zeros(1, length, dtype=torch.int64, device=device), None
    for test in tests:
        if isinstance(test, p.SameSegment):
            ends = as_rows(test.boundaries).long()
            passed = [count_at_most(ends, axis.positions(device)) for axis in axes]
            sides = [(each, (each > 0) & (each < ends.shape[1])) for each in passed]
        else:
            sides = [
                _read(source, axis, device) for source, axis in zip((test.query, test.key), axes, strict=True)
            ]
        values, present = [torch.cat([side[part].expand(batch, -1) for side in sides], 1) for part in (0, 1)]
        first = request.backend.first_indices(
            values // test.size if isinstance(test, p.SameChunk) else values
        )
        labels = (
            first if is_inside is None else request.backend.first_indices(labels * length + first)
        ).long()
        is_inside = present if is_inside is None else is_inside & present
    labels = labels + torch.arange(batch, device=device)[:, None] * length
    return labels if is_inside is None else torch.where(is_inside, labels, -1)
