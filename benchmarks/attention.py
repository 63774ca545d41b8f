"""pymask.attention against SDPA with a dense mask, and against compiled FlexAttention."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

import pymask as pm

from .blocks import document_ids
from .report import Report, duration, size
from .timing import Work, in_fresh_process, peak_bytes, seconds


def inputs(
    device: torch.device, q_len: int, kv_len: int, batch: int = 1, grad: bool = False, heads: int = 8
) -> list[Tensor]:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    return [
        torch.randn(batch, heads, n, 64, device=device, dtype=dtype, requires_grad=grad)
        for n in (q_len, kv_len, kv_len)
    ]


def assert_close(actual: Tensor, expected: Tensor) -> None:
    tolerance = 1e-4 if (actual[0] if isinstance(actual, tuple) else actual).is_cpu else 3e-2
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def with_backward(forward: Work, tensors: list[Tensor]) -> Work:
    return lambda: torch.autograd.grad(forward().sum(), tensors)


def sparse(report: Report) -> None:
    """SDPA gets a float mask, which it need not convert, and flex a `mask_mod` written by hand."""
    device = report.device
    ids = document_ids(8192, device, mean=520)[:: report.shrink].contiguous()
    valid = (torch.arange(len(ids) - 1, device=device) >= 100).int()
    starts, lengths = torch.searchsorted(ids, ids).int(), ids.bincount().tolist()
    assert len(lengths) == 16

    def in_window(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (k > q - 512) & (valid[k] != 0)

    def in_document(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (k >= starts[q])

    def by_document(*tensors: Tensor) -> Tensor:
        parts = zip(*(tensor.split(lengths, 2) for tensor in tensors), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*part, is_causal=True) for part in parts], 2)

    window, packed = pm.sliding_window(512) & pm.padding(valid), pm.causal() & pm.documents(ids)
    targets = {"SDPA": 7, "flex": 1, "`is_causal` on each document": 1 / 1.1}
    report.table("8 heads of 64", "pymask", *targets)
    for name, mask, function, length in (
        ("8191 tokens, window 512, left padding", window, in_window, len(valid)),
        ("That window, forward and backward", window, None, len(valid)),
        ("8192 tokens in 16 causal documents", packed, in_document, len(ids)),
    ):
        tensors = inputs(device, length, length, grad=function is None)
        work = [
            partial(pm.attention, *tensors, mask),
            partial(F.scaled_dot_product_attention, *tensors, **mask.to_sdpa(length, dtype=tensors[0].dtype)),
        ]
        if function is not None:
            blocks = pm.flex.create_block_mask(function, None, None, length, length, device)
            work.append(partial(torch.compile(flex_attention, dynamic=False), *tensors, block_mask=blocks))
        if mask is packed:
            work.append(partial(by_document, *tensors))
        for rival in work[1:]:
            # The first rows may see no key, where GPU backends differ.
            assert_close(work[0]()[:, :, 100:], rival()[:, :, 100:])
        if function is None:
            work = [with_backward(forward, tensors) for forward in work]
        times = seconds(device, *work, rounds=15 if function else 3)
        report.row(name, *map(duration, times), *[""] * (4 - len(times)))
        for (rival_name, target), time in zip(targets.items(), times[1:], strict=False):
            report.compare(name, rival_name, times[0], time)
            report.goal(f"{name}, against {rival_name}", time / times[0], least=target if function else 4)


def overhead(report: Report) -> None:
    device = report.device
    report.table("Little to skip", "pymask", "`to_sdpa` and SDPA")
    worst = 0.0
    for name, pattern, batch, q_len, kv_len in (
        ("16 tokens, causal", pm.causal(), 2, 16, 16),
        ("128 tokens, window 64", pm.sliding_window(64), 4, 128, 128),
        ("384 tokens, nearly full", pm.window(left=370, right=370), 1, 384, 384),
        ("2048 tokens, nearly full", pm.window(left=2000, right=2000), 2, 2048, 2048),
        ("2048 tokens, every other key", pm.dilated(2), 1, 2048, 2048),
        ("Decode, 1 x 128 keys", pm.causal(), 1, 1, 128),
        ("Decode, 8 x 2047 keys", pm.causal(), 8, 1, 2047),
        ("Decode, 8 x 8191 keys", pm.causal(), 8, 1, 8191),
    ):
        valid = torch.ones(batch, kv_len, dtype=torch.int64, device=device)
        valid[0, :3] = 0
        mask, tensors = pattern & pm.padding(valid), inputs(device, q_len, kv_len, batch)

        def plain(mask: pm.Mask = mask, tensors: list[Tensor] = tensors) -> Tensor:
            return F.scaled_dot_product_attention(
                *tensors, **mask.to_sdpa(tensors[0].shape[2], tensors[1].shape[2], dtype=tensors[0].dtype)
            )

        own, rival = seconds(device, partial(pm.attention, *tensors, mask), plain, rounds=15)
        report.row(name, duration(own), duration(rival))
        report.compare(name, "`to_sdpa` and SDPA", own, rival)
        worst = max(worst, own / max(1.1 * rival, rival + 50e-6))
    report.goal("Little to skip: worst time over the allowance of 10% or 50 µs", worst, most=1)


def windowed(device: torch.device, length: int, grad: bool) -> Work:
    tensors = inputs(device, length, length, grad=grad)
    forward = partial(pm.attention, *tensors, pm.sliding_window(512))
    return with_backward(forward, tensors) if grad else forward


def windowed_peak(device_name: str, length: int, grad: bool) -> float:
    device = torch.device(device_name)
    windowed(device, 1024, grad)()
    return peak_bytes(device, windowed(device, length, grad))


def scaling(report: Report) -> None:
    device, lengths = report.device, (8192, 81920)
    report.table("Window 512", "8k tokens", "80k tokens", "Peak at 8k", "Peak at 80k")
    for name, grad in (("forward", False), ("forward and backward", True)):
        times = seconds(device, *(windowed(device, length, grad) for length in lengths), rounds=3)
        peaks = [in_fresh_process(windowed_peak, str(device), length, grad) for length in lengths]
        report.row(name, *map(duration, times), *map(size, peaks))
        report.goal(f"8k to 80k tokens, {name}: growth of time", times[1] / times[0], most=12)
        report.goal(f"8k to 80k tokens, {name}: growth of peak memory", peaks[1] / peaks[0], most=12)
