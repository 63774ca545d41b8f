"""Reads a kernel's metadata back as runs of keys, so that it can be compared with a mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import ceil_div
from .ragged import Ragged
from .sequences import joined_ranges
from .slices import Slices


class Runs(NamedTuple):
    """Half-open runs of flattened keys, each with its flattened row."""

    rows: Tensor
    start: Tensor
    end: Tensor


def runs_of_slices(name: str, slices: Slices) -> Runs:
    (q_start, q_end), (k_start, k_end) = (
        torch.as_tensor(each).long().reshape(-1, 2).T for each in slices[:2]
    )
    types = torch.as_tensor(slices.types).long()
    if (
        not len(q_start) == len(k_start) == len(types)
        or ((types < 0) | (types > 3) | (q_end < q_start)).any()
    ):
        raise ValueError(f"{name} must have two ascending ranges and a type from 0 to 3 for each slice")
    rows, own = joined_ranges(q_start, q_end - q_start), torch.repeat_interleave(q_end - q_start)
    start = k_start[own] + types[own] // 2 * (rows - q_start[own])
    return Runs(rows, start, k_end[own] - types[own] % 2 * (q_end[own] - 1 - rows))


def runs_of_ragged(name: str, ragged: Ragged) -> Runs:
    of_rows, of_keys = (
        torch.as_tensor(ragged.cu_seqlens_q).long(),
        torch.as_tensor(ragged.cu_seqlens_k).long(),
    )
    sides = (of_rows, ragged.rows, ragged.max_seqlen_q), (of_keys, ragged.columns, ragged.max_seqlen_k)
    for ends, listed, longest in sides:
        if (
            ends.dim() != 1
            or ends.shape != of_rows.shape
            or not len(ends)
            or ends[0] != 0
            or (ends.diff() < 0).any()
        ):
            raise ValueError(f"{name} must have as many boundaries of keys as of queries, ascending from 0")
        if listed is not None and len(listed) != ends[-1]:
            raise AssertionError(
                f"{name} lists {len(listed)} tokens, and its boundaries end at {int(ends[-1])}"
            )
        if (ends.diff() > longest).any():
            raise AssertionError(
                f"{name} has a sequence of {int(ends.diff().max())} tokens, past its maximum"
            )
    own, (left, right) = torch.repeat_interleave(of_rows.diff()), ragged.window_size
    rows, start, end = torch.arange(len(own), device=own.device), of_keys[own], of_keys[own + 1]
    diagonal = end - (of_rows[own + 1] - rows)
    start = start if left is None or left < 0 else torch.maximum(start, diagonal - left)
    end = end if right is None or right < 0 else torch.minimum(end, diagonal + right + 1)
    rows = rows if ragged.rows is None else torch.as_tensor(ragged.rows).long()
    rows, start, end = (each[start < end] for each in (rows, start, end))
    if ragged.columns is None or not len(rows):
        return Runs(rows, start, end)
    # A range of the listed keys is a run for each stretch of neighbouring columns that it meets.
    columns = torch.as_tensor(ragged.columns).long()
    edges = F.pad(columns.diff() != 1, (1, 1), value=True).nonzero()[:, 0]
    first, last = (torch.searchsorted(edges, each, right=True) - 1 for each in (start, end - 1))
    stretch, own = joined_ranges(first, last - first + 1), torch.repeat_interleave(last - first + 1)
    start, end = torch.maximum(start[own], edges[stretch]), torch.minimum(end[own], edges[stretch + 1])
    return Runs(rows[own], columns[start], columns[end - 1] + 1)


def by_row(name: str, runs: Runs, batch: int, q_len: int, kv_len: int) -> tuple[Tensor, Tensor]:
    """The runs' starts and ends as `[B, Q, R]` columns. B grows to hold every row."""
    rows, start, end = (each[runs.start < runs.end] for each in runs)
    order = start.argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]
    rows, start, end = rows[order], start[order], end[order]
    first_key = rows // max(q_len, 1) * kv_len
    if (outside := (rows < 0) | (start < first_key) | (end > first_key + kv_len) | (q_len == 0)).any():
        raise AssertionError(
            f"{name} shows flattened row {int(rows[outside][0])} keys outside its own sample"
        )
    if (twice := (rows[1:] == rows[:-1]) & (start[1:] < end[:-1])).any():
        raise AssertionError(f"{name} shows flattened row {int(rows[1:][twice][0])} some key twice")
    slots = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    batch, most = (
        (max(batch, ceil_div(int(rows[-1]) + 1, q_len)), int(slots.max()) + 1) if len(rows) else (batch, 1)
    )
    bounds = rows.new_zeros(2, batch * q_len, most)
    bounds[:, rows, slots] = torch.stack([start, end]) - first_key
    return bounds[0].view(batch, q_len, most), bounds[1].view(batch, q_len, most)
