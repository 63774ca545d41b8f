"""Finds the keys that each line of rows sees, in a table whose size is linear in the length.

A table is int64 `[B, H, lines, fields]`, on the CPU. A line's fields are:

- how many cells it sees;
- the beginning and end of its core, a run of keys that every row sees;
- whether it is a triangle: each row sees one run, from the same key, and one more than the row above.
  With fewer keys than rows, the first rows see none;
- how many spans its keys need;
- the beginning and end of each span. A spare one is `(K, 0)`, and the last covers all that are left.

Only the spans must be complete. Too few cells, too small a core or a missed triangle just cost time.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import extension, native, ops, reference
from .._backends.request import Request
from .._core.checks import MAX_LENGTH, ceil_div
from .._core.expression import bounded, leaves
from .._core.geometry import CPU, START
from .._core.opcodes import EMPTY, FULL
from .._core.tracing import EAGER
from .._outputs.tiles import tile_states

CELLS, COMMON_BEGIN, COMMON_END, IS_CAUSAL, RANGE_COUNT, RANGES = range(6)

FIRST_SLOTS, _MOST_SLOTS = 2, 64
_FINEST_KEYS, _MOST_TILES_A_LINE = 32, 4096


def find(request: Request, q_block_size: int, min_gap: int) -> Tensor:
    """It syncs a GPU. The mask must have at least one row and one column."""
    if request.backend is not native or request.geometry.device != CPU:
        return _from_tile_states(request, q_block_size)
    table = _from_kernel(request, q_block_size, min_gap, FIRST_SLOTS)
    needed = int(table[..., RANGE_COUNT].max())
    if needed > FIRST_SLOTS:
        return _from_kernel(request, q_block_size, min_gap, min(needed, _MOST_SLOTS))
    return table


def only_line(request: Request, min_gap: int) -> list[int]:
    """The record of all rows of a native mask with one plane, on the CPU. It has `FIRST_SLOTS` spans."""
    record: list[int] = _from_kernel(request, MAX_LENGTH, min_gap, FIRST_SLOTS).tolist()[0][0][0]
    return record


def _from_kernel(request: Request, q_block_size: int, min_gap: int, slots: int) -> Tensor:
    batch, heads, q_len, kv_len = request.geometry.shape()
    lines = ceil_div(q_len, q_block_size)
    table = torch.empty(batch, heads, lines, RANGES + 2 * slots, dtype=torch.int64, device=CPU)
    (extension.kernels.kv_ranges if request.geometry.mode is EAGER else ops.kv_ranges)(
        table, *native.placed(request, START), q_len, kv_len, q_block_size, min_gap
    )
    return table


def _from_tile_states(request: Request, q_block_size: int) -> Tensor:
    q_len, kv_len = request.geometry.shape()[2:]
    width = _FINEST_KEYS * ceil_div(kv_len, _FINEST_KEYS * _MOST_TILES_A_LINE)
    states = tile_states(request, q_block_size, width).cpu()
    places = (torch.arange(states.shape[3] + 1, device=CPU) * width).clamp(max=kv_len)
    heights = (torch.arange(states.shape[2] + 1, device=CPU) * q_block_size).clamp(max=q_len).diff()
    edges = F.pad(states != EMPTY, (1, 1)).diff()
    counts = edges.sum(-1) // 2
    slots = max(1, int(counts.max()))
    table = counts.new_zeros(*counts.shape, RANGES + 2 * slots)
    table[..., CELLS] = ((states == FULL) * places.diff().int()).sum(-1) * heights
    table[..., RANGE_COUNT] = counts
    table[..., RANGES::2] = kv_len
    # Each line's edges fill its first fields, in order.
    is_filled = torch.arange(2 * slots, device=CPU) < 2 * counts[..., None]
    table[..., RANGES:][is_filled] = places[edges.nonzero()[:, 3]]
    return table


def unknown(request: Request, q_block_size: int) -> Tensor:
    """The table that says nothing: any row may see any key."""
    q_len, kv_len = request.geometry.shape()[2:]
    return torch.tensor([0, 0, 0, 0, 1, 0, kv_len], device=CPU).expand(
        1, 1, ceil_div(q_len, q_block_size), -1
    )


def without_tensors(request: Request) -> Request | None:
    """A mask on the CPU that holds no tensor and sees all that this one may, if there is one."""
    geometry = request.geometry
    if not geometry.has_int_offsets() or request.backend not in (native, reference):
        return None
    if request.formula is native.RESTORED:
        return None
    loose = bounded(request.lowered(), lambda test: test.reads_tensors(), outer=True)
    on_cpu = replace(geometry, batch=1, device=CPU)
    return Request(request.formula, on_cpu, native, loose) if not extension.import_problem else None


def has_no_tensors(request: Request) -> bool:
    """Whether `without_tensors` loses nothing."""
    return not any(test.reads_tensors() for test in leaves(request.lowered()))


def has_only_key_tensors(request: Request) -> bool:
    return all(test.ignores_query for test in leaves(request.lowered()) if test.reads_tensors())
