"""The pattern of a FlexAttention function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core.checks import describe, length
from ..._core.expression import all_of, bounded, leaves
from ..._core.geometry import Geometry
from ..._core.pattern import Index, PositionPattern
from ..._core.primitives import POSITION, KeyFlag, Lowered, Opaque, Primitive, QueryFlag, Source, at_position
from ..._core.rules import Cells, Rule
from ..._core.tracing import ATEN_ONLY, is_jit_tracing
from ..._mask import Mask
from .evaluation import evaluate, guarded, with_both_branches
from .operations import Undecided
from .sides import SAMPLE
from .splitter import Split, split


def from_mask_mod(
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    *,
    batch_size: int | None = None,
    num_heads: int | None = None,
) -> Mask:
    """The mask of a FlexAttention `mask_mod`, with `q` and `k` as positions.

    FlexAttention aligns a short block of queries to the top left and pymask to the bottom right, so an output
    with `q_len != kv_len` needs `q_offset` or `q_indices`.

    Args:
        function: `function(b, h, q, k)` takes 0-dim tensors and says whether the key is seen. It is called
            anew for each output, and the tensors that it captures must be on that output's device.
        batch_size: The number of samples. It is needed if the function uses `b`.
        num_heads: The number of heads. It is needed if the function uses `h`.

    Returns:
        A Mask, which counts as one pattern, and pickles if the function does.

    Raises:
        TypeError: `function` does not take four arguments.
        ValueError: A size is negative. An output raises it too for a missing size or offset, and passes on
            whatever the function raises.

    >>> print(from_mask_mod(lambda b, h, q, k: (q - k).abs() <= 1).draw(4))
    ■■··
    ■■■·
    ·■■■
    ··■■
    """
    return Mask(MaskMod(function, batch_size=batch_size, num_heads=num_heads))


class MaskMod(PositionPattern):
    name = "from_mask_mod"
    has_sizes = calls_function = True

    def __init__(self, function: Any, *, batch_size: int | None = None, num_heads: int | None = None) -> None:
        if not callable(function) or not (is_dynamo_compiling() or _takes_four(function)):
            raise TypeError(f"function must take (b, h, q, k), as a mask_mod does, got {describe(function)}")
        self.function = function
        self.batch_size = None if batch_size is None else length("batch_size", batch_size)
        self.num_heads = None if num_heads is None else length("num_heads", num_heads)

    def planes(self) -> tuple[int, int]:
        return (
            1 if self.batch_size is None else self.batch_size,
            1 if self.num_heads is None else self.num_heads,
        )

    def with_planes(self, samples: Index, heads: Index) -> "MaskMod":
        tables, sizes = [], []
        for index, size in ((samples, self.batch_size), (heads, self.num_heads)):
            table = None if index is None or size is None or size == 1 else index
            table = torch.arange(size, device="cpu")[table] if isinstance(table, slice) else table  # type: ignore[arg-type]
            tables.append(table)
            sizes.append(size if table is None else table.shape[0])
        if tables[0] is None and tables[1] is None:
            return self
        return MaskMod(
            functools.partial(_on_planes, self.function, *tables), batch_size=sizes[0], num_heads=sizes[1]
        )

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return guarded(
            function, has_samples=self.batch_size is not None, has_heads=self.num_heads is not None
        )

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        rows, columns = geometry.rows, geometry.columns
        if is_jit_tracing():
            raise RuntimeError(
                "a mask_mod runs under vmap, which torch.jit.trace cannot record. Use torch.export"
            )
        if rows.is_implied and rows.length != columns.length:
            first, last = (
                (columns.offset, rows.offset)
                if columns.places is None
                else ("kv_offset", f"kv_offset + {columns.length - rows.length}")
            )
            raise ValueError(
                f"from_mask_mod needs q_offset or q_indices for q_len={rows.length} and "
                f"kv_len={columns.length}. For queries that follow a cache, pass q_offset={last}. "
                f"To align them to the top left, as FlexAttention does, pass q_offset={first}"
            )
        return self.planes()

    def define_on(self, q: Tensor, k: Tensor, geometry: Geometry) -> Rule:
        batch, heads = self.planes()
        samples, own_heads = (torch.arange(count, device=geometry.device) for count in (batch, heads))
        function = self._guarded(with_both_branches(self.function))

        def rule(cells: Cells) -> Tensor:
            chosen = cells.planes(samples[:, None])[:, 0], cells.planes(own_heads[None])[0]
            return evaluate(function, *chosen, cells.query(q)[:, 0, :, 0], cells.key(k)[:, 0, 0])

        return rule

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        batch, heads = self.planes()
        lowered: Lowered = Undecided("only ATen ops may be traced")
        if geometry.mode is not ATEN_ONLY:
            lowered = split(self._guarded(self.function), at, geometry, batch, heads).lowered
        if at.tensor is not None:  # a token outside the table has no position to pass
            inside = at_position(torch.ones_like(at.tensor, dtype=torch.bool))
            lowered = all_of(lowered, QueryFlag(inside), KeyFlag(inside))
        reasons = [test.reason for test in leaves(lowered) if isinstance(test, Undecided)]
        if not reasons:
            return lowered
        if geometry.has_values() and all(size > 0 for size in geometry.shape()):
            # A faulty function must raise even where other tests decide every tile.
            q, k = (at.read(axis, geometry.device)[0] for axis in (geometry.rows, geometry.columns))
            self.define_on(q, k, geometry)(_ONE_CELL)
        inner, outer = (bounded(lowered, _is_undecided, outer) for outer in (False, True))
        return Opaque(
            at,
            at,
            self.function,
            has_samples=batch != 1,
            has_heads=heads != 1,
            inner=inner,
            outer=outer,
            reason=reasons[0],
        )


def _on_planes(
    function: Any, samples: Tensor | None, heads: Tensor | None, b: Any, h: Any, q: Any, k: Any
) -> Any:
    """A mask_mod on some of another's samples and heads. Pickles name this."""
    b = b if samples is None else samples.to(b.device)[b]
    return function(b, h if heads is None else heads.to(h.device)[h], q, k)


_on_planes.__module__ = "pymask"
_ONE_CELL = Cells(slice(1), slice(1), slice(1), slice(1))


def _is_undecided(test: Primitive) -> bool:
    return isinstance(test, Undecided)


def _takes_four(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(0, 0, 0, 0)
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        pass
    return True


class SplitFunction(MaskMod):
    """A function that pymask.hf has wholly split already, for a geometry whose positions it trusts."""

    def __init__(self, function: Any, batch_size: int, result: Split) -> None:
        self.function, self.num_heads = function, 1
        self.batch_size = batch_size if result.axes & SAMPLE else 1
        self.lowered, self.axes, self.is_general = result
        self.has_sizes = result.axes & SAMPLE != 0

    @staticmethod
    def of(function: Any, batch: int, geometry: Geometry) -> "SplitFunction | None":
        result = split(function, POSITION, geometry, batch, 1, trusted=True)
        tests = leaves(result.lowered)
        if any(isinstance(test, Undecided) for test in tests):
            return None
        is_general = result.is_general and not any(test.reads_tensors() for test in tests)
        return SplitFunction(function, batch, Split(result.lowered, result.axes, is_general))

    def fit(self, geometry: Geometry, batch: int | None) -> tuple[int, int]:
        return self.planes()

    def lower_on(self, at: Source, geometry: Geometry) -> Lowered:
        return self.lowered
