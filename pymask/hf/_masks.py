"""The functions that transformers calls for a mask."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat import new_wrapper_tensor
from .._core.checks import FLOATS
from .._core.tracing import ATEN_ONLY, has_values, mode_for
from .._outputs.block_mask import to_block_mask
from .._outputs.dense import write
from .._patterns.functions.sides import KEY, QUERY
from ._args import ParsedArgs, parse_args
from ._deferred import DeferredMask, MaskState, mark
from ._packing import MaskArgs
from ._stats import counts
from ._upstream import Upstream


class MaskBuilders:
    """The mask builders for transformers' registry. Each takes the arguments of the one that it replaces."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    def sdpa(self, *positional: Any, **given: Any) -> Any:
        parsed = self._parse_args(positional, given)
        if parsed is None:
            return self._upstream.sdpa_mask(*positional, **given)
        if self._skips(parsed, given, causal=given.get("allow_is_causal_skip", True)):
            return None
        # Like upstream's, the mask has storage only along the axes that it varies on.
        request = parsed.request()
        rows, columns = parsed.q_len if parsed.axes & QUERY else 1, parsed.kv_len if parsed.axes & KEY else 1
        stored = write(request, (request.geometry.batch, 1, rows, columns))
        return stored.expand(parsed.batch, 1, parsed.q_len, parsed.kv_len)

    def eager(self, *positional: Any, **given: Any) -> Any:
        dtype = given.get("dtype", torch.float32)
        parsed = self._parse_args(positional, given, has_known_dtype=dtype in FLOATS)
        if parsed is None:
            return self._upstream.eager_mask(*positional, **given)
        return None if self._skips(parsed, given, causal=False) else _dense(parsed, dtype)

    def flex_attention(self, *positional: Any, **given: Any) -> Any:
        parsed = self._parse_args(positional, given, counts_rows=True)
        if parsed is None:
            return self._upstream.flex_attention_mask(*positional, **given)
        missing = 0 if parsed.valid is None else parsed.kv_offset + parsed.kv_len - parsed.valid.shape[1]
        if parsed.valid is not None and missing > 0 and self._upstream.flex_drops_full_padding:
            beyond = given["attention_mask"].all().expand(parsed.batch, missing)
            parsed = replace(parsed, valid=torch.cat([parsed.valid, beyond], dim=1))
        request = parsed.request()
        return to_block_mask(replace(request, geometry=replace(request.geometry, batch=parsed.batch)))

    def deferred(self, *positional: Any, **given: Any) -> Any:
        """For `attn_implementation="pymask"`: eager's mask, never skipped, and not built until read."""
        dtype = given.get("dtype", torch.float32)
        parsed = self._parse_args(positional, given, has_known_dtype=dtype in FLOATS)
        if parsed is None:
            built = self._upstream.eager_mask(*positional, **{**given, "allow_is_bidirectional_skip": False})
            return mark(built, _mask_args(given))
        request = parsed.request()
        # `generate` may pass this one to a compiled decode step, which needs a real tensor.
        may_be_compiled = parsed.q_len == 1 and not given.get("allow_is_causal_skip", True)
        if may_be_compiled:
            return _dense(parsed, dtype)
        if not request.geometry.has_values() or new_wrapper_tensor is None:
            return mark(_dense(parsed, dtype), _mask_args(given))
        return DeferredMask(MaskState(request, parsed.batch, dtype, _mask_args(given)))

    def _parse_args(
        self,
        positional: tuple[Any, ...],
        given: dict[str, Any],
        has_known_dtype: bool = True,
        counts_rows: bool = False,
    ) -> ParsedArgs | None:
        parsed, mode = None, mode_for()
        if has_known_dtype and not positional and mode is not ATEN_ONLY:
            parsed = parse_args(self._upstream, given, may_cache=has_values(mode), counts_rows=counts_rows)
        if has_values(mode):  # a counter would recompile traced code
            counts["handed_back" if parsed is None else "native"] += 1
        return parsed

    def _skips(self, parsed: ParsedArgs, given: dict[str, Any], causal: bool) -> bool:
        bidirectional, local_size = given.get("allow_is_bidirectional_skip", False), given.get("local_size")
        if not (causal or bidirectional):
            return False
        return self._upstream.skips(
            causal,
            bidirectional,
            given.get("attention_mask"),
            q_length=parsed.q_len,
            kv_length=parsed.kv_len,
            q_offset=parsed.geometry.q_offset,
            kv_offset=parsed.kv_offset,
            local_attention_size=local_size,
        )


def _mask_args(given: dict[str, Any]) -> MaskArgs:
    past = given["cache_position"][0] if "cache_position" in given else given.get("q_offset", 0)
    valid, size = given.get("attention_mask"), given.get("local_size")
    is_chunked = size is not None and size == getattr(given.get("config"), "attention_chunk_size", None)
    return MaskArgs(
        valid.bool() if valid is not None and valid.dim() == 2 else None,
        past.clone() if isinstance(past, Tensor) else past,  # a static cache advances it in place
        size if is_chunked and not given.get("use_vmap") else None,
    )


def _dense(parsed: ParsedArgs, dtype: torch.dtype) -> Tensor:
    return write(parsed.request(), (parsed.batch, 1, parsed.q_len, parsed.kv_len), dtype)
