"""A short way to the commonest mask: one window and a tokenizer's padding, with int offsets.

A decode step's mask takes a few microseconds to write, far less than the general path takes to
check and lower it. This path raises nothing. For anything unusual it returns None, and the general
path serves the call or says what is wrong with it.
"""

import torch
from torch import Tensor

from . import _backend
from ._checks import FLOATS, MAX_LENGTH, MAX_OFFSET, hidden_value
from ._formula import Formula, Leaf, Pair
from ._operands import INTEGERS
from ._ops import cell_bits
from ._tracing import PLAIN, mode_for

_HIDDEN = {torch.bool: 0} | {dtype: cell_bits(hidden_value(None, dtype), dtype) for dtype in FLOATS}
_PADDING_DTYPES = INTEGERS | {torch.bool}
_MOST_CELLS = 2**24  # beyond this the general path's cost no longer shows


def padded_window(
    valid: Tensor,
    left: int | None,
    right: int | None,
    batch: int | None,
    q_len: object,
    kv_len: object,
    q_offset: object,
    kv_offset: object,
    dtype: object,
) -> Tensor | None:
    """`q - left <= k <= q + right and valid[b, k]`. None for `batch` or `q_offset` takes the default."""
    if mode_for((valid,)) is not PLAIN or _backend.import_problem:
        return None
    if not (
        type(q_len) is int and type(kv_len) is int and type(kv_offset) is int and type(dtype) is torch.dtype
    ):
        return None
    if q_offset is None:
        q_offset = kv_offset + kv_len - q_len
    if (
        type(q_offset) is not int
        or dtype not in _HIDDEN
        or valid.layout is not torch.strided
        or valid.is_nested
    ):
        return None
    shape = valid.shape
    if len(shape) != 2 or shape[1] > MAX_LENGTH or valid.dtype not in _PADDING_DTYPES:
        return None
    if batch is not None and batch != shape[0]:
        return None
    if not (0 <= q_offset <= MAX_OFFSET and 0 <= kv_offset <= MAX_OFFSET and q_len > 0 and kv_len > 0):
        return None
    if not 0 < shape[0] * q_len * kv_len <= _MOST_CELLS:
        return None
    if shape[1] < kv_offset + kv_len and shape[1] < q_offset + q_len:
        return None
    if not (valid.is_cpu or (valid.is_cuda and _backend.is_known_to_work(valid.get_device()))):
        return None
    out = torch.empty(shape[0], 1, q_len, kv_len, dtype=dtype, device=valid.device)
    return (
        out
        if _backend.extension.padded_window(out, valid, left, right, q_offset, kv_offset, _HIDDEN[dtype])
        else None
    )


def with_padding(
    pattern: Formula,
    valid: Tensor,
    q_len: object,
    kv_len: object,
    q_offset: object,
    kv_offset: object,
    dtype: object,
) -> Tensor | None:
    if not isinstance(pattern, Leaf) or pattern.at is not None:
        return None
    kind, given = pattern.kind, pattern.arguments
    if kind == "causal":
        left, right = None, 0
    elif kind == "sliding_window" and given["sinks"] == 0:
        left, right = given["size"] - 1, 0
    elif kind == "window":
        left, right = given["left"], given["right"]
    else:
        return None
    return padded_window(valid, left, right, None, q_len, kv_len, q_offset, kv_offset, dtype)


def from_formula(
    formula: Formula, q_len: object, kv_len: object, q_offset: object, kv_offset: object, dtype: object
) -> Tensor | None:
    if isinstance(formula, Pair) and formula.is_and:
        for pattern, padding in ((formula.left, formula.right), (formula.right, formula.left)):
            valid = padding.arguments.get("valid") if isinstance(padding, Leaf) else None
            if valid is not None and not valid.portable:
                return with_padding(pattern, valid.tensor, q_len, kv_len, q_offset, kv_offset, dtype)
    return None
