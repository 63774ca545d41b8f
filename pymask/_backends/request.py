"""One call's mask: a formula, its geometry, and the backend that will build it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from .._core.expression import leaves, map_leaves
from .._core.geometry import Geometry, Origin, as_rows
from .._core.operands import Operand
from .._core.pattern import Formula, map_operands
from .._core.primitives import Band, Lowered, Primitive, at_position
from .._core.program import Program, encode, lower, program_for
from .._core.rules import Rule

Shape = tuple[int, int, int, int]


class Backend(Protocol):
    """Builds outputs from checked arguments. It is the module `native`, `reference` or `opaque`."""

    def dense(
        self,
        request: "Request",
        shape: Shape,
        origin: Origin,
        dtype: torch.dtype,
        hidden: float,
        unmask_empty_rows: bool,
        out: Tensor | None,
    ) -> Tensor:
        """Builds `shape` cells from `origin` on, in `out` or a new tensor. A hidden float is `hidden`."""

    def tile_states(
        self, request: "Request", states: Tensor, origin: Origin, rows: int, columns: int
    ) -> None:
        """Fills `[samples, heads, row tiles, column tiles]`, for tiles of `rows` by `columns`."""

    def block_lists(
        self, states: Tensor, is_ragged: tuple[bool, bool]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each line of `[planes, lines, tiles]`: count and order of partial tiles, then of full ones.

        `is_ragged` says whether the last line, and each line's last tile, reach past the mask. As in
        FlexAttention, those are never full.
        """

    def first_indices(self, ids: Tensor) -> Tensor:
        """For each of `[B, N]` ids, the least index in its sample that holds the same id, as int32."""

    def rank_tree(self, parents: Tensor) -> Tensor:
        """`[B, 1, nodes, 3]`: each node's depth-first rank, its last descendant's rank, and its parent."""

    def row_runs(self, request: "Request", slots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each row's count of seen keys, its count of runs, and the starts and ends of its first `slots`."""


@dataclass(slots=True)
class Request:
    source: Formula | Program  # inside an op only the program is left, which only the kernels can read
    geometry: Geometry
    backend: Backend
    # Each of these is worked out when first wanted, and then serves every part of the mask.
    lowering: Lowered | None = None  # it may be given instead, to stand for the formula's own
    rule: Rule | None = None  # the reference backend's
    enclosure: "tuple[Request, Request] | None" = None  # the opaque backend's inner and outer mask
    _program: Program | None = None
    _trees: tuple[tuple[Tensor, Tensor], ...] = ()  # each tree's parents, and their ranks

    @property
    def formula(self) -> Formula:
        if isinstance(self.source, Program):
            raise RuntimeError("this request has only its program")
        return self.source

    def lowered(self) -> Lowered:
        if self.lowering is None:
            self.lowering = lower(self.formula, self.geometry)
        return self.lowering

    def program(self) -> Program:
        if self._program is None:
            if isinstance(self.source, Program):
                self._program = self.source
            elif self.lowering is None:
                self._program = program_for(self.source, self.geometry, self.ranks)
            else:
                self._program = encode(self.lowering, self.ranks)
        return self._program

    def ranks(self, parents: Tensor) -> Tensor:
        for known, ranks in self._trees:
            if known is parents:
                return ranks
        ranks = self.backend.rank_tree(parents)
        self._trees += ((parents, ranks),)
        return ranks

    def with_numbered_documents(self) -> "Request":
        """The same mask, with each document's id replaced by the index of its first token.

        That makes contiguous documents sorted, so bounds decide nearly every tile, and it makes ids int32.
        """

        def numbered(test: Primitive) -> Lowered:
            ids = test.shared_ids() if isinstance(test, Band) and not test.key.holds_run_starts else None
            if ids is None or ids.dim() > 2:
                return test
            starts = self.backend.first_indices(as_rows(ids))
            is_contiguous = self.geometry.may_read_values(allow_sync=False) and bool(
                (starts[:, 1:] >= starts[:, :-1]).all()
            )
            source = at_position(starts, holds_run_starts=is_contiguous)
            return Band(source, source, 0, 0)

        if isinstance(self.source, Program) or not self.geometry.has_kernels:
            return self
        return self.with_lowering(map_leaves(self.lowered(), numbered))

    def with_lowering(self, lowering: Lowered) -> "Request":
        """Other tests on the same geometry. The reference backend would ignore them."""
        return Request(self.source, self.geometry, self.backend, lowering=lowering)

    def operands(self) -> list[Operand]:
        axes = self.geometry.rows, self.geometry.columns
        held = [operand for pattern in leaves(self.formula) for operand in pattern.operands]
        return held + [axis.places for axis in axes if axis.places is not None]

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Request":
        geometry = self.geometry
        rows, columns = geometry.rows.with_places(change), geometry.columns.with_places(change)
        return Request(
            map_operands(self.formula, change), replace(geometry, rows=rows, columns=columns), self.backend
        )

    def fit_batch(self, batch: int, owner: str) -> None:
        own = self.geometry.batch
        if own != 1 and own != batch:
            raise ValueError(f"the mask's tensors must have a batch of 1, or {batch} like {owner}, got {own}")
