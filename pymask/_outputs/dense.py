"""The dense `[B, H, Q, K]` output."""

import torch
from torch import Tensor

from .._backends.request import Request, Shape
from .._compat import has_storage
from .._core import checks
from .._core.geometry import START, Origin


def write(
    request: Request,
    shape: Shape,
    dtype: torch.dtype = torch.bool,
    hidden: float | None = None,
    unmask_empty_rows: bool = False,
    out: Tensor | None = None,
    origin: Origin = START,
) -> Tensor:
    """Builds the cells from `origin` on, from arguments that are already checked."""
    if hidden is None:
        hidden = checks.fill_value(None, dtype)
    if out is None:
        checks.output_size(*shape)
    return request.backend.dense(request, shape, origin, dtype, hidden, unmask_empty_rows, out)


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
    hidden = checks.fill_value(fill, checks.mask_dtype(dtype))
    unmask_empty_rows = checks.flag("unmask_empty_rows", unmask_empty_rows)
    if batch_size is not None:
        batch_size = checks.length("batch_size", batch_size)
        request.fit_batch(batch_size, "batch_size")
    if out is not None:
        _fit_out(request, out, dtype, batch_size)
        batch, heads, rows, columns = out.shape
        return write(request, (batch, heads, rows, columns), dtype, hidden, unmask_empty_rows, out)
    mask = write(request, request.geometry.shape(), dtype, hidden, unmask_empty_rows)
    return mask if batch_size is None else mask.expand(batch_size, -1, -1, -1)


def check_out(out: object) -> None:
    if not isinstance(out, Tensor) or out.layout is not torch.strided or out.is_nested:
        raise TypeError(f"out must be a dense tensor, got {type(out).__name__}")
    checks.mask_dtype(out.dtype, "the dtype of out")
    if out.requires_grad:
        raise ValueError("out must not require grad, got a tensor that does")


def _fit_out(request: Request, out: Tensor, dtype: torch.dtype, batch_size: int | None) -> None:
    shape, (_, heads, rows, columns) = out.shape, request.geometry.shape()
    if len(shape) != 4 or shape[1] != heads or shape[2] != rows or shape[3] != columns:
        raise ValueError(f"out must be [B, {heads}, {rows}, {columns}], got shape {list(shape)}")
    if dtype != out.dtype:
        raise ValueError(f"dtype must be that of out, {out.dtype}, got {dtype}")
    if batch_size is not None and batch_size != shape[0]:
        raise ValueError(f"batch_size must be that of out, {shape[0]}, got {batch_size}")
    request.fit_batch(shape[0], "out")
    if out.numel() == 0:
        return
    if not out.is_contiguous():
        _check_strides(out)
    if not request.geometry.has_values():
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out must be writable here, got a tensor made under torch.inference_mode")
    if has_storage(out):
        begin, end = _addresses(out)
        for held in request.operands():
            if held.tensor.numel() and has_storage(held.tensor):
                first, last = _addresses(held.tensor)
                if first < end and begin < last:
                    raise ValueError(f"out must have its own memory, got one that overlaps {held.role.name}")


def _check_strides(out: Tensor) -> None:
    if out.shape[3] > 1 and out.stride(3) != 1:
        raise ValueError(f"out must have a last stride of 1, got strides {out.stride()}")
    extent = out.shape[3]
    outer = [dim for dim in (2, 1, 0) if out.shape[dim] > 1]
    while outer:  # from the least stride up. Dynamo cannot sort by symbolic keys
        dim = outer[0]
        for other in outer[1:]:
            dim = other if out.stride(other) < out.stride(dim) else dim
        outer.remove(dim)
        if out.stride(dim) < extent:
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
