"""Metadata for variable-length attention kernels."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.binding import Device, GeometryArgs, bind, check_values
from .._backends.request import Request
from .._core import checks
from .._core.checks import MAX_LENGTH
from .._core.expression import factors, leaves
from .._core.geometry import as_column, as_rows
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
    args = GeometryArgs(checks.length("seq_len", seq_len), device=device, backend="python")
    request = bind(formula, args, batch_size=batch_size)
    if not request.geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_varlen reads tensor values, so it cannot be traced or captured. Call it outside"
        )
    for held in request.operands():
        if not held.tensor.is_cpu:
            check_values(held, always=True)
    batch = request.geometry.batch if batch_size is None else checks.length("batch_size", batch_size)
    request.fit_batch(batch, "batch_size")
    varlen = varlen_of(request, batch)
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


def varlen_of(request: Request, batch: int) -> Varlen:
    """The metadata of a square request without offsets. What it cannot express exactly is a ValueError."""
    seq_len, device, terms = (
        request.geometry.rows.length,
        request.geometry.device,
        varlen_terms(request.lowered()),
    )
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

    places = torch.arange(seq_len, device=device)
    real = torch.ones(batch, seq_len, dtype=torch.bool, device=device)
    labels = [torch.arange(batch, device=device)[:, None]]  # equal within a sequence
    labels += [as_rows(ids)[:, :seq_len].long() for ids in terms.document_ids]
    for flags in terms.key_flags:
        real &= as_rows(flags)[:, :seq_len] != 0
    for limits in terms.key_limits:
        real &= places < as_column(limits)
    for ends in terms.document_boundaries:
        labels.append(count_at_most(as_rows(ends).long(), places[None]))
        real &= labels[-1] < ends.shape[-1]
    if any((real & (flags == 0)).any() for flags in terms.query_flags):
        raise ValueError("to_varlen needs query_padding to hide only tokens that padding hides as keys too")
    indices = real.flatten().nonzero()[:, 0]
    token_labels = torch.stack([label.expand(batch, seq_len)[real] for label in labels], dim=1)
    starts = torch.ones_like(indices, dtype=torch.bool)
    starts[1:] = (token_labels[1:] != token_labels[:-1]).any(1)
    _refuse_recurring(token_labels[starts])
    boundaries = torch.cat([starts.nonzero()[:, 0], indices.new_full((1,), len(indices))])
    window = terms.window_size()
    for reach in window:
        _refuse_window_across_hole(reach, indices, boundaries, seq_len)
    longest = int(boundaries.diff().max()) if len(indices) else 0
    return Varlen(indices, boundaries.int(), longest, window)


def _refuse_recurring(sequence_labels: Tensor) -> None:
    if len(sequence_labels) < 2:
        return
    distinct, counts = sequence_labels.unique(dim=0, return_counts=True)
    if len(distinct) != len(sequence_labels):
        sample, *ids = distinct[counts.argmax()].tolist()
        raise ValueError(f"to_varlen needs contiguous documents, got ids {ids} that recur in sample {sample}")


def _refuse_window_across_hole(reach: int, indices: Tensor, boundaries: Tensor, seq_len: int) -> None:
    """Raises where a varlen window, which counts real tokens, reaches further than the mask's."""
    if reach <= 0:
        return
    last_of_sequence = (boundaries[1:] - 1).repeat_interleave(boundaries.diff())
    farthest = torch.minimum(torch.arange(len(indices), device=indices.device) + reach, last_of_sequence)
    too_far = indices[indices[farthest] - indices > reach]
    if len(too_far):
        sample, position = divmod(int(too_far[0]), seq_len)
        raise ValueError(
            f"to_varlen cannot keep a window across a padding hole, got one after position {position} of "
            f"sample {sample}. Use to_block_mask or pymask.attention"
        )
