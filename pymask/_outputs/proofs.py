"""Proves from lowered primitives and sizes that a mask needs no tensor. Unproven is always safe."""

from typing import NamedTuple

from .._backends import native
from .._backends.request import Request
from .._core import primitives as p
from .._core.expression import AllOf, AnyOf, Branch, Not
from .._core.geometry import Geometry
from .._core.primitives import Lowered, Primitive
from .._core.tracing import EAGER, is_jit_tracing, statically_known_true, sym_max, sym_min


class _Region(NamedTuple):
    """Some cells, by the least and greatest of their `q`, `k` and `k - q`."""

    q_min: int
    q_max: int
    k_min: int
    k_max: int
    ahead_min: int
    ahead_max: int


def prove_is_causal(request: Request, allow_sync: bool) -> bool | None:
    """The `is_causal` with which SDPA needs no tensor, or None if it may need one."""
    geometry = request.geometry
    rows, columns, q, k = (
        geometry.rows.length,
        geometry.columns.length,
        geometry.rows.offset,
        geometry.columns.offset,
    )
    if statically_known_true(rows == 0) or statically_known_true(columns == 0):
        return False
    if geometry.columns.places is not None or is_jit_tracing():
        return None
    prover, lowered = _Prover(geometry, allow_sync), request.lowered()
    q_last, k_last, ahead = q + rows - 1, k + columns - 1, k - q
    if prover.verdict(lowered, _Region(q, q_last, k, k_last, k - q_last, k_last - q)):
        return False
    # SDPA's is_causal is aligned to the top left, whatever the offsets.
    above = _Region(q, q + sym_min(rows, columns - 1) - 1, k + 1, k_last, ahead + 1, k_last - q)
    if prover.verdict(lowered, above) is not False:
        return None
    below = _Region(q, q_last, k, k + sym_min(rows, columns) - 1, k - q_last, ahead)
    return True if prover.verdict(lowered, below) else None


class _Prover:
    """Judges a region: True if every cell is seen, False if none is, and None if it cannot tell."""

    def __init__(self, geometry: Geometry, allow_sync: bool) -> None:
        self.knows_queries = geometry.has_int_offsets()
        self.reads_values = geometry.may_read_values(allow_sync)
        self.is_eager = geometry.mode is EAGER

    def verdict(self, node: Lowered, region: _Region) -> bool | None:
        if not isinstance(node, Branch):
            if node.ignores_query:
                return self._of_keys(node, region)
            return _of_positions(node, region) if self.knows_queries else None
        if isinstance(node, Not):
            inner = self.verdict(node.parts[0], region)
            return None if inner is None else not inner
        decisive = False if isinstance(node, AllOf) else True if isinstance(node, AnyOf) else None
        verdicts = []
        for part in node.parts:
            verdicts.append(self.verdict(part, region))
            if verdicts[-1] is decisive:
                return decisive
        if None not in verdicts and (True not in verdicts or False not in verdicts):
            return verdicts[0] if verdicts else not decisive
        return True if isinstance(node, AnyOf) and self._shared_with_sinks(node, region) else None

    def _shared_with_sinks(self, node: AnyOf[Primitive], region: _Region) -> bool:
        """Whether sinks see the first keys of a region, and another part sees the rest."""
        for sinks in node.parts:
            if (
                isinstance(sinks, p.Sinks)
                and sinks.on_positions()
                and self.knows_queries
                and _is_past(region)
            ):
                rest = region._replace(ahead_min=sym_max(region.ahead_min, sinks.size - region.q_max))
                return any(self.verdict(part, rest) for part in node.parts if part is not sinks)
        return False

    def _of_keys(self, test: Primitive, region: _Region) -> bool | None:
        if isinstance(test, p.KeyWithin) and test.key.is_position():
            always = statically_known_true(test.low <= region.k_min) and statically_known_true(
                region.k_max <= test.high
            )
            return _decide(
                always,
                statically_known_true(region.k_min > test.high)
                or statically_known_true(region.k_max < test.low),
            )
        if not self.reads_values:
            return None
        if isinstance(test, p.KeyBelow) and test.key.is_position():
            return _decide(bool((test.limits.long() > region.k_max).all()), never=False)
        if isinstance(test, p.KeyFlag) and test.key.tensor is not None and not test.key.is_by_index():
            flags, first, end = test.key.tensor, region.k_min, region.k_max + 1
            covered = 0 <= first <= end <= flags.shape[-1]
            return _decide(covered and native.all_nonzero(flags, first, end, self.is_eager), never=False)
        return None


def _of_positions(test: Primitive, region: _Region) -> bool | None:
    if isinstance(test, p.Ancestor):
        start, last = test.start, region.q_max
        in_chain = (
            test.shift is None
            and statically_known_true(last <= start)
            and statically_known_true(last < start + test.parents.shape[-1])
        )
        return _decide(
            in_chain and statically_known_true(region.ahead_max <= 0),
            statically_known_true(region.ahead_min > 0),
        )
    if not (isinstance(test, p.Comparison) and test.on_positions()):
        return None
    if isinstance(test, p.Band):
        return _band(region, test.left, test.right)
    if isinstance(test, p.Sinks):
        never = (
            statically_known_true(region.ahead_min > 0)
            or statically_known_true(region.k_min >= test.size)
            or statically_known_true(region.k_max < 0)
        )
        return _decide(_is_past(region) and statically_known_true(region.k_max < test.size), never)
    if isinstance(test, p.UpToChunk):
        return _up_to_chunk(region, test.size)
    if isinstance(test, p.SameChunk):
        return _same_chunk(region, test.size)
    return _same_residue(region, test.size) if isinstance(test, p.SameResidue) else None


def _decide(always: bool, never: bool) -> bool | None:
    return True if always else False if never else None


def _is_past(region: _Region) -> bool:
    """Whether `0 <= k <= q` throughout."""
    return statically_known_true(region.k_min >= 0) and statically_known_true(region.ahead_max <= 0)


def _band(region: _Region, left: int | None, right: int | None) -> bool | None:
    always = (left is None or statically_known_true(-region.ahead_min <= left)) and (
        right is None or statically_known_true(region.ahead_max <= right)
    )
    never = (left is not None and statically_known_true(-region.ahead_max > left)) or (
        right is not None and statically_known_true(region.ahead_min > right)
    )
    return _decide(always, never)


def _up_to_chunk(region: _Region, size: int) -> bool | None:
    always = statically_known_true(region.ahead_max <= 0) or statically_known_true(
        region.k_max // size <= region.q_min // size
    )
    never = statically_known_true(region.ahead_min >= size) or statically_known_true(
        region.k_min // size > region.q_max // size
    )
    return _decide(always, never)


def _same_chunk(region: _Region, size: int) -> bool | None:
    mirrored = _Region(
        region.k_min, region.k_max, region.q_min, region.q_max, -region.ahead_max, -region.ahead_min
    )
    forward, backward = _up_to_chunk(region, size), _up_to_chunk(mirrored, size)
    return _decide(forward is True and backward is True, forward is False or backward is False)


def _same_residue(region: _Region, step: int) -> bool | None:
    one_diagonal = statically_known_true(region.ahead_min == region.ahead_max)
    always = statically_known_true(step == 1) or (
        one_diagonal and statically_known_true(region.ahead_min % step == 0)
    )
    return _decide(always, statically_known_true((region.ahead_min - 1) // step == region.ahead_max // step))
