"""A mask as the slices of MagiAttention: rectangles whose left and right edges may be diagonal."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core.checks import MAX_LENGTH
from .intervals import to_intervals


class Slices(NamedTuple):
    """Slices of the flattened batch, as int32. No two share a cell."""

    q_ranges: Tensor
    """`[n, 2]`, half-open, as `k_ranges` is."""
    k_ranges: Tensor
    types: Tensor
    """`[n]`: 0 is full, 1 causal from the bottom right, 2 inverse causal from the top left, and 3 both."""


def to_slices(request: Request, batch: int) -> Slices:
    """Joins each run of keys to the same run of the next row, while both ends move as they did before."""
    _, heads, q_len, kv_len = request.geometry.shape()
    if heads != 1:
        raise ValueError(
            f"to_slices needs one mask for all heads, got {heads} heads. Use select(heads=) on each"
        )
    if batch * max(q_len, kv_len) > MAX_LENGTH:
        raise ValueError(
            f"int32 slices allow at most {MAX_LENGTH} tokens, got {batch} x {max(q_len, kv_len)}"
        )
    if not request.geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_slices reads tensor values, so it cannot be traced or captured. Call it outside"
        )
    firsts = torch.arange(batch, device=request.geometry.device)[:, None, None] * kv_len
    start, end = ((each[:, 0] + firsts).flatten(0, 1).T for each in to_intervals(request))
    rows = torch.arange(batch * q_len, device=start.device).expand_as(start)
    # Each row's first runs come first, and then its second ones.
    rows, start, end = (each[start < end] for each in (rows, start, end))
    next_row, rise, growth = (
        F.pad(each.diff(), (0, 1), value=-1)[: len(rows)] for each in (rows, start, end)
    )
    can_join = (next_row == 1) & (rise >= 0) & (rise <= 1) & (growth >= 0) & (growth <= 1)
    types = torch.where(can_join, 2 * rise + growth, -1)
    # A run at which the edges turn cannot be in both slices. Of several in a row, every second one can.
    earlier, places = F.pad(types, (1, 0), value=-1)[:-1], torch.arange(len(rows), device=rows.device)
    turns = can_join & (earlier >= 0) & (types != earlier)
    joins = can_join & ((places - (places * ~turns).cummax(0).values) % 2 == 0)
    first, last = (~F.pad(joins, (1, 0))[:-1]).nonzero()[:, 0], (~joins).nonzero()[:, 0]
    order = rows[first].argsort(stable=True)
    first, last = first[order], last[order]
    return Slices(
        torch.stack([rows[first], rows[last] + 1], 1).int(),
        torch.stack([start[first], end[last]], 1).int(),
        torch.where(joins[first], types[first], 0).int(),
    )
