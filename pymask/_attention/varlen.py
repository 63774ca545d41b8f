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
from .choice import Form, Unserved
from .dense import Result
from .scoring import Scoring


class Sequences(NamedTuple):
    indices: Tensor | None  # of the real tokens. None if all are real
    cu_seqlens: Tensor
    longest: int
    window: tuple[int, int]


@functools.cache
def kernel() -> tuple[Callable[..., Tensor], bool] | None:
    """`varlen_attn` and whether it takes grouped heads. None if it is too old to take a window."""
    try:
        function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    except (ImportError, AttributeError):
        return None
    parameters = inspect.signature(function).parameters
    return (function, "enable_gqa" in parameters) if {"window_size", "scale"} <= set(parameters) else None


def form_of(request: Request) -> Form:
    geometry = request.geometry
    rows, columns = geometry.rows, geometry.columns
    is_square = geometry.has_int_offsets() and (rows.length, rows.offset) == (columns.length, columns.offset)
    if not is_square or geometry.heads != 1:
        return Form.OTHER
    forms = {_form_of_factor(test) for test in factors(request.lowered())}
    if forms <= {Form.BAND}:
        return Form.BAND
    if Form.OTHER in forms or rows.offset != 0:
        return Form.OTHER
    return Form.PADDED if Form.PADDED in forms else Form.DOCUMENTS


def _form_of_factor(test: object) -> Form:
    if isinstance(test, Band) and test.on_positions():
        return Form.BAND
    if isinstance(test, SameSegment) or (isinstance(test, Band) and test.shared_ids() is not None):
        return Form.DOCUMENTS
    return Form.PADDED if isinstance(test, (KeyFlag, KeyBelow)) and test.is_padding else Form.OTHER


def sequences_of(request: Request, batch: int) -> Sequences:
    """Only a band needs no sync."""
    length = request.geometry.rows.length
    if batch * length > MAX_LENGTH:
        raise Unserved("its boundaries are int32")
    if form_of(request) is Form.BAND:
        bands = [test for test in factors(request.lowered()) if isinstance(test, Band)]
        window = tightest([band.left for band in bands]), tightest([band.right for band in bands])
        boundaries = torch.arange(batch + 1, dtype=torch.int32, device=request.geometry.device) * length
        return Sequences(None, boundaries, length, window)
    try:
        indices, *rest = varlen_of(request, batch)
    except ValueError as error:
        raise Unserved(str(error)) from None
    if len(indices) == batch * length:
        return Sequences(None, *rest)  # type: ignore[arg-type]
    # Every real token sees itself, so any further row with a key is one that varlen would drop.
    counts = request.backend.row_runs(request, 0)[0]
    if len(indices) == 0 or int(counts.expand(batch, -1, -1).count_nonzero()) != len(indices):
        raise Unserved("it drops padding tokens, and here they see keys or are all that there is")
    return Sequences(indices, *rest)  # type: ignore[arg-type]


def attend(sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Result:
    found = kernel()
    assert found is not None
    (function, takes_groups), (indices, boundaries, longest, window) = found, sequences
    batch, heads, length, size = query.shape
    is_grouped = key.shape[1] != heads

    def packed(tensor: Tensor) -> Tensor:
        if not takes_groups and tensor.shape[1] != heads:
            tensor = tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
        tokens = tensor.expand(batch, -1, -1, -1).transpose(1, 2).flatten(0, 1).contiguous()
        return tokens if indices is None else tokens.index_select(0, indices)

    output = function(
        *map(packed, (query, key, value)),
        *(boundaries, boundaries, longest, longest),
        scale=scoring.scale,
        window_size=window,
        **({"enable_gqa": True} if is_grouped and takes_groups else {}),
    )
    if indices is not None:
        output = output.new_zeros(batch * length, heads, size).index_copy(0, indices, output)
    return output.unflatten(0, (batch, length)).transpose(1, 2), None
