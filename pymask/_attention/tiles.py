"""Runs a plan forwards and backwards, in memory that is linear in the length."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._compat import has_storage
from . import biases, kernels
from .kernels import Call, Upstream
from .plan import FUSED, MASKED, SCORED, TRIANGLE, Part, Piece, Plan, Style, Tile
from .scoring import Scoring, wide, with_sinks
from .slicing import gather, new_like, scatter_add


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    slopes: Tensor | None
    sinks: Tensor | None


def style_for(query: Tensor, value: Tensor, scoring: Scoring, records: bool) -> Style:
    """The backward pass cannot fuse a gradient of the log-sum-exp."""
    is_small = scoring.slopes is not None or (scoring.wants_lse and records)
    return FUSED if kernels.can_fuse(query, value, scoring) and not is_small else SCORED


def forward(
    request: Request,
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    seed: int,
    needs_lse: bool,
) -> tuple[Tensor, Tensor]:
    """Without `needs_lse`, the log-sum-exp that it returns means nothing."""
    run = _Run(request, query, key, value, scoring, seed)
    needs_lse = needs_lse or scoring.sinks is not None
    output, lse = run.forward(plan, needs_lse)
    if run.must_repeat(output):
        output, lse = run.forward(plan, needs_lse)
    return with_sinks(output, lse, scoring.sinks, in_place=len(plan[0].tiles) > 1)  # a buffer of its own


def backward(
    request: Request,
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    seed: int,
    upstream: Upstream,
    needs_slopes: bool,
) -> Gradients:
    run = _Run(request, query, key, value, scoring, seed)
    grad_output, output, lse, grad_lse = upstream
    upstream = upstream._replace(lse=lse.masked_fill(lse == -math.inf, 0))
    gradients = run.backward(plan, upstream, needs_slopes)
    if run.must_repeat(gradients.query):
        gradients = run.backward(plan, upstream, needs_slopes)
    if scoring.sinks is None:
        return gradients
    shift = (grad_output.to(lse.dtype) * output).sum(3)
    shares = (scoring.sinks.to(lse.dtype)[:, None] - upstream.lse).exp()
    grad_sinks = (shares * (-shift if grad_lse is None else grad_lse - shift)).sum((0, 2))
    return gradients._replace(sinks=grad_sinks.to(scoring.sinks.dtype))


def in_one_call(
    request: Request, plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor | None:
    """`forward` without its bookkeeping, which would double a decode step. None where that is needed."""
    piece = _only_piece(plan)
    if piece is None:
        return None
    (keys, sight), part, rows = piece, plan[0], plan[0].tiles[0].rows
    bias = None
    if sight is MASKED:
        bias = biases.mask_bias(request, part, rows, keys, query.shape[1], query.dtype)
    output, _ = kernels.flash(query, gather(key, keys), gather(value, keys), bias, sight is TRIANGLE, scale)
    return None if bias is not None and math.isnan(output.sum()) else output


def _only_piece(plan: Plan) -> Piece | None:
    tiles = plan[0].tiles
    return tiles[0].pieces[0] if len(plan) == len(tiles) == len(tiles[0].pieces) == 1 else None


class _Step(NamedTuple):
    piece: Piece
    call: Call
    mask: Tensor | None
    distance: Tensor | None


class _Run:
    def __init__(
        self, request: Request, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, seed: int
    ) -> None:
        self.request, self.scoring = request, scoring
        self.query, self.key, self.value = query, key, value
        self.first_seed = self.seed = seed
        self.dtype = wide(query.dtype)
        self.fuses = kernels.can_fuse(query, value, scoring)
        self.positions = None if scoring.slopes is None else request.geometry.positions()
        self.has_masked = False
        # A careful run first zeroes what the mask hides, which takes a copy.
        self.is_careful = False

    def must_repeat(self, result: Tensor) -> bool:
        """Whether NaN may have come from what the mask hides. If so, the next run is careful."""
        self.is_careful = (
            self.has_masked and result.is_cpu and has_storage(result) and math.isnan(result.detach().sum())
        )
        self.seed = self.first_seed
        return self.is_careful

    def share(self, tensor: Tensor, part: Part) -> Tensor:
        """The part's samples and heads of a `[1 or B, H or key heads, ...]` tensor."""
        tensor = biases.of_sample(tensor, part.sample)
        if part.head is None:
            return tensor
        heads, mask_heads = tensor.shape[1], self.request.geometry.heads
        return tensor.narrow(1, part.head * heads // mask_heads, max(1, heads // mask_heads))

    def steps(self, part: Part, tile: Tile, tensors: list[Tensor]) -> Iterator[_Step]:
        queries, slopes = gather(tensors[0], (tile.rows,)), self.scoring.slopes
        for piece in tile.pieces:
            query, key, value = queries, gather(tensors[1], piece.keys), gather(tensors[2], piece.keys)
            mask = bias = distance = None
            if piece.sight is MASKED:
                self.has_masked = True
                mask = bias = biases.mask_bias(
                    self.request, part, tile.rows, piece.keys, query.shape[1], self.dtype
                )
                if self.is_careful:
                    query = query.masked_fill(biases.empty_rows(mask), 0)
                    key, value = biases.without_unseen(key, mask), biases.without_unseen(value, mask)
            if slopes is not None and self.positions is not None:
                distance = biases.distances_in(self.positions, part, tile.rows, piece.keys, self.dtype)
                bias = biases.with_alibi(mask, self.share(slopes, part), distance)
            self.seed += 1
            yield _Step(
                piece, Call(query, key, value, bias, piece.sight is TRIANGLE, self.seed), mask, distance
            )

    def forward(self, plan: Plan, needs_lse: bool) -> tuple[Tensor, Tensor]:
        inputs, first = [self.query, self.key, self.value], plan[0]
        if len(plan) == 1 and len(first.tiles) == 1 and first.tiles[0].pieces:
            output, lse = self.attend(first, first.tiles[0], inputs, needs_lse)
            return output if output.dtype is self.query.dtype else output.to(self.query.dtype), lse
        # One fill faults new pages in on every thread. Each tile's copy would do so on one.
        output = new_like(self.query, self.value.shape[3]).zero_()
        lse = output.new_full(output.shape[:3], -math.inf, dtype=self.dtype)
        for part in plan:
            tensors, outputs = [self.share(tensor, part) for tensor in inputs], self.share(output, part)
            for tile in part.tiles:
                if not tile.pieces:
                    continue
                own_output, own_lse = self.attend(part, tile, tensors, needs_lse)
                gather(outputs, (tile.rows,)).copy_(own_output)
                if needs_lse:
                    gather(self.share(lse, part), (tile.rows,)).copy_(own_lse)
        return output, lse

    def attend(self, part: Part, tile: Tile, tensors: list[Tensor], needs_lse: bool) -> tuple[Tensor, Tensor]:
        kernel = kernels.fused_forward if self.fuses else kernels.plain_forward
        so_far: tuple[Tensor, Tensor] | None = None
        for _, call, mask, _ in self.steps(part, tile, tensors):
            output, lse = kernel(call, self.scoring)
            if mask is not None and (self.is_careful or (self.fuses and (needs_lse or len(tile.pieces) > 1))):
                is_empty = biases.empty_rows(mask)
                lse = lse.masked_fill(is_empty.squeeze(3), -math.inf)
                if self.is_careful:
                    output = output.masked_fill(is_empty, 0)
            if so_far is not None:
                earlier, earlier_lse = so_far
                share = (lse - earlier_lse).sigmoid_().nan_to_num_(0).unsqueeze(3)
                output = earlier.to(self.dtype).lerp(output.to(self.dtype), share)
                lse = torch.logaddexp(earlier_lse, lse)
            so_far = output, lse
        assert so_far is not None
        return so_far

    def backward(self, plan: Plan, upstream: Upstream, needs_slopes: bool) -> Gradients:
        inputs, slopes = [self.query, self.key, self.value], self.scoring.slopes
        grad_output = upstream.grad_output
        # A second derivative and a batched gradient need ordinary ops.
        is_ordinary = not torch.is_grad_enabled() and has_storage(grad_output)
        fuses = self.fuses and is_ordinary and upstream.grad_lse is None and not needs_slopes
        only = _only_piece(plan)
        if (
            fuses
            and only is not None
            and len(only.keys[0]) == self.key.shape[2]
            and len(self.key) == len(self.query)
        ):
            (step,) = self.steps(plan[0], plan[0].tiles[0], inputs)
            return Gradients(*kernels.fused_backward(step.call, self.scoring, upstream), None, None)

        def zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
            if is_ordinary and like.dim() == 4:
                return new_like(like, like.shape[3], dtype).zero_()
            return grad_output.new_zeros(like.shape, dtype=dtype)

        # Many tiles add to a key's gradient, so it is summed in float32 or better.
        totals = [
            zeros(self.query, self.query.dtype),
            zeros(self.key, self.dtype),
            zeros(self.value, self.dtype),
        ]
        grad_slopes = zeros(slopes, self.dtype) if needs_slopes and slopes is not None else None
        for part in plan:
            tensors = [self.share(tensor, part) for tensor in inputs]
            for tile in part.tiles:
                rows = (tile.rows,)
                above = Upstream(
                    *(None if whole is None else gather(self.share(whole, part), rows) for whole in upstream)  # type: ignore[arg-type]
                )
                grad_query = None
                for piece, call, _, distance in self.steps(part, tile, tensors):
                    if fuses:
                        found = kernels.fused_backward(call, self.scoring, above)
                    else:
                        *found, grad_bias = kernels.plain_backward(call, self.scoring, above)  # type: ignore[assignment]
                        if grad_slopes is not None and distance is not None:
                            own = self.share(grad_slopes, part)
                            own -= (grad_bias * distance).sum((2, 3)).sum_to_size(own.shape)
                    grad_query = found[0] if grad_query is None else grad_query.to(self.dtype) + found[0]
                    for total, gradient in zip(totals[1:], found[1:], strict=True):
                        own = self.share(total, part)
                        if own.shape[0] != gradient.shape[0]:
                            gradient = gradient.sum(0, keepdim=True, dtype=self.dtype)
                        scatter_add(own, piece.keys, gradient)
                    del found, gradient  # before the next piece makes its own
                if grad_query is not None:
                    gather(self.share(totals[0], part), rows).copy_(grad_query)
        for index in (1, 2):
            totals[index] = totals[index].to(self.query.dtype)
        if grad_slopes is not None and slopes is not None:
            grad_slopes = grad_slopes.to(slopes.dtype)
        return Gradients(totals[0], totals[1], totals[2], grad_slopes, None)
