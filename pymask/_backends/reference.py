"""The outputs in plain torch: right on every device, and the oracle for the kernels.

It runs the patterns' definitions and never reads their lowering. Otherwise a lowering bug would
pass on both sides of a comparison.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.expression import AllOf, Branch, ByHead, Not
from .._core.geometry import START, Geometry, Origin
from .._core.opcodes import EMPTY, FULL, PARTIAL
from .._core.pattern import Formula
from .._core.rules import EVERY, Cells, Rule, ancestor_jumps
from .._core.tracing import statically_known_true
from .request import Request, Shape

# Temporaries grow with this, and not with the mask.
CELLS_IN_A_STRIP = 2**22


def rule_of(request: Request) -> Rule:
    if request.rule is None:
        geometry = request.geometry
        request.rule = rule = _define(request.formula, geometry)
        if geometry.columns.has_empty_slots:
            is_filled = geometry.columns.positions(geometry.device) >= 0
            request.rule = lambda cells: rule(cells) & cells.key(is_filled)
    return request.rule


def _define(formula: Formula, geometry: Geometry) -> Rule:
    if not isinstance(formula, Branch):
        return formula.define(geometry)
    rules = [_define(part, geometry) for part in formula.parts]
    if isinstance(formula, Not):
        return lambda cells: ~rules[0](cells)
    if isinstance(formula, ByHead):
        heads = torch.arange(len(formula.choices), device=geometry.device)[None, :, None, None]
        rules = [_for_heads(rules[choice], heads, formula.choices, choice) for choice in range(len(rules))]
    is_and = isinstance(formula, AllOf)

    def rule(cells: Cells) -> Tensor:
        if not rules:
            return torch.full((1, 1, 1, 1), is_and, device=geometry.device)
        seen = rules[0](cells)
        for other in rules[1:]:
            seen = seen & other(cells) if is_and else seen | other(cells)
        return seen

    return rule


def _for_heads(rule: Rule, heads: Tensor, choices: tuple[int, ...], choice: int) -> Rule:
    # Comparisons need no copy from the host, which a CUDA graph could not capture.
    chosen = torch.stack([heads == head for head, own in enumerate(choices) if own == choice]).any(0)
    return lambda cells: rule(cells) & cells.planes(chosen)


def strips(planes: int, columns: int, begin: int, end: int) -> list[slice]:
    height = max(1, CELLS_IN_A_STRIP // max(1, planes * columns))
    return [slice(first, min(first + height, end)) for first in range(begin, end, height)]


def cells_from(origin: Origin, samples: int, heads: int, rows: slice, columns: slice | Tensor) -> Cells:
    return Cells(
        slice(origin.sample, origin.sample + samples), slice(origin.head, origin.head + heads), rows, columns
    )


def as_cells(seen: Tensor, dtype: torch.dtype, hidden: float) -> Tensor:
    if dtype is torch.bool:
        return seen
    # Narrow types round through float32 here, so that no device rounds differently.
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    fill = torch.full((), hidden, dtype=wide, device=seen.device).to(dtype)
    return torch.where(seen, torch.zeros_like(fill), fill)


def dense(
    request: Request,
    shape: Shape,
    origin: Origin,
    dtype: torch.dtype,
    hidden: float,
    unmask_empty_rows: bool,
    out: Tensor | None,
) -> Tensor:
    rule, geometry = rule_of(request), request.geometry

    def values(cells: Cells) -> Tensor:
        seen = rule(cells)
        return as_cells(seen | ~seen.any(-1, keepdim=True) if unmask_empty_rows else seen, dtype, hidden)

    samples, heads, rows, columns = shape
    if not geometry.has_values():
        # Traced code asks for no other part than a single row or column of a mask that repeats it.
        first_row, first_column = (
            slice(1) if statically_known_true(size == 1) else EVERY for size in (rows, columns)
        )
        whole = values(Cells(EVERY, EVERY, first_row, first_column)).expand(shape)
        return whole.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(whole)
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=geometry.device)
    keys = slice(origin.column, origin.column + columns)
    for strip in strips(samples * heads, columns, origin.row, origin.row + rows):
        cells = cells_from(origin, samples, heads, strip, keys)
        out[:, :, strip.start - origin.row : strip.stop - origin.row] = values(cells)
    return out


def states_of(seen: Tensor, columns: int, width: int) -> Tensor:
    """The states of one line of tiles, from its cells."""

    def in_each_tile(cells: Tensor) -> Tensor:
        found = cells.view(torch.uint8).amax(2).expand(-1, -1, columns)
        return F.pad(found, (0, -columns % width)).reshape(*found.shape[:2], -1, width).amax(-1)

    return in_each_tile(seen) + 2 * in_each_tile(~seen)


def tile_states(request: Request, states: Tensor, origin: Origin, rows: int, columns: int) -> None:
    rule, (samples, heads), (q_len, kv_len) = rule_of(request), states.shape[:2], request.geometry.shape()[2:]
    states.zero_()
    for tile, first in enumerate(range(0, q_len, rows)):
        for strip in strips(samples * heads, kv_len, first, min(first + rows, q_len)):
            seen = rule(cells_from(origin, samples, heads, strip, EVERY))
            states[:, :, tile] |= states_of(seen, kv_len, min(columns, kv_len))


def block_lists(states: Tensor, is_ragged: tuple[bool, bool]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    states = states.clone()
    for dim in (1, 2):
        if is_ragged[dim - 1]:
            states.select(dim, -1).bitwise_or_(EMPTY)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = (~chosen).to(torch.uint8).argsort(dim=-1, stable=True)
        counts = chosen.sum(-1, dtype=torch.int32).contiguous()
        return counts, order.to(torch.int32, memory_format=torch.contiguous_format)

    return *listed(states == PARTIAL), *listed(states == FULL)


def first_indices(ids: Tensor) -> Tensor:
    ids = ids.long().contiguous()
    ascending, order = ids.sort(dim=1, stable=True)
    return order.gather(1, torch.searchsorted(ascending, ids)).int()


def rank_tree(parents: Tensor) -> Tensor:
    jumps = ancestor_jumps(parents)
    above = jumps[0]
    sizes = torch.ones_like(above)
    for jump in jumps:
        sizes = sizes.scatter_add(1, jump, sizes)
    # A node comes after its parent and its earlier siblings' subtrees.
    families, order = above.sort(dim=1, stable=True)
    before = sizes.gather(1, order).cumsum(1) - sizes.gather(1, order)
    within = before - before.gather(1, torch.searchsorted(families, families))
    steps = torch.zeros_like(above).scatter(1, order, within + 1)
    steps[:, -1] = 0
    for jump in jumps:
        steps = steps + steps.gather(1, jump)
    parent = torch.where(above == above.shape[1] - 1, -1, above)
    return torch.stack([steps - 1, steps + sizes - 2, parent], dim=-1)[:, None, :-1]


def row_runs(request: Request, slots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Builds the rows a strip at a time, by the request's own backend."""
    samples, heads, rows, columns = request.geometry.shape()
    has_values = request.geometry.has_values()
    pieces = []
    for strip in strips(samples * heads, columns, 0, rows) if has_values else [slice(0, rows)]:
        shape, origin = (samples, heads, strip.stop - strip.start, columns), START._replace(row=strip.start)
        seen = request.backend.dense(
            request, shape, origin, torch.bool, 0.0, unmask_empty_rows=False, out=None
        )
        pieces.append(_runs(seen, slots))
    keys, runs, starts, ends = (torch.cat(parts, dim=2) for parts in zip(*pieces, strict=True))
    return keys, runs, starts, ends


def _runs(seen: Tensor, slots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    columns = seen.shape[-1]
    padded = F.pad(seen, (1, 1))
    edges = padded[..., 1:] != padded[..., :-1]
    bounds = seen.new_full((*seen.shape[:3], 2 * slots + 1), columns, dtype=torch.int32)
    if slots:  # edge n goes to slot n, and all else to the spare slot
        targets = torch.where(edges, edges.cumsum(-1) - 1, 2 * slots).clamp(max=2 * slots)
        places = torch.arange(columns + 1, dtype=torch.int32, device=seen.device)
        bounds = bounds.scatter(-1, targets, places.expand_as(targets))
    return seen.sum(-1), edges.sum(-1, dtype=torch.int32) // 2, bounds[..., :-1:2], bounds[..., 1::2]
