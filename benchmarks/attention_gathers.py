"""pymask.attention on masks whose keys lie scattered, against the gather or reshape of an expert."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pymask as pm

from .attention import assert_close, inputs, with_backward
from .report import Report, duration, size
from .timing import Work, in_fresh_process, peak_bytes, seconds

sdpa = F.scaled_dot_product_attention
PAGE = 16


class Case(NamedTuple):
    name: str
    tensors: list[Tensor]
    own: Work
    rivals: list[Work]  # the fastest counts. Each has its indices and masks ready


def additive(seen: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(seen.shape).masked_fill(~seen, -math.inf)


def paged(device: torch.device, prefills: int, grad: bool) -> Case:
    """128 sequences of 64 to 512 tokens, in shuffled pages. The first few have 64 new tokens each."""
    lengths = torch.randint(64, 513, (128,)).tolist()
    new = [64] * prefills + [1] * (128 - prefills)
    counts = [-(-length // PAGE) for length in lengths]
    pages = torch.randperm(sum(counts), device=device).split(counts)
    slots = [(own[:, None] * PAGE + torch.arange(PAGE, device=device)).flatten() for own in pages]
    slots = [own[:length] for own, length in zip(slots, lengths, strict=True)]
    ends = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    kv_indices = torch.full((sum(counts) * PAGE,), -1, device=device)
    kv_indices[torch.cat(slots)] = torch.arange(sum(lengths), device=device)
    q_indices = torch.cat(
        [end + torch.arange(-n, 0, device=device) for end, n in zip(ends[1:], new, strict=True)]
    )
    query, key, value = tensors = inputs(device, sum(new), len(kv_indices), grad=grad)
    biases = [
        additive(torch.ones(n, length, dtype=torch.bool, device=device).tril(length - n), query)
        if n > 1
        else None
        for n, length in zip(new, lengths, strict=True)
    ]
    table = torch.nn.utils.rnn.pad_sequence(slots[prefills:], batch_first=True, padding_value=-1)
    padding, table = additive(table >= 0, query)[:, None, None], table.clamp(min=0)

    def one_by_one(count: int) -> list[Tensor]:
        return [
            sdpa(rows, key.index_select(2, own), value.index_select(2, own), bias)
            for rows, own, bias in zip(query.split(new, 2)[:count], slots, biases, strict=False)
        ]

    def decodes_together() -> Tensor:
        keys, values = (each[0][:, table].transpose(0, 1) for each in (key, value))
        decoded = sdpa(query[:, :, 64 * prefills :].transpose(0, 2), keys, values, padding)
        return torch.cat([*one_by_one(prefills), decoded.transpose(0, 2)], 2)

    mask = pm.causal() & pm.documents(cu_seqlens=ends)
    return Case(
        f"{128 - prefills} paged decodes" + f" and {prefills} prefills" * bool(prefills),
        tensors,
        partial(pm.attention, *tensors, mask, q_indices=q_indices, kv_indices=kv_indices),
        [decodes_together, *[lambda: torch.cat(one_by_one(128), 2)] * (not grad)],
    )


def dilated(device: torch.device, grad: bool) -> Case:
    tensors = inputs(device, 4096, 4096, grad=grad)

    def reshaped() -> Tensor:
        by_place = (each.view(8, 16, 256, 64).transpose(1, 2) for each in tensors)
        return sdpa(*by_place).transpose(1, 2).reshape(1, 8, 4096, 64)

    return Case(
        "`dilated(256)`, 4096 tokens", tensors, partial(pm.attention, *tensors, pm.dilated(256)), [reshaped]
    )


def top_blocks(device: torch.device, grad: bool) -> Case:
    query, key, value = tensors = inputs(device, 4096, 4096, grad=grad)
    chosen = torch.rand(1, 8, 256, 256, device=device).topk(16).indices
    flat = (chosen[0] + torch.arange(8, device=device)[:, None, None] * 256).flatten()

    def gathered(parts: int) -> Tensor:
        outputs = [
            sdpa(
                rows,
                *(each.view(-1, 16, 64).index_select(0, own).view(-1, 1, 256, 64) for each in (key, value)),
            )
            for rows, own in zip(query.view(-1, 1, 16, 64).chunk(parts), flat.chunk(parts), strict=True)
        ]
        return torch.cat(outputs).view(query.shape)

    return Case(
        "The top 16 of 256 blocks of 16, for each head",
        tensors,
        partial(pm.attention, *tensors, pm.selected(chosen, block_size=16)),
        [partial(gathered, parts) for parts in (1, 8, 32)],
    )


def neighborhood(device: torch.device, shape: tuple[int, ...], window: tuple[int, ...], grad: bool) -> Case:
    length, mask = math.prod(shape), pm.neighborhood(shape, window)
    query, key, value = tensors = inputs(device, length, length, grad=grad)
    dense = mask.to_dense(length, device=device)[0, 0]

    def with_halo(tile: tuple[int, ...], parts: int) -> Work:
        """Cuts the grid into boxes, and gives each the box of keys around it."""
        rows = keys = torch.zeros(1, 1, dtype=torch.int64, device=device)
        for n, w, t in zip(shape, window, tile, strict=True):
            first, wide = torch.arange(0, n, t, device=device)[:, None], min(n, t + w - 1)
            along = (
                first + torch.arange(t, device=device),
                (first - w // 2).clamp(0, n - wide) + torch.arange(wide, device=device),
            )
            rows, keys = (
                (outer[:, None, :, None] * n + inner[None, :, None, :]).flatten(2).flatten(0, 1)
                for outer, inner in zip((rows, keys), along, strict=True)
            )
        bias, back = additive(dense[rows[:, :, None], keys[:, None]], query)[None], rows.flatten().argsort()

        def attend(rows: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
            boxes = (
                each[0].index_select(1, own.flatten()).unflatten(1, own.shape)
                for each, own in ((query, rows), (key, keys), (value, keys))
            )
            return sdpa(*boxes, bias).flatten(1, 2)

        def run() -> Tensor:
            outputs = map(attend, rows.chunk(parts), keys.chunk(parts), bias.chunk(parts, 1))
            return torch.cat(list(outputs), 1).index_select(1, back)[None]

        return run

    tiles = [(4, 8), (8, 8)] if len(shape) == 2 else [(1, 4, 8), (2, 4, 4), (2, 8, 8)]
    # Gathering in parts keeps the keys in the cache, but gives autograd a whole gradient for each.
    rivals = [with_halo(tile, parts) for tile in tiles for parts in (1, 4 if grad else length // 256)]
    name = f"A {' x '.join(map(str, window))} neighbourhood on {' x '.join(map(str, shape))}"
    return Case(name, tensors, partial(pm.attention, *tensors, mask), rivals)


def cases(device: torch.device, grad: bool) -> Iterator[Case]:
    yield paged(device, 0, grad)
    yield paged(device, 8, grad)
    yield dilated(device, grad)
    yield top_blocks(device, grad)
    yield neighborhood(device, (64, 64), (7, 7), grad)
    yield neighborhood(device, (8, 32, 32), (3, 7, 7), grad)


def gathers(report: Report) -> None:
    device = report.device
    report.table("8 heads of 64", "pymask", "By hand")
    for name, _, own, rivals in cases(device, grad=False):
        for rival in rivals:
            assert_close(own(), rival())
        time, *by_hand = seconds(device, own, *rivals, rounds=15)
        report.row(name, duration(time), duration(min(by_hand)))
        report.compare(name, "a gather or reshape by hand", time, min(by_hand))
        report.goal(f"{name}, over the same by hand", time / min(by_hand), most=1.5)


def gathers_with_backward(report: Report) -> None:
    device = report.device
    report.table("8 heads of 64, forward and backward", "pymask", "By hand")
    for name, tensors, own, rivals in cases(device, grad=True):
        work = [with_backward(forward, tensors) for forward in (own, *rivals)]
        assert_close(work[0](), work[1]())
        time, *by_hand = seconds(device, *work, rounds=3)
        report.row(name, duration(time), duration(min(by_hand)))
        report.compare(f"{name}, with backward", "a gather or reshape by hand", time, min(by_hand))
        report.goal(f"{name}, with backward, over the same by hand", time / min(by_hand))


def on_a_grid(device: torch.device, side: int) -> Work:
    tensors = inputs(device, 256 * side, 256 * side, grad=True, heads=2)
    return with_backward(partial(pm.attention, *tensors, pm.neighborhood((side, 256), 7)), tensors)


def on_a_grid_peak(device_name: str, side: int) -> float:
    device = torch.device(device_name)
    on_a_grid(device, 8)()
    return peak_bytes(device, on_a_grid(device, side))


def gathers_growth(report: Report) -> None:
    device, sides = report.device, (64, 640)
    report.table("Forward and backward, 2 heads", "16k tokens", "160k tokens", "Peak at 16k", "Peak at 160k")
    times = seconds(device, *(on_a_grid(device, side) for side in sides), rounds=2)
    peaks = [in_fresh_process(on_a_grid_peak, str(device), side) for side in sides]
    report.row("A 7 x 7 neighbourhood", *map(duration, times), *map(size, peaks))
    report.goal("A neighbourhood, 16k to 160k tokens: growth of time", times[1] / times[0])
    report.goal("A neighbourhood, 16k to 160k tokens: growth of peak memory", peaks[1] / peaks[0], most=12)


SUITES = (gathers, gathers_with_backward, gathers_growth)
