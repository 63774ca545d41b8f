"""Finds out who is watching a call, and keeps dynamo able to trace one."""

import sys
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Final, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _functorch
from torch.compiler import is_compiling, is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., object])


class Mode(Enum):
    PLAIN = "nothing is watching, so the dispatcher can be skipped"
    WATCHED = "tensors hold values, but a mode or the profiler must see the op"
    TRACED = "values must not be read"
    PORTABLE = "values must not be read, and only ATen ops will do"


# Looking a member up on its class is slow enough to show in a decode step.
PLAIN: Final = Mode.PLAIN
WATCHED: Final = Mode.WATCHED
TRACED: Final = Mode.TRACED
PORTABLE: Final = Mode.PORTABLE

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_profiling = torch._C._autograd._profiler_enabled


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and torch._C._is_tracing()


def mode_for(tensors: Sequence[Tensor]) -> Mode:
    if is_compiling():
        return PORTABLE if is_exporting() else TRACED
    if torch._C._is_tracing():
        return PORTABLE
    if _dispatch_modes() or _function_modes() or _transforms() or _profiling():
        return _watched_mode(tensors)
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_neg():
            return _watched_mode(tensors)
    return PLAIN


def _watched_mode(tensors: Sequence[Tensor]) -> Mode:
    from torch._subclasses.fake_tensor import is_fake
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    rewriting = (_functorch.TransformType.Vmap, _functorch.TransformType.Functionalize)
    if any(layer.key() in rewriting for layer in _functorch.get_interpreter_stack() or ()):
        return PORTABLE
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    if faking or get_proxy_mode() is not None or any(is_fake(tensor) for tensor in tensors):
        return TRACED
    return WATCHED


def constant_when_compiled(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without its slow import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    # Traced inline, some versions of torch answer True under plain torch.compile too.
    return torch.compiler.is_exporting()


@constant_when_compiled
def teach_dynamo_to_invert() -> None:
    """Before torch 2.14, dynamo traces `~x` on no Python object. This adds it for pymask's alone."""
    builtins = sys.modules.get("torch._dynamo.variables.builtin")
    if builtins is None or hasattr(builtins.BuiltinVariable, "call_invert"):
        return

    def call_invert(self: Any, translator: Any, operand: Any) -> Any:
        is_ours = type(getattr(operand, "value", None)).__module__.partition(".")[0] == "pymask"
        return operand.call_method(translator, "__invert__", [], {}) if is_ours else None

    builtins.BuiltinVariable.call_invert = call_invert
    builtins.BuiltinVariable.call_function_handler_cache.clear()


def surely(condition: object) -> bool:
    """Whether a condition on sizes holds. For symbolic sizes: whether it does without a guard."""
    if not is_dynamo_compiling():
        if condition is True or condition is False:
            return condition
        if isinstance(condition, Tensor):  # torch.jit.trace makes sizes tensors
            return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)  # type: ignore[arg-type]


def smaller(one: int, other: int) -> int:
    """`min` without a guard. Dynamo's own is one already, and in torch 2.10 it refuses sym_min of ints."""
    return min(one, other) if is_dynamo_compiling() else cast(int, torch.sym_min(one, other))


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


# Importing dynamo is slow, so if it is not loaded yet, this waits for a Mask to be built under it.
teach_dynamo_to_invert()
