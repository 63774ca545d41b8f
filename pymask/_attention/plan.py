"""Plans attention as tiles of queries, each against only the keys that it can see."""

import itertools
from enum import Enum
from typing import Final, NamedTuple, TypeAlias

from torch import Tensor

from .._backends import native
from .._backends.request import Request
from .._core.checks import ceil_div
from .._core.geometry import CPU
from . import survey
from .survey import CELLS, CORE_BEGIN, CORE_END, IS_TRIANGLE, SPAN_COUNT, SPANS

Spans: TypeAlias = tuple[range, ...]


class Sight(Enum):
    OPEN = "every row sees every key"
    TRIANGLE = "each row sees one key more than the row above, and the last sees them all"
    MASKED = "only the mask can tell"


OPEN: Final = Sight.OPEN
TRIANGLE: Final = Sight.TRIANGLE
MASKED: Final = Sight.MASKED


class Piece(NamedTuple):
    """One call of a kernel. Several spans are copied together, and a triangle is square."""

    keys: Spans
    sight: Sight


class Tile(NamedTuple):
    rows: range
    pieces: list[Piece]


class Part(NamedTuple):
    """The tiles of one sample and one head of the mask. None stands for all of them."""

    sample: int | None
    head: int | None
    tiles: list[Tile]


Plan: TypeAlias = list[Part]


class Style(Enum):
    FUSED = "the kernel holds no scores, and pieces merge by their log-sum-exp"
    SCORED = "each piece holds a number for each head and cell, so pieces are small"
    WHOLE = "each tile is one piece, and heads stay together"


FUSED: Final = Style.FUSED
SCORED: Final = Style.SCORED
WHOLE: Final = Style.WHOLE


class Costs(NamedTuple):
    """A call takes as long as `call` multiply-adds, plus `extra_rows` more queries on its keys."""

    call: float
    extra_rows: int
    line_rows: int
    most_rows: int
    most_scored_rows: int
    most_cells: int  # in one piece's bias or scores
    long: int  # rows worth a causal call, and keys worth a call without a mask
    narrowest_gap: int  # skipping fewer keys saves less than it costs
    most_copied: float = 1  # the share of what spans enclose, up to which one piece may be a copy of them


# The benchmarks bear out the CPU's. A GPU's are unmeasured, and give all tiles one height.
CPU_COSTS = Costs(1.5e6, 16, 64, 4096, 128, 2**20, 1024, 128)
GPU_COSTS = Costs(2.5e9, 256, 1024, 1024, 1024, 2**26, 4096, 128, most_copied=1 / 4)
_CALLS_WORTH_A_SURVEY = 60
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
    keys: Spans
    core: range
    sight: Sight


def plan(request: Request, batch: int, heads: int, size: int, style: Style) -> Plan:
    """For a query of `[batch, heads, Q, size]`, with nothing empty."""
    geometry = request.geometry
    is_cpu = geometry.device == CPU
    costs = CPU_COSTS if is_cpu else GPU_COSTS
    samples, mask_heads, q_len, kv_len = geometry.shape()
    if q_len <= costs.line_rows and samples == mask_heads == 1 and is_cpu and request.backend is native:
        # A decode step cannot afford the whole planner, and one line costs no more to survey than to mask.
        record = survey.only_line(request, costs.narrowest_gap)
        keys = range(record[SPANS], record[SPANS + 1])
        if record[SPAN_COUNT] == 1 and batch * heads * q_len * len(keys) <= costs.most_cells:
            return _one_call(q_len, keys, OPEN if record[CELLS] == q_len * len(keys) else MASKED)
        if record[SPAN_COUNT] <= survey.FIRST_SLOTS:
            tiler = _tiler(request, batch, heads, size, costs, style, _TOGETHER)
            return [Part(None, None, [tiler.tile(band) for band in tiler.bands([(record, record)])])]
    elif (samples * mask_heads if style is FUSED else batch * heads) * q_len * kv_len <= costs.most_cells:
        work = batch * heads * size * kv_len * (q_len + _ROWS_TO_READ_A_KEY)
        # Beside a cache there is more to skip than on a square.
        if work * (1 if kv_len < 2 * q_len else 4) < _CALLS_WORTH_A_SURVEY * costs.call:
            return _one_call(q_len, range(kv_len), MASKED)

    if q_len <= costs.line_rows and kv_len <= costs.narrowest_gap:  # however many samples there are
        return _one_call(q_len, range(kv_len), MASKED)

    table = _survey(request, costs)
    split, chosen = _TOGETHER, _tiler(request, batch, heads, size, costs, style, _TOGETHER)
    best = [chosen.bands(_lines(table, split)[0])]
    call, to_beat = chosen.call, _CLEAR_GAIN * sum(map(chosen.cost, best[0]))
    for other in _splits(table, style):
        parts = (table.shape[0] if other.by_sample else 1) * (table.shape[1] if other.by_head else 1)
        # Planning thousands of samples takes long, so two bounds come first.
        if parts * call >= to_beat or parts * call + chosen.least_cost(table) >= to_beat:
            continue
        tiler = _tiler(request, batch, heads, size, costs, style, other)
        each = [tiler.bands(lines) for lines in _lines(table, other)]
        cost = sum(tiler.cost(band) for bands in each for band in bands) / parts
        if cost < to_beat:
            split, chosen, best, to_beat = other, tiler, each, _CLEAR_GAIN * cost
    planes = itertools.product(
        range(table.shape[0]) if split.by_sample else [None],
        range(table.shape[1]) if split.by_head else [None],
    )
    return [
        Part(*plane, [chosen.tile(band) for band in bands]) for plane, bands in zip(planes, best, strict=True)
    ]


def _splits(table: Tensor, style: Style) -> list[_Split]:
    by_sample, by_head = table.shape[0] > 1, table.shape[1] > 1 and style is not WHOLE
    possible = (by_sample, by_head, by_sample and by_head)
    return list(itertools.compress((_Split(True, False), _Split(False, True), _Split(True, True)), possible))


def _tiler(
    request: Request, batch: int, heads: int, size: int, costs: Costs, style: Style, split: _Split
) -> "_Tiler":
    samples, mask_heads, q_len, _ = request.geometry.shape()
    planes = (1 if split.by_sample else samples) * (1 if split.by_head else mask_heads)
    width = (1 if split.by_sample else batch) * (heads // mask_heads if split.by_head else heads)
    if style is FUSED:  # the kernel is quickest on tall tiles, so a few planes each get the whole budget
        planes = ceil_div(planes, 8)
    return _Tiler(
        q_len, costs, style, costs.call / (width * max(size, 1)), width if style is SCORED else planes
    )


def _one_call(q_len: int, keys: range, sight: Sight) -> Plan:
    return [Part(None, None, [Tile(range(q_len), [Piece((keys,), sight)])])]


def visible(request: Request) -> Piece:
    """The keys that any row may see, as far as sizes tell. It reads no tensor."""
    q_len, kv_len = request.geometry.shape()[2:]
    loose = survey.by_sizes(request) if kv_len > q_len > 0 else None
    if loose is not None:
        table = survey.survey(loose, q_len, GPU_COSTS.narrowest_gap)
        band = _band(range(q_len), *_lines(table, _TOGETHER)[0][0], GPU_COSTS.narrowest_gap)
        if band.keys:
            is_square = band.sight is not TRIANGLE or len(band.keys[0]) == q_len
            sight = band.sight if is_square and survey.is_sizes_alone(request) else MASKED
            return _whole(band.keys, sight, GPU_COSTS)
    return Piece((range(kv_len),), MASKED)


def _whole(keys: Spans, sight: Sight, costs: Costs) -> Piece:
    """One piece for all these keys. Spans are copied together only if the gaps are far larger."""
    hull = range(keys[0].start, keys[-1].stop)
    if len(keys) > 1 and sum(map(len, keys)) > costs.most_copied * len(hull):
        return Piece((hull,), MASKED)
    return Piece(keys, sight)


def _survey(request: Request, costs: Costs) -> Tensor:
    """Off the CPU it goes by sizes alone where that will do, or where a sync is not allowed or worth it."""
    geometry, shape = request.geometry, (costs.line_rows, costs.narrowest_gap)
    if geometry.device == CPU:
        return survey.survey(request, *shape)
    loose = survey.by_sizes(request)
    is_structural = loose is not None and survey.is_sizes_and_padding(request)
    if not is_structural and geometry.rows.length > 1 and geometry.may_read_values(allow_sync=True):
        return survey.survey(request, *shape)
    if loose is None:
        return survey.unknown(request, costs.line_rows)
    table = survey.survey(loose, *shape)
    if not survey.is_sizes_alone(request):
        table[..., :SPAN_COUNT] = 0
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


def _band(rows: range, low: list[int], high: list[int], narrowest_gap: int) -> _Band:
    spans = [range(low[at], high[at + 1]) for at in range(SPANS, len(low), 2) if low[at] < high[at + 1]]
    keys = _joined(spans, narrowest_gap)
    if keys and low[CELLS] == len(rows) * sum(map(len, keys)):
        return _Band(rows, keys, max(keys, key=len), OPEN)
    is_triangle = low[IS_TRIANGLE] and low[SPANS:] == high[SPANS:]
    return _Band(rows, keys, range(high[CORE_BEGIN], low[CORE_END]), TRIANGLE if is_triangle else MASKED)


def _joined(spans: list[range], narrowest_gap: int) -> Spans:
    if len(spans) < 2:
        return tuple(spans)
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start - joined[-1].stop < narrowest_gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return tuple(joined)


class _Tiler(NamedTuple):
    """Its costs are counted in cells."""

    q_len: int
    costs: Costs
    style: Style
    call: float
    planes: int  # how many times each cell counts against the budget

    def row_cost(self, rows: int) -> int:
        return rows + min(self.costs.extra_rows, _ROWS_TO_READ_A_KEY * rows)

    def cost(self, band: _Band) -> float:
        rows, keys = len(band.rows), sum(map(len, band.keys))
        return self.call + self.row_cost(rows) * (keys - rows // 2 if band.sight is TRIANGLE else keys)

    def least_cost(self, table: Tensor) -> float:
        """What the average plane costs at the least, calls aside."""
        keys = int((table[..., SPANS + 1 :: 2] - table[..., SPANS::2]).clamp(min=0).sum())
        rows = self.row_cost(self.q_len) if table.shape[2] == 1 else self.q_len / table.shape[2]
        return keys * rows / (table.shape[0] * table.shape[1])

    def bands(self, lines: list[_Line]) -> list[_Band]:
        """Grows each band downwards for as long as one call is cheaper than two."""
        height, gap = self.costs.line_rows, self.costs.narrowest_gap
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
                and above.sight is line.sight is TRIANGLE
                and above.keys[0].start == line.keys[0].start
                and above.keys[0].stop + len(line.rows) == line.keys[0].stop
                and line.rows.stop - runs[-1][0].rows.start <= self.costs.most_rows
            )
            if continues:
                runs[-1].append(line)
            else:
                runs.append([line])
        bands = []
        for run in runs:
            first, last = run[0], run[-1]
            rows = range(first.rows.start, last.rows.stop)
            if first.sight is not TRIANGLE:
                bands.append(first)
            elif self.style is FUSED and len(rows) >= self.costs.long:
                # Left padding ends inside a line, and the rows above the tip see nothing.
                blind = max(0, len(rows) - len(last.keys[0]))
                if blind:
                    bands.append(_Band(rows[:blind], (), range(0), MASKED))
                bands.append(_Band(rows[blind:], last.keys, first.core, TRIANGLE))
            else:
                bands += [line._replace(sight=MASKED) for line in run]
        return bands

    def _merged(self, above: _Band, band: _Band) -> _Band | None:
        costs, rows = self.costs, range(above.rows.start, band.rows.stop)
        most_rows = costs.most_scored_rows if self.style is SCORED else costs.most_rows
        if len(rows) > most_rows or TRIANGLE in (above.sight, band.sight):
            return None
        keys = _joined([*above.keys, *band.keys], costs.narrowest_gap)
        is_open = above.sight is band.sight is OPEN and above.keys == band.keys
        core = range(max(above.core.start, band.core.start), min(above.core.stop, band.core.stop))
        both = _Band(rows, keys, core, OPEN if is_open else MASKED)
        # A bias must fit its budget: whole, or in pieces that are still worth a call.
        keys_at_once = sum(map(len, keys))
        if self.style is not WHOLE:
            keys_at_once = min(keys_at_once, costs.long)
        budget = costs.most_cells * (32 if self.style is WHOLE else 1)
        fits = (is_open and self.style is not SCORED) or self.planes * len(rows) * keys_at_once <= budget
        return both if fits and self.cost(both) <= self.cost(above) + self.cost(band) else None

    def tile(self, band: _Band) -> Tile:
        rows, keys, core, sight = band
        if self.style is WHOLE:
            # Rows that see nothing get one hidden key, which keeps them in the autograd graph.
            return Tile(rows, [_whole(keys, sight, self.costs) if keys else Piece((range(1),), MASKED)])
        if sight is TRIANGLE:
            before, square = keys[0][: -len(rows)], keys[0][-len(rows) :]
            return Tile(rows, [*self._pieces(rows, [before], OPEN), Piece((square,), TRIANGLE)])
        if sight is MASKED and len(core) >= 2 * self.costs.long:
            rest = [
                outside
                for span in keys
                for outside in (
                    range(span.start, min(span.stop, core.start)),
                    range(max(span.start, core.stop), span.stop),
                )
            ]
            return Tile(rows, self._pieces(rows, [core], OPEN) + self._pieces(rows, rest, MASKED))
        return Tile(rows, self._pieces(rows, list(keys), sight))

    def _pieces(self, rows: range, spans: list[range], sight: Sight) -> list[Piece]:
        """Cuts long spans to the budget, and gathers those that are cheaper to copy than to call."""
        costs, height = self.costs, len(rows)
        if sight is OPEN and self.style is FUSED:  # only its gradients take memory
            most = costs.most_cells * 16 // height
        else:
            most = costs.most_cells // (self.planes * height)
        most = max(most, 4 * costs.narrowest_gap)
        worth_a_call = 2 * self.call / _ROWS_TO_COPY_A_KEY + 4 * height
        pieces, gathered, count = [], list[range](), 0
        for span in spans:
            if len(span) >= min(worth_a_call, most):
                step = ceil_div(len(span), ceil_div(len(span), most))
                pieces += [Piece((span[at : at + step],), sight) for at in range(0, len(span), step)]
            elif span:
                if count + len(span) > most:
                    pieces.append(Piece(tuple(gathered), sight))
                    gathered, count = [], 0
                gathered.append(span)
                count += len(span)
        return [*pieces, Piece(tuple(gathered), sight)] if gathered else pieces
