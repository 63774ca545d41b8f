"""The functions that transformers calls for a mask."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _dense
from .._block_mask import to_block_mask
from .._checks import LOWEST, MAX_PATTERNS
from .._formula import Formula, Leaf, Not, Pair
from .._operands import ATTENTION_MASK, Operand
from .._proofs import all_nonzero
from .._request import Request, resolve
from .._tracing import PLAIN, is_exporting, is_jit_tracing
from ._deferred import DeferredMask
from ._recover import recover
from ._stock import Stock
from ._symbols import KEY, QUERY, SAMPLE

counts = {"native": 0, "handed_back": 0}

_CAUSAL, _FULL = Leaf("causal", {}), Leaf("full", {})


class MaskServer:
    """Each method takes the arguments of the stock function that it replaces."""

    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    def sdpa(self, *positional: Any, **call: Any) -> Any:
        understood = self._understand(positional, call)
        if understood is None:
            return self._stock.sdpa_mask(*positional, **call)
        request, axes = understood
        if self._skips(request, call, call.get("allow_is_causal_skip", True)):
            return None
        if axes == SAMPLE | QUERY | KEY:
            return _dense.write(request, call["batch_size"], torch.bool, 0.0)
        # Like stock's, the mask has storage only along the axes that it varies on.
        shape = (call["batch_size"], 1, request.q_len, request.kv_len)
        if not axes & QUERY:
            request = replace(request, q_len=1, q_shift=None, q_indices=None)
        if not axes & KEY:
            request = replace(request, kv_len=1)
        return _dense.write(request, request.batch, torch.bool, 0.0).expand(shape)

    def eager(self, *positional: Any, **call: Any) -> Any:
        dtype = call.get("dtype", torch.float32)
        understood = self._understand(positional, call, dtype in LOWEST)
        if understood is None:
            return self._stock.eager_mask(*positional, **call)
        if self._skips(understood[0], call, False):
            return None
        return _dense.write(understood[0], call["batch_size"], dtype, LOWEST[dtype])

    def flex_attention(self, *positional: Any, **call: Any) -> Any:
        understood = self._understand(positional, call)
        if understood is None:
            return self._stock.flex_attention_mask(*positional, **call)
        request = understood[0]
        if request.q_indices is not None:  # here stock reads only the first cache position
            first = request.q_indices.tensor[:1] + torch.arange(request.q_len, device=request.device)
            request = replace(request, q_indices=Operand(request.q_indices.role, first))
        return to_block_mask(replace(request, batch=call["batch_size"]), 128)

    def deferred(self, *positional: Any, **call: Any) -> Any:
        """For `attn_implementation="pymask"`: eager's mask, never skipped, and not built until read."""
        dtype = call.get("dtype", torch.float32)
        understood = self._understand(positional, call, dtype in LOWEST)
        if understood is None:
            return self._stock.eager_mask(*positional, **{**call, "allow_is_bidirectional_skip": False})
        request = understood[0]
        # `generate` may pass this one to a compiled decode step, which needs a real tensor.
        may_be_compiled = request.q_len == 1 and not call.get("allow_is_causal_skip", True)
        if may_be_compiled or not request.is_eager():
            return _dense.write(request, call["batch_size"], dtype, LOWEST[dtype])
        return DeferredMask.of(request, call["batch_size"], dtype)

    def _understand(
        self, positional: tuple[Any, ...], call: dict[str, Any], possible: bool = True
    ) -> tuple[Request, int] | None:
        """The request and the axes that it varies on, or None to hand it back."""
        understood = None
        if possible and not positional and not is_exporting() and not is_jit_tracing():
            understood = self._request(call)
        if not is_compiling():  # a counter would recompile traced code
            counts["handed_back" if understood is None else "native"] += 1
        return understood

    def _request(self, call: dict[str, Any]) -> tuple[Request, int] | None:
        batch, kv_len, kv_offset = call["batch_size"], call["kv_length"], call.get("kv_offset", 0)
        if "cache_position" in self._stock.parameters:
            q_indices, q_offset = call["cache_position"], None
            q_len, device = q_indices.shape[0], q_indices.device
        else:
            q_indices, q_offset = None, call.get("q_offset", 0)
            q_len, device = call["q_length"], call.get("device", "cpu")
        # A negative position would index from the end in stock. A tensor is a cache's length.
        if isinstance(q_offset, Tensor):
            if q_offset.numel() != 1:
                return None
        elif q_offset is not None and q_offset < 0:
            return None
        if isinstance(kv_len, Tensor) or isinstance(kv_offset, Tensor) or kv_offset < 0:
            return None

        function = call.get("mask_function", self._stock.causal_function)
        formula: Formula = _CAUSAL
        axes = QUERY | KEY
        if function is not self._stock.causal_function:
            queries_end = None if q_offset is None or isinstance(q_offset, Tensor) else q_offset + q_len
            truth = recover(function, batch, queries_end, kv_offset + kv_len)
            if truth is None:
                return None
            axes = truth.axes
            formula = (
                truth.formula
                if not isinstance(truth.formula, bool)
                else _FULL
                if truth.formula
                else Not(_FULL)
            )

        valid = call.get("attention_mask")
        if valid is not None:
            if valid.dtype is not torch.bool or valid.dim() != 2 or valid.shape[0] < batch:
                return None
            if formula.size == MAX_PATTERNS:
                return None
            padding = Operand(ATTENTION_MASK, valid if valid.shape[0] == batch else valid[:batch])
            formula, axes = Pair(formula, Leaf("padding", {"valid": padding}), True), axes | SAMPLE | KEY
        return resolve(
            formula, q_len, kv_len, q_offset, q_indices, kv_offset, device, "auto", trusted=True
        ), axes

    def _skips(self, request: Request, call: dict[str, Any], causal: bool) -> bool:
        bidirectional = call.get("allow_is_bidirectional_skip", False)
        if not (causal or bidirectional):
            return False
        valid, local_size = call.get("attention_mask"), call.get("local_size")
        # Stock's rules cost more than the mask. In every version, either of these rules a skip out.
        if request.mode is PLAIN:
            if local_size is not None and request.kv_len >= local_size:
                return False
            if valid is not None and valid.is_cpu and request.q_len > 0 and _starts_padded(request, valid):
                return False
        return self._stock.skips(
            causal,
            bidirectional,
            valid,
            q_length=request.q_len,
            kv_length=request.kv_len,
            q_offset=call.get("q_offset", 0),
            kv_offset=request.kv_offset,
            local_attention_size=local_size,
        )


def _starts_padded(request: Request, valid: Tensor) -> bool:
    """Whether padding hides one of the keys that any skip needs: all for one query, else the first Q."""
    needed = (
        request.kv_len if request.q_len == 1 and request.q_offset > 0 else min(request.q_len, request.kv_len)
    )
    end = request.kv_offset + needed
    return end > valid.shape[1] or not all_nonzero(request, valid, request.kv_offset, end)
