"""A mask_mod as data: a short script of scalar operations, and the flat tables that it reads.

That can be pickled and moved, and torch.compile sees the same function whenever the script is the same.
Pickles hold the script, so it is a stored format: operations may be added, and never changed.

A script's lines each give one value. Values 0 to 3 are the sample, head, row and column, and a line
names earlier values by number: "add 2 4". "int N" is a constant, "at T V" reads table T at value V, and
"call T V V V V" calls the function that stands in table T's place.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import cpu_allocator, ops
from .._compat import mark_static, teach_block_masks_to_move
from .._core.checks import ceil_div
from .._core.geometry import CPU
from .._core.tracing import ATEN_ONLY, Mode, has_values, statically_known_true

B_IDX, H_IDX, Q_IDX, KV_IDX = range(4)
_LEAST_NUMBERS, _LEAST_ENTRIES = 2**9, 2**15  # the sizes of the smallest tables
# Triton reads a table's row in vectors if it can see that the row starts at a multiple of this.
ALIGNMENT = 16

_OPERATIONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("add", "mul", "floordiv", "mod", "le", "lt", "ge", "eq", "ne", "and_", "or_", "invert")
} | {"long": lambda value: value.long()}


def run_script(
    script: str, tables: tuple[Any, ...], sample: Tensor, head: Tensor, row: Tensor, column: Tensor
) -> Any:
    values: list[Any] = [sample, head, row, column]
    for line in script.split(";"):
        name, *words = line.split()
        numbers = [int(word) for word in words]
        if name == "int":
            values.append(numbers[0])
        elif name == "at":
            values.append(tables[numbers[0]][values[numbers[1]]])
        elif name == "call":
            values.append(tables[numbers[0]](*[values[number] for number in numbers[1:]]))
        else:
            values.append(_OPERATIONS[name](*[values[number] for number in numbers]))
    return values[-1]


class _MaskMod(functools.partial[Tensor]):
    """A script's mask_mod. As a partial, it shows its tensors to torch's pytrees."""

    def __reduce__(self) -> tuple[Any, ...]:
        return load_mask_mod, self.args


def load_mask_mod(script: str, tables: tuple[Any, ...]) -> Callable[..., Tensor]:
    """Rebuilds the mask_mod of a BlockMask that pymask made. Only pickles call this.

    Args:
        script: The function's steps, as pymask wrote them.
        tables: The tensors and numbers that those steps read.

    Returns:
        The mask_mod.
    """
    for table in tables:
        if isinstance(table, Tensor):
            # With symbolic sizes, Inductor's CPU kernel may not compile, and its interval analysis gives up.
            mark_static(table)
    teach_block_masks_to_move(_moved)
    return _MaskMod(run_script, script, tables)


def ignores_sample(mask_mod: Any) -> bool:
    """Whether it is a script whose only use of the sample is to make an index of 0."""
    if not isinstance(mask_mod, functools.partial) or mask_mod.func is not run_script:
        return False
    lines = [line.split() for line in mask_mod.args[0].split(";")]
    zeros = [
        ["mul", str(B_IDX), str(KV_IDX + 1 + at)] for at, line in enumerate(lines) if line == ["int", "0"]
    ]
    return not any(
        str(B_IDX) in line[2 if line[0] in ("int", "at", "call") else 1 :] and line not in zeros
        for line in lines
    )


def _moved(mask_mod: Any, device: Any) -> Any:
    if not isinstance(mask_mod, functools.partial) or mask_mod.func is not run_script:
        return mask_mod
    script, tables = mask_mod.args
    moved = tuple(table.to(device) if isinstance(table, Tensor) else table for table in tables)
    return (
        functools.partial(run_script, script, moved)
        if torch.compiler.is_dynamo_compiling()
        else load_mask_mod(script, moved)
    )


def _rounded(count: int, least: int) -> int:
    """A table's size. It is one of a few, so that new lengths seldom compile anew."""
    size = least
    while size < count:
        # The spare eighth lets a power of two of entries fit, with their padding.
        size = 8 * size if size < 2**18 else max(2 * size, 2**21 + 2**18)
    return size


class ScriptBuilder:
    """Writes a script. Each method adds lines, and returns the number of the value that they give."""

    def __init__(self, mode: Mode, device: torch.device) -> None:
        self._mode, self._device, self._is_eager = mode, device, has_values(mode)
        self._lines: list[str] = []
        self._tables: list[Any] = []

    def emit(self, name: str, *values: int) -> int:
        line = " ".join([name, *[str(value) for value in values]])
        if line not in self._lines:
            self._lines.append(line)
        return KV_IDX + 1 + self._lines.index(line)

    def constant(self, number: int) -> int:
        return self.emit("int", number)

    def scalar(self, number: int) -> Tensor:
        """An int64 to work out a `number` from. In eager code it is on the CPU, and launches nothing."""
        return torch.full((), number, device=CPU if self._is_eager else self._device)

    def number(self, value: Tensor) -> int:
        """Reads one number, or one for each sample. A new one compiles nothing, as a constant would."""
        index = self.emit("mul", B_IDX, self.constant(0)) if value.numel() == 1 else B_IDX
        if not (self._is_eager and value.dim() == 0):
            held = self._hold(value.reshape(1, 1, -1), value.dtype, _LEAST_NUMBERS, value.numel())
            return self.emit("at", held, index)
        self._tables.append(torch.full((_LEAST_NUMBERS,), int(value), dtype=value.dtype, device=self._device))
        return self.emit("at", len(self._tables) - 1, index)

    def reader(self, table: Tensor, dtype: torch.dtype | None = None, spare: int = 0) -> Callable[[int], int]:
        """Holds a `[1 or B, 1 or H, N]` table, and gives a function that reads the plane at a value.

        The copy has `dtype`, and each plane may be read up to `spare` entries past its end.
        """
        samples, heads, length = table.shape
        vectors = ceil_div(length, ALIGNMENT)
        pitch = vectors * ALIGNMENT if samples * heads > 1 else length
        held, start = self._hold(table, dtype or table.dtype, _LEAST_ENTRIES, pitch, spare), None
        is_small = statically_known_true(samples * heads * pitch < 2**30)
        for index, count, step in ((B_IDX, samples, heads * vectors), (H_IDX, heads, vectors)):
            if count > 1:
                number = self.number(self.scalar(step).to(torch.int32 if is_small else torch.int64))
                offset = self.emit("mul", self.emit("mul", index, number), self.constant(ALIGNMENT))
                start = offset if start is None else self.emit("add", start, offset)
        return lambda index: self.emit("at", held, index if start is None else self.emit("add", start, index))

    def reserve(self, shape: tuple[int, ...], spare: int) -> tuple[Tensor, Callable[[int], int]]:
        """In eager code, a bool table for the caller to fill, and a function that reads it flat."""
        count, held = math.prod(shape), len(self._tables)
        flat = cpu_allocator.empty((_rounded(count + spare, _LEAST_ENTRIES),), torch.uint8, self._device)
        flat[count:] = 0
        self._tables.append(flat)
        return flat[:count].view(torch.bool).view(shape), lambda index: self.emit("at", held, index)

    def call(self, function: Callable[..., Tensor], *values: int) -> int:
        self._tables.append(function)
        return self.emit("call", len(self._tables) - 1, *values)

    def finish(self, result: int) -> Callable[..., Tensor]:
        script = ";".join(self._lines[: result - KV_IDX])
        if self._is_eager:
            return load_mask_mod(script, tuple(self._tables))
        return functools.partial(run_script, script, tuple(self._tables))

    def _hold(self, table: Tensor, dtype: torch.dtype, least: int, pitch: int, spare: int = 0) -> int:
        """Copies `[B, H, N]` flat, with `pitch` entries for each plane."""
        samples, heads, length = table.shape
        if self._is_eager:
            count = samples * heads * pitch
            flat = table.new_zeros(_rounded(count + spare, least), dtype=dtype)
            flat[:count].view(samples, heads, pitch)[..., :length].copy_(table)
        else:
            flat = F.pad(F.pad(table.to(dtype), (0, pitch - length)).flatten(), (0, spare))
            flat = flat.clone() if self._mode is ATEN_ONLY else ops.realize(flat)
        self._tables.append(flat)
        return len(self._tables) - 1
