"""Whole forward passes under attn_implementation="pymask", and the mask's share of one."""

from functools import partial

import torch
from transformers import AutoModel, MistralConfig, PreTrainedModel

import pymask as pm

from .dense import left_padding, theirs
from .report import Report, duration, percent
from .timing import seconds


def _compare(report: Report, name: str, model: PreTrainedModel, length: int, target: float) -> None:
    model = model.to(report.device).eval()
    tokens = torch.randint(5, 1000, (1, length), device=report.device)

    @torch.no_grad()
    def forward(implementation: str) -> torch.Tensor:
        # The peer is transformers as it comes, with its own masks.
        (pm.hf.enable if implementation == "pymask" else pm.hf.disable)()
        model.set_attn_implementation(implementation)
        return model(tokens).last_hidden_state

    torch.testing.assert_close(forward("pymask"), forward("sdpa"), atol=5e-3, rtol=5e-3)
    own, peer = seconds(report.device, partial(forward, "pymask"), partial(forward, "sdpa"), rounds=3)
    report.table(name, "pymask", "sdpa")
    report.row("Forward pass", duration(own), duration(peer))
    report.goal(f"{name}, against `sdpa`", peer / own, least=target)


def mistral(report: Report) -> None:
    config = MistralConfig(
        vocab_size=1000,
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=896,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        sliding_window=256,
    )
    _compare(
        report,
        "Mistral, 4 layers, hidden 256, 8192 tokens, window 256",
        AutoModel.from_config(config),
        8192,
        3,
    )


def pretrained(report: Report) -> None:
    model = AutoModel.from_pretrained("answerdotai/ModernBERT-base")
    _compare(report, "ModernBERT-base, 4096 tokens", model, 4096, 1.3)

    model = AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32).to(
        report.device
    )
    valid = left_padding(4, 512, report.device)
    with torch.no_grad():
        step, mask = seconds(
            report.device,
            partial(model, valid, valid),
            partial(theirs, valid, 512, None, torch.bool),
            rounds=3,
        )
    report.table("SmolLM2-135M, 4 x 512 tokens", "Forward pass", "transformers' mask", "Share")
    report.row("sdpa", duration(step), duration(mask), percent(mask / step))
