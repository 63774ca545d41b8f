"""Takes some samples, heads, rows or columns of a description."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import ceil_div
from .._core.expression import map_leaves, with_heads
from .._core.geometry import Axis
from .._core.opcodes import LISTED
from .._core.operands import Q_INDICES, Operand
from .._core.primitives import Primitive, Ranges, Selection, Source, Table, at_index
from .description import Description


class Span(NamedTuple):
    """Evenly spaced rows or columns. A step of 0 repeats one."""

    start: int
    length: int
    step: int = 1

    def indices(self, device: torch.device) -> Tensor:
        return self.start + self.step * torch.arange(self.length, device=device)


def _picked(tensor: Tensor, dim: int, indices: tuple[int, ...] | Tensor) -> Tensor:
    if tensor.shape[dim] == 1:
        return tensor
    if isinstance(indices, Tensor):
        return tensor.index_select(dim, indices)
    # An index tensor would be a copy from the host, which a CUDA graph cannot capture.
    return torch.stack([tensor.select(dim, index) for index in indices], dim)


def of_samples(whole: Description, samples: tuple[int, ...] | Tensor) -> Description:
    return whole.with_tensors(
        lambda tensor, has_samples: _picked(tensor, 0, samples) if has_samples else tensor
    )


def of_heads(whole: Description, heads: tuple[int, ...]) -> Description:
    some = whole.with_tensors(lambda tensor, _: _picked(tensor, 1, heads) if tensor.dim() > 2 else tensor)
    return some.with_lowered(with_heads(some.lowered, heads))


def of_cells(whole: Description, rows: Span, columns: Span) -> Description:
    """Takes some rows, and some neighbouring columns."""
    lowered, axes = whole.lowered, [whole.rows, whole.columns]
    for side, span in enumerate((rows, columns)):
        axis = axes[side]
        if span == (0, axis.length, 1):
            continue
        lowered = map_leaves(lowered, lambda test: _along(test, side, span))  # noqa: B023
        if span.step == 1 and axis.placing != LISTED:
            axes[side] = Axis(span.length, axis.offset + span.start, axis.placing, axis.places)
        else:
            places = axis.positions(whole.device).index_select(1, span.indices(whole.device))
            axes[side] = Axis(span.length, 0, LISTED, Operand(Q_INDICES, places))
    return Description(lowered, axes[0], axes[1], whole.device, whole.backend, whole.tag)


def _along(test: Primitive, side: int, span: Span) -> Primitive:
    """Cuts what a test reads by row, on side 0, or by column. The axis serves what it reads by position."""
    name, fields = ("query", "key")[side], test.arguments()
    source = fields.get(name)
    if not isinstance(source, Source) or not source.is_by_index():
        return test
    if source.tensor is not None:
        fields[name] = at_index(source.tensor.index_select(-1, span.indices(source.tensor.device)))
        return type(test)(**fields)
    assert isinstance(test, (Ranges, Selection, Table))
    tables, size = ("low", "high") if isinstance(test, Ranges) else ("entries",), f"{name}_block"
    block, device = fields.get(size, 1), fields[tables[0]].device
    if span.step == 1 and span.start % block == 0:
        entries = Span(span.start // block, ceil_div(span.length, block)).indices(device)
    else:
        entries = span.indices(device) // block
        fields |= {size: 1} if size in fields else {}
    return type(test)(**fields | {table: fields[table].index_select(2 + side, entries) for table in tables})
