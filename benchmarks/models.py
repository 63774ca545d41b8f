"""Whole forward passes under attn_implementation="pymask", and the mask's share of one."""

import copy
from functools import partial

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    MistralConfig,
    PreTrainedModel,
)

import pymask as pm

from .dense import left_padding, theirs
from .report import Report, duration, percent, size
from .timing import Work, in_fresh_process, peak_bytes, seconds

SMALL_MISTRAL = MistralConfig(
    vocab_size=1000,
    num_hidden_layers=4,
    hidden_size=256,
    intermediate_size=896,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    sliding_window=256,
)


def _compare(report: Report, name: str, model: PreTrainedModel, length: int, target: float) -> None:
    model = model.to(report.device).eval()
    tokens = torch.randint(5, 1000, (1, length), device=report.device)

    @torch.no_grad()
    def forward(implementation: str) -> torch.Tensor:
        # The rival is transformers as it comes, with its own masks.
        (pm.hf.enable if implementation == "pymask" else pm.hf.disable)()
        model.set_attn_implementation(implementation)
        return model(tokens).last_hidden_state

    forward("sdpa")  # MKL's first threaded cos or sin in a process can be imprecise, and RoPE uses both.
    torch.testing.assert_close(forward("pymask"), forward("sdpa"), atol=5e-3, rtol=5e-3)
    own, rival = seconds(report.device, partial(forward, "pymask"), partial(forward, "sdpa"), rounds=3)
    report.table(name, "pymask", "sdpa")
    report.row("Forward pass", duration(own), duration(rival))
    report.compare(name, "`sdpa`", own, rival)
    report.goal(f"{name}, against `sdpa`", rival / own, least=target)


def mistral(report: Report) -> None:
    _compare(
        report,
        "Mistral, 4 layers, hidden 256, 8192 tokens, window 256",
        AutoModel.from_config(copy.deepcopy(SMALL_MISTRAL)),
        8192,
        3,
    )


def compiled_whole(report: Report) -> None:
    """The mask is made inside the graph."""
    pm.hf.enable()
    model = (
        AutoModel.from_config(copy.deepcopy(SMALL_MISTRAL), attn_implementation="pymask")
        .to(report.device)
        .eval()
    )
    tokens, compiled = (
        torch.randint(5, 1000, (1, 4096), device=report.device),
        torch.compile(model, fullgraph=True),
    )
    with torch.no_grad():
        work = [partial(each, tokens, use_cache=False) for each in (compiled, model)]
        torch.testing.assert_close(work[0]()[0], work[1]()[0], atol=5e-3, rtol=5e-3)
        times = seconds(report.device, *work)
    report.table("The same Mistral, 4096 tokens", "Compiled whole", "Eager")
    report.row("Forward pass", *map(duration, times))
    report.compare("That Mistral at 4096 tokens, compiled whole", "itself, not compiled", *times)
    report.goal("Mistral compiled whole, over eager code", times[0] / times[1], most=1.15)


def attached(report: Report) -> None:
    """The model's own step has the same keys to read, since the cache keeps them all."""
    pm.hf.disable()
    name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", report.device
    own, ours = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device) for _ in range(2))
    pm.hf.attach(ours, pm.per_head([pm.sliding_window(size, sinks=4) for size in (32, 64, 128)]))
    report.table("SmolLM2-135M, a decode step after 256 tokens", "Attached", "Its own")
    for title, valid in (
        ("One sample", torch.ones(1, 257, device=device).long()),
        ("4 samples, padded", left_padding(4, 257, device)),
    ):

        def stepper(model: PreTrainedModel, valid: torch.Tensor = valid) -> Work:
            cache = model(valid[:, :-1], valid[:, :-1]).cache
            return lambda: (model(valid[:, -1:], valid, cache=cache), cache.crop(-1))

        with torch.no_grad():
            times = seconds(device, stepper(ours), stepper(own), rounds=15)
        report.row(title, *map(duration, times))
        report.compare(f"SmolLM2-135M decodes under `attach`: {title.lower()}", "its own mask", *times)
        report.goal(
            f"{title}: a decode step under `attach`, over the model's own", times[0] / times[1], most=1.1
        )


def _windowed_forward(name: str, implementation: str, length: int, device: torch.device) -> Work:
    """Two padded layers, both with a window of 128."""
    config = AutoConfig.for_model(
        name,
        vocab_size=1000,
        num_hidden_layers=2,
        layer_types=["sliding_attention"] * 2,
        hidden_size=256,
        intermediate_size=512,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        sliding_window=128,
        num_local_experts=2,
        num_experts_per_tok=1,
    )
    torch.manual_seed(0)
    with pm.hf.enabled():
        model = AutoModel.from_config(config, attn_implementation=implementation).to(device).eval()
    tokens = torch.randint(5, 1000, (1, length), device=device)
    valid = torch.arange(length, device=device)[None] >= 5

    @torch.no_grad()
    def forward(length: int = length) -> torch.Tensor:
        (pm.hf.enable if implementation == "pymask" else pm.hf.disable)()
        return model(tokens[:, :length], valid[:, :length], use_cache=False).last_hidden_state[:, 5:]

    forward(256)
    return forward


def windowed_peak(name: str, implementation: str, length: int, device_name: str) -> float:
    device = torch.device(device_name)
    return peak_bytes(device, _windowed_forward(name, implementation, length, device))


def peak_without_attention(name: str, device_name: str) -> float:
    """The least that any attention could reach: what the rest of the model needs."""

    def zeros(module: torch.nn.Module, query: torch.Tensor, *rest: object, **keywords: object) -> tuple:
        return torch.zeros_like(query.transpose(1, 2), memory_format=torch.contiguous_format), None

    AttentionInterface.register("zeros", zeros)
    return windowed_peak(name, "zeros", 4096, device_name)


def without_sdpa(report: Report) -> None:
    """Gemma 2 caps its scores and gpt-oss has sink logits, so their exact rival is eager attention."""
    peak_headings = "Peak", "Peak of eager", "Peak at 16k", "Peak with zeros for attention"
    report.table("4096 tokens, window 128", "pymask", "eager", *peak_headings)
    for title, name in (("Gemma 2", "gemma2"), ("gpt-oss", "gpt_oss")):
        work = [_windowed_forward(name, each, 4096, report.device) for each in ("pymask", "eager")]
        torch.testing.assert_close(work[0](), work[1](), atol=5e-3, rtol=5e-3)
        own, rival = seconds(report.device, *work, rounds=3)
        peaks = [
            in_fresh_process(windowed_peak, name, *case, str(report.device))
            for case in (("pymask", 4096), ("eager", 4096), ("pymask", 16384))
        ]
        peaks.append(in_fresh_process(peak_without_attention, name, str(report.device)))
        report.row(title, duration(own), duration(rival), *map(size, peaks))
        report.compare(f"A small {title}, 4096 tokens, window 128", "`eager`", own, rival)
        report.compare("Its peak memory", "`eager`", *peaks[:2], size)
        report.goal(f"{title}, against `eager`", rival / own, least=3)
        report.goal(f"{title}: peak memory of `eager` over pymask's", peaks[1] / peaks[0], least=10)
        report.goal(f"{title}, 4k to 16k tokens: growth of peak memory", peaks[2] / peaks[0], most=5)


def pretrained(report: Report) -> None:
    model = AutoModel.from_pretrained("answerdotai/ModernBERT-base")
    _compare(report, "ModernBERT-base, 4096 tokens", model, 4096, 1.3)

    model = AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32).to(
        report.device
    )
    valid = left_padding(4, 512, report.device)
    with torch.no_grad():
        pm.hf.disable()
        work = partial(model, valid, valid)
        enabled, step, mask = seconds(
            report.device,
            pm.hf.enabled()(work),
            work,
            partial(theirs, valid, 512, None, torch.bool),
            rounds=3,
        )
    report.compare("SmolLM2-135M, 4 x 512 tokens, under `sdpa` after `enable()`", "`sdpa`", enabled, step)
    report.table("SmolLM2-135M, 4 x 512 tokens", "Forward pass", "transformers' mask", "Share")
    report.row("sdpa", duration(step), duration(mask), percent(mask / step))
