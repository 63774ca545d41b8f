"""SDPA under a lazy mask, alone and inside a video model."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pymask as pm

from .attention import assert_close, inputs
from .blocks import document_ids
from .report import Report, duration, size
from .timing import Work, in_fresh_process, peak_bytes, seconds

GRID = 16, 32, 32


def lazy_sdpa(report: Report) -> None:
    """The lazy mask is made inside the timed call, as a model's first layer has it, and then outside."""
    device = report.device
    valid = torch.arange(8192, device=device) >= 100
    report.table("8 heads of 64", "SDPA, with `to_lazy`", "SDPA, a later layer", "`pm.attention`")
    for name, mask, rows in (
        ("8192 tokens, window 512, left padding", pm.sliding_window(512) & pm.padding(valid), 8192),
        (
            "8192 tokens in 16 causal documents",
            pm.causal() & pm.documents(document_ids(8192, device, mean=520)),
            8192,
        ),
        ("A padded decode step, 8192 keys", pm.causal() & pm.padding(valid), 1),
    ):
        tensors = inputs(device, rows, 8192)

        def first(mask: pm.Mask = mask, rows: int = rows, tensors: list[Tensor] = tensors) -> Tensor:
            return F.scaled_dot_product_attention(*tensors, mask.to_lazy(rows, 8192))

        later = partial(F.scaled_dot_product_attention, *tensors, mask.to_lazy(rows, 8192))
        assert_close(first(), pm.attention(*tensors, mask))
        times = seconds(device, first, later, partial(pm.attention, *tensors, mask), rounds=15)
        report.row(name, *map(duration, times))
        report.compare(
            f"SDPA on a lazy mask: {name[0].lower()}{name[1:]}", "`pm.attention`", times[0], times[2]
        )
        if rows > 1:
            report.goal(f"{name}: SDPA with `to_lazy`, over `pm.attention`", times[0] / times[2], most=1.05)
        report.goal(f"{name}: a later layer, over `pm.attention`", times[1] / times[2], most=1.05)


def _wan(form: str, device: torch.device, grid: tuple[int, int, int] = GRID) -> Work:
    """Two blocks with 4 heads of 64. The dense mask is ready, and of the dtype that SDPA need not convert."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 512}
    model = WanTransformer3DModel(num_attention_heads=4, attention_head_dim=64, num_layers=2, **sizes).to(
        device
    )
    video, text = (
        torch.randn(1, 4, grid[0], 2 * grid[1], 2 * grid[2], device=device),
        torch.randn(1, 16, 32, device=device),
    )
    mask, length, held = pm.neighborhood(grid, (3, 7, 7)), grid[0] * grid[1] * grid[2], {}
    for block in model.blocks:
        block.attn1.register_forward_pre_hook(lambda _, given: (*given[:2], held["mask"], *given[3:]))

    @torch.no_grad()
    def forward() -> Tensor:
        if form == "lazy":
            held["mask"] = mask.to_lazy(length, device=device)
        elif form == "none":
            held["mask"] = None
        elif not held:
            held["mask"] = mask.to_dense(length, device=device, dtype=getattr(torch, form))
        return model(video, torch.tensor([500], device=device), text).sample

    return forward


def wan_peak(form: str, device_name: str) -> float:
    device = torch.device(device_name)
    _wan(form, device, (3, 8, 8))()
    return peak_bytes(device, _wan(form, device))


def lazy_video(report: Report) -> None:
    """The extra memory is the peak beyond that of the same model without a mask."""
    device, forms = report.device, ("lazy", "float32")
    work = [_wan(form, device) for form in forms]
    assert_close(work[0](), work[1]())
    times = seconds(device, *work, rounds=3)
    *peaks, least = (in_fresh_process(wan_peak, form, str(device)) for form in (*forms, "none"))
    report.table("A small Wan, 16384 tokens, 3 x 7 x 7", "Lazy mask", "Dense mask", "No mask")
    report.row("Forward pass", *map(duration, times), "")
    report.row("Peak memory", *map(size, (*peaks, least)))
    report.compare("A small Wan, 16384 tokens, a lazy 3 x 7 x 7 neighbourhood", "its dense mask", *times)
    report.compare("Its peak memory", "its dense mask", *peaks, size)
    report.goal("A small Wan, against its dense mask", times[1] / times[0], least=4)
    report.goal(
        "The same: extra memory, over the dense mask's", (peaks[0] - least) / (peaks[1] - least), most=0.1
    )


SUITES = (lazy_sdpa, lazy_video)
