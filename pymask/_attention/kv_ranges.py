"""Finds the keys that each block of queries sees, in a table whose size is linear in the length.

A table is int64 `[B, H, q_blocks, fields]`, on the CPU. Only its ranges must be complete. Too few cells, too
few common keys or a missed triangle just cost time.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import extension, native, ops, reference
from .._backends.request import Request
from .._core.checks import ceil_div
from .._core.expression import bounded, leaves
from .._core.geometry import CPU, START
from .._core.opcodes import EMPTY, FULL
from .._core.primitives import Primitive
from .._core.program import Program
from .._outputs.tiles import tile_states

CELLS = 0  # how many cells the block sees
COMMON_BEGIN, COMMON_END = 1, 2  # a run of keys that every row sees
# Each row sees one run from the same key, one key longer than the row above's. The first may be empty.
IS_CAUSAL = 3
RANGE_COUNT = 4  # how many ranges its keys need
KEYS = 5  # how many keys those ranges hold
# Each range's beginning and end follow. An unused slot is (K, 0), and the last covers all that are left.
RANGES = 6

# The kernel's first try has this many slots for ranges, and its second has at most this many.
_USUAL_RANGES, _MAX_RANGES = 2, 64
# Tile states use tiles of this many keys, or wider ones if a row would have too many.
_FINEST_KEYS, _MAX_TILES_ACROSS = 32, 4096


def find(request: Request, q_block_size: int, min_gap: int) -> Tensor:
    """The table of a mask that has a row and a column. Ranges closer than `min_gap` join. It syncs a GPU."""
    if request.backend is not native or request.geometry.device != CPU:
        return _from_tile_states(request, q_block_size)
    return _from_kernel(request, q_block_size, min_gap, _USUAL_RANGES)


def with_every_range(table: Tensor, request: Request, q_block_size: int, min_gap: int) -> Tensor:
    """The table again, if a block has more ranges than it has slots."""
    slots = min(int(table[..., RANGE_COUNT].max()), _MAX_RANGES)
    return (
        table if RANGES + 2 * slots <= table.shape[3] else _from_kernel(request, q_block_size, min_gap, slots)
    )


def find_for_plan(request: Request, q_block_size: int, min_gap: int) -> Tensor:
    """Finds the table to plan from. A GPU goes by sizes alone, unless a sync is allowed and worth it."""
    geometry = request.geometry
    if geometry.device == CPU:
        return find(request, q_block_size, min_gap)
    loose = without_tensors(request)
    is_padded = loose is not None and all(test.ignores_query for test in tensor_tests(request))
    if not is_padded and geometry.rows.length > 1 and geometry.may_read_values(allow_sync=True):
        return find(request, q_block_size, min_gap)
    if loose is None:  # any row may see any key
        table = torch.zeros(
            1, 1, ceil_div(geometry.rows.length, q_block_size), RANGES + 2, dtype=torch.int64, device=CPU
        )
        table[..., RANGE_COUNT] = 1
        table[..., KEYS] = table[..., RANGES + 1] = geometry.columns.length
        return table
    table = with_every_range(find(loose, q_block_size, min_gap), loose, q_block_size, min_gap)
    if tensor_tests(request):
        table[..., :RANGE_COUNT] = 0
    return table


def _from_kernel(request: Request, q_block_size: int, min_gap: int, slots: int) -> Tensor:
    batch, heads, q_len, kv_len = request.geometry.shape()
    q_blocks = ceil_div(q_len, q_block_size)
    table = torch.empty(batch, heads, q_blocks, RANGES + 2 * slots, dtype=torch.int64, device=CPU)
    ops.kv_ranges(table, *native.program_args(request, START), q_len, kv_len, q_block_size, min_gap)
    return table


def _from_tile_states(request: Request, q_block_size: int) -> Tensor:
    q_len, kv_len = request.geometry.shape()[2:]
    width = _FINEST_KEYS * ceil_div(kv_len, _FINEST_KEYS * _MAX_TILES_ACROSS)
    states = tile_states(request.with_numbered_documents(), q_block_size, width).cpu()
    places = (torch.arange(states.shape[3] + 1, device=CPU) * width).clamp(max=kv_len)
    heights = (torch.arange(states.shape[2] + 1, device=CPU) * q_block_size).clamp(max=q_len).diff()
    edges = F.pad(states != EMPTY, (1, 1)).diff()
    counts = edges.sum(-1) // 2
    slots = max(1, int(counts.max()))
    table = counts.new_zeros(*counts.shape, RANGES + 2 * slots)
    table[..., CELLS] = ((states == FULL) * places.diff().int()).sum(-1) * heights
    table[..., RANGE_COUNT], table[..., KEYS] = counts, ((states != EMPTY) * places.diff().int()).sum(-1)
    table[..., RANGES::2] = kv_len
    # Each block's edges fill its first fields, in order.
    is_filled = torch.arange(2 * slots, device=CPU) < 2 * counts[..., None]
    table[..., RANGES:][is_filled] = places[edges.nonzero()[:, 3]]
    return table


def without_tensors(request: Request) -> Request | None:
    """A mask on the CPU that holds no tensor and sees all that this one may, if there is one."""
    geometry = request.geometry
    if not geometry.has_int_offsets() or request.backend not in (native, reference):
        return None
    if isinstance(request.source, Program):
        return None
    loose = bounded(request.lowered(), lambda test: test.reads_tensors(), outer=True)
    on_cpu = replace(geometry, batch=1, device=CPU)
    return Request(request.formula, on_cpu, native, lowering=loose) if not extension.import_problem else None


def tensor_tests(request: Request) -> list[Primitive]:
    return [test for test in leaves(request.lowered()) if test.reads_tensors()]
