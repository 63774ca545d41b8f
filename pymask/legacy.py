"""The helpers of `transformers.modeling_attn_mask_utils`, quirks included. Change only the import.

Here a `sliding_window` of W keeps W + 1 keys, and any padding value but 1 hides its key.
"""

import dataclasses as _dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

import pymask as _pymask

from . import _internal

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
    """Builds additive `[B, 1, Q, K]` masks of 0 and `finfo(dtype).min`."""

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
        """A causal mask, or None for one query without a window."""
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
        """Padding, and for a causal converter the causal mask too."""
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
    return not _internal.has_values(_internal.mode_for([tensor])) or _internal.is_capturing(tensor.device)


def _prepare_4d_causal_attention_mask(
    attention_mask: Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> Tensor | None:
    """A causal mask from 2-D padding or none. A 4-D mask of ones and zeros is made additive."""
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
    """The same, but None where `is_causal` will do. A 4-D mask is taken to be additive already."""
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
    """An additive `[B, 1, tgt_len, K]` padding mask."""
    return AttentionMaskConverter._expand_mask(mask, dtype, tgt_len)


def _prepare_4d_attention_mask_for_sdpa(
    mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None
) -> Tensor | None:
    """The same, but None where nothing is padded."""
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
    """A causal mask without padding."""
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
    """The helper of transformers 4.44's models. Only 0 hides a key, and a 4-D mask is returned as it is."""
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
