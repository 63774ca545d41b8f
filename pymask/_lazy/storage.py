"""What all the aliases of a lazy mask share: a description, until something needs memory for its cells."""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import has_proxy_mode, untraceable
from .._core.checks import FLOATS
from .._core.tracing import EAGER, has_values, is_capturing, mode_for
from .._outputs.dense import write
from .flattening import Flat, carrier, flattened
from .layout import Layout, Planes, shown_by


class Values(NamedTuple):
    """What a seen cell and a hidden one hold."""

    dtype: torch.dtype
    seen: Any
    hidden: Any

    @staticmethod
    def of(dtype: torch.dtype, hidden: float = -math.inf) -> "Values":
        return Values(dtype, True, False) if dtype is torch.bool else Values(dtype, 0.0, hidden)


def written(planes: Planes, values: Values) -> Tensor:
    """Builds the cells. They are expanded along whatever the description does not vary."""
    request, (dtype, seen, hidden) = planes.description.request(), values
    shape, device = request.geometry.shape(), request.geometry.device
    if values == (torch.bool, True, False) or (dtype in FLOATS and seen == 0):
        return write(request, shape, dtype, float(hidden)).expand(planes.shape())
    one, other = (torch.full((), value, dtype=dtype, device=device) for value in (seen, hidden))
    return torch.where(write(request, shape), one, other).expand(planes.shape())


class LazyStorage:
    """A contiguous `[B, H, Q, K]` mask. It has either `planes` or, once it is built, flat `cells`."""

    def __init__(
        self,
        source: Planes | Tensor,
        values: Values,
        cause: str = "",
        flat: Flat | None = None,
        token: Tensor | None = None,
    ) -> None:
        self.values = values
        self.cause = cause  # the operation that built it
        self.has_warned = self.is_pinned = False
        self.is_graph_input = False  # a compiler can trace no write into it
        self.is_replayed = False  # a CUDA graph reads its description
        # A CUDA graph made it, and each replay refills its description.
        self.is_captured = isinstance(source, Planes) and source.description.is_captured
        self.hold(source, flat)
        # It passes through a compiled graph with each view, which can then find this storage again.
        self.token = carrier(0, self.device) if token is None else token
        self.is_traced = has_proxy_mode() or type(self.token) is not Tensor  # it was made by traced code
        if type(self.token) is Tensor:
            self.token.untyped_storage().lazy_storage = weakref.ref(self)  # type: ignore[attr-defined]

    @staticmethod
    def with_token(token: Tensor) -> "LazyStorage | None":
        reference = getattr(token.untyped_storage(), "lazy_storage", None) if type(token) is Tensor else None
        return reference and reference()

    def hold(self, source: Planes | Tensor, flat: Flat | None = None) -> None:
        self.planes = None if isinstance(source, Tensor) else source
        self.cells = source if isinstance(source, Tensor) else None
        self.pickled: dict[str, Any] | None = None
        if isinstance(source, Tensor):
            self.device, self.numel, self.flat = source.device, source.numel(), None
            return
        described = source.description
        self.device, self.numel = described.device, math.prod(source.shape())
        self.flat = flat or described.cached(("flat", source.batch, source.heads), lambda: flattened(source))

    def shown_by(self, layout: Layout) -> Planes | None:
        """Describes a view, if it is not built and that can be done."""
        planes = self.current_planes()
        if planes is None:
            return None
        if not self.is_traced and has_proxy_mode():
            raise RuntimeError(
                "a tracer would take this lazy mask for a constant, though it may be an input. Call to_lazy "
                "inside the traced function, or use to_dense"
            )
        self._note_capture()
        return shown_by(layout, planes)

    def current_planes(self) -> Planes | None:
        """The description as it is now. No later replay changes it, or outdates a plan that it keeps."""
        if self.planes is None or not self._is_refilled():
            return self.planes
        return self.planes._replace(description=self.planes.description.copied(Tensor.clone))

    def _is_refilled(self) -> bool:
        return self.is_captured and self.planes is not None and not is_capturing(self.device)

    def read(self, layout: Layout) -> Tensor:
        """A view's cells, which nobody may change. Unless it is built already, it stays a description."""
        shown = self.shown_by(layout)
        if shown is not None:
            return written(shown, self.values).reshape(layout.size)
        if self.cells is None and any(count == 0 for count in layout.size):
            return torch.empty(layout.size, dtype=self.values.dtype, device=self.device)
        return (self._flat_cells() if self.cells is None else self.cells).as_strided(*layout)

    def build(self, cause: Any) -> Tensor:
        """Gives it memory, for good, since `cause` may write into that."""
        self.check_change(cause)
        if self.cells is None:
            cells = self._flat_cells()
            if not has_values(mode_for([cells])):  # a compiler takes as_strided only on what is no view
                cells = cells.clone()
            self.hold(cells.pin_memory() if self.is_pinned else cells)
            self.cause = str(cause)
        assert self.cells is not None
        return self.cells

    def check_change(self, cause: Any) -> None:
        if self.is_graph_input:
            raise untraceable(cause)
        self._note_capture()
        if self._is_refilled():
            raise RuntimeError(
                f"{cause} would build or change a lazy mask that a CUDA graph refills, so it would miss "
                "later replays. Use its clone()"
            )
        if self.is_replayed:
            raise RuntimeError(
                f"{cause} would change a lazy mask whose description a CUDA graph reads, so a replay would "
                "miss the change. Call to_lazy inside the capture, and refill the Mask's tensors instead"
            )

    def _note_capture(self) -> None:
        if self.planes is not None and not self.planes.description.is_captured and mode_for() is EAGER:
            self.is_replayed |= is_capturing(self.device)

    def _flat_cells(self) -> Tensor:
        assert self.planes is not None
        return written(self.planes, self.values).contiguous().view(-1)
