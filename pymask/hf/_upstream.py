"""The installed transformers: checks its interface, and asks it when a mask may be skipped."""

import importlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

_SHARED = {"batch_size", "kv_length", "kv_offset", "mask_function", "attention_mask"}
_ROWS = ({"cache_position"}, {"q_length", "q_offset", "device"})
_OPTIONS = {
    "local_size",
    "dtype",
    "allow_is_causal_skip",
    "allow_is_bidirectional_skip",
    "allow_torch_fix",
    "use_vmap",
    "kwargs",
}
_SKIP_ARGUMENTS = {
    "padding_mask",
    "q_length",
    "query_length",
    "kv_length",
    "q_offset",
    "kv_offset",
    "local_attention_size",
}


class Upstream:
    """transformers' own mask functions. It raises RuntimeError if their interface has anything unknown."""

    def __init__(self) -> None:
        try:
            transformers = importlib.import_module("transformers")
        except ImportError as error:
            raise ImportError("pymask.hf needs transformers: install it, or pymask's `hf` extra") from error
        try:
            masking = importlib.import_module("transformers.masking_utils")
            self.mask_registry = masking.AttentionMaskInterface
            self.attention_registry = importlib.import_module(
                "transformers.modeling_utils"
            ).AttentionInterface
            self.causal_function = masking.causal_mask_function
            self.sdpa_mask = masking.sdpa_mask
            self.eager_mask = masking.eager_mask
            self.flex_attention_mask = masking.flex_attention_mask
            for builder in (self.sdpa_mask, self.eager_mask, self.flex_attention_mask):
                _check_builder(builder)
            for registry in (self.mask_registry, self.attention_registry):
                if not (callable(registry.register) and isinstance(registry._global_mapping, dict)):
                    raise TypeError(f"{registry.__name__} is not a registry")
            self.parameters = _parameters(self.sdpa_mask)
            self.flex_drops_full_padding = self._drops_full_padding(masking)
            self._pad = masking.prepare_padding_mask
            self._pad_options = {"_slice": False} if "_slice" in _parameters(self._pad) else {}
            self._causal_rule = _SkipRule(masking._ignore_causal_mask_sdpa)
            self._bidirectional_rule = None
            if "allow_is_bidirectional_skip" in self.parameters:
                self._bidirectional_rule = _SkipRule(masking._ignore_bidirectional_mask_sdpa)
        except (ImportError, AttributeError, TypeError) as error:
            raise RuntimeError(
                f"pymask.hf does not recognise the mask interface of transformers {transformers.__version__} "
                f"({error}), and has changed nothing. Use a version that docs/transformers.md lists"
            ) from error

    def _drops_full_padding(self, masking: Any) -> bool:
        """Whether flex padding of all ones is ignored, which opens the keys past its end."""
        zero = torch.zeros((), dtype=torch.long, device="cpu")
        rows = {"cache_position": zero[None]} if "cache_position" in self.parameters else {"q_length": 1}
        # Building the BlockMask would compile, and its mask_mod is enough.
        real = self.flex_attention_mask
        scope = vars(masking) | {"create_block_mask": lambda mask_mod, **_: mask_mod}
        mask_mod = FunctionType(real.__code__, scope, argdefs=real.__defaults__)(
            batch_size=1,
            kv_length=2,
            mask_function=lambda b, h, q, k: k >= 0,
            attention_mask=torch.ones(1, 1, dtype=torch.bool, device="cpu"),
            **rows,
        )
        return bool(mask_mod(zero, zero, zero, zero + 1))

    def skips(self, causal: bool, bidirectional: bool, attention_mask: Tensor | None, **sizes: Any) -> bool:
        """Whether upstream would return None. The rules differ by version, so its own are asked."""
        padded = self._pad(attention_mask, sizes["kv_length"], sizes["kv_offset"], **self._pad_options)
        sizes = {**sizes, "padding_mask": padded, "query_length": sizes["q_length"]}
        if causal and self._causal_rule.holds(sizes):
            return True
        return (
            bidirectional and self._bidirectional_rule is not None and self._bidirectional_rule.holds(sizes)
        )


class _SkipRule:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters = _parameters(function)
        if not _SKIP_ARGUMENTS.issuperset(self.parameters):
            raise TypeError(f"{function.__name__} takes {self.parameters}")

    def holds(self, arguments: dict[str, Any]) -> bool:
        return bool(self.function(**{name: arguments[name] for name in self.parameters}))


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _check_builder(builder: Callable[..., Any]) -> None:
    names = set(_parameters(builder))
    if not any(names - _OPTIONS == _SHARED | rows for rows in _ROWS):
        raise TypeError(f"{builder.__name__} takes {sorted(names)}")
