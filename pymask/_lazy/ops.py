"""The operations that make a new lazy mask from an old one. Each rule gives None where it cannot."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.binding import concrete_device
from .._compat import without_dispatch_modes
from .._core.checks import FLOATS, INTEGERS, MAX_PATTERNS
from .._core.expression import ALWAYS, all_of, leaves
from .._core.geometry import CPU, Axis
from .._core.primitives import KeyFlag, at_index, at_position
from .._core.tracing import statically_known_true
from .description import Description
from .indexing import of_samples
from .layout import Layout, Planes
from .storage import LazyStorage, Values

aten = torch.ops.aten


class View(NamedTuple):
    storage: LazyStorage
    layout: Layout

    def on_meta(self) -> Tensor:
        """A tensor without cells, on which torch works out a result's layout and checks its arguments."""
        flat = torch.empty(self.storage.numel, dtype=self.storage.values.dtype, device="meta")
        return flat.as_strided(*self.layout)

    def gives_contiguous(self, memory_format: torch.memory_format | None = None) -> bool:
        """Whether a copy is contiguous. By default, it keeps the order of the strides."""
        if memory_format not in (None, torch.preserve_format):
            return memory_format is torch.contiguous_format
        steps = [step for count, step in zip(*self.layout[:2], strict=True) if count != 1 and step != 0]
        return all(outer > inner for outer, inner in itertools.pairwise(steps))


def _new(planes: Planes, values: Values, size: tuple[int, ...]) -> View:
    return View(LazyStorage(planes, values), Layout.contiguous(size))


def _applied(func: Callable[..., Tensor], values: Values, *args: Any, **kwargs: Any) -> Values:
    with without_dispatch_modes():
        both = func(torch.tensor(values[1:], dtype=values.dtype, device=CPU), *args, **kwargs)
        return Values(both.dtype, *both.tolist())


def _copy(
    func: Any,
    mask: View,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> View | None:
    values, planes = mask.storage.values, mask.storage.shown_by(mask.layout)
    if planes is None or layout not in (None, torch.strided) or not mask.gives_contiguous(memory_format):
        return None
    if dtype is not None and dtype is not values.dtype:
        # What infinity becomes in an integer depends on the device.
        is_exact = dtype in INTEGERS and {values.seen, values.hidden} <= {0, 1}
        if not (is_exact or dtype is torch.bool or dtype in FLOATS):
            return None
        values = _applied(Tensor.to, values, dtype)
    described = planes.description
    if device is not None:
        described = described.to(concrete_device(device), non_blocking)
    if pin_memory:
        described = described.copied(Tensor.pin_memory)
    copy = _new(planes._replace(description=described), values, mask.layout.size)
    copy.storage.is_pinned = bool(pin_memory)
    return copy


def _pinned(func: Any, mask: View, device: torch.device | None = None) -> View | None:
    return _copy(func, mask, pin_memory=True) if mask.storage.device == CPU else None


def _empty_like(func: Any, mask: View, **options: Any) -> View | None:
    """Any cells will do. `copy_` can then give it a description, as the hooks that offload tensors do."""
    size, storage = mask.layout.size, mask.storage
    if storage.planes is None or len(size) < 2 or options.get("dtype") not in (None, storage.values.dtype):
        return None
    if options.get("layout") not in (None, torch.strided):
        return None
    if not mask.gives_contiguous(options.get("memory_format")):
        return None
    device = concrete_device(options.get("device") or storage.device)
    anything = Description(ALWAYS, Axis(size[-2], 0), Axis(size[-1], 0), device, "auto")
    empty = _new(Planes(anything, torch.Size(size[:-2]).numel(), 1), storage.values, size)
    empty.storage.is_pinned = bool(options.get("pin_memory"))
    return empty


def _pointwise(func: Any, mask: View, *scalars: Any) -> View | None:
    if not all(type(scalar) in (bool, int, float) for scalar in scalars) or not mask.gives_contiguous():
        return None
    planes = mask.storage.shown_by(mask.layout)
    if planes is None:
        return None
    return _new(planes, _applied(func, mask.storage.values, *scalars), mask.layout.size)


def _and_keys(func: Any, one: View | Tensor, other: View | Tensor) -> View | None:
    """`mask & valid`, for a bool `valid` of one row."""
    mask, valid = (one, other) if isinstance(one, View) else (other, one)
    if not isinstance(mask, View) or not isinstance(valid, Tensor):
        return None
    own, storage = mask.layout.size, mask.storage
    if max(len(own), valid.dim()) != 4:
        return None
    batch, heads, rows, columns = (1,) * (4 - len(own)) + own
    if (valid.dtype, storage.values.dtype, valid.device) != (torch.bool, torch.bool, storage.device):
        return None
    if not mask.gives_contiguous():
        return None
    samples, *rest = (1,) * (4 - valid.dim()) + tuple(valid.shape)
    if rest != [1, 1, columns] or (samples != 1 and batch != 1 and samples != batch):
        return None
    size = samples if batch == 1 else batch, heads, rows, columns
    planes = storage.shown_by(mask.layout.expanded(size))
    described = None if planes is None or planes.shape() != size else seen_in(planes, storage.values)
    if described is None or len(leaves(described.lowered)) >= MAX_PATTERNS:
        return None
    flags, keys = valid.reshape(samples, columns).clone(), described.columns
    is_by_position = keys.places is None and keys.offset == 0  # proofs and flex serve that better
    test = KeyFlag(at_position(flags) if is_by_position else at_index(flags))
    described = described.with_lowered(all_of(described.lowered, test))
    return _new(Planes(described, *size[:2]), Values.of(torch.bool), size)


def _some_samples(func: Any, mask: View, dim: int, index: Tensor) -> View | None:
    size = mask.layout.size
    if not isinstance(mask, View) or not isinstance(index, Tensor) or len(size) != 4 or dim not in (0, -4):
        return None
    planes = mask.storage.shown_by(mask.layout)
    if planes is None or planes.shape() != size or index.dim() != 1:
        return None
    samples = torch.arange(size[0], device=mask.storage.device).index_select(0, index)  # it checks them
    described = of_samples(planes.description, samples)
    size = index.shape[0], *size[1:]
    return _new(Planes(described, *size[:2]), mask.storage.values, size)


def seen_in(planes: Planes, values: Values, most_hidden: float = float("-inf")) -> Description | None:
    """Describes the cells that attend, unless the values are a bias. A float up to `most_hidden` hides."""
    dtype, one, other = values
    for seen, hidden, is_negated in ((one, other, False), (other, one, True)):
        if (seen and not hidden) if dtype is torch.bool else (seen == 0 and hidden <= most_hidden):
            return planes.description.negated() if is_negated else planes.description
    return None


def copy_into(target: View, source: View, non_blocking: bool = False) -> bool:
    """Does `copy_` by handing over the description, if it overwrites all of a storage."""
    storage, size = target.storage, target.layout.size
    if storage.planes is None or source.layout.size != size or target.layout != Layout.contiguous(size):
        return False
    if not statically_known_true(torch.Size(size).numel() == storage.numel):
        return False
    options = {"dtype": storage.values.dtype, "device": storage.device, "non_blocking": non_blocking}
    copy = _copy(None, source, **options, memory_format=torch.contiguous_format)  # type: ignore[arg-type]
    if copy is None or copy.storage.planes is None:
        return False
    storage.check_change(aten.copy_.default)
    storage.values = copy.storage.values
    storage.hold(copy.storage.planes)
    return True


RULES: dict[Any, Callable[..., View | None]] = {
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten._pin_memory.default: _pinned,
    aten.empty_like.default: _empty_like,
    aten.bitwise_not.default: _pointwise,
    aten.logical_not.default: _pointwise,
    **{getattr(aten, name).Scalar: _pointwise for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    aten.bitwise_and.Tensor: _and_keys,
    aten.logical_and.default: _and_keys,
    aten.index_select.default: _some_samples,
}
