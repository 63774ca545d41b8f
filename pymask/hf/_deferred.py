"""A mask that travels through a model as a tensor, and is built only if the model reads it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.node import map_aggregate

from .._compat import new_wrapper_tensor, no_torch_function
from .._internal import TRACED, Attender, Operand, Request, write


class Source:
    """What all aliases of one DeferredMask share."""

    def __init__(self, request: Request, batch: int, dtype: torch.dtype) -> None:
        # A static cache advances its offset in place, before the first layer attends.
        self.request = request.with_operands(lambda held: Operand(held.role, held.tensor.clone()))
        self.shape = (batch, 1, request.geometry.rows.length, request.geometry.columns.length)
        self.dtype = dtype
        self._attender = Attender(self.request, is_private=True)
        self.built: Tensor | None = None

    def attender(self) -> Attender:
        return Attender(self._traced()) if is_dynamo_compiling() else self._attender

    def dense(self) -> Tensor:
        if self.built is not None:
            return self.built
        request = self._traced() if is_dynamo_compiling() else self.request
        built = write(request, self.shape, self.dtype)
        if not is_dynamo_compiling():
            self.built = built
        return built

    def _traced(self) -> Request:
        """The mask was asked for eagerly, but a layer compiled on its own is reading it."""
        return Request(
            self.request.formula, replace(self.request.geometry, mode=TRACED), self.request.backend
        )


class DeferredMask(Tensor):
    """To every torch operation it is eager attention's additive `[B, 1, Q, K]` mask."""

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

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.ops.aten.detach.default:  # activation checkpointing does this
            return DeferredMask(args[0].source)
        return func(*map_aggregate(args, _built), **map_aggregate(kwargs or {}, _built))


def _built(argument: Any) -> Any:
    return argument.source.dense() if isinstance(argument, DeferredMask) else argument
