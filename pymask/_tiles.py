"""The exact state of each tile of a mask: the source of BlockMasks, attention plans and pictures."""

import torch
from torch import Tensor

from . import _checks, _fallback, _ops
from ._lowering import Program
from ._request import Request

# Numbered as in csrc/bounds.h.
FULL, EMPTY, MIXED = 1, 2, 3


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def tile_states(request: Request, tile_rows: int, tile_columns: int) -> Tensor:
    """`[B, row tiles, column tiles]` of uint8. A ragged tile is judged on the cells that it has."""
    shape = (request.batch, ceil_div(request.q_len, tile_rows), ceil_div(request.kv_len, tile_columns))
    _checks.output_size(*shape)
    states = torch.empty(shape, dtype=torch.uint8, device=request.device)
    if request.native:
        program = Program(request)
        _ops.tile_states(
            states, program.tensors, program.code, request.q_len, request.kv_len, tile_rows, tile_columns
        )
    elif states.numel():
        _fallback.tile_states(request, states, tile_rows, tile_columns)
    return states
