"""Grids, tables, trees and unsorted ids: against a fill, against smaller sizes and against easier data."""

from collections.abc import Callable
from functools import partial

import torch

import pymask as pm

from .blocks import document_ids
from .dense import DTYPES
from .report import Report, duration, factor, size
from .timing import Work, geometric_mean, in_fresh_process, peak_bytes, replayed, seconds


def dense_shapes(report: Report) -> None:
    device, batch, length = report.device, 4, 4096
    places, samples = torch.arange(length, device=device), torch.arange(batch, device=device)[:, None]
    ids, blocks = places // (500 + 111 * samples), length // 64
    top = torch.randint(blocks, (batch, blocks, 8), device=device)
    table = torch.rand(batch, blocks, blocks, device=device) < 0.2
    cells = torch.rand(length, length, device=device) < 0.5
    lengths, starts = torch.randint(300, 700, (batch, 8), device=device), ids * 500
    boundaries, parents = torch.arange(0, batch * length + 1, 512, device=device), places[:256] // 2 - 1
    cases: dict[str, Callable[[], pm.Mask]] = {
        "2-D neighbourhood": lambda: pm.neighborhood((64, 64), 7),
        "3-D neighbourhood": lambda: pm.neighborhood((4, 32, 32), (3, 7, 7)),
        "`key_ranges`": lambda: pm.key_ranges(starts, starts + 700),
        "`selected`, blocks of 64": lambda: pm.selected(top, block_size=64),
        "`from_dense`, blocks of 64": lambda: pm.from_dense(table, block_size=64),
        "`from_dense`, random cells": lambda: pm.from_dense(cells),
        "`query_padding`": lambda: pm.causal() & pm.query_padding(ids < 4),
        "`query_ids`": lambda: pm.documents(ids, query_ids=ids.flip(0)),
        "`lengths`": lambda: pm.documents(lengths=lengths),
        "`seq_len`": lambda: pm.documents(cu_seqlens=boundaries, seq_len=length),
        "`tree` with starts": lambda: pm.tree(parents, start=3000 + 100 * samples[:, 0]),
        "`from_mask_mod`": lambda: pm.from_mask_mod(
            lambda b, h, q, k: (k <= q) & (ids[b, q] == ids[b, k]), batch_size=batch
        ),
    }
    report.table("4 x 4096 x 4096, warm `out=`, time over `fill_`", *(str(dtype)[6:] for dtype in DTYPES))
    outs, ratios = [torch.zeros(batch, 1, length, length, dtype=dtype, device=device) for dtype in DTYPES], []
    for name, describe in cases.items():
        for out in outs:
            work = (
                lambda describe=describe, out=out: describe().to_dense(length, out=out),
                partial(out.fill_, 1),
            )
            own, fill = seconds(device, *(replayed(device, one) for one in work))
            ratios.append(own / fill)
        report.row(name, *map(factor, ratios[-len(outs) :]))
    report.goal(
        "Grids, tables and ranges, time over `fill_`, geometric mean", geometric_mean(ratios), most=1.5
    )


def _sparse(name: str, length: int, device: torch.device) -> Work:
    if name == "3-D neighbourhood":
        return lambda: pm.neighborhood((length // 4096, 64, 64), (5, 9, 9)).to_block_mask(
            length, device=device
        )
    top = torch.randint(length // 128, (1, length // 128, 16), device=device)
    return lambda: pm.selected(top, block_size=128).to_block_mask(length)


def sparse_peak(name: str, length: int, device_name: str) -> float:
    device = torch.device(device_name)
    _sparse(name, 2**15, device)()
    kept = []
    return peak_bytes(device, lambda: kept.append(_sparse(name, length, device)()))


def growth(report: Report) -> None:
    """At 512k tokens the tables are too large for malloc to reuse, so page faults join in."""
    lengths, names = (2**15, 2**17, 2**19), ("32k", "128k", "512k")
    report.table(
        "To a BlockMask", *(f"{name} tokens" for name in names), *(f"Peak at {name}" for name in names[1:])
    )
    for name in ("3-D neighbourhood", "top-16 blocks"):
        times = seconds(report.device, *(_sparse(name, length, report.device) for length in lengths))
        peaks = [in_fresh_process(sparse_peak, name, length, str(report.device)) for length in lengths[1:]]
        report.row(name, *map(duration, times), *map(size, peaks))
        report.goal(f"32k to 128k tokens, {name}: growth of time", times[1] / times[0], most=16)
        report.goal(f"128k to 512k tokens, {name}: growth of time", times[2] / times[1])
        report.goal(f"128k to 512k tokens, {name}: growth of peak memory", peaks[1] / peaks[0], most=16)


def cliffs(report: Report) -> None:
    device, length, nodes = report.device, 2**18, 100_000
    hashes, chain = torch.randint(2**62, (length,), device=device), torch.arange(nodes, device=device) - 1
    random_tree = (torch.rand(nodes, device=device) * (chain + 1)).long().clamp(max=chain)
    report.table("To a BlockMask", "Awkward", "Easy")
    cases = [
        (
            f"256k tokens in documents of about {mean}: hashes over sorted ids",
            length,
            [pm.causal() & pm.documents(given) for given in (hashes[ids], ids)],
        )
        for mean in (1500, 50)
        for ids in [document_ids(length, device, mean)]
    ]
    cases.append(("100k nodes: a random tree over a chain", nodes, [pm.tree(random_tree), pm.tree(chain)]))
    for name, tokens, masks in cases:
        awkward, easy = seconds(device, *(partial(mask.to_block_mask, tokens) for mask in masks))
        report.row(name, duration(awkward), duration(easy))
        report.goal(name, awkward / easy, most=3)
