"""Tensor arguments: what each one may be, and the checks that read its values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ._checks import MAX_LENGTH, MAX_OFFSET, describe
from ._tracing import is_capturing, surely

if TYPE_CHECKING:
    from numpy.typing import NDArray

TensorLike: TypeAlias = Union[Tensor, Sequence[Any], "NDArray[Any]"]

INTEGERS = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))


@dataclass(frozen=True)
class Role:
    name: str
    ranks: tuple[int, ...]
    shapes: str
    batched_rank: int  # the rank at which the first dimension is the batch
    must_reach: bool = False
    any_real_dtype: bool = False
    check_values: Callable[[str, Tensor], None] | None = None


class Operand:
    """A tensor held by reference. A `portable` one was not given on any particular device."""

    __slots__ = ("portable", "role", "tensor")

    def __init__(self, role: Role, tensor: Tensor, portable: bool = False) -> None:
        self.role = role
        self.tensor = tensor
        self.portable = portable

    def to(self, device: torch.device) -> "Operand":
        tensor = self.tensor
        if tensor.device == device:
            return self
        if device.type != "cuda" or not tensor.is_cpu or is_compiling():
            return Operand(self.role, tensor.to(device))
        if is_capturing(device):
            raise ValueError(
                f"{self.role.name} must be a CUDA tensor during graph capture, got data on the CPU"
            )
        # Pageable memory is staged before the copy returns, so the GPU need not be waited for.
        return Operand(self.role, tensor.to(device, non_blocking=not tensor.is_pinned()))

    def of_sample(self, sample: int) -> "Operand":
        if self.tensor.dim() != self.role.batched_rank or self.tensor.shape[0] == 1:
            return self
        return Operand(self.role, self.tensor[sample : sample + 1])


def operand(role: Role, value: object) -> Operand:
    if isinstance(value, Tensor):
        tensor, portable = value, False
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"{role.name} must be a dense tensor, got a sparse or nested one")
        if tensor.requires_grad:
            tensor = tensor.detach()
    else:
        tensor, portable = _from_host(role, value), True
    dtype = tensor.dtype
    if dtype not in INTEGERS and not (
        role.any_real_dtype and (dtype is torch.bool or dtype.is_floating_point)
    ):
        accepted = "a bool, integer or floating" if role.any_real_dtype else "an integer"
        raise TypeError(f"{role.name} must have {accepted} dtype, got {dtype}")
    shape = tensor.shape
    if len(shape) not in role.ranks:
        raise ValueError(f"{role.name} must be {role.shapes}, got shape {list(shape)}")
    if surely(tensor.numel() > MAX_LENGTH) and any(surely(size > MAX_LENGTH) for size in shape):
        raise ValueError(f"{role.name} must have no size above {MAX_LENGTH}, got shape {list(shape)}")
    return Operand(role, tensor, portable or (len(shape) == 0 and tensor.is_cpu))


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
        return tensor.long() if surely(tensor.numel() == 0) else tensor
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


def _refuse_any(wrong: Tensor, values: Tensor, requirement: str) -> None:
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        raise ValueError(f"{requirement}, got {values[tuple(index)].item()} at index {index}")


def _check_valid(name: str, valid: Tensor) -> None:
    if valid.dtype is not torch.bool:
        _refuse_any(
            (valid != 0) & (valid != 1),
            valid,
            f"{name} must hold only 0 and 1 (not an additive mask; ids belong in pymask.documents)",
        )


def _check_signed(name: str, values: Tensor) -> None:
    if values.dtype is torch.uint64:
        _refuse_any(values.long() < 0, values, f"{name} must fit int64")


def _check_offset(name: str, offsets: Tensor) -> None:
    _check_signed(name, offsets)
    signed = offsets.long()
    _refuse_any((signed < -MAX_OFFSET) | (signed > MAX_OFFSET), signed, f"{name} must be within ±2**60")


def _check_boundaries(name: str, cu_seqlens: Tensor) -> None:
    boundaries = cu_seqlens.long()
    _refuse_any(boundaries[:1] != 0, cu_seqlens, f"{name} must start at 0")
    _refuse_any(boundaries < boundaries.cummax(0).values, cu_seqlens, f"{name} must be sorted")


def _check_parents(name: str, parents: Tensor) -> None:
    _check_signed(name, parents)
    signed = parents.long()
    nodes = torch.arange(parents.shape[-1], device=parents.device)
    _refuse_any((signed < -1) | (signed >= nodes), parents, f"{name} must each be an earlier node or -1")


def _per_token(name: str, check: Callable[[str, Tensor], None] | None, any_real_dtype: bool = False) -> Role:
    return Role(name, (1, 2), "[N] or [B, N]", 2, True, any_real_dtype, check)


def _per_sample(name: str, check: Callable[[str, Tensor], None]) -> Role:
    return Role(name, (0, 1), "0-dim or [B]", 1, check_values=check)


VALID = _per_token("valid", _check_valid, any_real_dtype=True)
ATTENTION_MASK = _per_token("attention_mask", _check_valid, any_real_dtype=True)
DOCUMENT_IDS = _per_token("ids", None)
GROUP_IDS = _per_token("ids", _check_signed)
POSITION_IDS = _per_token("position_ids", _check_signed)
POSITIONS = _per_token("positions", _check_signed)
LENGTH = _per_sample("length", _check_signed)
LENGTHS = _per_sample("lengths", _check_signed)
Q_OFFSET = _per_sample("q_offset", _check_offset)
KV_OFFSET = _per_sample("kv_offset", _check_offset)
PAST_LEN = _per_sample("past_len", _check_offset)
# In place of POSITIONS: each sample counts its positions from here.
ORIGINS = _per_sample("origins", _check_offset)
CU_SEQLENS = Role("cu_seqlens", (1,), "1-D", -1, check_values=_check_boundaries)
PARENTS = Role("parents", (1, 2), "[N] or [B, N]", 2, check_values=_check_parents)
Q_INDICES = Role("q_indices", (1, 2), "[Q] or [B, Q]", 2, check_values=_check_signed)
