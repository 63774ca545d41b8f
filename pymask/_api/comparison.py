"""The public `testing.assert_same_mask`, which takes a mask in any of its forms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.binding import GeometryArgs, bind
from .._backends.request import Request
from .._core import checks
from .._core.geometry import Origin
from .._mask import Mask
from .._outputs.decoding import by_row, runs_of_ragged, runs_of_slices
from .._outputs.differences import Mismatch, cells_of, find_mismatch
from .._outputs.intervals import Intervals
from .._outputs.ragged import Ragged
from .._outputs.scripts import B_IDX, ignores_sample
from .._outputs.slices import Slices
from .._patterns.block_masks import read_block_mask
from .._patterns.functions.pattern import from_mask_mod
from .._patterns.tables import from_dense, key_ranges

_PLACING = ("q_offset", "q_indices", "kv_offset", "kv_indices")
_KEYWORDS = (*_PLACING, "device", "backend", "batch_size", "num_heads")
# Older models hide a cell with -10000, which bfloat16 rounds to -9984.
_HIGHEST_HIDDEN = -9984
_ROWS_AROUND, _COLUMNS_AROUND = 4, 8


def assert_same_mask(a: Any, b: Any, q_len: int, kv_len: int | None = None, **geometry: Any) -> None:
    """Checks that two masks have the same cells, without building either one whole.

    Args:
        a, b: Each is a `Mask`, a FlexAttention `mask_mod` or BlockMask, a `Ragged`, `Slices` or `Intervals`,
            or a tensor that broadcasts to `[Q, K]`, `[B, Q, K]` or `[B, H, Q, K]`. A tensor is bool, where
            True attends, or additive, where 0 attends and -10000 or less hides. One sample or head stands
            for any number of them.
        q_len, kv_len: The numbers of rows and columns. `kv_len` defaults to `q_len`.
        geometry: `q_offset`, `q_indices`, `kv_offset`, `kv_indices`, `device` and `backend`, as for
            `Mask.to_dense`. They place a `Mask` or a `mask_mod`, whereas a tensor or a BlockMask is read by
            row and column. A function that reads `b` or `h` is tried on as many samples and heads as the
            other side has. If that has only one, give `batch_size` or `num_heads`.

    Raises:
        AssertionError: The masks differ in shape or in some cell. The message gives the first such cell,
            the number of them, and a picture of both masks around it.
        TypeError: A side is none of these forms, or a keyword is unknown.
        ValueError: The geometry does not fit a side, or an additive tensor holds some other bias.
    """
    if unknown := [name for name in geometry if name not in _KEYWORDS]:
        raise TypeError(f"assert_same_mask takes the keywords {_KEYWORDS}, got {unknown}")
    sides, requests = {"a": a, "b": b}, dict[str, Request]()
    # A function takes its sizes and device from the other side, so it goes last.
    for name in sorted(
        sides,
        key=lambda name: callable(sides[name]) * 2 + (not isinstance(sides[name], (Mask, Tensor, Intervals))),
    ):
        other = next(iter(requests.values()), None)
        requests[name] = _request(name, sides[name], q_len, kv_len, geometry, other)
    shapes = [list(requests[name].geometry.shape()) for name in sides]
    if any(one != other and 1 not in (one, other) for one, other in zip(*shapes, strict=True)):
        raise AssertionError(f"a has the shape {shapes[0]}, and b has {shapes[1]}")
    if found := find_mismatch(requests["a"], requests["b"]):
        raise AssertionError(_message(requests["a"], requests["b"], found))


def _is_block_mask(side: object) -> bool:
    return hasattr(side, "kv_num_blocks")


def _request(
    name: str, side: Any, q_len: int, kv_len: int | None, geometry: dict[str, Any], other: Request | None
) -> Request:
    """Binds one side. A function takes what it lacks from the `other`."""
    args = GeometryArgs(
        q_len, kv_len, **{key: geometry[key] for key in geometry if key in GeometryArgs._fields}
    )
    batch_size = geometry.get("batch_size")
    if isinstance(side, Mask):
        return bind(side._formula, args, batch_size=batch_size, warns=True)
    sizes = [batch_size, geometry.get("num_heads")]
    if other is not None:
        sizes = [
            own if own is not None or its == 1 else its
            for own, its in zip(sizes, other.geometry.shape(), strict=False)
        ]
    if callable(side):
        if other is not None and args.device is None:
            args = args._replace(device=other.geometry.device)
        return bind(_function(side, sizes)._formula, args, batch_size=batch_size)

    if kv_len is None and args.kv_indices is not None:
        kv_len = torch.as_tensor(args.kv_indices).shape[-1]
    lengths = checks.length("q_len", q_len), checks.length("kv_len", q_len if kv_len is None else kv_len)
    if isinstance(side, Tensor):
        mask = _tensor(name, side, lengths)
    elif isinstance(side, Intervals):
        mask = _intervals(name, side, lengths)
    elif isinstance(side, (Ragged, Slices)):
        runs = runs_of_ragged(name, side) if isinstance(side, Ragged) else runs_of_slices(name, side)
        mask = key_ranges(*by_row(name, runs, sizes[0] or 1, *lengths))
    elif _is_block_mask(side):
        mask = _block_mask(name, side, lengths, sizes)
    else:
        raise TypeError(
            f"{name} must be a Mask, a mask_mod, a tensor or a kernel's metadata, got {checks.describe(side)}"
        )
    return bind(mask._formula, GeometryArgs(*lengths, q_offset=0, backend=args.backend))


def _function(function: Callable[..., Tensor], sizes: list[int | None]) -> Mask:
    """The function's Mask. A size that nobody gave is 1 if its own tensors have no second index."""

    def has_only_one(axis: int) -> bool:
        if axis == B_IDX and ignores_sample(function):
            return True
        try:
            function(*(torch.tensor(int(place == axis)) for place in range(4)))
        except Exception as error:  # any other fault is raised again when the mask is built
            return isinstance(error, IndexError)
        return False

    batch, heads = (1 if size is None and has_only_one(axis) else size for axis, size in enumerate(sizes))
    return from_mask_mod(function, batch_size=batch, num_heads=heads)


def _tensor(name: str, tensor: Tensor, lengths: tuple[int, int]) -> Mask:
    if tensor.dtype is not torch.bool and not tensor.is_floating_point():
        raise TypeError(
            f"{name} must be bool or additive, got {tensor.dtype}. For ones and zeros, use .bool()"
        )
    if not 2 <= tensor.dim() <= 4:
        raise ValueError(f"{name} must have 2 to 4 dimensions, got shape {list(tensor.shape)}")
    if any(size not in (1, wanted) for size, wanted in zip(tensor.shape[-2:], lengths, strict=True)):
        raise AssertionError(f"{name} has the shape {list(tensor.shape)}, which does not end in {lengths}")
    seen = tensor if tensor.dtype is torch.bool else tensor == 0
    if tensor.is_floating_point() and (unclear := ~seen & ~(tensor <= _HIGHEST_HIDDEN)).any():
        raise ValueError(
            f"{name} must hold only 0 and values of -10000 or less, got {tensor[unclear][0].item()}. "
            "For ones and zeros, use .bool()"
        )
    return from_dense(seen.expand(*seen.shape[:-2], *lengths))


def _intervals(name: str, intervals: Intervals, lengths: tuple[int, int]) -> Mask:
    start, end = (torch.as_tensor(each) for each in intervals)
    if start.dim() != 4 or start.shape != end.shape:
        raise ValueError(
            f"{name} must hold two [B, H, Q, R], got shapes {list(start.shape)} and {list(end.shape)}"
        )
    if start.shape[2] != lengths[0] or ((start < end) & ((start < 0) | (end > lengths[1]))).any():
        raise AssertionError(f"{name} does not fit the lengths {lengths}")
    return key_ranges(start, end)


def _block_mask(name: str, blocks: Any, lengths: tuple[int, int], sizes: list[int | None]) -> Mask:
    if tuple(blocks.seq_lengths) != lengths:
        raise AssertionError(f"{name} was built for the lengths {tuple(blocks.seq_lengths)}, not {lengths}")
    own_sizes = (1, 1, *blocks.kv_num_blocks.shape[:-1])[-2:]
    sizes = [given or 1 if own == 1 else own for given, own in zip(sizes, own_sizes, strict=True)]
    return Mask(read_block_mask(blocks, _function(blocks.mask_mod, sizes)._formula))


def _message(a: Request, b: Request, found: Mismatch) -> str:
    sample, head, row, column = found.first
    q_len, kv_len = a.geometry.shape()[2:]
    rows = range(max(0, row - _ROWS_AROUND), min(q_len, row + _ROWS_AROUND + 1))
    columns = range(max(0, column - _COLUMNS_AROUND), min(kv_len, column + _COLUMNS_AROUND + 1))
    of_a, of_b = (
        cells_of(side, Origin(sample, head, rows.start, columns.start), len(rows), len(columns))
        for side in (a, b)
    )
    seer, hider = "ab" if of_a[row - rows.start, column - columns.start] else "ba"
    pictures = {"a": (of_a, "·■"), "b": (of_b, "·■"), "differ": (of_a ^ of_b, "·X")}
    width, label = len(columns), len(f"row {rows[-1]}")
    lines = [" " * label + "".join(f"  {title:<{width}}" for title in pictures)]
    for at, number in enumerate(rows):
        drawn = (
            "".join(symbols[seen] for seen in cells[at].tolist()) for cells, symbols in pictures.values()
        )
        lines.append(f"{f'row {number}':<{label}}  {'  '.join(drawn)}")
    return (
        f"The masks differ in {found.cells} {'cell' if found.cells == 1 else 'cells'}. The first is "
        f"({row}, {column}) of sample {sample} and head {head}, which {seer} sees and {hider} hides.\n"
        f"Columns {columns[0]} to {columns[-1]}:\n" + "\n".join(line.rstrip() for line in lines)
    )
