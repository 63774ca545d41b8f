"""What a model's own code says about the keywords that reach its attention function."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from .._compat import constant_when_compiled

# These say nothing that the mask does not.
_REDUNDANT = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "deterministic",
        "is_causal",
        "max_length_k",
        "max_length_q",
        "position_ids",
        "sliding_window",
        "use_cache",
    }
)
# Eager attention serves these without naming them.
_IMPLICITLY_EAGER = frozenset({"output_attentions", "s_aux"})


class _Layer(NamedTuple):
    eager: str  # the name of its eager function, or ""
    eager_reads: frozenset[str]
    passes: frozenset[str]
    supports_sdpa: bool


@constant_when_compiled
def route(layer_type: type, config_name: str, keywords: tuple[str, ...]) -> tuple[str, str]:
    """The name of the eager function that must serve this call, if any, and what nothing can serve."""
    layer = _inspect(layer_type, config_name)
    unusual = [name for name in keywords if name not in _REDUNDANT]
    for_eager = [name for name in unusual if name in _IMPLICITLY_EAGER or name in layer.eager_reads]
    # A keyword that the layer names but eager does not is meant for some special kernel. One that
    # neither names came from the model's caller, and every implementation ignores it.
    unserved = [
        name for name in unusual if name not in for_eager and (name in layer.passes or not layer.eager)
    ]
    if not layer.supports_sdpa:  # it may do more in its attention than its keywords show
        for_eager.append("a model without SDPA support")
    return layer.eager if for_eager else "", ", ".join(unserved if layer.eager else unserved + for_eager)


@functools.cache
def _inspect(layer_type: type, config_name: str) -> _Layer:
    scope = vars(sys.modules[layer_type.__module__])
    classes = [base for base in layer_type.__mro__ if not base.__module__.startswith("torch.")]
    methods = [inspect.unwrap(m) for base in classes for m in vars(base).values() if inspect.isfunction(m)]
    # A modeling file may hold several eager functions.
    eagers = {n for m in methods for n in m.__code__.co_names if "eager_attention" in n and n in scope}
    eager, reads = "", frozenset[str]()
    if len(eagers) == 1:
        (eager,) = eagers
        function = inspect.unwrap(scope[eager])
        reads = frozenset([*inspect.signature(function).parameters, *_strings(function.__code__.co_consts)])
    models = [
        value
        for value in scope.values()
        if isinstance(value, type)
        and issubclass(value, PreTrainedModel)
        and value.__module__ == layer_type.__module__
    ]
    owners = [model for model in models if getattr(model.config_class, "__name__", "") == config_name]
    passes = frozenset(name for method in methods for name in _strings(method.__code__.co_consts))
    return _Layer(eager, reads, passes, all(model._supports_sdpa for model in owners or models))


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    """The keywords of a function's calls are among its constants."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _strings(constant)
