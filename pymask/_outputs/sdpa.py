"""Keyword arguments for torch's scaled_dot_product_attention."""

from typing import Any

import torch
from torch import Tensor

from .._backends.request import Request
from .._core import checks
from .._core.primitives import ignores_query
from .dense import write
from .proofs import prove_is_causal

ROW_MULTIPLE = 8  # the memory-efficient kernel copies a mask whose row stride is no multiple of this


def to_sdpa(request: Request, dtype: torch.dtype, allow_sync: bool) -> dict[str, Any]:
    checks.mask_dtype(dtype)
    is_causal = prove_is_causal(request, checks.flag("allow_sync", allow_sync))
    if is_causal is None:
        return {"attn_mask": sdpa_tensor(request, dtype), "is_causal": False}
    return {"attn_mask": None, "is_causal": is_causal}


def sdpa_tensor(request: Request, dtype: torch.dtype) -> Tensor:
    """Builds SDPA's `attn_mask`. It has one row if the mask ignores the query."""
    batch, heads, rows, columns = request.geometry.shape()
    shape = (batch, heads, 1 if ignores_query(request.lowered()) else rows, columns)
    if dtype is torch.bool:
        return write(request, shape)
    if not request.geometry.has_values() or columns % ROW_MULTIPLE == 0:
        return write(request, shape, dtype, float("-inf"))
    checks.output_size(*shape)
    stride = columns + -columns % ROW_MULTIPLE
    wider = torch.empty(*shape[:3], stride, dtype=dtype, device=request.geometry.device)
    return write(request, shape, dtype, float("-inf"), out=wider[..., :columns])
