"""Runs a plan as one dense call for each tile, under ordinary autograd.

That serves torch.func, which cannot look into an op, and a GPU, whose fused kernels give no
log-sum-exp through any public call.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._backends.request import Request
from .._core.checks import ceil_div
from . import biases, dense
from .dense import KEY_MULTIPLE, Result
from .plan import PARTIAL, Block, Partition, Plan
from .scoring import ScoreOptions
from .slicing import Slicer, new_like


def attend(
    request: Request,
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    recomputes: bool,
) -> Result:
    """Runs the plan. With `recomputes`, the backward pass builds each tile's bias again, and none is kept."""
    if len(plan) == 1:
        return _joined(_tiles(request, plan[0], query, key, value, scoring, recomputes), 2, query)
    samples = zip(*(each.expand(len(plan), -1, -1, -1).split(1) for each in (query, key, value)), strict=True)
    results = (
        _joined(_tiles(request, partition, queries, keys, values, scoring, recomputes), 2, queries)
        for partition, (queries, keys, values) in zip(plan, samples, strict=True)
    )
    return _joined(results, 0, query)


def padded_count(keys: int) -> int:
    """Rounds up to one of two counts for each doubling, since cuDNN builds a plan for each new shape."""
    blocks = ceil_div(keys, KEY_MULTIPLE)
    step = 1 << max(0, blocks.bit_length() - 2)
    return ceil_div(blocks, step) * step * KEY_MULTIPLE


def _widened(block: Block, kv_len: int) -> Block:
    """Takes in neighbouring keys, which the mask hides, up to `padded_count`. Adding zeros would copy."""
    ranges, count = list(block.keys), sum(map(len, block.keys))
    after = min(padded_count(count) - count, kv_len - ranges[-1].stop)
    before = min(padded_count(count) - count - after, ranges[0].start)
    ranges[-1] = range(ranges[-1].start, ranges[-1].stop + after)
    ranges[0] = range(ranges[0].start - before, ranges[0].stop)
    return Block(tuple(ranges), PARTIAL) if before or after else block


def _tiles(
    request: Request,
    partition: Partition,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: ScoreOptions,
    recomputes: bool,
) -> Iterator[Result]:
    keys, values = Slicer(key), Slicer(value)
    if scoring.slopes is not None:
        scoring = scoring._replace(slopes=biases.of_sample(scoring.slopes, partition.sample))
    heights = [len(tile.rows) for tile in partition.tiles]
    for (rows, (block,)), queries in zip(partition.tiles, query.split(heights, 2), strict=True):
        if not key.is_cpu:
            block = _widened(block, key.shape[2])
        tensors = queries, keys.take(block.keys), values.take(block.keys)
        call = functools.partial(dense.attend_to_block, request, partition, rows, block, scoring=scoring)
        if recomputes:
            yield checkpoint(call, *tensors, use_reentrant=False, preserve_rng_state=scoring.dropout_p > 0)
        else:
            yield call(*tensors)


def _joined(results: Iterator[Result], dim: int, query: Tensor) -> Result:
    """Concatenates the results, in the query's memory layout as SDPA's output is."""
    first, first_lse = next(results)
    if first.shape[dim] == query.shape[dim]:
        return first, first_lse
    # Without autograd nothing keeps the results, so each is copied at once and its memory used again.
    whole = None if first.requires_grad else new_like(query, first.shape[3])
    rows_dim = 1 if query.stride(1) < query.stride(2) else 2
    outputs, lses, done = [], [], 0
    for output, lse in itertools.chain([(first, first_lse)], results):
        if whole is None:
            outputs.append(output.transpose(2, rows_dim))
        else:
            whole.narrow(dim, done, output.shape[dim]).copy_(output)
        done += output.shape[dim]
        lses += [] if lse is None else [lse]
    if whole is None:
        whole = torch.cat(outputs, min(dim, rows_dim)).transpose(2, rows_dim)
    return whole, torch.cat(lses, dim) if lses else None
