"""Each pattern beside the mask_mod that an expert would write for it, with int32 tables that are ready."""

import functools
from typing import NamedTuple

import torch

import pymask as pm

BATCH, HEADS, LENGTH = 2, 2, 512


class FlexCase(NamedTuple):
    mask: pm.Mask
    by_hand: object


@functools.cache
def flex_cases(device):
    generator = torch.Generator().manual_seed(0)

    def random(high, *shape):
        return torch.randint(high, shape, generator=generator).to(device)

    places = torch.arange(LENGTH, device=device)
    lengths = torch.tensor([[100, 300, 112], [200, 12, 300]], device=device)
    ends = lengths.cumsum(1)
    ids = (places[:, None] >= ends[:, None]).sum(2)
    start = (ends - lengths).gather(1, ids).int()
    positions, flattened = places - start, torch.cat([ends[0, :1] * 0, ends[0], ends[1] + LENGTH])
    valid, limits = (places >= lengths[:, :1]).int(), lengths[:, 1].int()
    ids32, images = ids.int(), torch.where(places % 200 < 64, places // 200, -1).int()
    parents, chunks = places // 2 - 1, positions.int() // 50
    table, blocks = random(2, BATCH, LENGTH, LENGTH).bool(), random(2, BATCH, 8, 8).bool()
    low, top = random(LENGTH, BATCH, LENGTH, 12).int(), random(LENGTH // 8, BATCH, LENGTH, 12).int()
    high = low + 20

    def as_table(mask, columns=1):
        """Where no formula is short, one looks the cell up."""
        seen = mask.to_dense(LENGTH, device=device, batch_size=BATCH)[:, 0, :, ::columns].contiguous()
        return FlexCase(mask, lambda b, h, q, k: seen[b, q, k // columns])

    def since_start(b, h, q, k):
        return (k <= q) & (k >= start[b, q])

    def near(x, y, length, size):
        return ((x.clamp(size // 2, length - 1 - size // 2) - y).abs()) <= size // 2

    def any_range(count):
        def function(b, h, q, k):
            seen = [(low[b, q, item] <= k) & (k < high[b, q, item]) for item in range(count)]
            return functools.reduce(torch.logical_or, seen)

        return FlexCase(pm.key_ranges(low[..., :count], high[..., :count]), function)

    def splittable(b, h, q, k):
        return ((q // 64 - k // 64).abs() <= 1) & (valid[b, k] != 0)

    def unsplittable(b, h, q, k):
        return (q.long() * k % 7 < 3) & (k <= q)  # the product would overflow int32 from 46341 tokens

    causal, packed = pm.causal(), pm.causal() & pm.documents(position_ids=positions)
    cases = {
        "full": (pm.full(), lambda b, h, q, k: k >= 0),
        "causal": (causal, lambda b, h, q, k: k <= q),
        "sliding_window": (
            pm.sliding_window(90, sinks=4),
            lambda b, h, q, k: (k <= q) & ((k > q - 90) | (k < 4)),
        ),
        "window": (pm.window(left=90, right=9), lambda b, h, q, k: (k >= q - 90) & (k <= q + 9)),
        "valid": (causal & pm.padding(valid.long()), lambda b, h, q, k: (k <= q) & (valid[b, k] != 0)),
        "lengths": (pm.padding(lengths=lengths[:, 1]), lambda b, h, q, k: k < limits[b]),
        "ids": (causal & pm.documents(ids), lambda b, h, q, k: (k <= q) & (ids32[b, q] == ids32[b, k])),
        "position_ids": (packed, since_start),
        "cu_seqlens": (
            pm.sliding_window(90) & pm.documents(cu_seqlens=flattened[:4]),
            lambda b, h, q, k: since_start(0, h, q, k) & (k > q - 90),
        ),
        "seq_len": (causal & pm.documents(cu_seqlens=flattened, seq_len=LENGTH), since_start),
        "document_lengths": (pm.documents(lengths=lengths), lambda b, h, q, k: ids32[b, q] == ids32[b, k]),
        "query_ids": (pm.documents(ids, query_ids=ids[0]), lambda b, h, q, k: ids32[0, q] == ids32[b, k]),
        "groups": (
            causal | pm.groups(images.long()),
            lambda b, h, q, k: (k <= q) | (images[q] == images[k]) & (images[q] >= 0),
        ),
        "global_tokens": (
            pm.window(left=9, right=9) | pm.global_tokens(valid),
            lambda b, h, q, k: (k >= q - 9) & (k <= q + 9) | (valid[b, q] != 0) | (valid[b, k] != 0),
        ),
        "chunked": (causal & pm.chunked(100), lambda b, h, q, k: (k <= q) & (q // 100 == k // 100)),
        "block_causal": (pm.block_causal(100), lambda b, h, q, k: k // 100 <= q // 100),
        "prefix": (causal | pm.prefix(lengths[:, 1]), lambda b, h, q, k: (k <= q) | (k < limits[b])),
        "dilated": (causal & pm.dilated(3), lambda b, h, q, k: (k <= q) & ((q - k) % 3 == 0)),
        "tree": as_table(pm.tree(parents)),
        "neighborhood": (
            pm.neighborhood((16, 32), 5),
            lambda b, h, q, k: near(q // 32, k // 32, 16, 5) & near(q % 32, k % 32, 32, 5),
        ),
        "key_ranges": any_range(2),
        "many key_ranges": as_table(pm.key_ranges(low, high)),
        "selected": as_table(pm.selected(top[..., :4], block_size=(1, 8)), columns=8),
        "many selected": as_table(pm.selected(top, block_size=(1, 8)), columns=8),
        "from_dense": (pm.from_dense(table), lambda b, h, q, k: table[b, q, k]),
        "from_dense in blocks": (
            pm.from_dense(blocks, block_size=64),
            lambda b, h, q, k: blocks[b, q // 64, k // 64],
        ),
        "query_padding": (causal & pm.query_padding(valid), lambda b, h, q, k: (k <= q) & (valid[b, q] != 0)),
        "per_head": (
            pm.per_head([causal, pm.sliding_window(90)]),
            lambda b, h, q, k: (k <= q) & ((h == 0) | (k > q - 90)),
        ),
        "at": (
            causal & pm.chunked(50).at(positions),
            lambda b, h, q, k: (k <= q) & (chunks[b, q] == chunks[b, k]),
        ),
        "mask_mod": (pm.from_mask_mod(splittable, batch_size=BATCH), splittable),
        "opaque": (pm.from_mask_mod(unsplittable), unsplittable),
    }
    return {name: FlexCase(*case) for name, case in cases.items()}
