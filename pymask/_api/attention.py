"""The public `attention`, and its checks."""

import torch
from torch import Tensor

from .._attention.attender import Attender
from .._backends.binding import Offset, bind
from .._core import checks
from .._core.operands import TensorLike
from .._mask import Mask


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    *,
    q_offset: Offset | None = None,
    q_indices: TensorLike | None = None,
    kv_offset: Offset = 0,
    kv_indices: TensorLike | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA under `mask`, on `[B, H, L, D]` tensors, without computing most hidden scores.

    A query that sees no key gives zeros.
    """
    if not isinstance(mask, Mask):
        raise TypeError(f"mask must be a pymask.Mask, got {checks.describe(mask)}")
    _check_tensors(query, key, value, checks.flag("enable_gqa", enable_gqa))
    if not 0 <= checks.real("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    if scale is not None:
        scale = checks.real("scale", scale)
    request = bind(
        mask._formula,
        query.shape[2],
        key.shape[2],
        q_offset,
        q_indices,
        kv_offset,
        kv_indices,
        None,
        "auto",
        beside=("query", query),
    )
    request.fit_batch(query.shape[0], "query")
    heads = request.geometry.heads
    if heads != 1 and heads != query.shape[1] and not (enable_gqa and heads == key.shape[1]):
        raise ValueError(
            f"the mask must have 1 head, query's {query.shape[1]} or, with enable_gqa, "
            f"key's {key.shape[1]}, got {heads}"
        )
    return Attender(request)(query, key, value, scale=scale, dropout_p=dropout_p, enable_gqa=bool(enable_gqa))


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in checks.FLOATS:
            raise TypeError(f"{name} must be a floating tensor, got {checks.describe(tensor)}")
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [B, H, L, D], got shape {list(tensor.shape)}")
        if tensor.device != query.device:
            raise ValueError(f"{name} must be on the device of query, {query.device}, got {tensor.device}")
        if tensor.dtype != query.dtype and not torch.is_autocast_enabled(query.device.type):
            raise TypeError(f"{name} must have the dtype of query, {query.dtype}, got {tensor.dtype}")
    (batch, heads, _, size), shape = query.shape, key.shape
    heads_fit = shape[1] == heads or shape[1] == 1 or (enable_gqa and shape[1] > 0 and heads % shape[1] == 0)
    if (shape[0] != batch and shape[0] != 1) or not heads_fit or shape[3] != size:
        raise ValueError(
            f"key must be [{batch}, {heads}, K, {size}], or have fewer heads with enable_gqa, "
            f"got {list(shape)}"
        )
    if value.shape[:3] != shape[:3]:
        raise ValueError(
            f"value must start with key's sizes, {list(shape[:3])}, got shape {list(value.shape)}"
        )
