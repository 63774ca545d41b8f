"""Draft trees and shared prompts."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._core.checks import MAX_OFFSET, integer
from .._core.geometry import Geometry, as_column
from .._core.operands import (
    Operand,
    Requirement,
    Role,
    TensorLike,
    check_signed,
    is_array,
    operand,
    per_sample,
)
from .._core.pattern import Pattern
from .._core.primitives import Ancestor, Lowered
from .._core.rules import Cells, Rule, ancestor_jumps, read
from .._mask import Mask


def _check_parents(name: str, parents: Tensor) -> Iterator[Requirement]:
    yield from check_signed(name, parents)
    signed = parents.long()
    nodes = torch.arange(parents.shape[-1], device=parents.device)
    yield Requirement(
        (signed < -1) | (signed >= nodes), parents, f"{name} must each be an earlier node or -1"
    )


def _check_start(name: str, start: Tensor) -> Iterator[Requirement]:
    yield Requirement(
        (start.long() < 0) | (start.long() > MAX_OFFSET), start, f"{name} must be from 0 to 2**60"
    )


_START = per_sample("start", _check_start)
_PARENTS = Role("parents", (1, 2), "[N] or [B, N]", 2, _check_parents)


def tree(parents: TensorLike, *, start: int | TensorLike = 0) -> Mask:
    """A draft tree, or several answers to one prompt. Node `i` is the token at `start + i`.

    A node sees every `k < start`, its ancestors and itself. Queries before `start` are causal, and tokens
    after the last node see nothing and are unseen.

    Args:
        parents: `[n]` or `[B, n]`. Entry `i` is the parent of node `i`: an earlier node, or -1 for a root.
        start: How many tokens come before the tree, as an int or a 0-dim or `[B]` tensor.

    Returns:
        A Mask.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: A rank is wrong, or `start` is negative. An output raises it too for a wrong parent.

    >>> print(tree([-1, 0, 0], start=1).draw(4))
    ■···
    ■■··
    ■■■·
    ■■·■
    """
    return Mask(Tree(parents, start=start))


def tree_positions(parents: TensorLike, *, start: int | TensorLike = 0) -> Tensor:
    """The position ids that go with `tree(parents, start=start)`.

    Args:
        parents: `[n]` or `[B, n]`. Entry `i` is the parent of node `i`: an earlier node, or -1 for a root.
        start: How many tokens come before the tree, as an int or a 0-dim or `[B]` tensor.

    Returns:
        An int64 `[B, n]` of `start` plus each node's depth, where a root's depth is 0.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: A rank or a parent is wrong, or `start` is negative.

    >>> tree_positions([-1, 0, 0, 1], start=5)
    tensor([[5, 6, 6, 7]])
    """
    checked = bind(Tree(parents, start=start), GeometryArgs(0, backend="python")).formula
    assert isinstance(checked, Tree)
    return _depths(ancestor_jumps(checked.parents.tensor))[:, :-1] - 1 + checked.first_position()


def _depths(jumps: list[Tensor]) -> Tensor:
    """Each node's depth, which is 1 for a root."""
    depths = F.pad(torch.ones_like(jumps[0][:, :-1]), (0, 1))
    for jump in jumps:
        depths = depths + depths.gather(1, jump)
    return depths


class Tree(Pattern):
    name = "tree"
    has_sizes = True

    def __init__(self, parents: object, *, start: object = 0) -> None:
        self.parents = operand(_PARENTS, parents)
        self.operands = (self.parents,)
        self.start: int | Operand
        if isinstance(start, Operand) or is_array(start):
            self.start = operand(_START, start)
            self.operands += (self.start,)
        else:
            self.start = integer("start", start, 0, MAX_OFFSET)

    def first_position(self) -> int | Tensor:
        return as_column(self.start.tensor) if isinstance(self.start, Operand) else self.start

    def warning(self, geometry: Geometry, batch: int | None) -> str:
        start, columns, nodes = self.first_position(), geometry.columns, self.parents.tensor.shape[-1]
        if isinstance(start, Tensor):
            if not start.is_cpu or not start.numel():
                return ""
            start = int(start.max())
        if (
            columns.places is not None
            or not columns.length * nodes
            or start < columns.offset + columns.length
        ):
            return ""
        return (
            f"the tree starts at position {start}, after the last key at "
            f"{columns.offset + columns.length - 1}, so none of its nodes is a key. kv_len counts the tokens "
            f"before the tree too: kv_len={start + nodes - columns.offset} was probably meant. "
            "If the tree is to be left out, give both kv_len and q_offset"
        )

    def define(self, geometry: Geometry) -> Rule:
        """Tests for an ancestor by climbing from the query to the key's depth."""
        (q, k), start, count = geometry.positions(), self.first_position(), self.parents.tensor.shape[-1]
        jumps = ancestor_jumps(self.parents.tensor)
        depths = _depths(jumps)

        def node_and_depth(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            in_tree = (places >= start) & (places < start + count)
            node = torch.where(in_tree, places, start) - start
            return node, read(depths, node)[0], in_tree

        (q_node, q_depth, q_in_tree), (k_node, k_depth, k_in_tree) = node_and_depth(q), node_and_depth(k)
        q_exists, k_is_context = q < start + count, k < start

        def rule(cells: Cells) -> Tensor:
            climb = cells.query(q_depth) - cells.key(k_depth)
            node = cells.query(q_node)
            for level, jump in enumerate(jumps):
                node = torch.where(climb // 2**level % 2 == 1, cells.lookup(jump, node), node)
            in_tree = cells.query(q_in_tree) & cells.key(k_in_tree)
            in_context = cells.query(q_exists) & cells.key(k_is_context) & (cells.key(k) <= cells.query(q))
            return (in_tree & (climb >= 0) & (node == cells.key(k_node))) | in_context

        return rule

    def lower(self, geometry: Geometry) -> Lowered:
        if isinstance(self.start, Operand):
            return Ancestor(self.parents.tensor, 0, self.start.tensor)
        return Ancestor(self.parents.tensor, self.start)
