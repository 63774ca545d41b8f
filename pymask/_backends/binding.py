"""Binds a formula to rows, columns, a device and a backend, and checks that they fit together."""

import os
from typing import TypeAlias

import torch
from torch import Tensor

from .._core.checks import MAX_OFFSET, describe, integer, length
from .._core.expression import ByHead, leaves
from .._core.geometry import CPU, Axis, Geometry
from .._core.opcodes import LISTED, SHIFTED
from .._core.operands import (
    FLAGS,
    KV_INDICES,
    KV_OFFSET,
    Q_INDICES,
    Q_OFFSET,
    Operand,
    Role,
    TensorLike,
    is_array,
    operand,
)
from .._core.pattern import Formula, Pattern
from .._core.primitives import Opaque
from .._core.tracing import ATEN_ONLY, EAGER, TRACED, has_values, is_capturing, mode_for
from .._core.warnings import warn_at_caller
from . import extension, native, opaque, reference
from .request import Backend, Request

Offset: TypeAlias = int | TensorLike
Device: TypeAlias = torch.device | str | int | None

_META = torch.device("meta")


def bind(
    formula: Formula,
    q_len: object,
    kv_len: object = None,
    q_offset: object = None,
    q_indices: object = None,
    kv_offset: object = 0,
    kv_indices: object = None,
    device: object = None,
    backend: object = "auto",
    beside: tuple[str, Tensor] | None = None,
    trusted: bool = False,
    batch_size: object = None,
    warns: bool = False,
) -> Request:
    """Validates the arguments that every output shares.

    `beside` names a tensor whose device the mask must share. A `trusted` caller has its own rules
    for short tensors and odd values. `batch_size` is the caller's batch, by default that of `beside`.
    With `warns`, a likely mistake raises a MaskWarning.
    """
    rows, columns = _axes(length("q_len", q_len), kv_len, q_offset, q_indices, kv_offset, kv_indices)
    operands: list[Operand] = []
    sized: list[Pattern] = []
    heads = _gather((formula,), operands, sized, 1)
    if columns.places is not None:
        operands.append(columns.places)
    if rows.places is not None and rows.places is not columns.places:
        operands.append(rows.places)

    target, placer = _target_device(operands, device, beside)
    tensors = [] if beside is None else [beside[1]]
    batch, owner, must_move = 1, "", False
    for held in operands:
        tensor, role = held.tensor, held.role
        tensors.append(tensor)
        if tensor.device != target:
            if placer and not held.portable:
                raise ValueError(
                    f"{role.name} must be on the device of {placer}, {target}, got {tensor.device}"
                )
            must_move = True
        shape = tensor.shape
        if len(shape) >= role.batched_from and shape[0] != 1:
            if owner and shape[0] != batch:
                raise ValueError(
                    f"{role.name} must have a batch of 1, or {batch} like {owner}, got {shape[0]}"
                )
            batch, owner = shape[0], role.name
        if len(shape) == 4:
            heads = _shared_heads(heads, shape[1], role.name)
        if role.must_reach and not trusted and rows.places is None and columns.places is None:
            _check_reach(role, shape[-1], rows, columns)

    mode = mode_for(tensors)
    if mode is not ATEN_ONLY and target == _META:
        mode = TRACED
    chosen: Backend = native if extension.uses_native(backend, target, mode) else reference
    request = Request(formula, Geometry(batch, heads, rows, columns, target, mode), chosen)
    if not trusted and has_values(mode):
        for held in operands:
            check_values(held, chosen is native and mode is EAGER)
            if warns and held.role.must_reach and held.tensor.shape[-1] > columns.length:
                _warn_if_unplaced(held, request.geometry)
    if sized:
        if beside is not None and batch_size is None:
            batch_size = beside[1].shape[0]
        known_batch = None if batch_size is None else length("batch_size", batch_size)
        _fit(sized, request.geometry, known_batch)
        # A caller who gave both has said where the mask lies.
        if warns and has_values(mode) and (kv_len is None or rows.is_implied):
            for pattern in sized:
                if warning := pattern.warning(request.geometry, known_batch if batch == 1 else batch):
                    warn_at_caller(warning)
    if must_move:
        request = request.with_operands(lambda held: held.to(target))
    return for_any_function(request) if sized and chosen is native else request


def _fit(patterns: list[Pattern], geometry: Geometry, known_batch: int | None) -> None:
    for pattern in patterns:
        batch, heads = pattern.fit(geometry, known_batch if geometry.batch == 1 else geometry.batch)
        if batch != 1:
            if geometry.batch != 1 and geometry.batch != batch:
                raise ValueError(
                    f"{pattern!r} must have a batch of 1, or {geometry.batch} like the rest of the mask, "
                    f"got {batch}"
                )
            geometry.batch = batch
        geometry.heads = _shared_heads(geometry.heads, heads, "num_heads")


def for_any_function(request: Request) -> Request:
    """Takes a native request off the kernels as far as it holds a function that they cannot run."""
    if any(isinstance(test, Opaque) for test in leaves(request.lowered())):
        request.backend = opaque if request.geometry.may_read_values(allow_sync=True) else reference
    return request


def _axes(
    q_len: int, kv_len: object, q_offset: object, q_indices: object, kv_offset: object, kv_indices: object
) -> tuple[Axis, Axis]:
    if kv_indices is None:
        columns = _counted(KV_OFFSET, q_len if kv_len is None else length("kv_len", kv_len), kv_offset)
    elif is_array(kv_offset) or integer("kv_offset", kv_offset, -MAX_OFFSET, MAX_OFFSET) != 0:
        raise ValueError("give kv_offset or kv_indices, got both")
    elif q_offset is None and q_indices is None:
        raise ValueError("kv_indices needs q_offset or q_indices, since its last key need not be the latest")
    else:
        columns = _listed(
            KV_INDICES, "kv_len", None if kv_len is None else length("kv_len", kv_len), kv_indices
        )
    if q_indices is not None:
        if q_offset is not None:
            raise ValueError("give q_offset or q_indices, got both")
        return _listed(Q_INDICES, "q_len", q_len, q_indices), columns
    if q_offset is None:
        return Axis(
            q_len, columns.offset + columns.length - q_len, columns.placing, columns.places, True
        ), columns
    return _counted(Q_OFFSET, q_len, q_offset), columns


def _counted(role: Role, count: int, offset: object) -> Axis:
    if type(offset) is not int and (isinstance(offset, Operand) or is_array(offset)):
        return Axis(count, 0, SHIFTED, operand(role, offset))
    return Axis(count, integer(role.name, offset, -MAX_OFFSET, MAX_OFFSET))


def _listed(role: Role, count_name: str, count: int | None, indices: object) -> Axis:
    places = operand(role, indices)
    shape = places.tensor.shape
    if count is not None and shape[-1] != count:
        raise ValueError(f"{role.name} must have {count_name}={count} entries, got shape {list(shape)}")
    return Axis(shape[-1] if count is None else count, 0, LISTED, places)


def _gather(parts: tuple[Formula, ...], operands: list[Operand], sized: list[Pattern], heads: int) -> int:
    """Lists the parts' operands and the patterns with sizes of their own. It returns their heads."""
    for part in parts:
        if isinstance(part, Pattern):
            operands += part.operands
            if part.has_sizes:
                sized.append(part)
        else:
            heads = _gather(part.parts, operands, sized, heads)
            if isinstance(part, ByHead):
                heads = _shared_heads(heads, len(part.choices), "per_head")
    return heads


def _shared_heads(heads: int, given: int, name: str) -> int:
    if heads != 1 and given != 1 and given != heads:
        raise ValueError(f"{name} must have 1 head, or {heads} like the rest of the mask, got {given}")
    return heads if given == 1 else given


def _check_reach(role: Role, tokens: int, rows: Axis, columns: Axis) -> None:
    keys_end, queries_end = columns.offset + columns.length, rows.offset + rows.length
    # `and` would guard on which end comes first.
    if (tokens < keys_end) & (tokens < queries_end):
        raise ValueError(
            f"{role.name} must cover {min(keys_end, queries_end)} tokens, cached ones included, got {tokens}"
        )


def _warn_if_unplaced(held: Operand, geometry: Geometry) -> None:
    if not geometry.is_unplaced():
        return
    tokens, q_len, keys = held.tensor.shape[-1], geometry.rows.length, geometry.columns.length
    warn_at_caller(
        f"{held.role.name} covers {tokens} tokens, but there are {keys} keys, so only its first {keys} "
        f"entries are read. If all are keys, kv_len={tokens} was meant. For a cache that has dropped its "
        f"first keys, pass kv_offset={tokens - keys}. If the first entries are meant, "
        f"pass q_offset={keys - q_len}"
    )


def check_values(held: Operand, scan_natively: bool = False, always: bool = False) -> None:
    check, tensor = held.role.check_values, held.tensor
    if check is None:
        return
    if tensor.is_cpu:
        if scan_natively and held.role.dtypes == FLAGS and native.holds_only_flags(tensor):
            return
    elif not always and (os.environ.get("PYMASK_CHECK") != "1" or is_capturing(tensor.device)):
        return
    check(held.role.name, tensor)


def _target_device(
    operands: list[Operand], device: object, beside: tuple[str, Tensor] | None
) -> tuple[torch.device, str]:
    """The device, and the argument that set it, unless that is `device` and tensors are to be copied."""
    if device is not None:
        target = concrete_device(device)
        if beside is not None and beside[1].device != target:
            raise ValueError(f"device must be that of {beside[0]}, {beside[1].device}, got {target}")
        return target, ""
    if beside is not None:
        return beside[1].device, beside[0]
    for held in operands:
        if not held.portable:
            return held.tensor.device, held.role.name
    return torch.empty(0).device, ""


def concrete_device(device: object) -> torch.device:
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
