"""Runs a plan as a chain of dense calls under ordinary autograd.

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
from .plan import MASKED, Part, Piece, Plan
from .scoring import Scoring
from .slicing import Slicer, new_like


def attend(
    request: Request,
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    recomputes: bool,
) -> Result:
    """With `recomputes`, the backward pass builds each tile's bias again, and none is kept."""
    if len(plan) == 1:
        return _joined(_tiles(request, plan[0], query, key, value, scoring, recomputes), 2, query)
    samples = zip(*(each.expand(len(plan), -1, -1, -1).split(1) for each in (query, key, value)), strict=True)
    results = (
        _joined(_tiles(request, part, queries, keys, values, scoring, recomputes), 2, queries)
        for part, (queries, keys, values) in zip(plan, samples, strict=True)
    )
    return _joined(results, 0, query)


def padded_count(keys: int) -> int:
    """cuDNN builds a plan for each new shape, so there are two counts for each doubling."""
    blocks = ceil_div(keys, KEY_MULTIPLE)
    step = 1 << max(0, blocks.bit_length() - 2)
    return ceil_div(blocks, step) * step * KEY_MULTIPLE


def _widened(piece: Piece, kv_len: int) -> Piece:
    """Takes in neighbouring keys, which the mask hides, up to `padded_count`. Adding zeros would copy."""
    spans, count = list(piece.keys), sum(map(len, piece.keys))
    after = min(padded_count(count) - count, kv_len - spans[-1].stop)
    before = min(padded_count(count) - count - after, spans[0].start)
    spans[-1] = range(spans[-1].start, spans[-1].stop + after)
    spans[0] = range(spans[0].start - before, spans[0].stop)
    return Piece(tuple(spans), MASKED) if before or after else piece


def _tiles(
    request: Request,
    part: Part,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    recomputes: bool,
) -> Iterator[Result]:
    keys, values = Slicer(key), Slicer(value)
    if scoring.slopes is not None:
        scoring = scoring._replace(slopes=biases.of_sample(scoring.slopes, part.sample))
    heights = [len(tile.rows) for tile in part.tiles]
    for (rows, (piece,)), queries in zip(part.tiles, query.split(heights, 2), strict=True):
        if not key.is_cpu:
            piece = _widened(piece, key.shape[2])
        tensors = queries, keys.take(piece.keys), values.take(piece.keys)
        call = functools.partial(dense.on_piece, request, part, rows, piece, scoring=scoring)
        if recomputes:
            yield checkpoint(call, *tensors, use_reentrant=False, preserve_rng_state=scoring.dropout_p > 0)
        else:
            yield call(*tensors)


def _joined(results: Iterator[Result], dim: int, query: Tensor) -> Result:
    """Follows the query's memory layout, as SDPA does."""
    first, first_lse = next(results)
    if first.shape[dim] == query.shape[dim]:
        return first, first_lse
    # Without autograd nothing keeps the pieces, so each is copied at once and its memory used again.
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
