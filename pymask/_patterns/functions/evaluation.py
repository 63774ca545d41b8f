"""Runs a mask_mod as it stands, on some cells, exactly as torch would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core.checks import describe
from ..._core.tracing import statically_known_true
from .callables import READS_NO_VALUE, is_cond, name_of


def flattened(argument: Any) -> list[Any]:
    if isinstance(argument, slice):
        return [argument.start, argument.stop, argument.step]
    if not isinstance(argument, (tuple, list, dict)):
        return [argument]
    items: list[Any] = []
    for item in argument.values() if isinstance(argument, dict) else argument:
        items += [item] if isinstance(item, Tensor) else flattened(item)
    return items


class _Unsized(TorchFunctionMode):
    """Refuses any use of an index's value. Its size is unknown, so the mask would be that of index 0."""

    def __init__(self, indices: list[tuple[Tensor, str, str]]) -> None:
        super().__init__()
        self.indices = indices

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        for item in flattened((args[1:] if name_of(func) in READS_NO_VALUE else args, kwargs or {})):
            for index, name, size in self.indices:
                if item is index:
                    raise ValueError(f"the function uses {name}, so the call needs {size}, got None")
        return func(*args, **(kwargs or {}))


class _CondAsWhere(TorchFunctionMode):
    """Runs both branches of `torch.cond`. Under nested vmaps, torch's own rule mixes rows up with columns."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not is_cond(func):
            return func(*args, **(kwargs or {}))
        condition, if_true, if_false, operands = args
        with self:
            one, other = if_true(*operands), if_false(*operands)
        if isinstance(condition, Tensor):
            return _chosen(condition.reshape(()) != 0, one, other)
        return one if condition else other


def _chosen(condition: Tensor, one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return {name: _chosen(condition, own, other[name]) for name, own in one.items()}
    if isinstance(one, (tuple, list)):
        return type(one)([_chosen(condition, *pair) for pair in zip(one, other, strict=True)])
    return torch.where(condition, one, other)


def with_both_branches(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Any:
        with _CondAsWhere():
            return function(b, h, q, k)

    return call


def guarded(function: Callable[..., Any], has_samples: bool, has_heads: bool) -> Callable[..., Any]:
    if has_samples and has_heads:
        return function

    def call(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Any:
        unsized = [] if has_samples else [(b, "b", "batch_size")]
        with _Unsized(unsized if has_heads else [*unsized, (h, "h", "num_heads")]):
            return function(b, h, q, k)

    return call


def evaluate(function: Callable[..., Any], samples: Tensor, heads: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """`[b, h, Q, K]`, from the samples `[b]` and heads `[h]` to pass, and positions `[b, Q]` and `[b, K]`."""
    from torch.nn.attention.flex_attention import create_mask

    def pick(values: Tensor, index: Tensor) -> Tensor:
        picked: Tensor = torch.ops.aten.index(values, [index])
        return picked

    def of_sample(values: Tensor, b: Tensor) -> Tensor:
        return values.select(0, 0) if values.shape[0] == 1 else pick(values, b)

    def at_cell(b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        sample = pick(samples, b if samples.shape[0] > 1 else b * 0)
        seen = function(sample, pick(heads, h), pick(of_sample(q, b), row), pick(of_sample(k, b), column))
        if not isinstance(seen, Tensor) or seen.dtype is not torch.bool or seen.dim() != 0:
            raise TypeError(f"a mask_mod must return a 0-dim bool tensor, got {describe(seen)}")
        return seen

    batch = max([size for size in (samples.shape[0], q.shape[0], k.shape[0]) if size != 1] or [1])
    shape = batch, heads.shape[0], q.shape[1], k.shape[1]
    if any(statically_known_true(size == 0) for size in shape):
        return q.new_empty(shape, dtype=torch.bool)
    return create_mask(at_cell, *shape, q.device)
