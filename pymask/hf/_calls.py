"""The forward call that is running on this thread. transformers tells a mask function too little of it."""

import functools
import inspect
import sys
import warnings
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat import constant_when_compiled
from ._packing import Packing, Tokens, find_documents, misfit
from ._threads import thread


class Limits(NamedTuple):
    """What no mask can mend in a model."""

    packing: str = ""  # why the documents of a packed batch differ from the same ones run alone
    first_position: int = 0  # from which it counts a text's positions
    is_dense: bool = False  # it adds the mask to scores of its own
    is_absolute: bool = False  # it embeds positions, so each document must be given its own
    is_multimodal: bool = False  # and builds the masks of its text stack
    floor_scale: int = 0  # in a row this long, Llama 4 scales each query by its column


class Call(NamedTuple):
    model: Any
    text_config: Any
    limits: Limits
    packing: Packing
    attention_mask: Any
    outer: "Call | None"  # the call of the model that holds this one


def parameters(model: torch.nn.Module) -> tuple[str, ...]:
    return _parameters(type(model).forward)


@functools.cache
def _parameters(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


def named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(names, args, strict=False)), **kwargs}


def reads_text(config: Any) -> bool:
    """An image or audio encoder is handed the text's keywords too, which say nothing of its own tokens."""
    return config is None or hasattr(config, "vocab_size")


def tokens_of(arguments: dict[str, Any]) -> Tokens | None:
    """A call's new tokens and their padding, as if none were cached."""
    ids, valid = arguments.get("input_ids"), arguments.get("attention_mask")
    inputs = arguments.get("inputs_embeds") if ids is None else ids
    if not isinstance(inputs, Tensor) or inputs.dim() < 2:
        return None
    valid = valid.to(inputs.device, torch.bool) if isinstance(valid, Tensor) and valid.dim() == 2 else None
    return Tokens(inputs.shape[0], inputs.shape[1], inputs.device, 0, valid)


def cache_of(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def call_of(
    model: Any, text_config: Any, limits: Limits, arguments: dict[str, Any], outer: Call | None
) -> Call:
    """A head or a multimodal model may keep the packing from its text stack, which then inherits it."""
    packing = Packing.among(arguments)
    if outer is not None and (outer.text_config is not text_config or outer.model.config.is_encoder_decoder):
        outer = None
    if outer is not None:
        packing = Packing(
            *[theirs if own is None else own for own, theirs in zip(packing, outer.packing, strict=True)]
        )
    return Call(model, text_config, limits, packing, arguments.get("attention_mask"), outer)


def running(config: Any) -> Call | None:
    """The innermost call, if it is that of a model with this config."""
    call: Call | None = thread.state.call if is_dynamo_compiling() else _on_the_stack()
    return call if call is not None and (call.model.config is config or call.text_config is config) else None


def _on_the_stack() -> Call | None:
    """Reads Python's own frames, which also show a direct `forward` and a model that has no hooks yet."""
    from ._watching import limits_if_watched  # it imports transformers

    call, frames = None, []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("_call_impl", "forward") and frame.f_code.co_varnames[:1] == ("self",):
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        given = frame.f_locals
        model: Any = given.get("self")
        if (call is None or model is not call.model) and (limits := limits_if_watched(model)) is not None:
            arguments = {**given, **named(parameters(model), given.get("args", ()), given.get("kwargs", {}))}
            call = call_of(model, _text_config(model), limits, arguments, call)
    return call


def _text_config(model: Any) -> Any:
    return model.config if model.config.is_encoder_decoder else model.config.get_text_config()


class Hooks:
    """Records the calls of one model while they run, for compiled code, which cannot read frames."""

    # A pickled model holds this class, and its attributes.
    __module__, __qualname__ = "pymask.hf", "_Hooks"

    def __init__(self, model: Any, limits: Limits) -> None:
        self.limits: tuple[Any, ...] = tuple(limits)
        self._names, self._text_config = parameters(model), _text_config(model)
        self._handles = (
            model.register_forward_pre_hook(self.enter, with_kwargs=True),
            model.register_forward_hook(self.leave, always_call=True),
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def enter(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, outer = named(self._names, args, kwargs), _outside(model, thread.state.call)
        thread.state.call = call = call_of(model, self._text_config, Limits(*self.limits), arguments, outer)
        check(call, arguments)
        if (
            not call.limits.is_multimodal
            or call.attention_mask is not None
            or cache_of(arguments) is not None
        ):
            return None
        if call.packing.position_ids is None or (tokens := tokens_of(arguments)) is None:
            return None
        # Without padding, transformers looks up a packed batch's images at position ids, and not at columns.
        valid = torch.ones(tokens.batch, tokens.q_len, dtype=torch.bool, device=tokens.device)
        return (), {**arguments, "attention_mask": valid}

    def leave(self, model: Any, args: tuple[Any, ...], output: Any) -> None:
        call = thread.state.call
        thread.state.call = call.outer if call is not None and call.model is model else None


def _outside(model: Any, call: Call | None) -> Call | None:
    """Drops what an interrupted call of the model left behind, since Ctrl-C runs no hook."""
    inner = call
    while inner is not None and inner.model is not model:
        inner = inner.outer
    return call if inner is None else inner.outer


def check(call: Call, arguments: dict[str, Any]) -> None:
    """Says so if the call is packed, and its documents will not give what they give alone."""
    limits, given = call.limits, call.attention_mask
    is_ready = given is not None and not (isinstance(given, Tensor) and given.dim() <= 2)
    has_boundaries = call.packing.cu_seq_lens_q is not None
    if not (
        _why_not_packed(call) or limits.first_position or limits.floor_scale or (is_ready and has_boundaries)
    ):
        return
    tokens, cache = tokens_of(arguments), cache_of(arguments)
    if tokens is None or not reads_text(call.model.config) or (is_ready and not has_boundaries):
        return
    packing = _why_not_packed(call, tokens.q_len)
    if not tokens.can_be_read():
        if packing and has_boundaries:
            _warn(type(call.model).__name__, packing)
        return
    if hasattr(cache, "get_seq_length") and cache.get_seq_length() > 0:
        return
    boundaries, batch, q_len = call.packing.boundaries(tokens.device), tokens.batch, tokens.q_len
    is_split = boundaries is not None and boundaries[0].shape[0] > batch + 1
    if (
        is_ready
        and call.outer is None
        and boundaries is not None
        and is_split
        and boundaries[0][-1] != batch * q_len
    ):
        raise misfit(
            f"that ends at {int(boundaries[0][-1])}, beside a ready mask of {batch} x {q_len} tokens"
        )
    if (packing or limits.first_position) and (
        is_split if is_ready else find_documents(call.packing, tokens) is not None
    ):
        warn_of_limits(call, tokens)


def _why_not_packed(call: Call, q_len: int = 0) -> str:
    if call.limits.floor_scale and q_len >= call.limits.floor_scale:
        return f"its attention temperature follows the column in a row of {call.limits.floor_scale} or more"
    if not call.limits.packing and call.limits.is_absolute and call.packing.position_ids is None:
        return "it embeds positions, and was given no position_ids"
    return call.limits.packing


def warn_of_limits(call: Call, tokens: Tokens) -> None:
    """For a call that is packed."""
    reason, first = _why_not_packed(call, tokens.q_len), call.limits.first_position
    if first and not reason:
        positions = call.packing.positions(tokens.batch, tokens.q_len, tokens.device)
        if positions is not None and (valid := tokens.valid_up_to(tokens.q_len)) is not None:
            positions = torch.where(valid, positions, -1)
        if positions is None or not (positions == first).any() or (positions == 0).any():
            reason = f"it counts positions from {first}. Start each document's position_ids there"
    if reason:
        _warn(type(call.model).__name__, reason)


@constant_when_compiled
def _warn(model: str, reason: str) -> None:
    warnings.warn(
        f"the documents of this packed batch will not give what they give alone in {model}, since {reason}",
        stacklevel=2,
    )
