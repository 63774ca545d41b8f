"""The outputs in plain torch: right on every device, and the oracle for the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._definitions import Rule, positions, rule_for
from ._request import Request

# Temporaries grow with this, and not with the mask.
_CELLS_IN_A_STRIP = 2**22


class _Strip:
    """Whole rows of a mask, as `[B, rows, K]`."""

    def __init__(self, rows: slice) -> None:
        self.rows = rows

    def query(self, values: Tensor) -> Tensor:
        return values[:, self.rows, None]

    def key(self, values: Tensor) -> Tensor:
        return values[:, None, :]

    def lookup(self, values: Tensor, index: Tensor) -> Tensor:
        return values[torch.arange(values.shape[0], device=values.device)[:, None, None], index]


def _rule(request: Request) -> Rule:
    return rule_for(request.formula, *positions(request))


def _strips(request: Request, begin: int, end: int) -> list[slice]:
    height = max(1, _CELLS_IN_A_STRIP // max(1, request.batch * request.kv_len))
    return [slice(first, min(first + height, end)) for first in range(begin, end, height)]


def dense(
    request: Request,
    batch: int,
    dtype: torch.dtype,
    hidden: float,
    unmask_empty_rows: bool,
    out: Tensor | None,
) -> Tensor:
    rule = _rule(request)

    def cells(rows: slice) -> Tensor:
        seen = rule(_Strip(rows))[:, None]
        if unmask_empty_rows:
            seen = seen | ~seen.any(-1, keepdim=True)
        if dtype is torch.bool:
            return seen
        # Narrow types round through float32 here, so that no device rounds differently.
        wide = torch.float64 if dtype is torch.float64 else torch.float32
        fill = torch.full((), hidden, dtype=wide, device=request.device).to(dtype)
        return torch.where(seen, torch.zeros_like(fill), fill)

    shape = (batch, 1, request.q_len, request.kv_len)
    if not request.is_eager():
        whole = cells(slice(None)).expand(shape)
        return whole.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(whole)
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=request.device)
    for rows in _strips(request, 0, request.q_len):
        out[:, :, rows] = cells(rows)
    return out


def tile_states(request: Request, states: Tensor, tile_rows: int, tile_columns: int) -> None:
    """Sets bit 0 of a tile that holds a seen cell, and bit 1 of one that holds a hidden cell."""
    rule = _rule(request)
    width = min(tile_columns, request.kv_len)
    spare = states.shape[2] * width - request.kv_len

    def in_each_tile(cells: Tensor) -> Tensor:
        return F.pad(cells.any(1), (0, spare)).reshape(len(cells), -1, width).any(-1).to(torch.uint8)

    states.zero_()
    for tile, first in enumerate(range(0, request.q_len, tile_rows)):
        for rows in _strips(request, first, min(first + tile_rows, request.q_len)):
            seen = rule(_Strip(rows))
            states[:, tile] |= in_each_tile(seen) + 2 * in_each_tile(~seen)


def block_list(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each line: how many tiles are chosen, then those followed by the others."""
    others = (~chosen[:, None]).to(torch.uint8)
    order = others.argsort(dim=-1, stable=True).to(torch.int32, memory_format=torch.contiguous_format)
    return chosen[:, None].sum(-1, dtype=torch.int32).contiguous(), order
