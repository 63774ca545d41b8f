"""The mask_mod of a BlockMask. FlexAttention inlines it in its inner loop, so it must be light.

Whatever depends on one side alone is worked out here, in linear time. Tests of positions are left as
index arithmetic, and the rest as values that a row or a column looks up.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._backends.request import Request
from .._core import primitives as p
from .._core.checks import INT64_MAX, INT64_MIN
from .._core.expression import AllOf, Branch, ByHead, Not
from .._core.geometry import Axis, as_column, as_rows
from .._core.opcodes import LISTED
from .._core.primitives import Lowered, Primitive, Source
from .._core.rules import count_at_most, earlier_by, later_by, read
from .._core.tracing import statically_known_true
from .mask_mod_lookups import LookupWriter
from .scripts import B_IDX, H_IDX, KV_IDX, Q_IDX


def mask_mod_for(request: Request, block_rows: int, block_columns: int) -> Callable[..., Tensor]:
    writer = _Writer(request, block_rows, block_columns)
    return writer.script.finish(writer.node(request.lowered()))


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
            low = None if test.low == INT64_MIN else self.full(test.low)
            return self.key_between(test.key, low, self.full(test.high), per_row=False)
        if isinstance(test, p.KeyBelow):
            return self.key_between(test.key, None, as_column(test.limits), per_row=False, below="lt")
        if isinstance(test, p.SameSegment):
            return self.same_segment(as_rows(test.boundaries).long(), is_causal)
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
        flags = Source(source.reads, source.tensor != 0).read(self.axis(side), self.device)[0]
        return self.is_set(side, flags)

    def arithmetic(self, test: p.Comparison) -> int:
        """A comparison of counted positions, which is right at any length."""
        q, k = self.first(self.rows), self.first(self.columns)

        def diagonal(operation: str, ahead: Tensor) -> int:
            return self.emit(
                operation, KV_IDX, self.emit("add", Q_IDX, self.script.number(self.as_index(ahead)))
            )

        if isinstance(test, p.Band):
            conditions = [] if test.left is None else [diagonal("ge", earlier_by(q - k, test.left))]
            conditions += [] if test.right is None else [diagonal("le", later_by(q - k, test.right))]
            return self.joined("and_", conditions)
        if isinstance(test, p.Sinks):
            sinks = self.key_between(test.key, self.full(0), self.full(test.size - 1), per_row=False)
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
        q, has_query = self.read(test.query, self.rows)
        runs = self.runs_of(test) if isinstance(test, p.Band) and self.prefers_bounds(is_causal) else None
        if runs is not None:
            own = read(runs, self.rows.positions(self.device))[0]
            sizes = runs.new_zeros(runs.shape[0], runs.shape[1] + 1)
            sizes = sizes.scatter_add(1, runs, torch.ones_like(runs)).expand(own.shape[0], -1)
            after = sizes.cumsum(1).gather(1, own)
            return self.own_document(after - sizes.gather(1, own), after - 1, has_query, is_causal)
        is_equality = (
            isinstance(test, p.Band)
            and statically_known_true(test.left == 0)
            and statically_known_true(test.right == 0)
        )
        operation = "le" if isinstance(test, p.UpToChunk) else "eq"
        if isinstance(test, p.Band) and test.left is None and test.right is not None:
            q, operation = later_by(q, test.right), "le"
        elif isinstance(test, (p.Band, p.Sinks)) and not is_equality:
            return self.key_between(test.key, *_bounds(test, q, has_query))
        k, has_key = self.read(test.key, self.columns)
        if isinstance(test, p.SameGroup):  # no query's value is a key's unless both are in a group
            q, k = q.clamp(min=-1), torch.where(k < 0, -2, k)
        elif isinstance(test, p.SameResidue):
            q, k = q % test.size, k % test.size
        elif isinstance(test, (p.SameChunk, p.UpToChunk)):
            q, k = q // test.size, k // test.size
        if has_query is not None or has_key is not None:
            # Ranks keep the order, and leave room for values that fail the test.
            ascending = torch.cat([q.flatten(), k.flatten()]).sort().values
            q, k = (torch.searchsorted(ascending, values.contiguous()) for values in (q, k))
            q = q if has_query is None else torch.where(has_query, q, -1)
            k = k if has_key is None else torch.where(has_key, k, INT64_MAX)
        return self.emit(operation, self.along(KV_IDX, k), self.along(Q_IDX, q))

    def prefers_bounds(self, is_causal: bool) -> bool:
        """Whether a row should look up its document's bounds, where it could compare ids.

        Flex's FlashAttention 4 backend has a fast path for bounds, from sm_100 on. Triton spills on two.
        """
        if is_causal or self.device.type != "cuda":
            return True
        return self.geometry.has_values() and torch.cuda.get_device_capability(self.device)[0] >= 10

    def same_segment(self, boundaries: Tensor, is_causal: bool) -> int:
        passed = count_at_most(boundaries, self.rows.positions(self.device))
        (first, has_first), (after, has_after) = read(boundaries, passed - 1), read(boundaries, passed)
        if self.prefers_bounds(is_causal):
            return self.own_document(first, after - 1, has_first & has_after, is_causal)
        of_key = count_at_most(boundaries, self.columns.positions(self.device))
        of_query = torch.where(has_first & has_after, passed, -1)
        return self.emit("eq", self.along(KV_IDX, of_key), self.along(Q_IDX, of_query))

    def own_document(self, first: Tensor, last: Tensor, has_document: Tensor | None, is_causal: bool) -> int:
        """Tests that the key is in the query's own run of positions. A causal key cannot be past its end."""
        if has_document is not None:
            first = torch.where(has_document, first, INT64_MAX)
            last = torch.where(has_document, last, 0)
        return self.key_between(p.POSITION, first, None if is_causal else last)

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
            values, present = self.read(source, self.axis(side))
            arguments.append(self.along(side, values))
            conditions += [] if present is None else [self.is_set(side, present)]
        return self.joined("and_", [self.script.call(test.function, *arguments), *conditions])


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
