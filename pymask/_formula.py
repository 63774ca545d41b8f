"""The tree inside a Mask. Nodes are never changed once built."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ._checks import MAX_PATTERNS
from ._operands import Operand

# The patterns that `.at` applies to.
POSITIONAL = frozenset({"causal", "sliding_window", "window", "chunked", "block_causal", "prefix", "dilated"})
_QUERY_FREE = frozenset({"full", "padding", "prefix"})


class Leaf:
    """One pattern: its public constructor's name, and the arguments that rebuild it."""

    __slots__ = ("arguments", "at", "kind", "operands")
    size = 1

    def __init__(self, kind: str, arguments: dict[str, Any], at: Operand | None = None) -> None:
        self.kind = kind
        self.arguments = arguments
        self.at = at
        operands: tuple[Operand, ...] = () if at is None else (at,)
        for value in arguments.values():
            if type(value) is Operand:
                operands += (value,)
        self.operands = operands


class Not:
    __slots__ = ("inner", "operands", "size")

    def __init__(self, inner: "Formula") -> None:
        self.inner = inner
        self.operands: tuple[Operand, ...] = inner.operands
        self.size: int = inner.size


class Pair:
    """`left & right` or `left | right`."""

    __slots__ = ("is_and", "left", "operands", "right", "size")

    def __init__(self, left: "Formula", right: "Formula", is_and: bool) -> None:
        self.left = left
        self.right = right
        self.is_and = is_and
        self.operands: tuple[Operand, ...] = left.operands + right.operands
        self.size: int = left.size + right.size
        if self.size > MAX_PATTERNS:
            raise ValueError(f"a mask may combine at most {MAX_PATTERNS} patterns, got {self.size}")


Formula: TypeAlias = Leaf | Not | Pair

CAUSAL, EVERYTHING = Leaf("causal", {}), Leaf("full", {})


def negated(formula: Formula) -> Formula:
    # Cancelling keeps the depth, like the width, within the limit on patterns.
    return formula.inner if isinstance(formula, Not) else Not(formula)


def leaves(formula: Formula) -> list[Leaf]:
    if isinstance(formula, Leaf):
        return [formula]
    if isinstance(formula, Not):
        return leaves(formula.inner)
    return leaves(formula.left) + leaves(formula.right)


def ignores_query(formula: Formula) -> bool:
    return all(leaf.kind in _QUERY_FREE for leaf in leaves(formula))


def map_leaves(formula: Formula, change: Callable[[Leaf], Formula]) -> Formula:
    if isinstance(formula, Leaf):
        return change(formula)
    if isinstance(formula, Not):
        return Not(map_leaves(formula.inner, change))
    return Pair(map_leaves(formula.left, change), map_leaves(formula.right, change), formula.is_and)


def map_operands(formula: Formula, change: Callable[[Operand], Operand]) -> Formula:
    def change_leaf(leaf: Leaf) -> Leaf:
        arguments = {
            name: change(value) if isinstance(value, Operand) else value
            for name, value in leaf.arguments.items()
        }
        return Leaf(leaf.kind, arguments, None if leaf.at is None else change(leaf.at))

    return map_leaves(formula, change_leaf)


def at_positions(formula: Formula, positions: Operand) -> Formula:
    def place(leaf: Leaf) -> Leaf:
        applies = leaf.kind in POSITIONAL and leaf.at is None
        return Leaf(leaf.kind, leaf.arguments, positions) if applies else leaf

    return map_leaves(formula, place)


def expression(formula: Formula, nested: bool = False) -> str:
    if isinstance(formula, Not):
        return "~" + expression(formula.inner, nested=True)
    if isinstance(formula, Pair):
        sides = [
            expression(side, nested=isinstance(side, Pair) and side.is_and != formula.is_and)
            for side in (formula.left, formula.right)
        ]
        text = (" & " if formula.is_and else " | ").join(sides)
        return f"({text})" if nested else text
    positional = ("size", "step", "length", "valid", "ids", "parents")
    shown = [
        _show(value) if name in positional else f"{name}={_show(value)}"
        for name, value in formula.arguments.items()
        if not (name in ("sinks", "start") and value == 0)
    ]
    return f"{formula.kind}({', '.join(shown)})" + ("" if formula.at is None else f".at({_show(formula.at)})")


def _show(value: object) -> str:
    return f"tensor{list(value.tensor.shape)}" if isinstance(value, Operand) else repr(value)
