"""Takes some samples or heads of a formula."""

from typing import Any

import torch
from torch import Tensor

from .checks import INTEGERS, describe
from .expression import ByHead, leaves, map_leaves, nodes, with_heads
from .operands import Operand, Role, operand, require
from .pattern import Formula, Index, Pattern, map_operands


def checked_index(name: str, given: Any) -> Index:
    if given is None:
        return None
    if not isinstance(given, slice):
        if isinstance(given, int) or (isinstance(given, Tensor) and given.dtype not in INTEGERS):
            raise TypeError(f"{name} must be a slice or a 1-D tensor of indices, got {describe(given)}")
        return operand(Role(name, (1,), "a slice or 1-D", 2), given).tensor.long()
    if not all(each is None or hasattr(each, "__index__") for each in (given.start, given.stop, given.step)):
        raise TypeError(f"{name} must be a slice of ints, got {given}")
    if given.step is not None and given.step < 1:
        raise ValueError(f"{name} must have a positive step, got {given}")
    return given


def batches_of(pattern: Pattern) -> list[int]:
    """The batch that the pattern was told, and that of each of its tensors that has one."""
    return [pattern.planes()[0], *[held.tensor.shape[0] for held in pattern.operands if held.has_samples()]]


def selected(formula: Formula, samples: Index, heads: Index) -> Formula:
    """Whatever has one sample or head goes with any number, and so is left as it is."""
    formula = map_leaves(formula, lambda pattern: pattern.with_explicit_samples())
    counts = [len(node.choices) for node in nodes(formula) if isinstance(node, ByHead)]
    for pattern in leaves(formula):
        _, own_heads = pattern.planes()
        counts += [own_heads, *[held.tensor.shape[1] for held in pattern.operands if held.tensor.dim() == 4]]
    batches = [batch for pattern in leaves(formula) for batch in batches_of(pattern)]
    samples, heads = _within("samples", samples, batches), _within("heads", heads, counts)

    def picked(held: Operand) -> Operand:
        tensor = held.tensor
        for dim, index, has_dim in ((0, samples, held.has_samples()), (1, heads, tensor.dim() == 4)):
            if index is not None and has_dim and tensor.shape[dim] != 1:
                tensor = tensor[
                    (slice(None),) * dim + (index.to(tensor.device) if isinstance(index, Tensor) else index,)
                ]
        return Operand(held.role, tensor, held.portable)

    formula = map_leaves(map_operands(formula, picked), lambda pattern: pattern.with_planes(samples, heads))
    if heads is None or not any(isinstance(node, ByHead) for node in nodes(formula)):
        return formula
    chosen = heads.tolist() if isinstance(heads, Tensor) else range(max(counts))[heads]
    if len(chosen) == 0:
        raise ValueError("heads must select at least one head of a per_head mask, got none")
    return with_heads(formula, tuple(chosen))


def _within(name: str, index: Index, sizes: list[int]) -> Index:
    """The index, counted from the front. It is None if nothing varies along the axis."""
    others = [size for size in sizes if size != 1]
    if index is None or not others:
        return None
    if any(size != others[0] for size in others):
        raise ValueError(f"the mask's patterns must agree on the number of {name}, got {others}")
    if isinstance(index, slice):
        return index
    require(((index >= -others[0]) & (index < others[0])).all(), f"{name} must lie within those of the mask")
    return torch.where(index < 0, index + others[0], index)
