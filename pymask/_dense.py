"""The dense `[B, 1, Q, K]` output."""

import torch
from torch import Tensor

from . import _checks, _fallback, _ops
from ._lowering import Program
from ._request import Request, fit_batch
from ._tracing import PLAIN


def write(
    request: Request,
    batch: int,
    dtype: torch.dtype,
    hidden: float,
    unmask_empty_rows: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Builds the mask from arguments that are already checked."""
    if out is None:
        _checks.output_size(batch, request.q_len, request.kv_len)
    if not request.native:
        return _fallback.dense(request, batch, dtype, hidden, unmask_empty_rows, out)
    program = Program(request)
    if out is None:
        out = torch.empty(batch, 1, request.q_len, request.kv_len, dtype=dtype, device=request.device)
    elif request.mode is PLAIN:
        torch.autograd.graph.increment_version(out)  # as the op would
    fill = _ops.dense_kernel if request.mode is PLAIN else _ops.dense
    fill(out, program.tensors, program.code, hidden, unmask_empty_rows)
    return out


def to_dense(
    request: Request,
    dtype: torch.dtype | None,
    fill: float | None,
    unmask_empty_rows: bool,
    batch_size: int | None,
    out: Tensor | None,
) -> Tensor:
    if dtype is None:
        dtype = torch.bool if out is None else out.dtype
    hidden = _checks.hidden_value(fill, _checks.mask_dtype(dtype))
    unmask_empty_rows = _checks.flag("unmask_empty_rows", unmask_empty_rows)
    if batch_size is not None:
        batch_size = _checks.length("batch_size", batch_size)
        fit_batch(request, batch_size, "batch_size")
    if out is not None:
        _fit_out(request, out, dtype, batch_size)
        return write(request, out.shape[0], dtype, hidden, unmask_empty_rows, out)
    mask = write(request, request.batch, dtype, hidden, unmask_empty_rows)
    return mask if batch_size is None else mask.expand(batch_size, -1, -1, -1)


def check_out(out: object) -> None:
    if not isinstance(out, Tensor) or out.layout is not torch.strided or out.is_nested:
        raise TypeError(f"out must be a dense tensor, got {type(out).__name__}")
    _checks.mask_dtype(out.dtype, "the dtype of out")
    if out.requires_grad:
        raise ValueError("out must not require grad, got a tensor that does")


def _fit_out(request: Request, out: Tensor, dtype: torch.dtype, batch_size: int | None) -> None:
    shape = out.shape
    if len(shape) != 4 or shape[1] != 1 or shape[2] != request.q_len or shape[3] != request.kv_len:
        raise ValueError(f"out must be [B, 1, {request.q_len}, {request.kv_len}], got shape {list(shape)}")
    if dtype != out.dtype:
        raise ValueError(f"dtype must be that of out, {out.dtype}, got {dtype}")
    if batch_size is not None and batch_size != shape[0]:
        raise ValueError(f"batch_size must be that of out, {shape[0]}, got {batch_size}")
    fit_batch(request, shape[0], "out")
    if out.numel() == 0:
        return
    if not out.is_contiguous():
        _check_strides(out)
    if not request.is_eager():
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out must be writable here, got a tensor made under torch.inference_mode")
    if torch._C._has_storage(out):
        begin, end = _addresses(out)
        for held in request.operands():
            if held.tensor.numel() and torch._C._has_storage(held.tensor):
                first, last = _addresses(held.tensor)
                if first < end and begin < last:
                    raise ValueError(f"out must have its own memory, got one that overlaps {held.role.name}")


def _check_strides(out: Tensor) -> None:
    if out.shape[3] > 1 and out.stride(3) != 1:
        raise ValueError(f"out must have a last stride of 1, got strides {out.stride()}")
    extent = out.shape[3]
    for dim in (0, 2) if out.stride(0) < out.stride(2) else (2, 0):
        if out.shape[dim] > 1 and out.stride(dim) < extent:
            raise ValueError(
                f"out must not overlap itself, got shape {list(out.shape)}, strides {out.stride()}"
            )
        extent += (out.shape[dim] - 1) * out.stride(dim)


def _addresses(tensor: Tensor) -> tuple[int, int]:
    elements = tensor.numel()
    if not tensor.is_contiguous():
        elements = 1 + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()
