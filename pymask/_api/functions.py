"""One-call masks for modeling code."""

import torch
from torch import Tensor

from .._backends.binding import Offset, bind
from .._core import checks
from .._core.checks import INT64_MAX, MAX_OFFSET, integer
from .._core.expression import AllOf
from .._core.operands import ATTENTION_MASK, Operand, TensorLike, check_offset, is_array, operand, per_sample
from .._core.pattern import Formula
from .._core.tracing import is_jit_tracing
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

    K is `past_len + Q - kv_offset`, and `attention_mask` covers all `past_len + Q` tokens. For a
    static cache pass `kv_len`; `past_len` may then be a tensor.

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

    hidden = checks.hidden_value(fill, checks.mask_dtype(dtype))
    valid = None if attention_mask is None else operand(ATTENTION_MASK, attention_mask)
    if valid is not None:
        formula = AllOf((formula, Padding(valid)))

    past: int | Operand
    if kv_len is not None and is_array(past_len):
        past = operand(_PAST_LEN, past_len)
    elif isinstance(past_len, Tensor) and not is_jit_tracing():
        raise ValueError(f"past_len must be an int unless kv_len is given, got {checks.describe(past_len)}")
    else:
        past = integer("past_len", past_len, 0, MAX_OFFSET)
        if kv_len is None:
            kv_len = _dynamic_cache_length(past + q_len, kv_offset, valid)

    request = bind(formula, q_len, kv_len, past, None, kv_offset, None, None, backend, ("inputs", inputs))
    request.fit_batch(batch, "inputs")
    cells = (batch, 1, q_len, request.geometry.columns.length)
    return write(request, cells, dtype, hidden, checks.flag("unmask_empty_rows", unmask_empty_rows))


def _dynamic_cache_length(tokens: int, kv_offset: int, valid: Operand | None) -> int:
    if valid is not None and valid.tensor.shape[-1] != tokens:
        raise ValueError(
            f"attention_mask must cover past_len + Q = {tokens} tokens, got {valid.tensor.shape[-1]}. "
            "For a static cache, pass kv_len"
        )
    return tokens - integer("kv_offset", kv_offset, 0, tokens)


def padding_mask(
    attention_mask: TensorLike,
    q_len: int = 1,
    *,
    dtype: torch.dtype = torch.bool,
    fill: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """A `[B, 1, q_len, K]` mask that hides padded keys, for encoders and cross-attention.

    >>> padding_mask([[1, 1, 0]], dtype=torch.float16)
    tensor([[[[     0.,      0., -65504.]]]], dtype=torch.float16)
    """
    valid = operand(ATTENTION_MASK, attention_mask)
    hidden = checks.hidden_value(fill, checks.mask_dtype(dtype))
    request = bind(Padding(valid), q_len, valid.tensor.shape[-1], backend=backend)
    return write(request, request.geometry.shape(), dtype, hidden)
