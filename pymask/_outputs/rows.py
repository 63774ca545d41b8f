"""What each row sees, as a count or as intervals. Neither builds the dense mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._core.checks import output_size
from .._core.tracing import statically_known_true


class Intervals(NamedTuple):
    """Each row's runs of seen columns, as int32 `[B, H, Q, R]`.

    Runs are half-open, ascending and never touch. A row with fewer than R is filled up with `(K, K)`.
    """

    start: Tensor
    end: Tensor


def count(request: Request) -> Tensor:
    batch, heads, rows, columns = request.geometry.shape()
    output_size(batch, heads, rows, 1)
    if statically_known_true(batch * heads * rows * columns == 0):
        return torch.zeros(batch, heads, rows, dtype=torch.int64, device=request.geometry.device)
    return request.backend.row_runs(request.with_numbered_documents(), 0)[0]


def to_intervals(request: Request) -> Intervals:
    if not request.geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_intervals reads tensor values, so it cannot be traced or captured. Call it outside"
        )
    batch, heads, rows, columns = request.geometry.shape()
    output_size(batch, heads, rows, 1)
    if batch * heads * rows * columns == 0:
        starts = torch.full(
            (batch, heads, rows, 1), columns, dtype=torch.int32, device=request.geometry.device
        )
        return Intervals(starts, starts.clone())
    request = request.with_numbered_documents()
    _, runs, starts, ends = request.backend.row_runs(request, 1)
    most = int(runs.max())
    if most > 1:
        output_size(batch, heads, rows, most)
        _, _, starts, ends = request.backend.row_runs(request, most)
    return Intervals(starts.contiguous(), ends.contiguous())
