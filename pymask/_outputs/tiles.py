"""The exact state of each tile of a mask: the source of BlockMasks, attention plans and pictures."""

import torch
from torch import Tensor

from .._backends.request import Request
from .._core.checks import ceil_div, output_size
from .._core.geometry import START, Origin


def tile_states(request: Request, rows: int, columns: int, plane: Origin | None = None) -> Tensor:
    """`[B, H, row tiles, column tiles]` of uint8, or one plane's. A ragged tile has fewer cells."""
    batch, heads, q_len, kv_len = request.geometry.shape()
    planes = (batch, heads) if plane is None else (1, 1)
    shape = (*planes, ceil_div(q_len, rows), ceil_div(kv_len, columns))
    output_size(*shape)
    states = torch.empty(shape, dtype=torch.uint8, device=request.geometry.device)
    if states.numel():
        request.backend.tile_states(request, states, START if plane is None else plane, rows, columns)
    return states
