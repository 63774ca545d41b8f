"""Helpers for sharing one sequence's attention among several devices. They communicate nothing."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from .._attention.inputs import check_per_head
from .._attention.scoring import acc_dtype, with_sinks
from .._core import checks
from .._lazy.sharded import has_dtensor, replicated
from .._mask import Mask

_CHUNKS_PER_RANK, _MAX_CHUNKS_PER_RANK = 8, 1024
# The busiest rank's work over the mean: where swaps stop, and where smaller chunks are tried.
_GOOD_ENOUGH, _EVEN = 1.002, 1.02


def balance(mask: Mask, seq_len: int, ranks: int, *, chunk_size: int | None = None) -> Tensor:
    """Deals the queries of a sequence out to ranks, so that each has nearly the same number of seen cells.

    It deals whole chunks, so that a rank needs few keys. Every rank gets the same result. It syncs a GPU.

    Args:
        mask: The mask of the whole sequence.
        seq_len: Its length, a multiple of `ranks`.
        ranks: The number of devices.
        chunk_size: The tokens in a chunk, which must divide a rank's share. By default a rank gets about 8,
            and more only where those would leave the work uneven.

    Returns:
        An int64 `[B, ranks, seq_len // ranks]` of each rank's positions, ascending. B is the mask's own.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A size does not divide, or the mask does not fit the length.

    >>> balance(causal(), 8, 2, chunk_size=2).tolist()
    [[[0, 1, 6, 7], [2, 3, 4, 5]]]
    """
    if not isinstance(mask, Mask):
        raise TypeError(f"mask must be a pymask.Mask, got {checks.describe(mask)}")
    seq_len, ranks = checks.length("seq_len", seq_len), checks.integer("ranks", ranks, 1, checks.MAX_LENGTH)
    share, rest = divmod(seq_len, ranks)
    if rest:
        raise ValueError(f"seq_len must be a multiple of ranks={ranks}, got {seq_len}. Pad the sequence")
    size = max(1, share // _CHUNKS_PER_RANK)
    if chunk_size is not None:
        size = checks.integer("chunk_size", chunk_size, 1, checks.MAX_LENGTH)
        if share % size:
            raise ValueError(f"chunk_size must divide a rank's {share} tokens, got {size}")
    work = mask.count(seq_len).sum(1)
    positions, is_even = _in_chunks(work, ranks, size)
    while chunk_size is None and not is_even and size > max(1, share // _MAX_CHUNKS_PER_RANK):
        size //= 2
        positions, is_even = _in_chunks(work, ranks, size)
    return positions


def _in_chunks(work: Tensor, ranks: int, size: int) -> tuple[Tensor, bool]:
    """Each rank's positions, and whether the work of every sample came out nearly even."""
    batch, seq_len = work.shape
    chunks, left_over = divmod(seq_len // ranks, size)
    dealt = ranks * chunks * size
    # The few tokens that fill no chunk are the last ones, and go to the ranks in order.
    loads = work[:, dealt:].view(batch, ranks, left_over).sum(2)
    of_samples = torch.cat([loads, work[:, :dealt].view(batch, ranks * chunks, size).sum(2)], 1).tolist()
    totals = [own[:ranks] for own in of_samples]
    owned = [_dealt(own[ranks:], total) for own, total in zip(of_samples, totals, strict=True)]
    firsts = torch.tensor(owned, dtype=torch.int64, device=work.device).view(batch, ranks, chunks, 1) * size
    places = torch.arange(seq_len, device=work.device)
    last = places[dealt:].view(ranks, left_over).expand(batch, -1, -1)
    is_even = all(max(total) * ranks <= _EVEN * sum(total) for total in totals)
    return torch.cat([(firsts + places[:size]).flatten(2), last], 2), is_even


def _dealt(costs: list[int], loads: list[int]) -> list[list[int]]:
    """Each rank's chunks, equal in number. The costliest left adds to the least load that has room."""
    owned: list[list[int]] = [[] for _ in loads]
    idlest = sorted((load, rank) for rank, load in enumerate(loads))
    for chunk in sorted(range(len(costs)), key=lambda chunk: -costs[chunk]):
        _, rank = heapq.heappop(idlest)
        owned[rank].append(chunk)
        loads[rank] += costs[chunk]
        if len(owned[rank]) * len(loads) < len(costs):
            heapq.heappush(idlest, (loads[rank], rank))
    for _ in range(2 * len(loads) if len(costs) <= 4 * _CHUNKS_PER_RANK * len(loads) else 0):
        if max(loads) * len(loads) <= _GOOD_ENOUGH * sum(loads) or not _swap(costs, loads, owned):
            break
    return [sorted(chunks) for chunks in owned]


def _swap(costs: list[int], loads: list[int], owned: list[list[int]]) -> bool:
    """Trades one chunk of the busiest rank for one of an idler's, if that evens out their loads."""
    by_load = sorted(range(len(loads)), key=loads.__getitem__)
    busiest = by_load[-1]
    for other in by_load[:-1]:
        gap = loads[busiest] - loads[other]
        miss, given, taken = min(
            (abs(gap - 2 * (costs[one] - costs[two])), one, two)
            for one in owned[busiest]
            for two in owned[other]
        )
        if miss < gap:
            for rank, old, new in ((busiest, given, taken), (other, taken, given)):
                owned[rank][owned[rank].index(old)] = new
                loads[rank] += costs[new] - costs[old]
            return True
    return False


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, sink_logits: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Joins the results of the same queries on disjoint keys into the result on all of them.

    Args:
        outputs: Each is `[B, H, Q, D]`.
        lses: Each is `[B, H, Q]`, with `-inf` for a row that saw no key, as `attention` returns it.
        sink_logits: `[H]`. Give them here and not to `attention`, so that they count once.

    Returns:
        `(output, lse)`. A row that saw no key at all gives zeros, and finite gradients.

    Raises:
        TypeError: An argument is no sequence of floating tensors.
        ValueError: There is no result, or the shapes or devices differ.
    """
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, (list, tuple, Tensor)) or not all(
            isinstance(part, Tensor) and part.dtype in checks.FLOATS for part in parts
        ):
            raise TypeError(f"{name} must be a list of floating tensors, got {checks.describe(parts)}")
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            f"outputs and lses must have the same number of results, got {len(outputs)} and {len(lses)}"
        )
    first = outputs[0]
    for output, lse in zip(outputs, lses, strict=True):
        if first.dim() != 4 or output.shape != first.shape or lse.shape != first.shape[:3]:
            raise ValueError(
                f"each output must be [B, H, Q, D] like the first, and each lse [B, H, Q], got shapes "
                f"{list(output.shape)} and {list(lse.shape)}"
            )
        if output.device != first.device or lse.device != first.device:
            raise ValueError(f"every result must be on {first.device}, got {output.device} and {lse.device}")
    if sink_logits is not None:
        check_per_head("sink_logits", sink_logits, first, may_be_batched=False)
        if has_dtensor(first) and not has_dtensor(sink_logits):
            sink_logits = replicated(sink_logits, first)
    stacked = torch.stack([lse.to(acc_dtype(first.dtype)) for lse in lses])
    is_empty = stacked == float("-inf")
    has_none = is_empty.all(0)
    finite = stacked.masked_fill(has_none, 0)
    # What a kernel left in a row without keys may be anything.
    parts = [output.masked_fill(own[..., None], 0) for output, own in zip(outputs, is_empty, strict=True)]
    merged = torch.stack(
        [part * share[..., None] for part, share in zip(parts, finite.softmax(0), strict=True)]
    ).sum(0)
    output, lse = with_sinks(merged, finite.logsumexp(0).masked_fill(has_none, float("-inf")), sink_logits)
    return output.to(first.dtype), lse
