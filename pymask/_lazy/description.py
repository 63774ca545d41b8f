"""What a lazy mask holds in place of its cells: lowered primitives, on their rows and columns."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._attention.dispatcher import Dispatcher
from .._backends import reference
from .._backends.binding import mode_and_backend
from .._backends.request import Request
from .._core.expression import ByHead, leaves, negated, nodes
from .._core.geometry import START, Axis, Geometry
from .._core.opcodes import SHIFTED
from .._core.operands import Operand
from .._core.pattern import Pattern
from .._core.primitives import INDEX, Lowered, Opaque, Ranges, Table, at_index, map_tensors
from .._core.rules import Cells, Rule
from .._core.tracing import DISPATCHED, EAGER, is_capturing, mode_for
from .._outputs.dense import write
from .._outputs.intervals import to_intervals
from .._outputs.mask_mod import mask_mod_for

_Found = TypeVar("_Found")
# Each slice of a mask has a plan of its own, and a loop may take a new slice at every step.
_MAX_CACHED = 16


class Description:
    """A mask that is bound to its geometry, and whose tensors nobody changes.

    So whatever is worked out from it is kept, and serves every later call.
    """

    def __init__(
        self, lowered: Lowered, rows: Axis, columns: Axis, device: torch.device, backend: str, tag: str = ""
    ) -> None:
        self.lowered, self.rows, self.columns = lowered, rows, columns
        self.device, self.backend = device, backend
        self.tag = tag  # its maker's note, which stays with its copies and parts
        self.batch = self.heads = 1  # each is 1 if nothing varies along it
        self.tensors: list[Tensor] = []
        self._visit(self._note)
        for node in nodes(lowered):
            if isinstance(node, ByHead):
                self.heads = len(node.choices)
        self.is_captured = mode_for() is EAGER and is_capturing(device)
        self._cache: dict[Hashable, Any] = {}

    def _note(self, tensor: Tensor, has_samples: bool) -> Tensor:
        self.tensors.append(tensor)
        if has_samples and tensor.shape[0] != 1:
            self.batch = tensor.shape[0]
        if tensor.dim() > 2 and tensor.shape[1] != 1:
            self.heads = tensor.shape[1]
        return tensor

    def _visit(self, change: Callable[[Tensor, bool], Tensor]) -> tuple[Lowered, Axis, Axis]:
        def changed(axis: Axis) -> Axis:
            if axis.places is None:
                return axis
            places = axis.places.tensor
            places = change(places, places.dim() > (0 if axis.placing == SHIFTED else 1))
            return Axis(axis.length, axis.offset, axis.placing, Operand(axis.places.role, places))

        return map_tensors(self.lowered, change), changed(self.rows), changed(self.columns)

    def with_tensors(
        self, change: Callable[[Tensor, bool], Tensor], device: torch.device | None = None
    ) -> "Description":
        """Applies `change` to each tensor, and tells it whether the first dimension is the batch."""
        return Description(*self._visit(change), device or self.device, self.backend, self.tag)

    def with_lowered(self, lowered: Lowered) -> "Description":
        return Description(lowered, self.rows, self.columns, self.device, self.backend, self.tag)

    def copied(self, copy: Callable[[Tensor], Tensor], device: torch.device | None = None) -> "Description":
        """Replaces each tensor by `copy` of it. One that is expanded stays so."""

        def copy_once(tensor: Tensor, has_samples: bool) -> Tensor:
            stored = tensor
            for dim in range(tensor.dim()):
                if tensor.stride(dim) == 0 and tensor.shape[dim] > 1:
                    stored = stored.narrow(dim, 0, 1)
            return copy(tensor) if stored is tensor else copy(stored).expand(tensor.shape)

        return self.with_tensors(copy_once, device)

    def to(self, device: torch.device, non_blocking: bool) -> "Description":
        def moved() -> Description:
            return self.copied(lambda tensor: tensor.to(device, non_blocking=non_blocking), device)

        if device == self.device:
            return self
        # A later caller could not know what an unfinished copy must wait for.
        return moved() if non_blocking else self.cached(device, moved)

    def negated(self) -> "Description":
        return self.cached("not", lambda: self.with_lowered(negated(self.lowered)))

    def request(self, *beside: Tensor) -> Request:
        """A request for whatever is running now, on the tensors `beside` the mask too."""
        mode, backend = mode_and_backend(self.backend, self.device, [*self.tensors, *beside])
        geometry = Geometry(
            self.batch, self.heads, self.rows, self.columns, self.device, mode, backend is not reference
        )
        return Request(Primitives(self.lowered), geometry, backend, lowering=self.lowered)

    def dispatcher(self, query: Tensor) -> Dispatcher:
        request = self.request(query)
        mode = request.geometry.mode
        if mode is not EAGER and mode is not DISPATCHED:
            return Dispatcher(request)
        return self.cached((mode, request.geometry.has_kernels), lambda: Dispatcher(request))

    def cached(self, key: Hashable, find: Callable[[], _Found]) -> _Found:
        mode = mode_for(self.tensors)
        # What a graph computes holds nothing until that graph is replayed.
        if (mode is not EAGER and mode is not DISPATCHED) or is_capturing(self.device) > self.is_captured:
            return find()
        # Autograd cannot save what was made in inference mode, and another stream would not wait for it.
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        key = key, torch.is_inference_mode_enabled(), stream
        found: _Found = self._cache.pop(key, None) or find()
        self._cache[key] = found
        for oldest in list(self._cache)[:-_MAX_CACHED]:
            self._cache.pop(oldest, None)
        return found


class Primitives(Pattern):
    """Stands for patterns that are already lowered. Its definition runs a BlockMask's `mask_mod`."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered

    def lower(self, geometry: Geometry) -> Lowered:
        return self.lowered

    def define(self, geometry: Geometry) -> Rule:
        mask_mod, _ = mask_mod_for(Request(self, geometry, reference, lowering=self.lowered), 1, 1)
        b, h, q, k = (torch.arange(size, device=geometry.device) for size in geometry.shape())

        def rule(cells: Cells) -> Tensor:
            planes = cells.planes(b.view(-1, 1, 1, 1)), cells.planes(h.view(1, -1, 1, 1))
            return mask_mod(*planes, cells.query(q[None]), cells.key(k[None]))

        return rule

    def __repr__(self) -> str:
        return "a lazy mask"


def describe(request: Request, backend: str = "auto", tag: str = "") -> Description:
    """Describes a request as it is now, with copies of all that it reads."""
    geometry, lowered = request.geometry, request.lowered()
    if any(isinstance(test, Opaque) for test in leaves(lowered)):
        lowered = _evaluated(request)
    return Description(lowered, geometry.rows, geometry.columns, geometry.device, backend, tag).copied(_copy)


def _copy(tensor: Tensor) -> Tensor:
    is_indexable = tensor.dtype.is_signed or tensor.dtype.itemsize == 1  # torch lacks ops for the others
    return tensor.clone() if is_indexable else tensor.long()


def _evaluated(request: Request) -> Lowered:
    """Calls a function that cannot be split, and keeps each row's runs, unless a table is smaller."""
    geometry = request.geometry
    batch, heads, rows, columns = geometry.shape()
    if not geometry.may_read_values(allow_sync=True) or batch * heads * rows * columns == 0:
        return Table(INDEX, INDEX, write(request, geometry.shape()))
    strips = []
    for strip in reference.strips(batch * heads, columns, 0, rows):
        height = strip.stop - strip.start
        seen = write(request, (batch, heads, height, columns), origin=START._replace(row=strip.start))
        table = Description(Table(INDEX, INDEX, seen), Axis(height, 0), Axis(columns, 0), seen.device, "auto")
        strips.append(torch.stack(to_intervals(table.request())))
        if 2 * strips[-1].element_size() * strips[-1].shape[-1] > columns:
            return Table(INDEX, INDEX, write(request, geometry.shape()))
    most = max(strip.shape[-1] for strip in strips)
    start, end = torch.cat([F.pad(each, (0, most - each.shape[-1]), value=columns) for each in strips], 3)
    return Ranges(INDEX, at_index(torch.arange(columns, device=geometry.device)), start, end - 1)
