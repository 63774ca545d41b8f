"""What the mask and ALiBi add to some of the scores. It is built when needed, and never kept."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core.geometry import CPU, Origin
from .._core.tracing import has_values, mode_for
from .._outputs.dense import write
from .._outputs.sdpa import ROW_MULTIPLE
from .plan import KvRanges, Partition, Tokens
from .slicing import gather
from .snapshot import CheckedRequest

_BYTE_BIASES = (torch.arange(256, device=CPU)[:, None] >> torch.arange(8, device=CPU) & 1).float().log()


def mask_bias(
    request: Request, partition: Partition, rows: range, keys: KvRanges, heads: int, dtype: torch.dtype
) -> Tensor:
    """A block's part of the mask, as 0 and -inf, to broadcast against scores with `heads` heads."""
    geometry, sample, head = request.geometry, partition.sample, partition.head
    planes = geometry.batch if sample is None else 1, geometry.heads if head is None else 1
    biases = [
        write(
            request,
            (*planes, len(rows), len(span)),
            dtype,
            float("-inf"),
            origin=Origin(sample or 0, head or 0, rows.start, span.start),
        )
        for span in keys
    ]
    bias = biases[0] if len(biases) == 1 else torch.cat(biases, dim=3)
    if isinstance(request, CheckedRequest):
        request.check((sample, head, rows, tuple(keys)), bias)
    return for_query_heads(bias, heads)


def bias_from_bits(bits: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """Unpacks the mask of some clusters, as 0 and -inf."""
    return F.embedding(bits.int(), _BYTE_BIASES.to(dtype)).flatten(2)[:, None, :, :keys]


def for_query_heads(bias: Tensor, heads: int) -> Tensor:
    own = bias.shape[1]
    return bias if own == 1 or own == heads else bias.repeat_interleave(heads // own, dim=1)


def with_aligned_rows(bias: Tensor) -> Tensor:
    """The bias with rows of its own, in a layout that a GPU's memory-efficient kernel would not copy."""
    if bias.is_cpu or not has_values(mode_for([bias])):  # Inductor aligns it itself
        return bias
    if all(step > 0 and step % ROW_MULTIPLE == 0 for step in bias.stride()[:3]):
        return bias
    keys = bias.shape[3]
    return bias.new_empty(*bias.shape[:3], keys + -keys % ROW_MULTIPLE)[..., :keys].copy_(bias)


def distances(queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """`abs(q - k)` as `[1 or B, 1, Q, K]`. Positions are subtracted as integers, which is exact."""
    return (queries[:, None, :, None] - keys[:, None, None, :]).abs().to(dtype)


def distances_in(
    positions: tuple[Tensor, Tensor],
    partition: Partition,
    rows: Tokens,
    keys: Tokens,
    dtype: torch.dtype,
) -> Tensor:
    of_rows, of_keys = (of_sample(places, partition.sample) for places in positions)
    return distances(gather(of_rows, rows, 1), gather(of_keys, keys, 1), dtype)


def of_sample(batched: Tensor, sample: int | None) -> Tensor:
    return batched if sample is None or batched.shape[0] == 1 else batched.narrow(0, sample, 1)


def with_alibi(bias: Tensor | None, slopes: Tensor, distance: Tensor) -> Tensor:
    slopes = slopes.to(distance.dtype)[:, :, None, None]
    return distance * -slopes if bias is None else torch.addcmul(bias, distance, slopes, value=-1)


def empty_rows(bias: Tensor) -> Tensor:
    return bias.amax(3, keepdim=True) < 0


def unseen_keys(bias: Tensor) -> Tensor:
    """The keys that no row of a sample sees. They and their values are zeroed, since 0 times NaN is NaN."""
    return bias.amax((1, 2), keepdim=True).mT < 0
