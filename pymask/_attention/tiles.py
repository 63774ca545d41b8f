"""Runs a plan forwards and backwards, in memory that is linear in the length."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._compat import has_storage
from . import biases, kernels
from .kernels import BackwardArgs, Gradients, KernelArgs
from .plan import CAUSAL, FLASH, MATH, PARTIAL, Batch, Block, ClusterBlock, Kernel, Partition, Plan, Tile
from .scoring import ScoreOptions, acc_dtype, with_sinks
from .slicing import gather, new_like, scatter, scatter_add


class _Call(NamedTuple):
    block: Block | ClusterBlock
    args: KernelArgs
    mask: Tensor | None  # the mask's share of the bias
    distance: Tensor | None  # between the rows and the keys, for ALiBi


def kernel_for(query: Tensor, value: Tensor, scoring: ScoreOptions, *, needs_grad: bool) -> Kernel:
    """The kernel to plan for. ALiBi has a bias for each head, and flash no gradient of the log-sum-exp."""
    needs_small_blocks = scoring.slopes is not None or (scoring.wants_lse and needs_grad)
    return FLASH if kernels.can_use_flash(query, value, scoring) and not needs_small_blocks else MATH


class TiledAttention:
    """One pass over a plan, forwards or backwards.

    Hidden keys reach the kernels, where 0 times NaN is NaN. Zeroing them takes a copy, so the CPU does that
    only in a second try, after NaN has come out.
    """

    def __init__(
        self,
        request: Request,
        plan: Plan,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: ScoreOptions,
        seed: int,
    ) -> None:
        self.request, self.plan, self.scoring = request, plan, scoring
        self.query, self.key, self.value = query, key, value
        self.first_seed = self.seed = seed  # each block's dropout takes the next one
        self.dtype = acc_dtype(query.dtype)
        self.uses_flash = kernels.can_use_flash(query, value, scoring)
        self.positions = None if scoring.slopes is None else request.geometry.positions()
        self.has_masked = self.zeroes_hidden = False

    def forward(self, *, needs_lse: bool) -> tuple[Tensor, Tensor]:
        """Gives the output and the log-sum-exp, which means nothing without `needs_lse`."""
        needs_lse = needs_lse or self.scoring.sinks is not None
        output, lse = self._forward(needs_lse)
        if self._must_retry(output):
            output, lse = self._forward(needs_lse)
        return with_sinks(output, lse, self.scoring.sinks, in_place=self._only_tile() is None)

    def backward(self, saved: BackwardArgs, *, needs_slopes: bool) -> Gradients:
        grad_output, output, lse, grad_lse = saved
        is_empty, sinks = lse == -math.inf, self.scoring.sinks
        if grad_lse is not None:  # what was computed from an empty row's -inf may send NaN back
            grad_lse = grad_lse.masked_fill(is_empty, 0)
        saved = saved._replace(lse=lse.masked_fill(is_empty, 0), grad_lse=grad_lse)
        gradients = self._backward(saved, needs_slopes)
        if self._must_retry(gradients.query):
            gradients = self._backward(saved, needs_slopes)
        if sinks is None:
            return gradients
        delta = (grad_output.to(lse.dtype) * output).sum(3)
        logits = sinks.to(lse.dtype)[:, None]
        shares = (logits - saved.lse).masked_fill(logits.isposinf(), 0).exp()
        grad_sinks = (shares * (-delta if grad_lse is None else grad_lse - delta)).sum((0, 2))
        return gradients._replace(sinks=grad_sinks.to(sinks.dtype))

    def _must_retry(self, result: Tensor) -> bool:
        """Whether NaN may have come from what the mask hides. If so, the next try zeroes that."""
        self.seed = self.first_seed
        self.zeroes_hidden = (
            self.has_masked and result.is_cpu and has_storage(result) and math.isnan(result.detach().sum())
        )
        return self.zeroes_hidden

    def _only_tile(self) -> Tile | None:
        """The tile whose result is the whole output, if there is one."""
        tiles = self.plan[0].tiles
        return tiles[0] if len(self.plan) == len(tiles) == 1 and tiles[0].blocks else None

    def _mask_bias(
        self, partition: Partition, tile: Tile | Batch, block: Block | ClusterBlock, heads: int, keys: int
    ) -> Tensor:
        if isinstance(tile, Tile) and isinstance(block, Block):
            return biases.mask_bias(self.request, partition, tile.rows, block.keys, heads, self.dtype)
        assert isinstance(block, ClusterBlock) and block.bits is not None
        return biases.bias_from_bits(block.bits, keys, self.dtype)

    def _select(self, tensor: Tensor, partition: Partition) -> Tensor:
        """The partition's samples and heads of a `[1 or B, H or key heads, ...]` tensor."""
        tensor = biases.of_sample(tensor, partition.sample)
        if partition.head is None:
            return tensor
        heads, mask_heads = tensor.shape[1], self.request.geometry.heads
        return tensor.narrow(1, partition.head * heads // mask_heads, max(1, heads // mask_heads))

    def _calls(self, partition: Partition, tile: Tile | Batch) -> Iterator[_Call]:
        """Cuts out each block's tensors, and builds its bias just before it is needed."""
        queries, keys, values = (self._select(each, partition) for each in (self.query, self.key, self.value))
        queries, slopes = gather(queries, tile.rows), self.scoring.slopes
        for block in tile.blocks:
            query, key, value = queries, gather(keys, block.keys), gather(values, block.keys)
            mask = bias = distance = None
            if block.kind is PARTIAL:
                self.has_masked = True
                mask = bias = self._mask_bias(partition, tile, block, query.shape[1], key.shape[2])
                if self.zeroes_hidden:
                    query = query.masked_fill(biases.empty_rows(mask), 0)
                    is_unseen = biases.unseen_keys(mask)
                    key, value = key.masked_fill(is_unseen, 0), value.masked_fill(is_unseen, 0)
            if slopes is not None and self.positions is not None:
                distance = biases.distances_in(self.positions, partition, tile.rows, block.keys, self.dtype)
                bias = biases.with_alibi(mask, self._select(slopes, partition), distance)
            self.seed += 1
            yield _Call(
                block, KernelArgs(query, key, value, bias, block.kind is CAUSAL, self.seed), mask, distance
            )

    def _forward(self, needs_lse: bool) -> tuple[Tensor, Tensor]:
        if only := self._only_tile():
            output, lse = self._tile_forward(self.plan[0], only, needs_lse)
            return output.to(self.query.dtype), lse
        # One fill faults new pages in on every thread. Each tile's copy would do so on one.
        output = new_like(self.query, self.value.shape[3]).zero_()
        lse = output.new_full(output.shape[:3], -math.inf, dtype=self.dtype)
        for partition in self.plan:
            for tile in partition.tiles or partition.batches:
                if tile.blocks:
                    own_output, own_lse = self._tile_forward(partition, tile, needs_lse)
                    scatter(self._select(output, partition), tile.rows, own_output)
                    if needs_lse:
                        scatter(self._select(lse, partition), tile.rows, own_lse)
        return output, lse

    def _tile_forward(
        self, partition: Partition, tile: Tile | Batch, needs_lse: bool
    ) -> tuple[Tensor, Tensor]:
        """Merges the tile's blocks by their log-sum-exp."""
        kernel = kernels.flash_forward if self.uses_flash else kernels.math_forward
        must_fix_lse = self.zeroes_hidden or (self.uses_flash and (needs_lse or len(tile.blocks) > 1))
        so_far: tuple[Tensor, Tensor] | None = None
        for call in self._calls(partition, tile):
            output, lse = kernel(call.args, self.scoring)
            if call.mask is not None and must_fix_lse:
                is_empty = biases.empty_rows(call.mask)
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

    def _backward(self, saved: BackwardArgs, needs_slopes: bool) -> Gradients:
        # A second derivative and a batched gradient need ordinary ops.
        is_ordinary = not torch.is_grad_enabled() and has_storage(saved.grad_output)
        uses_flash = self.uses_flash and is_ordinary and saved.grad_lse is None and not needs_slopes
        only, slopes = self._only_tile(), self.scoring.slopes
        is_whole = only and [block.keys for block in only.blocks] == [(range(self.key.shape[2]),)]
        if only and is_whole and uses_flash and len(self.key) == len(self.query):  # nothing needs summing
            (call,) = self._calls(self.plan[0], only)
            return kernels.flash_backward(call.args, self.scoring, saved)

        def zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
            if is_ordinary and like.dim() == 4:
                return new_like(like, like.shape[3], dtype).zero_()
            return saved.grad_output.new_zeros(like.shape, dtype=dtype)

        # Many tiles add to a key's gradient, so it is summed in float32 or better.
        totals = Gradients(
            zeros(self.query, self.query.dtype), zeros(self.key, self.dtype), zeros(self.value, self.dtype)
        )
        if needs_slopes and slopes is not None:
            totals = totals._replace(slopes=zeros(slopes, self.dtype))
        for partition in self.plan:
            for tile in partition.tiles or partition.batches:
                self._tile_backward(partition, tile, saved, totals, uses_flash=uses_flash)
        if totals.slopes is not None and slopes is not None:
            totals = totals._replace(slopes=totals.slopes.to(slopes.dtype))
        totals = totals._replace(key=totals.key.to(self.query.dtype))  # one at a time, which lowers the peak
        return totals._replace(value=totals.value.to(self.query.dtype))

    def _tile_backward(
        self,
        partition: Partition,
        tile: Tile | Batch,
        saved: BackwardArgs,
        totals: Gradients,
        *,
        uses_flash: bool,
    ) -> None:
        """Adds the tile's gradients to `totals`."""
        of_rows = [
            None if each is None else gather(self._select(each, partition), tile.rows) for each in saved
        ]
        saved, grad_query = BackwardArgs._make(of_rows), None
        for block, args, _, distance in self._calls(partition, tile):
            if uses_flash:
                found = kernels.flash_backward(args, self.scoring, saved)
            else:
                found, grad_bias = kernels.math_backward(args, self.scoring, saved)
                if totals.slopes is not None and distance is not None:
                    own = self._select(totals.slopes, partition)
                    own -= (grad_bias * distance).sum((2, 3)).sum_to_size(own.shape)
            grad_query = found.query if grad_query is None else grad_query.to(self.dtype) + found.query
            for total, gradient in ((totals.key, found.key), (totals.value, found.value)):
                own = self._select(total, partition)
                if isinstance(tile, Tile) and own.shape[0] != gradient.shape[0]:
                    gradient = gradient.sum(0, keepdim=True, dtype=self.dtype)
                scatter_add(own, block.keys, gradient)
            del found, gradient  # before the next block makes its own
        if grad_query is not None:
            scatter(self._select(totals.query, partition), tile.rows, grad_query)
