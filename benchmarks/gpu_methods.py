"""On a GPU: attention's methods around each threshold of its choice, and beside hand-written calls."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import pymask as pm

from .attention import assert_close, with_backward
from .blocks import document_ids
from .report import Report, duration
from .timing import Work, seconds

HEADS, KEY_HEADS, HEAD_SIZE = 8, 2, 128


def grouped(device: torch.device, batch: int, q_len: int, kv_len: int, grad: bool = False) -> list[Tensor]:
    """Laid out token by token, as a model's projections are."""
    return [
        torch.randn(batch, length, heads, HEAD_SIZE, device=device, dtype=torch.bfloat16)
        .transpose(1, 2)
        .requires_grad_(grad)
        for heads, length in ((HEADS, q_len), (KEY_HEADS, kv_len), (KEY_HEADS, kv_len))
    ]


def left_padding(device: torch.device, batch: int, length: int) -> Tensor:
    return (torch.arange(length, device=device) >= 9 + torch.arange(batch, device=device)[:, None]).int()


def thresholds(report: Report) -> None:
    """Each table crosses one threshold of pymask/_attention/choice.py."""
    device = report.device
    if device.type != "cuda":
        return

    def sweep(
        title: str,
        rival: str,
        cases: dict[str, tuple[list[Tensor], pm.Mask]],
        attend: Any = pm.attention,
        **options: Any,
    ) -> None:
        methods, worst = ("auto", "dense", rival), 0.0
        report.table(title, *methods)
        for name, (tensors, mask) in cases.items():
            work = [
                partial(attend, *tensors, mask, enable_gqa=True, method=each, **options) for each in methods
            ]
            times = seconds(device, *work, rounds=3)
            report.row(name, *map(duration, times))
            worst = max(worst, times[0] / min(times[1:]))
        report.goal(f'{title}: "auto" over the faster method, worst case', worst, most=1.25, on="cuda")

    def padded(batch: int, q_len: int, kv_len: int) -> tuple[list[Tensor], pm.Mask]:
        q_len, kv_len = (length if length < 100 else length // report.shrink for length in (q_len, kv_len))
        mask = pm.causal() & pm.padding(left_padding(device, batch, kv_len))
        return grouped(device, batch, q_len, kv_len), mask

    def packed(length: int) -> tuple[list[Tensor], pm.Mask]:
        length //= report.shrink
        return grouped(device, 2, length, length), pm.causal() & pm.documents(
            document_ids(length, device, 500)
        )

    def by_scores(*lengths: int) -> dict[str, int]:
        return {f"2^{(2 * HEADS * length**2).bit_length() - 1} scores": length for length in lengths}

    fused, built = by_scores(512, 1024, 2048, 2944, 4096, 5888), by_scores(256, 512, 1024, 1536, 2048)
    sweep("Padded prefill", "flex", {name: padded(2, n, n) for name, n in fused.items()})
    sweep("Packed prefill", "varlen", {name: packed(n) for name, n in fused.items()})
    sweep("Soft-capped prefill", "flex", {name: padded(2, n, n) for name, n in built.items()}, softcap=50.0)
    sweep("Rows beside 32k keys", "flex", {f"{n} rows": padded(32, n, 2**15) for n in (4, 16, 32, 64)})
    sweep(
        "Soft-capped decode",
        "flex",
        {f"{n} keys": padded(8, 1, n) for n in (2**11, 2**13, 2**15)},
        softcap=50.0,
    )
    windows = {
        f"{n} tokens": (grouped(device, 1, *[n // report.shrink] * 2), pm.sliding_window(512))
        for n in (2**12, 2**13, 12288)
    }
    sweep(
        "Compiled, with dropout", "tiles", windows, torch.compile(pm.attention, dynamic=True), dropout_p=0.1
    )


def by_hand(report: Report) -> None:
    """The rivals' masks are ready, whereas pymask makes its own in each call."""
    device, length = report.device, 8192 // report.shrink
    if device.type != "cuda":
        return
    from torch.nn.attention.varlen import varlen_attn

    def compare(name: str, own: Work, rivals: dict[str, Work], trained: list[Tensor] | None = None) -> None:
        for rival in rivals.values():
            assert_close(own()[:, :, -99:], rival()[:, :, -99:])  # the first rows may see no key
        work = [each if trained is None else with_backward(each, trained) for each in (own, *rivals.values())]
        own_time, *times = seconds(device, *work, rounds=3)
        for rival_name, time in zip(rivals, times, strict=True):
            report.row(name, duration(own_time), rival_name, duration(time))
        report.goal(f"{name}: time over the fastest call by hand", own_time / min(times))

    def flex(tensors: list[Tensor], function: Any) -> Work:
        blocks = create_block_mask(function, len(tensors[0]), None, tensors[0].shape[2], length, device)
        return partial(
            torch.compile(flex_attention, dynamic=False), *tensors, block_mask=blocks, enable_gqa=True
        )

    def sdpa(tensors: list[Tensor], mask: pm.Mask) -> Work:
        bias = mask.to_dense(
            tensors[0].shape[2], length, dtype=torch.bfloat16, fill=-torch.inf, unmask_empty_rows=True
        )
        return partial(F.scaled_dot_product_attention, *tensors, bias, enable_gqa=True)

    report.table(
        f"{length} keys, {HEADS} over {KEY_HEADS} heads of {HEAD_SIZE}", "pymask", "By hand", "Its time"
    )
    ids, tensors = document_ids(length, device), grouped(device, 1, length, length, grad=True)
    starts, mask = torch.searchsorted(ids, ids).int(), pm.causal() & pm.documents(ids)
    _, boundaries, longest, window = mask.to_varlen(length)
    # Later versions of torch must be told of grouped heads.
    told = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__code__.co_varnames else {}

    def varlen() -> Tensor:
        tokens = (each[0].transpose(0, 1) for each in tensors)
        output = varlen_attn(*tokens, boundaries, boundaries, longest, longest, window_size=window, **told)
        return output.transpose(0, 1)[None]

    rivals = {
        "varlen": varlen,
        "flex": flex(tensors, lambda b, h, q, k: (k <= q) & (k >= starts[q])),
        "SDPA": sdpa(tensors, mask),
    }
    compare("Packed training", partial(pm.attention, *tensors, mask, enable_gqa=True), rivals, tensors)

    valid, tensors = left_padding(device, 1, length), grouped(device, 1, length, length)
    mask = pm.causal() & pm.padding(valid)
    rivals = {
        "flex": flex(tensors, lambda b, h, q, k: (k <= q) & (valid[b, k] != 0)),
        "SDPA": sdpa(tensors, mask),
    }
    compare("Padded prefill", partial(pm.attention, *tensors, mask, enable_gqa=True), rivals)

    valid, tensors = left_padding(device, 8, length), grouped(device, 8, 1, length)
    mask = pm.causal() & pm.padding(valid)
    folded = sdpa([tensors[0].reshape(8, KEY_HEADS, -1, HEAD_SIZE), *tensors[1:]], pm.padding(valid))
    rivals = {
        "flex": flex(tensors, lambda b, h, q, k: valid[b, k] != 0),
        "SDPA": sdpa(tensors, mask),
        "SDPA, heads folded into rows": lambda: folded().reshape(tensors[0].shape),
    }
    compare("Padded decode", partial(pm.attention, *tensors, mask, enable_gqa=True), rivals)
