"""Binds a formula to rows, columns and a device, and checks that they fit together."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from . import _backend
from . import _operands as roles
from ._backend import CPU
from ._checks import MAX_OFFSET, describe, integer, length
from ._formula import Formula, map_operands
from ._operands import INTEGERS, Operand, Role, TensorLike, is_array, operand
from ._tracing import PLAIN, PORTABLE, TRACED, WATCHED, Mode, is_capturing, mode_for

Offset: TypeAlias = int | TensorLike
Device: TypeAlias = torch.device | str | int | None

_META = torch.device("meta")


@dataclass(slots=True)
class Request:
    """Row `i` is the query at `q_offset + q_shift[b] + i`, or `q_indices[b, i]`. Columns alike."""

    formula: Formula
    q_len: int
    kv_len: int
    q_offset: int
    kv_offset: int
    q_shift: Operand | None
    kv_shift: Operand | None
    q_indices: Operand | None
    batch: int
    device: torch.device
    mode: Mode
    native: bool

    def operands(self) -> list[Operand]:
        placing = [held for held in (self.q_shift, self.kv_shift, self.q_indices) if held is not None]
        return [*self.formula.operands, *placing]

    def has_int_offsets(self) -> bool:
        return self.q_shift is None and self.kv_shift is None and self.q_indices is None

    def is_eager(self) -> bool:
        return self.mode is PLAIN or self.mode is WATCHED

    def may_read_values(self, allow_sync: bool) -> bool:
        return self.is_eager() and (self.device == CPU or (allow_sync and not is_capturing(self.device)))

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Request":
        q_shift, kv_shift, q_indices = (
            None if held is None else change(held) for held in (self.q_shift, self.kv_shift, self.q_indices)
        )
        formula = map_operands(self.formula, change)
        return replace(self, formula=formula, q_shift=q_shift, kv_shift=kv_shift, q_indices=q_indices)

    def of_sample(self, sample: int) -> "Request":
        return replace(self.with_operands(lambda held: held.of_sample(sample)), batch=1)

    def part(self, rows: range, columns: range) -> "Request":
        q_indices = self.q_indices
        if q_indices is not None:
            q_indices = Operand(q_indices.role, q_indices.tensor[..., rows.start : rows.stop])
        return replace(
            self,
            q_len=len(rows),
            kv_len=len(columns),
            q_offset=self.q_offset + rows.start,
            kv_offset=self.kv_offset + columns.start,
            q_indices=q_indices,
        )


def resolve(
    formula: Formula,
    q_len: object,
    kv_len: object,
    q_offset: object,
    q_indices: object,
    kv_offset: object,
    device: object,
    backend: object,
    beside: tuple[str, Tensor] | None = None,
    trusted: bool = False,
) -> Request:
    """Validates the arguments that every output shares.

    `beside` names a tensor whose device the mask must share. A `trusted` caller has its own rules
    for short tensors and odd values.
    """
    rows = length("q_len", q_len)
    columns = rows if kv_len is None else length("kv_len", kv_len)
    operands = formula.operands
    first_key, kv_shift = split_offset(roles.KV_OFFSET, kv_offset)
    if kv_shift is not None:
        operands += (kv_shift,)
    first_query, q_shift, listed = 0, None, None
    if q_indices is not None:
        if q_offset is not None:
            raise ValueError("give q_offset or q_indices, got both")
        listed = operand(roles.Q_INDICES, q_indices)
        if listed.tensor.shape[-1] != rows:
            raise ValueError(
                f"q_indices must have q_len={rows} entries, got shape {list(listed.tensor.shape)}"
            )
        operands += (listed,)
    elif q_offset is None:
        first_query, q_shift = first_key + columns - rows, kv_shift
    else:
        first_query, q_shift = split_offset(roles.Q_OFFSET, q_offset)
        if q_shift is not None:
            operands += (q_shift,)

    target = _target_device(operands, device, beside)
    tensors = [held.tensor for held in operands]
    mode = mode_for(tensors if beside is None else [*tensors, beside[1]])
    if target == _META and mode is not PORTABLE:
        mode = TRACED
    native = _backend.uses_native(backend, target, mode is PORTABLE)
    batch = _batch(operands)
    request = Request(
        formula, rows, columns, first_query, first_key, q_shift, kv_shift, listed, batch, target, mode, native
    )
    if not trusted:
        _check_reach(request)
        if mode is PLAIN or mode is WATCHED:
            for held in operands:
                check_values(held, native and mode is PLAIN)
    for tensor in tensors:
        if tensor.device != target:
            return request.with_operands(lambda held: held.to(target))
    return request


def split_offset(role: Role, offset: object) -> tuple[int, Operand | None]:
    if isinstance(offset, Operand):
        return 0, offset
    if type(offset) is not int and is_array(offset):
        return 0, operand(role, offset)
    return integer(role.name, offset, -MAX_OFFSET, MAX_OFFSET), None


def check_values(held: Operand, scan_natively: bool = False, always: bool = False) -> None:
    check, tensor = held.role.check_values, held.tensor
    if check is None:
        return
    if tensor.is_cpu:
        is_padding = held.role.any_real_dtype and tensor.dtype in INTEGERS
        if scan_natively and is_padding and _backend.extension.only_zeros_and_ones(tensor):
            return
    elif not always and (os.environ.get("PYMASK_CHECK") != "1" or is_capturing(tensor.device)):
        return
    check(held.role.name, tensor)


def _require_device(operands: tuple[Operand, ...], device: torch.device, owner: str) -> None:
    for held in operands:
        if not held.portable and held.tensor.device != device:
            raise ValueError(
                f"{held.role.name} must be on the device of {owner}, {device}, got {held.tensor.device}"
            )


def _target_device(
    operands: tuple[Operand, ...], device: object, beside: tuple[str, Tensor] | None
) -> torch.device:
    if device is not None:
        target = _concrete_device(device)
        if beside is not None and beside[1].device != target:
            raise ValueError(f"device must be that of {beside[0]}, {beside[1].device}, got {target}")
        return target
    if beside is not None:
        target = beside[1].device
        _require_device(operands, target, beside[0])
        return target
    for held in operands:
        if not held.portable:
            target = held.tensor.device
            _require_device(operands, target, held.role.name)
            return target
    return torch.empty(0).device


def _concrete_device(device: object) -> torch.device:
    if not isinstance(device, torch.device):
        if isinstance(device, bool) or not isinstance(device, (str, int)):
            raise TypeError(f"device must be a torch.device, a string or an index, got {describe(device)}")
        try:
            device = torch.device(device)
        except RuntimeError as error:
            raise ValueError(
                f'device must be one such as "cpu" or "cuda:0", got {device!r}: {error}'
            ) from None
    if device == CPU or (device.type == "cuda" and device.index is not None):
        return device
    # Tensors report "cuda:0" for "cuda", and "cpu" for "cpu:0".
    return torch.empty(0, device=device).device


def _batch(operands: tuple[Operand, ...]) -> int:
    batch, owner = 1, ""
    for held in operands:
        shape = held.tensor.shape
        if len(shape) == held.role.batched_rank and shape[0] != 1:
            if owner and shape[0] != batch:
                raise ValueError(
                    f"{held.role.name} must have a batch of 1, or {batch} like {owner}, got {shape[0]}"
                )
            batch, owner = shape[0], held.role.name
    return batch


def _check_reach(request: Request) -> None:
    if not request.has_int_offsets():
        return
    keys_end, queries_end = request.kv_offset + request.kv_len, request.q_offset + request.q_len
    for held in request.formula.operands:
        if held.role.must_reach:
            tokens = held.tensor.shape[-1]
            # `and` would guard on which end comes first.
            if (tokens < keys_end) & (tokens < queries_end):
                raise ValueError(
                    f"{held.role.name} must cover {min(keys_end, queries_end)} tokens, cached ones included, "
                    f"got {tokens}"
                )


def fit_batch(request: Request, batch: int, owner: str) -> None:
    if request.batch != 1 and request.batch != batch:
        raise ValueError(
            f"the mask's tensors must have a batch of 1, or {batch} like {owner}, got {request.batch}"
        )
