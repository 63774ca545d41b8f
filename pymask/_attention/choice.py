"""Chooses the method for a call."""

from enum import Enum
from typing import NamedTuple

import torch

from .._core.tracing import ATEN_ONLY, COMPILED, EAGER, Mode, has_values, statically_known_true

METHODS = ("auto", "dense", "tiles", "flex", "varlen")

# Up to these sizes, one dense call beats a GPU's other methods. They are unmeasured estimates, which the
# benchmark `thresholds` sweeps.
_FEW_FUSED_SCORES, _FEW_BUILT_SCORES, FEW_ROWS = 2**27, 2**24, 16
# Traced code that cannot use flex builds a mask, or scores, of up to this many cells.
MAX_DENSE_CELLS = 2**26
# A CUDA grid's limit on its second and third sizes, where attention kernels count samples or sequences.
MAX_GRID_SIZE = 65535


class UnsupportedError(Exception):
    """A method found, from values or from the compiler, that it cannot serve the call."""


class MaskKind(Enum):
    NO_TENSOR = "SDPA needs no tensor for it, and can serve the call"
    BAND = "causal and windows, for queries that are the last keys"
    BOUNDARIES = "a band on a square, and documents whose number is a tensor's size"
    DOCUMENTS = "a band and other documents"
    PADDED = "what else varlen serves, after a sync that flex does not need"
    OTHER = "anything else"


_FIXED_SIZE = MaskKind.BAND, MaskKind.BOUNDARIES


class AttentionParams(NamedTuple):
    """All that the choice depends on. It holds no tensor."""

    device: str  # its type
    dtype: torch.dtype
    mode: Mode
    mask_kind: MaskKind
    shape: tuple[int, int, int, int]  # of the scores, without keys that sizes prove hidden
    head_sizes: tuple[int, int]  # of keys and of values
    mask_planes: int = 1  # the mask's own samples times heads
    key_planes: int = 1  # the keys' samples times heads
    uses_sdpa: bool = True  # whether a dense call can, or must build the scores by matmuls
    changes_scores: bool = False  # by soft-capping or ALiBi
    needs_lse: bool = False  # to return, or for sink logits
    has_dropout: bool = False
    needs_grad: bool = False
    is_capturing: bool = False  # a CUDA graph
    has_varlen: bool = False  # whether this torch and GPU have that kernel
    has_triton: bool = False

    def dense_cells(self) -> int:
        """The size of the mask that one dense call builds, or of the scores if it builds those too."""
        batch, heads, rows, keys = self.shape
        return (self.mask_planes if self.uses_sdpa else batch * heads) * rows * keys


def choose(params: AttentionParams) -> list[str]:
    """The methods to try, in order. The last cannot fail."""
    needs_no_mask = params.mask_kind is MaskKind.NO_TENSOR
    if params.mode is ATEN_ONLY:
        return ["dense"]
    if params.device == "cpu":
        # With dropout or values of another size, the CPU's SDPA builds every score.
        is_fused = not params.has_dropout and params.head_sizes[0] == params.head_sizes[1]
        return ["dense" if needs_no_mask and is_fused else "tiles"]
    if needs_no_mask or _is_small(params):
        return ["dense"]
    flex = [] if why_unsupported("flex", params) else ["flex"]
    if not has_values(params.mode):
        varlen = [] if why_unsupported("varlen", params) else ["varlen"]
        # Tiles sync and do not fuse there. With symbolic sizes, this compiles once for each side.
        return varlen + (flex or ["dense" if params.dense_cells() <= MAX_DENSE_CELLS else "tiles"])
    if params.mask_kind is MaskKind.PADDED or why_unsupported("varlen", params._replace(is_capturing=False)):
        return [*flex, "tiles"]
    # The warm-up used varlen, so flex would have to compile during the capture.
    return ["tiles"] if why_unsupported("varlen", params) else ["varlen", *flex, "tiles"]


def _is_small(params: AttentionParams) -> bool:
    """Whether one dense call is fastest. A symbolic size never counts, since a guard would compile twice."""
    batch, heads, rows, keys = params.shape
    scores, known = batch * heads * rows * keys, statically_known_true
    if params.uses_sdpa:
        return known(scores <= _FEW_FUSED_SCORES) or known(rows <= FEW_ROWS)
    # Matmuls widen the keys too, which in a decode step are far larger than the scores.
    widened = params.key_planes * keys * params.head_sizes[0]
    return known(scores <= _FEW_BUILT_SCORES) and known(widened <= _FEW_BUILT_SCORES)


def why_unsupported(method: str, params: AttentionParams) -> str:
    """Why the method cannot serve the call, or "" if it can."""
    if method == "flex":
        reasons = _against_flex(params)
    elif method == "varlen":
        reasons = _against_varlen(params)
    else:
        reasons = [(method == "tiles" and params.mode is ATEN_ONLY, _not_under(params))]
    for holds, reason in reasons:
        if holds:
            return reason
    return ""


def _not_under(params: AttentionParams) -> str:
    return f"it does not run under {params.mode.value}"


def _against_flex(params: AttentionParams) -> list[tuple[bool, str]]:
    is_cpu, (key_size, value_size) = params.device == "cpu", params.head_sizes
    return [
        (params.mode not in (EAGER, COMPILED), _not_under(params)),
        (not is_cpu and params.device != "cuda", "it needs the CPU or CUDA"),
        (not is_cpu and not params.has_triton, "it needs Triton"),
        (params.dtype is torch.float64, "it does not take float64"),
        (params.has_dropout, "it has no dropout"),
        (is_cpu and params.mode is COMPILED, "the CPU's kernel cannot be part of a larger graph"),
        (is_cpu and params.needs_grad, "it has no backward pass on the CPU"),
        (is_cpu and params.needs_lse, "it gives no log-sum-exp on the CPU, which sink logits need too"),
        (not is_cpu and (key_size < 16 or value_size < 16), "it needs head sizes of at least 16"),
        (not is_cpu and (key_size > 256 or value_size > 256), "it needs head sizes of at most 256"),
        (not is_cpu and params.shape[0] > MAX_GRID_SIZE, f"it takes at most {MAX_GRID_SIZE} samples"),
    ]


def _against_varlen(params: AttentionParams) -> list[tuple[bool, str]]:
    key_size, value_size = params.head_sizes
    return [
        (
            not params.has_varlen,
            "it needs an NVIDIA GPU from Ampere on, a varlen_attn with windows, and flash SDPA enabled",
        ),
        (params.mode not in (EAGER, COMPILED), _not_under(params)),
        (
            (params.is_capturing or params.mode is COMPILED) and params.mask_kind not in _FIXED_SIZE,
            "under torch.compile and graph capture it takes no padding, and only lengths or cu_seqlens",
        ),
        (params.dtype not in (torch.float16, torch.bfloat16), "it needs float16 or bfloat16"),
        (
            key_size != value_size or key_size % 8 != 0 or key_size > 256,
            "it needs one head size for keys and values, a multiple of 8 up to 256",
        ),
        (
            params.changes_scores or params.needs_lse or params.has_dropout,
            "it has no dropout, soft-capping, ALiBi, sink logits or log-sum-exp with gradients",
        ),
        (
            params.mask_kind is MaskKind.OTHER,
            "it needs one mask for all heads, of a kind that to_ragged takes",
        ),
    ]
