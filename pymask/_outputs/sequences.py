"""Cuts a mask into the sequences of a varlen kernel.

The keys are sorted by document and position, so that each row sees one range of them. A sequence is then
some rows whose ranges follow the kernel's window, which is aligned to its bottom right.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core.checks import INT64_MAX
from .._core.opcodes import LISTED
from .._core.rules import count_at_most, earlier_by, later_by
from .varlen_terms import VarlenTerms, is_set, label_tokens


class Ranges(NamedTuple):
    """The flattened rows in that order, where those that see no key come last."""

    rows: Tensor  # their indices
    labels: Tensor
    low: Tensor  # the range of sorted keys that each sees
    high: Tensor
    own: Tensor  # the end of the sorted keys at or before its position
    has_keys: Tensor
    columns: Tensor  # the indices of the sorted keys


def ranges_of(request: Request, terms: VarlenTerms, has_row: Tensor, has_key: Tensor) -> Ranges:
    """Only shared prompts sync."""
    (batch, q_len), kv_len = has_row.shape, has_key.shape[1]
    of_rows, of_keys = label_tokens(request, terms.documents, batch).split([q_len, kv_len], 1)
    outside = batch * (q_len + kv_len)
    of_rows, of_keys = (
        torch.where(is_real & (labels >= 0), labels, outside).flatten()
        for labels, is_real in ((of_rows, has_row), (of_keys, has_key))
    )
    columns = torch.arange(batch * kv_len, device=has_key.device)
    if terms.shared is not None:
        of_rows, of_keys, columns = _with_prompts_repeated(request, terms, batch, of_rows, of_keys)
    rank, *bounds = (each.flatten() for each in _ranks(request, terms, batch))
    keys, order = (of_keys * (kv_len + 1) + rank[columns]).sort(stable=True)
    low, own, high = (of_rows * (kv_len + 1) + bound for bound in bounds)
    found = [torch.searchsorted(keys, each) for each in (low, high, own)]
    has_keys = (of_rows < outside) & (found[1] > found[0])
    rows = torch.where(has_keys, own, INT64_MAX).sort(stable=True).indices
    labels, low, high, own, has_keys = (each[rows] for each in (of_rows, *found, has_keys))
    return Ranges(rows, labels, low, high, own, has_keys, columns[order])


def _ranks(request: Request, terms: VarlenTerms, batch: int) -> list[Tensor]:
    """How many keys lie before each key, before each row's window, up to the row, and up to its end."""
    q, k = (places.expand(batch, -1) for places in request.geometry.positions())
    every = torch.full_like(q, k.shape[1])
    if not terms.has_band():
        return [torch.zeros_like(k), torch.zeros_like(q), every, every]
    ascending = k.sort().values if request.geometry.columns.placing == LISTED else k
    return [
        count_at_most(ascending, earlier_by(k, 1)),
        torch.zeros_like(q)
        if terms.left is None
        else count_at_most(ascending, earlier_by(earlier_by(q, terms.left), 1)),
        count_at_most(ascending, q),
        every if terms.right is None else count_at_most(ascending, later_by(q, terms.right)),
    ]


def _with_prompts_repeated(
    request: Request, terms: VarlenTerms, batch: int, of_rows: Tensor, of_keys: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Makes each answer a document, with its own copy of the prompt's keys. It gives labels and columns."""
    assert terms.shared is not None
    geometry, (flags, same_answer) = request.geometry, terms.shared
    lengths, outside = geometry.shape()[2:], len(of_rows) + len(of_keys)
    rows_answer, keys_answer = (
        each.flatten()
        for each in label_tokens(request, [*terms.documents, same_answer], batch).split(lengths, 1)
    )
    # A row of no answer still sees the prompt. A label's own index is free for it, past all of those.
    rows_answer = torch.where(rows_answer < 0, of_rows + outside + 1, rows_answer)
    is_shared = is_set(flags.key, geometry.columns, geometry.device).expand(batch, -1).flatten()
    prompts, shared = torch.where(is_shared, of_keys, outside).sort(stable=True)
    is_real = of_rows < outside
    answers, inverse = rows_answer[is_real].unique(return_inverse=True)
    documents = torch.empty_like(answers).scatter_(0, inverse, of_rows[is_real])
    first = torch.searchsorted(prompts, documents)
    sizes = torch.searchsorted(prompts, documents, right=True) - first
    answer = torch.searchsorted(answers, keys_answer.contiguous())
    is_asked = F.pad(answers, (0, 1), value=-2)[answer] == keys_answer
    own = (~is_shared & (of_keys < outside) & is_asked).nonzero()[:, 0]
    labels = torch.repeat_interleave(sizes)
    return (
        of_rows.masked_scatter(is_real, inverse),
        torch.cat([labels, answer[own]]),
        torch.cat([shared[joined_ranges(first, sizes)], own]),
    )


def joined_ranges(starts: Tensor, sizes: Tensor, total: int | None = None) -> Tensor:
    """The indices of each range in turn. Without their `total`, it syncs."""
    shifts = (starts - sizes.cumsum(0) + sizes).repeat_interleave(sizes, output_size=total)
    return shifts + torch.arange(len(shifts), device=shifts.device)


class Sequences(NamedTuple):
    """There is room for a sequence of each row, and the spare ones are empty."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    first_keys: Tensor  # where each one's keys start among the sorted keys
    count: Tensor  # type: ignore[assignment]
    is_wrong: Tensor  # for each sorted row, whether the kernel would show it other keys


def cut(ranges: Ranges, window: tuple[int, int], diagonal: Tensor, may_follow: Tensor) -> Sequences:
    """Joins each row to the one before where `may_follow`. A sequence's keys end at its last `diagonal`."""
    (left, right), has_keys = window, ranges.has_keys
    is_first = has_keys & ~(may_follow & (ranges.labels == before(ranges.labels)))
    numbers, places = is_first.cumsum(0), torch.arange(len(has_keys) + 1, device=has_keys.device)
    cu_seqlens_q = torch.searchsorted(numbers, places + 1).clamp(max=has_keys.sum())
    firsts, lasts = cu_seqlens_q[:-1], (cu_seqlens_q[1:] - 1).clamp(min=0)
    begins, ends = ranges.low[firsts.clamp(max=len(has_keys) - 1)], diagonal[lasts]
    widths = torch.where(cu_seqlens_q.diff() > 0, ends - begins, 0)

    own = (numbers - 1).clamp(min=0)
    begin, end = begins[own], ends[own]
    aligned = end - (lasts[own] - places[:-1])
    low = begin if left < 0 else torch.maximum(begin, aligned - 1 - left)
    high = end if right < 0 else torch.minimum(end, aligned + right)
    is_wrong = has_keys & ((low != ranges.low) | (high != ranges.high))
    return Sequences(cu_seqlens_q, F.pad(widths.cumsum(0), (1, 0)), begins, is_first.sum(), is_wrong)


def before(values: Tensor) -> Tensor:
    return F.pad(values, (1, 0), value=-1)[:-1]


def under_own_window(ranges: Ranges, terms: VarlenTerms) -> Sequences:
    """Sequences of neighbouring tokens, under the mask's own window."""
    may_follow = (
        ranges.own == before(ranges.own) + 1 if terms.has_band() else torch.ones_like(ranges.has_keys)
    )
    return cut(ranges, terms.window_size(), ranges.own, may_follow)
