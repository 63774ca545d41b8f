"""One-call masks for modeling code."""

import torch
from torch import Tensor

from .._backends.binding import GeometryArgs, Offset, bind
from .._core import checks
from .._core.checks import INT64_MAX, MAX_OFFSET, integer
from .._core.expression import AllOf
from .._core.geometry import Geometry
from .._core.operands import ATTENTION_MASK, Operand, TensorLike, check_offset, is_array, operand, per_sample
from .._core.pattern import Formula
from .._core.tracing import is_jit_tracing
from .._core.warnings import warn_at_caller
from .._outputs.dense import write
from .._patterns.padding import Padding
from .._patterns.windows import Causal, SlidingWindow

_PAST_LEN = per_sample("past_len", check_offset)


def causal_mask(
    inputs: Tensor,
    attention_mask: TensorLike | None = None,
    *,
    past_len: Offset = 0,
    kv_len: int | None = None,
    kv_offset: int = 0,
    sliding_window: int | None = None,
    dtype: torch.dtype = torch.bool,
    fill: float | None = None,
    unmask_empty_rows: bool = False,
    backend: str = "auto",
) -> Tensor:
    """A padded causal `[B, 1, Q, K]` mask for `input_ids` `[B, Q]` or `inputs_embeds` `[B, Q, D]`.

    Args:
        inputs: Gives B, Q and the device. Its values are not read.
        attention_mask: 1 for a real token and 0 for padding, for all `past_len + Q` tokens, those that the
            cache has dropped included. With `kv_len`, it may be as long as the cache.
        past_len: How many tokens came before these. With `kv_len` it may be a 0-dim or `[B]` tensor.
        kv_len: The size of a static cache. Without it, K is `past_len + Q - kv_offset`.
        kv_offset: How many keys the cache has dropped from its front.
        sliding_window: How many keys a query sees, its own included. None means all.
        dtype: bool, where True attends, or a floating type for an additive mask.
        fill: What a hidden cell of an additive mask holds. The default is `finfo(dtype).min`.
        unmask_empty_rows: Whether a row that would see no key sees all of them.
        backend: "auto", "native" or "python".

    Returns:
        A new tensor, whose samples share no storage.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or value is wrong, or `attention_mask` does not cover the tokens.

    Warns:
        MaskWarning: The queries lie past the last of `kv_len` keys.

    >>> causal_mask(torch.zeros(1, 2), [[0, 1, 1]], past_len=1).int()
    tensor([[[[0, 1, 0],
              [0, 1, 1]]]], dtype=torch.int32)
    """
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be a tensor, got {checks.describe(inputs)}")
    shape = inputs.shape
    if len(shape) not in (2, 3):
        raise ValueError(f"inputs must be [B, Q] or [B, Q, D], got shape {list(shape)}")
    batch, q_len = shape[0], shape[1]
    formula: Formula = Causal()
    if sliding_window is not None:
        size = integer("sliding_window", sliding_window, 1, INT64_MAX, ". Use None for no window")
        formula = SlidingWindow(size)

    hidden = checks.fill_value(fill, checks.mask_dtype(dtype))
    valid = None if attention_mask is None else operand(ATTENTION_MASK, attention_mask)
    if valid is not None:
        formula = AllOf((formula, Padding(valid)))

    past: int | Operand
    is_static = kv_len is not None
    if is_static and is_array(past_len):
        past = operand(_PAST_LEN, past_len)
    elif isinstance(past_len, Tensor) and not (is_jit_tracing() or checks.is_readable_scalar(past_len)):
        raise ValueError(f"past_len must be an int unless kv_len is given, got {checks.describe(past_len)}")
    else:
        past = integer("past_len", past_len, 0, MAX_OFFSET)
        if kv_len is None:
            kv_len = _dynamic_cache_length(past, q_len, kv_offset, valid)

    args = GeometryArgs(q_len, kv_len, past, kv_offset=kv_offset, backend=backend)
    request = bind(formula, args, beside=("inputs", inputs))
    request.fit_batch(batch, "inputs")
    if is_static:
        _warn_if_queries_outrun_keys(request.geometry)
    cells = (batch, 1, q_len, request.geometry.columns.length)
    return write(request, cells, dtype, hidden, checks.flag("unmask_empty_rows", unmask_empty_rows))


def _dynamic_cache_length(past: int, q_len: int, kv_offset: int, valid: Operand | None) -> int:
    tokens = past + q_len
    if valid is not None and valid.tensor.shape[-1] != tokens:
        given = valid.tensor.shape[-1]
        if given > tokens:
            advice = f"If {given - q_len} tokens came before these, pass past_len={given - q_len}. "
            if past:
                advice += f"If the cache kept only the last {past} of them, add kv_offset={given - tokens}. "
            advice += f"If only the first {tokens} of a static cache's slots are in use, pass kv_len={given}"
        elif given > q_len:
            advice = (
                "Give the mask of the whole sequence. If the cache and the mask were both cropped to the "
                f"last {given} tokens, pass past_len={given - q_len} and no kv_offset"
            )
        else:
            advice = "Give the mask of the whole sequence, with the cached tokens first"
        raise ValueError(f"attention_mask must cover past_len + Q = {tokens} tokens, got {given}. {advice}")
    return tokens - integer("kv_offset", kv_offset, 0, tokens)


def _warn_if_queries_outrun_keys(geometry: Geometry) -> None:
    rows, columns = geometry.rows, geometry.columns
    if not geometry.has_values() or columns.places is not None or 0 in geometry.shape():
        return
    end = rows.offset + rows.length
    if rows.places is not None:
        if not rows.places.tensor.is_cpu:
            return
        end += int(rows.places.tensor.long().max())
    if end > columns.offset + columns.length:
        warn_at_caller(
            f"the last query is at position {end - 1}, after the last key at "
            f"{columns.offset + columns.length - 1}, so it cannot see itself. For a cache that has dropped "
            f"its first keys, kv_offset={end - columns.length} was probably meant. If those keys are meant, "
            "use Mask.to_dense with q_offset"
        )


def padding_mask(
    attention_mask: TensorLike,
    q_len: int = 1,
    *,
    dtype: torch.dtype = torch.bool,
    fill: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """A `[B, 1, q_len, K]` mask that hides padded keys, for encoders and cross-attention.

    Args:
        attention_mask: `[K]` or `[B, K]`, with 1 for a real token and 0 for padding. It gives the device.
        q_len: The number of rows. The default of 1 broadcasts against any number.
        dtype: bool, where True attends, or a floating type for an additive mask.
        fill: What a hidden cell of an additive mask holds. The default is `finfo(dtype).min`.
        backend: "auto", "native" or "python".

    Returns:
        A new tensor.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or value is wrong, such as an `attention_mask` that is already additive.

    >>> padding_mask([[1, 1, 0]], dtype=torch.float16)
    tensor([[[[     0.,      0., -65504.]]]], dtype=torch.float16)
    """
    valid = operand(ATTENTION_MASK, attention_mask)
    hidden = checks.fill_value(fill, checks.mask_dtype(dtype))
    request = bind(Padding(valid), GeometryArgs(q_len, valid.tensor.shape[-1], backend=backend))
    return write(request, request.geometry.shape(), dtype, hidden)
