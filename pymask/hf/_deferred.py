"""A mask that travels through a model as a tensor, and is built only if the model reads it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.node import map_aggregate

from .._attention.dispatcher import Dispatcher
from .._attention.snapshot import snapshot
from .._backends import opaque, reference
from .._backends.request import Request
from .._compat import new_wrapper_tensor, no_torch_function
from .._core.expression import all_of
from .._core.tracing import COMPILED
from .._outputs.dense import write
from ._dense_mask import additive
from ._packing import Documents, MaskArgs
from ._stats import note_dense

aten = torch.ops.aten


class MaskState:
    """What all aliases of one DeferredMask share."""

    def __init__(
        self, request: Request, batch: int, dtype: torch.dtype, mask_args: MaskArgs | None = None
    ) -> None:
        # A static cache advances its offset in place, before the first layer attends.
        self.request = snapshot(request)
        self.shape = (batch, *request.geometry.shape()[1:])
        self.dtype = dtype
        self.mask_args = mask_args
        self._dispatcher = Dispatcher(self.request)
        self.built: Tensor | None = None
        self.is_exposed = False  # someone can write into `built`, so only that tells what the mask is
        # The last packing keywords and the mask that came of them, for the other layers.
        self.packed: tuple[list[object], MaskState | None] | None = None

    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self._usable()) if is_dynamo_compiling() else self._dispatcher

    def dense(self) -> Tensor:
        if self.built is not None:
            return self.built
        built = write(self._usable(), self.shape, self.dtype)
        if not is_dynamo_compiling():
            self.built = built
        return built

    def seen(self) -> Tensor:
        return write(self._usable(), self.shape)

    def within(self, documents: Documents) -> "MaskState":
        request, mask_args = self._usable(), self.mask_args
        if mask_args is not None and mask_args.chunk_size is not None:
            formula = documents.in_chunks(mask_args.chunk_size, mask_args.valid)
        else:
            formula = all_of(request.formula, documents.formula())
        geometry, batch = request.geometry, self.shape[0]
        if documents.of_query.shape[0] != 1:
            batch = documents.of_query.shape[0]
            geometry = replace(geometry, batch=batch)
        return MaskState(Request(formula, geometry, request.backend), batch, self.dtype, mask_args)

    def _usable(self) -> Request:
        """The mask may have been asked for eagerly, while a compiled layer is reading it."""
        request = self.request
        if not is_dynamo_compiling():
            return request
        backend = reference if request.backend is opaque else request.backend
        return Request(request.formula, replace(request.geometry, mode=COMPILED), backend)

    def copied(self) -> "MaskState":
        return MaskState(self.request, self.shape[0], self.dtype, self.mask_args)


class DeferredMask(Tensor):
    """To every torch operation it is eager attention's additive `[B, H, Q, K]` mask."""

    state: MaskState

    __torch_function__ = no_torch_function

    def __new__(cls, state: MaskState) -> "DeferredMask":
        assert new_wrapper_tensor is not None
        mask: DeferredMask = new_wrapper_tensor(
            cls, state.shape, dtype=state.dtype, device=state.request.geometry.device
        )
        mask.state = state
        return mask

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredMask({self.state.dense()!r})"

    # torch does these without its dispatcher.
    def tolist(self) -> list[Any]:
        return self.state.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        self.state.is_exposed = True
        return self.state.dense().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.state.is_exposed:
            return copy.deepcopy(self.state.dense(), memo)
        return DeferredMask(self.state.copied())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.state.dense().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], DeferredMask):
            same = _without_building(func, args[0], args[1:], kwargs)
            if same is not None:
                return same
        states: list[MaskState] = []

        def built(argument: Any) -> Any:
            if not isinstance(argument, DeferredMask):
                return argument
            states.append(argument.state)
            return argument.state.dense()

        if func is aten.cat.default:  # joined to the caller's bool mask, it would make that 0 and 1
            dtype = next((part.dtype for part in args[0] if isinstance(part, DeferredMask)), None)
            args = (
                [additive(part, dtype) if dtype and part.dtype is torch.bool else part for part in args[0]],
                *args[1:],
            )
        result = func(*map_aggregate(args, built), **map_aggregate(kwargs, built))
        for state in states:
            state.is_exposed |= _may_write(result, state.dense())
        mask_args, (_, heads, *cells) = states[0].mask_args, states[0].shape
        if isinstance(result, Tensor) and result.dim() == 4 and list(result.shape[2:]) == cells:
            if func is aten.add.Tensor and result.shape[1] > heads:
                note_dense("this model", "it adds the mask to scores or biases of its own", *cells)
            if mask_args is not None:
                mark(
                    result,
                    mask_args if func is aten._to_copy.default else mask_args._replace(chunk_size=None),
                )
        return result


def mark(built: Tensor, mask_args: MaskArgs) -> Tensor:
    """Tells the attention function that transformers asked for this mask, so it may lack the documents."""
    built.pymask_args = mask_args  # type: ignore[attr-defined]
    return built


def _without_building(
    func: Callable[..., Any], mask: DeferredMask, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> DeferredMask | None:
    """What checkpointing and careful models do to a mask, and which leaves its meaning alone."""
    state = mask.state
    if func is aten.detach.default or func is aten.alias.default:
        return DeferredMask(state)
    if func in (aten.slice.Tensor, aten.expand.default):
        is_whole = func(torch.empty(mask.shape, device="meta"), *args, **kwargs).shape == mask.shape
        return DeferredMask(state) if is_whole else None
    if func in (aten.clone.default, aten._to_copy.default) and not state.is_exposed:
        dtype, device = kwargs.get("dtype") or mask.dtype, kwargs.get("device") or mask.device
        if dtype == mask.dtype and device == mask.device:
            return DeferredMask(state.copied())
    return None


def _may_write(result: Any, built: Tensor) -> bool:
    """Whether an op wrote into `built`, or gave a view of it."""
    if isinstance(result, (list, tuple)):
        return any(_may_write(part, built) for part in result)
    if not isinstance(result, Tensor):
        return result is None
    if result.layout is not torch.strided:
        return False
    return result.untyped_storage().data_ptr() == built.untyped_storage().data_ptr()
