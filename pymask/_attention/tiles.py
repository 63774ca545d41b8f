"""Runs a plan forwards and backwards, in memory that is linear in the length."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._compat import has_storage
from . import biases, kernels
from .kernels import BackwardArgs, KernelArgs
from .plan import CAUSAL, FLASH, MATH, PARTIAL, Block, Kernel, Partition, Plan, Tile
from .scoring import ScoreOptions, acc_dtype, with_sinks
from .slicing import gather, new_like, scatter_add


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    slopes: Tensor | None
    sinks: Tensor | None


def kernel_for(query: Tensor, value: Tensor, scoring: ScoreOptions, records: bool) -> Kernel:
    """The backward pass cannot fuse a gradient of the log-sum-exp."""
    is_small = scoring.slopes is not None or (scoring.wants_lse and records)
    return FLASH if kernels.can_fuse(query, value, scoring) and not is_small else MATH


def forward(
    request: Request,
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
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
    scoring: ScoreOptions,
    seed: int,
    saved: BackwardArgs,
    needs_slopes: bool,
) -> Gradients:
    run = _Run(request, query, key, value, scoring, seed)
    grad_output, output, lse, grad_lse = saved
    saved = saved._replace(lse=lse.masked_fill(lse == -math.inf, 0))
    gradients = run.backward(plan, saved, needs_slopes)
    if run.must_repeat(gradients.query):
        gradients = run.backward(plan, saved, needs_slopes)
    if scoring.sinks is None:
        return gradients
    shift = (grad_output.to(lse.dtype) * output).sum(3)
    shares = (scoring.sinks.to(lse.dtype)[:, None] - saved.lse).exp()
    grad_sinks = (shares * (-shift if grad_lse is None else grad_lse - shift)).sum((0, 2))
    return gradients._replace(sinks=grad_sinks.to(scoring.sinks.dtype))


def in_one_call(
    request: Request, plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor | None:
    """`forward` without its bookkeeping, which would double a decode step. None where that is needed."""
    block = _only_block(plan)
    if block is None:
        return None
    (keys, kind), partition, rows = block, plan[0], plan[0].tiles[0].rows
    bias = None
    if kind is PARTIAL:
        bias = biases.mask_bias(request, partition, rows, keys, query.shape[1], query.dtype)
    output, _ = kernels.flash(query, gather(key, keys), gather(value, keys), bias, kind is CAUSAL, scale)
    return None if bias is not None and math.isnan(output.sum()) else output


def _only_block(plan: Plan) -> Block | None:
    tiles = plan[0].tiles
    return tiles[0].blocks[0] if len(plan) == len(tiles) == len(tiles[0].blocks) == 1 else None


class _Step(NamedTuple):
    block: Block
    call: KernelArgs
    mask: Tensor | None
    distance: Tensor | None


class _Run:
    def __init__(
        self, request: Request, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions, seed: int
    ) -> None:
        self.request, self.scoring = request, scoring
        self.query, self.key, self.value = query, key, value
        self.first_seed = self.seed = seed
        self.dtype = acc_dtype(query.dtype)
        self.fuses = kernels.can_fuse(query, value, scoring)
        self.positions = None if scoring.slopes is None else request.geometry.positions()
        self.has_masked = False
        # A careful run first zeroes what the mask hides, which takes a copy.
        self.zeroes_hidden = False

    def must_repeat(self, result: Tensor) -> bool:
        """Whether NaN may have come from what the mask hides. If so, the next run is careful."""
        self.zeroes_hidden = (
            self.has_masked and result.is_cpu and has_storage(result) and math.isnan(result.detach().sum())
        )
        self.seed = self.first_seed
        return self.zeroes_hidden

    def share(self, tensor: Tensor, partition: Partition) -> Tensor:
        """The part's samples and heads of a `[1 or B, H or key heads, ...]` tensor."""
        tensor = biases.of_sample(tensor, partition.sample)
        if partition.head is None:
            return tensor
        heads, mask_heads = tensor.shape[1], self.request.geometry.heads
        return tensor.narrow(1, partition.head * heads // mask_heads, max(1, heads // mask_heads))

    def steps(self, partition: Partition, tile: Tile, tensors: list[Tensor]) -> Iterator[_Step]:
        queries, slopes = gather(tensors[0], (tile.rows,)), self.scoring.slopes
        for block in tile.blocks:
            query, key, value = queries, gather(tensors[1], block.keys), gather(tensors[2], block.keys)
            mask = bias = distance = None
            if block.kind is PARTIAL:
                self.has_masked = True
                mask = bias = biases.mask_bias(
                    self.request, partition, tile.rows, block.keys, query.shape[1], self.dtype
                )
                if self.zeroes_hidden:
                    query = query.masked_fill(biases.empty_rows(mask), 0)
                    key, value = biases.without_unseen(key, mask), biases.without_unseen(value, mask)
            if slopes is not None and self.positions is not None:
                distance = biases.distances_in(self.positions, partition, tile.rows, block.keys, self.dtype)
                bias = biases.with_alibi(mask, self.share(slopes, partition), distance)
            self.seed += 1
            yield _Step(
                block, KernelArgs(query, key, value, bias, block.kind is CAUSAL, self.seed), mask, distance
            )

    def forward(self, plan: Plan, needs_lse: bool) -> tuple[Tensor, Tensor]:
        inputs, first = [self.query, self.key, self.value], plan[0]
        if len(plan) == 1 and len(first.tiles) == 1 and first.tiles[0].blocks:
            output, lse = self.attend(first, first.tiles[0], inputs, needs_lse)
            return output if output.dtype is self.query.dtype else output.to(self.query.dtype), lse
        # One fill faults new pages in on every thread. Each tile's copy would do so on one.
        output = new_like(self.query, self.value.shape[3]).zero_()
        lse = output.new_full(output.shape[:3], -math.inf, dtype=self.dtype)
        for partition in plan:
            tensors, outputs = (
                [self.share(tensor, partition) for tensor in inputs],
                self.share(output, partition),
            )
            for tile in partition.tiles:
                if not tile.blocks:
                    continue
                own_output, own_lse = self.attend(partition, tile, tensors, needs_lse)
                gather(outputs, (tile.rows,)).copy_(own_output)
                if needs_lse:
                    gather(self.share(lse, partition), (tile.rows,)).copy_(own_lse)
        return output, lse

    def attend(
        self, partition: Partition, tile: Tile, tensors: list[Tensor], needs_lse: bool
    ) -> tuple[Tensor, Tensor]:
        kernel = kernels.fused_forward if self.fuses else kernels.plain_forward
        so_far: tuple[Tensor, Tensor] | None = None
        for _, call, mask, _ in self.steps(partition, tile, tensors):
            output, lse = kernel(call, self.scoring)
            if mask is not None and (
                self.zeroes_hidden or (self.fuses and (needs_lse or len(tile.blocks) > 1))
            ):
                is_empty = biases.empty_rows(mask)
                lse = lse.masked_fill(is_empty.squeeze(3), -math.inf)
                if self.zeroes_hidden:
                    output = output.masked_fill(is_empty, 0)
            if so_far is not None:
                earlier, earlier_lse = so_far
                share = (lse - earlier_lse).sigmoid_().nan_to_num_(0).unsqueeze(3)
                output = earlier.to(self.dtype).lerp(output.to(self.dtype), share)
                lse = torch.logaddexp(earlier_lse, lse)
            so_far = output, lse
        assert so_far is not None
        return so_far

    def backward(self, plan: Plan, saved: BackwardArgs, needs_slopes: bool) -> Gradients:
        inputs, slopes = [self.query, self.key, self.value], self.scoring.slopes
        grad_output = saved.grad_output
        # A second derivative and a batched gradient need ordinary ops.
        is_ordinary = not torch.is_grad_enabled() and has_storage(grad_output)
        fuses = self.fuses and is_ordinary and saved.grad_lse is None and not needs_slopes
        only = _only_block(plan)
        if (
            fuses
            and only is not None
            and len(only.keys[0]) == self.key.shape[2]
            and len(self.key) == len(self.query)
        ):
            (step,) = self.steps(plan[0], plan[0].tiles[0], inputs)
            return Gradients(*kernels.fused_backward(step.call, self.scoring, saved), None, None)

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
        for partition in plan:
            tensors = [self.share(tensor, partition) for tensor in inputs]
            for tile in partition.tiles:
                rows = (tile.rows,)
                above = BackwardArgs(
                    *(
                        None if whole is None else gather(self.share(whole, partition), rows)
                        for whole in saved
                    )  # type: ignore[arg-type]
                )
                grad_query = None
                for block, call, _, distance in self.steps(partition, tile, tensors):
                    if fuses:
                        found = kernels.fused_backward(call, self.scoring, above)
                    else:
                        *found, grad_bias = kernels.plain_backward(call, self.scoring, above)  # type: ignore[assignment]
                        if grad_slopes is not None and distance is not None:
                            own = self.share(grad_slopes, partition)
                            own -= (grad_bias * distance).sum((2, 3)).sum_to_size(own.shape)
                    grad_query = found[0] if grad_query is None else grad_query.to(self.dtype) + found[0]
                    for total, gradient in zip(totals[1:], found[1:], strict=True):
                        own = self.share(total, partition)
                        if own.shape[0] != gradient.shape[0]:
                            gradient = gradient.sum(0, keepdim=True, dtype=self.dtype)
                        scatter_add(own, block.keys, gradient)
                    del found, gradient  # before the next piece makes its own
                if grad_query is not None:
                    gather(self.share(totals[0], partition), rows).copy_(grad_query)
        for index in (1, 2):
            totals[index] = totals[index].to(self.query.dtype)
        if grad_slopes is not None and slopes is not None:
            grad_slopes = grad_slopes.to(slopes.dtype)
        return Gradients(totals[0], totals[1], totals[2], grad_slopes, None)
