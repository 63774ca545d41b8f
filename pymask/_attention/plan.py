"""Plans attention as tiles of queries, each against only the keys that it can see."""

import itertools
from enum import Enum
from typing import Final, NamedTuple, TypeAlias

from torch import Tensor

from .._backends import native
from .._backends.request import Request
from .._core.checks import ceil_div
from .._core.geometry import CPU
from . import kv_ranges
from .kv_ranges import CELLS, COMMON_BEGIN, COMMON_END, IS_CAUSAL, RANGE_COUNT, RANGES

KvRanges: TypeAlias = tuple[range, ...]


class BlockKind(Enum):
    FULL = "every row sees every key"
    CAUSAL = "each row sees one key more than the row above, and the last sees them all"
    PARTIAL = "only the mask can tell"


FULL: Final = BlockKind.FULL
CAUSAL: Final = BlockKind.CAUSAL
PARTIAL: Final = BlockKind.PARTIAL


class Block(NamedTuple):
    """One call of a kernel. Several spans are copied together, and a triangle is square."""

    keys: KvRanges
    kind: BlockKind


class Tile(NamedTuple):
    rows: range
    blocks: list[Block]


class Partition(NamedTuple):
    """The tiles of one sample and one head of the mask. None stands for all of them."""

    sample: int | None
    head: int | None
    tiles: list[Tile]


Plan: TypeAlias = list[Partition]


class Kernel(Enum):
    FLASH = "the kernel holds no scores, and pieces merge by their log-sum-exp"
    MATH = "each piece holds a number for each head and cell, so pieces are small"
    SDPA = "each tile is one piece, and heads stay together"


FLASH: Final = Kernel.FLASH
MATH: Final = Kernel.MATH
SDPA: Final = Kernel.SDPA


class Costs(NamedTuple):
    """A call takes as long as `call` multiply-adds, plus `extra_rows` more queries on its keys."""

    call: float
    extra_rows: int
    q_block_size: int
    max_rows: int
    max_math_rows: int
    max_cells: int  # in one piece's bias or scores
    long: int  # rows worth a causal call, and keys worth a call without a mask
    min_gap: int  # skipping fewer keys saves less than it costs
    max_gathered_share: float = (
        1  # the share of what spans enclose, up to which one piece may be a copy of them
    )


# The benchmarks bear out the CPU's. A GPU's are unmeasured, and give all tiles one height.
CPU_COSTS = Costs(1.5e6, 16, 64, 4096, 128, 2**20, 1024, 128)
GPU_COSTS = Costs(2.5e9, 256, 1024, 1024, 1024, 2**26, 4096, 128, max_gathered_share=1 / 4)
_CALLS_WORTH_PLANNING = 60
_CLEAR_GAIN = 0.9
_ROWS_TO_READ_A_KEY, _ROWS_TO_COPY_A_KEY = 8, 16


class _Split(NamedTuple):
    """Whether samples, and heads of the mask, get their own tiles."""

    by_sample: bool
    by_head: bool


_TOGETHER = _Split(False, False)


class _Band(NamedTuple):
    """Some rows and the keys that they see, before those are cut into pieces."""

    rows: range
    keys: KvRanges
    common: range
    kind: BlockKind


def plan(request: Request, batch: int, heads: int, size: int, kernel: Kernel) -> Plan:
    """For a query of `[batch, heads, Q, size]`, with nothing empty."""
    geometry = request.geometry
    is_cpu = geometry.device == CPU
    costs = CPU_COSTS if is_cpu else GPU_COSTS
    samples, mask_heads, q_len, kv_len = geometry.shape()
    if q_len <= costs.q_block_size and samples == mask_heads == 1 and is_cpu and request.backend is native:
        # A decode step cannot afford the whole planner, and one line costs no more to survey than to mask.
        record = kv_ranges.only_line(request, costs.min_gap)
        keys = range(record[RANGES], record[RANGES + 1])
        if record[RANGE_COUNT] == 1 and batch * heads * q_len * len(keys) <= costs.max_cells:
            return _one_call(q_len, keys, FULL if record[CELLS] == q_len * len(keys) else PARTIAL)
        if record[RANGE_COUNT] <= kv_ranges.FIRST_SLOTS:
            tiler = _tiler(request, batch, heads, size, costs, kernel, _TOGETHER)
            return [Partition(None, None, [tiler.tile(band) for band in tiler.bands([(record, record)])])]
    elif (samples * mask_heads if kernel is FLASH else batch * heads) * q_len * kv_len <= costs.max_cells:
        work = batch * heads * size * kv_len * (q_len + _ROWS_TO_READ_A_KEY)
        # Beside a cache there is more to skip than on a square.
        if work * (1 if kv_len < 2 * q_len else 4) < _CALLS_WORTH_PLANNING * costs.call:
            return _one_call(q_len, range(kv_len), PARTIAL)

    if q_len <= costs.q_block_size and kv_len <= costs.min_gap:  # however many samples there are
        return _one_call(q_len, range(kv_len), PARTIAL)

    table = _survey(request, costs)
    split, chosen = _TOGETHER, _tiler(request, batch, heads, size, costs, kernel, _TOGETHER)
    best = [chosen.bands(_lines(table, split)[0])]
    call, to_beat = chosen.call, _CLEAR_GAIN * sum(map(chosen.cost, best[0]))
    for other in _splits(table, kernel):
        parts = (table.shape[0] if other.by_sample else 1) * (table.shape[1] if other.by_head else 1)
        # Planning thousands of samples takes long, so two bounds come first.
        if parts * call >= to_beat or parts * call + chosen.least_cost(table) >= to_beat:
            continue
        tiler = _tiler(request, batch, heads, size, costs, kernel, other)
        each = [tiler.bands(lines) for lines in _lines(table, other)]
        cost = sum(tiler.cost(band) for bands in each for band in bands) / parts
        if cost < to_beat:
            split, chosen, best, to_beat = other, tiler, each, _CLEAR_GAIN * cost
    planes = itertools.product(
        range(table.shape[0]) if split.by_sample else [None],
        range(table.shape[1]) if split.by_head else [None],
    )
    return [
        Partition(*plane, [chosen.tile(band) for band in bands])
        for plane, bands in zip(planes, best, strict=True)
    ]


def _splits(table: Tensor, kernel: Kernel) -> list[_Split]:
    by_sample, by_head = table.shape[0] > 1, table.shape[1] > 1 and kernel is not SDPA
    possible = (by_sample, by_head, by_sample and by_head)
    return list(itertools.compress((_Split(True, False), _Split(False, True), _Split(True, True)), possible))


def _tiler(
    request: Request, batch: int, heads: int, size: int, costs: Costs, kernel: Kernel, split: _Split
) -> "_Tiler":
    samples, mask_heads, q_len, _ = request.geometry.shape()
    planes = (1 if split.by_sample else samples) * (1 if split.by_head else mask_heads)
    width = (1 if split.by_sample else batch) * (heads // mask_heads if split.by_head else heads)
    if kernel is FLASH:  # the kernel is quickest on tall tiles, so a few planes each get the whole budget
        planes = ceil_div(planes, 8)
    return _Tiler(
        q_len, costs, kernel, costs.call / (width * max(size, 1)), width if kernel is MATH else planes
    )


def _one_call(q_len: int, keys: range, kind: BlockKind) -> Plan:
    return [Partition(None, None, [Tile(range(q_len), [Block((keys,), kind)])])]


def visible_keys(request: Request) -> Block:
    """The keys that any row may see, as far as sizes tell. It reads no tensor."""
    q_len, kv_len = request.geometry.shape()[2:]
    loose = kv_ranges.without_tensors(request) if kv_len > q_len > 0 else None
    if loose is not None:
        table = kv_ranges.find(loose, q_len, GPU_COSTS.min_gap)
        band = _band(range(q_len), *_lines(table, _TOGETHER)[0][0], GPU_COSTS.min_gap)
        if band.keys:
            is_square = band.kind is not CAUSAL or len(band.keys[0]) == q_len
            kind = band.kind if is_square and kv_ranges.has_no_tensors(request) else PARTIAL
            return _whole(band.keys, kind, GPU_COSTS)
    return Block((range(kv_len),), PARTIAL)


def _whole(keys: KvRanges, kind: BlockKind, costs: Costs) -> Block:
    """One piece for all these keys. Spans are copied together only if the gaps are far larger."""
    hull = range(keys[0].start, keys[-1].stop)
    if len(keys) > 1 and sum(map(len, keys)) > costs.max_gathered_share * len(hull):
        return Block((hull,), PARTIAL)
    return Block(keys, kind)


def _survey(request: Request, costs: Costs) -> Tensor:
    """Off the CPU it goes by sizes alone where that will do, or where a sync is not allowed or worth it."""
    geometry, shape = request.geometry, (costs.q_block_size, costs.min_gap)
    if geometry.device == CPU:
        return kv_ranges.find(request, *shape)
    loose = kv_ranges.without_tensors(request)
    is_structural = loose is not None and kv_ranges.has_only_key_tensors(request)
    if not is_structural and geometry.rows.length > 1 and geometry.may_read_values(allow_sync=True):
        return kv_ranges.find(request, *shape)
    if loose is None:
        return kv_ranges.unknown(request, costs.q_block_size)
    table = kv_ranges.find(loose, *shape)
    if not kv_ranges.has_no_tensors(request):
        table[..., :RANGE_COUNT] = 0
    return table


_Line: TypeAlias = tuple[list[int], list[int]]


def _lines(table: Tensor, split: _Split) -> list[list[_Line]]:
    """For each part and line, the least and the greatest of each field over the planes of that part."""
    dims = [dim for dim, is_apart in enumerate(split) if table.shape[dim] > 1 and not is_apart]
    lows = (table.amin(dims, keepdim=True) if dims else table).tolist()
    highs = table.amax(dims, keepdim=True).tolist() if dims else lows
    return [
        list(zip(low, high, strict=True))
        for of_sample in zip(lows, highs, strict=True)
        for low, high in zip(*of_sample, strict=True)
    ]


def _band(rows: range, low: list[int], high: list[int], min_gap: int) -> _Band:
    ranges = [range(low[at], high[at + 1]) for at in range(RANGES, len(low), 2) if low[at] < high[at + 1]]
    keys = _joined(ranges, min_gap)
    if keys and low[CELLS] == len(rows) * sum(map(len, keys)):
        return _Band(rows, keys, max(keys, key=len), FULL)
    is_triangle = low[IS_CAUSAL] and low[RANGES:] == high[RANGES:]
    return _Band(rows, keys, range(high[COMMON_BEGIN], low[COMMON_END]), CAUSAL if is_triangle else PARTIAL)


def _joined(ranges: list[range], min_gap: int) -> KvRanges:
    if len(ranges) < 2:
        return tuple(ranges)
    joined: list[range] = []
    for span in sorted(ranges, key=lambda span: span.start):
        if joined and span.start - joined[-1].stop < min_gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return tuple(joined)


class _Tiler(NamedTuple):
    """Its costs are counted in cells."""

    q_len: int
    costs: Costs
    kernel: Kernel
    call: float
    planes: int  # how many times each cell counts against the budget

    def row_cost(self, rows: int) -> int:
        return rows + min(self.costs.extra_rows, _ROWS_TO_READ_A_KEY * rows)

    def cost(self, band: _Band) -> float:
        rows, keys = len(band.rows), sum(map(len, band.keys))
        return self.call + self.row_cost(rows) * (keys - rows // 2 if band.kind is CAUSAL else keys)

    def least_cost(self, table: Tensor) -> float:
        """What the average plane costs at the least, calls aside."""
        keys = int((table[..., RANGES + 1 :: 2] - table[..., RANGES::2]).clamp(min=0).sum())
        rows = self.row_cost(self.q_len) if table.shape[2] == 1 else self.q_len / table.shape[2]
        return keys * rows / (table.shape[0] * table.shape[1])

    def bands(self, lines: list[_Line]) -> list[_Band]:
        """Grows each band downwards for as long as one call is cheaper than two."""
        height, gap = self.costs.q_block_size, self.costs.min_gap
        finest = [
            _band(range(index * height, min((index + 1) * height, self.q_len)), low, high, gap)
            for index, (low, high) in enumerate(lines)
        ]
        bands: list[_Band] = []
        for band in self._with_long_triangles(finest):
            both = self._merged(bands[-1], band) if bands else None
            if both is None:
                bands.append(band)
            else:
                bands[-1] = both
        return bands

    def _with_long_triangles(self, lines: list[_Band]) -> list[_Band]:
        """Joins the lines of each long triangle. A causal kernel wastes too much on a short one."""
        runs: list[list[_Band]] = []
        for line in lines:
            above = runs[-1][-1] if runs else line
            continues = (
                above is not line
                and above.kind is line.kind is CAUSAL
                and above.keys[0].start == line.keys[0].start
                and above.keys[0].stop + len(line.rows) == line.keys[0].stop
                and line.rows.stop - runs[-1][0].rows.start <= self.costs.max_rows
            )
            if continues:
                runs[-1].append(line)
            else:
                runs.append([line])
        bands = []
        for run in runs:
            first, last = run[0], run[-1]
            rows = range(first.rows.start, last.rows.stop)
            if first.kind is not CAUSAL:
                bands.append(first)
            elif self.kernel is FLASH and len(rows) >= self.costs.long:
                # Left padding ends inside a line, and the rows above the tip see nothing.
                blind = max(0, len(rows) - len(last.keys[0]))
                if blind:
                    bands.append(_Band(rows[:blind], (), range(0), PARTIAL))
                bands.append(_Band(rows[blind:], last.keys, first.common, CAUSAL))
            else:
                bands += [line._replace(kind=PARTIAL) for line in run]
        return bands

    def _merged(self, above: _Band, band: _Band) -> _Band | None:
        costs, rows = self.costs, range(above.rows.start, band.rows.stop)
        max_rows = costs.max_math_rows if self.kernel is MATH else costs.max_rows
        if len(rows) > max_rows or CAUSAL in (above.kind, band.kind):
            return None
        keys = _joined([*above.keys, *band.keys], costs.min_gap)
        is_open = above.kind is band.kind is FULL and above.keys == band.keys
        common = range(max(above.common.start, band.common.start), min(above.common.stop, band.common.stop))
        both = _Band(rows, keys, common, FULL if is_open else PARTIAL)
        # A bias must fit its budget: whole, or in pieces that are still worth a call.
        keys_at_once = sum(map(len, keys))
        if self.kernel is not SDPA:
            keys_at_once = min(keys_at_once, costs.long)
        budget = costs.max_cells * (32 if self.kernel is SDPA else 1)
        fits = (is_open and self.kernel is not MATH) or self.planes * len(rows) * keys_at_once <= budget
        return both if fits and self.cost(both) <= self.cost(above) + self.cost(band) else None

    def tile(self, band: _Band) -> Tile:
        rows, keys, common, kind = band
        if self.kernel is SDPA:
            # Rows that see nothing get one hidden key, which keeps them in the autograd graph.
            return Tile(rows, [_whole(keys, kind, self.costs) if keys else Block((range(1),), PARTIAL)])
        if kind is CAUSAL:
            before, square = keys[0][: -len(rows)], keys[0][-len(rows) :]
            return Tile(rows, [*self._blocks(rows, [before], FULL), Block((square,), CAUSAL)])
        if kind is PARTIAL and len(common) >= 2 * self.costs.long:
            rest = [
                outside
                for span in keys
                for outside in (
                    range(span.start, min(span.stop, common.start)),
                    range(max(span.start, common.stop), span.stop),
                )
            ]
            return Tile(rows, self._blocks(rows, [common], FULL) + self._blocks(rows, rest, PARTIAL))
        return Tile(rows, self._blocks(rows, list(keys), kind))

    def _blocks(self, rows: range, ranges: list[range], kind: BlockKind) -> list[Block]:
        """Cuts long spans to the budget, and gathers those that are cheaper to copy than to call."""
        costs, height = self.costs, len(rows)
        if kind is FULL and self.kernel is FLASH:  # only its gradients take memory
            most = costs.max_cells * 16 // height
        else:
            most = costs.max_cells // (self.planes * height)
        most = max(most, 4 * costs.min_gap)
        worth_a_call = 2 * self.call / _ROWS_TO_COPY_A_KEY + 4 * height
        blocks, gathered, count = [], list[range](), 0
        for span in ranges:
            if len(span) >= min(worth_a_call, most):
                step = ceil_div(len(span), ceil_div(len(span), most))
                blocks += [Block((span[at : at + step],), kind) for at in range(0, len(span), step)]
            elif span:
                if count + len(span) > most:
                    blocks.append(Block(tuple(gathered), kind))
                    gathered, count = [], 0
                gathered.append(span)
                count += len(span)
        return [*blocks, Block(tuple(gathered), kind)] if gathered else blocks
