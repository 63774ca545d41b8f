"""The public `attention`, and its checks."""

from typing import Any

import torch
from torch import Tensor

from .._attention.choice import METHODS
from .._attention.dispatcher import Dispatcher
from .._attention.scoring import ScoreOptions
from .._backends.binding import GeometryArgs, Offset, bind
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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink_logits: Tensor | None = None,
    return_lse: bool = False,
    method: str = "auto",
) -> Any:
    """Scaled dot-product attention under `mask`, without computing most hidden scores.

    A score is `scale * query . key`, then `softcap * tanh(score / softcap)`, then minus
    `alibi_slopes[h] * abs(q - k)` for positions `q` and `k`. A query that sees no key gives zeros.

    Args:
        query: `[B, H, Q, D]`.
        key, value: `[B, H, K, D]`, where B and H may be 1, and `value` may have another D.
        mask: A Mask with 1 head, the query's heads or, with `enable_gqa`, the key's.
        q_offset, q_indices, kv_offset, kv_indices: The positions of the queries and keys, as in
            `Mask.to_dense`. By default the last query is the last key.
        scale: The default is `1 / sqrt(D)`.
        dropout_p: The share of weights to drop. As in SDPA, pass 0 when evaluating.
        enable_gqa: Whether groups of query heads may share a head of `key` and `value`.
        softcap: The bound on a score's size, as in Gemma 2.
        alibi_slopes: `[H]` or `[B, H]`.
        sink_logits: `[H]`. `exp(sink_logits[h])` joins each row's softmax denominator, as in gpt-oss.
        return_lse: Whether to return the natural log of that denominator too.
        method: "auto", "dense", "tiles", "flex" or "varlen".

    Returns:
        The output, `[B, H, Q, D]`. With `return_lse` it is `(output, lse)`, where `lse` is `[B, H, Q]` in
        float32 or better, and `-inf` where the denominator is empty. Both carry gradients.

    Raises:
        TypeError: An argument has the wrong type or dtype, or a tensor is nested.
        ValueError: A shape, device or value is wrong, or the named method cannot serve the call.
    """
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be a pymask.Mask, got {checks.describe(mask)}. "
            "from_mask_mod makes one from a function, and from_dense from a tensor"
        )
    _check_tensors(query, key, value, checks.flag("enable_gqa", enable_gqa))
    dropout_p = checks.real("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    if dropout_p == 0:  # with dynamic shapes, dynamo takes even a default for an input, and traces twice
        dropout_p = 0.0
    if scale is not None:
        scale = checks.real("scale", scale)
    if softcap is not None:
        softcap = checks.real("softcap", softcap)
        if not 0 < softcap < float("inf"):
            raise ValueError(f"softcap must be positive and finite, got {softcap}. For no cap, use None")
    if alibi_slopes is not None:
        _check_per_head("alibi_slopes", alibi_slopes, query, may_be_batched=True)
        alibi_slopes = alibi_slopes if alibi_slopes.dim() == 2 else alibi_slopes[None]
    if sink_logits is not None:
        _check_per_head("sink_logits", sink_logits, query, may_be_batched=False)
    return_lse = checks.flag("return_lse", return_lse)
    if not isinstance(method, str) or method not in METHODS:
        kind = ValueError if isinstance(method, str) else TypeError
        raise kind(f"method must be one of {METHODS}, got {checks.describe(method)}")
    args = GeometryArgs(query.shape[2], key.shape[2], q_offset, q_indices, kv_offset, kv_indices)
    request = bind(mask._formula, args, beside=("query", query), warns=True)
    request.fit_batch(query.shape[0], "query")
    heads = request.geometry.heads
    if heads != 1 and heads != query.shape[1] and not (enable_gqa and heads == key.shape[1]):
        raise ValueError(
            f"the mask must have 1 head, query's {query.shape[1]} or, with enable_gqa, "
            f"key's {key.shape[1]}, got {heads}"
        )
    scoring = ScoreOptions(scale, dropout_p, softcap, alibi_slopes, sink_logits, return_lse)
    output, lse = Dispatcher(request)(query, key, value, scoring, method)
    return (output, lse) if return_lse else output


def _check_per_head(name: str, tensor: Tensor, query: Tensor, may_be_batched: bool) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in checks.FLOATS or tensor.is_nested:
        raise TypeError(f"{name} must be a floating tensor, got {checks.describe(tensor)}")
    if tensor.device != query.device:
        raise ValueError(f"{name} must be on the device of query, {query.device}, got {tensor.device}")
    (batch, heads), shape = query.shape[:2], tensor.shape
    is_batched = may_be_batched and len(shape) == 2 and (shape[0] == 1 or shape[0] == batch)
    if not (len(shape) == 1 or is_batched) or shape[-1] != heads:
        batched = f" or [{batch}, {heads}]" if may_be_batched else ""
        raise ValueError(f"{name} must be [{heads}]{batched}, for query's heads, got shape {list(shape)}")


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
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
