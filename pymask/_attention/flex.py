"""Attention as one compiled FlexAttention kernel, on the mask's BlockMask."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._backends.request import Request
from .._core.expression import nodes
from .._core.geometry import CPU
from .._outputs.block_mask import to_block_mask
from .choice import Unserved
from .dense import Result
from .scoring import Scoring, with_sinks

_BLOCK = 128
_MOST_COMPILES = 64
# Dynamo does not remember a failure, and would spend as long on each call to find it again.
_failures: dict[object, str] = {}


class Blocks(NamedTuple):
    mask: Any
    empty_rows: Tensor | None  # on the CPU, where compiled flex gives no log-sum-exp to tell them by


def blocks_of(request: Request, heads: int) -> Blocks:
    from torch.nn.attention.flex_attention import BlockMask

    geometry, mask = request.geometry, to_block_mask(request, _BLOCK)
    empty_rows = (request.backend.row_runs(request, 0)[0] == 0)[..., None] if geometry.device == CPU else None
    if geometry.heads == 1 or geometry.heads == heads:
        return Blocks(mask, empty_rows)
    # Flex counts heads as the query does.
    groups, of_key_head = heads // geometry.heads, mask.mask_mod
    tables: Any = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    tables = [table.repeat_interleave(groups, dim=1) for table in tables]
    mask = BlockMask.from_kv_blocks(
        tables[0],
        tables[1],
        tables[2],
        tables[3],
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda sample, head, row, column: of_key_head(sample, head // groups, row, column),
        seq_lengths=geometry.shape()[2:],
    )
    return Blocks(mask, None if empty_rows is None else empty_rows.repeat_interleave(groups, dim=1))


def attend(
    request: Request, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> Result:
    batch = query.shape[0]
    key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    arguments = query, key, value, _score_mod(request, query, scoring), blocks.mask, scoring.scale
    if is_dynamo_compiling():
        output, lse = flex(*arguments, blocks.empty_rows is None)
    else:
        kind = (
            *map(type, nodes(request.lowered())),
            *(query.device, query.dtype, query.shape[3], value.shape[3], query.requires_grad),
            *(scoring.softcap is None, scoring.slopes is None),
        )
        output, lse = _compile_and_run(kind, query.is_cpu, *arguments, blocks.empty_rows is None)
    if lse is None:
        assert blocks.empty_rows is not None
        return output.masked_fill(blocks.empty_rows, 0), None
    return with_sinks(output.masked_fill((lse == float("-inf"))[..., None], 0), lse, scoring.sinks)


def _compile_and_run(kind: object, is_cpu: bool, *arguments: Any) -> Result:
    if kind in _failures:
        raise Unserved(_failures[kind])
    try:
        with _compat.recompile_limit(_MOST_COMPILES):
            result = _compiled(is_cpu)(*arguments)
    except _compat.compile_errors() as error:
        headline = str(error).strip().partition("\n")[0]
        _failures[kind] = f"torch.compile failed on it ({headline})"
        raise Unserved(_failures[kind]) from error
    if result is None:
        raise Unserved("torch.compile is switched off, and flex_attention would build every score")
    return result


def _score_mod(request: Request, query: Tensor, scoring: Scoring) -> Callable[..., Tensor] | None:
    """It captures only tensors, so that new values do not compile anew."""
    if scoring.softcap is None and scoring.slopes is None:
        return None
    cap = slopes = None
    if scoring.softcap is not None:
        cap = torch.full((), scoring.softcap, dtype=torch.float32, device=query.device)
    if scoring.slopes is not None:
        slopes, queries, keys = (
            table.expand(query.shape[0], -1).contiguous()
            for table in (scoring.slopes.float(), *request.geometry.positions())
        )

    def score_mod(score: Tensor, sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        if slopes is not None:
            score = score - slopes[sample, head] * (queries[sample, row] - keys[sample, column]).abs()
        return score

    return score_mod


def flex(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, scale: float | None, wants_lse: bool
) -> Result:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    arguments = query, key, value, score_mod, mask, scale, key.shape[1] != query.shape[1]
    if not wants_lse:
        return flex_attention(*arguments), None
    output, extras = flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    return output, extras.lse


def _only_compiled(*arguments: Any) -> Result | None:
    return flex(*arguments) if is_dynamo_compiling() else None


@functools.cache
def _compiled(is_cpu: bool) -> Callable[..., Result | None]:
    # With fullgraph, running out of compiles raises. The CPU's template fails on symbolic sizes.
    return torch.compile(_only_compiled, fullgraph=True, dynamic=False if is_cpu else None)
