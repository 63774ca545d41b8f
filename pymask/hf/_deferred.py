"""A mask that travels through a model as a tensor, and is built only if the model reads it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.node import map_aggregate

from .._attention.attender import Attender
from .._attention.snapshot import snapshot
from .._backends import opaque, reference
from .._backends.request import Request
from .._compat import new_wrapper_tensor, no_torch_function
from .._core.expression import all_of
from .._core.tracing import TRACED
from .._outputs.dense import write
from ._packing import Asked, Documents
from ._ready import additive
from ._stats import note_dense

aten = torch.ops.aten


class Source:
    """What all aliases of one DeferredMask share."""

    def __init__(self, request: Request, batch: int, dtype: torch.dtype, asked: Asked | None = None) -> None:
        # A static cache advances its offset in place, before the first layer attends.
        self.request = snapshot(request)
        self.shape = (batch, *request.geometry.shape()[1:])
        self.dtype = dtype
        self.asked = asked
        self._attender = Attender(self.request)
        self.built: Tensor | None = None
        self.is_exposed = False  # someone can write into `built`, so only that tells what the mask is
        # The last packing keywords and the mask that came of them, for the other layers.
        self.packed: tuple[list[object], Source | None] | None = None

    def attender(self) -> Attender:
        return Attender(self._usable()) if is_dynamo_compiling() else self._attender

    def dense(self) -> Tensor:
        if self.built is not None:
            return self.built
        built = write(self._usable(), self.shape, self.dtype)
        if not is_dynamo_compiling():
            self.built = built
        return built

    def seen(self) -> Tensor:
        return write(self._usable(), self.shape)

    def within(self, documents: Documents) -> "Source":
        request, asked = self._usable(), self.asked
        if asked is not None and asked.chunk_size is not None:
            formula = documents.in_chunks(asked.chunk_size, asked.valid)
        else:
            formula = all_of(request.formula, documents.formula())
        geometry, batch = request.geometry, self.shape[0]
        if documents.of_query.shape[0] != 1:
            batch = documents.of_query.shape[0]
            geometry = replace(geometry, batch=batch)
        return Source(Request(formula, geometry, request.backend), batch, self.dtype, asked)

    def _usable(self) -> Request:
        """The mask may have been asked for eagerly, while a compiled layer is reading it."""
        request = self.request
        if not is_dynamo_compiling():
            return request
        backend = reference if request.backend is opaque else request.backend
        return Request(request.formula, replace(request.geometry, mode=TRACED), backend)

    def copied(self) -> "Source":
        return Source(self.request, self.shape[0], self.dtype, self.asked)


class DeferredMask(Tensor):
    """To every torch operation it is eager attention's additive `[B, H, Q, K]` mask."""

    source: Source

    __torch_function__ = no_torch_function

    def __new__(cls, source: Source) -> "DeferredMask":
        assert new_wrapper_tensor is not None
        mask: DeferredMask = new_wrapper_tensor(
            cls, source.shape, dtype=source.dtype, device=source.request.geometry.device
        )
        mask.source = source
        return mask

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredMask({self.source.dense()!r})"

    # torch does these without its dispatcher.
    def tolist(self) -> list[Any]:
        return self.source.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        self.source.is_exposed = True
        return self.source.dense().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.source.is_exposed:
            return copy.deepcopy(self.source.dense(), memo)
        return DeferredMask(self.source.copied())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.dense().__reduce_ex__(protocol)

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
        sources: list[Source] = []

        def built(argument: Any) -> Any:
            if not isinstance(argument, DeferredMask):
                return argument
            sources.append(argument.source)
            return argument.source.dense()

        if func is aten.cat.default:  # joined to the caller's bool mask, it would make that 0 and 1
            dtype = next((part.dtype for part in args[0] if isinstance(part, DeferredMask)), None)
            args = (
                [additive(part, dtype) if dtype and part.dtype is torch.bool else part for part in args[0]],
                *args[1:],
            )
        result = func(*map_aggregate(args, built), **map_aggregate(kwargs, built))
        for source in sources:
            source.is_exposed |= _may_write(result, source.dense())
        asked, (_, heads, *cells) = sources[0].asked, sources[0].shape
        if isinstance(result, Tensor) and result.dim() == 4 and list(result.shape[2:]) == cells:
            if func is aten.add.Tensor and result.shape[1] > heads:
                note_dense("this model", "it adds the mask to scores or biases of its own", *cells)
            if asked is not None:
                mark(result, asked if func is aten._to_copy.default else asked._replace(chunk_size=None))
        return result


def mark(built: Tensor, asked: Asked) -> Tensor:
    """Tells the attention function that transformers asked for this mask, so it may lack the documents."""
    built.pymask_asked = asked  # type: ignore[attr-defined]
    return built


def _without_building(
    func: Callable[..., Any], mask: DeferredMask, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> DeferredMask | None:
    """What checkpointing and careful models do to a mask, and which leaves its meaning alone."""
    source = mask.source
    if func is aten.detach.default or func is aten.alias.default:
        return DeferredMask(source)
    if func in (aten.slice.Tensor, aten.expand.default):
        is_whole = func(torch.empty(mask.shape, device="meta"), *args, **kwargs).shape == mask.shape
        return DeferredMask(source) if is_whole else None
    if func in (aten.clone.default, aten._to_copy.default) and not source.is_exposed:
        dtype, device = kwargs.get("dtype") or mask.dtype, kwargs.get("device") or mask.device
        if dtype == mask.dtype and device == mask.device:
            return DeferredMask(source.copied())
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
