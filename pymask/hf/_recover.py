"""Recovers the formula behind an opaque mask function, by calling it on symbols."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._symbols import KEY, QUERY, Index, Inexpressible, Sample, Symbol, Truth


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


def recover(function: Callable[..., Any], batch: int, queries_end: int | None, keys_end: int) -> Truth | None:
    """None if the function does anything that pymask cannot express."""
    symbols = Sample(batch), Symbol(), Index(QUERY, queries_end, batch), Index(KEY, keys_end, batch)
    try:
        with _Lookups():
            result = function(*symbols)
    except Exception:  # if the function is at fault, transformers will raise it again
        return None
    return result if isinstance(result, Truth) else None
