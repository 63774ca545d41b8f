"""Parses the arguments that transformers gives a mask builder."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._core.expression import all_of
from .._core.operands import ATTENTION_MASK, Operand
from .._core.pattern import Formula
from .._patterns.functions.sides import KEY, QUERY, SAMPLE
from .._patterns.padding import Padding
from .._patterns.windows import Causal
from ._mask_function import to_pattern
from ._upstream import Upstream


@dataclass(slots=True)
class ParsedArgs:
    pattern: Formula  # the mask function, without the padding
    valid: Tensor | None  # the padding, a bool [B, N]
    axes: int  # which of SAMPLE, QUERY and KEY the mask varies with
    batch: int
    q_len: int
    kv_len: int
    kv_offset: int
    geometry: GeometryArgs

    def request(self) -> Request:
        formula = self.pattern
        if self.valid is not None:
            formula = all_of(formula, Padding(Operand(ATTENTION_MASK, self.valid)))
        return bind(formula, self.geometry, trusted=True)


def parse_args(
    upstream: Upstream, given: dict[str, Any], *, may_cache: bool, counts_rows: bool
) -> ParsedArgs | None:
    """Reads a mask builder's keywords. It gives None for whatever pymask might not build as upstream does.

    With `counts_rows`, upstream reads only the first cache position.
    """
    batch, kv_len, kv_offset = given["batch_size"], given["kv_length"], given.get("kv_offset", 0)
    if "cache_position" in upstream.parameters:
        q_indices, q_offset = given["cache_position"], None
        q_len, device = q_indices.shape[0], q_indices.device
        if counts_rows:
            q_indices, q_offset = None, given["cache_position"][0]
    else:
        q_indices, q_offset = None, given.get("q_offset", 0)
        q_len, device = given["q_length"], given.get("device", "cpu")
    # Upstream would index from the end at a negative position. A tensor is a cache's length.
    if isinstance(q_offset, int):
        if q_offset < 0:
            return None
    elif q_offset is not None and not (isinstance(q_offset, Tensor) and q_offset.numel() == 1):
        return None
    if not (isinstance(kv_len, int) and isinstance(kv_offset, int)) or kv_offset < 0:
        return None

    geometry = GeometryArgs(q_len, kv_len, q_offset, q_indices, kv_offset, device=device)
    parsed = ParsedArgs(Causal(), None, QUERY | KEY, batch, q_len, kv_len, kv_offset, geometry)
    function = given.get("mask_function", upstream.causal_function)
    if function is not upstream.causal_function:
        pattern = to_pattern(function, batch, parsed.request, may_cache)
        if pattern is None:
            return None
        parsed.pattern, parsed.axes = pattern, pattern.axes & (SAMPLE | QUERY | KEY)

    valid = given.get("attention_mask")
    if valid is not None:
        if valid.dtype is not torch.bool or valid.dim() != 2 or valid.shape[0] < batch:
            return None
        parsed.valid = valid if valid.shape[0] == batch else valid[:batch]
        parsed.axes |= SAMPLE | KEY
    return parsed
