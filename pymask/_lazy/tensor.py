"""The tensor subclass. To every operation it is the dense mask, and most views and copies stay lazy."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.node import map_aggregate

from .. import _compat
from .._backends.ops import realize
from .._backends.request import Request
from .._core.tracing import ATEN_ONLY, EAGER, TRANSFORMED, Mode, has_values, mode_for, statically_known_true
from .._outputs.dense import write
from . import ops
from .description import describe
from .flattening import Flat, Spec, carrier, flattened, unflattened
from .layout import Layout, Planes
from .ops import View, aten
from .storage import LazyStorage, Values

# From 1024 queries by 1024 keys, dense attention takes a large share of a layer's time and memory.
MANY_CELLS = 2**20
_PICKLE_VERSION = 1
# These read a tensor's sizes, dtype and device, and none of its cells.
_LIKE = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_NEW = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}


def _on_memory(name: str) -> Any:
    """A method that hands out a tensor's memory without torch's dispatcher, and so builds the mask."""

    @_compat.never_compiled
    def method(self: "LazyMask", *args: Any, **kwargs: Any) -> Any:
        cells = _in_memory(self.view_, f"Tensor.{name}")
        result = getattr(cells.requires_grad_(self.requires_grad), name)(*args, **kwargs)
        return self if result is cells else result

    return method


class LazyMask(Tensor):
    """A view of a LazyStorage, with the sizes and strides that the same view of a dense mask has."""

    view_: View
    offset_: Tensor  # a carrier of the storage offset, if there is one

    def __new__(cls, spec: Spec, names: tuple[str, ...], *tensors: Tensor) -> "LazyMask":
        """Makes a whole mask from its flat form, since that is all that dynamo can pass."""
        planes = unflattened(spec[0], dict(zip(names, tensors, strict=True)))
        return wrap(View(LazyStorage(planes, Values(*spec[1])), Layout.contiguous(planes.shape())))

    def __init__(self, *arguments: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """The inner tensors, which belong to the storage so that every alias sees it change."""
        storage = self.__dict__["view_"].storage if "view_" in self.__dict__ else None
        if storage is not None and name == "flat_form":
            return self.__tensor_flatten__()[1][:3]
        if storage is not None and name in ("cells", "token"):
            return getattr(storage, name)
        if storage is not None and storage.flat is not None:
            if name in storage.flat.tensors:
                return storage.flat.tensors[name]
            if name in storage.flat.ints:  # it was symbolic when dynamo traced the call
                return carrier(abs(storage.flat.ints[name]), storage.device)
        raise AttributeError(f"'LazyMask' object has no attribute {name!r}")

    def __tensor_flatten__(self) -> tuple[list[str], Spec]:
        storage = self.view_.storage
        spec, names = (None, ["cells"]) if storage.flat is None else storage.flat[:2]
        context = spec, tuple(storage.values), tuple(names), storage.cause
        names = [*names, "token", *(["offset_"] if "offset_" in self.__dict__ else [])]
        _compat.inherit_dynamic(self, [getattr(self, name) for name in names])
        return names, context

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Spec, size: Any, stride: Any) -> "LazyMask":
        (spec, values, names, cause), token, offset = context, inner["token"], inner.get("offset_")
        source = inner["cells"] if spec is None else unflattened(spec, inner)
        flat = Flat(spec, {name: inner[name] for name in names}, {})  # a compiler knows these by identity
        storage = LazyStorage.with_token(token)
        if storage is None:
            storage = LazyStorage(source, Values(*values), cause, flat, token)
            storage.is_graph_input = not has_values(mode_for([token]))
        else:  # a CUDA graph may have refilled the tensors, so no plan is kept
            storage.hold(source, flat)
        layout = Layout(tuple(size), tuple(stride), 0 if offset is None else offset.shape[1])
        return wrap(View(storage, layout), offset)

    def _is_view(self) -> bool:
        """False for an input of a compiler, which could not replay a slice with symbolic bounds."""
        return type(self.view_.storage.token) is not Tensor and self._base is not None

    def _stable_hash_for_caching(self) -> str:
        names, context = self.__tensor_flatten__()
        inner = [getattr(self, name) for name in names]
        return repr((context, self.view_.layout, [(x.shape, x.stride(), x.dtype, x.device) for x in inner]))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            from .sdpa import scaled_dot_product_attention

            return scaled_dot_product_attention(*args, **kwargs)
        if not is_dynamo_compiling() and any(kind is not cls and kind is not Tensor for kind in types):
            return func(*_map(args, _for_other_subclass), **_map(kwargs, _for_other_subclass))
        with _compat.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        decomposed = func.decompose(*args, **kwargs)  # under inference_mode, composite ops arrive whole
        if decomposed is not NotImplemented:
            return decomposed
        first = args[0] if args and isinstance(args[0], LazyMask) else None
        if first is not None:
            if func.is_view or func is aten._unsafe_view.default:
                return _view(func, first, args[1:], kwargs)
            if func is aten.is_pinned.default and first.view_.storage.cells is None:
                return first.view_.storage.is_pinned
            is_copy = func is aten.copy_.default and isinstance(args[1], LazyMask)
            if is_copy and ops.copy_into(first.view_, args[1].view_, *args[2:], **kwargs):
                return first
        if func in ops.RULES:
            found = ops.RULES[func](func, *_map(args, lambda mask: mask.view_), **kwargs)
            if found is not None:
                return wrap(found)
        if first is not None and func.overloadpacket in _LIKE | _NEW:
            device = kwargs.get("device") or first.view_.storage.device
            return func(first.view_.on_meta(), *args[1:], **kwargs | {"device": device})
        return _on_cells(func, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        storage, layout = self.view_
        state = "" if storage.cells is None else f", built by {storage.cause}"
        return f"LazyMask(size={list(layout.size)}, dtype={self.dtype}, device='{storage.device}'{state})"

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        storage, layout = self.view_
        if storage.flat is None or self.requires_grad:
            return storage.read(layout).requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        if storage.pickled is None:  # one object, so that aliases in one pickle stay aliases
            storage.pickled = {
                "version": _PICKLE_VERSION,
                "spec": storage.flat.spec,
                "values": tuple(storage.values),
                "tensors": storage.flat.tensors,
            }
        return _load_lazy_mask, (storage.pickled, *layout)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        storage, layout = self.view_
        if id(storage) not in memo:
            source: Any = storage.current_planes() or copy.deepcopy(storage.cells, memo)
            memo[id(storage)] = LazyStorage(source, storage.values, storage.cause)
        return wrap(View(memo[id(storage)], layout)).requires_grad_(self.requires_grad)

    @_compat.never_compiled
    def tolist(self) -> Any:
        return self.view_.storage.read(self.view_.layout).tolist()

    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self.new_empty(0).new(*args, **kwargs)

    def is_shared(self) -> bool:
        cells = self.view_.storage.cells
        return self.is_cuda if cells is None else cells.is_shared()

    def record_stream(self, stream: Any) -> None:
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).record_stream(stream)

    @property
    def data(self) -> Tensor:
        with _compat.without_subclass_functions():
            return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: Tensor) -> None:
        _rebind(
            self, other.view_ if isinstance(other, LazyMask) else _built_view(other.detach(), "Tensor.data")
        )

    # Other processes see writes to shared memory, so that too needs the cells.
    numpy, data_ptr, share_memory_ = _on_memory("numpy"), _on_memory("data_ptr"), _on_memory("share_memory_")
    apply_, map_, map2_ = _on_memory("apply_"), _on_memory("map_"), _on_memory("map2_")
    storage, _typed_storage = _on_memory("storage"), _on_memory("_typed_storage")
    const_data_ptr, __dlpack__ = _on_memory("const_data_ptr"), _on_memory("__dlpack__")
    __cuda_array_interface__ = property(
        lambda self: _in_memory(self.view_, "__cuda_array_interface__").__cuda_array_interface__
    )


_DATA: Any = Tensor.data
_DATA_GUARD = _compat.HAS_WRAPPER_TENSORS and _compat.refuse_as_data(LazyMask)


def wrap(view: View, offset: Tensor | None = None) -> LazyMask:
    storage, layout = view
    mask = _compat.new_wrapper_tensor(LazyMask, *layout, dtype=storage.values.dtype, device=storage.device)
    mask.view_ = view
    if offset is not None or layout.offset != 0:
        mask.offset_ = storage.token.new_empty(0, layout.offset) if offset is None else offset
    return mask


def can_be_lazy(mode: Mode) -> bool:
    """Export, jit.trace and torch.func can make no tensor subclass, and get a plain tensor from `to_lazy`."""
    return mode is not ATEN_ONLY and mode is not TRANSFORMED and _compat.HAS_WRAPPER_TENSORS


def to_lazy(request: Request, batch: int, values: Values, backend: str = "auto", tag: str = "") -> Tensor:
    """The lazy mask of a request, for `batch` samples. Where it cannot be lazy, it is built."""
    geometry = request.geometry
    if not can_be_lazy(geometry.mode):
        return write(request, (batch, *geometry.shape()[1:]), values.dtype, float(values.hidden))
    planes = Planes(describe(request, backend, tag), batch, geometry.heads)
    if not is_dynamo_compiling():
        return wrap(View(LazyStorage(planes, values), Layout.contiguous(planes.shape())))
    flat = flattened(planes)
    return LazyMask((flat.spec, tuple(values)), tuple(flat.tensors), *flat.tensors.values())


def _load_lazy_mask(state: dict[str, Any], size: Any, stride: Any, offset: int) -> Tensor:
    """Rebuilds a lazy mask. Only pickles call this."""
    if state["version"] != _PICKLE_VERSION:
        raise RuntimeError(
            f"a later pymask saved this lazy mask, in version {state['version']} of its format"
        )
    if "storage" not in state:
        state["storage"] = LazyStorage(unflattened(state["spec"], state["tensors"]), Values(*state["values"]))
    return wrap(View(state["storage"], Layout(size, stride, offset)))


_load_lazy_mask.__module__ = "pymask"
torch.serialization.add_safe_globals([_load_lazy_mask])


def _map(arguments: Any, change: Callable[[LazyMask], Any]) -> Any:
    return map_aggregate(arguments, lambda each: change(each) if isinstance(each, LazyMask) else each)


def _in_memory(view: View, cause: Any) -> Tensor:
    return view.storage.build(cause).as_strided(*view.layout)


def _for_other_subclass(mask: LazyMask) -> Tensor:
    return realize(mask) if mask.requires_grad else _in_memory(mask.view_, "another tensor subclass")


def _built_view(cells: Tensor, cause: Any) -> View:
    flat = cells.as_strided((cells.untyped_storage().nbytes() // cells.element_size(),), (1,), 0)
    return View(LazyStorage(flat, Values(cells.dtype, None, None), str(cause)), Layout.of(cells))


def _rebind(mask: LazyMask, view: View) -> None:
    """Makes this very tensor another view, as `resize_` and `set_` do."""
    other = wrap(view)
    with _compat.without_subclass_functions():
        _DATA.__set__(mask, other)
    mask.__dict__.pop("offset_", None)
    mask.__dict__.update(other.__dict__)


def _view(func: Any, mask: LazyMask, args: Any, kwargs: Any) -> Any:
    storage, layout = mask.view_
    is_same = func is aten.detach.default or func is aten.alias.default
    found: Any = None if is_same else func(mask.view_.on_meta(), *args, **kwargs)
    parts = found if isinstance(found, (list, tuple)) else [found]
    if not is_same and any(part.dtype is not mask.dtype or part.is_neg() for part in parts):
        return func(_in_memory(mask.view_, func), *args, **kwargs)
    views = [View(storage, layout if is_same else Layout.of(part)) for part in parts]
    if func is aten.as_strided.default and has_values(mode_for()):
        _check_bounds(views[0])
    with torch.inference_mode(mask.is_inference()):  # a view is of its base's kind
        aliases = [wrap(view) for view in views]
    for alias in aliases:
        _compat.share_storage(alias, mask)
    return type(found)(aliases) if parts is found else aliases[0]


def _check_bounds(view: View) -> None:
    size, stride, offset = view.layout
    last = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if all(size) and last >= view.storage.numel:
        raise RuntimeError(f"as_strided reaches element {last}, of a mask that has {view.storage.numel}")


def _on_cells(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs any operation on the dense cells. One that writes into a mask builds it first."""
    targets: list[tuple[LazyMask, Tensor]] = []
    _map(
        _compat.written_arguments(func, args, kwargs),
        lambda x: targets.append((x, _in_memory(x.view_, func))),
    )
    masks: list[LazyMask] = []

    def cells_of(mask: LazyMask) -> Tensor:
        masks.append(mask)
        for target, cells in targets:
            if target is mask:
                return cells
        cells = mask.view_.storage.read(mask.view_.layout)
        # A caller may have asked the mask whether it is contiguous.
        return cells.contiguous() if func is not realize and mask.is_contiguous() else cells

    args, kwargs = _map(args, cells_of), _map(kwargs, cells_of)
    storage = masks[0].view_.storage
    if (
        masks[0].dim() > 1
        and func.namespace == "aten"
        and ("attention" in str(func) or "transformer" in str(func))
    ):
        warn_if_large(masks[0], masks[0].shape[-2], masks[0].shape[-1], f"it reached {func}")
    result = args[0] if func is realize and storage.cells is None else func(*args, **kwargs)
    for target, cells in targets:
        is_moved = Layout.of(cells) != target.view_.layout or func.overloadpacket is aten.set_
        if is_moved:
            _rebind(target, _built_view(cells, func))
    if targets:
        return map_aggregate(result, lambda each: next((x for x, cells in targets if cells is each), each))
    # SDPA can then say which operation lost the description.
    if func is not realize and _is_large_mask(result, masks[0]):
        return wrap(_built_view(result, storage.cause or func))
    return result


def _is_large_mask(result: Any, source: LazyMask) -> bool:
    if type(result) is not Tensor or result.dtype is not torch.bool or mode_for([result]) is not EAGER:
        return False
    is_mask = result.layout is torch.strided and result.dim() == source.dim() == 4
    return is_mask and statically_known_true(result.shape[2] * result.shape[3] >= MANY_CELLS)


def warn_if_large(mask: Tensor, q_len: int, kv_len: int, reason: str) -> None:
    """Says, once for a mask, that attention got it dense."""
    if not statically_known_true(q_len * kv_len >= MANY_CELLS):
        return
    if not is_dynamo_compiling() and isinstance(mask, LazyMask):
        storage = mask.view_.storage
        if storage.has_warned:
            return
        storage.has_warned = True
    _warn(reason)


@_compat.constant_when_compiled
def _warn(reason: str) -> None:
    warnings.warn(
        f"attention skips nothing under this lazy mask, since {reason}. Time and memory then grow with the "
        "square of the length. Put the change into the Mask, before to_lazy",
        RuntimeWarning,
        stacklevel=5,
    )
