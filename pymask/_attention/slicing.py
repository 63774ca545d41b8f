"""Takes many slices of one tensor with a backward pass that stays linear in its length.

Autograd would give each slice a full-size gradient. Here the slices form a chain, and one buffer
travels back along it, collecting each slice's gradient as soon as that is ready.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.geometry import CPU
from .plan import Clusters, KvRanges, Listed, Strided, Tokens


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


def gather(source: Tensor, tokens: Tokens, dim: int = 2) -> Tensor:
    """Cuts tokens out along `dim`. Clusters take the place of the one sample."""
    if isinstance(tokens, range):
        return source if len(tokens) == source.shape[dim] else source.narrow(dim, tokens.start, len(tokens))
    if isinstance(tokens, Strided):
        (starts, offsets), reach = tokens, tokens.offsets[-1] + 1
        spanned = source.narrow(dim, starts[0], starts[-1] - starts[0] + reach)
        windows = spanned.unfold(dim, reach, starts.step)[..., :: offsets.step]
        return windows.movedim(-1, dim + 1).transpose(0, dim).squeeze(dim)
    if isinstance(tokens, Listed):
        return _gather_listed(source, tokens, dim)
    if len(tokens) == 1:
        return gather(source, tokens[0], dim)
    return torch.cat([source.narrow(dim, span.start, len(span)) for span in tokens], dim)


def _gather_listed(source: Tensor, tokens: Listed, dim: int) -> Tensor:
    blocks, count = tokens.blocks, source.shape[dim] // tokens.size
    if source.dim() == 4 and source.is_contiguous():  # whole blocks are copied sooner than strided slices
        _, heads, _, size = source.shape
        flat = (
            blocks
            if heads == 1
            else blocks[:, None] + torch.arange(0, heads * count, count, device=CPU)[:, None]
        )
        taken = source.view(heads * count, tokens.size * size).index_select(0, flat.flatten())
        return taken.view(len(blocks), heads, blocks.shape[1] * tokens.size, size)
    taken = torch.index_select(source.unflatten(dim, (count, tokens.size)), dim, blocks.flatten())
    return torch.unflatten(taken.flatten(dim, dim + 1), dim, (len(blocks), -1)).transpose(0, dim).squeeze(dim)


def _in_blocks(target: Tensor, tokens: Listed, gathered: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The target, the index and the source of a scatter along dimension 2."""
    source = gathered.to(target.dtype).transpose(0, 1).flatten(1, 2)[None]
    return (
        target.unflatten(2, (-1, tokens.size)),
        tokens.blocks.flatten(),
        source.unflatten(2, (-1, tokens.size)),
    )


def scatter(target: Tensor, rows: range | Clusters, gathered: Tensor) -> None:
    if isinstance(rows, Listed):
        target, index, source = _in_blocks(target, rows, gathered)
        target.index_copy_(2, index, source)
    else:
        gather(target, rows).copy_(gathered)


def scatter_add(target: Tensor, tokens: KvRanges | Clusters, gathered: Tensor) -> None:
    if isinstance(tokens, Strided):  # its clusters may overlap
        tokens = listed(tokens)
    if isinstance(tokens, Listed):
        target, index, source = _in_blocks(target, tokens, gathered)
        target.index_add_(2, index, source)
        return
    done = 0
    for span in tokens:
        target.narrow(2, span.start, len(span)).add_(gathered.narrow(2, done, len(span)))
        done += len(span)


def listed(tokens: Strided) -> Listed:
    starts, offsets = (torch.arange(each.start, each.stop, each.step, device=CPU) for each in tokens)
    return Listed(starts[:, None] + offsets, 1)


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
