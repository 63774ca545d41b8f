"""Draft trees and shared prompts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import MAX_OFFSET, integer
from .._core.geometry import Geometry, as_rows
from .._core.operands import Role, TensorLike, check_signed, operand, refuse_any
from .._core.pattern import Pattern
from .._core.primitives import Ancestor, Lowered
from .._core.rules import Cells, Rule, read
from .._core.tracing import surely
from .._mask import Mask


def _check_parents(name: str, parents: Tensor) -> None:
    check_signed(name, parents)
    signed = parents.long()
    nodes = torch.arange(parents.shape[-1], device=parents.device)
    refuse_any((signed < -1) | (signed >= nodes), parents, f"{name} must each be an earlier node or -1")


_PARENTS = Role("parents", (1, 2), "[N] or [B, N]", 2, _check_parents)


def tree(parents: TensorLike, *, start: int = 0) -> Mask:
    """A draft tree. Node `i` is at position `start + i`, and `parents[..., i]` is earlier or -1.

    A node sees every `k < start`, its ancestors and itself. Queries before `start` are causal, and
    tokens after the last node see nothing and are unseen.

    >>> print(tree([-1, 0, 0], start=1).draw(4))
    ■···
    ■■··
    ■■■·
    ■■·■
    """
    return Mask(Tree(parents, start=start))


class Tree(Pattern):
    name = "tree"

    def __init__(self, parents: object, *, start: int = 0) -> None:
        self.parents = operand(_PARENTS, parents)
        self.start = integer("start", start, 0, MAX_OFFSET)
        self.operands = (self.parents,)

    def define(self, geometry: Geometry) -> Rule:
        """A key is an ancestor if climbing from the query to the key's depth arrives at it."""
        (q, k), start = geometry.positions(), self.start
        given = as_rows(self.parents.tensor).long()
        count = given.shape[-1]
        nodes = torch.arange(count + 1, device=given.device).expand(given.shape[0], -1)
        # Node `count` stands above every root, and is its own parent.
        above = F.pad(given, (0, 1), value=-1)
        above = torch.where((above >= 0) & (above < nodes), above, count)
        depth = (nodes < count).long()
        jumps = []  # jumps[i] holds every node, then each one's ancestor 2**i levels up
        for level in range(31):
            if surely(count <= 2**level):
                break
            jumps.append(torch.stack([nodes, above], dim=-1).flatten(1))
            depth, above = depth + depth.gather(1, above), above.gather(1, above)

        def node_and_depth(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            in_tree = (places >= start) & (places < start + count)
            node = torch.where(in_tree, places, start) - start
            return node, read(depth, node)[0], in_tree

        (q_node, q_depth, q_in_tree), (k_node, k_depth, k_in_tree) = node_and_depth(q), node_and_depth(k)
        q_exists, k_is_context = q < start + count, k < start

        def rule(cells: Cells) -> Tensor:
            climb = cells.query(q_depth) - cells.key(k_depth)
            node = cells.query(q_node)
            for level, jump in enumerate(jumps):
                node = cells.lookup(jump, 2 * node + climb // 2**level % 2)
            is_ancestor = (
                cells.query(q_in_tree) & cells.key(k_in_tree) & (climb >= 0) & (node == cells.key(k_node))
            )
            return is_ancestor | (
                cells.query(q_exists) & cells.key(k_is_context) & (cells.key(k) <= cells.query(q))
            )

        return rule

    def lower(self, geometry: Geometry) -> Lowered:
        return Ancestor(self.parents.tensor, self.start)
