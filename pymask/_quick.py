"""A short way to the commonest mask: one window and a tokenizer's padding, with int offsets.

A decode step's mask takes a few microseconds to write, far less than the general path takes to
check and lower it. This path refuses nothing. For anything unusual it returns None, and the general
path serves the call or says what is wrong with it. csrc/quick.cpp does most of the looking.
"""

import torch
from torch import Tensor

from . import _backend
from ._checks import FLOATS, hidden_value
from ._formula import Formula, Leaf, Pair
from ._ops import cell_bits
from ._tracing import PLAIN, mode_for

_HIDDEN: dict[object, int] = {dtype: cell_bits(hidden_value(None, dtype), dtype) for dtype in FLOATS}
_HIDDEN[torch.bool] = 0


def padded(
    pattern: Formula,
    valid: Tensor,
    q_len: object,
    kv_len: object,
    q_offset: object,
    kv_offset: object,
    dtype: object,
) -> Tensor | None:
    """`pattern & padding(valid)`. None for `q_offset` takes the default."""
    if type(pattern) is not Leaf or pattern.at is not None or type(dtype) is not torch.dtype:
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
    if mode_for((valid,)) is not PLAIN or _backend.import_problem or dtype not in _HIDDEN:
        return None
    if not (valid.is_cpu or (valid.is_cuda and _backend.is_known_to_work(valid.get_device()))):
        return None
    return _backend.extension.padded_window(
        valid, left, right, q_len, kv_len, q_offset, kv_offset, dtype, _HIDDEN[dtype]
    )


def from_formula(
    formula: Formula, q_len: object, kv_len: object, q_offset: object, kv_offset: object, dtype: object
) -> Tensor | None:
    if type(formula) is Pair and formula.is_and:
        for pattern, padding in ((formula.left, formula.right), (formula.right, formula.left)):
            valid = padding.arguments.get("valid") if type(padding) is Leaf else None
            if valid is not None and not valid.portable:
                return padded(pattern, valid.tensor, q_len, kv_len, q_offset, kv_offset, dtype)
    return None
