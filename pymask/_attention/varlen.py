"""Attention as one call of torch's variable-length FlashAttention."""

import functools
import importlib
import inspect
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._compat import constant_when_compiled
from .._core.checks import MAX_LENGTH
from .._core.primitives import SameSegment
from .._core.tracing import statically_known_true
from .._outputs.ragged import Ragged, fixed_size, to_ragged
from .._outputs.varlen_terms import varlen_terms
from .choice import FEW_ROWS, MAX_GRID_SIZE, MaskKind, UnsupportedError
from .dense import Result, has_cuda_flash
from .scoring import ScoreOptions

_SPARE_ROWS = 128  # of scratch, which the backward pass adds for each sequence
_MAX_COPIES = 4  # of the keys, where sequences share them


class Sequences(NamedTuple):
    ragged: Ragged
    is_real: Tensor | None = None  # `[B, L]`, if it lists tokens that are in no document


@functools.cache
def _parameters() -> tuple[str, ...]:
    try:
        return tuple(
            inspect.signature(importlib.import_module("torch.nn.attention.varlen").varlen_attn).parameters
        )
    except (ImportError, AttributeError):
        return ()


@constant_when_compiled
def kernel_takes(name: str) -> bool:
    return name in _parameters()


def is_available(device: torch.device) -> bool:
    has_kernel = kernel_takes("window_size") and kernel_takes("scale")
    return torch.version.hip is None and has_cuda_flash(device.index) and has_kernel


def kind_of(request: Request) -> MaskKind:
    """Classifies a mask by what the varlen kernel needs to serve it."""
    geometry, rows, columns = request.geometry, request.geometry.rows, request.geometry.columns
    terms, known = varlen_terms(request.lowered()) if geometry.heads == 1 else None, statically_known_true
    if terms is None:
        return MaskKind.OTHER
    if terms.padding or terms.query_padding:
        return MaskKind.PADDED
    ends_together = geometry.has_int_offsets() and known(
        rows.offset + rows.length == columns.offset + columns.length
    )
    if ends_together and terms.shared is None:
        if not terms.documents and known(rows.length <= columns.length):
            return MaskKind.BAND
        if [type(test) for test in terms.documents] == [SameSegment] and known(rows.length == columns.length):
            return MaskKind.BOUNDARIES
    return MaskKind.DOCUMENTS if any(test.reads_tensors() for test in terms.documents) else MaskKind.PADDED


def sequences_of(request: Request, batch: int) -> Sequences | str:
    """The sequences, or why the kernel cannot serve them. Unless values can be read, their room is fixed."""
    geometry, terms, kind = request.geometry, varlen_terms(request.lowered()), kind_of(request)
    assert terms is not None
    _, _, q_len, kv_len = geometry.shape()
    if statically_known_true(batch * q_len > MAX_LENGTH) or statically_known_true(
        batch * kv_len > MAX_LENGTH
    ):
        return "its boundaries are int32"
    if kind is MaskKind.BAND:
        steps = torch.arange(batch + 1, dtype=torch.int32, device=geometry.device)
        of_rows = steps * q_len
        of_keys = of_rows if statically_known_true(q_len == kv_len) else steps * kv_len
        found = Sequences(Ragged(None, None, of_rows, of_keys, q_len, kv_len, terms.window_size()))
    elif not geometry.may_read_values(allow_sync=True):
        (segments,) = terms.documents
        assert isinstance(segments, SameSegment)
        # The tokens before the first boundary and after the last are a sequence each.
        found = Sequences(
            *fixed_size(request, terms, batch, batch * (segments.boundaries.shape[-1] + 1), None)
        )
    else:
        try:
            found = Sequences(to_ragged(request, batch))
        except ValueError as error:
            return str(error)
    count = found.ragged.cu_seqlens_q.shape[0] - 1
    if count > MAX_GRID_SIZE:
        return f"it takes at most {MAX_GRID_SIZE} sequences, got {count}"
    return found if count > 0 else "no row sees a key"


def check_memory(sequences: Sequences, query: Tensor, key: Tensor, needs_grad: bool) -> None:
    """Raises if the gathered keys, or the backward pass's scratch, would be far larger than the inputs."""
    ragged, batch = sequences.ragged, query.shape[0]
    if ragged.columns is not None and len(ragged.columns) > _MAX_COPIES * batch * key.shape[2]:
        raise UnsupportedError("its sequences share too many keys")
    (left, _), q_len, kv_len = ragged.window_size, query.shape[2], key.shape[2]
    if q_len < kv_len and (q_len <= FEW_ROWS or (left >= 0 and kv_len > _MAX_COPIES * (q_len + left))):
        raise UnsupportedError("it would copy a cache for too little work")
    if needs_grad and (ragged.cu_seqlens_q.shape[0] - 1) * _SPARE_ROWS > 2 * batch * query.shape[2]:
        raise UnsupportedError("its sequences are too short")


def attend(sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions) -> Result:
    from torch.nn.attention.varlen import varlen_attn

    ragged, is_real = sequences
    options = ragged.kwargs("torch")
    if kernel_takes("enable_gqa"):  # versions without the keyword take grouped heads unasked
        options["enable_gqa"] = True
    output = varlen_attn(*ragged.gather(query, key, value), scale=scoring.scale, **options)
    assert isinstance(output, Tensor)
    output = ragged.scatter(output, like=query)
    return output if is_real is None else output * is_real[:, None, :, None], None
