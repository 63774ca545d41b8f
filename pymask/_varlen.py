"""Metadata for variable-length attention kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _checks
from ._checks import MAX_LENGTH
from ._definitions import document_ids, segment_ids
from ._dense import write
from ._formula import Formula, Leaf, Pair, expression
from ._request import Device, check_values, fit_batch, resolve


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
    seq_len = _checks.length("seq_len", seq_len)
    request = resolve(formula, seq_len, None, None, None, 0, device, "python")
    if not request.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_varlen reads tensor values, so it cannot be traced or captured. Call it outside"
        )
    for held in formula.operands:
        if not held.tensor.is_cpu:
            check_values(held, always=True)
    batch = request.batch if batch_size is None else _checks.length("batch_size", batch_size)
    fit_batch(request, batch, "batch_size")
    if batch * seq_len > MAX_LENGTH:
        raise ValueError(f"int32 boundaries allow at most {MAX_LENGTH} tokens, got {batch} x {seq_len}")

    places = torch.arange(seq_len, device=request.device)
    real = torch.ones(batch, seq_len, dtype=torch.bool, device=request.device)
    labels = [torch.arange(batch, device=request.device)[:, None]]  # equal within a sequence
    lefts, rights = [], []
    for leaf in _factors(request.formula):
        given = leaf.arguments
        if leaf.kind == "padding":
            keys = resolve(leaf, 1, seq_len, None, None, 0, request.device, "python", trusted=True)
            real &= write(keys, keys.batch, torch.bool, 0.0)[:, 0, 0]
        elif "cu_seqlens" in given:
            ids, inside = segment_ids(given["cu_seqlens"].tensor, places)
            real &= inside
            labels.append(ids)
        elif "position_ids" in given:
            labels.append(document_ids(given["position_ids"].tensor)[..., :seq_len])
        elif "ids" in given:
            labels.append(given["ids"].tensor[..., :seq_len].long())
        elif leaf.kind != "full":
            lefts.append(given["size"] - 1 if "size" in given else given.get("left"))
            rights.append(given.get("right", 0))

    indices = real.flatten().nonzero()[:, 0]
    token_labels = torch.stack([label.expand(batch, seq_len)[real] for label in labels], dim=1)
    starts = torch.ones_like(indices, dtype=torch.bool)
    starts[1:] = (token_labels[1:] != token_labels[:-1]).any(1)
    _refuse_recurring(token_labels[starts])
    boundaries = torch.cat([starts.nonzero()[:, 0], indices.new_full((1,), len(indices))])
    window = _tightest(lefts), _tightest(rights)
    for reach in window:
        _refuse_window_across_hole(reach, indices, boundaries, seq_len)
    longest = int(boundaries.diff().max()) if len(indices) else 0
    return Varlen(indices, boundaries.int(), longest, window)


def _factors(formula: Formula) -> list[Leaf]:
    if isinstance(formula, Pair) and formula.is_and:
        return _factors(formula.left) + _factors(formula.right)
    if (
        isinstance(formula, Leaf)
        and formula.kind in ("full", "padding", "documents", "causal", "sliding_window", "window")
        and formula.at is None
        and not formula.arguments.get("sinks")
    ):
        return [formula]
    raise ValueError(
        "to_varlen needs an & of padding, documents, causal and windows, without sinks or .at; "
        f"got {expression(formula)}. Use to_block_mask or pymask.attention"
    )


def _tightest(bounds: list[int | None]) -> int:
    # Kernels take an int32, and a wider window hides nothing.
    return min((bound for bound in bounds if bound is not None and bound <= MAX_LENGTH), default=-1)


def _refuse_recurring(sequence_labels: Tensor) -> None:
    if len(sequence_labels) < 2:
        return
    distinct, counts = sequence_labels.unique(dim=0, return_counts=True)
    if len(distinct) != len(sequence_labels):
        sample, *ids = distinct[counts.argmax()].tolist()
        raise ValueError(f"to_varlen needs contiguous documents, got ids {ids} that recur in sample {sample}")


def _refuse_window_across_hole(reach: int, indices: Tensor, boundaries: Tensor, seq_len: int) -> None:
    """A varlen window counts real tokens, where the mask's counts positions."""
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
