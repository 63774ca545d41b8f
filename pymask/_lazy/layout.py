"""Finds, from its sizes and strides, which part of a mask a view shows.

Sizes may be symbolic. Every comparison of them then becomes a guard, so that compiled code takes
the same branches as the call that it stands for.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import indexing
from .description import Description
from .indexing import Span


class Layout(NamedTuple):
    """A view's place in its storage, in elements."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    @staticmethod
    def contiguous(size: tuple[int, ...]) -> "Layout":
        steps = [torch.sym_max(each, 1) if isinstance(each, int) else each for each in size]
        return Layout(size, tuple(math.prod(steps[dim + 1 :]) for dim in range(len(size))))

    def expanded(self, size: tuple[int, ...]) -> "Layout":
        """The layout of `expand(size)`, which must be legal."""
        own = zip(self.size, self.stride, strict=True)
        added = (0,) * (len(size) - len(self.size))
        return Layout(size, (*added, *(0 if count == 1 else step for count, step in own)), self.offset)


class Planes(NamedTuple):
    """A description, repeated to `batch` samples and `heads` heads along whichever it does not vary."""

    description: Description
    batch: int
    heads: int

    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.description.rows.length, self.description.columns.length


def shown_by(layout: Layout, whole: Planes) -> Planes | None:
    """The cells that a view of the contiguous `whole` shows, in its order, or None if they are no mask."""
    _, _, q_len, kv_len = whole.shape()
    dims, plane = list(zip(layout.size, layout.stride, strict=True)), q_len * kv_len
    if any(count == 0 for count in layout.size):
        return None
    first = row = column = 0
    if layout.offset != 0:
        first = 0 if layout.offset < plane else layout.offset // plane
        row, column = layout.offset // kv_len - first * q_len, layout.offset % kv_len
    rows, columns = Span(row, 1), Span(column, 1)
    if dims and (dims[-1][0] == 1 or (dims[-1][1] == 1 and column + dims[-1][0] <= kv_len)):
        columns = Span(column, dims.pop()[0])
    if dims:
        count, stride = dims[-1]
        step = 1 if count == 1 or stride == kv_len else stride // kv_len
        if (count == 1 or stride == step * kv_len) and row + (count - 1) * step < q_len:
            rows = Span(row, dims.pop()[0], step)
    if any(count != 1 and stride % plane != 0 for count, stride in dims):
        return None
    chosen = _planes(whole, first, [(count, 0 if count == 1 else stride // plane) for count, stride in dims])
    if chosen is None or (rows, columns) == ((0, q_len, 1), (0, kv_len, 1)):
        return chosen
    some = chosen.description
    return chosen._replace(
        description=some.cached((rows, columns), lambda: indexing.of_cells(some, rows, columns))
    )


def _planes(whole: Planes, first: int, dims: list[tuple[int, int]]) -> Planes | None:
    """The planes from `first` on, given each leading dimension's size and its step in planes."""
    described, sizes = whole.description, [count for count, _ in dims]
    if described.batch == 1 and described.heads == 1:
        return Planes(described, sizes[0] if sizes else 1, math.prod(sizes[1:]))
    # Neighbouring samples with all their heads need no list, so their number and place stay symbolic.
    if len(dims) == 2 and first % whole.heads == 0:
        keeps_batch = described.batch == 1 or sizes[0] == 1 or dims[0][1] == whole.heads
        keeps_heads = described.heads == 1 or dims[1] == (whole.heads, 1)
        stay_apart = dims[0][1] % whole.heads == 0 and (sizes[1] - 1) * dims[1][1] < whole.heads
        if keeps_batch and keeps_heads and stay_apart:
            if described.batch == 1 or sizes[0] == described.batch:
                return Planes(described, sizes[0], sizes[1])
            span = Span(first // whole.heads, sizes[0])
            some = described.cached(
                span, lambda: indexing.of_samples(described, span.indices(described.device))
            )
            return Planes(some, sizes[0], sizes[1])
    places = [int(first)]
    for count, step in dims:
        places = [place + index * int(step) for place in places for index in range(count)]
    samples = [0 if described.batch == 1 else place // int(whole.heads) for place in places]
    heads = [0 if described.heads == 1 else place % int(whole.heads) for place in places]
    # Later views can regroup the planes only while samples and heads stay apart, so nothing is repeated.
    widths = [int(math.prod(sizes[dim:])) for dim in range(1, len(sizes) + 1)] or [1]
    if described.heads != 1:
        widths = [*widths[-2::-1], int(whole.heads), len(places)]
    for width in widths:
        own_samples, own_heads = tuple(samples[::width]), tuple(heads[:width])
        if [(b, h) for b in own_samples for h in own_heads] == list(zip(samples, heads, strict=True)):
            return Planes(_picked(described, own_samples, own_heads), len(own_samples), len(own_heads))
    return None


def _picked(described: Description, samples: tuple[int, ...], heads: tuple[int, ...]) -> Description:
    samples, heads = (own[:1] if len(set(own)) == 1 else own for own in (samples, heads))

    def pick() -> Description:
        some = described if heads == every_head else indexing.of_heads(described, heads)
        return some if samples == every_sample else indexing.of_samples(some, samples)

    every_sample, every_head = tuple(range(described.batch)), tuple(range(described.heads))
    is_whole = (samples, heads) == (every_sample, every_head)
    return described if is_whole else described.cached(("planes", samples, heads), pick)
