"""Calls a mask_mod on stand-ins, and keeps track of what each tensor in it stands for.

A stand-in is a meta tensor, so the function sees the right type, dtype and shape, and nothing that
gets past this mode can read a wrong value. Whatever the splitter does not know, it never guesses.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..._compat import flex_indexing, version_of
from ..._core.checks import MAX_OFFSET, is_readable_scalar
from ..._core.expression import ALWAYS, NEVER
from ..._core.geometry import Axis, Geometry
from ..._core.opcodes import COUNTED, SHIFTED
from ..._core.primitives import POSITION, Lowered, Source, at_position
from .callables import READS_NO_VALUE, is_cond, may_write, name_of
from .evaluation import flattened
from .lookups import Lookup, Matches
from .operations import (
    NAMES,
    Predicate,
    Undecided,
    Unknown,
    across_sides,
    as_test,
    integer_bound,
    on_one_side,
)
from .sides import (
    BOTH,
    HEAD,
    INT_DTYPES,
    KEY,
    QUERY,
    SAMPLE,
    SMALL_INT,
    Side,
    Value,
    axes_of,
    max_abs_of,
    side_of,
)
from .sums import TwoSided

_META = torch.device("meta")
_IN_PLACE = {
    "iand": "and",
    "ior": "or",
    "ixor": "xor",
    "iadd": "add",
    "add_": "add",
    "isub": "sub",
    "sub_": "sub",
    "imul": "mul",
    "mul_": "mul",
    "ifloordiv": "floordiv",
    "floor_divide_": "floordiv",
    "imod": "mod",
    "remainder_": "mod",
}
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "le", "lt", "ge", "gt")


class Split(NamedTuple):
    lowered: Lowered  # it may hold Undecided tests
    axes: int  # which of SAMPLE, HEAD, QUERY and KEY it varies with
    is_general: bool  # it is right for any geometry of natural positions


def split(
    function: Callable[..., Any],
    at: Source,
    geometry: Geometry,
    batch: int,
    heads: int,
    trusted: bool = False,
) -> Split:
    """Lowers a mask_mod to primitives, by calling it on stand-ins.

    `b` and `h` run over `batch` and `heads`. A `trusted` position lies within every table.
    """
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # or no tensor would count its writes
            return split(function, at, geometry, batch, heads, trusted)
    splitter = _Splitter(at, geometry, batch, trusted, _META)
    result = _run(function, splitter, heads)
    if trusted or not is_dynamo_compiling() or isinstance(result.lowered, Undecided):
        return result
    # Dynamo answers `q.is_cuda` itself. So a second call, on the real device, must do what the first did.
    again = _Splitter(at, geometry, batch, trusted, geometry.device)
    result = _run(function, again, heads)
    return result if again.calls == splitter.calls else _undecided("it asks for its device")


def _undecided(reason: str) -> Split:
    return Split(Undecided(reason), SAMPLE | HEAD | BOTH, is_general=False)


def _run(function: Callable[..., Any], splitter: "_Splitter", heads: int) -> Split:
    geometry, batch = splitter.geometry, splitter.batch
    try:
        indices = [splitter.counter(SAMPLE, batch), splitter.counter(HEAD, heads)]
        indices += [splitter.position(QUERY, geometry.rows), splitter.position(KEY, geometry.columns)]
        stand_ins = [splitter.stand_in(index) for index in indices]
        with splitter:
            result = function(*stand_ins)
        value = splitter.resolved(_value_of(result))
        test = as_test(value, geometry.columns.length) if isinstance(value, Value) else None
        if splitter.missed_a_write():
            return _undecided("it changes a tensor where the splitter cannot see")
        if test is not None and not splitter.has_failed:
            return Split(test, value.axes, not splitter.used_geometry)
        reason = "it does what cannot be followed" if splitter.has_failed else "its result is no single bool"
    except Exception as error:  # if the function is at fault, evaluating it will raise this again
        reason = f"it raised {type(error).__name__} on stand-ins"
    return _undecided(reason)


def _value_of(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return getattr(argument, "stands_for", argument)
    # torch takes a NumPy integer as the int that it equals.
    is_numpy = type(argument).__module__ == "numpy" and isinstance(argument, numbers.Integral)
    return int(argument) if is_numpy else argument


def _bitwise_op(func: Callable[..., Tensor], one: Any, other: Any) -> Side | None:
    """Runs a bitwise op on one side, unexamined. That halves the time of a space-filling curve."""
    if not (isinstance(one, Side) and one.dtype is torch.int64 and one.is_integer()):
        return None
    if isinstance(other, Side) and other.axes == one.axes and other.is_integer():
        return side_of(one.axes, func(one.data(), other.data()))
    return side_of(one.axes, func(one.data(), other)) if type(other) is int and 0 <= other < 2**63 else None


def _fits(scalar: object, dtype: torch.dtype) -> bool:
    """Whether it is a wider 0-dim tensor, with a value that is the same if torch narrows it."""
    if not (isinstance(scalar, Tensor) and dtype in INT_DTYPES and scalar.dtype in INT_DTYPES):
        return False
    if torch.promote_types(dtype, scalar.dtype) == dtype or not is_readable_scalar(scalar):
        return False
    return torch.iinfo(dtype).min <= int(scalar) <= torch.iinfo(dtype).max


def _mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, dict):
        return {name: _mapped(change, item) for name, item in argument.items()}
    if isinstance(argument, slice):
        return slice(change(argument.start), change(argument.stop), change(argument.step))
    if type(argument) is tuple or type(argument) is list:
        items = [_mapped(change, item) for item in argument]
        return tuple(items) if type(argument) is tuple else items
    return change(argument)


class _Splitter(TorchFunctionMode):
    def __init__(
        self, at: Source, geometry: Geometry, batch: int, trusted: bool, stand_in_device: torch.device
    ) -> None:
        super().__init__()
        self.at, self.geometry, self.device = at, geometry, geometry.device
        self.batch, self.trusted = batch, trusted
        self.stand_in_device = stand_in_device
        self.calls: list[str] = []
        self.used_geometry = False
        self.has_failed = False  # even if the function caught the error
        self.holds_tables = False  # changing one in place would now change an earlier result
        self.shared: list[Tensor] = []  # stand-ins that may be views of each other
        self.sample: Side | None = None
        self.versions: list[tuple[Tensor, int]] = []  # of each stand-in and table, when it was first met

    def missed_a_write(self) -> bool:
        """Whether code that bypasses this mode, such as TorchScript, has changed a stand-in or a table."""
        return any(version_of(tensor) != version for tensor, version in self.versions)

    def stand_in(self, value: Value) -> Tensor:
        tensor = torch.empty(value.shape, dtype=value.dtype, device=self.stand_in_device)
        tensor.stands_for = value  # type: ignore[attr-defined]
        self.versions.append((tensor, 0))
        return tensor

    def counter(self, axis: int, count: int) -> Side:
        def make() -> Tensor:
            self.used_geometry = True
            return torch.arange(count, device=self.device).reshape(
                (-1, 1, 1) if axis == SAMPLE else (1, -1, 1)
            )

        side = Side(axis, torch.int64, make, max_abs=2**31)
        self.sample = side if axis == SAMPLE else self.sample
        return side

    def position(self, side: int, axis: Axis) -> Side:
        def make() -> Tensor:
            self.used_geometry = True
            return self.at.read(axis, self.device)[0][:, None]

        max_abs = None
        if self.trusted or (self.at.is_position() and axis.placing == COUNTED):
            max_abs = SMALL_INT if self.trusted else max_abs_of(axis.offset) + 2**31
        elif self.at.is_position() and axis.placing == SHIFTED:
            max_abs = MAX_OFFSET + 2 * SMALL_INT
        is_shared = self.at.is_position() and (axis.places is None or self.trusted)
        position = Side(side if is_shared else side | SAMPLE, torch.int64, make, max_abs=max_abs)
        position.source = self.at
        if position.cannot_overflow:
            position.affine = 1, 0
            position.is_nonnegative = self.trusted
        return position

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_cond(func):  # dynamo lets nobody catch what is raised in here
            self.has_failed = True
            return args[0]
        try:
            return self._apply(func, args, kwargs or {})
        except Exception:
            self.has_failed = True
            raise

    def _apply(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        self.calls.append(name)
        if name in _BITWISE and len(args) == 2 and not kwargs:
            bits = _bitwise_op(func, _value_of(args[0]), _value_of(args[1]))
            if bits is not None:
                return self.stand_in(bits)
        given = flattened((args, kwargs))
        values = [_value_of(item) for item in given]
        args, kwargs = self._on_real_device(given, args, kwargs)
        writes = may_write(func) or "out" in kwargs
        if not any(isinstance(value, Value) for value in values):
            if self.holds_tables and writes:
                raise RuntimeError("a table changes while it is in use")
            return func(*args, **kwargs)
        for value in values:
            if isinstance(value, Tensor):
                self.versions.append((value, version_of(value)))
        if name in READS_NO_VALUE:
            return self._metadata_op(func, name, args, kwargs)
        if name in _IN_PLACE and len(args) == 2 and not kwargs:
            return self._in_place(_IN_PLACE[name], args[0], args[1])
        if writes:
            raise RuntimeError("a tensor changes in place")
        if (
            name == "to"
            and len(args) + len(kwargs) == 2
            and self._is_own_device(args[1] if len(args) > 1 else kwargs.get("device"))
        ):
            return args[0]
        result = self._exact_op(func, name, args, kwargs)
        # Pointwise operations give new tensors, and so does indexing by one. All else may give a view.
        is_indexed = name == "getitem" and any(isinstance(value, Value) for value in values[1:])
        if result is not None and (name in NAMES or name == "any" or is_indexed):
            return self.stand_in(result)
        stand_ins = _mapped(
            self.stand_in, self._generic_op(func, name, args, kwargs) if result is None else result
        )
        self.shared += [
            item for item in (*given, *flattened(stand_ins)) if isinstance(_value_of(item), Value)
        ]
        return stand_ins

    def _on_real_device(self, given: list[Any], args: Any, kwargs: Any) -> Any:
        """Puts the mask's device for "meta", which compiled code may have read off a stand-in."""

        def is_meta(item: Any) -> bool:
            return isinstance(item, torch.device) and item == _META

        if self.device != _META:
            if any(isinstance(_value_of(item), Tensor) and item.is_meta for item in given):
                raise RuntimeError("a stand-in was used where the splitter could not see")
            if any(is_meta(item) for item in given):
                return _mapped(lambda item: self.device if is_meta(item) else item, (args, kwargs))
        return args, kwargs

    def _is_own_device(self, item: object) -> bool:
        return isinstance(item, torch.device) and item == self.device

    def _metadata_op(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Puts a question about a stand-in's kind to a real tensor, or makes a new tensor like it."""
        value = _value_of(args[0])
        is_single = (
            name in ("new_ones", "new_zeros") and len(flattened((args[1:], kwargs.get("size", ())))) == 0
        )
        if (
            is_single
            and kwargs.get("dtype") is torch.bool
            and self._is_own_device(kwargs.get("device", self.device))
        ):
            return self.stand_in(self._constant(name == "new_ones", 0))
        if not isinstance(value, Value) or any(
            isinstance(_value_of(item), Value) for item in flattened((args[1:], kwargs))
        ):
            raise RuntimeError("a new tensor takes its values from a stand-in")
        answer = func(torch.empty(value.shape, dtype=value.dtype, device=self.device), *args[1:], **kwargs)
        if name == "get" and isinstance(answer, Tensor):
            raise RuntimeError("an attribute is a view of a stand-in")
        return answer

    def _constant(self, is_true: bool, axes: int) -> Value:
        test = ALWAYS if is_true else NEVER
        if axes & BOTH == BOTH:
            return Predicate(axes, test)
        constant = Side(0, torch.bool, lambda: torch.full((1, 1, 1), is_true, device=self.device))
        constant.test = test
        return constant

    def _in_place(self, name: str, target: Tensor, other: Any) -> Tensor:
        own = _value_of(target)
        result = self._pointwise(name, [own, _value_of(other)], None)
        if (
            not isinstance(own, Value)
            or result is None
            or result.dtype != own.dtype
            or any(item is target for item in self.shared)
        ):
            raise RuntimeError("a tensor changes in place")
        target.stands_for = result  # type: ignore[attr-defined]
        return target

    def resolved(self, value: Any) -> Any:
        """Carries out a lookup of one side."""
        if not isinstance(value, Lookup) or value.axes & BOTH == BOTH:
            return value
        table, index = value.table, value.indices[-1]
        is_by_sample = (
            len(value.indices) == 2 and value.indices[0] is self.sample and table.shape[0] == self.batch
        )
        if (
            len(value.shape) == 0
            and (len(value.indices) == 1 or is_by_sample)
            and self._lies_within(index, table.shape[-1])
        ):
            side = Side(value.axes, value.dtype, lambda: value.gathered().data())
            side.source = at_position(table)  # the kernels read it where it lies
            return side
        return value.gathered()

    def _lies_within(self, index: object, length: int) -> bool:
        if not isinstance(index, Side) or index.source is not POSITION:
            return False
        axis = self.geometry.rows if index.axes & QUERY else self.geometry.columns
        return self.trusted if axis.places is not None else 0 <= axis.offset <= length - axis.length

    def _exact_op(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Value | None:
        """Applies an operation whose meaning is known, or gives None."""
        first = _value_of(args[0]) if args else None
        if name == "getitem":
            return self._looked_up(first, args[1] if type(args[1]) is tuple else (args[1],))
        if name == "any" and isinstance(first, Matches) and [*args[1:], *kwargs.values()] in ([], [0], [-1]):
            return Predicate(first.axes, first.any()) if "keepdim" not in kwargs else None
        operands = [_value_of(item) for item in (*args, *kwargs.values())]
        if isinstance(first, Lookup) and first.axes & BOTH == BOTH and not kwargs:
            is_against_number = NAMES.get(name) in _COMPARISONS and type(operands[1]) in (int, float)
            if is_against_number or name == "bool":
                return first.mapped(lambda entries: func(entries, *args[1:]))
        if name == "bool" and isinstance(first, Value) and first.dtype is torch.bool and len(operands) == 1:
            return first
        if name == "div" and kwargs == {"rounding_mode": "floor"}:
            return self._pointwise("floordiv", operands[:2], None)
        if name not in NAMES or (NAMES[name] not in ("clamp", "where") and (kwargs or len(args) > 2)):
            return None
        if name.startswith("logical") and not all(
            getattr(item, "dtype", None) is torch.bool for item in operands
        ):
            return None
        if name == "where" and (func is not torch.where or len(args) != 3):
            return None

        def run(*data: Any) -> Any:
            return func(*data[: len(args)], **dict(zip(kwargs, data[len(args) :], strict=True)))

        return self._pointwise(NAMES[name], operands, run)

    def _pointwise(self, name: str, operands: list[Any], run: Callable[..., Tensor] | None) -> Value | None:
        operands = [self.resolved(operand) for operand in operands]
        if name in _COMPARISONS and isinstance(operands[0], TwoSided) and isinstance(operands[1], float):
            bound = integer_bound(name, operands[1])
            if isinstance(bound, bool):
                return self._constant(bound, operands[0].axes)
            operands[1] = operands[1] if bound is None else bound
        if name in _COMPARISONS and isinstance(operands[0], Value) and _fits(operands[1], operands[0].dtype):
            self.used_geometry, operands[1] = True, int(operands[1])
        widest = torch.bool
        for operand in operands:
            if isinstance(operand, Value) and operand.dtype in INT_DTYPES:
                widest = torch.promote_types(widest, operand.dtype)
        for place, operand in enumerate(operands):
            if isinstance(operand, Tensor):
                # A 0-dim tensor widens some operations and not others, so it must widen none.
                if (
                    operand.dim() > 0
                    or operand.dtype not in (*INT_DTYPES, torch.bool)
                    or torch.promote_types(widest, operand.dtype) != widest
                ):
                    return None
                self.used_geometry = True
                operands[place] = side_of(0, operand.to(self.device, copy=True).reshape(1, 1, 1))
        if axes_of(*operands) & BOTH == BOTH:
            return across_sides(name, operands, self.geometry.columns.length)
        operation = _BY_NAME.get(name) if run is None else run
        if operation is None:
            return None
        return on_one_side(
            name, operands, lambda: operation(*[o.data() if isinstance(o, Side) else o for o in operands])
        )

    def _looked_up(self, table: Any, indices: tuple[Any, ...]) -> Lookup | None:
        terms = tuple(self.resolved(_value_of(index)) for index in indices)
        for term in terms:
            is_index = (
                isinstance(term, Side) and term.is_integer() and term.dtype in (torch.int64, torch.int32)
            )
            if not is_index and type(term) is not int:
                return None
        if isinstance(table, Lookup):
            table, terms = table.table, table.indices + terms
        if not isinstance(table, Tensor) or table.device != self.device or len(terms) > table.dim():
            return None
        self.holds_tables = self.used_geometry = True
        lookup = Lookup(table if is_dynamo_compiling() else table.resolve_neg(), terms)
        return lookup if len(lookup.shape) > 0 else self.resolved(lookup)

    def _generic_op(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """An operation of no special meaning. It gives values in the shape of the operation's result."""
        arguments = _mapped(lambda item: self.resolved(_value_of(item)), (args, kwargs))
        values = [item for item in flattened(arguments) if isinstance(item, Value)]
        axes = axes_of(*values)
        if axes & BOTH != BOTH:
            return self._under_vmap(func, arguments, values, axes)
        if is_dynamo_compiling():  # compiled code evaluates every cell of such a function anyway
            raise RuntimeError("the function mixes its sides")
        reasons = [value.reason for value in values if isinstance(value, Unknown)]
        reason = reasons[0] if reasons else f"it mixes them in `{name}`"
        if name == "getitem":  # a 0-dim meta tensor is no index
            indices = args[1] if type(args[1]) is tuple else (args[1],)
            args = (
                args[0],
                tuple(
                    0
                    if isinstance(index, Tensor)
                    and index.dim() == 0
                    and index.dtype in (torch.int64, torch.int32)
                    else index
                    for index in indices
                ),
            )
        args, kwargs = _mapped(
            lambda item: item.to(_META) if isinstance(item, Tensor) else item, (args, kwargs)
        )
        return _mapped(lambda out: Unknown(axes, out.dtype, tuple(out.shape), reason), func(*args, **kwargs))

    def _under_vmap(self, func: Callable[..., Any], arguments: Any, sides: list[Any], axes: int) -> Any:
        """Runs an operation for single values on all of one side, under vmap as torch itself would."""

        def run(*data: Tensor) -> Any:
            def real(item: Any) -> Any:
                return data[[side is item for side in sides].index(True)] if isinstance(item, Side) else item

            args, kwargs = _mapped(real, arguments)
            if name_of(func) != "getitem":
                return func(*args, **kwargs)
            with flex_indexing():  # type: ignore[union-attr]
                return func(*args, **kwargs)

        data = [side.data() for side in sides]
        mapped: Callable[..., Any] = run
        for dim, axis in ((2, BOTH), (1, HEAD), (0, SAMPLE)):
            size = max([tensor.shape[dim] for tensor in data if tensor.shape[dim] != 1] or [1])
            for place, (side, tensor) in enumerate(zip(sides, data, strict=True)):
                sizes = [size if index == dim else -1 for index in range(tensor.dim())]
                data[place] = tensor.expand(sizes) if side.axes & axis else tensor.select(dim, 0)
            if axes & axis:
                mapped = torch.vmap(mapped, tuple(0 if side.axes & axis else None for side in sides))

        def as_side(result: Tensor) -> Side:
            if result.device != self.device:
                raise RuntimeError("a value is on another device")
            for dim, axis in enumerate((SAMPLE, HEAD, BOTH)):
                result = result if axes & axis else result.unsqueeze(dim)
            return side_of(axes, result)

        self.holds_tables = self.used_geometry = True
        results = mapped(*data)
        return as_side(results) if isinstance(results, Tensor) else _mapped(as_side, results)


_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
}
