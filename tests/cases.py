"""Random masks and geometries, each with an answer worked out in plain Python integers."""

import functools
import itertools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from hypothesis import strategies

import pymask as pm
from pymask._backends.binding import GeometryArgs, bind

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
DTYPES = [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIGNED = [torch.int64, torch.int64, torch.int32, torch.int16]
VALID_DTYPES = [*DTYPES, *SIGNED, torch.uint8, torch.int8]
KINDS = (
    *("full", "causal", "sliding_window", "window", "valid", "lengths", "ids", "position_ids", "cu_seqlens"),
    *("groups", "chunked", "block_causal", "prefix", "dilated", "tree"),
    *(
        "neighborhood",
        "key_ranges",
        "selected",
        "from_dense",
        "query_padding",
        "query_ids",
        "document_lengths",
    ),
    *("seq_len", "global_tokens", "mask_mod", "opaque"),
)
TABLES = [
    f"{full}{side}_{part}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]
NATIVE_KINDS = tuple(kind for kind in KINDS if kind != "opaque")
POSITIONAL = (
    *("causal", "sliding_window", "window", "chunked", "block_causal", "prefix", "dilated", "neighborhood"),
    *("mask_mod", "opaque"),
)
BAND_KINDS = ("causal", "sliding_window", "window", "valid", "lengths", "prefix")

# Hypothesis draws a seed, since drawing each entry of each tensor would be most of the run.
seeds = strategies.integers(0, 2**32).map(random.Random)


def rows_of(mask):
    """Each row, of every sample and head in turn, as a word of 1 (seen) and 0."""
    seen = mask if mask.dtype is torch.bool else mask == 0
    return " ".join("".join(str(int(cell)) for cell in row) for row in seen.flatten(0, 2).tolist())


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
    as_bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    assert torch.equal(actual.view(as_bits), expected.view(as_bits))


def assert_same_tables(actual, expected):
    for name in TABLES:
        assert_same_bits(getattr(actual, name), getattr(expected, name))


def assert_same_blocks(mask, *lengths, **options):
    """The kernels' BlockMask against the fallback's."""
    assert_same_tables(
        *(mask.to_block_mask(*lengths, **options, backend=name) for name in ("native", "python"))
    )


class Cell(NamedTuple):
    sample: int
    head: int
    row: int
    column: int


@dataclass
class Case:
    mask: pm.Mask
    geometry: dict
    batch: int
    heads: int
    sees: object  # sees(cell, q, k)
    queries: list
    keys: list

    def dense(self, **options):
        return self.mask.to_dense(**self.geometry, **options)

    def expected(self):
        """A key of None is an empty slot."""
        cells = [
            k is not None and self.sees(Cell(sample, head, row, column), q, k)
            for sample in range(self.batch)
            for head in range(self.heads)
            for row, q in enumerate(self.queries[sample])
            for column, k in enumerate(self.keys[sample])
        ]
        shape = (self.batch, self.heads, self.geometry["q_len"], self.geometry["kv_len"])
        return torch.tensor(cells, dtype=torch.bool).reshape(shape)

    def request(self, backend="native"):
        return bind(self.mask._formula, GeometryArgs(**self.geometry, backend=backend))


def random_case(rng, device="cpu", longest=70, shortest=0, kinds=KINDS, batch=None, only_and=False):
    return _Generator(rng, device, longest, shortest, kinds, batch).case(only_and)


def splittable(widths, b, h, q, k):
    """This and the next work on ints too. They stand here so that they pickle."""
    return (q % 64 - k % 64 <= widths[b][h]) & (k // 3 <= q // 3) | (k == 2)


def unsplittable(widths, b, h, q, k):
    return ((q % 64) * (k % 64) % 7 < widths[b][h]) & (k <= q) | (k == 2)


def natten(x, y, n, w, s, d, causal):
    u, v, m = x // d, y // d, -(-(n - x % d) // d)
    if causal:
        return y % d == x % d and max(min(u // s * s + s - 1, m - 1) - w + 1, 0) <= v <= u
    low = min(max(min(u // s * s + s // 2, m - 1) - w // 2, 0), m - w)
    return y % d == x % d and low <= v < low + w


class _Generator:
    def __init__(self, rng, device, longest, shortest, kinds, batch):
        self.rng, self.device, self.kinds = rng, device, kinds
        self.batch = batch or rng.choice([1, 1, 2, 3])
        self.heads, self.has_heads = rng.choice([1, 1, 1, 2, 4]), False
        self.kv_len = rng.choice([shortest, 1, *(rng.randint(shortest, longest) for _ in range(14))])
        self.q_len = rng.choice(
            [shortest, 1, *[self.kv_len] * 7, *(rng.randint(1, longest) for _ in range(7))]
        )
        self.kv_offset = rng.choice([0, 0, 0, 0, rng.randint(-3, 40)])
        self.tokens = max(0, self.kv_offset + self.kv_len + rng.choice([0, 0, 3]))

    def case(self, only_and):
        rng, batch, q_len = self.rng, self.batch, self.q_len
        geometry = {"q_len": q_len, "kv_len": self.kv_len, "kv_offset": self.kv_offset, "device": self.device}
        first_keys = [self.kv_offset] * batch
        if rng.random() < 0.1:
            geometry["kv_offset"], first_keys = self.per_sample(lambda: rng.randint(-3, 40))
        first_queries = [first + self.kv_len - q_len for first in first_keys]
        style = rng.choice(["default", "default", "default", "int", "tensor", "indices"])
        self.is_aligned = style != "default" or q_len == self.kv_len
        if style == "int":
            geometry["q_offset"] = rng.choice([0, self.place()])
            first_queries = [geometry["q_offset"]] * batch
        elif style == "tensor":
            geometry["q_offset"], first_queries = self.per_sample(self.place)
        queries = [range(first, first + q_len) for first in first_queries]
        keys = [range(first, first + self.kv_len) for first in first_keys]
        if style != "default" and rng.random() < 0.3:
            del geometry["kv_offset"]
            geometry["kv_indices"], slots = self.per_token(self.slots)
            keys = [[k if k >= 0 else None for k in row] for row in slots]
        if style == "indices":
            geometry["q_indices"], queries = self.per_token(lambda: [self.place() for _ in range(q_len)])
        if style in ("tensor", "indices") and rng.random() < 0.3:
            self.tokens = rng.randint(0, self.tokens)  # only int offsets insist on a long enough tensor
        if only_and:
            mask, sees = self.band(self.kinds)
        elif rng.random() < 0.3:
            mask, sees = self.per_head(self.band) if self.heads > 1 else self.band()
        else:
            mask, sees = self.formula(rng.choice([1, 1, 2, 2, 3, 3, 4, 6] * 4 + [16, 16, 16, 64]), None)
        return Case(mask, geometry, batch, self.heads if self.has_heads else 1, sees, queries, keys)

    def slots(self):
        """A ring buffer that has wrapped, or keys in no order."""
        turn, filled = self.rng.randint(0, self.kv_len), self.rng.choice([self.kv_len, self.place()])
        ring = [(j + turn) % self.kv_len if j < filled else -1 for j in range(self.kv_len)]
        return self.rng.choice([ring, [self.place() for _ in ring]])

    def per_head(self, make):
        self.has_heads = True
        distinct = [make() for _ in range(self.rng.randint(1, self.heads))]
        chosen = [self.rng.choice(distinct) for _ in range(self.heads)]
        return pm.per_head([mask for mask, _ in chosen]), lambda c, q, k: chosen[c.head][1](c, q, k)

    def place(self):
        return self.rng.randint(-2, self.tokens + 2)

    def size(self):
        return self.rng.choice(
            [1, 2, 3, 32, 64, INT64_MAX, *(self.rng.randint(1, self.tokens + 1) for _ in range(6))]
        )

    def tensor(self, values, dtype):
        tensor = torch.tensor(values, dtype=dtype, device=self.device)
        layout = self.rng.choice(["plain", "plain", "sliced", "transposed"])
        if layout == "sliced" and tensor.dim():
            return torch.stack([torch.ones_like(tensor), tensor], dim=-1)[..., 1]
        return tensor.t().contiguous().t() if layout == "transposed" else tensor

    def per_sample(self, make):
        if self.rng.random() < 0.4:
            value = make()
            return self.tensor(self.rng.choice([value, [value]]), torch.int64), [value] * self.batch
        values = [make() for _ in range(self.batch)]
        return self.tensor(values, self.rng.choice(SIGNED)), values

    def per_token(self, make, dtypes=SIGNED):
        shared = self.rng.random() < 0.4
        rows = [make()] * self.batch if shared else [make() for _ in range(self.batch)]
        extreme = any(abs(value) > 2**14 for row in rows for value in row)
        dtype = torch.int64 if extreme else self.rng.choice(dtypes)
        return self.tensor(self.rng.choice([rows[0], rows[:1]]) if shared else rows, dtype), rows

    def runs(self, run):
        """One value for each token, from runs that `run(number, length)` makes."""
        values, longest = [], self.rng.choice([1, 5, self.tokens // 2 + 1, self.tokens + 1])
        while len(values) < self.tokens:
            values += run(len(values), self.rng.randint(1, longest))
        return values[: self.tokens]

    def ids(self):
        choices = self.rng.choice([None, None, [-1, 0, 1, 2], [INT64_MIN, INT64_MAX, INT64_MAX - 1, 0]])
        return self.runs(lambda start, length: [self.rng.choice(choices or [start])] * length)

    def position_ids(self):
        starts = self.rng.choice([[0], [0], [0, -2, 5], [INT64_MIN, INT64_MAX - 1, 0]])

        def run(_, length):
            first = self.rng.choice(starts)
            return [(first + i - INT64_MIN) % 2**64 + INT64_MIN for i in range(length)]

        return self.runs(run)

    def band(self, kinds=BAND_KINDS):
        parts = [self.leaf(self.rng.choice(kinds), None) for _ in range(self.rng.randint(1, 3))]
        mask = pm.full()
        for part, _ in parts:
            mask &= part
        return mask, lambda *cell: all(sees(*cell) for _, sees in parts)

    def formula(self, patterns, at):
        rng = self.rng
        positions = None
        if rng.random() < 0.15:
            positions, at = self.per_token(self.position_ids)
        if self.heads > 1 and patterns < 5 and rng.random() < 0.2:
            mask, sees = self.per_head(lambda: self.formula(patterns, at))
        elif patterns == 1:
            mask, sees = self.leaf(rng.choice(self.kinds), at)
        else:
            split = rng.choice([1, patterns - 1, rng.randint(1, patterns - 1)])
            (left, left_sees), (right, right_sees) = (
                self.formula(split, at),
                self.formula(patterns - split, at),
            )
            if rng.random() < 0.55:
                mask, sees = left & right, lambda *cell: left_sees(*cell) and right_sees(*cell)
            else:
                mask, sees = left | right, lambda *cell: left_sees(*cell) or right_sees(*cell)
        mask = mask if positions is None else mask.at(positions)
        return (~mask, lambda *cell: not sees(*cell)) if rng.random() < 0.15 else (mask, sees)

    def leaf(self, kind, at):
        mask, sees = getattr(self, f"_{kind}")()
        if at is None or kind not in POSITIONAL:
            return mask, sees
        if kind == "prefix":
            return mask, lambda c, q, k: self.has(k) and sees(c, None, at[c.sample][k])
        return mask, lambda c, q, k: self.has(q, k) and sees(c, at[c.sample][q], at[c.sample][k])

    def has(self, *places):
        return all(0 <= place < self.tokens for place in places)

    def _full(self):
        return pm.full(), lambda c, q, k: True

    def _causal(self):
        return pm.causal(), lambda c, q, k: k <= q

    def _sliding_window(self):
        size, sinks = self.size(), self.rng.choice([0, 0, self.size()])
        return pm.sliding_window(
            size, sinks=sinks
        ), lambda c, q, k: k <= q and (k > q - size or 0 <= k < sinks)

    def _window(self):
        left, right = (self.rng.choice([None, 0, self.size(), self.size()]) for _ in range(2))
        return pm.window(left=left, right=right), (
            lambda c, q, k: (left is None or q - left <= k) and (right is None or k <= q + right)
        )

    def _valid(self):
        ones = self.rng.choice([0.5, 0.8, 1])
        valid, rows = self.per_token(
            lambda: self.runs(lambda _, n: [int(self.rng.random() < ones)] * n), VALID_DTYPES
        )
        if valid.is_floating_point() and self.rng.random() < 0.5:
            valid = valid.masked_fill(valid == 0, -0.0)
        return pm.padding(valid), lambda c, q, k: self.has(k) and rows[c.sample][k] != 0

    def _lengths(self):
        lengths, values = self.per_sample(self.place)
        return pm.padding(lengths=lengths), lambda c, q, k: k < values[c.sample]

    def _ids(self):
        ids, rows = self.per_token(self.ids)
        return pm.documents(ids), lambda c, q, k: self.has(q, k) and rows[c.sample][q] == rows[c.sample][k]

    def _position_ids(self):
        position_ids, rows = self.per_token(self.position_ids)

        def sees(c, q, k):
            return self.has(q, k) and all(
                rows[c.sample][i + 1] == rows[c.sample][i] + 1 for i in range(min(q, k), max(q, k))
            )

        return pm.documents(position_ids=position_ids), sees

    def _cu_seqlens(self):
        ends = sorted([0, *(max(0, self.place()) for _ in range(self.rng.randint(0, 6)))])
        mask = pm.documents(cu_seqlens=self.tensor(ends, self.rng.choice(SIGNED)))
        return mask, lambda c, q, k: any(a <= q < z and a <= k < z for a, z in itertools.pairwise(ends))

    def _groups(self):
        ids, rows = self.per_token(self.ids)
        return pm.groups(ids), lambda c, q, k: self.has(q, k) and rows[c.sample][q] == rows[c.sample][k] >= 0

    def _global_tokens(self):
        flags, rows = self.per_token(
            lambda: self.runs(lambda _, n: [int(self.rng.random() < 0.2)] * n), VALID_DTYPES
        )
        return pm.global_tokens(flags), lambda c, q, k: any(self.has(i) and rows[c.sample][i] for i in (q, k))

    def _chunked(self):
        size = self.size()
        return pm.chunked(size), lambda c, q, k: q // size == k // size

    def _block_causal(self):
        size = self.size()
        return pm.block_causal(size), lambda c, q, k: k // size <= q // size

    def _prefix(self):
        if self.rng.random() < 0.5:
            length = self.size()
            return pm.prefix(length), lambda c, q, k: k < length
        lengths, values = self.per_sample(self.place)
        return pm.prefix(lengths), lambda c, q, k: k < values[c.sample]

    def _dilated(self):
        step = self.size()
        return pm.dilated(step), lambda c, q, k: (q - k) % step == 0

    def _tree(self):
        rng = self.rng
        start = rng.randint(0, self.tokens)
        given, starts = start, [start] * self.batch
        if rng.random() < 0.3:
            given, starts = self.per_sample(lambda: rng.randint(0, self.tokens))
        count, chain = rng.choice([self.tokens - start, rng.randint(0, self.tokens)]), rng.choice([0, 0.7, 1])
        parents, rows = self.per_token(
            lambda: [i - 1 if rng.random() < chain else rng.randint(-1, i - 1) for i in range(count)]
        )

        def sees(c, q, k):
            start = starts[c.sample]
            if q < start or k < start:
                return k <= q < start + count
            node = q - start if q < start + count else -1
            while node > k - start:
                node = rows[c.sample][node]
            return node == k - start

        return pm.tree(parents, start=given), sees

    def _neighborhood(self):
        rng, axes = self.rng, []
        rank = rng.randint(1, 3)
        for _ in range(rank):
            n = rng.randint(1, round(self.tokens ** (1 / rank)) + 2)
            d = rng.randint(1, min(n, 3))
            w = rng.randint(1, n // d)
            axes.append((n, w, rng.choice([1, rng.randint(1, w)]), d, rng.random() < 0.3))
        shape, size, stride, dilation, causal = zip(*axes, strict=True)

        def sees(c, q, k):
            if not (0 <= q < math.prod(shape) and 0 <= k < math.prod(shape)):
                return False
            pitches = [math.prod(shape[i + 1 :]) for i in range(rank)]
            return all(natten(q // p % a[0], k // p % a[0], *a) for p, a in zip(pitches, axes, strict=True))

        return pm.neighborhood(shape, size, stride=stride, dilation=dilation, causal=causal), sees

    def by_row(self, rows, items, make, dtypes=SIGNED):
        """`[B, rows, items]` or `[B, H, rows, items]`, and a function that gives a cell's plane of it."""
        batch, heads = self.rng.choice([1, self.batch]), self.rng.choice([1, self.heads])
        self.has_heads |= heads > 1
        values = [
            [[[make() for _ in range(items)] for _ in range(rows)] for _ in range(heads)]
            for _ in range(batch)
        ]
        tensor = torch.tensor(values, dtype=self.rng.choice(dtypes), device=self.device).reshape(
            batch, heads, rows, items
        )
        tensor = tensor.mT.contiguous().mT if self.rng.random() < 0.3 else tensor
        return tensor[:, 0] if heads == 1 else tensor, lambda c: values[c.sample % batch][c.head % heads]

    def block_size(self):
        return tuple(self.rng.choice([1, 1, 2, 7, 32, 70]) for _ in range(2))

    def _key_ranges(self):
        count = self.rng.choice([0, 1, 1, 1, 2, 11])
        (start, starts), (end, ends) = (self.by_row(self.q_len, count, self.place) for _ in range(2))
        if start.dim() != end.dim():
            start, end = (tensor if tensor.dim() == 4 else tensor[:, None] for tensor in (start, end))
        if count == 1 and start.dim() == 3:
            start, end = start[..., 0], end[..., 0]
        return pm.key_ranges(start, end), (
            lambda c, q, k: any(a <= k < z for a, z in zip(starts(c)[c.row], ends(c)[c.row], strict=True))
        )

    def _selected(self):
        (rows, columns), count = self.block_size(), self.rng.choice([0, 1, 3, 11])
        indices, plane = self.by_row(-(-self.q_len // rows), count, lambda: self.place() // columns)
        mask = pm.selected(indices, block_size=(rows, columns))
        return mask, lambda c, q, k: k >= 0 and k // columns in plane(c)[c.row // rows]

    def _from_dense(self):
        (rows, columns), ones = self.block_size(), self.rng.choice([0.02, 0.5, 0.98])
        shape = -(-self.q_len // rows), -(-self.kv_len // columns)
        table, plane = self.by_row(*shape, lambda: self.rng.random() < ones, [torch.bool])
        mask = pm.from_dense(table, block_size=(rows, columns))
        return mask, lambda c, q, k: plane(c)[c.row // rows][c.column // columns]

    def _query_padding(self):
        real = self.rng.randint(0, self.q_len)
        valid, rows = self.per_token(
            lambda: [int(i < real or self.rng.random() < 0.1) for i in range(self.q_len)], VALID_DTYPES
        )
        return pm.query_padding(valid), lambda c, q, k: rows[c.sample][c.row] != 0

    def _query_ids(self):
        ids, rows = self.per_token(self.ids)
        query_ids, queries = self.per_token(lambda: sorted(self.rng.choices([*rows[0], 0], k=self.q_len)))
        return pm.documents(ids, query_ids=query_ids), (
            lambda c, q, k: self.has(k) and queries[c.sample][c.row] == rows[c.sample][k]
        )

    def _document_lengths(self):
        count = self.rng.randint(0, 5)
        lengths, rows = self.per_token(lambda: [self.rng.randint(0, self.tokens // 2) for _ in range(count)])
        ends = [list(itertools.accumulate(row, initial=0)) for row in rows]
        return pm.documents(lengths=lengths), (
            lambda c, q, k: any(a <= q < z and a <= k < z for a, z in itertools.pairwise(ends[c.sample]))
        )

    def _seq_len(self):
        length, batch = self.tokens + self.rng.randint(1, 2), self.rng.choice([1, self.batch])
        ends = sorted([0, batch * length, *(self.rng.randint(0, batch * length) for _ in range(5))])

        def sees(c, q, k):
            first = c.sample % batch * length
            in_sample = 0 <= q < length and 0 <= k < length
            return in_sample and any(
                a <= first + q < z and a <= first + k < z for a, z in itertools.pairwise(ends)
            )

        return pm.documents(cu_seqlens=self.tensor(ends, torch.int32), seq_len=length), sees

    def _mask_mod(self, function=splittable):
        if not self.is_aligned:
            return self._causal()
        batch, heads = self.rng.choice([1, self.batch]), self.rng.choice([1, self.heads])
        self.has_heads |= heads > 1
        widths = [[self.rng.randint(0, 8) for _ in range(heads)] for _ in range(batch)]
        own = functools.partial(function, torch.tensor(widths, device=self.device))
        mask = pm.from_mask_mod(own, batch_size=batch, num_heads=heads)
        return mask, lambda c, q, k: function(widths, c.sample % batch, c.head % heads, q, k)

    def _opaque(self):
        return self._mask_mod(unsplittable)


def some_cases(count, longest):
    for seed in range(count):
        case = random_case(random.Random(seed), longest=longest)
        if (dense := case.dense()).numel():
            yield case, dense, random.Random(seed)
