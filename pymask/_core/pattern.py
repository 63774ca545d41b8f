"""What every pattern provides, and what can be done with a formula of patterns."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from .checks import MAX_PATTERNS, ceil_div
from .expression import AllOf, AnyOf, Branch, ByHead, Expression, Not, leaves, map_leaves, nodes, split_heads
from .geometry import Geometry
from .operands import Operand
from .primitives import POSITION, Lowered, Source, at_position
from .rules import Rule, only_for, read
from .tracing import statically_known_true


class Pattern:
    """A leaf of a Mask. A subclass checks its arguments in `__init__`, and keeps each under its own name.

    That signature is a way to call the public constructor `name`, which gives repr, pickling and
    moving between devices. It must accept what it keeps.
    """

    name: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]] = ()
    operands: tuple[Operand, ...] = ()
    # Optional: all that decides the lowering, where that uses the operands as they are and ignores the
    # geometry. Masks of equal keys share their code, which is a third of a decode step's time.
    cache_key: Hashable = None
    has_sizes: bool = False  # whether `fit` and `warning` must be asked
    has_query_ids: ClassVar[bool] = False  # whether its rows are matched to keys by something but position
    calls_function: bool = False  # whether it reads things that are not among its operands

    def __init_subclass__(cls) -> None:
        cls.parameters = tuple(inspect.signature(cls).parameters)

    def define(self, geometry: Geometry) -> Rule:
        """The meaning, in plain torch. It never uses `lower`, so that each can test the other."""
        raise NotImplementedError

    def lower(self, geometry: Geometry) -> Lowered:
        raise NotImplementedError

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        """Refuses a geometry that it cannot serve, and gives a batch and heads that no operand shows.

        `batch` is the caller's, if that is known.
        """
        return 1, 1

    def warning(self, geometry: Geometry, batch: int | None) -> str:
        """The text of a MaskWarning, if the geometry is legal and yet almost surely not what was meant."""
        return ""

    def at(self, positions: Operand) -> "Pattern":
        return self

    def planes(self) -> tuple[int, int]:
        """The batch and the heads that it was told, and that no operand shows."""
        return 1, 1

    def with_planes(self, samples: "Index", heads: "Index") -> "Pattern":
        """Takes some of those. Its operands are not its concern."""
        return self

    def with_explicit_samples(self) -> "Pattern":
        """The same pattern, with a row of its operands for each sample."""
        return self

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.parameters}

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Pattern":
        if not self.operands:
            return self
        given = self.arguments()
        return type(self)(**{name: change(v) if isinstance(v, Operand) else v for name, v in given.items()})

    def given_arguments(self) -> list[tuple[inspect.Parameter, Any]]:
        """The arguments that are not at their defaults."""
        parameters = inspect.signature(type(self)).parameters
        return [
            (parameters[name], value)
            for name, value in self.arguments().items()
            if isinstance(value, Operand) or value != parameters[name].default
        ]

    def __repr__(self) -> str:
        shown = [
            f"{parameter.name}={value!r}" if parameter.kind is parameter.KEYWORD_ONLY else repr(value)
            for parameter, value in self.given_arguments()
        ]
        return f"{self.name}({', '.join(shown)})"


class PositionPattern(Pattern):
    """A pattern of the two positions alone, which `.at` can make read others."""

    reads_query: ClassVar[bool] = True

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        raise NotImplementedError

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        raise NotImplementedError

    def define(self, geometry: Geometry) -> Rule:
        return self.define_on(*geometry.positions(), geometry)

    def lower(self, geometry: Geometry) -> Lowered:
        return self.lower_on(POSITION, geometry)

    def at(self, positions: Operand) -> Pattern:
        return AtPositions(self, positions)


class AtPositions(Pattern):
    """`pattern.at(positions)`."""

    def __init__(self, pattern: PositionPattern, positions: Operand) -> None:
        self.pattern = pattern
        self.positions = positions
        self.operands = (positions, *pattern.operands)
        self.has_sizes, self.calls_function = pattern.has_sizes, pattern.calls_function

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        return self.pattern.fit(geometry, batch)

    def define(self, geometry: Geometry) -> Rule:
        (q, has_q), (k, has_k) = (read(self.positions.tensor, places) for places in geometry.positions())
        queries = has_q if self.pattern.reads_query else torch.ones_like(has_q)
        return only_for(self.pattern.define_on(q, k, geometry), queries, has_k)

    def lower(self, geometry: Geometry) -> Lowered:
        return self.pattern.lower_on(at_position(self.positions.tensor), geometry)

    def with_operands(self, change: Callable[[Operand], Operand]) -> Pattern:
        return self.pattern.with_operands(change).at(change(self.positions))

    def planes(self) -> tuple[int, int]:
        return self.pattern.planes()

    def with_planes(self, samples: "Index", heads: "Index") -> Pattern:
        return self.pattern.with_planes(samples, heads).at(self.positions)

    def __repr__(self) -> str:
        return f"{self.pattern!r}.at({self.positions!r})"


Formula: TypeAlias = Expression[Pattern]
Index: TypeAlias = slice | Tensor | None  # of samples or heads, where None is all


def check_rows(name: str, entries: int, geometry: Geometry, block: int = 1) -> None:
    wanted = ceil_div(geometry.rows.length, block)
    if entries != wanted:
        raise ValueError(
            f"{name} is read by row, so it must have {wanted} rows for q_len={geometry.rows.length}, "
            f"got {entries}"
        )


def map_operands(formula: Formula, change: Callable[[Operand], Operand]) -> Formula:
    """Applies `change` to each operand. A tensor that several patterns share is changed once."""
    done: list[tuple[Operand, Operand]] = []

    def change_once(held: Operand) -> Operand:
        for known, changed in done:
            if known.tensor is held.tensor and known.portable == held.portable:
                return Operand(held.role, changed.tensor, changed.portable)
        done.append((held, change(held)))
        return done[-1][1]

    return map_leaves(formula, lambda pattern: pattern.with_operands(change_once))


def reads_query_positions(formula: Formula) -> bool:
    placed = [each.pattern if isinstance(each, AtPositions) else each for each in leaves(formula)]
    return any(isinstance(pattern, PositionPattern) and pattern.reads_query for pattern in placed)


def size_within_limit(formula: Formula) -> int:
    """The most patterns that any head has."""
    # Heads that do not fit together are refused when an output is asked for.
    fit = len({len(node.choices) for node in nodes(formula) if isinstance(node, ByHead)}) <= 1
    most = max(len(leaves(own)) for own in split_heads(formula)[0]) if fit else MAX_PATTERNS
    if most > MAX_PATTERNS:
        raise ValueError(f"a mask may combine at most {MAX_PATTERNS} patterns for each head, got {most}")
    return most


def are_same(one: object, other: object) -> bool:
    """Whether two formulas are the same calls on the same tensors."""
    if one is other:
        return True
    if isinstance(one, Branch) and isinstance(other, Branch):
        same_heads = not isinstance(one, ByHead) or one.choices == getattr(other, "choices", None)
        return type(one) is type(other) and same_heads and are_same(one.parts, other.parts)
    if isinstance(one, Pattern) and isinstance(other, Pattern):
        given = tuple(one.arguments().values()), tuple(other.arguments().values())
        return type(one) is type(other) and are_same(*given)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(are_same(*pair) for pair in zip(one, other, strict=True))
    if isinstance(one, Operand) and isinstance(other, Operand):
        return one.tensor is other.tensor
    return isinstance(one, int) and isinstance(other, int) and statically_known_true(one == other)


def fingerprint(value: object) -> int:
    """A hash that is equal for formulas of which `are_same` holds. It must not be traced."""
    if isinstance(value, Branch):
        return fingerprint(value.parts)
    if isinstance(value, Pattern):
        return fingerprint(tuple(value.arguments().values()))
    if isinstance(value, tuple):
        return hash(tuple(map(fingerprint, value)))
    if isinstance(value, Operand):
        return id(value.tensor)
    return 0 if isinstance(value, torch.SymInt) else hash(value) if isinstance(value, int) else id(value)


def text(formula: Formula, nested: bool = False) -> str:
    """The expression that would build it."""
    if isinstance(formula, Not):
        return "~" + text(formula.parts[0], nested=True)
    if isinstance(formula, ByHead):
        return f"per_head([{', '.join(text(formula.parts[choice]) for choice in formula.choices)}])"
    if isinstance(formula, (AllOf, AnyOf)):
        joined = f" {formula.symbol} ".join(text(part, nested=True) for part in formula.parts)
        return f"({joined})" if nested else joined
    return repr(formula)
