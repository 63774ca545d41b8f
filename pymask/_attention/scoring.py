"""How a score is worked out, and what is done with the softmax's denominator."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import ceil_div
from .._core.tracing import statically_known_true

_MAX_COPIED = 2**24  # elements of keys or values


class ScoreOptions(NamedTuple):
    """The keywords of `attention` that change its result."""

    scale: float | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    slopes: Tensor | None = None  # ALiBi's, [1 or B, H]
    sinks: Tensor | None = None  # the sink logits, [H]
    wants_lse: bool = False

    def needs_lse(self) -> bool:
        return self.wants_lse or self.sinks is not None

    def suits_sdpa(self) -> bool:
        return self.softcap is None and self.slopes is None and not self.needs_lse()

    def scale_for(self, query: Tensor) -> float:
        if self.scale is not None:
            return self.scale
        size: int = query.shape[3]
        return float(size) ** -0.5 if size else 1.0


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of scores and sums."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def by_key_head(per_query_head: Tensor, key: Tensor) -> Tensor:
    """Joins the rows of the query heads that share a key head, so that no key is copied."""
    batch, heads, rows, size = per_query_head.shape
    return per_query_head.reshape(batch, key.shape[1], heads // key.shape[1] * rows, size)


def products(per_row: Tensor, per_key: Tensor) -> Tensor:
    """Dot products: `[B, H, Q, D]` and `[B, key heads, K, D]` give `[B, H, Q, K]`."""
    rows = by_key_head(per_row, per_key)
    parts = [rows @ _widened(chunk, rows.dtype).mT for chunk in _chunks(per_key, per_key, 2)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 3)).view(*per_row.shape[:3], per_key.shape[2])


def weighted(weights: Tensor, per_key: Tensor) -> Tensor:
    """Weighted sums: `[B, H, Q, K]` and `[B, key heads, K, D]` give `[B, H, Q, D]`."""
    pairs = zip(_chunks(by_key_head(weights, per_key), per_key, 3), _chunks(per_key, per_key, 2), strict=True)
    first, *rest = (own @ _widened(chunk, own.dtype) for own, chunk in pairs)
    return sum(rest, first).view(*weights.shape[:3], per_key.shape[3])


def _widened(per_key: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts it. A copy is made contiguous, or the matmul would make another."""
    return per_key if per_key.dtype is dtype else per_key.to(dtype, memory_format=torch.contiguous_format)


def _chunks(tensor: Tensor, per_key: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Cuts the keys' dimension. A matmul may copy its operands, and must not copy a whole cache."""
    if not statically_known_true(per_key.numel() > _MAX_COPIED):
        return (tensor,)
    return tensor.chunk(ceil_div(per_key.numel(), _MAX_COPIED), dim)


def biased_scores(
    query: Tensor, key: Tensor, bias: Tensor | None, scoring: ScoreOptions, *, forward_only: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The scores, in a tensor that may be changed, and their tanh under soft-capping.

    `forward_only` saves time where neither that tanh nor autograd is needed.
    """
    scale, softcap, dtype = scoring.scale_for(query), scoring.softcap, acc_dtype(query.dtype)
    query = query.to(dtype)
    if softcap is None:
        scores = products(query, key)
        return scores * scale if bias is None else torch.add(bias, scores, alpha=scale), None
    if forward_only and query.is_cpu and softcap <= 64:
        # Here sigmoid is three times as fast as tanh. Its absolute error grows with the cap.
        scores = products(query * (2 * scale / softcap), key).sigmoid().mul_(2 * softcap)
        return scores.sub_(softcap) if bias is None else scores.add_(bias - softcap), None
    tanh = products(query * (scale / softcap), key).tanh()
    return tanh * softcap if bias is None else torch.add(bias, tanh, alpha=softcap), tanh


def with_sinks(
    output: Tensor, lse: Tensor, sinks: Tensor | None, *, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    """Adds the sink logits to each row's denominator. Rows without keys get finite gradients."""
    if sinks is None:
        return output, lse
    logits, is_empty = sinks.to(lse.dtype)[:, None], lse == float("-inf")
    finite = lse.masked_fill(is_empty, 0)
    share = torch.sigmoid(finite - logits)[..., None]
    scaled = output.mul_(share) if in_place else (output * share).to(output.dtype)
    summed = torch.logaddexp(finite, logits.clamp(max=torch.finfo(lse.dtype).max))
    return scaled, torch.where(is_empty | logits.isposinf(), logits, summed)
