"""Counts what pymask did for transformers, and says when that was slow."""

import warnings

from torch.compiler import is_dynamo_compiling

from .._compat import constant_when_compiled
from .._core.tracing import statically_known_true

# From 1024 queries by 1024 keys, dense attention takes a large share of a layer's time and memory.
_MANY_CELLS = 2**20


class Counts(dict[str, int]):
    """The counts of `stats`. Programs compare them with two keys, so a third is stored only above 0."""

    def __missing__(self, name: str) -> int:
        if name != "dense_layers":
            raise KeyError(name)
        return 0


counts = Counts(native=0, handed_back=0)
_warned: set[tuple[str, str]] = set()


def reset() -> None:
    counts.clear()
    counts.update(native=0, handed_back=0)
    _warned.clear()


def note_dense(layer: str, reason: str, q_len: int, kv_len: int) -> None:
    if statically_known_true(q_len * kv_len >= _MANY_CELLS):
        _warn_once(layer, reason)
        if not is_dynamo_compiling():  # a counter would recompile traced code
            counts["dense_layers"] += 1


@constant_when_compiled
def _warn_once(layer: str, reason: str) -> None:
    if (layer, reason) not in _warned:
        _warned.add((layer, reason))
        warnings.warn(
            f'attn_implementation="pymask" skips no work in {layer}, so time and memory grow with the square '
            f"of the length: {reason}.",
            RuntimeWarning,
            stacklevel=2,
        )
