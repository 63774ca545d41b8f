"""The tables that a mask_mod reads, in the forms that Triton compiles well.

Each further lookup spills registers, and so does a flag that is not int32. A lookup by both row and column
must give a byte, since anything wider is prefetched into shared memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import native
from .._backends.request import Request, Shape
from .._core import primitives as p
from .._core.checks import ceil_div
from .._core.geometry import Axis, as_column
from .._core.opcodes import LISTED, SHIFTED
from .._core.operands import KV_OFFSET, Operand
from .._core.primitives import Source
from .._core.tracing import EAGER, statically_known_true
from .dense import write
from .scripts import ALIGNMENT, B_IDX, H_IDX, KV_IDX, Q_IDX, ScriptBuilder

_MAX_UNROLLED_RANGES = 8  # up to this many ranges are compared one by one
_MAX_PADDING = 1024  # a table is padded to whole blocks of at most this size
# Longer lists become a table of bytes if it is this small, or no larger than they are.
_SMALL_TABLE = 2**26


def _planes(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 2 else values


class LookupWriter:
    """Adds lookups to a script. Each method returns the number of the value that it gives."""

    def __init__(self, request: Request, block_rows: int, block_columns: int) -> None:
        self.request, self.geometry = request, request.geometry
        self.rows, self.columns, self.device = self.geometry.rows, self.geometry.columns, self.geometry.device
        self.script = ScriptBuilder(self.geometry.mode, self.device)
        self.emit, self.scalar = self.script.emit, self.script.scalar
        self.tables: dict[p.Primitive, p.Table] = {}  # lists of ranges that now have a table
        self.blocks = {Q_IDX: min(block_rows, _MAX_PADDING), KV_IDX: min(block_columns, _MAX_PADDING)}
        # Indices are int32 in the kernels, and adding a bound to one must not overflow.
        is_long = statically_known_true(self.rows.length > 2**29) or statically_known_true(
            self.columns.length > 2**29
        )
        self.index_type, self.far = (torch.int64, 2**40) if is_long else (torch.int32, 2**30)

    def joined(self, operation: str, parts: list[int]) -> int:
        if not parts:
            always = self.emit("ge", KV_IDX, self.script.constant(0))
            return always if operation == "and_" else self.emit("invert", always)
        result = parts[0]
        for part in parts[1:]:
            result = self.emit(operation, result, part)
        return result

    def first(self, axis: Axis) -> Tensor:
        """The position of index 0, 0-dim or `[b, 1]`, on an axis that is not listed."""
        return (
            self.scalar(axis.offset) if axis.places is None else as_column(axis.places.tensor) + axis.offset
        )

    def as_index(self, values: Tensor) -> Tensor:
        return values.clamp(-self.far, self.far).to(self.index_type)

    def along(self, side: int, values: Tensor, dtype: torch.dtype | None = None) -> int:
        """The entry of `[b, N]` or `[b, h, N]` at the row or column."""
        return self.reader(values, (side,), dtype)(side)

    def reader(
        self, values: Tensor, sides: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Callable[[int], int]:
        """Holds `[b, N]` or `[b, h, N]`, with room for the whole blocks that kernels read along `sides`."""
        spare = sum(-values.shape[-1] % self.blocks[side] for side in sides)
        return self.script.reader(_planes(values), dtype, spare)

    def is_set(self, side: int, flags: Tensor) -> int:
        return self.emit("ne", self.along(side, flags, torch.int32), self.script.constant(0))

    def axis(self, side: int) -> Axis:
        return self.rows if side == Q_IDX else self.columns

    def key_between(
        self, key: Source, low: Tensor | None, high: Tensor | None, per_row: bool = True, below: str = "le"
    ) -> int:
        """Tests that the key lies within bounds, which are for each row, or else 0-dim or `[b, 1]`."""
        conditions: list[int] = []
        if key.is_position() and self.columns.placing != LISTED:
            value, first = KV_IDX, self.first(self.columns)
            low, high = (
                None
                if bound is None
                else self.as_index(_planes(bound).clamp(-(2**62), 2**62) - _planes(first))
                for bound in (low, high)
            )
        else:
            values, present = self.read(key, self.columns)
            value = self.along(KV_IDX, values)
            conditions += [] if present is None else [self.is_set(KV_IDX, present)]
        for operation, bound in (("ge", low), (below, high)):
            if bound is not None:
                own = self.along(Q_IDX, bound) if per_row else self.script.number(bound)
                conditions.append(self.emit(operation, value, own))
        return self.joined("and_", conditions)

    def sliced(self, source: Source, axis: Axis) -> Tensor | None:
        """A view of the tensor's entries along the axis, if they are neighbours and surely all there."""
        tensor = source.tensor
        if tensor is None or source.is_by_index() or axis.places is not None:
            return None
        if statically_known_true(axis.offset >= 0) and statically_known_true(
            axis.offset + axis.length <= tensor.shape[-1]
        ):
            return (tensor[None] if tensor.dim() == 1 else tensor).narrow(-1, axis.offset, axis.length)
        return None

    def read(self, source: Source, axis: Axis) -> tuple[Tensor, Tensor | None]:
        """Like `Source.read`, with a view where that will do."""
        entries = self.sliced(source, axis)
        return source.read(axis, self.device) if entries is None else (entries.long(), None)

    def past_chunk(self, side: int, first: Tensor, size: int) -> int:
        """The row's or column's position, counted from the start of the chunk that holds position `first`."""
        skipped = first % size
        return self.emit(
            "add",
            side,
            self.script.number(
                self.as_index(skipped) if statically_known_true(size <= self.far) else skipped
            ),
        )

    def block_of(self, side: int, source: Source, size: int) -> int:
        if source.tensor is None and source.is_by_index():
            return self.divided(side, size)
        return self.along(side, source.read(self.axis(side), self.device)[0] // size)

    def divided(self, value: int, size: int) -> int:
        return value if statically_known_true(size == 1) else self.emit("floordiv", value, self.divisor(size))

    def divisor(self, size: int) -> int:
        """A number to divide by. A constant is far quicker, but traced code may have a symbol."""
        if self.geometry.has_values():
            return self.script.constant(int(size))
        return self.script.number(self.scalar(size))

    def byte_at(self, entries: Tensor, row: int, column: int) -> int:
        """`entries[b, h, row, column] != 0`, from a copy."""
        aligned = F.pad(entries.to(torch.uint8), (0, -entries.shape[3] % ALIGNMENT))
        read = self.script.reader(aligned.flatten()[None, None], spare=self.one_block_of(aligned.shape[3]))
        return self.byte_of(read, aligned.shape, row, column)

    def one_block_of(self, pitch: int) -> int:
        """The bytes that a table needs past its end, since kernels read whole blocks."""
        return self.blocks[Q_IDX] * pitch + self.blocks[KV_IDX]

    def byte_of(self, read: Callable[[int], int], shape: Sequence[int], row: int, column: int) -> int:
        """Tests a byte of a flat `[B, H, rows, columns]`, whose columns are a multiple of ALIGNMENT."""
        samples, heads, rows, vectors = *shape[:3], shape[3] // ALIGNMENT
        size = samples * heads * rows * shape[3] + self.one_block_of(shape[3])
        dtype = torch.int32 if statically_known_true(size < 2**30) else torch.int64

        def offset(index: int, pitch: int) -> int:
            count = self.emit("mul", index, self.script.number(self.scalar(pitch).to(dtype)))
            return self.emit("mul", count, self.script.constant(ALIGNMENT))

        # The row comes last, since the sum is a vector until then and a tile afterwards.
        for index, count, pitch in ((B_IDX, samples, heads * rows * vectors), (H_IDX, heads, rows * vectors)):
            if count > 1:
                column = self.emit("add", offset(index, pitch), column)
        return self.emit("ne", read(self.emit("add", offset(row, vectors), column)), self.script.constant(0))

    def ranges(self, test: p.Ranges | p.Selection) -> int:
        """Tests the key against a list of ranges, by comparing each, by a table or by a search."""
        if isinstance(test, p.Ranges):
            (low, high), query_block, key_block = torch.broadcast_tensors(test.low, test.high), 1, 1
        else:
            low, high, query_block, key_block = test.entries, test.entries, test.query_block, test.key_block
        key, count = test.key, low.shape[3]
        is_counted = key.is_position() and self.columns.placing != LISTED
        if count > _MAX_UNROLLED_RANGES and is_counted and self.geometry.has_kernels:
            blocks = ALIGNMENT * ceil_div(ceil_div(self.columns.length, key_block) + 1, ALIGNMENT)
            samples = low.shape[0] if self.columns.places is None else self.geometry.batch
            if (
                samples * low.shape[1] * low.shape[2] * blocks
                <= _SMALL_TABLE + low.numel() * torch.int64.itemsize
            ):
                return self.tabulated(
                    test, (samples, low.shape[1], low.shape[2], blocks), query_block, key_block
                )
        low, high = low.long().clamp(min=0) if isinstance(test, p.Selection) else low.long(), high.long()
        entry = torch.arange(self.rows.length, device=self.device) // query_block
        if isinstance(test, p.Selection):
            key = p.at_index((key.read(self.columns, self.device)[0] // key_block).clamp(min=-1))
        if count > _MAX_UNROLLED_RANGES:
            return self.searched(low, high, entry, key)
        if isinstance(test, p.Selection):
            block, chosen = (
                self.along(KV_IDX, key.read(self.columns, self.device)[0]),
                torch.where(high < 0, -2, high),
            )
            tests = [
                self.emit("eq", block, self.along(Q_IDX, chosen[:, :, entry, item])) for item in range(count)
            ]
        else:
            tests = [
                self.key_between(key, low[:, :, entry, item], high[:, :, entry, item])
                for item in range(count)
            ]
        return self.joined("or_", tests)

    def tabulated(self, test: p.Ranges | p.Selection, shape: Shape, query_block: int, key_block: int) -> int:
        """Has the dense kernel mark the ranges in a table of blocks, from the block of the first key on."""
        samples, heads, rows, blocks = shape
        first, columns = self.first(self.columns), Axis(blocks, self.columns.offset // key_block)
        if self.columns.places is not None:
            columns = Axis(blocks, 0, SHIFTED, Operand(KV_OFFSET, first.flatten() // key_block))
        geometry = replace(self.geometry, batch=samples, heads=heads, rows=Axis(rows, 0), columns=columns)
        in_blocks = p.Selection(test.query, test.key, test.entries) if isinstance(test, p.Selection) else test
        request = Request(self.request.source, geometry, native, lowering=in_blocks)
        row = self.divided(Q_IDX, query_block)
        column = (
            KV_IDX if statically_known_true(key_block == 1) else self.past_chunk(KV_IDX, first, key_block)
        )
        column = self.divided(column, key_block)
        if self.geometry.mode is not EAGER:
            return self.byte_at(write(request, shape), row, column)
        table, read = self.script.reserve(shape, self.one_block_of(blocks))
        write(request, shape, out=table)
        if self.columns.places is None and self.columns.offset % key_block == 0:
            self.tables[test] = p.Table(p.INDEX, p.INDEX, table, query_block, key_block)
        return self.byte_of(read, shape, row, column)

    def searched(self, low: Tensor, high: Tensor, entry: Tensor, key: Source) -> int:
        """Searches for the last range that starts by the key. It carries the farthest end so far."""
        count = low.shape[3]
        levels = (count - 1).bit_length()
        low, order = low.sort(dim=3)
        high = high.gather(3, order).cummax(3).values
        spare = torch.arange(2**levels, device=self.device).clamp(max=count - 1)
        lows, highs = (self.script.reader(bounds[..., spare].flatten(2)) for bounds in (low, high))
        value = self.along(KV_IDX, key.read(self.columns, self.device)[0])
        found = self.along(Q_IDX, entry[None] * 2**levels)
        for level in reversed(range(levels)):
            step = self.script.constant(2**level)
            moves = self.emit("le", lows(self.emit("add", found, step)), value)
            found = self.emit("add", found, self.emit("mul", moves, step))
        holds = self.emit("and_", self.emit("le", lows(found), value), self.emit("le", value, highs(found)))
        # Triton prefetches no load that reaches the scores only through the address of a byte.
        identity = self.script.reader(torch.arange(2, dtype=torch.uint8, device=self.device)[None, None])
        return self.emit(
            "ne", identity(self.emit("mul", holds, self.script.constant(1))), self.script.constant(0)
        )
