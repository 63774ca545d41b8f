"""Ragged metadata, and sharing a sequence among ranks."""

import statistics
from functools import partial

import torch

import pymask as pm

from .report import Report, duration, factor, percent
from .timing import seconds


def pack(length: int, device: torch.device) -> pm.Mask:
    """Causal documents whose lengths are log-normal, with a median of 2048."""
    ends = (2048 * (1.5 * torch.randn(length // 512)).exp()).long().add(1).cumsum(0)
    return pm.causal() & pm.documents(
        cu_seqlens=torch.tensor([0, *ends[ends < length], length], device=device)
    )


def ragged_metadata(report: Report) -> None:
    device, lengths = report.device, (2**17, 10 * 2**17)
    masks = [pack(length, device) for length in lengths]
    report.table("Packed documents", "128k tokens", "1.3M tokens")
    for name, output in (
        ("`to_ragged`", pm.Mask.to_ragged),
        ("`to_ragged(max_sequences=1024)`", partial(pm.Mask.to_ragged, max_sequences=1024)),
        ("`to_slices`", pm.Mask.to_slices),
    ):
        times = seconds(device, *(partial(output, *each) for each in zip(masks, lengths, strict=True)))
        report.row(name, *map(duration, times))
        report.goal(f"{name}, 128k to 1.3M tokens: growth of time", times[1] / times[0])


def balanced(report: Report) -> None:
    """Work is seen cells. Zigzag gives each rank an early chunk and a late one."""
    device, length, ranks = report.device, 2**17, 8
    chunks = torch.arange(length, device=device).view(2 * ranks, -1)
    masks, plans = [pack(length, device) for _ in range(30)], {}
    plans["`balance`"] = [pm.balance(mask, length, ranks)[0] for mask in masks]
    plans["Zigzag"] = [torch.cat([chunks[:ranks], chunks[ranks:].flip(0)], 1)] * len(masks)
    report.table(
        "30 packs of 128k tokens, 8 ranks", "Busiest over mean", "In the worst pack", "Keys that a rank needs"
    )
    means = []
    for name, shares in plans.items():
        ratios, keys = [], []
        for mask, own in zip(masks, shares, strict=True):
            work = mask.count(length).flatten()[own].sum(1).double()
            ratios.append(float(work.max() / work.mean()))
            for rows in own:
                columns = mask.to_ragged(len(rows), length, q_indices=rows).columns
                keys.append(1 if columns is None else len(columns.unique()) / length)
        report.row(name, factor(statistics.mean(ratios)), factor(max(ratios)), percent(statistics.mean(keys)))
        means.append((statistics.mean(ratios), statistics.mean(keys)))
        if name == "`balance`":
            report.goal(
                "`balance`: the busiest rank over the mean, in the worst pack", max(ratios), most=1.02
            )
            report.goal("`balance`: the share of keys that a rank needs", statistics.mean(keys), most=0.6)
    work, keys = zip(*means, strict=True)
    report.compare("The busiest rank's work, over the mean", "zigzag", *work, factor)
    report.compare("The share of keys that a rank needs", "zigzag", *keys, percent)
    (time,) = seconds(device, lambda: [pm.balance(mask, length, ranks) for mask in masks])
    report.goal("`balance`: its time over 10 ms", time / len(masks) / 0.01, most=1)


SUITES = (ragged_metadata, balanced)
