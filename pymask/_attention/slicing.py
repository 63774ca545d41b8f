"""Takes many slices of one tensor with a backward pass that stays linear in its length.

Autograd would give each slice a full-size gradient. Here the slices form a chain, and one buffer
travels back along it, collecting each slice's gradient as soon as that is ready.
"""

from typing import Any

import torch
from torch import Tensor


class Slicer:
    """Slices `[B, H, L, D]` along L."""

    def __init__(self, source: Tensor) -> None:
        self._source = source.detach() if torch.is_grad_enabled() and source.requires_grad else source
        self._link: Tensor | None = None if self._source is source else _Start.apply(source)  # type: ignore[no-untyped-call]

    def take(self, ranges: tuple[range, ...]) -> Tensor:
        if self._link is None:
            return gather(self._source, ranges)
        taken: Tensor
        self._link, taken = _Take.apply(self._link, self._source, ranges)  # type: ignore[no-untyped-call]
        return taken


def gather(source: Tensor, ranges: tuple[range, ...], dim: int = 2) -> Tensor:
    if len(ranges) > 1:
        return torch.cat([source.narrow(dim, span.start, len(span)) for span in ranges], dim)
    count = len(ranges[0])
    return source if count == source.shape[dim] else source.narrow(dim, ranges[0].start, count)


def scatter_add(target: Tensor, ranges: tuple[range, ...], gathered: Tensor) -> None:
    done = 0
    for span in ranges:
        target.narrow(2, span.start, len(span)).add_(gathered.narrow(2, done, len(span)))
        done += len(span)


def _new_link(like: Tensor) -> Tensor:
    """Makes an empty link whose gradient is the buffer. That is float32 or better, as tiles add up."""
    return like.new_zeros((), dtype=torch.promote_types(like.dtype, torch.float32)).expand(like.shape)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(source: Tensor) -> Tensor:
        return _new_link(source)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.dtype = inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, buffer: Tensor) -> Tensor:
        return buffer.to(ctx.dtype)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(link: Tensor, source: Tensor, ranges: tuple[range, ...]) -> tuple[Tensor, Tensor]:
        return _new_link(link), gather(source, ranges)[:]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, tuple[range, ...]], output: Any) -> None:
        link, _, ctx.ranges = inputs
        ctx.shape, ctx.dtype = link.shape, link.dtype
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(
        ctx: Any, buffer: Tensor | None, gradient: Tensor | None
    ) -> tuple[Tensor | None, None, None]:
        if gradient is not None:
            if buffer is None:
                buffer = gradient.new_zeros(ctx.shape, dtype=ctx.dtype)
            scatter_add(buffer, ctx.ranges, gradient)
        return buffer, None, None


def new_like(query: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty `[B, H, L, size]` that follows the query's memory layout, as SDPA's output does."""
    batch, heads, rows, _ = query.shape
    if query.stride(1) < query.stride(2):
        return query.new_empty((batch, rows, heads, size), dtype=dtype).transpose(1, 2)
    return query.new_empty((batch, heads, rows, size), dtype=dtype)


def with_separate_rows(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, whose vectors are contiguous and apart. The CPU's flash assumes both."""
    if tensor.is_contiguous():
        return tensor
    (batch, heads, rows, size), (of_batch, of_heads, of_rows, inner) = tensor.shape, tensor.stride()
    overlaps = (
        (rows > 1 and of_rows < size)
        or (heads > 1 and 0 < of_heads < size)
        or (batch > 1 and 0 < of_batch < size)
    )
    return tensor.contiguous() if inner != 1 or overlaps else tensor
