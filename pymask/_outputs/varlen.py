"""Metadata for variable-length attention kernels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.binding import Device, GeometryArgs, bind
from .._backends.request import Request
from .._core import checks
from .._core.checks import MAX_LENGTH
from .._core.expression import factors, leaves
from .._core.geometry import as_column, as_rows
from .._core.operands import Requirement
from .._core.pattern import Formula, text
from .._core.primitives import Band, KeyBelow, KeyFlag, Lowered, QueryFlag, SameSegment
from .._core.rules import count_at_most
from .._core.warnings import warn_at_caller


class Varlen(NamedTuple):
    """What FlashAttention's and torch's varlen kernels need."""

    indices: Tensor
    """The real tokens, as int64 indices into the flattened `[B * L]`."""
    cu_seqlens: Tensor
    """The int32 boundaries of the sequences among those tokens."""
    max_seqlen: int
    window_size: tuple[int, int]
    """`(left, right)`, where -1 is unbounded. Causal is `(-1, 0)`."""


def to_varlen(formula: Formula, seq_len: int, batch_size: int | None, device: Device) -> Varlen:
    args = GeometryArgs(checks.length("seq_len", seq_len), device=device)
    request = bind(formula, args, batch_size=batch_size)
    if not request.geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_varlen reads tensor values, so it cannot be traced or captured. Call it outside"
        )
    requirements = [
        requirement
        for held in request.operands()
        if held.role.check_values is not None and not held.tensor.is_cpu  # `bind` has checked the others
        for requirement in held.role.check_values(held.role.name, held.tensor)
    ]
    batch = request.geometry.batch if batch_size is None else checks.length("batch_size", batch_size)
    request.fit_batch(batch, "batch_size")
    varlen = varlen_of(request, batch, requirements)
    _warn_of_mistakes(request, None if batch == 1 and batch_size is None else batch)
    return varlen


def _warn_of_mistakes(request: Request, batch: int | None) -> None:
    """Warns as `bind` would, whose advice names arguments that to_varlen does not have."""
    seq_len = request.geometry.rows.length
    for held in request.operands():
        if held.role.must_reach and (tokens := held.tensor.shape[-1]) > seq_len:
            warn_at_caller(
                f"{held.role.name} covers {tokens} tokens, so to_varlen({tokens}) was probably meant. "
                f"If only the first {seq_len} are meant, slice the tensor"
            )
    for pattern in leaves(request.formula):
        if warning := pattern.warning(request.geometry, batch):
            warn_at_caller(warning)


@dataclass
class VarlenTerms:
    """A lowered mask that is an `&` of what varlen kernels know, sorted by kind."""

    bands: list[Band] = field(default_factory=list)  # on positions
    document_ids: list[Tensor] = field(default_factory=list)  # each [N] or [B, N], as are the flags below
    document_boundaries: list[Tensor] = field(default_factory=list)  # each [n] or [B, n]
    key_flags: list[Tensor] = field(default_factory=list)
    key_limits: list[Tensor] = field(default_factory=list)  # each 0-dim or [B]
    query_flags: list[Tensor] = field(default_factory=list)

    def window_size(self) -> tuple[int, int]:
        """The tightest bound on each side. Kernels take an int32, and a wider window hides nothing."""
        left, right = (
            min((bound for bound in bounds if bound is not None and bound <= MAX_LENGTH), default=-1)
            for bounds in ([band.left for band in self.bands], [band.right for band in self.bands])
        )
        return left, right


def varlen_terms(lowered: Lowered) -> VarlenTerms | None:
    """Recognises a mask that a varlen kernel may serve. Its values decide whether one can."""
    terms = VarlenTerms()
    for test in factors(lowered):
        if isinstance(test, KeyFlag) and test.is_padding and test.key.tensor is not None:
            terms.key_flags.append(test.key.tensor)
        elif isinstance(test, KeyBelow) and test.is_padding:
            terms.key_limits.append(test.limits)
        elif isinstance(test, QueryFlag) and test.query.tensor is not None and test.query.tensor.dim() <= 2:
            terms.query_flags.append(test.query.tensor)
        elif isinstance(test, SameSegment):
            terms.document_boundaries.append(test.boundaries)
        elif isinstance(test, Band) and test.on_positions():
            terms.bands.append(test)
        elif isinstance(test, Band) and (ids := test.shared_ids()) is not None:
            terms.document_ids.append(ids)
        else:
            return None
    return terms


def varlen_of(request: Request, batch: int, requirements: Sequence[Requirement] = ()) -> Varlen:
    """The metadata of a square request without offsets. What it cannot express exactly is a ValueError.

    It syncs once, and that also settles `requirements`. Until then, tensors have room for every token.
    """
    seq_len, terms = request.geometry.rows.length, varlen_terms(request.lowered())
    if request.geometry.heads != 1:
        raise ValueError(
            f"to_varlen needs one mask for all heads, got {request.geometry.heads} heads. "
            "Use to_block_mask or pymask.attention"
        )
    if batch * seq_len > MAX_LENGTH:
        raise ValueError(f"int32 boundaries allow at most {MAX_LENGTH} tokens, got {batch} x {seq_len}")
    if terms is None:
        raise ValueError(
            "to_varlen needs an & of padding, documents, causal and windows, without sinks or .at; "
            f"got {text(request.formula)}. Use to_block_mask or pymask.attention"
        )
    real, labels = _label_tokens(request, terms, batch)
    slots, window = batch * seq_len, terms.window_size()
    tokens, indices = real.sum(), real.flatten().nonzero_static(size=slots, fill_value=0)[:, 0]
    is_token = torch.arange(slots, device=real.device) < tokens
    labels = labels.flatten()[indices]
    starts = is_token & (labels != F.pad(labels, (1, 0), value=-1)[:-1])
    boundaries = starts.nonzero_static(size=slots + 1, fill_value=slots)[:, 0].clamp(max=tokens)

    faults = []
    for flags in terms.query_flags:
        faults.append(_Fault((real & (flags == 0)).flatten()[indices] & is_token, _HIDDEN_QUERY))
    if terms.document_ids:
        sequences_by_label = torch.zeros_like(labels).index_add_(0, labels, starts.long())
        faults.append(_Fault(starts & (sequences_by_label[labels] > 1), _RECURRING))
    if terms.key_flags and max(window) > 0:
        # A varlen window counts real tokens, so across a hole it reaches further than the mask's.
        last_of_sequence = boundaries[starts.cumsum(0)] - 1
        for reach in {reach for reach in window if reach > 0}:
            farthest = torch.arange(reach, slots + reach, device=real.device).clamp(max=last_of_sequence)
            faults.append(_Fault(is_token & (indices[farthest] - indices > reach), _WINDOW_ACROSS_HOLE))

    longest = F.pad(boundaries.diff(), (0, 1)).max()
    wrong = [each.wrong.any() for each in requirements] + [fault.wrong.any() for fault in faults]
    count, sequences, max_seqlen, *failed = torch.stack([tokens, starts.sum(), longest, *wrong]).tolist()
    if any(failed):
        for requirement in requirements:
            requirement.enforce()
        fault = faults[failed.index(1) - len(requirements)]
        sample, position = divmod(int(indices[fault.wrong][0]), seq_len)
        raise ValueError(fault.text.format(sample=sample, position=position))
    return Varlen(indices[:count], boundaries[: sequences + 1].int(), max_seqlen, window)


class _Fault(NamedTuple):
    wrong: Tensor  # true for each real token that varlen would not serve exactly
    text: str


_HIDDEN_QUERY = (
    "to_varlen needs query_padding to hide only tokens that padding hides as keys too, "
    "got another at position {position} of sample {sample}"
)
_RECURRING = (
    "to_varlen needs contiguous documents, got ids that recur in sample {sample}, "
    "such as that at position {position}"
)
_WINDOW_ACROSS_HOLE = (
    "to_varlen cannot keep a window across a padding hole, got one after position {position} of "
    "sample {sample}. Use to_block_mask or pymask.attention"
)


def _label_tokens(request: Request, terms: VarlenTerms, batch: int) -> tuple[Tensor, Tensor]:
    """Which of the `[B, L]` tokens are real, and for each the flat index of its document's first token."""
    seq_len, device = request.geometry.rows.length, request.geometry.device
    places = torch.arange(seq_len, device=device)
    real = torch.ones(batch, seq_len, dtype=torch.bool, device=device)
    all_ids = [as_rows(ids)[:, :seq_len] for ids in terms.document_ids]
    for flags in terms.key_flags:
        real &= as_rows(flags)[:, :seq_len] != 0
    for limits in terms.key_limits:
        real &= places < as_column(limits)
    for ends in terms.document_boundaries:
        all_ids.append(count_at_most(as_rows(ends).long(), places[None]))
        real &= all_ids[-1] < ends.shape[-1]
    firsts = [request.backend.first_indices(ids) for ids in all_ids] or [torch.zeros_like(places)]
    first = functools.reduce(
        lambda one, other: request.backend.first_indices(one.long() * seq_len + other), firsts
    )
    return real, first + torch.arange(batch, device=device)[:, None] * seq_len
