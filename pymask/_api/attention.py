"""The public `attention`, and its checks."""

from typing import Any

from torch import Tensor

from .._attention.choice import METHODS
from .._attention.inputs import check_per_head, check_tensors
from .._attention.scoring import ScoreOptions
from .._backends.binding import GeometryArgs, Offset, bind
from .._backends.request import Request
from .._core import checks
from .._core.operands import TensorLike
from .._core.pattern import Formula
from .._core.tracing import mode_for
from .._lazy import sdpa as lazy
from .._lazy.description import Description
from .._lazy.tensor import LazyMask, can_be_lazy, warn_if_large
from .._mask import Mask
from .._patterns.tables import FromDense


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor,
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
        mask: A Mask with 1 head, the query's heads or, with `enable_gqa`, the key's. A lazy mask may stand
            in its place, and then takes no offsets or indices.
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
    if not isinstance(mask, (Mask, LazyMask)) and (not isinstance(mask, Tensor) or can_be_lazy(mode_for())):
        raise TypeError(
            f"mask must be a pymask.Mask or a lazy mask, got {checks.describe(mask)}. "
            "from_mask_mod makes one from a function, and from_dense from a tensor"
        )
    check_tensors(query, key, value, checks.flag("enable_gqa", enable_gqa))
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
        check_per_head("alibi_slopes", alibi_slopes, query, may_be_batched=True)
        alibi_slopes = alibi_slopes if alibi_slopes.dim() == 2 else alibi_slopes[None]
    if sink_logits is not None:
        check_per_head("sink_logits", sink_logits, query, may_be_batched=False)
    return_lse = checks.flag("return_lse", return_lse)
    if not isinstance(method, str) or method not in METHODS:
        kind = ValueError if isinstance(method, str) else TypeError
        raise kind(f"method must be one of {METHODS}, got {checks.describe(method)}")
    args = GeometryArgs(query.shape[2], key.shape[2], q_offset, q_indices, kv_offset, kv_indices)
    if isinstance(mask, Mask):
        found: Request | Description = _for_formula(mask._formula, args, query, key, enable_gqa)
    else:
        found = _for_lazy(mask, args, query, key, enable_gqa)
    scoring = ScoreOptions(scale, dropout_p, softcap, alibi_slopes, sink_logits, return_lse)
    output, lse = lazy.attend(found, query, key, value, scoring, method)
    return (output, lse) if return_lse else output


def _for_formula(formula: Formula, args: GeometryArgs, query: Tensor, key: Tensor, gqa: bool) -> Request:
    request = bind(formula, args, beside=("query", query), warns=True)
    request.fit_batch(query.shape[0], "query")
    _check_heads(request.geometry.heads, query, key, gqa)
    return request


def _for_lazy(
    mask: Tensor, args: GeometryArgs, query: Tensor, key: Tensor, gqa: bool
) -> Request | Description:
    is_placed = args.q_offset is not None or args.q_indices is not None or args.kv_indices is not None
    if is_placed or not isinstance(args.kv_offset, int) or args.kv_offset != 0:
        raise TypeError("a lazy mask has its geometry already. Give the offsets or indices to to_lazy")
    if mask.device != query.device:
        raise ValueError(f"mask must be on the device of query, {query.device}, got {mask.device}")
    heads = mask.shape[-3] if mask.dim() > 2 else 1
    _check_heads(heads, query, key, gqa)
    size = query.shape[0], heads, query.shape[2], key.shape[2]
    if not lazy.broadcasts(mask, size):
        raise ValueError(f"mask must broadcast to {list(size)}, got shape {list(mask.shape)}")
    found = lazy.described(mask, size, lazy.MOST_HIDDEN)
    if found is not None:
        return found
    warn_if_large(mask, *size[2:], lazy.why_built(mask))
    return _for_formula(FromDense(lazy.seen_cells(mask).expand(size)), args, query, key, gqa)


def _check_heads(heads: int, query: Tensor, key: Tensor, gqa: bool) -> None:
    if heads != 1 and heads != query.shape[1] and not (gqa and heads == key.shape[1]):
        raise ValueError(
            f"the mask must have 1 head, query's {query.shape[1]} or, with enable_gqa, "
            f"key's {key.shape[1]}, got {heads}"
        )
