"""Attention as one call of torch's variable-length FlashAttention."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._core.checks import MAX_LENGTH
from .._core.expression import factors
from .._outputs.counts import count as count_keys
from .._outputs.varlen import varlen_of, varlen_terms
from .choice import MAX_GRID_SIZE, MaskKind, UnsupportedError
from .dense import Result, has_cuda_flash
from .scoring import ScoreOptions

_SPARE_ROWS = 128  # of scratch, which the backward pass adds for each sequence


class Sequences(NamedTuple):
    """What `varlen_attn` takes. `Varlen` explains the fields."""

    indices: Tensor | None  # None if every token is real
    cu_seqlens: Tensor
    max_seqlen: int
    window_size: tuple[int, int]


@functools.cache
def kernel() -> Callable[..., Tensor] | None:
    """`varlen_attn`, set to take grouped heads. None if it is too old to take a window."""
    try:
        function: Callable[..., Tensor] = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    except (ImportError, AttributeError):
        return None
    parameters = inspect.signature(function).parameters
    if not {"window_size", "scale"} <= set(parameters):
        return None
    # Versions without the keyword take them unasked.
    return functools.partial(function, enable_gqa=True) if "enable_gqa" in parameters else function


def is_available(device: torch.device) -> bool:
    return torch.version.hip is None and has_cuda_flash(device.index) and kernel() is not None


def kind_of(request: Request) -> MaskKind:
    """Classifies a mask by what the varlen kernel needs to serve it."""
    geometry, rows, columns = request.geometry, request.geometry.rows, request.geometry.columns
    is_square = geometry.has_int_offsets() and (rows.length, rows.offset) == (columns.length, columns.offset)
    terms = varlen_terms(request.lowered()) if is_square and geometry.heads == 1 else None
    if terms is not None and len(terms.bands) == len(factors(request.lowered())):
        return MaskKind.BAND
    if terms is None or rows.offset != 0:
        return MaskKind.OTHER
    return MaskKind.PADDED if terms.key_flags or terms.key_limits or terms.query_flags else MaskKind.DOCUMENTS


def sequences_of(request: Request, batch: int) -> Sequences | str:
    """The sequences, or why the kernel cannot serve them. Only a band needs no sync."""
    length, terms = request.geometry.rows.length, varlen_terms(request.lowered())
    if batch * length > MAX_LENGTH:
        return "its boundaries are int32"
    if terms is not None and kind_of(request) is MaskKind.BAND:
        boundaries = torch.arange(batch + 1, dtype=torch.int32, device=request.geometry.device) * length
        sequences = Sequences(None, boundaries, length, terms.window_size())
    else:
        try:
            sequences = Sequences(*varlen_of(request, batch))
        except ValueError as error:
            return str(error)
    if (count := len(sequences.cu_seqlens) - 1) > MAX_GRID_SIZE:
        return f"it takes at most {MAX_GRID_SIZE} sequences, got {count}"
    if sequences.indices is None or len(sequences.indices) == batch * length:
        return sequences._replace(indices=None)
    # Every real token sees itself, so any further row with a key is one that varlen would drop.
    rows_with_keys = int(count_keys(request).expand(batch, -1, -1).count_nonzero())
    if count == 0 or rows_with_keys != len(sequences.indices):
        return "it drops padding tokens, and here they see keys or are all that there is"
    return sequences


def check_backward(sequences: Sequences, tokens: int) -> None:
    """Raises if the backward pass's scratch would be far too large."""
    if (len(sequences.cu_seqlens) - 1) * _SPARE_ROWS > 2 * tokens:
        raise UnsupportedError("its sequences are too short")


def attend(sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> Result:
    function, (indices, boundaries, max_seqlen, window) = kernel(), sequences
    assert function is not None
    batch, heads, length, size = query.shape

    def packed(tensor: Tensor) -> Tensor:
        tokens = tensor.expand(batch, -1, -1, -1).transpose(1, 2).flatten(0, 1).contiguous()
        return tokens if indices is None else tokens.index_select(0, indices)

    output = function(
        *map(packed, (query, key, value)),
        *(boundaries, boundaries, max_seqlen, max_seqlen),
        scale=scoring.scale,
        window_size=window,
    )
    if indices is not None:
        output = output.new_zeros(batch * length, heads, size).index_copy(0, indices, output)
    return output.unflatten(0, (batch, length)).transpose(1, 2), None
