"""Puts pymask into transformers, and takes it out again."""

import contextvars
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ._masks import MaskBuilders
from ._stats import Counts, counts, reset
from ._upstream import Patches, Upstream

_lock = threading.RLock()
_patches = Patches()
# pymask stays enabled while this holds anything: each open `enabled()` block, and None for `enable()`.
_holders: set[object] = set()
_block: contextvars.ContextVar[object] = contextvars.ContextVar("pymask.hf.enabled", default=None)


def enable() -> None:
    """Lets pymask build transformers' masks, and adds `attn_implementation="pymask"`.

    It holds for every model in the process, until `disable()`. Under `sdpa`, `eager` and `flex_attention`,
    results stay identical to transformers' own, and a mask function that the program registered stays in
    force. Each call resets `stats()`, and lets a layer warn again.

    Raises:
        ImportError: transformers is not installed.
        RuntimeError: pymask does not recognise the installed version. Nothing is changed.
    """
    with _lock:
        if not _holders:
            upstream = Upstream()
            from ._attention import attention_forward
            from ._watching import watch, watch_known

            upstream.install(_patches, MaskBuilders(upstream), attention_forward, watch)
            watch_known()
        _holders.add(_block.get())
        reset()


def disable() -> None:
    """Undoes all that `enable()` did, if anything.

    A model whose attention implementation is "pymask" cannot run until the next `enable()`.
    """
    with _lock:
        if _holders:
            from ._watching import stop_watching

            _holders.clear()
            _patches.undo()
            stop_watching()


@contextmanager
def enabled() -> Iterator[None]:
    """`enable()` for the length of a `with` block, with the same errors.

    Afterwards pymask stays enabled only if it was before, or another thread is still in such a block.
    `stats()` keeps the block's counts.
    """
    outer, own = _block.get(), object()
    _block.set(own)
    try:
        enable()
        yield
    finally:
        _block.set(outer)
        with _lock:
            if _holders == {own}:
                disable()
            _holders.discard(own)


def stats() -> dict[str, int]:
    """What pymask has done since the last `enable()`. Compiled code is not counted.

    Returns:
        A new dict. `"native"` counts the masks that pymask served, and `"handed_back"` those that it left
        to transformers. `"dense_layers"` counts the calls of a layer under `attn_implementation="pymask"`
        that skipped nothing on 1024 by 1024 scores or more. That key reads as 0 while it is absent.
    """
    return Counts(counts)
