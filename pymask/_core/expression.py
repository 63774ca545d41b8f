"""Boolean expressions. A Mask's has patterns at its leaves, and a lowered one has primitives.

Nodes are never changed once built.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, Union

Leaf = TypeVar("Leaf", covariant=True)
_Other = TypeVar("_Other")
_Own = TypeVar("_Own")


class Branch(Generic[Leaf]):
    __slots__ = ("parts",)

    def __init__(self, parts: "tuple[Expression[Leaf], ...]") -> None:
        self.parts = parts


Expression: TypeAlias = Union[Leaf, Branch[Leaf]]  # noqa: UP007


class Not(Branch[Leaf]):
    """The negation of its one part."""

    __slots__ = ()


class AllOf(Branch[Leaf]):
    """The `&` of its parts, none of which is an AllOf. With no parts, it is true."""

    __slots__ = ()
    symbol: ClassVar[str] = "&"


class AnyOf(Branch[Leaf]):
    """The `|` of its parts, none of which is an AnyOf. With no parts, it is false."""

    __slots__ = ()
    symbol: ClassVar[str] = "|"


class ByHead(Branch[Leaf]):
    """Head `h` follows `parts[choices[h]]`."""

    __slots__ = ("choices",)

    def __init__(self, parts: tuple[Expression[Leaf], ...], choices: tuple[int, ...]) -> None:
        self.parts = parts
        self.choices = choices


ALWAYS: AllOf[Any] = AllOf(())
NEVER: AnyOf[Any] = AnyOf(())


def joined(kind: "type[AllOf[Any] | AnyOf[Any]]", parts: Iterable[Expression[_Own]]) -> Expression[_Own]:
    flat: tuple[Expression[_Own], ...] = ()
    for part in parts:
        flat += part.parts if isinstance(part, kind) else (part,)
    return flat[0] if len(flat) == 1 else kind(flat)


def all_of(*parts: Expression[_Own]) -> Expression[_Own]:
    return joined(AllOf, parts)


def any_of(*parts: Expression[_Own]) -> Expression[_Own]:
    return joined(AnyOf, parts)


def negated(node: Expression[_Own]) -> Expression[_Own]:
    # Cancelling keeps the depth, like the width, within the limit on patterns.
    return node.parts[0] if isinstance(node, Not) else Not((node,))


def factors(node: Expression[_Own]) -> tuple[Expression[_Own], ...]:
    return node.parts if isinstance(node, AllOf) else (node,)


def nodes(node: Expression[_Own]) -> list[Expression[_Own]]:
    """The node and all below it, level by level."""
    found = [node]
    done = 0
    while done < len(found):
        below = found[done]
        if isinstance(below, Branch):
            found += below.parts
        done += 1
    return found


def leaves(node: Expression[_Own]) -> list[_Own]:
    if not isinstance(node, Branch):
        return [node]
    found: list[_Own] = []
    for part in node.parts:
        found += leaves(part) if isinstance(part, Branch) else [part]
    return found


def rebuilt(node: Branch[Any], parts: list[Expression[_Other]]) -> Expression[_Other]:
    """A branch of the same kind, over other parts."""
    if isinstance(node, (AllOf, AnyOf)):
        return joined(type(node), parts)
    return ByHead(tuple(parts), node.choices) if isinstance(node, ByHead) else negated(parts[0])


def map_leaves(node: Expression[_Own], change: Callable[[_Own], Expression[_Other]]) -> Expression[_Other]:
    if not isinstance(node, Branch):
        return change(node)
    branch: Branch[_Own] = node
    return rebuilt(branch, [map_leaves(part, change) for part in branch.parts])


def for_head(node: Expression[_Own], head: int) -> Expression[_Own]:
    """The expression of one head, in which no ByHead is left."""
    if isinstance(node, ByHead):
        return for_head(node.parts[node.choices[head]], head)
    if not isinstance(node, Branch):
        return node
    return rebuilt(node, [for_head(part, head) for part in node.parts])


def with_heads(node: Expression[_Own], heads: tuple[int, ...]) -> Expression[_Own]:
    """The expression in which each ByHead has only these heads."""
    if not isinstance(node, Branch):
        return node
    parts: list[Expression[_Own]] = [with_heads(part, heads) for part in node.parts]
    if not isinstance(node, ByHead):
        return rebuilt(node, parts)
    used = sorted({node.choices[head] for head in heads})
    choices = tuple([used.index(node.choices[head]) for head in heads])
    return parts[used[0]] if len(heads) == 1 else ByHead(tuple([parts[index] for index in used]), choices)


def split_heads(node: Expression[_Own]) -> tuple[list[Expression[_Own]], list[int]]:
    """The distinct expressions that the heads follow, and each head's index among them."""
    choosers = [below.choices for below in nodes(node) if isinstance(below, ByHead)]
    if not choosers:
        return [node], [0]
    distinct: list[Expression[_Own]] = []
    known: dict[tuple[int, ...], int] = {}
    indices = []
    for head in range(len(choosers[0])):
        chosen = tuple([choices[head] for choices in choosers])
        if chosen not in known:
            known[chosen] = len(distinct)
            distinct.append(for_head(node, head))
        indices.append(known[chosen])
    return distinct, indices


def enclosed(
    node: Expression[_Own], bound: Callable[[_Own, bool], Expression[_Other]], outer: bool
) -> Expression[_Other]:
    """What sees all that `node` may (`outer`), or only what it must. `bound` gives that for a leaf."""
    if not isinstance(node, Branch):
        return bound(node, outer)
    branch: Branch[_Own] = node
    return rebuilt(branch, [enclosed(part, bound, outer != isinstance(node, Not)) for part in branch.parts])


def bounded(node: Expression[_Own], is_unknown: Callable[[_Own], bool], outer: bool) -> Expression[_Own]:
    """`enclosed`, where nothing is known of some leaves."""
    return enclosed(
        node, lambda leaf, widen: (ALWAYS if widen else NEVER) if is_unknown(leaf) else leaf, outer
    )
