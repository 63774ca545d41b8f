"""Every private part of transformers that pymask uses, and every patch that it makes to it or to a model."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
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


_ABSENT = Ellipsis  # it keeps its identity in a copy


def implementation_of(config: Any) -> str:
    return str(config._attn_implementation)


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def is_stateful(model: Any) -> bool:
    return bool(getattr(model, "_is_stateful", False))


def create_masks_for_generate() -> Any:
    return importlib.import_module("transformers.masking_utils").create_masks_for_generate


def captured(function: object, maker: str) -> dict[str, Any]:
    """What a mask function closes over, if `masking_utils`' function of that name made it."""
    if type(function) is not FunctionType or function.__module__ != "transformers.masking_utils":
        return {}
    if not function.__qualname__.startswith(f"{maker}.<locals>."):
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)


class Patches:
    """Attributes and dict entries that were replaced, so that they can be put back."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []  # each owner, name, new value and previous value

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, value, _entries(owner).get(name, _ABSENT)))
        owner.__setitem__(name, value) if isinstance(owner, dict) else setattr(owner, name, value)

    def wrap(self, model: Any, name: str, wrapper: Callable[..., Any], default: Any = None) -> None:
        """Makes a method of one model call `wrapper(method, ...)`, in a way that its copies can hold too."""
        self.set(model, name, self._wrapped(getattr(model, name, default), wrapper))

    def wrap_forward(self, model: Any, wrapper: Callable[..., Any]) -> None:
        """`wrap` for `forward`. Unlike a hook, it also sees the direct calls that PEFT makes."""
        self.wrap(model, "forward", wrapper)
        self.set(model, "_replicate_for_data_parallel", functools.partial(self._replica, model, wrapper))

    def undo(self) -> None:
        while self._made:
            owner, name, value, previous = self._made.pop()
            if _entries(owner).get(name) is not value:  # whatever took its place stays
                continue
            if isinstance(owner, dict):
                owner.pop(name) if previous is _ABSENT else owner.update({name: previous})
            else:
                delattr(owner, name) if previous is _ABSENT else setattr(owner, name, previous)

    def _wrapped(self, method: Any, wrapper: Callable[..., Any]) -> Any:
        return functools.update_wrapper(functools.partial(self._call, wrapper, method), method, updated=())

    def _call(self, wrapper: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Another library may have wrapped this in turn, and so kept it from being undone.
        return wrapper(method, *args, **kwargs) if self._made else method(*args, **kwargs)

    def _replica(self, model: Any, wrapper: Callable[..., Any]) -> Any:
        """DataParallel would otherwise give each replica the `forward` of the first."""
        replica = type(model)._replicate_for_data_parallel(model)
        replica.forward = self._wrapped(MethodType(type(model).forward, replica), wrapper)
        return replica


def _entries(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else vars(owner)


class Upstream:
    """transformers' own mask functions. It raises RuntimeError if their interface has anything unknown."""

    def __init__(self) -> None:
        try:
            transformers = importlib.import_module("transformers")
        except ImportError as error:
            raise ImportError("pymask.hf needs transformers: install it, or pymask's `hf` extra") from error
        try:
            masking = importlib.import_module("transformers.masking_utils")
            modeling = importlib.import_module("transformers.modeling_utils")
            self._masking, self._model = masking, modeling.PreTrainedModel
            self._registries = masking.AttentionMaskInterface, modeling.AttentionInterface
            self.causal_function = masking.causal_mask_function
            self.sdpa_mask = masking.sdpa_mask
            self.eager_mask = masking.eager_mask
            self.flex_attention_mask = masking.flex_attention_mask
            for builder in (self.sdpa_mask, self.eager_mask, self.flex_attention_mask):
                _check_builder(builder)
            for registry in self._registries:
                if not (callable(registry.register) and isinstance(registry._global_mapping, dict)):
                    raise TypeError(f"{registry.__name__} is not a registry")
            self._preprocess = masking._preprocess_mask_arguments
            self._preprocess_names = _parameters(self._preprocess)
            if not any(
                {"config", "attention_mask", "position_ids", cache} <= {*self._preprocess_names}
                for cache in ("cache", "past_key_values")
            ):
                raise TypeError(f"_preprocess_mask_arguments takes {self._preprocess_names}")
            self._setters = {
                name: vars(self._model)[name] for name in ("post_init", "set_attn_implementation")
            }
            self.parameters = _parameters(self.sdpa_mask)
            self.flex_drops_full_padding = self._drops_full_padding(masking)
            self._pad = masking.prepare_padding_mask
            self._pad_options = {"_slice": False} if "_slice" in _parameters(self._pad) else {}
            self._causal_rule = _SkipRule(masking._ignore_causal_mask_sdpa)
            self._bidirectional_rule = None
            if "allow_is_bidirectional_skip" in self.parameters:
                self._bidirectional_rule = _SkipRule(masking._ignore_bidirectional_mask_sdpa)
        except (ImportError, AttributeError, KeyError, TypeError) as error:
            raise RuntimeError(
                f"pymask.hf does not recognise the mask interface of transformers {transformers.__version__} "
                f"({error}), and has changed nothing. Use a version that docs/transformers.md lists"
            ) from error

    def install(self, patches: Patches, builders: Any, attention: Any, watch: Callable[[Any], None]) -> None:
        """Registers pymask. `watch` gets each model whose attention implementation was just set."""
        masks, attentions = (registry._global_mapping for registry in self._registries)
        for name in ("sdpa", "eager", "flex_attention"):
            if masks.get(name) is getattr(self, f"{name}_mask"):  # otherwise it is the program's own
                patches.set(masks, name, getattr(builders, name))
        patches.set(masks, "pymask", builders.lazy)
        patches.set(attentions, "pymask", attention)
        preprocess, names = self._preprocess, self._preprocess_names

        @functools.wraps(preprocess)
        def told(*args: Any, **kwargs: Any) -> Any:
            is_ready, mask, *rest = preprocess(*args, **kwargs)
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            if implementation_of(given["config"]) == "pymask":
                mask = builders.ready(given, mask) if is_ready else builders.expect(given, mask)
            return is_ready, mask, *rest

        patches.set(self._masking, "_preprocess_mask_arguments", told)
        for name, method in self._setters.items():
            patches.set(self._model, name, _followed_by(method, watch))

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


def _followed_by(method: Callable[..., Any], watch: Callable[[Any], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def both(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(model, *args, **kwargs)
        watch(model)
        return result

    return both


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
