"""The `attn_mask` of nn.MultiheadAttention and nn.Transformer."""

from torch import Tensor

from .._backends.request import Request
from .._core import checks
from .dense import write


def to_mha(request: Request, num_heads: int, batch_size: int | None) -> Tensor:
    num_heads = checks.integer("num_heads", num_heads, 1, checks.MAX_LENGTH)
    batch, heads, rows, columns = shape = request.geometry.shape()
    if heads != 1 and heads != num_heads:
        raise ValueError(f"num_heads must be the mask's {heads}, got {num_heads}")
    samples = batch if batch_size is None else checks.length("batch_size", batch_size)
    request.fit_batch(samples, "batch_size")
    varies = batch != 1 or heads != 1
    if varies:
        checks.output_size(samples, num_heads, rows, columns)
    hidden = write(request, shape, unmask_empty_rows=True).logical_not_()
    return (
        hidden.expand(samples, num_heads, rows, columns).flatten(0, 1).contiguous()
        if varies
        else hidden[0, 0]
    )
