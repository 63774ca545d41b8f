"""The mask_mod of a BlockMask. FlexAttention inlines it in its inner loop, so it must be light.

Whatever depends on one side alone is worked out here, in linear time. Tests of positions are left as
index arithmetic, and the rest as bounds that a row looks up. Flags are int32, since bools spill on a GPU.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core import primitives as p
from .._core.checks import INT64_MAX, INT64_MIN
from .._core.expression import AllOf, Branch, ByHead, Not
from .._core.geometry import Axis, as_column, as_rows
from .._core.primitives import Lowered, Primitive, Source
from .._core.rules import count_at_most, earlier_by, later_by, read
from .._core.tracing import surely
from .._core.wire import LISTED
from .scripts import COLUMN, HEAD, ROW, SAMPLE, Script

_MOST_UNROLLED_RANGES = 8
_MOST_PADDING = 1024
_LARGEST_INT32_TABLE = 2**24


def mask_mod_for(request: Request, block_rows: int, block_columns: int) -> Callable[..., Tensor]:
    writer = _Writer(request, block_rows, block_columns)
    return writer.script.finish(writer.node(request.lowered()))


def _planes(values: Tensor) -> Tensor:
    return values if values.dim() == 3 else values[:, None]


class _Writer:
    def __init__(self, request: Request, block_rows: int, block_columns: int) -> None:
        self.request, self.geometry = request, request.geometry
        self.rows, self.columns, self.device = self.geometry.rows, self.geometry.columns, self.geometry.device
        self.script = Script(self.geometry.has_values())
        self.do = self.script.do
        self.blocks = {ROW: min(block_rows, _MOST_PADDING), COLUMN: min(block_columns, _MOST_PADDING)}
        # Indices are int32 in the kernels, and adding a bound to one must not overflow.
        is_long = surely(self.rows.length > 2**29) or surely(self.columns.length > 2**29)
        self.index_type, self.far = (torch.int64, 2**40) if is_long else (torch.int32, 2**30)

    def node(self, node: Lowered) -> int:
        if not isinstance(node, Branch):
            return self.test(node)
        parts = [self.node(part) for part in node.parts]
        if isinstance(node, Not):
            return self.do("invert", parts[0])
        if isinstance(node, ByHead):
            for head, choice in enumerate(node.choices):
                is_own = self.do("eq", HEAD, self.script.constant(head))
                parts.append(self.do("and_", is_own, parts[choice]))
            parts = parts[len(node.parts) :]
        return self.joined("and_" if isinstance(node, AllOf) else "or_", parts)

    def joined(self, operation: str, parts: list[int]) -> int:
        if not parts:
            always = self.do("ge", COLUMN, self.script.constant(0))
            return always if operation == "and_" else self.do("invert", always)
        result = parts[0]
        for part in parts[1:]:
            result = self.do(operation, result, part)
        return result

    def test(self, test: Primitive) -> int:
        if isinstance(test, p.Opaque):
            return self.opaque(test)
        if isinstance(test, p.KeyFlag):
            return self.flag(COLUMN, test.key)
        if isinstance(test, p.QueryFlag):
            return self.flag(ROW, test.query)
        if isinstance(test, p.KeyWithin):
            low = None if test.low == INT64_MIN else self.full(test.low)
            return self.key_between(test.key, low, self.full(test.high), per_row=False)
        if isinstance(test, p.KeyBelow):
            return self.key_between(test.key, None, as_column(test.limits), per_row=False, below="lt")
        if isinstance(test, p.SameSegment):
            boundaries = as_rows(test.boundaries).long()
            passed = count_at_most(boundaries, self.rows.positions(self.device))
            (low, has_low), (after, has_after) = read(boundaries, passed - 1), read(boundaries, passed)
            return self.key_between(p.POSITION, *_emptied(low, after - 1, has_low & has_after))
        if isinstance(test, p.Ancestor):
            return self.ancestor(test)
        if isinstance(test, p.Table):
            return self.table(test)
        if isinstance(test, (p.Ranges, p.Selection)):
            return self.ranges(test)
        assert isinstance(test, p.Comparison)
        is_counted = test.on_positions() and self.rows.placing != LISTED and self.columns.placing != LISTED
        return self.arithmetic(test) if is_counted else self.looked_up(test)

    # Sides

    def full(self, number: int) -> Tensor:
        return torch.full((1, 1), number, device=self.device)

    def first(self, axis: Axis) -> Tensor:
        """The position of index 0, `[b, 1]`, on an axis that is not listed."""
        return self.full(axis.offset) if axis.places is None else as_column(axis.places.tensor) + axis.offset

    def as_index(self, values: Tensor) -> Tensor:
        return values.clamp(-self.far, self.far).to(self.index_type)

    def along(self, side: int, values: Tensor) -> int:
        """The entry of `[b, N]` or `[b, h, N]` at the row or column. Kernels read whole blocks."""
        return self.script.reader(F.pad(_planes(values), (0, -values.shape[-1] % self.blocks[side])))(side)

    def is_set(self, side: int, flags: Tensor) -> int:
        return self.do("ne", self.along(side, flags.int()), self.script.constant(0))

    def axis(self, side: int) -> Axis:
        return self.rows if side == ROW else self.columns

    def flag(self, side: int, source: Source) -> int:
        assert source.tensor is not None
        flags = Source(source.reads, source.tensor != 0).read(self.axis(side), self.device)[0]
        return self.is_set(side, flags)

    def key_between(
        self, key: Source, low: Tensor | None, high: Tensor | None, per_row: bool = True, below: str = "le"
    ) -> int:
        """The bounds are for each row, or `[b, 1]`."""
        conditions: list[int] = []
        if key.is_position() and self.columns.placing != LISTED:
            value, first = COLUMN, self.first(self.columns)
            low, high = (
                None
                if bound is None
                else self.as_index(_planes(bound).clamp(-(2**62), 2**62) - _planes(first))
                for bound in (low, high)
            )
        else:
            values, present = self.read(key, self.columns)
            value = self.along(COLUMN, values)
            conditions += [] if present is None else [self.is_set(COLUMN, present)]
        for operation, bound in (("ge", low), (below, high)):
            if bound is not None:
                own = self.along(ROW, bound) if per_row else self.script.number(bound)
                conditions.append(self.do(operation, value, own))
        return self.joined("and_", conditions)

    def read(self, source: Source, axis: Axis) -> tuple[Tensor, Tensor | None]:
        values, present = source.read(axis, self.device)
        if source.tensor is not None and axis is self.columns and axis.places is None:
            is_covered = surely(axis.offset >= 0) and surely(
                axis.offset + axis.length <= source.tensor.shape[-1]
            )
            present = None if is_covered else present
        return values, present

    # Tests

    def arithmetic(self, test: p.Comparison) -> int:
        """A comparison of counted positions, which is right at any length."""
        q, k = self.first(self.rows), self.first(self.columns)

        def diagonal(operation: str, ahead: Tensor) -> int:
            return self.do(operation, COLUMN, self.do("add", ROW, self.script.number(self.as_index(ahead))))

        if isinstance(test, p.Band):
            conditions = [] if test.left is None else [diagonal("ge", earlier_by(q - k, test.left))]
            conditions += [] if test.right is None else [diagonal("le", later_by(q - k, test.right))]
            return self.joined("and_", conditions)
        if isinstance(test, p.Sinks):
            sinks = self.key_between(test.key, self.full(0), self.full(test.size - 1), per_row=False)
            return self.do("and_", sinks, diagonal("le", q - k))
        assert isinstance(test, (p.SameChunk, p.UpToChunk, p.SameResidue))
        # Inductor divides by a constant far quicker. Adding multiples of it keeps both sides above zero.
        size = min(test.size, 2**62)
        base = torch.minimum(q, k) // size * size
        operation = "mod" if isinstance(test, p.SameResidue) else "floordiv"
        divisor = (
            self.script.constant(int(size))
            if self.geometry.has_values()
            else self.script.number(self.full(size))
        )
        of_key, of_query = (
            self.do(operation, self.do("add", side, self.script.number(first - base)), divisor)
            for side, first in ((COLUMN, k), (ROW, q))
        )
        return self.do("le" if isinstance(test, p.UpToChunk) else "eq", of_key, of_query)

    def looked_up(self, test: p.Comparison) -> int:
        q, present = self.read(test.query, self.rows)
        key = test.key
        low: Tensor | None
        high: Tensor | None
        if isinstance(test, p.Band):
            runs = self.runs_of(test)
            if runs is not None:
                own = read(runs, self.rows.positions(self.device))[0]
                sizes = runs.new_zeros(runs.shape[0], runs.shape[1] + 1)
                sizes = sizes.scatter_add(1, runs, torch.ones_like(runs)).expand(own.shape[0], -1)
                after = sizes.cumsum(1).gather(1, own)
                key, low, high = p.POSITION, after - sizes.gather(1, own), after - 1
            else:
                low = None if test.left is None else earlier_by(q, test.left)
                high = None if test.right is None else later_by(q, test.right)
        elif isinstance(test, p.Sinks):
            low, high = torch.zeros_like(q), q.clamp(max=test.size - 1)
        elif isinstance(test, p.SameGroup):
            low, high = q.clamp(min=0), q
        else:
            assert isinstance(test, (p.SameChunk, p.UpToChunk, p.SameResidue))
            k, has_key = self.read(key, self.columns)
            is_residue = isinstance(test, p.SameResidue)
            of_query, of_key = (
                values % test.size if is_residue else values // test.size for values in (q, k)
            )
            operation = "le" if isinstance(test, p.UpToChunk) else "eq"
            holds = self.do(operation, self.along(COLUMN, of_key), self.along(ROW, of_query))
            flags = [
                self.is_set(side, has) for side, has in ((ROW, present), (COLUMN, has_key)) if has is not None
            ]
            return self.joined("and_", [holds, *flags])
        if present is not None:
            low = torch.full_like(q, INT64_MIN) if low is None else low
            low, high = _emptied(low, torch.full_like(q, INT64_MAX) if high is None else high, present)
        return self.key_between(key, low, high)

    def runs_of(self, test: p.Band) -> Tensor | None:
        """The documents' numbers, from 0 to N, if they are known to be contiguous without a sync."""
        ids = test.shared_ids()
        if ids is None or test.key.counts_runs:
            return None if ids is None else as_rows(ids)
        if not self.geometry.may_read_values(allow_sync=False):
            return None
        ids = as_rows(ids).long()
        starts = torch.cat([torch.ones_like(ids[:, :1], dtype=torch.bool), ids[:, 1:] != ids[:, :-1]], dim=1)
        firsts = [own[is_first] for own, is_first in zip(ids, starts, strict=True)]
        return starts.cumsum(1) if all(len(own.unique()) == len(own) for own in firsts) else None

    def ancestor(self, test: p.Ancestor) -> int:
        ranks = self.request.ranks(test.parents)[:, 0]
        start = self.full(test.start) if test.shift is None else as_column(test.shift) + test.start
        nodes = ranks.shape[1]

        def descendants(axis: Axis) -> tuple[Tensor, Tensor, Tensor]:
            node = axis.positions(self.device).clamp(min=INT64_MIN // 2) - start
            (entry, in_tree), (last, _) = read(ranks[..., 0], node), read(ranks[..., 1], node)
            return torch.where(in_tree, entry, node), torch.where(in_tree, last, nodes - 1), node < nodes

        (own, _, exists), (first, last, has_key) = descendants(self.rows), descendants(self.columns)
        rank = self.along(ROW, torch.where(exists, own, nodes))
        first, last = _emptied(first, last, has_key)
        return self.do(
            "and_",
            self.do("le", self.along(COLUMN, first), rank),
            self.do("le", rank, self.along(COLUMN, last)),
        )

    def table(self, test: p.Table) -> int:
        entries = test.entries.to(
            torch.int32 if surely(test.entries.numel() <= _LARGEST_INT32_TABLE) else torch.uint8
        )
        row = test.query.read(self.rows, self.device)[0] // test.query_block * entries.shape[3]
        column = test.key.read(self.columns, self.device)[0] // test.key_block
        index = self.do("add", self.along(ROW, row), self.along(COLUMN, column))
        return self.do("ne", self.script.reader(entries.flatten(2))(index), self.script.constant(0))

    def ranges(self, test: p.Ranges | p.Selection) -> int:
        key, entry = test.key, torch.arange(self.rows.length, device=self.device)
        if isinstance(test, p.Ranges):
            low, high = torch.broadcast_tensors(test.low.long(), test.high.long())
        else:
            high, entry = test.entries.long(), entry // test.query_block
            low = high.clamp(min=0)
            key = p.at_index(key.read(self.columns, self.device)[0] // test.key_block)
        count = low.shape[3]
        if count <= _MOST_UNROLLED_RANGES:
            tests = [
                self.key_between(key, low[:, :, entry, item], high[:, :, entry, item])
                for item in range(count)
            ]
            return self.joined("or_", tests)
        # A binary search for the last range that starts by the key, which carries the farthest end so far.
        levels = (count - 1).bit_length()
        low, order = low.sort(dim=3)
        high = high.gather(3, order).cummax(3).values
        spare = torch.arange(2**levels, device=self.device).clamp(max=count - 1)
        lows, highs = (self.script.reader(bounds[..., spare].flatten(2)) for bounds in (low, high))
        value = self.along(COLUMN, key.read(self.columns, self.device)[0])
        found = self.along(ROW, entry[None] * 2**levels)
        for level in reversed(range(levels)):
            step = self.script.constant(2**level)
            moves = self.do("le", lows(self.do("add", found, step)), value)
            found = self.do("add", found, self.do("mul", moves, step))
        return self.do("and_", self.do("le", lows(found), value), self.do("le", value, highs(found)))

    def opaque(self, test: p.Opaque) -> int:
        arguments, conditions = [], []
        for index, is_own in ((SAMPLE, test.has_samples), (HEAD, test.has_heads)):
            arguments.append(index if is_own else self.do("mul", index, self.script.constant(0)))
        for side, source in ((ROW, test.query), (COLUMN, test.key)):
            values, present = self.read(source, self.axis(side))
            arguments.append(self.along(side, values))
            conditions += [] if present is None else [self.is_set(side, present)]
        return self.joined("and_", [self.script.call(test.function, *arguments), *conditions])


def _emptied(low: Tensor, high: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(keep, low, 1), torch.where(keep, high, 0)
