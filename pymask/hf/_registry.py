"""Puts pymask into transformers' registries, and takes it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._masks import MaskServer, counts
from ._stock import Stock

# Each entry that was overwritten: its registry, its name, and what it held.
_replaced: list[tuple[Any, str, Callable[..., Any] | None]] = []


def enable() -> None:
    """Serves `sdpa`, `eager` and `flex_attention` masks, and adds `attn_implementation="pymask"`.

    It resets `stats()`. If it does not recognise the installed transformers, it raises RuntimeError
    and changes nothing.
    """
    if not _replaced:
        stock = Stock()
        server = MaskServer(stock)
        from ._attention import attention_forward

        for registry, name, function in (
            (stock.mask_registry, "sdpa", server.sdpa),
            (stock.mask_registry, "eager", server.eager),
            (stock.mask_registry, "flex_attention", server.flex_attention),
            (stock.mask_registry, "pymask", server.deferred),
            (stock.attention_registry, "pymask", attention_forward),
        ):
            _replaced.append((registry, name, registry().get(name)))
            registry.register(name, function)
    counts.update(native=0, handed_back=0)


def disable() -> None:
    """Restores what `enable()` replaced."""
    while _replaced:
        registry, name, previous = _replaced.pop()
        if previous is None:
            registry._global_mapping.pop(name, None)  # there is no public way to unregister
        else:
            registry.register(name, previous)


@contextmanager
def enabled() -> Iterator[None]:
    """`enable()` for the length of a `with` block."""
    was_enabled = bool(_replaced)
    enable()
    try:
        yield
    finally:
        if not was_enabled:
            disable()


def stats() -> dict[str, int]:
    """How many eager mask requests were `"native"` or `"handed_back"` since the last `enable()`."""
    return dict(counts)
