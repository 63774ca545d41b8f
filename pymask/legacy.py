"""The helpers of `transformers.modeling_attn_mask_utils`, quirks included. Change only the import.

Here a `sliding_window` of W keeps W + 1 keys, and any padding value but 1 hides its key.
"""

import dataclasses as _dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

import pymask as _pymask

from ._core import tracing as _tracing

__all__ = [
    "AttentionMaskConverter",
    "_create_4d_causal_attention_mask",
    "_prepare_4d_attention_mask",
    "_prepare_4d_attention_mask_for_sdpa",
    "_prepare_4d_causal_attention_mask",
    "_prepare_4d_causal_attention_mask_for_sdpa",
    "_prepare_4d_causal_attention_mask_with_cache_position",
]

# The originals open empty rows only where SDPA's memory-efficient kernel may run.
_UNMASKING_DEVICES = ("cuda", "xpu")


@_dataclasses.dataclass
class AttentionMaskConverter:
    """Builds additive `[B, 1, Q, K]` masks of 0 and `finfo(dtype).min`.

    Args:
        is_causal: Whether later keys are hidden.
        sliding_window: How many earlier keys a query sees, beside its own. None means all.

    Raises:
        ValueError: `sliding_window` is less than 1.
    """

    is_causal: bool
    sliding_window: int | None = None

    def __post_init__(self) -> None:
        if self.sliding_window is not None and self.sliding_window <= 0:
            raise ValueError(f"sliding_window must be a positive int or None, got {self.sliding_window}")

    def to_causal_4d(
        self,
        batch_size: int,
        query_length: int,
        key_value_length: int,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> Tensor | None:
        """A causal mask without padding.

        Args:
            batch_size, query_length, key_value_length: B, Q and K. The last query is the last key.
            dtype, device: Those of the result.

        Returns:
            The mask, or None for one query without a window.

        Raises:
            ValueError: The converter is not causal.
        """
        if not self.is_causal:
            raise ValueError("to_causal_4d needs a converter with is_causal=True, got is_causal=False")
        if query_length <= 1 and self.sliding_window is None:
            return None
        past = key_value_length - query_length
        return self._make_causal_mask((batch_size, query_length), dtype, device, past, self.sliding_window)

    def to_4d(
        self,
        attention_mask_2d: Tensor,
        query_length: int,
        dtype: torch.dtype,
        key_value_length: int | None = None,
    ) -> Tensor:
        """Padding, and for a causal converter the causal mask too.

        Args:
            attention_mask_2d: `[B, K]`, with 1 for a real token.
            query_length: Q.
            dtype: That of the result.
            key_value_length: K, which a causal converter needs.

        Returns:
            The mask.

        Raises:
            ValueError: The padding is not `[B, K]`, or `key_value_length` is missing.
            NotImplementedError: The converter has a window, and is not causal.
        """
        if not self.is_causal and self.sliding_window is not None:
            raise NotImplementedError("a sliding_window needs is_causal=True. Use pymask.window for encoders")
        if not self.is_causal or (query_length <= 1 and self.sliding_window is None):
            return self._expand_mask(attention_mask_2d, dtype, query_length)
        if key_value_length is None:
            raise ValueError("a causal converter needs key_value_length, got None")
        valid = _kept(attention_mask_2d, dtype)
        if valid.shape[1] == 1:  # the original broadcasts a single column
            valid = valid.expand(-1, key_value_length)
        return _pymask.causal_mask(
            valid.new_empty(valid.shape[0], query_length, 0),
            valid,
            past_len=key_value_length - query_length,
            sliding_window=None if self.sliding_window is None else self.sliding_window + 1,
            dtype=dtype,
        )

    @staticmethod
    def _make_causal_mask(
        input_ids_shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
        past_key_values_length: int = 0,
        sliding_window: int | None = None,
    ) -> Tensor:
        batch, queries = input_ids_shape
        return _pymask.window(left=sliding_window, right=0).to_dense(
            queries, past_key_values_length + queries, dtype=dtype, device=device, batch_size=batch
        )

    @staticmethod
    def _expand_mask(mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> Tensor:
        return _pymask.padding_mask(
            _kept(mask, dtype), mask.shape[-1] if tgt_len is None else tgt_len, dtype=dtype
        )

    @staticmethod
    def _unmask_unattended(expanded_mask: Tensor, min_dtype: float) -> Tensor:
        if expanded_mask.dtype is torch.bool:
            raise ValueError("expanded_mask must be an additive float mask, got a bool one")
        return expanded_mask.masked_fill((expanded_mask == min_dtype).all(-1, keepdim=True), 0)

    @staticmethod
    def _ignore_causal_mask_sdpa(
        attention_mask: Tensor | None,
        inputs_embeds: Tensor,
        past_key_values_length: int,
        sliding_window: int | None = None,
        is_training: bool = False,
    ) -> bool:
        """Whether SDPA's `is_causal` can stand in for the mask."""
        if _is_traced(inputs_embeds) and (attention_mask is not None or not is_training):
            return False
        queries = inputs_embeds.shape[1]
        if sliding_window is not None and past_key_values_length + queries >= sliding_window:
            return False
        if queries != 1 and past_key_values_length != 0:
            return False
        return attention_mask is None or (attention_mask.dim() != 4 and bool((attention_mask == 1).all()))


def _kept(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dim() != 2:
        raise ValueError(f"the padding mask must be [B, K], got shape {list(mask.shape)}")
    # The originals round to `dtype` before they compare.
    return (mask.to(dtype) if mask.is_floating_point() else mask) == 1


def _is_traced(tensor: Tensor) -> bool:
    return not _tracing.has_values(_tracing.mode_for([tensor])) or _tracing.is_capturing(tensor.device)


def _prepare_4d_causal_attention_mask(
    attention_mask: Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> Tensor | None:
    """An additive causal mask.

    Args:
        attention_mask: Padding `[B, K]`, None, or a 4-D mask of ones and zeros, which is only made additive.
        input_shape: `(B, Q)`.
        inputs_embeds: Gives the dtype and the device.
        past_key_values_length: The number of cached keys, `K - Q`.
        sliding_window: How many earlier keys a query sees, beside its own. None means all.

    Returns:
        `[B, 1, Q, K]`, or None for one query without padding or a window.

    Raises:
        ValueError: `attention_mask` has another shape, or `sliding_window` is less than 1.
    """
    converter = AttentionMaskConverter(True, sliding_window)
    queries, dtype = input_shape[-1], inputs_embeds.dtype
    keys = past_key_values_length + queries
    if attention_mask is None or attention_mask.dim() not in (2, 4):
        return converter.to_causal_4d(input_shape[0], queries, keys, dtype, inputs_embeds.device)
    if attention_mask.dim() == 2:
        return converter.to_4d(attention_mask, queries, dtype, keys)
    expected = [input_shape[0], 1, input_shape[1], keys]
    if list(attention_mask.shape) != expected:
        raise ValueError(f"a 4-D attention_mask must be {expected}, got shape {list(attention_mask.shape)}")
    own_dtype = attention_mask.dtype if attention_mask.is_floating_point() else torch.get_default_dtype()
    return torch.zeros_like(attention_mask, dtype=own_dtype).masked_fill(
        attention_mask != 1, torch.finfo(dtype).min
    )


def _prepare_4d_causal_attention_mask_for_sdpa(
    attention_mask: Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> Tensor | None:
    """An additive causal mask for SDPA, whose empty rows are opened on CUDA and XPU.

    Args:
        attention_mask: Padding `[B, K]`, None, or a 4-D mask that is additive already.
        input_shape: `(B, Q)`.
        inputs_embeds: Gives the dtype and the device.
        past_key_values_length: The number of cached keys, `K - Q`.
        sliding_window: How many earlier keys a query sees, beside its own. None means all.

    Returns:
        `[B, 1, Q, K]`, or None where SDPA's `is_causal` will do.

    Raises:
        ValueError: `attention_mask` has another shape, or `sliding_window` is less than 1.
    """
    converter = AttentionMaskConverter(True, sliding_window)
    if converter._ignore_causal_mask_sdpa(
        attention_mask, inputs_embeds, past_key_values_length, sliding_window
    ):
        return None
    queries, dtype = input_shape[-1], inputs_embeds.dtype
    keys = past_key_values_length + queries
    if attention_mask is None:
        return converter.to_causal_4d(input_shape[0], queries, keys, dtype, inputs_embeds.device)
    mask = (
        attention_mask if attention_mask.dim() == 4 else converter.to_4d(attention_mask, queries, dtype, keys)
    )
    if mask.device.type in _UNMASKING_DEVICES and not _is_traced(inputs_embeds):
        return converter._unmask_unattended(mask, torch.finfo(dtype).min)
    return mask


def _prepare_4d_attention_mask(mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> Tensor:
    """An additive padding mask.

    Args:
        mask: `[B, K]`, with 1 for a real token.
        dtype: That of the result.
        tgt_len: The number of rows. It defaults to K.

    Returns:
        `[B, 1, tgt_len, K]`.

    Raises:
        ValueError: `mask` is not 2-D.
    """
    return AttentionMaskConverter._expand_mask(mask, dtype, tgt_len)


def _prepare_4d_attention_mask_for_sdpa(
    mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None
) -> Tensor | None:
    """An additive padding mask for SDPA.

    Args:
        mask: `[B, K]`, with 1 for a real token.
        dtype: That of the result.
        tgt_len: The number of rows. It defaults to K.

    Returns:
        `[B, 1, tgt_len, K]`, or None if nothing is padded and the call is not traced.

    Raises:
        ValueError: `mask` is not 2-D.
    """
    if not _is_traced(mask) and mask.dim() == 2 and (mask == 1).all():
        return None
    return _prepare_4d_attention_mask(mask, dtype, tgt_len)


def _create_4d_causal_attention_mask(
    input_shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    past_key_values_length: int = 0,
    sliding_window: int | None = None,
) -> Tensor | None:
    """An additive causal mask without padding.

    Args:
        input_shape: `(B, Q)`.
        dtype, device: Those of the result.
        past_key_values_length: The number of cached keys, `K - Q`.
        sliding_window: How many earlier keys a query sees, beside its own. None means all.

    Returns:
        `[B, 1, Q, K]`, or None for one query without a window.

    Raises:
        ValueError: `sliding_window` is less than 1.
    """
    keys = past_key_values_length + input_shape[-1]
    return AttentionMaskConverter(True, sliding_window).to_causal_4d(
        input_shape[0], input_shape[-1], keys, dtype, device
    )


def _prepare_4d_causal_attention_mask_with_cache_position(
    attention_mask: Tensor | None,
    sequence_length: int,
    target_length: int,
    dtype: torch.dtype,
    device: torch.device | str,
    min_dtype: float,
    cache_position: Tensor,
    batch_size: int,
) -> Tensor:
    """The additive causal mask of transformers 4.44's models.

    Args:
        attention_mask: Padding of up to K columns, in which only 0 hides a key, or None. A 4-D mask is
            returned as it is.
        batch_size, sequence_length, target_length: B, Q and K.
        dtype, device: Those of the result.
        min_dtype: What a hidden cell holds.
        cache_position: Each query's position, `[Q]`.

    Returns:
        `[B, 1, Q, K]`.

    Raises:
        ValueError: `attention_mask` is longer than `target_length`.
    """
    if attention_mask is not None and attention_mask.dim() == 4:
        return attention_mask
    places = cache_position.reshape(-1).to(device).expand(sequence_length)
    if sequence_length != 1:  # the original never hides the top-left triangle
        places = torch.maximum(places, torch.arange(sequence_length, device=device))
    mask = _pymask.causal()
    if attention_mask is not None:
        if attention_mask.shape[-1] > target_length:
            raise ValueError(
                f"attention_mask must be at most target_length={target_length} long, "
                f"got {attention_mask.shape[-1]}"
            )
        # Negated, so that keys past the end of a short mask stay open.
        mask &= ~_pymask.padding((attention_mask == 0).expand(batch_size, -1))
    return mask.to_dense(
        sequence_length,
        target_length,
        q_indices=places,
        dtype=dtype,
        fill=min_dtype,
        device=device,
        batch_size=batch_size,
    )
