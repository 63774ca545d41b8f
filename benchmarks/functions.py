"""pymask.flex against torch's create_block_mask. The splitting is inside every timed call."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import pymask as pm
from pymask._backends import native
from pymask._backends.binding import GeometryArgs, bind

from .attention import inputs
from .blocks import document_ids, tables
from .report import Report, duration, factor, size
from .timing import geometric_mean, in_fresh_process, peak_bytes, seconds


def _gym(report: Report, length: int, compiled: bool) -> list[float]:
    from .gym import gym_masks  # no other suite needs attention-gym

    heading = "compiled `create_block_mask`" if compiled else "`create_block_mask`"
    report.table(f"attention-gym at {length} tokens", "`pymask.flex`", heading, "Gain")
    rows = []
    for name, (function, q_len, kv_len) in gym_masks(length, report.device).items():
        arguments = function, None, None, q_len, kv_len, report.device
        mask = pm.from_mask_mod(function, batch_size=1, num_heads=1)
        assert bind(mask._formula, GeometryArgs(q_len, kv_len, 0, device=report.device)).backend is native, (
            f"{name} is opaque"
        )
        torch.compiler.reset()
        build = torch.compile(create_block_mask, dynamic=False) if compiled else create_block_mask
        ours, theirs = partial(pm.flex.create_block_mask, *arguments), partial(build, *arguments)
        try:
            expected = theirs()
        except torch._dynamo.exc.BackendCompilerFailed:
            report.row(name, duration(seconds(report.device, ours)[0]), "does not compile", "")
            continue
        assert all(map(torch.equal, tables(ours()), tables(expected))), name
        own, rival = seconds(report.device, ours, theirs, rounds=3)
        rows.append((own, rival))
        report.row(name, duration(own), duration(rival), factor(rival / own))
    means = map(geometric_mean, zip(*rows, strict=True))
    report.compare(f"attention-gym's functions, {length} tokens", heading, *means)
    return [rival / own for own, rival in rows]


def gym_long(report: Report) -> None:
    gains = _gym(report, 65536, compiled=True)
    report.goal(
        "attention-gym at 65536 against compiled torch, geometric mean", geometric_mean(gains), least=100
    )
    report.goal("attention-gym at 65536 against compiled torch, worst case", min(gains), least=10)


def gym_short(report: Report) -> None:
    report.goal(
        "attention-gym at 512 against torch, worst case", min(_gym(report, 512, compiled=False)), least=1
    )


def _unsplittable(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return (q * k) % 7 < 3


def unsplit_peak(device_name: str, is_ours: bool) -> float:
    build = partial(pm.flex.create_block_mask if is_ours else create_block_mask, _unsplittable, None, None)
    build(256, 256, device_name)
    return peak_bytes(torch.device(device_name), partial(build, 16384, 16384, device_name))


def unsplit(report: Report) -> None:
    arguments = _unsplittable, None, None, 16384, 16384, report.device
    builders = [partial(build, *arguments) for build in (pm.flex.create_block_mask, create_block_mask)]
    assert all(map(torch.equal, *(tables(build()) for build in builders)))
    times = seconds(report.device, *builders)
    peaks = [in_fresh_process(unsplit_peak, str(report.device), is_ours) for is_ours in (True, False)]
    report.table("`(q * k) % 7 < 3` at 16384 tokens", "`pymask.flex`", "`create_block_mask`")
    report.row("Time", *map(duration, times))
    report.row("Peak memory", *map(size, peaks))
    report.compare("A function that cannot be split, 16384 tokens", "`create_block_mask`", *times)
    report.compare("Its peak memory", "`create_block_mask`", *peaks, size)
    report.goal("A function that cannot be split, against torch", times[1] / times[0], least=1)
    report.goal("The same, torch's peak memory over pymask's", peaks[1] / peaks[0], least=10)


def spellings(report: Report) -> None:
    """Each spelling against the plain one of the same mask."""
    device, length = report.device, 8192
    ids = document_ids(length, device, mean=300)
    floats, unsigned, places = ids.float(), ids.to(torch.uint32), torch.arange(length, device=device).int()
    table, width = torch.rand(length, length, device=device) < 0.5, torch.tensor(256)
    scores, flipped = torch.randn(length, length, device=device), table.T.contiguous()
    positive = scores > 0

    def window(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q - k < 256)

    def in_place(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        q //= 64
        k //= 64
        return q == k

    def by_ids(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return ids[q] == ids[k]

    cases = {
        "a NumPy integer": (lambda b, h, q, k: (k <= q) & (q - k < np.int64(256)), window),
        "`512 / 2`": (lambda b, h, q, k: (k <= q) & (q - k < 512 / 2), window),
        "`math.inf`": (lambda b, h, q, k: (k <= q) & (q - k < math.inf), lambda b, h, q, k: k <= q),
        "a trailing `.bool()`": (lambda *indices: window(*indices).bool(), window),
        "`q //= 64`": (in_place, lambda b, h, q, k: q // 64 == k // 64),
        "float ids": (lambda b, h, q, k: floats[q] == floats[k], by_ids),
        "unsigned ids": (lambda b, h, q, k: unsigned[q] == unsigned[k], by_ids),
        "an int32 difference against a 0-dim int64": (
            lambda b, h, q, k: places[q] - places[k] < width,
            lambda b, h, q, k: places[q] - places[k] < 256,
        ),
        "`table[k, q]`": (lambda b, h, q, k: flipped[k, q], lambda b, h, q, k: table[q, k]),
        "one row of `table[q, k] > 0`": (
            lambda b, h, q, k: scores[q, k] > 0,
            lambda b, h, q, k: positive[q, k],
        ),
    }
    report.table(f"`to_dense` at {length} tokens", "As spelled", "Plain")
    ratios = []
    for name, functions in cases.items():
        rows = 1 if name.startswith("one row") else length
        work = [
            partial(pm.from_mask_mod(own).to_dense, rows, length, q_offset=0, device=device)
            for own in functions
        ]
        assert torch.equal(work[0](), work[1]()), name
        times = seconds(device, *work)
        report.row(name, *map(duration, times))
        ratios.append(times[0] / times[1])
    report.goal("A mask function's spelling, over the plain one, worst case", max(ratios), most=3)


def mask_mods(report: Report) -> None:
    """Both sides get the same block lists, so only the function differs."""
    device, length = report.device, 4096
    ids, tensors = document_ids(length, device, mean=300), inputs(device, length, length)
    starts = torch.searchsorted(ids, ids).int()
    valid = (torch.arange(length, device=device) >= 100).int()
    cases = {
        "causal": (pm.causal(), lambda b, h, q, k: k <= q),
        "window 256": (pm.sliding_window(256), lambda b, h, q, k: (k <= q) & (k > q - 256)),
        "the same with sinks": (
            pm.sliding_window(256, sinks=4),
            lambda b, h, q, k: (k <= q) & ((k > q - 256) | (k < 4)),
        ),
        "the same with padding": (
            pm.sliding_window(256) & pm.padding(valid),
            lambda b, h, q, k: (k <= q) & (k > q - 256) & (valid[k] != 0),
        ),
        "causal documents": (pm.causal() & pm.documents(ids), lambda b, h, q, k: (k <= q) & (k >= starts[q])),
    }
    report.table("Compiled flex at 4096 tokens", "pymask's `mask_mod`", "Written by hand")
    rows = []
    for name, (mask, by_hand) in cases.items():
        torch.compiler.reset()
        attend = torch.compile(flex_attention, dynamic=False)
        block_masks = (
            mask.to_block_mask(length, device=device),
            pm.flex.create_block_mask(by_hand, None, None, length, length, device),
        )
        work = [partial(attend, *tensors, block_mask=block_mask) for block_mask in block_masks]
        torch.testing.assert_close(work[0](), work[1]())
        times = seconds(device, *work, rounds=15)
        report.row(name, *map(duration, times))
        rows.append(times)
    means = map(geometric_mean, zip(*rows, strict=True))
    report.compare("Compiled flex under pymask's `mask_mod`", "a `mask_mod` written by hand", *means)
    ratios = [own / rival for own, rival in rows]
    report.goal(
        "Flex under pymask's `mask_mod`, time over a hand-written one's, worst case", max(ratios), most=1.05
    )
