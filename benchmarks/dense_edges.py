"""Masks just beside the usual ones: new memory, short rows, many heads, long lists and thinned rows."""

import statistics
import time
from functools import partial

import torch
from torch import Tensor

import pymask as pm

from .dense import left_padding, ours
from .report import Report, duration, factor
from .timing import seconds

PAUSE = 2.5  # seconds, after which some virtual machines have given free memory to their host


def new_memory(report: Report) -> None:
    valid = left_padding(8, 2048, report.device)
    out = ours(valid, 2048, None, dtype=torch.bfloat16)

    def after_pause(**options: object) -> float:
        time.sleep(PAUSE)
        began = time.perf_counter()
        ours(valid, 2048, None, dtype=torch.bfloat16, **options)
        return time.perf_counter() - began

    turns = [(after_pause(), after_pause(out=out)) for _ in range(4)]
    new, warm = (statistics.median(times) for times in zip(*turns[1:], strict=True))
    report.table("64 MiB, after a pause", "The first new mask", "Later ones", "Warm `out=`")
    report.row("padded causal", *map(duration, (turns[0][0], new, warm)))
    report.goal("A new 64 MiB mask after a pause, time over a warm `out=`", new / warm, most=1.5)


def short_rows(report: Report) -> None:
    device, batch, ratios = report.device, 20_000, []
    report.table("20,000 x K x K, bool", "Mask", "pymask", "Broadcasting")
    for length in (4, 8, 16, 33, 64):
        valid = torch.arange(length, device=device) < torch.randint(length + 1, (batch, 1), device=device)
        ids = torch.randint(2, (batch, length), device=device).cumsum(1)
        causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
        for name, mask, by_hand in (
            ("padded causal", pm.causal() & pm.padding(valid), partial(_padded, causal, valid)),
            ("causal documents", pm.causal() & pm.documents(ids), partial(_packed, causal, ids)),
        ):
            assert torch.equal(mask.to_dense(length), by_hand())
            own, rival = seconds(device, partial(mask.to_dense, length), by_hand)
            report.row(length, name, duration(own), duration(rival))
            ratios.append(own / rival)
            if length == 4 and name == "causal documents":
                report.compare("20,000 packed samples of 4 tokens", "broadcasting", own, rival)
    report.goal("Short rows, time over broadcasting, worst case", max(ratios), most=1)


def _padded(causal: Tensor, valid: Tensor) -> Tensor:
    return causal & valid[:, None, None, :]


def _packed(causal: Tensor, ids: Tensor) -> Tensor:
    return (ids[:, None, :, None] == ids[:, None, None, :]).logical_and_(causal)


def many_heads(report: Report) -> None:
    device, length, ratios = report.device, 4096, []
    sizes = torch.arange(1, 129, device=device) * 24

    def describe(heads: int) -> pm.Mask:
        return pm.per_head([pm.sliding_window(24 * (head + 1)) for head in range(heads)])

    report.table("B x 128 x 1 x 4096, a window for each head", "pymask", "Plain torch")
    windows, firsts, keys = describe(128), length - sizes[:, None, None], torch.arange(length, device=device)
    for batch in (1, 8):
        valid = left_padding(batch, length, device)
        builders = (
            lambda valid=valid: (windows & pm.padding(valid)).to_dense(1, length),
            lambda valid=valid: (keys >= firsts) & valid.bool()[:, None, None, :],
        )
        assert torch.equal(builders[0](), builders[1]())
        own, rival = seconds(device, *builders)
        report.row(batch, duration(own), duration(rival))
        report.compare(
            f"A decode step, {batch} x 4096 keys, a window for each of 128 heads", "plain torch", own, rival
        )
        ratios.append(own / rival)
    report.goal("A decode step with 128 distinct heads, time over plain torch", max(ratios), most=2)
    few, many = seconds(device, partial(describe, 128), partial(describe, 1280))
    report.goal("Building `per_head`, 128 to 1280 heads: growth of time", many / few, most=15)


def long_lists(report: Report) -> None:
    device, ratios = report.device, []
    report.table("`selected`, tokens", "Indices in a row", "BlockMask", "Dense")
    for length in (4096, 8192):
        for count in (256, 2048):
            mask = pm.causal() & pm.selected(torch.randint(length, (1, length, count), device=device))
            blocks, dense = seconds(
                device, partial(mask.to_block_mask, length), partial(mask.to_dense, length)
            )
            report.row(length, count, duration(blocks), duration(dense))
            ratios.append(blocks / dense)
    report.goal("`selected`, its BlockMask over its dense mask, worst case", max(ratios), most=1.5)


def counts(report: Report) -> None:
    device, lengths, growths = report.device, (20_000, 200_000), []

    def holes(length: int) -> pm.Mask:
        return pm.padding(torch.rand(length, device=device) < 0.9)

    report.table("`count`, causal", "20k tokens", "200k tokens", "Growth")
    for name, describe in (
        ("`dilated(3)`", lambda length: pm.dilated(3)),
        ("padding with holes", holes),
        (
            "a window or `dilated(64)`, with holes",
            lambda n: (pm.sliding_window(64) | pm.dilated(64)) & holes(n),
        ),
    ):
        short, long = seconds(
            device, *(partial((pm.causal() & describe(n)).count, n, device=device) for n in lengths)
        )
        report.row(name, duration(short), duration(long), factor(long / short))
        growths.append(long / short)
    report.goal("`count` at ten times the length, worst case", max(growths), most=15)


SUITES = (new_memory, short_rows, many_heads, long_lists, counts)
