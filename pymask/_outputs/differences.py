"""Where two masks of one size differ. Only the tiles that their states leave open are built."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.request import Request
from .._core.checks import ceil_div
from .._core.geometry import Origin
from .._core.opcodes import PARTIAL
from .dense import write
from .tiles import tile_states

_CELLS_AT_ONCE = 2**24
_MIN_TILE, _MAX_TILE, _TILES_ACROSS = 128, 1024, 4096


class Mismatch(NamedTuple):
    cells: int  # how many differ
    first: Origin  # by sample, head, row and then column


def cells_of(request: Request, origin: Origin, rows: int, columns: int) -> Tensor:
    """`[rows, columns]` of one plane, on the CPU."""
    return write(request, (1, 1, rows, columns), origin=_broadcast(request, origin))[0, 0].cpu()


def find_mismatch(a: Request, b: Request) -> Mismatch | None:
    """Compares two masks whose batches and heads broadcast. It gives None if they are equal."""
    samples, heads = torch.broadcast_shapes(a.geometry.shape()[:2], b.geometry.shape()[:2])
    cells, first = 0, None
    for sample, head in itertools.product(range(samples), range(heads)):
        for corner, count, differs in _differing_parts(a, b, Origin(sample, head)):
            cells += count
            if first is None or corner < first:
                own = corner if differs is None else _first_in(differs, corner)
                first = own if first is None else min(first, own)
    return None if first is None else Mismatch(cells, first)


def _broadcast(request: Request, origin: Origin) -> Origin:
    geometry = request.geometry
    return origin._replace(sample=origin.sample % geometry.batch, head=origin.head % geometry.heads)


def _first_in(differs: Tensor, corner: Origin) -> Origin:
    down = int(differs.amax(1).argmax())
    return corner._replace(row=corner.row + down, column=corner.column + int(differs[down].argmax()))


def _differing_parts(a: Request, b: Request, plane: Origin) -> Iterator[tuple[Origin, int, Tensor | None]]:
    """Each part's corner, its count of differing cells, and which those are, unless all are."""
    q_len, kv_len = a.geometry.shape()[2:]
    side = min(max(_MIN_TILE, ceil_div(max(q_len, kv_len), _TILES_ACROSS)), _MAX_TILE)
    of_a, of_b = (tile_states(own, side, side, _broadcast(own, plane))[0, 0].cpu() for own in (a, b))
    is_open = (of_a == PARTIAL) | (of_b == PARTIAL)

    def parts(chosen: Tensor, widest: int) -> Iterator[tuple[Origin, int, int]]:
        for line, begin, end in _runs(chosen):
            row, last = line * side, min(end * side, kv_len)
            for column in range(begin * side, last, widest):
                yield (
                    plane._replace(row=row, column=column),
                    min(side, q_len - row),
                    min(widest, last - column),
                )

    for corner, rows, columns in parts((of_a != of_b) & ~is_open, kv_len):
        yield corner, rows * columns, None
    for corner, rows, columns in parts(is_open, _CELLS_AT_ONCE // side):
        # torch is much slower on bools.
        differs = torch.bitwise_xor(
            *(cells_of(own, corner, rows, columns).view(torch.uint8) for own in (a, b))
        )
        if count := int(differs.count_nonzero()):
            yield corner, count, differs


def _runs(chosen: Tensor) -> Iterator[tuple[int, int, int]]:
    """The line, first tile and end of each run of chosen tiles."""
    padded = torch.nn.functional.pad(chosen, (1, 1))
    edges = (padded[:, 1:] != padded[:, :-1]).nonzero().tolist()
    for (line, begin), (_, end) in zip(edges[::2], edges[1::2], strict=True):
        yield line, begin, end
