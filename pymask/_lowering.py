"""Turns a request into the tensors and integers that csrc/decode.cpp reads."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from . import _ops
from ._definitions import document_ids
from ._formula import Formula, Leaf, Not, Pair
from ._operands import DOCUMENT_IDS, ORIGINS, Operand
from ._request import Request
from ._tracing import surely

# Numbered as in csrc/program.h, which says what each relation tests.
MERGE, ALWAYS, WINDOW, SINKS, CHUNK, BLOCK, RESIDUE, GROUP, BELOW, VALID, SEGMENT, PREORDER, FROM_ZERO = (
    range(13)
)
PUSH, AND, OR = range(3)
POSITION, TABLE, SHIFTED = range(3)
UNBOUNDED = ABSENT = -1

# relation, coordinates, data, a, b
Test: TypeAlias = tuple[int, Operand | None, Tensor | None, int, int]
# How a pattern's tests are joined, then the tests.
Lowered: TypeAlias = tuple[int, tuple[Test, ...]]


class Program:
    """A header and postfix steps, with negations pushed down to the tests."""

    __slots__ = ("code", "request", "tensors")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tensors: list[Tensor] = []
        self.code = [request.q_offset, request.kv_offset]
        for held in (request.q_shift, request.kv_shift, request.q_indices):
            self.code.append(ABSENT if held is None else self._index(held.tensor))
        self._add(request.formula, PUSH, False)

    def _index(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _never_holds(self, test: Test) -> bool:
        """Sinks that end before the first key, as none do. Without them a faster kernel serves."""
        relation, at, _, sinks, _ = test
        plain_keys = at is None and self.request.kv_shift is None
        return relation == SINKS and plain_keys and surely(sinks <= self.request.kv_offset)

    def _add(self, formula: Formula, join: int, negate: bool) -> None:
        if isinstance(formula, Not):
            return self._add(formula.inner, join, not negate)
        if isinstance(formula, Leaf):
            inner, tests = _LOWERINGS[formula.kind](formula.at, **formula.arguments)
            if len(tests) == 1 or self._never_holds(tests[1]):
                return self._add_test(tests[0], join, negate)
        else:
            inner = AND if formula.is_and else OR
        if negate:
            inner = AND if inner == OR else OR
        # Under the other operator, the pair is worked out on the stack and then merged.
        first_join = join if join == inner else PUSH
        if isinstance(formula, Pair):
            self._add(formula.left, first_join, negate)
            self._add(formula.right, inner, negate)
        else:
            self._add_test(tests[0], first_join, negate)
            self._add_test(tests[1], inner, negate)
        if first_join != join:
            self._add_test((MERGE, None, None, 0, 0), join, False)

    def _add_test(self, test: Test, join: int, negate: bool) -> None:
        relation, at, data, a, b = test
        coordinate, at_index = POSITION, ABSENT
        if at is not None:
            coordinate, at_index = SHIFTED if at.role is ORIGINS else TABLE, self._index(at.tensor)
        data_index = ABSENT if data is None else self._index(data)
        self.code += [relation, join, 1 if negate else 0, coordinate, at_index, data_index, a, b]


def _one(
    relation: int, at: Operand | None = None, data: Tensor | None = None, a: int = 0, b: int = 0
) -> Lowered:
    return AND, ((relation, at, data, a, b),)


def _window(at: Operand | None, left: int | None, right: int | None) -> Lowered:
    return _one(WINDOW, at, None, UNBOUNDED if left is None else left, UNBOUNDED if right is None else right)


def _sliding_window(at: Operand | None, size: int, sinks: int) -> Lowered:
    return OR, ((WINDOW, at, None, size - 1, 0), (SINKS, at, None, sinks, 0))


def _padding(at: None, valid: Operand | None = None, lengths: Operand | None = None) -> Lowered:
    if valid is None:
        assert lengths is not None
        return _prefix(None, lengths)
    dtype = valid.tensor.dtype
    # The 8-bit floats disagree on which bits are zero.
    return _one(
        VALID, None, valid.tensor != 0 if dtype.is_floating_point and dtype.itemsize == 1 else valid.tensor
    )


def _documents(
    at: None,
    ids: Operand | None = None,
    position_ids: Operand | None = None,
    cu_seqlens: Operand | None = None,
) -> Lowered:
    if cu_seqlens is not None:
        return _one(SEGMENT, None, cu_seqlens.tensor)
    if position_ids is not None:
        ids = Operand(DOCUMENT_IDS, document_ids(position_ids.tensor))
    return _window(ids, 0, 0)


def _prefix(at: Operand | None, length: int | Operand) -> Lowered:
    return _one(BELOW, at, length.tensor) if isinstance(length, Operand) else _one(BELOW, at, None, length)


def _tree(at: None, parents: Operand, start: int) -> Lowered:
    tensor = parents.tensor
    samples = tensor.shape[0] if tensor.dim() == 2 else 1
    ranks = torch.empty(samples, 2, tensor.shape[-1], dtype=torch.int64, device=tensor.device)
    _ops.tree_ranks(ranks, tensor)
    return AND, ((PREORDER, None, ranks[:, 0], start, 0), (PREORDER, None, ranks[:, 1], start, 0))


_LOWERINGS: dict[str, Callable[..., Lowered]] = {
    "full": lambda at: _one(ALWAYS),
    "causal": lambda at: _one(WINDOW, at, None, UNBOUNDED, 0),
    "sliding_window": _sliding_window,
    "window": _window,
    "padding": _padding,
    "documents": _documents,
    "groups": lambda at, ids: _one(GROUP, ids),
    "chunked": lambda at, size: _one(CHUNK, at, None, size),
    "block_causal": lambda at, size: _one(BLOCK, at, None, size),
    "prefix": _prefix,
    "dilated": lambda at, step: _one(RESIDUE, at, None, step),
    "tree": _tree,
    "from_zero": lambda at: _one(FROM_ZERO, at),
}
