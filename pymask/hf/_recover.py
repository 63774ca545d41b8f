"""Recovers the formula behind an opaque mask function, by calling it on symbols."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat import teach_dynamo_to_invert
from .._internal import larger
from ._symbols import KEY, QUERY, Index, Inexpressible, Sample, Symbol, Truth

_MOST_KNOWN = 256
_known: dict[Hashable, Truth] = {}


class _Lookups(TorchFunctionMode):
    """Catches `tensor[sample]` and `tensor[sample, index]`, eagerly and under dynamo."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if len(indices) in (1, 2) and isinstance(indices[0], Sample):
                return indices[0].pick(args[0], indices[1] if len(indices) == 2 else None)
        if _holds_symbol(args) or _holds_symbol(list((kwargs or {}).values())):
            raise Inexpressible
        return func(*args, **(kwargs or {}))


def _holds_symbol(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return any(_holds_symbol(item) for item in value)
    return isinstance(value, Symbol)


def recover(
    function: Callable[..., Any], batch: int, queries_end: int | None, keys_end: int, is_eager: bool
) -> Truth | None:
    """None if the function does anything that pymask cannot express."""
    identity = _identity(function) if is_eager else None
    known = None if identity is None else _known.get(identity)
    if known is not None:
        return known
    teach_dynamo_to_invert()
    symbols = (
        Sample(batch, keys_end if queries_end is None else larger(queries_end, keys_end)),
        Symbol(),
        Index(QUERY, queries_end, batch),
        Index(KEY, keys_end, batch),
    )
    try:
        with _Lookups():
            result = function(*symbols)
    except Exception:  # if the function is at fault, transformers will raise it again
        return None
    if not isinstance(result, Truth):
        return None
    if identity is not None and len(_known) < _MOST_KNOWN:
        _known[identity] = result
    return result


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
