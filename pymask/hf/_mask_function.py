"""Turns transformers' mask function into a pattern, with pymask's own splitter."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from .._backends.request import Request
from .._core.expression import leaves
from .._core.primitives import Band
from .._patterns.functions.pattern import SplitFunction
from ._upstream import captured

_MAX_KNOWN = 256
_known: dict[Hashable, SplitFunction] = {}


def to_pattern(
    function: Callable[..., Any], batch: int, place: Callable[[], Request], may_cache: bool
) -> SplitFunction | None:
    """Splits a mask function on the geometry that `place` gives. It is None unless all of it splits."""
    if may_cache:
        function = _without_position_ids(function, batch, place)
    identity = _identity(function) if may_cache else None
    pattern = None if identity is None else _known.get(identity)
    if pattern is None:
        pattern = SplitFunction.of(function, batch, place().geometry)
        if pattern is not None and pattern.is_general and identity is not None and len(_known) < _MAX_KNOWN:
            pattern.cache_key = identity
            _known[identity] = pattern
    return pattern


def _without_position_ids(
    function: Callable[..., Any], batch: int, place: Callable[[], Request]
) -> Callable[..., Any]:
    """transformers measures a packed batch's windows on position ids, which hides them from varlen kernels.

    Where those count up by 1 in each document, any rule of the distance gives the same on the columns.
    """
    parts = captured(function, "and_masks").get("mask_functions", ())
    if len(parts) != 2:
        return function
    remapped = captured(parts[0], "remap_positions_for_packed_sequence")
    rule, positions = remapped.get("mask_function"), remapped.get("position_ids")
    ids = captured(parts[1], "packed_sequence_mask_function").get("packed_sequence_mask")
    if rule is None or positions is None or ids is None or positions.shape != ids.shape:
        return function
    pattern = to_pattern(rule, batch, place, may_cache=True)
    if pattern is None or not pattern.is_general or not place().geometry.may_read_values(allow_sync=True):
        return function
    if not all(isinstance(test, Band) and test.on_positions() for test in leaves(pattern.lowered)):
        return function
    counts_up = (ids.diff() > 0) | ((ids.diff() == 0) & (positions.diff() == 1))
    if not (counts_up.all() & (positions >= 0).all()):
        return function
    return lambda *indices: rule(*indices) & parts[1](*indices)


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
