"""Puts pymask into transformers' registries, and takes it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._masks import MaskBuilders
from ._stats import Counts, counts, reset
from ._upstream import Upstream

# Each entry that was overwritten: its registry, its name, and what it held.
_replaced: list[tuple[Any, str, Callable[..., Any] | None]] = []


def enable() -> None:
    """Lets pymask build transformers' masks, and adds `attn_implementation="pymask"`.

    It holds for every model in the process, until `disable()`. Under `sdpa`, `eager` and `flex_attention`,
    results stay identical to transformers' own. Each call resets `stats()`, and lets a layer warn again.

    Raises:
        ImportError: transformers is not installed.
        RuntimeError: pymask does not recognise the installed version. Nothing is changed.
    """
    if not _replaced:
        upstream = Upstream()
        builders = MaskBuilders(upstream)
        from ._attention import attention_forward

        for registry, name, function in (
            (upstream.mask_registry, "sdpa", builders.sdpa),
            (upstream.mask_registry, "eager", builders.eager),
            (upstream.mask_registry, "flex_attention", builders.flex_attention),
            (upstream.mask_registry, "pymask", builders.deferred),
            (upstream.attention_registry, "pymask", attention_forward),
        ):
            _replaced.append((registry, name, registry().get(name)))
            registry.register(name, function)
    reset()


def disable() -> None:
    """Restores what `enable()` replaced, if anything.

    A model whose attention implementation is "pymask" cannot run until the next `enable()`.
    """
    while _replaced:
        registry, name, previous = _replaced.pop()
        if previous is None:
            registry._global_mapping.pop(name, None)  # there is no public way to unregister
        else:
            registry.register(name, previous)


@contextmanager
def enabled() -> Iterator[None]:
    """`enable()` for the length of a `with` block, with the same errors.

    Afterwards pymask stays enabled only if it was before, and `stats()` keeps the block's counts.
    """
    was_enabled = bool(_replaced)
    enable()
    try:
        yield
    finally:
        if not was_enabled:
            disable()


def stats() -> dict[str, int]:
    """What pymask has done since the last `enable()`. Compiled code is not counted.

    Returns:
        A new dict. `"native"` counts the masks that pymask served, and `"handed_back"` those that it left
        to transformers. `"dense_layers"` counts the calls of a layer under `attn_implementation="pymask"`
        that skipped nothing on 1024 by 1024 scores or more. That key reads as 0 while it is absent.
    """
    return Counts(counts)
