"""A lazy mask's description as constants and tensors, which torch.compile traces and pickles hold.

This is a stored format: names may be added, and never changed. A value is a constant, or a tuple that
starts with its kind. ("tensor", name) is that tensor. ("size", name, sign) is the last size of that
empty tensor times the sign, since a compiler makes sizes symbolic and would specialize on a constant.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import primitives as p
from .._core.checks import MAX_OFFSET
from .._core.expression import AllOf, AnyOf, Branch, ByHead, Not
from .._core.geometry import Axis
from .._core.operands import Q_INDICES, Operand
from .._core.tracing import statically_known_true
from .description import Description
from .layout import Planes

Spec = tuple[Any, ...]

_BRANCHES: dict[str, Any] = {"all": AllOf, "any": AnyOf, "not": Not}
_RECORDS: dict[str, Any] = {
    "source": p.Source,
    "band": p.Band,
    "sinks": p.Sinks,
    "same_chunk": p.SameChunk,
    "up_to_chunk": p.UpToChunk,
    "same_residue": p.SameResidue,
    "same_group": p.SameGroup,
    "key_within": p.KeyWithin,
    "key_below": p.KeyBelow,
    "key_flag": p.KeyFlag,
    "query_flag": p.QueryFlag,
    "same_segment": p.SameSegment,
    "ancestor": p.Ancestor,
    "ranges": p.Ranges,
    "selection": p.Selection,
    "table": p.Table,
}
_KINDS = {kind: name for name, kind in (_BRANCHES | _RECORDS).items()}
_GROWING = ("start", "high")  # the ints that change with each decode step


def carrier(size: int, device: torch.device) -> Tensor:
    return torch.empty(0, size, dtype=torch.bool, device=device)


def _is_symbolic(number: int) -> bool:
    if not is_dynamo_compiling():
        return isinstance(number, torch.SymInt)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


class Flat(NamedTuple):
    spec: Spec
    tensors: dict[str, Tensor]  # those that the spec names
    ints: dict[str, int]  # every int has a name, which does not depend on whether it is symbolic in this call


def flattened(planes: Planes) -> Flat:
    writer = _Writer(planes)
    return Flat(writer.spec, writer.tensors, writer.ints)


class _Writer:
    def __init__(self, planes: Planes) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.ints: dict[str, int] = {}
        described = planes.description
        self._device = described.device
        self._known: list[Tensor] = []
        rows, columns = described.rows, described.columns
        # A proof that causal rows need no mask must know that they are the last.
        is_last = not statically_known_true(rows.offset == 0) and statically_known_true(
            rows.offset + rows.length == columns.offset + columns.length
        )
        self.spec: Spec = (
            self._value(described.lowered),
            self._axis(rows, has_offset=not is_last),
            self._axis(columns, has_offset=True),
            self._int(planes.batch, grows=True),
            self._int(planes.heads, grows=False),
            described.backend,
            described.tag,
        )

    def _axis(self, axis: Axis, has_offset: bool) -> Spec:
        length, offset = self._int(axis.length, grows=True), self._int(axis.offset, grows=has_offset)
        if not has_offset and isinstance(offset, tuple):
            del self.tensors[offset[1]]
        places = None if axis.places is None else self._value(axis.places.tensor)
        return length, offset if has_offset else None, axis.placing, places

    def _int(self, number: int, grows: bool) -> Any:
        name = f"size_{len(self.ints)}"
        self.ints[name] = number
        if not _is_symbolic(number) and not (grows and -MAX_OFFSET < number < MAX_OFFSET):
            return number
        sign = -1 if number < 0 else 1
        self.tensors[name] = carrier(sign * number, self._device)
        return "size", name, sign

    def _value(self, value: Any, grows: bool = False) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (int, torch.SymInt)):
            return self._int(value, grows)  # type: ignore[arg-type]
        if isinstance(value, Tensor):
            if not any(known is value for known in self._known):
                self._known.append(value)
            name = f"tensor_{[known is value for known in self._known].index(True)}"
            self.tensors[name] = value
            return "tensor", name
        if isinstance(value, ByHead):
            return ("by_head", value.choices, *[self._value(part) for part in value.parts])
        if isinstance(value, Branch):
            return (_KINDS[type(value)], *[self._value(part) for part in value.parts])
        fields = [self._value(getattr(value, name), name in _GROWING) for name in value.__match_args__]
        return (_KINDS[type(value)], *fields)


def unflattened(spec: Spec, tensors: dict[str, Tensor]) -> Planes:
    """Undoes `flattened`."""
    lowered, of_rows, of_columns, batch, heads, backend, tag = spec
    rows, columns = _axis(of_rows, tensors), _axis(of_columns, tensors)
    if of_rows[1] is None:
        rows.offset = columns.offset + columns.length - rows.length
    device = tensors[batch[1]].device
    described = Description(_value(lowered, tensors), rows, columns, device, backend, tag)
    return Planes(described, _value(batch, tensors), _value(heads, tensors))


def _axis(spec: Spec, tensors: dict[str, Tensor]) -> Axis:
    length, offset, placing, places = [_value(each, tensors) for each in spec]
    held = None if places is None else Operand(Q_INDICES, places)
    return Axis(length, 0 if offset is None else offset, placing, held)


def _value(spec: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(spec, tuple):
        return spec
    kind = spec[0]
    if kind == "tensor":
        return tensors[spec[1]]
    if kind == "size":
        return spec[2] * tensors[spec[1]].shape[1]
    if kind == "by_head":
        return ByHead(tuple([_value(part, tensors) for part in spec[2:]]), spec[1])
    parts = [_value(part, tensors) for part in spec[1:]]
    return _BRANCHES[kind](tuple(parts)) if kind in _BRANCHES else _RECORDS[kind](*parts)
