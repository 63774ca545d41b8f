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
from .._core.primitives import Band, KeyBelow, KeyFlag, SameSegment
from .._outputs.varlen import tightest, varlen_of
from .choice import MAX_GRID_SIZE, MaskKind, UnsupportedError
from .dense import Result
from .scoring import ScoreOptions

_SPARE_ROWS = 128


class Sequences(NamedTuple):
    indices: Tensor | None  # of the real tokens. None if all are real
    cu_seqlens: Tensor
    longest: int
    window: tuple[int, int]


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


def kind_of(request: Request) -> MaskKind:
    geometry = request.geometry
    rows, columns = geometry.rows, geometry.columns
    is_square = geometry.has_int_offsets() and (rows.length, rows.offset) == (columns.length, columns.offset)
    if not is_square or geometry.heads != 1:
        return MaskKind.OTHER
    forms = {_form_of_factor(test) for test in factors(request.lowered())}
    if forms <= {MaskKind.BAND}:
        return MaskKind.BAND
    if MaskKind.OTHER in forms or rows.offset != 0:
        return MaskKind.OTHER
    return MaskKind.PADDED if MaskKind.PADDED in forms else MaskKind.DOCUMENTS


def _form_of_factor(test: object) -> MaskKind:
    if isinstance(test, Band) and test.on_positions():
        return MaskKind.BAND
    if isinstance(test, SameSegment) or (isinstance(test, Band) and test.shared_ids() is not None):
        return MaskKind.DOCUMENTS
    return MaskKind.PADDED if isinstance(test, (KeyFlag, KeyBelow)) and test.is_padding else MaskKind.OTHER


def sequences_of(request: Request, batch: int) -> Sequences | str:
    """The sequences, or why the kernel cannot serve them. Only a band needs no sync."""
    try:
        sequences = _sequences_of(request, batch)
    except UnsupportedError as error:
        return str(error)
    count = len(sequences.cu_seqlens) - 1
    return sequences if count <= MAX_GRID_SIZE else f"it takes at most {MAX_GRID_SIZE} sequences, got {count}"


def suits_backward(sequences: Sequences, tokens: int) -> bool:
    """Whether the backward pass's scratch stays small. It has spare rows for each sequence."""
    return (len(sequences.cu_seqlens) - 1) * _SPARE_ROWS <= 2 * tokens


def _sequences_of(request: Request, batch: int) -> Sequences:
    length = request.geometry.rows.length
    if batch * length > MAX_LENGTH:
        raise UnsupportedError("its boundaries are int32")
    if kind_of(request) is MaskKind.BAND:
        bands = [test for test in factors(request.lowered()) if isinstance(test, Band)]
        window = tightest([band.left for band in bands]), tightest([band.right for band in bands])
        boundaries = torch.arange(batch + 1, dtype=torch.int32, device=request.geometry.device) * length
        return Sequences(None, boundaries, length, window)
    try:
        indices, *rest = varlen_of(request, batch)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    if len(indices) == batch * length:
        return Sequences(None, *rest)  # type: ignore[arg-type]
    # Every real token sees itself, so any further row with a key is one that varlen would drop.
    counts = request.backend.row_runs(request, 0)[0]
    if len(indices) == 0 or int(counts.expand(batch, -1, -1).count_nonzero()) != len(indices):
        raise UnsupportedError("it drops padding tokens, and here they see keys or are all that there is")
    return Sequences(indices, *rest)  # type: ignore[arg-type]


def attend(sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> Result:
    function, (indices, boundaries, longest, window) = kernel(), sequences
    assert function is not None
    batch, heads, length, size = query.shape

    def packed(tensor: Tensor) -> Tensor:
        tokens = tensor.expand(batch, -1, -1, -1).transpose(1, 2).flatten(0, 1).contiguous()
        return tokens if indices is None else tokens.index_select(0, indices)

    output = function(
        *map(packed, (query, key, value)),
        *(boundaries, boundaries, longest, longest),
        scale=scoring.scale,
        window_size=window,
    )
    if indices is not None:
        output = output.new_zeros(batch * length, heads, size).index_copy(0, indices, output)
    return output.unflatten(0, (batch, length)).transpose(1, 2), None
