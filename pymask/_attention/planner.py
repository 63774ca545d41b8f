"""Makes a plan. It decides whether samples and heads get their own tiles, and a Tiler does the rest."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import native
from .._backends.request import Request, Shape
from .._core.checks import ceil_div
from .._core.geometry import CPU, START
from .._core.tracing import EAGER
from . import clusters, kv_ranges
from .kv_ranges import CELLS, KEYS
from .plan import CAUSAL, FLASH, MATH, PARTIAL, SDPA, Block, Kernel, Partition, Plan, Tile
from .tiler import ROWS_TO_READ_A_KEY, Costs, Rows, Tiler, one_block

# The benchmarks bear out the CPU's. A GPU's are unmeasured, and give all tiles one height.
CPU_COSTS = Costs(
    call=1.5e6,
    extra_rows=16,
    q_block_size=64,
    max_rows=4096,
    max_math_rows=128,
    max_cells=2**20,
    min_unmasked=1024,
    min_gap=128,
)
GPU_COSTS = Costs(
    call=2.5e9,
    extra_rows=256,
    q_block_size=1024,
    max_rows=1024,
    max_math_rows=1024,
    max_cells=2**26,
    min_unmasked=4096,
    min_gap=128,
    max_gathered_share=1 / 4,
)
_CALLS_WORTH_PLANNING = 60
# Beside a cache there is this much more to skip than on a square.
_CACHE_GAIN = 4
# More partitions must cost at most this share of what fewer do.
_CLEAR_GAIN = 0.9
# The flash kernel is quickest on tall tiles, so this many planes each get the whole budget for a bias.
_FLASH_PLANES = 8


class _Split(NamedTuple):
    """Whether samples, and heads of the mask, get their own tiles."""

    by_sample: bool = False
    by_head: bool = False


def plan(request: Request, batch: int, heads: int, size: int, kernel: Kernel) -> Plan:
    """Plans attention for a query of `[batch, heads, Q, size]`. No size may be 0."""
    geometry = request.geometry
    costs = CPU_COSTS if geometry.device == CPU else GPU_COSTS
    if (
        geometry.mode is EAGER
        and geometry.device == CPU
        and request.backend is native
        and geometry.has_int_offsets()
    ):
        tensors, code, placing, *_ = native.program_args(request, START)
        if not tensors:
            return _plan_without_tensors(
                tuple(code), tuple(placing), geometry.shape(), batch, heads, size, kernel, costs
            )
    return _plan(request, batch, heads, size, kernel, costs)


@functools.lru_cache(maxsize=8)
def _plan_without_tensors(code: tuple[int, ...], placing: tuple[int, ...], shape: Shape, *rest: Any) -> Plan:
    """Plans a mask that numbers alone describe. A model's layers, and its steps, ask for the same again."""
    with torch.inference_mode(False):  # autograd may later save the plan's indices
        return _plan(
            native.request_from(native.ProgramArgs([], list(code), list(placing), None, None), shape, CPU),
            *rest,
        )


def _plan(request: Request, batch: int, heads: int, size: int, kernel: Kernel, costs: Costs) -> Plan:
    samples, mask_heads, q_len, kv_len = request.geometry.shape()
    if not _is_worth_planning(request, batch * heads, size, costs, kernel):
        return [Partition(None, None, [Tile(range(q_len), [Block((range(kv_len),), PARTIAL)])])]

    def tiler_for(split: _Split) -> Tiler:
        planes = (1 if split.by_sample else samples) * (1 if split.by_head else mask_heads)
        width = (1 if split.by_sample else batch) * (heads // mask_heads if split.by_head else heads)
        planes = {MATH: width, FLASH: ceil_div(planes, _FLASH_PLANES), SDPA: planes}[kernel]
        return Tiler(q_len, costs, kernel, call=costs.call / (width * max(size, 1)), planes=planes)

    table = kv_ranges.find_for_plan(request, costs.q_block_size, costs.min_gap)
    split, chosen = _Split(), tiler_for(_Split())
    cells, least = _least_cost(chosen, table)
    if kernel is not SDPA and request.geometry.device == CPU and request.backend is native:
        clustered = clusters.plan(request, batch, heads, size, kernel, costs, cells=cells, to_beat=least)
        if clustered is not None:
            return clustered
    table = kv_ranges.with_every_range(table, request, costs.q_block_size, costs.min_gap)
    best = [chosen.grouped(q_blocks) for q_blocks in _extremes(table, split)]
    call, to_beat = chosen.call, _CLEAR_GAIN * sum(map(chosen.cost, best[0]))
    for other in _splits(table, kernel):
        partitions = (table.shape[0] if other.by_sample else 1) * (table.shape[1] if other.by_head else 1)
        # Planning thousands of samples takes long, so a bound comes first.
        if partitions * call + least >= to_beat:
            continue
        tiler = tiler_for(other)
        each = [tiler.grouped(q_blocks) for q_blocks in _extremes(table, other)]
        cost = sum(tiler.cost(group) for groups in each for group in groups) / partitions
        if cost < to_beat:
            split, chosen, best, to_beat = other, tiler, each, _CLEAR_GAIN * cost
    planes = itertools.product(
        range(table.shape[0]) if split.by_sample else [None],
        range(table.shape[1]) if split.by_head else [None],
    )
    return [
        Partition(*plane, list(map(chosen.tile, groups))) for plane, groups in zip(planes, best, strict=True)
    ]


def visible_keys(request: Request) -> Block:
    """The keys that any row may see, as far as sizes tell. It reads no tensor."""
    _, _, q_len, kv_len = request.geometry.shape()
    loose = kv_ranges.without_tensors(request) if kv_len > q_len > 0 else None
    if loose is not None:
        sizes = q_len, GPU_COSTS.min_gap
        table = kv_ranges.with_every_range(kv_ranges.find(loose, *sizes), loose, *sizes)
        ((extremes,),) = _extremes(table, _Split())
        _, keys, _, kind = Rows.of(range(q_len), *extremes, GPU_COSTS.min_gap)
        if keys:
            is_exact = not kv_ranges.tensor_tests(request) and (kind is not CAUSAL or len(keys[0]) == q_len)
            return one_block(keys, kind if is_exact else PARTIAL, GPU_COSTS)
    return Block((range(kv_len),), PARTIAL)


def _is_worth_planning(request: Request, query_planes: int, size: int, costs: Costs, kernel: Kernel) -> bool:
    samples, heads, q_len, kv_len = request.geometry.shape()
    if q_len <= costs.q_block_size:
        if kv_len <= costs.min_gap:  # however many samples there are
            return False
        # For one block of queries in one plane, finding the keys costs little.
        if samples == heads == 1 and request.geometry.device == CPU and request.backend is native:
            return True
    if (samples * heads if kernel is FLASH else query_planes) * q_len * kv_len > costs.max_cells:
        return True
    work = query_planes * size * kv_len * (q_len + ROWS_TO_READ_A_KEY)
    return work * (1 if kv_len < 2 * q_len else _CACHE_GAIN) >= _CALLS_WORTH_PLANNING * costs.call


def _splits(table: Tensor, kernel: Kernel) -> list[_Split]:
    by_sample = [_Split(by_sample=True)] if table.shape[0] > 1 else []
    by_head = [_Split(by_head=True)] if table.shape[1] > 1 and kernel is not SDPA else []
    return by_sample + by_head + [_Split(by_sample=True, by_head=True)] * bool(by_sample and by_head)


def _least_cost(tiler: Tiler, table: Tensor) -> tuple[float, float]:
    """The cells that the average plane sees, and what its tiles cost at the least, calls aside."""
    samples, heads, q_blocks, _ = table.shape
    totals = table.sum((0, 1, 2)).tolist()
    rows = tiler.row_cost(tiler.q_len) if q_blocks == 1 else tiler.q_len / q_blocks
    return totals[CELLS] / (samples * heads), totals[KEYS] * rows / (samples * heads)


def _extremes(table: Tensor, split: _Split) -> list[list[tuple[list[int], list[int]]]]:
    """For each partition and block of queries, the least and the greatest of each field over its planes."""
    dims = [dim for dim, is_apart in enumerate(split) if table.shape[dim] > 1 and not is_apart]
    lows = (table.amin(dims, keepdim=True) if dims else table).tolist()
    highs = table.amax(dims, keepdim=True).tolist() if dims else lows
    return [
        list(zip(low, high, strict=True))
        for of_sample in zip(lows, highs, strict=True)
        for low, high in zip(*of_sample, strict=True)
    ]
