"""Where a mask's rows and columns lie."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import ceil_div, output_size
from .opcodes import COUNTED, LISTED
from .operands import Operand
from .tracing import Mode, has_values, is_capturing

CPU = torch.device("cpu")


@dataclass(slots=True)
class Axis:
    """The rows or the columns, and the position of each."""

    length: int
    offset: int
    placing: int = COUNTED  # index i is at offset + i, SHIFTED also by places[b], or LISTED at places[b, i]
    places: Operand | None = None  # the tensor of offsets or positions, unless it is COUNTED
    is_implied: bool = False  # the caller gave no offset, so its end is that of the other axis
    has_empty_slots: bool = False  # a negative position is hidden, which a lowered mask says by itself

    def positions(self, device: torch.device) -> Tensor:
        """A new int64 tensor, `[1 or B, length]`."""
        if self.places is not None and self.placing == LISTED:
            return as_rows(self.places.tensor).to(
                torch.int64, memory_format=torch.contiguous_format, copy=True
            )
        counted = torch.arange(self.length, device=device)[None] + self.offset
        return counted if self.places is None else counted + as_column(self.places.tensor)

    def with_places(self, change: Callable[[Operand], Operand]) -> "Axis":
        return self if self.places is None else replace(self, places=change(self.places))


@dataclass(slots=True)
class Geometry:
    """The sizes and the place of a mask, after its arguments have been checked."""

    batch: int  # 1 if nothing varies by sample, and so too the heads
    heads: int
    rows: Axis
    columns: Axis
    device: torch.device
    mode: Mode
    has_kernels: bool  # whether the native kernels may be called

    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.rows.length, self.columns.length

    def check_size(self, tile: tuple[int, int]) -> None:
        """Refuses an output that is too large, given the rows and columns that each element stands for."""
        rows, columns = ceil_div(self.rows.length, tile[0]), ceil_div(self.columns.length, tile[1])
        output_size(self.batch, self.heads, rows, columns)

    def positions(self) -> tuple[Tensor, Tensor]:
        return self.rows.positions(self.device), self.columns.positions(self.device)

    def has_int_offsets(self) -> bool:
        return self.rows.places is None and self.columns.places is None

    def is_unplaced(self) -> bool:
        """Whether the caller gave no offset or indices."""
        return self.rows.is_implied and self.columns.places is None and self.columns.offset == 0

    def has_values(self) -> bool:
        return has_values(self.mode)

    def may_read_values(self, allow_sync: bool) -> bool:
        return self.has_values() and (self.device == CPU or (allow_sync and not is_capturing(self.device)))


class Origin(NamedTuple):
    """The first cell of a part of a mask. The part's sizes are those of the output that it fills."""

    sample: int = 0
    head: int = 0
    row: int = 0
    column: int = 0


START = Origin()


def as_rows(per_token: Tensor) -> Tensor:
    return per_token if per_token.dim() == 2 else per_token[None]


def as_column(per_sample: Tensor) -> Tensor:
    return per_sample.long().reshape(-1, 1)
