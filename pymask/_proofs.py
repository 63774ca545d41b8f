"""Proves from structure and sizes that a mask needs no tensor. Unproven is always safe."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from . import _backend
from ._formula import Formula, Leaf, Not
from ._operands import Operand
from ._request import Request
from ._tracing import PLAIN, is_jit_tracing, smaller, surely


class _Region(NamedTuple):
    """Some cells, by the least and greatest of their `q`, `k` and `k - q`."""

    q_min: int
    q_max: int
    k_min: int
    k_max: int
    ahead_min: int
    ahead_max: int


def shortcut(request: Request, allow_sync: bool) -> bool | None:
    """The `is_causal` with which SDPA needs no tensor, or None if it may need one."""
    rows, columns, q, k = request.q_len, request.kv_len, request.q_offset, request.kv_offset
    if surely(rows == 0) or surely(columns == 0):
        return False
    if request.kv_shift is not None or is_jit_tracing():
        return None
    prover = _Prover(request, allow_sync)
    q_last, k_last, ahead = q + rows - 1, k + columns - 1, k - q
    if prover.verdict(request.formula, _Region(q, q_last, k, k_last, k - q_last, k_last - q)):
        return False
    # SDPA's is_causal is aligned to the top left, whatever the offsets.
    above = _Region(q, q + smaller(rows, columns - 1) - 1, k + 1, k_last, ahead + 1, k_last - q)
    if prover.verdict(request.formula, above) is not False:
        return None
    below = _Region(q, q_last, k, k + smaller(rows, columns) - 1, k - q_last, ahead)
    return True if prover.verdict(request.formula, below) else None


def _all_nonzero(request: Request, valid: Tensor, begin: int, end: int) -> bool:
    if request.native and request.mode is PLAIN and valid.is_cpu and not valid.is_floating_point():
        return _backend.extension.all_nonzero(valid, begin, end)
    return bool((valid[..., begin:end] != 0).all())


class _Prover:
    """A verdict is True if every cell of a region is seen, False if none is, and else None."""

    def __init__(self, request: Request, allow_sync: bool) -> None:
        self.request = request
        self.knows_queries = request.has_int_offsets()
        self.reads_values = request.may_read_values(allow_sync)

    def verdict(self, formula: Formula, region: _Region) -> bool | None:
        if isinstance(formula, Leaf):
            return self._leaf(formula, region)
        if isinstance(formula, Not):
            inner = self.verdict(formula.inner, region)
            return None if inner is None else not inner
        decisive = not formula.is_and
        left = self.verdict(formula.left, region)
        if left is decisive:
            return left
        right = self.verdict(formula.right, region)
        return right if right is decisive or right is left else None

    def _leaf(self, leaf: Leaf, region: _Region) -> bool | None:
        if leaf.kind == "full":
            return True
        if leaf.at is not None:
            return None
        if leaf.kind in ("padding", "prefix"):
            return self._keys(leaf, region)
        prove = _PROOFS.get(leaf.kind)
        return prove(region, **leaf.arguments) if prove is not None and self.knows_queries else None

    def _keys(self, leaf: Leaf, region: _Region) -> bool | None:
        (given,) = leaf.arguments.values()
        if not isinstance(given, Operand):
            return _decide(surely(region.k_max < given), surely(region.k_min >= given))
        if not self.reads_values:
            return None
        if "valid" not in leaf.arguments:
            return _decide(bool((given.tensor.long() > region.k_max).all()), False)
        covered = region.k_min >= 0 and region.k_max < given.tensor.shape[-1]
        return _decide(
            covered and _all_nonzero(self.request, given.tensor, region.k_min, region.k_max + 1), False
        )


def _decide(always: bool, never: bool) -> bool | None:
    return True if always else False if never else None


def _window(region: _Region, left: int | None, right: int | None) -> bool | None:
    always = (left is None or surely(-region.ahead_min <= left)) and (
        right is None or surely(region.ahead_max <= right)
    )
    never = (left is not None and surely(-region.ahead_max > left)) or (
        right is not None and surely(region.ahead_min > right)
    )
    return _decide(always, never)


def _sliding_window(region: _Region, size: int, sinks: int) -> bool | None:
    if surely(sinks <= region.k_min):
        return _window(region, size - 1, 0)
    sinks_close_the_gap = surely(region.k_max < sinks) or surely(region.q_max - sinks < size)
    return _window(region, None if sinks_close_the_gap else size - 1, 0) or _decide(
        False, surely(region.ahead_min > 0)
    )


def _block_causal(region: _Region, size: int) -> bool | None:
    always = surely(region.ahead_max <= 0) or surely(region.k_max // size <= region.q_min // size)
    never = surely(region.ahead_min >= size) or surely(region.k_min // size > region.q_max // size)
    return _decide(always, never)


def _chunked(region: _Region, size: int) -> bool | None:
    mirrored = _Region(
        region.k_min, region.k_max, region.q_min, region.q_max, -region.ahead_max, -region.ahead_min
    )
    forward, backward = _block_causal(region, size), _block_causal(mirrored, size)
    return _decide(forward is True and backward is True, forward is False or backward is False)


def _dilated(region: _Region, step: int) -> bool | None:
    one_diagonal = surely(region.ahead_min == region.ahead_max)
    always = surely(step == 1) or (one_diagonal and surely(region.ahead_min % step == 0))
    return _decide(always, surely((region.ahead_min - 1) // step == region.ahead_max // step))


def _tree(region: _Region, parents: Operand, start: int) -> bool | None:
    only_context = surely(region.q_max <= start) and surely(region.q_max < start + parents.tensor.shape[-1])
    return _decide(only_context and surely(region.ahead_max <= 0), surely(region.ahead_min > 0))


_PROOFS: dict[str, Callable[..., bool | None]] = {
    "causal": lambda region: _window(region, None, 0),
    "sliding_window": _sliding_window,
    "window": _window,
    "chunked": _chunked,
    "block_causal": _block_causal,
    "dilated": _dilated,
    "tree": _tree,
}
