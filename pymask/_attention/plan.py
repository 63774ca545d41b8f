"""Plans attention as tiles of queries, each against only the keys that it can see."""

from dataclasses import replace
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core.checks import ceil_div
from .._core.expression import bounded, leaves
from .._core.geometry import CPU
from .._core.primitives import ignores_query
from .._core.wire import EMPTY, FULL
from .._outputs.tiles import tile_states


class Tile(NamedTuple):
    rows: range
    keys: tuple[range, ...]
    masked: bool


class Plan(NamedTuple):
    """The tiles of the whole batch, or of each sample."""

    tiles: list[list[Tile]]
    per_sample: bool


class Costs(NamedTuple):
    """A call takes as long as `call` multiply-adds, plus `extra_rows` more queries on its keys."""

    call: float
    extra_rows: int
    finest_rows: int


# Estimates. The benchmarks bear out the CPU's. A GPU's are unmeasured, and err towards fewer tiles.
_CPU_COSTS = Costs(call=1.5e6, extra_rows=48, finest_rows=64)
_GPU_COSTS = Costs(call=2.5e9, extra_rows=256, finest_rows=512)
_READS_FOR_FREE = ("cpu",)
_CALLS_WORTH_A_PLAN = 80
_FINEST_KEYS, _MOST_TILES_A_SIDE = 32, 4096
_NARROWEST_GAP = 128  # skipping fewer keys saves less than gathering the rest costs
_LARGEST_MASK = 2**25


def plan(request: Request, batch: int, width: int) -> Plan | None:
    """None where one call over everything is best. `width` is heads times head size."""
    costs = _CPU_COSTS if request.geometry.device == CPU else _GPU_COSTS
    if not request.geometry.has_values():
        return None
    samples, heads, q_len, kv_len = request.geometry.shape()
    work = batch * width * kv_len * (q_len + 4)
    mask_is_small = samples * heads * q_len * kv_len <= _LARGEST_MASK
    if (mask_is_small and work < _CALLS_WORTH_A_PLAN * costs.call) or ignores_query(request.lowered()):
        return None
    surveyed = _survey(request)
    if surveyed is None:
        return None
    rows = max(costs.finest_rows, ceil_div(q_len, _MOST_TILES_A_SIDE))
    keys = _FINEST_KEYS * ceil_div(kv_len, _FINEST_KEYS * _MOST_TILES_A_SIDE)
    states = tile_states(surveyed, rows, keys).cpu()
    used = (states != EMPTY).any(1)
    used_tiles = int(used.count_nonzero())
    if mask_is_small and used_tiles > 0.9 * used.numel():
        return None
    full = (states == FULL).all(1) & (surveyed is request)

    def tiler(samples: int, mask_samples: int) -> _Tiler:
        return _Tiler(request, rows, keys, costs.call / (samples * width), costs.extra_rows, mask_samples)

    together, apart = tiler(batch, samples * heads), tiler(1, heads)
    tiles = together.tiles(used.any(0), full.all(0))
    if len(states) > 1:
        joint_cost = batch * sum(map(together.cost, tiles))
        if used_tiles * min(rows, q_len) * keys < 0.8 * joint_cost:
            each = [apart.tiles(*of_sample) for of_sample in zip(used, full, strict=True)]
            if sum(apart.cost(tile) for of_sample in each for tile in of_sample) < 0.9 * joint_cost:
                return Plan(each, per_sample=True)
    return Plan([tiles], per_sample=False)


def _survey(request: Request) -> Request | None:
    """The mask to plan from. For a GPU that is a looser one of sizes alone, where that will do."""
    geometry = request.geometry
    if geometry.device.type in _READS_FOR_FREE:
        return request
    only_padding_is_data = all(
        test.ignores_query for test in leaves(request.lowered()) if test.reads_tensors()
    )
    structural = geometry.has_int_offsets() and only_padding_is_data
    if not structural and geometry.rows.length > 1 and geometry.may_read_values(allow_sync=True):
        return request
    if not geometry.has_int_offsets():
        return None
    loose = bounded(request.formula, lambda pattern: bool(pattern.operands), outer=True)
    return Request(loose, replace(geometry, batch=1, device=CPU), request.backend)


class _Tiler(NamedTuple):
    request: Request
    rows: int
    keys: int
    call_cost: float
    extra_rows: int
    mask_samples: int

    def cost(self, tile: Tile) -> float:
        return self.call_cost + (len(tile.rows) + self.extra_rows) * sum(map(len, tile.keys))

    def tiles(self, used: Tensor, full: Tensor) -> list[Tile]:
        """Grows each tile downwards for as long as one call is cheaper than two."""
        tiles: list[Tile] = []
        for tile in self._finest(used, full):
            if tiles:
                above = tiles[-1]
                keys = _joined(above.keys + tile.keys)
                masked = above.masked or tile.masked or above.keys != tile.keys
                both = Tile(range(above.rows.start, tile.rows.stop), keys, masked)
                fits = not masked or self.mask_samples * len(both.rows) * sum(map(len, keys)) <= _LARGEST_MASK
                if fits and self.cost(both) <= self.cost(above) + self.cost(tile):
                    tiles[-1] = both
                    continue
            tiles.append(tile)
        # Rows that see nothing get one hidden key, which keeps them in the autograd graph.
        return [tile if tile.keys else Tile(tile.rows, (range(1),), True) for tile in tiles]

    def _finest(self, used: Tensor, full: Tensor) -> list[Tile]:
        q_len, kv_len = self.request.geometry.shape()[2:]
        spans: list[list[range]] = [[] for _ in range(len(used))]
        edges = F.pad(used, (1, 1)).diff().nonzero().tolist()
        for (line, begin), (_, end) in zip(edges[::2], edges[1::2], strict=True):
            spans[line].append(range(begin * self.keys, min(end * self.keys, kv_len)))
        tiles = []
        for line, full_tiles in enumerate(full.sum(1).tolist()):
            keys = _joined(tuple(spans[line]))
            masked = full_tiles != sum(ceil_div(len(span), self.keys) for span in keys)
            tiles.append(Tile(range(line * self.rows, min((line + 1) * self.rows, q_len)), keys, masked))
        return tiles


def _joined(spans: tuple[range, ...]) -> tuple[range, ...]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start - joined[-1].stop < _NARROWEST_GAP:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    # Several spans are copied together, and autograd keeps the copy.
    if len(joined) > 1 and sum(map(len, joined)) > 0.7 * (joined[-1].stop - joined[0].start):
        return (range(joined[0].start, joined[-1].stop),)
    return tuple(joined)
