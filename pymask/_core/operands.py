"""Tensor arguments: what each one may be, and the checks that read its values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat import assert_on_device
from .checks import INTEGERS, MAX_LENGTH, MAX_OFFSET, describe
from .tracing import has_values, is_capturing, mode_for, statically_known_true


class _Array(Protocol):
    def __array__(self) -> Any: ...


class Requirement(NamedTuple):
    """What a tensor's values must satisfy. Only `enforce` reads them, so a caller can save syncs."""

    wrong: Tensor  # true where they do not
    values: Tensor
    text: str

    def enforce(self) -> None:
        if self.wrong.any():
            index = self.wrong.nonzero()[0].tolist()
            raise ValueError(f"{self.text}, got {self.values[tuple(index)].item()} at index {index}")


TensorLike: TypeAlias = Tensor | Sequence[Any] | _Array
Check: TypeAlias = Callable[[str, Tensor], Iterator[Requirement]]

# The dtypes that a role takes, as its errors name them. Flags hold 0 and 1.
INTS, FLAGS, BOOLS = "an integer", "a bool, integer or floating", "the bool"


@dataclass(frozen=True)
class Role:
    """What a tensor argument may be. At rank 4, its second dimension is the heads."""

    name: str  # the argument's
    ranks: tuple[int, ...]
    shapes: str  # as errors give them
    batched_from: int  # the least rank at which the first dimension is the batch
    check_values: Check | None = None
    must_reach: bool = False  # it is read by position, so it must cover the tokens
    dtypes: str = INTS


class Operand:
    """A tensor held by reference. A `portable` one was not given on any particular device."""

    __slots__ = ("portable", "role", "tensor")

    def __init__(self, role: Role, tensor: Tensor, portable: bool = False) -> None:
        self.role = role
        self.tensor = tensor
        self.portable = portable

    def has_samples(self) -> bool:
        return self.tensor.dim() >= self.role.batched_from

    def to(self, device: torch.device, non_blocking: bool = False) -> "Operand":
        tensor = self.tensor
        if tensor.device == device:
            return self
        if device.type != "cuda" or not tensor.is_cpu or not has_values(mode_for()):
            return Operand(self.role, tensor.to(device, non_blocking=non_blocking))
        if is_capturing(device):
            raise ValueError(
                f"{self.role.name} must be a CUDA tensor during graph capture, got data on the CPU"
            )
        # Pageable memory is staged before the copy returns, so the GPU need not be waited for.
        return Operand(self.role, tensor.to(device, non_blocking=non_blocking or not tensor.is_pinned()))

    def __repr__(self) -> str:
        return f"tensor{list(self.tensor.shape)}"


def operand(role: Role, value: object) -> Operand:
    """Checks an argument's dtype and rank against its role, and wraps it."""
    if type(value) is Operand:
        return value
    if isinstance(value, Tensor):
        tensor, portable = value, False
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"{role.name} must be a dense tensor, got a sparse or nested one")
        if type(tensor).__name__ == "DTensor":
            raise TypeError(f"{role.name} must be a plain tensor, got a DTensor. Pass its full_tensor()")
        if tensor.requires_grad:
            tensor = tensor.detach()
    else:
        tensor, portable = _from_host(role, value), True
    dtype = tensor.dtype
    if role.dtypes == BOOLS:
        if portable and tensor.numel() == 0:
            tensor = tensor.bool()
        elif dtype is not torch.bool:
            raise TypeError(
                f"{role.name} must have the bool dtype, got {dtype}. Convert an additive mask with "
                f"`{role.name} == 0`, and one of ones and zeros with `{role.name} != 0`"
            )
    elif dtype not in INTEGERS and not (
        role.dtypes == FLAGS and (dtype is torch.bool or dtype.is_floating_point)
    ):
        raise TypeError(f"{role.name} must have {role.dtypes} dtype, got {dtype}")
    shape = tensor.shape
    if len(shape) not in role.ranks:
        if not (role.dtypes == FLAGS and role.must_reach and _is_one_row(shape)):
            raise ValueError(f"{role.name} must be {role.shapes}, got shape {list(shape)}")
        tensor = _without_unit_dimensions(role.name, tensor)
    if statically_known_true(tensor.numel() > MAX_LENGTH) and any(
        statically_known_true(size > MAX_LENGTH) for size in shape
    ):
        raise ValueError(f"{role.name} must have no size above {MAX_LENGTH}, got shape {list(shape)}")
    return Operand(role, tensor, portable or (len(shape) == 0 and tensor.is_cpu))


def _is_one_row(shape: torch.Size) -> bool:
    return len(shape) in (3, 4) and shape[1] == 1 and shape[-2] == 1


def _without_unit_dimensions(name: str, valid: Tensor) -> Tensor:
    if valid.dim() == 3:
        return valid[:, 0]
    # Additive masks have this shape, and one that hides nothing would pass for all padding.
    is_readable = valid.is_cpu and has_values(mode_for([valid]))
    if valid.is_floating_point() and not (is_readable and (valid == 1).any()):
        raise ValueError(
            f"{name} may be an additive mask, since it is floating and has the shape {list(valid.shape)}. "
            f"If so, pass `{name} == 0`. If it holds ones and zeros, pass `{name} != 0`"
        )
    return valid[:, 0, 0]


def is_array(value: object) -> bool:
    if isinstance(value, (int, torch.SymInt)):  # dynamo cannot ask a symbolic int for attributes
        return False
    return isinstance(value, (Tensor, list, tuple, range)) or (
        hasattr(value, "__array__") and not hasattr(value, "is_integer") and not hasattr(value, "denominator")
    )


def _from_host(role: Role, value: Any) -> Tensor:
    if not is_array(value):
        raise TypeError(f"{role.name} must be a tensor, a list or a NumPy array, got {describe(value)}")
    if is_dynamo_compiling():
        tensor = torch.as_tensor(value, device="cpu")
        return tensor.long() if statically_known_true(tensor.numel() == 0) else tensor
    try:
        if hasattr(value, "__array__"):
            # torch takes neither negative strides nor a foreign byte order.
            array = value.__array__()
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        if len(value) > MAX_LENGTH:
            raise ValueError(f"the limit is {MAX_LENGTH} entries")
        if len(value) and all(hasattr(row, "tolist") for row in value):  # torch is slow on rows of NumPy
            value = [row.tolist() for row in value]
        tensor = torch.tensor(value, device="cpu")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        kind = ValueError if _holds_numbers(value) else TypeError
        raise kind(
            f"{role.name} must be {role.shapes} of numbers that fit 64 bits, got {describe(value)}: {error}"
        ) from None
    return tensor.long() if tensor.numel() == 0 else tensor


def _holds_numbers(value: object, depth: int = 0) -> bool:
    if isinstance(value, (list, tuple)):
        return depth > 2 or all(_holds_numbers(item, depth + 1) for item in value)
    return isinstance(value, (int, float, range, Tensor))


def require(holds: Tensor, message: str) -> None:
    """Checks a 0-dim bool: by a ValueError on the CPU, and without a sync on a GPU and in traced code."""
    if not (holds.is_cpu and has_values(mode_for([holds]))):
        assert_on_device(holds, message)
    elif not holds:
        raise ValueError(message)


def check_flags(name: str, valid: Tensor) -> Iterator[Requirement]:
    if valid.dtype is not torch.bool:
        yield Requirement(
            (valid != 0) & (valid != 1),
            valid,
            f"{name} must hold only 0 and 1 (not an additive mask; ids belong in pymask.documents)",
        )


def check_signed(name: str, values: Tensor) -> Iterator[Requirement]:
    if values.dtype is torch.uint64:
        yield Requirement(values.long() < 0, values, f"{name} must fit int64")


def check_offset(name: str, offsets: Tensor) -> Iterator[Requirement]:
    yield from check_signed(name, offsets)
    signed = offsets.long()
    yield Requirement((signed < -MAX_OFFSET) | (signed > MAX_OFFSET), signed, f"{name} must be within ±2**60")


def per_token(name: str, check: Check | None = check_signed) -> Role:
    return Role(name, (1, 2), "[N] or [B, N]", 2, check, must_reach=True)


def flags(name: str, by_position: bool = True) -> Role:
    shapes = "[N], [B, N], [B, 1, N] or [B, 1, 1, N]" if by_position else "[N] or [B, N]"
    return Role(name, (1, 2), shapes, 2, check_flags, must_reach=by_position, dtypes=FLAGS)


def per_sample(name: str, check: Check = check_signed) -> Role:
    return Role(name, (0, 1), "0-dim or [B]", 1, check)


ATTENTION_MASK = flags("attention_mask")
POSITIONS = per_token("positions")
Q_OFFSET = per_sample("q_offset", check_offset)
KV_OFFSET = per_sample("kv_offset", check_offset)
Q_INDICES = Role("q_indices", (1, 2), "[Q] or [B, Q]", 2, check_signed)
KV_INDICES = Role("kv_indices", (1, 2), "[K] or [B, K]", 2, check_signed)
