"""The functions that transformers calls for a mask."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.binding import GeometryArgs, bind, concrete_device
from .._core.checks import FLOATS
from .._core.expression import all_of
from .._core.pattern import Formula
from .._core.tracing import ATEN_ONLY, has_values, mode_for
from .._outputs.dense import write
from .._patterns.documents import DocumentIds
from .._patterns.functions.sides import KEY, QUERY
from .._patterns.windows import Causal
from . import _calls
from ._args import ParsedArgs, parse_args
from ._dense_mask import additive, within
from ._layer_masks import CHUNKED, COMPLETE, SLIDING, Keys, Layer, in_form, layer_formula
from ._packing import Packing, Tokens, crossed, find_documents
from ._stats import counts, note_dense
from ._threads import thread
from ._upstream import Upstream


class Asked(NamedTuple):
    """What `create_causal_mask` or the like was given, and does not pass on."""

    position_ids: Any = None
    is_cross: bool = False
    has_cache: bool = True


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
        if self._skips(parsed, given, causal=False):
            return None
        return write(parsed.request(), (parsed.batch, 1, parsed.q_len, parsed.kv_len), dtype)

    def flex_attention(self, *positional: Any, **given: Any) -> Any:
        parsed = self._parse_args(positional, given, counts_rows=True)
        if parsed is None:
            return self._upstream.flex_attention_mask(*positional, **given)
        missing = 0 if parsed.valid is None else parsed.kv_offset + parsed.kv_len - parsed.valid.shape[1]
        if parsed.valid is not None and missing > 0 and self._upstream.flex_drops_full_padding:
            beyond = given["attention_mask"].all().expand(parsed.batch, missing)
            parsed = replace(parsed, valid=torch.cat([parsed.valid, beyond], dim=1))
        return in_form(parsed.request(), "flex_attention", parsed.batch, torch.float32, is_lazy=False)

    def expect(self, arguments: dict[str, Any], valid: Any) -> Any:
        """Notes the arguments of `create_causal_mask` or the like, which is about to call `lazy`."""
        is_cross = arguments.get("encoder_hidden_states") is not None
        thread.state.asked = Asked(
            arguments.get("position_ids"), is_cross, _calls.cache_of(arguments) is not None
        )
        return valid

    def ready(self, arguments: dict[str, Any], mask: Any) -> Any:
        """Passes on a 4D mask. T5Gemma 2 joins it to one of ours, which would make bools 0 and 1."""
        is_joined = arguments["config"].model_type.startswith("t5gemma2")
        if is_joined and isinstance(mask, Tensor) and mask.dtype is torch.bool:
            return additive(mask, arguments["inputs_embeds"].dtype)
        return mask

    def lazy(self, *positional: Any, **given: Any) -> Any:
        """For `attn_implementation="pymask"`: eager's mask with the call's documents, and never skipped."""
        dtype, config, tokens = given.get("dtype", torch.float32), given.get("config"), _tokens(given)
        call, keys = _calls.running(config), Keys(given["kv_length"], given.get("kv_offset", 0))
        ids, documents = _documents(call, config, tokens, keys)
        if call is not None and ids is not None and tokens.can_be_read():
            _calls.warn_of_limits(call, tokens)  # a direct `forward` runs no hook
        if call is not None and call.limits.is_dense:
            note_dense(
                type(call.model).__name__, "it adds the mask to scores of its own", tokens.q_len, keys.length
            )
        parsed = self._parse_args(positional, given, has_known_dtype=dtype in FLOATS)
        if ids is not None and (chunk_size := _chunk_size(given)):
            formula = layer_formula(Causal(), Layer(CHUNKED, chunk_size), tokens, ids)
            args = GeometryArgs(
                tokens.q_len, keys.length, tokens.past, kv_offset=keys.offset, device=tokens.device
            )
            request = bind(formula, args, trusted=True)
        elif parsed is None:
            built = self._upstream.eager_mask(*positional, **{**given, "allow_is_bidirectional_skip": False})
            return built if documents is None else within(built, documents)
        else:
            request = (
                parsed if documents is None else replace(parsed, pattern=all_of(parsed.pattern, documents))
            ).request()
        # A compiled decode step would record a CUDA graph for each offset that a lazy mask holds.
        if tokens.q_len == 1 and not given.get("allow_is_causal_skip", True):
            return write(request, (tokens.batch, 1, 1, keys.length), dtype)
        tag = COMPLETE if call is not None and _calls.reads_text(config) else ""
        return in_form(request, "pymask", tokens.batch, dtype, is_lazy=True, tag=tag)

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


def _tokens(given: dict[str, Any]) -> Tokens:
    valid = given.get("attention_mask")
    valid = valid.bool() if valid is not None and valid.dim() == 2 else None
    if "cache_position" in given:
        places = given["cache_position"]
        return Tokens(given["batch_size"], places.shape[0], places.device, places[0], valid)
    device = concrete_device(given.get("device", "cpu"))
    return Tokens(given["batch_size"], given["q_length"], device, given.get("q_offset", 0), valid)


def _documents(
    call: _calls.Call | None, config: Any, tokens: Tokens, keys: Keys
) -> tuple[Tensor | None, Formula | None]:
    """The ids of self-attention's documents, and the pattern that keeps those of any attention apart."""
    (positions, is_cross, has_cache), thread.state.asked = thread.state.asked or Asked(), None
    packing = Packing(positions)
    if call is not None and _calls.reads_text(config):
        # Position ids that a model made by itself are never packed. It may have picked the text's from ours.
        is_own = positions is None or call.packing.position_ids is None
        packing = call.packing if is_own else call.packing._replace(position_ids=positions)
    if is_cross or (not has_cache and keys.length != tokens.q_len):
        return None, crossed(packing, tokens, keys.length, must_fit=True)
    ids = find_documents(packing, tokens)
    return ids, None if ids is None else DocumentIds(ids)


def _chunk_size(given: dict[str, Any]) -> int | None:
    """The size of the chunks, if those are all that the mask function has beside the causal rule."""
    size, config = given.get("local_size"), given.get("config")
    if size is None or size != getattr(config, "attention_chunk_size", None) or given.get("use_vmap"):
        return None
    kinds = getattr(config, "layer_types", None)
    if size != getattr(config, "sliding_window", None) or (kinds and SLIDING not in kinds):
        return size if not kinds or CHUNKED in kinds else None
    if kinds and CHUNKED in kinds:
        raise ValueError("pymask cannot serve a packed batch in a model with windows and chunks of one size")
    return None
