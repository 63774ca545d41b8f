"""Chooses the method for a call, from facts that hold no tensor."""

from enum import Enum
from typing import NamedTuple

import torch

from .._core.tracing import surely

METHODS = ("auto", "dense", "tiles", "flex", "varlen")

# Up to this many scores, one dense call beats a GPU's other methods. These are unmeasured estimates.
_FEW_FUSED_SCORES, _FEW_BUILT_SCORES, _FEW_ROWS = 2**27, 2**24, 16


class Unserved(Exception):
    """A method found, from values or from the compiler, that it cannot serve the call."""


class Setting(Enum):
    EAGER = "eager code"
    CAPTURED = "CUDA graph capture"
    TRANSFORMED = "torch.func"
    COMPILED = "torch.compile"
    TRACED = "a tracer"
    OPAQUE = "export, vmap, forward-mode AD, or a traced mask that the kernels cannot take"


class Form(Enum):
    NO_TENSOR = "SDPA needs no tensor for it"
    BAND = "causal and windows, on a square"
    DOCUMENTS = "a band and documents"
    PADDED = "a band, documents and padding"
    OTHER = "anything else"


class Facts(NamedTuple):
    device: str
    dtype: torch.dtype
    setting: Setting
    form: Form
    shape: tuple[int, int, int, int]  # of the scores, without keys that sizes prove hidden
    head_sizes: tuple[int, int]  # of keys and of values
    changes_scores: bool = False  # by soft-capping or ALiBi
    needs_lse: bool = False  # to return, or for sink logits
    has_dropout: bool = False
    needs_grad: bool = False
    has_varlen: bool = False
    has_triton: bool = False


def choose(facts: Facts) -> list[str]:
    """The methods to try, in order. The last cannot fail."""
    suits_sdpa = not (facts.changes_scores or facts.needs_lse)
    is_plain = facts.form is Form.NO_TENSOR and suits_sdpa
    if facts.device == "cpu":
        # With dropout or values of another size, the CPU's SDPA builds every score.
        is_fused = is_plain and not facts.has_dropout and facts.head_sizes[0] == facts.head_sizes[1]
        return ["dense" if is_fused or facts.setting is Setting.OPAQUE else "tiles"]
    if is_plain or facts.setting in (Setting.OPAQUE, Setting.TRACED):
        return ["dense"]
    batch, heads, rows, keys = facts.shape
    few = _FEW_FUSED_SCORES if suits_sdpa else _FEW_BUILT_SCORES
    # A guard on a symbolic length would compile twice.
    if surely(batch * heads * rows * keys <= few) or (suits_sdpa and surely(rows <= _FEW_ROWS)):
        return ["dense"]
    if facts.setting is Setting.COMPILED:  # tiles would sync
        return ["dense" if refusal("flex", facts) else "flex"]
    # Padding makes no sync under flex, and is seldom exact under varlen.
    if facts.form is not Form.PADDED and not refusal("varlen", facts):
        return ["varlen", *([] if refusal("flex", facts) else ["flex"]), "tiles"]
    # If the warm-up used varlen, flex would have to compile during the capture.
    warmed_up_otherwise = facts.form is Form.DOCUMENTS and not refusal(
        "varlen", facts._replace(setting=Setting.EAGER)
    )
    if refusal("flex", facts) or (facts.setting is Setting.CAPTURED and warmed_up_otherwise):
        return ["tiles"]
    return ["flex", "tiles"]


def refusal(method: str, facts: Facts) -> str:
    """Why the method cannot serve the call, or "" if it can."""
    if method == "flex":
        reasons = _against_flex(facts)
    elif method == "varlen":
        reasons = _against_varlen(facts)
    else:
        reasons = [(method == "tiles" and facts.setting is Setting.OPAQUE, _not_under(facts))]
    for holds, reason in reasons:
        if holds:
            return reason
    return ""


def _not_under(facts: Facts) -> str:
    return f"it does not run under {facts.setting.value}"


def _against_flex(facts: Facts) -> list[tuple[bool, str]]:
    is_cpu, (key_size, value_size) = facts.device == "cpu", facts.head_sizes
    return [
        (facts.setting not in (Setting.EAGER, Setting.CAPTURED, Setting.COMPILED), _not_under(facts)),
        (not is_cpu and facts.device != "cuda", "it needs the CPU or CUDA"),
        (not is_cpu and not facts.has_triton, "it needs Triton"),
        (facts.dtype is torch.float64, "it does not take float64"),
        (facts.has_dropout, "it has no dropout"),
        (is_cpu and facts.setting is Setting.COMPILED, "the CPU's kernel cannot be part of a larger graph"),
        (is_cpu and facts.needs_grad, "it has no backward pass on the CPU"),
        (is_cpu and facts.needs_lse, "it gives no log-sum-exp on the CPU, which sink logits need too"),
        (not is_cpu and (key_size < 16 or value_size < 16), "it needs head sizes of at least 16"),
        (not is_cpu and (key_size > 256 or value_size > 256), "it needs head sizes of at most 256"),
    ]


def _against_varlen(facts: Facts) -> list[tuple[bool, str]]:
    key_size, value_size = facts.head_sizes
    may_run = facts.setting is Setting.EAGER or (
        facts.setting is Setting.CAPTURED and facts.form is Form.BAND
    )
    return [
        (
            not facts.has_varlen,
            "it needs an NVIDIA GPU from Ampere on, and a varlen_attn with windows",
        ),
        (not may_run, _not_under(facts)),
        (facts.dtype not in (torch.float16, torch.bfloat16), "it needs float16 or bfloat16"),
        (
            key_size != value_size or key_size % 8 != 0 or key_size > 256,
            "it needs one head size for keys and values, a multiple of 8 up to 256",
        ),
        (
            facts.changes_scores or facts.needs_lse or facts.has_dropout,
            "it has no dropout, soft-capping, ALiBi, sink logits or log-sum-exp with gradients",
        ),
        (
            facts.form is Form.OTHER,
            "it needs self-attention without offsets, under an & of causal, windows, documents and padding",
        ),
    ]
