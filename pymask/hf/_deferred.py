"""A mask that travels through a model as a tensor, and is built only if the model reads it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from .. import _dense
from .._attention import Attender
from .._checks import hidden_value
from .._operands import Operand
from .._request import Request
from .._tracing import TRACED


class Source:
    """What all aliases of one DeferredMask share."""

    def __init__(self, request: Request, batch: int, dtype: torch.dtype) -> None:
        # A static cache advances its offset in place, before the first layer attends.
        self.request = request.with_operands(lambda held: Operand(held.role, held.tensor.clone()))
        self.shape = (batch, 1, request.q_len, request.kv_len)
        self.dtype = dtype
        self._attender = Attender(self.request, reuse=True)
        self.built: Tensor | None = None

    def attender(self) -> Attender:
        return Attender(self._traced()) if is_compiling() else self._attender

    def dense(self) -> Tensor:
        if self.built is not None:
            return self.built
        request = self._traced() if is_compiling() else self.request
        built = _dense.write(request, self.shape[0], self.dtype, hidden_value(None, self.dtype))
        if not is_compiling():
            self.built = built
        return built

    def _traced(self) -> Request:
        """The mask was asked for eagerly, but a layer compiled on its own is reading it."""
        return replace(self.request, mode=TRACED)


class DeferredMask(Tensor):
    """To every torch operation it is eager attention's additive `[B, 1, Q, K]` mask."""

    source: Source

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source) -> "DeferredMask":
        mask = Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=source.dtype, device=source.request.device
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
        args, kwargs = tree_map_only(DeferredMask, lambda mask: mask.source.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)
