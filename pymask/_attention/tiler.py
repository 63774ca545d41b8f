"""Joins blocks of queries into tiles, and cuts each tile's keys into blocks, by a model of their cost."""

from typing import NamedTuple

from .._core.checks import ceil_div
from .kv_ranges import CELLS, COMMON_BEGIN, COMMON_END, IS_CAUSAL, RANGES
from .plan import CAUSAL, FLASH, FULL, MATH, PARTIAL, SDPA, Block, BlockKind, Kernel, KvRanges, Tile

# What moving a key costs, in rows of queries that attend to it.
ROWS_TO_READ_A_KEY, _ROWS_TO_COPY_A_KEY = 8, 16
# Blocks may exceed `max_cells` by these: SDPA's cannot be cut, and one without a bias holds only gradients.
_SDPA_BIAS_FACTOR, _UNMASKED_FACTOR = 32, 16


class Costs(NamedTuple):
    call: float  # the time of a kernel's call, in multiply-adds
    extra_rows: int  # a call is as slow as if it had this many more queries
    q_block_size: int  # tiles are whole numbers of this many rows
    max_rows: int  # in a tile
    max_math_rows: int  # in a tile of the MATH kernel
    max_cells: int  # in one block's bias or scores
    min_unmasked: int  # rows that are worth a causal call, and keys that are worth a call without a mask
    min_gap: int  # skipping fewer keys saves less than it costs
    max_gathered_share: float = 1  # SDPA's ranges are copied together if they are this share of their hull
    # These are for clusters, which only the CPU has.
    gather_call: float = 5e6  # like `call`, with the gathers before it and the scatter after
    gather_rows: int = 10  # like `extra_rows`
    cluster: int = 300  # the cells that each cluster costs besides
    max_cluster_rows: int = 256
    min_cluster_gain: float = 2  # they are looked for where tiles cost this many times what full ones would
    max_gathered: int = 2**19  # elements of queries and keys in one call, so that they stay in the cache


class Rows(NamedTuple):
    """Some rows and the keys that they see, before those are cut into blocks."""

    rows: range
    keys: KvRanges
    common: range  # keys that every row sees
    kind: BlockKind

    @staticmethod
    def of(rows: range, low: list[int], high: list[int], min_gap: int) -> "Rows":
        """Reads the least and greatest of each field of kv_ranges, over the planes that share the rows."""
        ranges = [range(low[at], high[at + 1]) for at in range(RANGES, len(low), 2) if low[at] < high[at + 1]]
        keys = _joined(ranges, min_gap)
        if keys and low[CELLS] == len(rows) * sum(map(len, keys)):
            return Rows(rows, keys, max(keys, key=len), FULL)
        is_causal = low[IS_CAUSAL] and low[RANGES:] == high[RANGES:]
        return Rows(rows, keys, range(high[COMMON_BEGIN], low[COMMON_END]), CAUSAL if is_causal else PARTIAL)


def one_block(keys: KvRanges, kind: BlockKind, costs: Costs) -> Block:
    """One block for all these keys. It takes in the gaps, unless those are far larger."""
    hull = range(keys[0].start, keys[-1].stop)
    if len(keys) > 1 and sum(map(len, keys)) > costs.max_gathered_share * len(hull):
        return Block((hull,), PARTIAL)
    return Block(keys, kind)


def _joined(ranges: list[range], min_gap: int) -> KvRanges:
    joined: list[range] = []
    for keys in sorted(ranges, key=lambda keys: keys.start):
        if joined and keys.start - joined[-1].stop < min_gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, keys.stop))
        else:
            joined.append(keys)
    return tuple(joined)


class Tiler(NamedTuple):
    """Tiles one partition. It counts costs in cells of one plane."""

    q_len: int
    costs: Costs
    kernel: Kernel
    call: float  # the cost of a kernel's call
    planes: int  # how many times each cell counts against `costs.max_cells`

    def row_cost(self, rows: int) -> int:
        return rows + min(self.costs.extra_rows, ROWS_TO_READ_A_KEY * rows)

    def cost(self, group: Rows) -> float:
        rows, keys = len(group.rows), sum(map(len, group.keys))
        return self.call + self.row_cost(rows) * (keys - rows // 2 if group.kind is CAUSAL else keys)

    def grouped(self, q_blocks: list[tuple[list[int], list[int]]]) -> list[Rows]:
        """Grows each group of rows downwards for as long as one call is cheaper than two."""
        height, gap = self.costs.q_block_size, self.costs.min_gap
        finest = [
            Rows.of(range(index * height, min((index + 1) * height, self.q_len)), low, high, gap)
            for index, (low, high) in enumerate(q_blocks)
        ]
        groups: list[Rows] = []
        for group in self._with_long_triangles(finest):
            both = self._merged(groups[-1], group) if groups else None
            if both is None:
                groups.append(group)
            else:
                groups[-1] = both
        return groups

    def _with_long_triangles(self, q_blocks: list[Rows]) -> list[Rows]:
        """Joins the blocks of each long causal triangle. A causal kernel wastes too much on a short one."""
        runs: list[list[Rows]] = []
        for own in q_blocks:
            above = runs[-1][-1] if runs else own
            continues = (
                above is not own
                and above.kind is own.kind is CAUSAL
                and above.keys[0].start == own.keys[0].start
                and above.keys[0].stop + len(own.rows) == own.keys[0].stop
                and own.rows.stop - runs[-1][0].rows.start <= self.costs.max_rows
            )
            if continues:
                runs[-1].append(own)
            else:
                runs.append([own])
        groups = []
        for run in runs:
            first, last = run[0], run[-1]
            rows = range(first.rows.start, last.rows.stop)
            if first.kind is not CAUSAL:
                groups.append(first)
            elif self.kernel is FLASH and len(rows) >= self.costs.min_unmasked:
                # Left padding ends inside a block, and the rows above the tip see nothing.
                empty = max(0, len(rows) - len(last.keys[0]))
                if empty:
                    groups.append(Rows(rows[:empty], (), range(0), PARTIAL))
                groups.append(Rows(rows[empty:], last.keys, first.common, CAUSAL))
            else:
                groups += [own._replace(kind=PARTIAL) for own in run]
        return groups

    def _merged(self, above: Rows, below: Rows) -> Rows | None:
        costs, rows = self.costs, range(above.rows.start, below.rows.stop)
        max_rows = costs.max_math_rows if self.kernel is MATH else costs.max_rows
        if len(rows) > max_rows or CAUSAL in (above.kind, below.kind):
            return None
        keys = _joined([*above.keys, *below.keys], costs.min_gap)
        is_full = above.kind is below.kind is FULL and above.keys == below.keys
        common = range(max(above.common.start, below.common.start), min(above.common.stop, below.common.stop))
        both = Rows(rows, keys, common, FULL if is_full else PARTIAL)
        # A bias must fit its budget: whole, or in blocks that are still worth a call.
        keys_at_once, budget = sum(map(len, keys)), costs.max_cells * _SDPA_BIAS_FACTOR
        if self.kernel is not SDPA:
            keys_at_once, budget = min(keys_at_once, costs.min_unmasked), costs.max_cells
        fits = (is_full and self.kernel is not MATH) or self.planes * len(rows) * keys_at_once <= budget
        return both if fits and self.cost(both) <= self.cost(above) + self.cost(below) else None

    def tile(self, group: Rows) -> Tile:
        rows, keys, common, kind = group
        if self.kernel is SDPA:
            # Rows that see nothing get one hidden key, which keeps them in the autograd graph.
            return Tile(rows, [one_block(keys, kind, self.costs) if keys else Block((range(1),), PARTIAL)])
        if kind is CAUSAL:
            before, square = keys[0][: -len(rows)], keys[0][-len(rows) :]
            return Tile(rows, [*self._blocks(rows, [before], FULL), Block((square,), CAUSAL)])
        if kind is PARTIAL and len(common) >= 2 * self.costs.min_unmasked:
            rest: list[range] = []
            for own in keys:
                rest += (
                    range(own.start, min(own.stop, common.start)),
                    range(max(own.start, common.stop), own.stop),
                )
            return Tile(rows, self._blocks(rows, [common], FULL) + self._blocks(rows, rest, PARTIAL))
        return Tile(rows, self._blocks(rows, list(keys), kind))

    def _blocks(self, rows: range, ranges: list[range], kind: BlockKind) -> list[Block]:
        """Cuts long ranges to the budget, and gathers those that are cheaper to copy than to call."""
        costs, height = self.costs, len(rows)
        if kind is FULL and self.kernel is FLASH:
            max_keys = costs.max_cells * _UNMASKED_FACTOR // height
        else:
            max_keys = costs.max_cells // (self.planes * height)
        # However tall the tile is, a block may hold a few gaps' worth of keys.
        max_keys = max(max_keys, 4 * costs.min_gap)
        # A range of this many keys gets its own call. Shorter ones are copied together.
        worth_a_call = 2 * self.call / _ROWS_TO_COPY_A_KEY + 4 * height
        blocks, gathered, count = [], list[range](), 0
        for keys in filter(None, ranges):
            if len(keys) >= min(worth_a_call, max_keys):
                step = ceil_div(len(keys), ceil_div(len(keys), max_keys))
                blocks += [Block((keys[at : at + step],), kind) for at in range(0, len(keys), step)]
                continue
            if count + len(keys) > max_keys:
                blocks.append(Block(tuple(gathered), kind))
                gathered, count = [], 0
            gathered.append(keys)
            count += len(keys)
        return [*blocks, Block(tuple(gathered), kind)] if gathered else blocks
