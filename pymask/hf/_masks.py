"""The functions that transformers calls for a mask."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._backends.native import all_nonzero
from .._compat import new_wrapper_tensor
from .._core.checks import FLOATS
from .._core.tracing import ATEN_ONLY, EAGER, has_values, mode_for
from .._outputs.block_mask import to_block_mask
from .._outputs.dense import write
from .._patterns.functions.sides import KEY, QUERY, SAMPLE
from ._call import Call, understand
from ._deferred import DeferredMask, Source, mark
from ._packing import Asked
from ._stats import counts
from ._stock import Stock


class MaskServer:
    """Each method takes the arguments of the stock function that it replaces."""

    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    def sdpa(self, *positional: Any, **given: Any) -> Any:
        call = self._understand(positional, given)
        if call is None:
            return self._stock.sdpa_mask(*positional, **given)
        if self._skips(call, given, given.get("allow_is_causal_skip", True)):
            return None
        if call.axes == SAMPLE | QUERY | KEY:
            return _whole(call, torch.bool)
        # Like stock's, the mask has storage only along the axes that it varies on.
        request = call.request()
        rows, columns = call.q_len if call.axes & QUERY else 1, call.kv_len if call.axes & KEY else 1
        stored = write(request, (request.geometry.batch, 1, rows, columns))
        return stored.expand(call.batch, 1, call.q_len, call.kv_len)

    def eager(self, *positional: Any, **given: Any) -> Any:
        dtype = given.get("dtype", torch.float32)
        call = self._understand(positional, given, dtype in FLOATS)
        if call is None:
            return self._stock.eager_mask(*positional, **given)
        return None if self._skips(call, given, False) else _whole(call, dtype)

    def flex_attention(self, *positional: Any, **given: Any) -> Any:
        call = self._understand(positional, given, counts_rows=True)
        if call is None:
            return self._stock.flex_attention_mask(*positional, **given)
        missing = 0 if call.valid is None else call.kv_offset + call.kv_len - call.valid.shape[1]
        if call.valid is not None and missing > 0 and self._stock.flex_drops_full_padding:
            beyond = given["attention_mask"].all().expand(call.batch, missing)
            call = replace(call, valid=torch.cat([call.valid, beyond], dim=1))
        request = call.request()
        return to_block_mask(replace(request, geometry=replace(request.geometry, batch=call.batch)), 128)

    def deferred(self, *positional: Any, **given: Any) -> Any:
        """For `attn_implementation="pymask"`: eager's mask, never skipped, and not built until read."""
        dtype = given.get("dtype", torch.float32)
        call = self._understand(positional, given, dtype in FLOATS)
        if call is None:
            built = self._stock.eager_mask(*positional, **{**given, "allow_is_bidirectional_skip": False})
            return mark(built, _asked(given))
        request = call.request()
        # `generate` may pass this one to a compiled decode step, which needs a real tensor.
        may_be_compiled = call.q_len == 1 and not given.get("allow_is_causal_skip", True)
        if may_be_compiled:
            return _whole(call, dtype)
        if not request.geometry.has_values() or new_wrapper_tensor is None:
            return mark(_whole(call, dtype), _asked(given))
        return DeferredMask(Source(request, call.batch, dtype, _asked(given)))

    def _understand(
        self,
        positional: tuple[Any, ...],
        given: dict[str, Any],
        possible: bool = True,
        counts_rows: bool = False,
    ) -> Call | None:
        call, mode = None, mode_for()
        if possible and not positional and mode is not ATEN_ONLY:
            call = understand(self._stock, given, has_values(mode), counts_rows)
        if has_values(mode):  # a counter would recompile traced code
            counts["handed_back" if call is None else "native"] += 1
        return call

    def _skips(self, call: Call, given: dict[str, Any], causal: bool) -> bool:
        bidirectional, local_size = given.get("allow_is_bidirectional_skip", False), given.get("local_size")
        if not (causal or bidirectional):
            return False
        # Stock's rules cost more than the mask. In every version, either of these rules a skip out.
        if has_values(mode_for()) and (
            (local_size is not None and call.kv_len >= local_size) or _is_padded(call)
        ):
            return False
        return self._stock.skips(
            causal,
            bidirectional,
            given.get("attention_mask"),
            q_length=call.q_len,
            kv_length=call.kv_len,
            q_offset=call.q_offset,
            kv_offset=call.kv_offset,
            local_attention_size=local_size,
        )


def _asked(given: dict[str, Any]) -> Asked:
    past = given["cache_position"][0] if "cache_position" in given else given.get("q_offset", 0)
    valid, size = given.get("attention_mask"), given.get("local_size")
    is_chunked = size is not None and size == getattr(given.get("config"), "attention_chunk_size", None)
    return Asked(
        valid.bool() if valid is not None and valid.dim() == 2 else None,
        past.clone() if isinstance(past, Tensor) else past,  # a static cache advances it in place
        size if is_chunked and not given.get("use_vmap") else None,
    )


def _whole(call: Call, dtype: torch.dtype) -> Tensor:
    return write(call.request(), (call.batch, 1, call.q_len, call.kv_len), dtype)


def _is_padded(call: Call) -> bool:
    """Whether CPU padding surely hides a key that any skip needs: the first Q, or all when decoding."""
    valid = call.valid
    if valid is None or not valid.is_cpu or mode_for((valid,)) is not EAGER:
        return False
    decoding = call.q_len == 1 and isinstance(call.q_offset, int) and call.q_offset > 0
    end = call.kv_offset + (call.kv_len if decoding else min(call.q_len, call.kv_len))
    return end <= valid.shape[1] and not all_nonzero(valid, call.kv_offset, end, is_eager=True)
