"""Keyword arguments for torch's scaled_dot_product_attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dense
from ._formula import ignores_query
from ._proofs import shortcut
from ._request import Request


def to_sdpa(request: Request, dtype: torch.dtype, allow_sync: bool) -> dict[str, Any]:
    _checks.mask_dtype(dtype)
    is_causal = shortcut(request, _checks.flag("allow_sync", allow_sync))
    if is_causal is None:
        return {"attn_mask": sdpa_tensor(request, dtype), "is_causal": False}
    return {"attn_mask": None, "is_causal": is_causal}


def sdpa_tensor(request: Request, dtype: torch.dtype) -> Tensor:
    if ignores_query(request.formula):
        request = replace(request, q_len=1, q_shift=None, q_indices=None)
    if dtype is torch.bool:
        return _dense.write(request, request.batch, dtype, 0.0)
    columns = request.kv_len
    if not request.is_eager() or columns % 8 == 0:
        return _dense.write(request, request.batch, dtype, float("-inf"))
    # The memory-efficient kernel copies a mask whose row stride is not a multiple of 8.
    wider = replace(request, kv_len=columns + -columns % 8)
    return _dense.write(wider, request.batch, dtype, float("-inf"))[..., :columns]
