"""The outputs from the kernels, which run the lowered program."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import INTEGERS
from .._core.geometry import START, Axis, Geometry, Origin
from .._core.operands import KV_INDICES, Q_INDICES, Operand
from .._core.program import Program, head_choices
from .._core.tracing import EAGER
from . import cpu_allocator, extension, ops
from .request import Request, Shape


class ProgramArgs(NamedTuple):
    """A request as the ops take it, in the order of ops.PROGRAM_SCHEMA."""

    tensors: list[Tensor]
    code: list[int]
    geometry: list[int]  # the origin's sample and head, then each axis's origin, offset and placing
    row_places: Tensor | None
    column_places: Tensor | None


def rank_tree(parents: Tensor) -> Tensor:
    samples = parents.shape[0] if parents.dim() == 2 else 1
    ranks = torch.empty(samples, 1, parents.shape[-1], 3, dtype=torch.int64, device=parents.device)
    ops.tree_ranks(ranks, parents)
    return ranks


def first_indices(ids: Tensor) -> Tensor:
    starts = torch.empty(ids.shape, dtype=torch.int32, device=ids.device)
    ops.first_indices(starts, ids)
    return starts


def run_starts(position_ids: Tensor) -> Tensor:
    """For `[B, N]`, the int32 index at which each token's run of positions that count up by 1 starts."""
    starts = torch.empty(position_ids.shape, dtype=torch.int32, device=position_ids.device)
    ops.run_starts(starts, position_ids)
    return starts


def program_args(request: Request, origin: Origin) -> ProgramArgs:
    rows, columns, program = request.geometry.rows, request.geometry.columns, request.program()
    sample, head, row, column = origin
    return ProgramArgs(
        program.tensors,
        program.code,
        [sample, head, row, rows.offset, rows.placing, column, columns.offset, columns.placing],
        None if rows.places is None else rows.places.tensor,
        None if columns.places is None else columns.places.tensor,
    )


def request_from(args: ProgramArgs, shape: Shape, device: torch.device) -> Request:
    """Undoes `program_args` inside an op."""
    batch, heads, q_len, kv_len = shape
    _, _, _, q_offset, q_placing, _, kv_offset, kv_placing = args.geometry
    rows, columns = Axis(q_len, q_offset, q_placing), Axis(kv_len, kv_offset, kv_placing)
    rows.places = None if args.row_places is None else Operand(Q_INDICES, args.row_places)
    columns.places = None if args.column_places is None else Operand(KV_INDICES, args.column_places)
    geometry = Geometry(batch, heads, rows, columns, device, EAGER, has_kernels=True)
    return Request(Program(args.tensors, args.code), geometry, sys.modules[__name__])


def dense(
    request: Request,
    shape: Shape,
    origin: Origin,
    dtype: torch.dtype,
    hidden: float,
    unmask_empty_rows: bool,
    out: Tensor | None,
) -> Tensor:
    is_new, is_eager = out is None, request.geometry.mode is EAGER
    if out is None and is_eager:
        out = cpu_allocator.empty(shape, dtype, request.geometry.device)
    elif out is None:
        out = torch.empty(*shape, dtype=dtype, device=request.geometry.device)
    elif is_eager:
        torch.autograd.graph.increment_version(out)  # as the op would
    (ops.dense_kernel if is_eager else ops.dense)(
        out, *program_args(request, origin), hidden, unmask_empty_rows, is_new
    )
    return out


def tile_states(request: Request, states: Tensor, origin: Origin, rows: int, columns: int) -> None:
    """Fills `states`. Planes that must be alike are worked out once."""
    lengths, (samples, heads) = request.geometry.shape()[2:], states.shape[:2]
    if not request.geometry.has_values() or samples * heads == 1:
        return tile_part(request, states, origin, *lengths, rows, columns)
    tensors, code, _, *places = program_args(request, origin)
    shapes = [tensor.shape for tensor in (*tensors, *places) if tensor is not None]
    distinct_samples = samples if any(shape[:1] == (samples,) for shape in shapes) else 1
    choices = head_choices(code)
    if any(len(shape) > 2 and shape[1] != 1 for shape in shapes):
        choices = list(range(heads))
    if distinct_samples == samples and len(set(choices)) == heads:
        return tile_part(request, states, origin, *lengths, rows, columns)
    built = {choice: states.new_empty(distinct_samples, 1, *states.shape[2:]) for choice in choices}
    for choice, own in built.items():
        tile_part(request, own, origin._replace(head=choices.index(choice)), *lengths, rows, columns)
    states.copy_(torch.cat([built[choice] for choice in choices], dim=1))


def tile_part(
    request: Request, states: Tensor, origin: Origin, q_len: int, kv_len: int, rows: int, columns: int
) -> None:
    ops.tile_states(states, *program_args(request, origin), q_len, kv_len, rows, columns)


def block_lists(states: Tensor, is_ragged: tuple[bool, bool]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def table(rank: int) -> Tensor:
        return states.new_empty(states.shape[:rank], dtype=torch.int32)

    tables = table(2), table(3), table(2), table(3)
    ops.block_lists(*tables, states, *is_ragged)
    return tables


def row_runs(request: Request, slots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *rows, columns = request.geometry.shape()

    def table(dtype: torch.dtype, *inner: int) -> Tensor:
        return torch.empty(*rows, *inner, dtype=dtype, device=request.geometry.device)

    tables = table(torch.int64), table(torch.int32), table(torch.int32, slots), table(torch.int32, slots)
    ops.row_runs(*tables, *program_args(request, START), columns)
    return tables


# These two read CPU padding, which torch would take longer over than a decode step's mask takes.
def only_zeros_and_ones(valid: Tensor) -> bool:
    """Whether a tensor holds only 0 and 1. It is False also where it cannot tell."""
    return valid.dtype in INTEGERS and extension.kernels.only_zeros_and_ones(valid)


def all_nonzero(valid: Tensor, begin: int, end: int, is_eager: bool) -> bool:
    if is_eager and valid.is_cpu and valid.dim() <= 2 and not extension.import_problem:
        return extension.kernels.all_nonzero(valid, begin, end)
    return bool((valid[..., begin:end] != 0).all())
