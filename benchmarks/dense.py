"""Dense masks against transformers, torch.compile and a plain fill."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor
from transformers import masking_utils as stock

import pymask as pm

from .report import Report, duration
from .timing import geometric_mean, in_fresh_process, peak_bytes, replayed, seconds

# batch, length, window
PREFILLS = [
    (8, 512, None),
    (8, 1023, 256),
    (8, 2048, None),
    (4, 4099, 1024),
    (2, 8191, None),
    (1, 16384, 4096),
]
DTYPES = (torch.bool, torch.bfloat16, torch.float32)
PREFILL_CONTENDERS = "pymask", "through `hf`", "transformers", "torch.compile", "warm `out=`", "`fill_`"


def left_padding(batch: int, length: int, device: torch.device) -> Tensor:
    """A tokenizer's int64 mask. Samples lose up to a quarter of their length."""
    padded = torch.arange(1, batch + 1, device=device)[:, None] * (length // 4) // batch
    return (torch.arange(length, device=device) >= padded).long()


def ours(valid: Tensor, q_len: int, window: int | None, **options: object) -> Tensor:
    pattern = pm.causal() if window is None else pm.sliding_window(window)
    return (pattern & pm.padding(valid)).to_dense(q_len, valid.shape[1], **options)


def from_transformers(
    function: Callable[..., Tensor],
    batch: int,
    q_len: int,
    kv_len: int,
    dtype: torch.dtype,
    device: torch.device,
    valid: Tensor | None = None,
    registry: bool = False,
    **options: object,
) -> Tensor:
    name = "sdpa" if dtype is torch.bool else "eager"
    build = stock.ALL_MASK_ATTENTION_FUNCTIONS[name] if registry else getattr(stock, f"{name}_mask")
    return build(
        batch_size=batch,
        q_length=q_len,
        kv_length=kv_len,
        q_offset=kv_len - q_len,
        mask_function=function,
        attention_mask=valid,
        dtype=dtype,
        device=device,
        **options,
    )


def theirs(
    valid: Tensor, q_len: int, window: int | None, dtype: torch.dtype, registry: bool = False
) -> Tensor:
    function = (
        stock.causal_mask_function if window is None else stock.sliding_window_causal_mask_function(window)
    )
    batch, kv_len = valid.shape
    # Like transformers, this makes the padding bool before it calls a mask function.
    return from_transformers(
        function, batch, q_len, kv_len, dtype, valid.device, valid.bool(), registry, local_size=window
    )


def by_hand(valid: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    k = torch.arange(valid.shape[1], device=valid.device)
    q = k[:, None]
    seen = (k <= q) & (valid[:, None, None, :] != 0)
    if window is not None:
        seen = seen & (k > q - window)
    return (
        seen
        if dtype is torch.bool
        else torch.where(seen, torch.zeros((), dtype=dtype, device=valid.device), torch.finfo(dtype).min)
    )


def decode_by_hand(valid: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """The last query sees every real key in its window, so no position need be compared."""
    seen = valid[:, None, None, :].bool()
    if window is not None:
        seen[..., :-window] = False
    if dtype is torch.bool:
        return seen
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)


def prefill_times(device_name: str) -> list[tuple[float, ...]]:
    """For each shape and dtype, the times under `PREFILL_CONTENDERS`, and then the output's bytes."""
    device, rows = torch.device(device_name), []
    for (batch, length, window), dtype in product(PREFILLS, DTYPES):
        valid = left_padding(batch, length, device)
        torch.compiler.reset()
        compiled = torch.compile(by_hand, dynamic=False)
        builders = (
            partial(ours, valid, length, window, dtype=dtype),
            partial(theirs, valid, length, window, dtype, registry=True),
            partial(theirs, valid, length, window, dtype),
            partial(compiled, valid, window, dtype),
        )
        with pm.hf.enabled():
            out = builders[0]()
            assert all(torch.equal(out, build()) for build in builders[1:])
            times = seconds(device, *builders, rounds=3)
        fills = partial(ours, valid, length, window, out=out), partial(out.fill_, 1)
        times += seconds(device, *(replayed(device, fill) for fill in fills))
        rows.append((*times, out.nbytes))
    return rows


def _compare_prefills(report: Report, work: str, rows: list[tuple[float, ...]]) -> None:
    own, rival = [row[0] for row in rows], [min(row[2:4]) for row in rows]
    report.compare(work, "the faster of transformers and `torch.compile`", *map(geometric_mean, (own, rival)))


def warm_prefill(report: Report) -> None:
    """Gives the rivals what pymask gives itself: huge pages, and freed memory that malloc keeps."""
    variables = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
    rows = in_fresh_process(prefill_times, str(report.device), **variables)
    _compare_prefills(report, "Padded prefills, when all get warm memory", rows)
    gains = [min(row[2:4]) / row[0] for row in rows]
    report.goal("Prefill with warm memory for all, against the faster rival", geometric_mean(gains))


def prefill(report: Report) -> None:
    device, rows = report.device, prefill_times(str(report.device))
    report.table("B x Q x K, window", "dtype", *PREFILL_CONTENDERS)
    for ((batch, length, window), dtype), row in zip(product(PREFILLS, DTYPES), rows, strict=True):
        report.row(f"{batch} x {length} x {length}, {window}", str(dtype)[6:], *map(duration, row[:-1]))
    _compare_prefills(report, "Padded prefills", rows)
    means = (geometric_mean(row[column] for row in rows) for column in (4, 5))
    report.compare("Padded prefills into `out=`", "`fill_`, which is the limit", *means)
    gains = [min(stock_time, compiled) / own for own, _, stock_time, compiled, *_ in rows]
    report.goal("Prefill against the faster rival, geometric mean", geometric_mean(gains), least=6)
    report.goal("Prefill against the faster rival, worst case", min(gains), least=2.5)
    gains = [min(stock_time, compiled) / served for _, served, stock_time, compiled, *_ in rows]
    report.goal("The same through `pymask.hf`, geometric mean", geometric_mean(gains), least=6)
    report.goal("The same through `pymask.hf`, worst case", min(gains), least=2.5)
    report.goal(
        "Warm `out=`, time over `fill_`, geometric mean", geometric_mean(r[4] / r[5] for r in rows), most=1.3
    )
    if device.type == "cuda":
        bandwidth = min(fill / warm for *_, warm, fill, written in rows if written >= 64 << 20)
        report.goal("Bandwidth over `fill_`'s from 64 MiB, worst case", bandwidth, least=0.9, on="cuda")
        report.goal(
            "Against transformers, geometric mean",
            geometric_mean(r[2] / r[0] for r in rows),
            least=5,
            on="cuda",
        )
        report.goal(
            "Against torch.compile, geometric mean",
            geometric_mean(r[3] / r[0] for r in rows),
            least=1,
            on="cuda",
        )


def decode(report: Report) -> None:
    valid = left_padding(8, 2047, report.device)
    report.table(
        "8 x 1 x 2047, window",
        "dtype",
        "`causal_mask`",
        "`to_dense`",
        "through `hf`",
        "transformers",
        "by hand",
    )
    rows = []
    for window in (None, 1024):
        for dtype in DTYPES:
            builders = (
                partial(
                    pm.causal_mask, valid[:, -1:], valid, past_len=2046, sliding_window=window, dtype=dtype
                ),
                partial(ours, valid, 1, window, dtype=dtype),
                partial(theirs, valid, 1, window, dtype, registry=True),
                partial(theirs, valid, 1, window, dtype),
                partial(decode_by_hand, valid, window, dtype),
            )
            with pm.hf.enabled():
                assert all(torch.equal(builders[0](), build()) for build in builders[1:])
                rows.append(seconds(report.device, *builders, rounds=15))
            report.row(window, str(dtype)[6:], *map(duration, rows[-1]))
    bools, floats = rows[:: len(DTYPES)], [row for at, row in enumerate(rows) if at % len(DTYPES)]
    for work, rival, cases, column in (
        ("A decode step, 8 x 2047 keys", "transformers", rows, 3),
        ("The same in bool", "plain torch for that one case", bools, 4),
        ("The same in floats", "plain torch for that one case", floats, 4),
    ):
        report.compare(work, rival, *(geometric_mean(row[at] for row in cases) for at in (0, column)))
    for column, (name, target) in enumerate([("`causal_mask`", 6), ("`to_dense`", 6), ("`pymask.hf`", 4)]):
        report.goal(
            f"Decode step by {name} against transformers, worst case",
            min(r[3] / r[column] for r in rows),
            least=target,
        )
    report.goal(
        "Decode step by `causal_mask`, time over plain torch by hand, geometric mean",
        geometric_mean(r[0] / r[4] for r in rows),
    )


def patterns(report: Report) -> None:
    device, batch, length = report.device, 4, 4096
    places, samples = torch.arange(length, device=device), torch.arange(batch, device=device)[:, None]
    documents = places // (500 + 111 * samples)
    images = torch.where((places + 90 * samples) % 900 < 256, (places + 90 * samples) // 900, -1)
    valid, causal = left_padding(batch, length, device).bool(), stock.causal_mask_function
    padded = (~valid).sum(1)

    cases = {
        "packed": (
            lambda: pm.causal() & pm.documents(documents),
            stock.and_masks(causal, stock.packed_sequence_mask_function(documents)),
            None,
        ),
        "chunked": (
            lambda: pm.causal() & pm.chunked(1000).at(places - padded[:, None]) & pm.padding(valid),
            stock.chunked_causal_mask_function(1000, padded),
            valid,
        ),
        "image blocks": (
            lambda: (pm.causal() | pm.groups(images)) & pm.padding(valid),
            stock.or_masks(causal, stock.blockwise_overlay(images)),
            valid,
        ),
    }
    report.table("4 x 4096 x 4096", "dtype", "pymask", "transformers")
    rows = []
    for name, (describe, function, padding) in cases.items():
        for dtype in DTYPES:
            builders = (
                lambda describe=describe, dtype=dtype: describe().to_dense(length, dtype=dtype),
                partial(
                    from_transformers,
                    function,
                    batch,
                    length,
                    length,
                    dtype,
                    device,
                    padding,
                    allow_is_causal_skip=False,
                ),
            )
            assert torch.equal(builders[0](), builders[1]())
            times = seconds(device, *builders)
            report.row(name, str(dtype)[6:], *map(duration, times))
            rows.append(times)
    means = map(geometric_mean, zip(*rows, strict=True))
    report.compare("Packed, chunked and image-block masks, 4 x 4096 x 4096", "transformers", *means)
    worst = min(rival / own for own, rival in rows)
    report.goal("Packed, chunked and image-block masks against transformers, worst case", worst, least=6)


def peak_over_output(device_name: str) -> float:
    device, length, window = torch.device(device_name), 65537, 40000
    valid = left_padding(1, length, device)
    ours(valid[:, :600], 600, window)
    kept = []
    peak = peak_bytes(device, lambda: kept.append(ours(valid, length, window)))
    keys = torch.arange(length, device=device)
    for row in (0, length // 4, 32768, 65535, 65536, *range(1, length, 997)):
        assert torch.equal(kept[0][0, 0, row], (keys <= row) & (keys > row - window) & (valid[0] != 0)), row
    return peak / kept[0].nbytes


def memory(report: Report) -> None:
    ratio = in_fresh_process(peak_over_output, str(report.device))
    report.goal(
        "Peak memory over the output at 65537 x 65537, rows checked", ratio, most=1.05, on=report.device.type
    )
