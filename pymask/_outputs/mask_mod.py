"""The mask_mod of a BlockMask. FlexAttention inlines it in its inner loop, so it must be light.

Whatever depends on one side alone is worked out here, in linear time. Tests of positions are left as
index arithmetic, and the rest as values that a row or a column looks up.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .._backends import native
from .._backends.request import Request
from .._core import primitives as p
from .._core.checks import INT64_MAX, INT64_MIN
from .._core.expression import AllOf, Branch, ByHead, Not, map_leaves
from .._core.geometry import Axis, as_column, as_rows
from .._core.opcodes import LISTED
from .._core.primitives import Lowered, Primitive, Source
from .._core.rules import count_at_most, earlier_by, later_by, read
from .._core.tracing import statically_known_true
from .mask_mod_lookups import LookupWriter
from .scripts import B_IDX, H_IDX, KV_IDX, Q_IDX


def mask_mod_for(
    request: Request, block_rows: int, block_columns: int
) -> tuple[Callable[..., Tensor], Request]:
    """The mask_mod, and the same request with its tables, which are quicker to read than long lists."""
    writer = _Writer(request, block_rows, block_columns)
    mask_mod = writer.script.finish(writer.node(request.lowered()))
    if writer.tables:
        request = request.with_lowering(
            map_leaves(request.lowered(), lambda test: writer.tables.get(test, test))
        )
    return mask_mod, request


def _is_causal(node: Lowered) -> bool:
    """Whether it surely hides every `k > q`."""
    if isinstance(node, AllOf):
        return any(_is_causal(part) for part in node.parts)
    if isinstance(node, Branch):
        return not isinstance(node, Not) and all(_is_causal(part) for part in node.parts)
    if isinstance(node, p.Band):
        return node.on_positions() and node.right is not None and statically_known_true(node.right == 0)
    return isinstance(node, p.Sinks) and node.on_positions()


class _Writer(LookupWriter):
    def node(self, node: Lowered, is_causal: bool = False) -> int:
        """Writes an expression. With `is_causal`, its result matters only where `k <= q`."""
        if not isinstance(node, Branch):
            return self.test(node, is_causal)
        has_causal_part = isinstance(node, AllOf) and _is_causal(node) and self.columns.placing != LISTED
        parts = [self.node(part, is_causal or has_causal_part) for part in node.parts]
        if isinstance(node, Not):
            return self.emit("invert", parts[0])
        if isinstance(node, ByHead):
            for head, choice in enumerate(node.choices):
                is_own = self.emit("eq", H_IDX, self.script.constant(head))
                parts.append(self.emit("and_", is_own, parts[choice]))
            parts = parts[len(node.parts) :]
        return self.joined("and_" if isinstance(node, AllOf) else "or_", parts)

    def test(self, test: Primitive, is_causal: bool) -> int:
        if isinstance(test, p.Opaque):
            return self.opaque(test)
        if isinstance(test, p.KeyFlag):
            return self.flag(KV_IDX, test.key)
        if isinstance(test, p.QueryFlag):
            return self.flag(Q_IDX, test.query)
        if isinstance(test, p.KeyWithin):
            low = None if test.low == INT64_MIN else self.scalar(test.low)
            return self.key_between(test.key, low, self.scalar(test.high), per_row=False)
        if isinstance(test, p.KeyBelow):
            return self.key_between(test.key, None, as_column(test.limits), per_row=False, below="lt")
        if isinstance(test, p.SameSegment):
            return self.same_segment(test, is_causal)
        if isinstance(test, p.Ancestor):
            return self.ancestor(test)
        if isinstance(test, p.Table):
            row = self.block_of(Q_IDX, test.query, test.query_block)
            return self.byte_at(test.entries, row, self.block_of(KV_IDX, test.key, test.key_block))
        if isinstance(test, (p.Ranges, p.Selection)):
            return self.ranges(test)
        assert isinstance(test, p.Comparison)
        is_counted = test.on_positions() and self.rows.placing != LISTED and self.columns.placing != LISTED
        return self.arithmetic(test) if is_counted else self.looked_up(test, is_causal)

    def flag(self, side: int, source: Source) -> int:
        assert source.tensor is not None
        source, axis = Source(source.reads, source.tensor != 0), self.axis(side)
        flags = self.sliced(source, axis)
        return self.is_set(side, source.read(axis, self.device)[0] if flags is None else flags)

    def arithmetic(self, test: p.Comparison) -> int:
        """A comparison of counted positions, which is right at any length."""
        q, k = self.first(self.rows), self.first(self.columns)

        def diagonal(operation: str, ahead: Tensor) -> int:
            shifted = self.emit("add", Q_IDX, self.script.number(self.as_index(ahead)))
            return self.emit(operation, KV_IDX, shifted)

        if isinstance(test, p.Band):
            conditions = [] if test.left is None else [diagonal("ge", earlier_by(q - k, test.left))]
            conditions += [] if test.right is None else [diagonal("le", later_by(q - k, test.right))]
            return self.joined("and_", conditions)
        if isinstance(test, p.Sinks):
            sinks = self.key_between(test.key, self.scalar(0), self.scalar(test.size - 1), per_row=False)
            return self.emit("and_", sinks, diagonal("le", q - k))
        assert isinstance(test, (p.SameChunk, p.UpToChunk, p.SameResidue))
        # Whole chunks are taken out of both offsets, which leaves small numbers of at least zero.
        size = min(test.size, 2**62)
        column, row = self.past_chunk(KV_IDX, k, size), self.past_chunk(Q_IDX, q, size)
        if isinstance(test, p.SameResidue):
            divisor = self.divisor(size)
            return self.emit("eq", self.emit("mod", column, divisor), self.emit("mod", row, divisor))
        chunks_ahead = self.script.number(self.as_index(q // size - k // size))
        of_query = self.emit("add", self.divided(row, size), chunks_ahead)
        return self.emit(
            "le" if isinstance(test, p.UpToChunk) else "eq", self.divided(column, size), of_query
        )

    def looked_up(self, test: p.Comparison, is_causal: bool) -> int:
        """A comparison of values that each side looks up."""
        is_equality = (
            isinstance(test, p.Band)
            and statically_known_true(test.left == 0)
            and statically_known_true(test.right == 0)
        )
        if is_equality:
            if test.key.holds_run_starts and self.prefers_bounds(is_causal):
                return self.own_document(test, is_causal)
            of_rows, of_columns = self.sliced(test.query, self.rows), self.sliced(test.key, self.columns)
            if (
                of_rows is not None
                and of_columns is not None
                and of_rows.dtype == of_columns.dtype == torch.int32
            ):
                return self.equal(of_rows, of_columns, is_shared=self.is_symmetric(test))
        q, has_query = self.read(test.query, self.rows)
        is_order = isinstance(test, p.UpToChunk)
        if isinstance(test, p.Band) and test.left is None and test.right is not None:
            q, is_order = later_by(q, test.right), True
        elif isinstance(test, (p.Band, p.Sinks)) and not is_equality:
            return self.key_between(test.key, *_bounds(test, q, has_query))
        k, has_key = self.read(test.key, self.columns)
        if isinstance(test, p.SameGroup):  # no query's value is a key's unless both are in a group
            q, k = q.clamp(min=-1), torch.where(k < 0, -2, k)
        elif isinstance(test, p.SameResidue):
            q, k = q % test.size, k % test.size
        elif isinstance(test, (p.SameChunk, p.UpToChunk)):
            q, k = q // test.size, k // test.size
        if is_order and has_query is None and has_key is None:
            return self.emit("le", self.along(KV_IDX, k), self.along(Q_IDX, q))
        # Ranks keep the order, and first indices keep equality. Both leave room for values that fail.
        both = torch.cat([q.flatten(), k.flatten()])
        if is_order:
            both = torch.searchsorted(both.sort().values, both)
        else:
            both = self.request.backend.first_indices(both[None])[0]
        q, k = both[: q.numel()].view(q.shape), both[q.numel() :].view(k.shape)
        q = q if has_query is None else torch.where(has_query, q, -1)
        k = k if has_key is None else torch.where(has_key, k, torch.iinfo(k.dtype).max)
        return self.emit("ge" if is_order else "eq", self.along(Q_IDX, q), self.along(KV_IDX, k))

    def is_symmetric(self, test: p.Comparison) -> bool:
        """Whether each row reads what the column of its index does."""
        rows, columns = self.rows, self.columns
        return (
            test.query.tensor is test.key.tensor
            and statically_known_true(rows.offset == columns.offset)
            and statically_known_true(rows.length == columns.length)
        )

    def equal(self, of_rows: Tensor, of_columns: Tensor, is_shared: bool) -> int:
        """Tests that the row's entry is the column's. With `is_shared`, one table serves both."""
        # With the column's first, Triton spills twice as much for sm_100.
        if not is_shared:
            return self.emit("eq", self.along(Q_IDX, of_rows), self.along(KV_IDX, of_columns))
        entry = self.reader(of_rows, (Q_IDX, KV_IDX))
        return self.emit("eq", entry(Q_IDX), entry(KV_IDX))

    def prefers_bounds(self, is_causal: bool) -> bool:
        """Whether a row should look up its document's bounds, where it could compare ids.

        Flex's FlashAttention 4 backend has a fast path for bounds, but Triton spills on two of them.
        """
        has_runs = self.geometry.has_kernels and self.columns.placing != LISTED
        return has_runs and (is_causal or self.device.type != "cuda")

    def own_document(self, test: Primitive, is_causal: bool) -> int:
        """Tests that the key is in the one run that `test` gives the row. A causal key cannot be past it."""
        if is_causal and isinstance(test, p.Band) and self.columns.places is None:
            starts = self.sliced(test.query, self.rows)
            if starts is not None and statically_known_true(self.columns.offset == 0):
                return self.emit("ge", KV_IDX, self.along(Q_IDX, starts))
        if statically_known_true(self.columns.length == 0):
            return self.joined("or_", [])
        alone = Request(self.request.source, replace(self.geometry, heads=1), native, lowering=test)
        _, _, starts, ends = native.row_runs(alone, 1)
        has_started = self.emit("ge", KV_IDX, self.along(Q_IDX, starts[..., 0]))
        if is_causal:
            return has_started
        return self.emit("and_", has_started, self.emit("lt", KV_IDX, self.along(Q_IDX, ends[..., 0])))

    def same_segment(self, test: p.SameSegment, is_causal: bool) -> int:
        if self.prefers_bounds(is_causal):
            return self.own_document(test, is_causal)
        boundaries = as_rows(test.boundaries).long()
        of_query, of_key = (count_at_most(boundaries, places) for places in self.geometry.positions())
        of_query = torch.where((of_query > 0) & (of_query < boundaries.shape[1]), of_query, -1)
        return self.equal(of_query.int(), of_key.int(), is_shared=False)

    def ancestor(self, test: p.Ancestor) -> int:
        ranks = self.request.ranks(test.parents)[:, 0]
        start = self.scalar(test.start) if test.shift is None else as_column(test.shift) + test.start
        nodes = ranks.shape[1]

        def descendants(axis: Axis) -> tuple[Tensor, Tensor, Tensor]:
            node = axis.positions(self.device).clamp(min=INT64_MIN // 2) - start
            (entry, in_tree), (last, _) = read(ranks[..., 0], node), read(ranks[..., 1], node)
            return torch.where(in_tree, entry, node), torch.where(in_tree, last, nodes - 1), node < nodes

        (own, _, exists), (first, last, has_key) = descendants(self.rows), descendants(self.columns)
        rank = self.along(Q_IDX, torch.where(exists, own, nodes))
        first, last = _emptied(first, last, has_key)
        return self.emit(
            "and_",
            self.emit("le", self.along(KV_IDX, first), rank),
            self.emit("le", rank, self.along(KV_IDX, last)),
        )

    def opaque(self, test: p.Opaque) -> int:
        arguments, conditions = [], []
        for index, is_own in ((B_IDX, test.has_samples), (H_IDX, test.has_heads)):
            arguments.append(index if is_own else self.emit("mul", index, self.script.constant(0)))
        for side, source in ((Q_IDX, test.query), (KV_IDX, test.key)):
            axis = self.axis(side)
            if source.tensor is None and (source.is_by_index() or axis.placing != LISTED):
                arguments.append(self.counted(side, None if source.is_by_index() else axis))
                continue
            values, present = self.read(source, axis)
            arguments.append(self.along(side, values))
            conditions += [] if present is None else [self.is_set(side, present)]
        return self.joined("and_", [self.script.call(test.function, *arguments), *conditions])

    def counted(self, side: int, axis: Axis | None) -> int:
        """The row's or column's index as int64, or with `axis` its position. It is right at any length."""
        if axis is None or (axis.places is None and statically_known_true(axis.offset == 0)):
            return self.emit("long", side)
        return self.emit("add", self.emit("long", side), self.script.number(self.first(axis)))


def _bounds(test: p.Band | p.Sinks, q: Tensor, has_query: Tensor | None) -> tuple[Tensor, Tensor]:
    """The least and greatest value of a key that each query sees."""
    if isinstance(test, p.Sinks):
        low, high = torch.zeros_like(q), q.clamp(max=test.size - 1)
    else:
        low = torch.full_like(q, INT64_MIN) if test.left is None else earlier_by(q, test.left)
        high = torch.full_like(q, INT64_MAX) if test.right is None else later_by(q, test.right)
    return (low, high) if has_query is None else _emptied(low, high, has_query)


def _emptied(low: Tensor, high: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(keep, low, 1), torch.where(keep, high, 0)
