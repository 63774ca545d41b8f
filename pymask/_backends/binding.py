"""Binds a formula to rows, columns, a device and a backend, and checks that they fit together."""

import os
from typing import NamedTuple, TypeAlias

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
from .._core.pattern import Formula, Pattern, reads_query_positions
from .._core.primitives import Opaque
from .._core.tracing import ATEN_ONLY, EAGER, TRACED, Mode, has_values, is_capturing, mode_for
from .._core.warnings import warn_at_caller
from . import extension, native, opaque, reference
from .request import Backend, Request

Offset: TypeAlias = int | TensorLike
Device: TypeAlias = torch.device | str | int | None

_META = torch.device("meta")
_RAGGED = (
    "query_ids matches the rows to documents, but a pattern of positions takes them for the last tokens of "
    "the whole row. For a ragged batch, q_indices=pymask.ragged_positions(cu_seqlens_q, cu_seqlens_k) was "
    "probably meant. If they are the last tokens, give q_offset"
)


class GeometryArgs(NamedTuple):
    """The arguments that every output starts with, not yet checked. `Mask.to_dense` explains each."""

    q_len: object
    kv_len: object = None
    q_offset: object = None
    q_indices: object = None
    kv_offset: object = 0
    kv_indices: object = None
    device: object = None
    backend: object = "auto"


def bind(
    formula: Formula,
    args: GeometryArgs,
    *,
    beside: tuple[str, Tensor] | None = None,
    batch_size: object = None,
    trusted: bool = False,
    warns: bool = False,
    tile: tuple[int, int] | None = None,
) -> Request:
    """Checks that a formula and its geometry fit together, and picks the device and the backend.

    Args:
        beside: The name and value of an argument whose device the mask must share.
        batch_size: The caller's batch, by default that of `beside`.
        trusted: Whether the caller has its own rules for short tensors and odd values.
        warns: Whether a likely mistake raises a MaskWarning.
        tile: The rows and columns that one element of the output stands for. With it, an output that
            is too large is refused before any value is read or any mask function is split.
    """
    rows, columns = _axes(args)
    operands: list[Operand] = []
    sized: list[Pattern] = []
    heads = _gather((formula,), operands, sized, 1)
    if columns.places is not None:
        operands.append(columns.places)
    if rows.places is not None and rows.places is not columns.places:
        operands.append(rows.places)

    device, must_move = common_device(operands, args.device, beside)
    batch, heads = _common_planes(operands, heads)
    tensors = [] if beside is None else [beside[1]]
    for held in operands:
        tensors.append(held.tensor)
        if held.role.must_reach and not trusted and rows.places is None and columns.places is None:
            _check_reach(held, rows, columns)
    mode, backend = mode_and_backend(args.backend, device, tensors)
    geometry = Geometry(batch, heads, rows, columns, device, mode, has_kernels=backend is native)

    if tile is not None:
        geometry.check_size(tile)
    if not trusted and has_values(mode):
        for held in operands:
            check_values(held, scan_natively=backend is native and mode is EAGER)
            if warns and held.role.must_reach and held.tensor.shape[-1] > columns.length:
                _warn_if_unplaced(held, geometry)
    if sized:
        if beside is not None and batch_size is None:
            batch_size = beside[1].shape[0]
        known_batch = None if batch_size is None else length("batch_size", batch_size)
        _fit(sized, geometry, known_batch)
        # A caller who gave both has said where the mask lies.
        if warns and has_values(mode) and (args.kv_len is None or rows.is_implied):
            for pattern in sized:
                if message := pattern.warning(geometry, known_batch if batch == 1 else batch):
                    warn_at_caller(message)
            is_ragged = rows.length != columns.length and any(pattern.has_query_ids for pattern in sized)
            if is_ragged and rows.is_implied and reads_query_positions(formula):
                warn_at_caller(_RAGGED)
        if tile is not None:  # a pattern may have added samples or heads
            geometry.check_size(tile)
    request = Request(formula, geometry, backend)
    if must_move:
        request = request.with_operands(lambda held: held.to(device))
    return _fall_back_if_opaque(request) if sized and backend is native else request


def mode_and_backend(name: object, device: torch.device, tensors: list[Tensor]) -> tuple[Mode, Backend]:
    """What is running a call on these tensors, and the backend that serves it."""
    mode = mode_for(tensors)
    if mode is not ATEN_ONLY and device == _META:
        mode = TRACED
    return mode, native if extension.uses_native(name, device, mode) else reference


def _common_planes(operands: list[Operand], heads: int) -> tuple[int, int]:
    """The batch and the heads that the operands broadcast to."""
    batch, owner = 1, ""
    for held in operands:
        shape, role = held.tensor.shape, held.role
        if len(shape) >= role.batched_from and shape[0] != 1:
            if owner and shape[0] != batch:
                raise ValueError(
                    f"{role.name} must have a batch of 1, or {batch} like {owner}, got {shape[0]}"
                )
            batch, owner = shape[0], role.name
        if len(shape) == 4:
            heads = _shared_heads(heads, shape[1], role.name)
    return batch, heads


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


def _fall_back_if_opaque(request: Request) -> Request:
    """Takes a native request off the kernels as far as it holds a function that they cannot run."""
    if any(isinstance(test, Opaque) for test in leaves(request.lowered())):
        request.backend = opaque if request.geometry.may_read_values(allow_sync=True) else reference
    return request


def _axes(args: GeometryArgs) -> tuple[Axis, Axis]:
    """The rows and the columns."""
    _, kv_len, q_offset, q_indices, kv_offset, kv_indices, _, _ = args
    q_len = length("q_len", args.q_len)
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
        offset = columns.offset + columns.length - q_len
        return Axis(q_len, offset, columns.placing, columns.places, is_implied=True), columns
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
    return Axis(shape[-1] if count is None else count, 0, LISTED, places, has_empty_slots=role is KV_INDICES)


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


def _check_reach(held: Operand, rows: Axis, columns: Axis) -> None:
    role, tokens = held.role, held.tensor.shape[-1]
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


def check_values(held: Operand, *, scan_natively: bool) -> None:
    """Runs the operand's own check. On a GPU that syncs, so it needs PYMASK_CHECK=1."""
    check, tensor = held.role.check_values, held.tensor
    if check is None:
        return
    if tensor.is_cpu:
        if scan_natively and held.role.dtypes == FLAGS and native.only_zeros_and_ones(tensor):
            return
    elif os.environ.get("PYMASK_CHECK") != "1" or is_capturing(tensor.device):
        return
    for requirement in check(held.role.name, tensor):
        requirement.enforce()


def common_device(
    operands: list[Operand], given: object, beside: tuple[str, Tensor] | None
) -> tuple[torch.device, bool]:
    """The mask's device, and whether an operand must be copied there. Only `given` allows that for any."""
    device, owner = None, ""
    if given is not None:
        device = concrete_device(given)
        if beside is not None and beside[1].device != device:
            raise ValueError(f"device must be that of {beside[0]}, {beside[1].device}, got {device}")
    elif beside is not None:
        owner, device = beside[0], beside[1].device
    for held in operands:
        if device is None and not held.portable:
            owner, device = held.role.name, held.tensor.device
    if device is None:
        device = torch.empty(0).device
    must_move = False
    for held in operands:
        if held.tensor.device != device:
            if owner and not held.portable:
                raise ValueError(
                    f"{held.role.name} must be on the device of {owner}, {device}, got {held.tensor.device}"
                )
            must_move = True
    return device, must_move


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
