"""The outputs of a mask that holds a function which could not be wholly split.

The kernels run two masks that enclose it: an inner one of what is surely seen, and an outer one of
what may be. The definitions, and so the function itself, are run only on the tiles where those differ.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.checks import ceil_div
from .._core.expression import enclosed, leaves
from .._core.geometry import Origin
from .._core.opcodes import EMPTY, FULL
from .._core.primitives import Lowered, Opaque, Primitive
from . import native, reference
from .native import block_lists as block_lists
from .native import first_indices as first_indices
from .native import rank_tree as rank_tree
from .reference import row_runs as row_runs
from .request import Request, Shape

_TILE = 128
_CELLS_WORTH_A_WARNING = 2**30


def _enclosure(request: Request) -> tuple[Request, Request]:
    def bound(test: Primitive, outer: bool) -> Lowered:
        return (test.outer if outer else test.inner) if isinstance(test, Opaque) else test

    if request.enclosure is None:
        inner, outer = (
            Request(
                request.formula, request.geometry, native, lowering=enclosed(request.lowered(), bound, outer)
            )
            for outer in (False, True)
        )
        request.enclosure = inner, outer
    return request.enclosure


def _bounds(request: Request, shape: Shape, origin: Origin, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The inner and the outer mask's tile states."""
    tiles = (*shape[:2], ceil_div(shape[2], rows), ceil_div(shape[3], columns))
    inner, outer = torch.empty(2, *tiles, dtype=torch.uint8, device=request.geometry.device)
    for bound, states in zip(_enclosure(request), (inner, outer), strict=True):
        native.tile_part(bound, states, origin, *shape[2:], rows, columns)
    return inner, outer


def _undecided(
    request: Request, wanted: Tensor, kv_len: int, rows: int, columns: int
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each line of tiles that has one wanted in some plane, those tiles, and their columns."""
    wanted = wanted.flatten(0, 1).any(0)
    counts = wanted.sum(1).tolist()
    if sum(counts) * min(rows, request.geometry.rows.length) * min(columns, kv_len) >= _CELLS_WORTH_A_WARNING:
        reason = next(test.reason for test in leaves(request.lowered()) if isinstance(test, Opaque))
        warnings.warn(
            f"pymask could not split a mask_mod into work on queries and work on keys ({reason}), so it is "
            "evaluating the function cell by cell, which is much slower",
            RuntimeWarning,
            stacklevel=2,
        )
    within = torch.arange(min(columns, kv_len), device=wanted.device)
    for line, count in enumerate(counts):
        if count:
            tiles = wanted[line].nonzero()[:, 0]
            keys = (tiles[:, None] * columns + within).flatten()
            yield line, tiles, keys[keys < kv_len]


def dense(
    request: Request,
    shape: Shape,
    origin: Origin,
    dtype: torch.dtype,
    hidden: float,
    unmask_empty_rows: bool,
    out: Tensor | None,
) -> Tensor:
    samples, heads, rows, columns = shape
    if samples * heads * rows * columns == 0:
        return native.dense(
            _enclosure(request)[0], shape, origin, dtype, hidden, unmask_empty_rows=False, out=out
        )
    if unmask_empty_rows or out is not None:
        # A float cannot tell a hidden cell from a seen one, and an error must not leave `out` half written.
        seen = dense(request, shape, origin, torch.bool, hidden=0.0, unmask_empty_rows=False, out=None)
        out = seen.new_empty(shape, dtype=dtype) if out is None else out
        for strip in reference.strips(samples * heads, columns, 0, rows):
            own = seen[:, :, strip]
            own = own | ~own.any(-1, keepdim=True) if unmask_empty_rows else own
            out[:, :, strip] = reference.as_cells(own, dtype, hidden)
        return out
    out = native.dense(
        _enclosure(request)[0], shape, origin, dtype, hidden, unmask_empty_rows=False, out=None
    )
    inner, outer = _bounds(request, shape, origin, _TILE, _TILE)
    rule = reference.rule_of(request)
    for line, _, keys in _undecided(request, (inner != FULL) & (outer != EMPTY), columns, _TILE, _TILE):
        for strip in reference.strips(
            samples * heads, len(keys), line * _TILE, min((line + 1) * _TILE, rows)
        ):
            own_rows = slice(origin.row + strip.start, origin.row + strip.stop)
            seen = rule(reference.cells_from(origin, samples, heads, own_rows, origin.column + keys))
            target = slice(None) if len(keys) == columns else keys
            out[:, :, strip, target] = reference.as_cells(seen, dtype, hidden)
    return out


def tile_states(request: Request, states: Tensor, origin: Origin, rows: int, columns: int) -> None:
    (samples, heads), (q_len, kv_len) = states.shape[:2], request.geometry.shape()[2:]
    inner, outer = _bounds(request, (samples, heads, q_len, kv_len), origin, rows, columns)
    states.copy_((inner & FULL) | (outer & EMPTY))
    possible, rule = (outer & FULL) | (inner & EMPTY), reference.rule_of(request)
    for line, tiles, keys in _undecided(request, states != possible, kv_len, rows, columns):
        for strip in reference.strips(samples * heads, len(keys), line * rows, min((line + 1) * rows, q_len)):
            seen = rule(reference.cells_from(origin, samples, heads, strip, keys))
            states[:, :, line, tiles] |= reference.states_of(seen, len(keys), min(columns, kv_len))
