"""Attention as one compiled FlexAttention kernel, on the mask's BlockMask."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._backends import ops
from .._backends.request import Request
from .._core.geometry import CPU
from .._core.tracing import statically_known_true
from .._outputs.block_mask import BLOCK_SIZE, to_block_mask
from .._outputs.counts import count
from .choice import MAX_GRID_SIZE, UnsupportedError
from .dense import Result
from .scoring import ScoreOptions, with_sinks

# Shared memory, counted in rows of one head: what torch's largest kernels need, and what a square tile with
# two stages needs for each of its rows. Both leave room for the mask_mod, and are from Triton's layouts.
_ROWS_FOR_DEFAULT_TILES, _ROWS_PER_TILE_ROW = 448, 6
_MAX_COMPILES = 64  # for each script
# Dynamo does not remember a failure, and would spend as long on each call to find it again. The key is all
# that the compiler sees of a call.
_failures: dict[object, str] = {}


class FlexMask(NamedTuple):
    block_mask: Any
    script: str  # of its mask_mod
    tables: tuple[Any, ...]  # what the script reads
    empty_rows: Tensor | None  # on the CPU, where compiled flex gives no log-sum-exp to tell them by


def mask_for(request: Request, heads: int) -> FlexMask:
    """Builds the BlockMask for a query with `heads` heads."""
    from torch.nn.attention.flex_attention import BlockMask

    geometry, mask = request.geometry, to_block_mask(request)
    empty_rows = (count(request) == 0)[..., None] if geometry.device == CPU else None
    script, tables = cast(Any, mask.mask_mod).args
    if geometry.heads == 1 or geometry.heads == heads:
        return FlexMask(mask, script, tables, empty_rows)
    # Flex counts heads as the query does.
    groups, of_key_head = heads // geometry.heads, mask.mask_mod
    # Inductor cannot lower a mask_mod that captures a symbolic int.
    key_heads = _as_table(torch.arange(heads, dtype=torch.int32, device=geometry.device) // groups)
    lists: Any = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    counts, indices, full_counts, full_indices = (table.repeat_interleave(groups, dim=1) for table in lists)
    mask = BlockMask.from_kv_blocks(
        *(counts, indices, full_counts, full_indices),
        BLOCK_SIZE=BLOCK_SIZE,
        mask_mod=lambda sample, head, row, column: of_key_head(sample, key_heads[head], row, column),
        seq_lengths=geometry.shape()[2:],
    )
    empty_rows = None if empty_rows is None else empty_rows.repeat_interleave(groups, dim=1)
    return FlexMask(mask, script, tables, empty_rows)


def _as_table(tensor: Tensor) -> Tensor:
    """The tensor in memory of its own, as flex needs what a mask_mod or score_mod captures."""
    return ops.realize(tensor) if is_dynamo_compiling() else tensor.contiguous()


def attend(
    request: Request, mask: FlexMask, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions
) -> Result:
    batch = query.shape[0]
    if key.shape[0] != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    options = {
        "score_mod": _score_mod(request, query, scoring),
        "block_mask": mask.block_mask,
        "scale": scoring.scale,
        "enable_gqa": not statically_known_true(key.shape[1] == query.shape[1]),
        "kernel_options": _kernel_options(query, key, value),
    }
    arguments = query, key, value, options, scoring.needs_lse()
    if is_dynamo_compiling():
        output, lse = flex(*arguments)
    else:
        output, lse = _compile_and_run(mask, _signature(mask, query, key, value, scoring), arguments)
    if mask.empty_rows is not None:  # a GPU's kernels zero those rows themselves
        output = output.masked_fill(mask.empty_rows, 0)
    return (output, None) if lse is None else with_sinks(output, lse, scoring.sinks)


def _kernel_options(query: Tensor, key: Tensor, value: Tensor) -> dict[str, Any]:
    """Steers torch away from the kernels that it would choose on a GPU, and then fail to compile or load."""
    if query.is_cpu:
        return {}
    batch, heads, rows, size = query.shape
    tile = _smaller_tile(query.device.index, query.element_size(), _padded_head_size(size, value.shape[3]))
    options: dict[str, Any] = {}
    if tile:
        options = {f"BLOCK_{side}": tile for side in ("M", "N", "M1", "N1", "M2", "N2")}
        options |= {"num_stages": 2, "num_warps": 4}
    # The decoding kernel needs all rows of a group of heads in one tile, and a block for each head of keys.
    fits_tile = statically_known_true(rows * (heads // key.shape[1]) <= (tile or BLOCK_SIZE))
    if not (fits_tile and statically_known_true(batch * key.shape[1] <= MAX_GRID_SIZE)):
        options["BACKEND"] = "TRITON"
    return options


def _padded_head_size(key_size: int, value_size: int) -> int:
    """The power of two that the kernels round the larger head size up to."""
    size = 16
    while size < key_size or size < value_size:
        size *= 2
    return size


@_compat.constant_when_compiled
def _smaller_tile(device: int, element_bytes: int, head_size: int) -> int:
    """The side of a tile that fits in shared memory, or 0 if torch's own tiles do."""
    if torch.version.hip is not None:
        return 0
    shared_bytes: int = cast(Any, torch.cuda.get_device_properties(device)).shared_memory_per_block_optin
    rows = shared_bytes // (element_bytes * head_size)
    side = max(16, rows // _ROWS_PER_TILE_ROW)
    return 0 if rows >= _ROWS_FOR_DEFAULT_TILES else 1 << (side.bit_length() - 1)


def _signature(mask: FlexMask, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> object:
    """What decides whether a call compiles. None if it calls a function, whose captures decide too."""
    if not all(isinstance(table, Tensor) for table in mask.tables):
        return None
    tensors = query, key, value, scoring.slopes, mask.block_mask.kv_indices, *mask.tables
    return (
        *(mask.script, query.device, torch.is_grad_enabled()),
        *(scoring.softcap is None, scoring.wants_lse, scoring.sinks is None),
        *(
            None if each is None else (each.shape, each.stride(), each.dtype, each.requires_grad)
            for each in tensors
        ),
    )


def _compile_and_run(mask: FlexMask, signature: object, arguments: tuple[Any, ...]) -> Result:
    query, *_ = arguments
    if signature in _failures:
        raise UnsupportedError(_failures[signature])
    try:
        with _compat.compile_settings(_MAX_COMPILES):
            result = _compiled(mask.script, query.is_cpu)(*arguments)
    except _compat.compile_errors() as error:
        headline = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        reason = f"torch.compile failed on it ({headline})"
        if signature is not None:
            _failures[signature] = reason
        raise UnsupportedError(reason) from error
    if result is None:
        raise UnsupportedError("torch.compile is switched off, and flex_attention would build every score")
    return result


def _score_mod(request: Request, query: Tensor, scoring: ScoreOptions) -> Callable[..., Tensor] | None:
    """Soft-capping and ALiBi. It captures only tensors, so that new values do not compile anew."""
    if scoring.softcap is None and scoring.slopes is None:
        return None
    cap = slopes = None
    if scoring.softcap is not None:
        cap = torch.full((), scoring.softcap, dtype=torch.float32, device=query.device)
    if scoring.slopes is not None:
        slopes, queries, keys = (
            _as_table(table.expand(query.shape[0], -1))
            for table in (scoring.slopes.float(), *request.geometry.positions())
        )

    def score_mod(score: Tensor, sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        if slopes is not None:
            score = score - slopes[sample, head] * (queries[sample, row] - keys[sample, column]).abs()
        return score

    return score_mod


def flex(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], wants_lse: bool) -> Result:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    if not wants_lse:
        return flex_attention(query, key, value, **options), None
    output, extras = flex_attention(query, key, value, **options, return_aux=AuxRequest(lse=True))
    return output, extras.lse


def _only_compiled(*arguments: Any) -> Result | None:
    return flex(*arguments) if is_dynamo_compiling() else None


@functools.cache
def _compiled(script: str, is_cpu: bool) -> Callable[..., Result | None]:
    """Compiles flex for one script. Dynamo limits the compiles of a code object, so each gets its own."""
    own = types.FunctionType(_only_compiled.__code__.replace(), globals())
    # With fullgraph, running out of compiles raises. The CPU's template fails on symbolic sizes.
    return torch.compile(own, fullgraph=True, dynamic=False if is_cpu else None)
