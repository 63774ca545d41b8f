"""Lowers a formula to primitives, and writes those as the steps that csrc/python/decode.cpp reads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor

from .checks import INT64_MAX
from .expression import AllOf, Branch, ByHead, Not, all_of, factors, leaves, map_leaves, split_heads
from .geometry import Geometry
from .opcodes import AND, OR, PUSH, Relation
from .pattern import Formula, Pattern
from .primitives import POSITION, Ancestor, KeyWithin, Lowered, Primitive, Source
from .tracing import EAGER

_MERGE, _ALWAYS = Relation.MERGE.value, Relation.ALWAYS.value
_MAX_CACHED = 256
_cached_code: dict[Hashable, list[int]] = {}


def lower(formula: Formula, geometry: Geometry) -> Lowered:
    """Turns patterns into primitives, for every part of the geometry. One that recurs is lowered once."""
    done: list[tuple[Pattern, Lowered]] = []

    def lower_once(pattern: Pattern) -> Lowered:
        if not (pattern.operands or pattern.has_sizes):  # it is quicker to lower than to look up
            return pattern.lower(geometry)
        for known, lowered in done:
            if known is pattern:
                return lowered
        done.append((pattern, pattern.lower(geometry)))
        return done[-1][1]

    lowered = map_leaves(formula, lower_once)
    if geometry.columns.has_empty_slots:
        return all_of(lowered, KeyWithin(POSITION, 0, INT64_MAX))
    return lowered


@dataclass(slots=True)
class Program:
    """Lowered primitives as tensors, each held once, and integers. It is never changed."""

    tensors: list[Tensor]
    code: list[int]


def encode(lowered: Lowered, rank_tree: Callable[[Tensor], Tensor]) -> Program:
    writer = _Writer(lowered, rank_tree)
    return Program(writer.tensors, writer.code)


def _cache_key(parts: tuple[Formula, ...], tensors: list[Tensor]) -> Hashable:
    """All that decides the parts' code, or None if a pattern has no key. It also lists their tensors."""
    keys = []
    for part in parts:
        if isinstance(part, Pattern):
            key = part.cache_key
            for held in part.operands:
                tensors.append(held.tensor)
        else:
            inner = _cache_key(part.parts, tensors)
            kind: object = part.choices if isinstance(part, ByHead) else type(part)
            key = None if inner is None else (kind, inner)
        if key is None:
            return None
        keys.append(key)
    return tuple(keys)


def program_for(formula: Formula, geometry: Geometry, rank_tree: Callable[[Tensor], Tensor]) -> Program:
    """Lowers and encodes a formula. Its code is cached where its patterns' keys alone decide it."""
    tensors: list[Tensor] = []
    is_cacheable = geometry.mode is EAGER and not geometry.columns.has_empty_slots
    key = _cache_key(factors(formula), tensors) if is_cacheable else None
    if key is None:
        return encode(lower(formula, geometry), rank_tree)
    code = _cached_code.get(key)
    if code is not None:
        return Program(tensors, code)
    program = encode(lower(formula, geometry), rank_tree)
    if list(map(id, program.tensors)) == list(map(id, tensors)) and len(_cached_code) < _MAX_CACHED:
        _cached_code[key] = program.code
    return program


def head_choices(code: list[int]) -> list[int]:
    """Which of the program's formulas each head follows, or the one that all do."""
    return code[1 : 1 + code[0]]


class _Writer:
    def __init__(self, lowered: Lowered, rank_tree: Callable[[Tensor], Tensor]) -> None:
        self._rank_tree = rank_tree
        self.tensors: list[Tensor] = []
        formulas, choices = split_heads(lowered)
        self.code = code = [len(choices), *choices, len(formulas)]
        for formula in formulas:
            count_at = len(code)
            code.append(0)
            code[count_at] = self._add(formula, PUSH, 0)

    def _add(self, node: Lowered, join: int, negate: int) -> int:
        """Adds postfix steps, with negations pushed down to the tests, and returns how many."""
        if not isinstance(node, Branch):
            self._add_test(node, join, negate)
            return 1
        parts = node.parts
        if isinstance(node, Not):
            return self._add(parts[0], join, 1 - negate)
        inner = AND if isinstance(node, AllOf) != bool(negate) else OR
        if not parts:
            self.code += [_ALWAYS, join, 0 if inner == AND else 1]
            return 1
        for part in parts:
            if isinstance(part, Branch):  # with the largest first, the stack stays shallow
                parts = tuple(sorted(parts, key=lambda part: -len(leaves(part))))
                break
        # Under the other operator, the parts are worked out on the stack and then merged.
        merges = join != inner and join != PUSH
        steps, first = 0, PUSH if merges else join
        for part in parts:
            steps += self._add(part, inner if steps else first, negate)
        if merges:
            self.code += [_MERGE, join, 0]
        return steps + merges

    def _add_test(self, test: Primitive, join: int, negate: int) -> None:
        code = self.code
        code += (test.relation, join, negate)
        fields = test.fields()
        if isinstance(test, Ancestor):
            fields = (self._rank_tree(test.parents), *fields[1:])
        for field in fields:
            if isinstance(field, Source):
                code.append(field.reads)
                if field.tensor is not None:
                    code.append(self._index(field.tensor))
            else:
                code.append(self._index(field) if isinstance(field, Tensor) else field)

    def _index(self, tensor: Tensor) -> int:
        for index, held in enumerate(self.tensors):
            if held is tensor:
                return index
        self.tensors.append(tensor)
        return len(self.tensors) - 1
