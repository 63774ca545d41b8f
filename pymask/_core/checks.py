"""Limits, and checks of scalar arguments."""

import numbers
import operator
import reprlib
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .tracing import has_values, is_jit_tracing, mode_for, statically_known_true

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
MAX_LENGTH = 2**31 - 1
MAX_OFFSET = 2**60
MAX_CELLS = 2**40
MAX_PATTERNS = 64

INTEGERS = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def is_readable_scalar(tensor: Tensor) -> bool:
    """Whether it is a 0-dim integer whose value costs no sync, and would not be frozen into a trace."""
    return tensor.dim() == 0 and tensor.dtype in INTEGERS and tensor.is_cpu and has_values(mode_for([tensor]))


def integer(name: str, value: Any, low: int, high: int, advice: str = "") -> int:
    """A Python, NumPy, symbolic or 0-dim CPU integer from `low` to `high`. Bools and floats are refused."""
    if type(value) is int and not is_dynamo_compiling() and low <= value <= high:
        return value
    if isinstance(value, Tensor) and is_jit_tracing():
        return cast(int, value)
    if isinstance(value, Tensor) and is_readable_scalar(value):
        value = value.item()
    if is_dynamo_compiling() and not isinstance(value, (int, float, Tensor)) and hasattr(value, "ndim"):
        value = value.tolist()  # dynamo sees a NumPy scalar as an array
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    number = cast(int, value) if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    # A guard on a far limit would narrow the range of an exported size.
    too_low = number < low if low >= 0 else statically_known_true(number < low)
    if too_low or statically_known_true(number > high):
        raise ValueError(f"{name} must be from {low} to {high}, got {describe(number)}{advice}")
    return number


def length(name: str, value: Any) -> int:
    return integer(name, value, 0, MAX_LENGTH)


def flag(name: str, value: object) -> bool:
    if isinstance(value, (bool, torch.SymBool)):
        return True if value else False  # noqa: SIM210 (dynamo's `bool` would stay symbolic)
    if getattr(value, "shape", None) == () and str(getattr(value, "dtype", "")) == "bool":
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {describe(value)}")


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {describe(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit a float, got {describe(value)}") from None


def block_sizes(name: str, value: object) -> tuple[int, int]:
    sizes = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sizes) != 2:
        raise ValueError(f"{name} must be an int or a pair, got {describe(value)}")
    return integer(name, sizes[0], 1, MAX_LENGTH), integer(name, sizes[1], 1, MAX_LENGTH)


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def output_size(batch: int, heads: int, rows: int, columns: int) -> None:
    if statically_known_true(batch * heads * rows * columns > MAX_CELLS):
        raise ValueError(
            f"an output may have at most 2**40 elements, got {batch} x {heads} x {rows} x {columns}. "
            "Build a share of the rows with q_offset, or use to_block_mask with large blocks"
        )


def mask_dtype(dtype: object, name: str = "dtype") -> torch.dtype:
    if isinstance(dtype, torch.dtype) and (dtype is torch.bool or dtype in FLOATS):
        return dtype
    raise TypeError(f"{name} must be torch.bool, float16, bfloat16, float32 or float64, got {dtype!r}")


def fill_value(fill: object, dtype: torch.dtype) -> float:
    """What a hidden cell holds."""
    # No float here is a global: under dynamic=True, dynamo would make it an input and compile twice.
    if fill is None:
        return 0.0 if dtype is torch.bool else torch.finfo(dtype).min
    value = real("fill", fill)
    if dtype is torch.bool:
        raise ValueError(f"fill needs a floating dtype, got fill={value} with torch.bool")
    lowest = torch.finfo(dtype).min
    if not (lowest <= value <= -lowest or abs(value) == float("inf")):
        raise ValueError(f"fill must be infinite or from {lowest} to {-lowest} for {dtype}, got {value}")
    return value
