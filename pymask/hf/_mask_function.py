"""Turns transformers' mask function into a pattern, with pymask's own splitter."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from .._backends.request import Request
from .._patterns.functions.pattern import SplitFunction

_MAX_KNOWN = 256
_known: dict[Hashable, SplitFunction] = {}


def to_pattern(
    function: Callable[..., Any], batch: int, place: Callable[[], Request], may_cache: bool
) -> SplitFunction | None:
    """Splits a mask function on the geometry that `place` gives. It is None unless all of it splits."""
    identity = _identity(function) if may_cache else None
    pattern = None if identity is None else _known.get(identity)
    if pattern is None:
        pattern = SplitFunction.of(function, batch, place().geometry)
        if pattern is not None and pattern.is_general and identity is not None and len(_known) < _MAX_KNOWN:
            pattern.cache_key = identity
            _known[identity] = pattern
    return pattern


def _identity(value: object) -> Hashable | None:
    """What decides a function that masking_utils made from ints alone. It makes one every step."""
    if type(value) is int:
        return value
    if type(value) is FunctionType and value.__globals__.get("__name__") == "transformers.masking_utils":
        parts: list[Hashable] = [value.__code__]
        items = [cell.cell_contents for cell in value.__closure__ or ()]
    elif type(value) is tuple:
        parts, items = [], list(value)
    else:
        return None
    for item in items:
        part = _identity(item)
        if part is None:
            return None
        parts.append(part)
    return tuple(parts)
