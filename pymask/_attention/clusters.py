"""Plans for keys that lie scattered: rows that see nearly the same keys run together, on a gather of those.

The kernel writes one int64 record for each plane. It holds the cost and the count of batches, then for each
batch its clusters, their rows, their keys, the keys in a block, and whether every row sees every key. Three
numbers for its rows and three for its blocks of keys follow: the first, and the steps across clusters and
along one. The last is 0 if they lie at no regular steps.

After those come each batch's rows, blocks of keys and, unless it is full, its mask as bits.
"""

import itertools

import torch
from torch import Tensor

from .._backends import native, ops
from .._backends.request import Request
from .._core.checks import ceil_div
from .._core.geometry import CPU, START
from .plan import FULL, MATH, PARTIAL, Batch, ClusterBlock, Clusters, Kernel, Listed, Partition, Plan, Strided
from .tiler import Costs

_HEADER, _BATCH_FIELDS, _WORD = 2, 11, 64
_MIN_RECORDS = 2**23  # words, for all planes together


def plan(
    request: Request,
    batch: int,
    heads: int,
    size: int,
    kernel: Kernel,
    costs: Costs,
    *,
    cells: float,
    to_beat: float,
) -> Plan | None:
    """Plans by clusters, unless the average plane, which sees `cells`, would cost `to_beat` or more."""
    samples, mask_heads, q_len, kv_len = request.geometry.shape()
    width = heads // mask_heads
    vector = width * max(size, 1)
    call = int(costs.gather_call / vector)
    least = 2 * call + cells * (1 + costs.gather_rows / min(q_len, costs.max_cluster_rows))
    if to_beat < costs.min_cluster_gain * least:
        return None
    # A record may be as large as its queries and keys in float32, so memory stays linear.
    capacity = _HEADER + max(vector * (q_len + kv_len) // 2, _MIN_RECORDS // (samples * mask_heads))
    records = torch.empty(samples, mask_heads, capacity, dtype=torch.int64, device=CPU)
    max_tokens = max(1, costs.max_gathered // vector)
    max_cells = max(1, costs.max_cells // (width if kernel is MATH else 1))
    limits = costs.gather_rows, costs.cluster, call, costs.max_cluster_rows
    ops.row_clusters(
        records, *native.program_args(request, START), q_len, kv_len, [*limits, max_tokens, max_cells]
    )
    plane_costs = records[..., 0].flatten().tolist()
    if min(plane_costs) < 0 or sum(plane_costs) >= to_beat * len(plane_costs):
        return None
    batches = [[_batches(record, max_tokens, max_cells) for record in of_sample] for of_sample in records]
    return [
        Partition(sample, head if mask_heads > 1 else None, [], own)
        for sample in range(batch)
        for head, own in enumerate(batches[sample % samples])
    ]


def _batches(record: Tensor, max_tokens: int, max_cells: int) -> list[Batch]:
    """Reads one record. A plan has many small batches, so each of their tensors takes a single view."""
    start = _HEADER + _BATCH_FIELDS * int(record[1])
    fields = record[_HEADER:start].view(-1, _BATCH_FIELDS).tolist()
    sizes = [
        (count * height, count * width // block, 0 if is_full else count * height * ceil_div(width, _WORD))
        for count, height, width, block, is_full, *_ in fields
    ]
    starts = list(itertools.accumulate(itertools.chain(*sizes), initial=0))
    words = record[start : start + starts[-1]].clone()  # the rest of the record is freed
    as_bytes, batches = words.view(torch.uint8), []
    for index, (count, height, width, block, is_full, *strides) in enumerate(fields):
        rows, keys, bits = starts[3 * index : 3 * index + 3]
        step = block * 8 * ceil_div(max(1, min(max_tokens, max_cells // height)), block * 8)
        row_bytes, blocks = 8 * ceil_div(width, _WORD), []
        for first in range(0, width, step):
            part = range(first, min(first + step, width))
            own = _tokens(words, keys, (count, width), part, block, strides[3:])
            if is_full:
                blocks.append(ClusterBlock(own, FULL))
            else:
                shape = count, height, ceil_div(len(part), 8)
                mask = as_bytes.as_strided(shape, (height * row_bytes, row_bytes, 1), 8 * bits + first // 8)
                blocks.append(ClusterBlock(own, PARTIAL, mask))
        batches.append(Batch(_tokens(words, rows, (count, height), range(height), 1, strides[:3]), blocks))
    return batches


def _tokens(
    words: Tensor, offset: int, shape: tuple[int, int], part: range, block: int, strides: list[int]
) -> Clusters:
    """That part of each cluster's tokens: as steps if a view can hold them, or else as listed at `offset`."""
    (count, length), (first, across, along) = shape, strides
    if along != 1 and not (along and block == 1):
        size, stride = (count, len(part) // block), (length // block, 1)
        return Listed(words.as_strided(size, stride, offset + part.start // block), block)
    start = first * block + part.start * along
    return Strided(
        range(start, start + count * across * block, across * block), range(0, len(part) * along, along)
    )
