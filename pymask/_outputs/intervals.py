"""The runs of keys that each row sees, without the dense mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._core.checks import MAX_CELLS, ceil_div, output_size
from .._core.geometry import Origin
from .._core.operands import require
from .._core.tracing import statically_known_true
from .dense import write


class Intervals(NamedTuple):
    """Each row's runs of seen columns, as int32 `[B, H, Q, R]`.

    Runs are half-open, ascending and never touch. A row with fewer than R is filled up with `(K, K)`.
    """

    start: Tensor
    end: Tensor


def to_intervals(request: Request, max_runs: int | None = None) -> Intervals:
    if max_runs is None and not request.geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_intervals reads tensor values, so it cannot be traced or captured. Give max_runs, or call it "
            "outside"
        )
    batch, heads, rows, columns = request.geometry.shape()
    output_size(batch, heads, rows, max_runs or 1)
    if statically_known_true(batch * heads * rows * columns == 0):
        starts = torch.full(
            (batch, heads, rows, max_runs or 1), columns, dtype=torch.int32, device=request.geometry.device
        )
        return Intervals(starts, starts.clone())
    request = request.with_numbered_documents()
    if max_runs is not None:
        _, runs, starts, ends = request.backend.row_runs(request, max_runs)
        require((runs <= max_runs).all(), "max_runs must be at least the most runs of keys that a row has")
        return Intervals(starts.contiguous(), ends.contiguous())
    if batch * heads * rows * ceil_div(columns, 2) > MAX_CELLS:
        # Counting the runs of every row could take hours, and a few rows nearly always show too many.
        for row in (rows - 1, rows // 2, 0):
            seen = write(request, (1, 1, 1, columns), origin=Origin(row=row)).flatten()
            output_size(batch, heads, rows, int(seen[0]) + int((seen[1:] > seen[:-1]).count_nonzero()))
    _, runs, starts, ends = request.backend.row_runs(request, 1)
    most = int(runs.max())
    if most > 1:
        output_size(batch, heads, rows, most)
        _, _, starts, ends = request.backend.row_runs(request, most)
    return Intervals(starts.contiguous(), ends.contiguous())
