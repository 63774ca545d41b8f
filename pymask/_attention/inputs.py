"""Checks the tensors of an attention call."""

import torch
from torch import Tensor

from .._core import checks


def check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in checks.FLOATS:
            raise TypeError(f"{name} must be a floating tensor, got {checks.describe(tensor)}")
        if tensor.is_nested:
            raise TypeError(
                f"{name} must be a dense tensor, got a nested one. Pack its sequences along L, "
                "and keep them apart with pymask.documents"
            )
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [B, H, L, D], got shape {list(tensor.shape)}")
    device, dtype = query.device, query.dtype
    for name, tensor in (("key", key), ("value", value)):
        if tensor.device != device:
            raise ValueError(f"{name} must be on the device of query, {device}, got {tensor.device}")
        if tensor.dtype != dtype and (
            torch.float64 in (tensor.dtype, dtype) or not torch.is_autocast_enabled(device.type)
        ):
            raise TypeError(f"{name} must have the dtype of query, {dtype}, got {tensor.dtype}")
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


def check_per_head(name: str, tensor: Tensor, query: Tensor, may_be_batched: bool) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in checks.FLOATS or tensor.is_nested:
        raise TypeError(f"{name} must be a floating tensor, got {checks.describe(tensor)}")
    if tensor.device != query.device:
        raise ValueError(f"{name} must be on the device of query, {query.device}, got {tensor.device}")
    (batch, heads), shape = query.shape[:2], tensor.shape
    is_batched = may_be_batched and len(shape) == 2 and (shape[0] == 1 or shape[0] == batch)
    if not (len(shape) == 1 or is_batched) or shape[-1] != heads:
        batched = f" or [{batch}, {heads}]" if may_be_batched else ""
        raise ValueError(f"{name} must be [{heads}]{batched}, for query's heads, got shape {list(shape)}")
