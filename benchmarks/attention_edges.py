"""pymask.attention just beside its easy cases: padded, compiled, decoding, with extras, and very long."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pymask as pm

from .attention import assert_close, inputs, with_backward
from .report import Report, duration, size
from .timing import Work, geometric_mean, in_fresh_process, peak_bytes, seconds

sdpa = F.scaled_dot_product_attention


def training_mask(name: str, length: int, device: torch.device) -> pm.Mask:
    places = torch.arange(length, device=device)
    return (
        pm.causal()
        & {
            "causal": pm.full(),
            "five padding tokens": pm.padding(places >= 5),
            "a hole every 100 tokens": pm.padding(places % 100 != 99),
            "two documents": pm.documents((places >= length // 2 + 7).long()),
        }[name]
    )


def training_peak(device_name: str, name: str) -> float:
    device = torch.device(device_name)

    def step(length: int) -> Work:
        tensors = inputs(device, length, length, grad=True, heads=1)
        return with_backward(partial(pm.attention, *tensors, training_mask(name, length, device)), tensors)

    step(1024)()
    return peak_bytes(device, step(32768))


def training_memory(report: Report) -> None:
    report.table("Training at 32k tokens, one head", "Peak memory")
    plain = 0.0
    for name in ("causal", "five padding tokens", "a hole every 100 tokens", "two documents"):
        peak = in_fresh_process(training_peak, str(report.device), name)
        report.row(name, size(peak))
        if plain:
            report.goal(f"Training at 32k, {name}: peak memory over plain causal's", peak / plain, most=2)
        plain = plain or peak


def padded(report: Report) -> None:
    device, starts, lengths = report.device, (5, 1000), (4096, 256, 256, 256)
    report.table("Padded batches", "pymask", "Rival", "What the rival is")
    places, tensors = torch.arange(4096, device=device), inputs(device, 4096, 4096, 2)
    mask = pm.causal() & pm.padding(places >= torch.tensor(starts, device=device)[:, None])

    def trimmed() -> list[Tensor]:
        return [
            sdpa(*(tensor[sample : sample + 1, :, start:] for tensor in tensors), is_causal=True)
            for sample, start in enumerate(starts)
        ]

    assert_close(pm.attention(*tensors, mask)[1:, :, starts[1] :], trimmed()[1])
    own, rival = seconds(device, partial(pm.attention, *tensors, mask), trimmed)
    report.row(
        "Left-padded causal, 2 x 4096", duration(own), duration(rival), "`is_causal` on each trimmed sample"
    )
    report.compare("Left-padded causal, 2 x 4096", "`is_causal` on each trimmed sample", own, rival)
    report.goal("Left-padded causal, over `is_causal` on each trimmed sample", own / rival, most=1.1)

    mask, tensors = (
        pm.padding(places < torch.tensor(lengths, device=device)[:, None]),
        inputs(device, 4096, 4096, 4),
    )
    work = (
        partial(pm.attention, *tensors, mask),
        partial(sdpa, *tensors, **mask.to_sdpa(4096, dtype=tensors[0].dtype)),
    )
    assert_close(work[0](), work[1]())
    own, rival = seconds(device, *work, rounds=3)
    report.row("Encoder, lengths 4096, 256, 256, 256", duration(own), duration(rival), "SDPA, mask ready")
    report.compare("An encoder batch of lengths 4096, 256, 256, 256", "SDPA", own, rival)
    report.goal("An encoder batch of lengths 4096, 256, 256, 256, against SDPA", rival / own, least=3)


def compiled(report: Report) -> None:
    device = report.device
    report.table("Forward and backward", "Compiled", "Eager")
    tensors, valid = inputs(device, 8191, 8191, grad=True), torch.arange(8191, device=device) >= 100

    def attend(query: Tensor, key: Tensor, value: Tensor, valid: Tensor) -> Tensor:
        return pm.attention(query, key, value, pm.sliding_window(512) & pm.padding(valid))

    forwards = [
        partial(each, *tensors, valid)
        for each in (torch.compile(attend, fullgraph=True, dynamic=True), attend)
    ]
    assert_close(forwards[0](), forwards[1]())
    own, eager = seconds(device, *(with_backward(forward, tensors) for forward in forwards))
    report.row("8191 tokens, window 512, left padding", duration(own), duration(eager))
    report.goal("Compiled with backward, over eager", own / eager, most=1.15)


def decoding(report: Report) -> None:
    device, worst = report.device, 0.0
    report.table("One decode step", "pymask", "SDPA, sliced by hand")
    window = pm.sliding_window(512)
    steps = [
        (f"Window 512, {keys} keys", window, keys, {}, slice(keys - 512, keys))
        for keys in (2**11, 2**15, 2**20)
    ]
    for name, offset in (("an int", 982), ("a tensor", torch.tensor(982, device=device))):
        steps.append(
            (f"32768 slots 3% full, {name} offset", pm.causal(), 2**15, {"q_offset": offset}, slice(983))
        )
    for name, mask, keys, geometry, seen in steps:
        query, *filled = inputs(device, 1, seen.stop - (seen.start or 0))
        key, value = (query.new_empty(1, 8, keys, 64) for _ in filled)
        key[:, :, seen], value[:, :, seen] = filled

        def by_hand(
            query: Tensor = query, key: Tensor = key, value: Tensor = value, seen: slice = seen
        ) -> Tensor:
            return sdpa(query, key[:, :, seen], value[:, :, seen])

        step = partial(pm.attention, query, key, value, mask, **geometry)
        assert_close(step(), by_hand())
        own, rival = seconds(device, step, by_hand, rounds=15)
        report.row(name, duration(own), duration(rival))
        if keys == 2**15:
            report.compare(f"Decode: {name.lower()}", "SDPA, sliced by hand", own, rival)
        worst = max(worst, own / (1.5 * rival + 50e-6))
    report.goal("Decode: worst time over 1.5x the hand-sliced call plus 50 µs", worst, most=1)


def ragged(report: Report) -> None:
    device, rows = report.device, []
    report.table("Ragged decode", "pymask", "SDPA, mask ready")
    for batch, keys, heads in (
        (256, 64, 8),
        (256, 256, 8),
        (256, 1024, 8),
        (1024, 256, 2),
        (4096, 32, 8),
        (4096, 128, 2),
    ):
        tensors = inputs(device, 1, keys, batch, heads=heads)
        valid = torch.arange(keys, device=device) >= torch.randint(keys, (batch, 1), device=device)
        mask = pm.causal() & pm.padding(valid)
        work = (
            partial(pm.attention, *tensors, mask),
            partial(sdpa, *tensors, mask.to_dense(1, keys, dtype=tensors[0].dtype)),
        )
        assert_close(work[0](), work[1]())
        own, rival = seconds(device, *work, rounds=15)
        report.row(f"{batch} x up to {keys} keys, {heads} heads", duration(own), duration(rival))
        rows.append((own, rival))
    report.compare(
        "Decode, 256 to 4096 samples of uneven lengths", "SDPA", *map(geometric_mean, zip(*rows, strict=True))
    )
    worst = max(own / rival for own, rival in rows)
    report.goal("Ragged decode: worst time over dense SDPA's", worst, most=1.1)


def extras(report: Report) -> None:
    device, mask = report.device, pm.sliding_window(256)
    report.table("4096 tokens, window 256", "pymask", "Eager attention, bias ready")
    query, key, value = inputs(device, 4096, 4096)
    places, per_head = torch.arange(4096, device=device), 2 ** -torch.arange(1.0, 9, device=device)
    hidden = mask.to_dense(4096, dtype=query.dtype, device=device)

    def eager(bias: Tensor, softcap: float | None = None, sinks: Tensor | None = None) -> Tensor:
        scores = query * (0.125 / (softcap or 1)) @ key.mT
        scores = (scores.tanh_().mul_(softcap) if softcap else scores).add_(bias)
        if sinks is None:
            return scores.softmax(3) @ value
        column = sinks.to(scores.dtype)[:, None, None].expand(1, -1, 4096, 1)
        return torch.cat([scores, column], 3).softmax(3)[..., :-1] @ value

    alibi = (hidden - per_head[:, None, None] * (places[:, None] - places).abs()).to(query.dtype)
    for name, options, rival in (
        ("Soft-capping", {"softcap": 50.0}, partial(eager, hidden, softcap=50.0)),
        ("ALiBi", {"alibi_slopes": per_head}, partial(eager, alibi)),
        ("Sink logits", {"sink_logits": per_head}, partial(eager, hidden, sinks=per_head)),
    ):
        work = partial(pm.attention, query, key, value, mask, **options)
        assert_close(work(), rival())
        own, slow = seconds(device, work, rival, rounds=3)
        report.row(name, duration(own), duration(slow))
        report.compare(f"{name}, 4096 tokens, window 256", "eager attention", own, slow)
        report.goal(f"{name}, against eager attention", slow / own, least=15)


def narrow_window(device: torch.device, length: int) -> Work:
    return partial(pm.attention, *inputs(device, length, length, heads=1), pm.sliding_window(128))


def narrow_window_peak(device_name: str, length: int) -> float:
    device = torch.device(device_name)
    narrow_window(device, 4096)()
    return peak_bytes(device, narrow_window(device, length))


def very_long(report: Report) -> None:
    device, lengths = report.device, (400_000, 4_000_000)
    report.table("One head", "400k tokens", "4M tokens", "Peak at 400k", "Peak at 4M")
    times = seconds(device, *(narrow_window(device, length) for length in lengths), rounds=2)
    peaks = [in_fresh_process(narrow_window_peak, str(device), length) for length in lengths]
    report.row("Window 128", *map(duration, times), *map(size, peaks))
    report.goal("400k to 4M tokens: growth of time", times[1] / times[0], most=12)
    report.goal("400k to 4M tokens: growth of peak memory", peaks[1] / peaks[0], most=12)


SUITES = (training_memory, padded, compiled, decoding, ragged, extras, very_long)
