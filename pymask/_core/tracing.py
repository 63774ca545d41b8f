"""Finds out who is watching a call on this thread.

torch.compiler.is_compiling is never asked, since it is true on every thread while one compiles.
"""

from enum import Enum
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._compat import has_dispatch_mode, has_function_mode, has_jit_tracer, has_profiler, has_transform


class Mode(Enum):
    """What is running a call. Errors quote the values."""

    EAGER = "eager code"  # nothing is watching, so torch's dispatcher can be skipped
    DISPATCHED = "a torch mode"  # a mode, a subclass or the profiler must see each op
    TRANSFORMED = "torch.func"
    # From here on, tensors hold no values.
    COMPILED = "torch.compile"
    TRACED = "a tracer"
    ATEN_ONLY = "export, vmap, forward-mode AD, or a traced mask that the kernels cannot take"


# Looking a member up on its class is slow enough to show in a decode step.
EAGER, DISPATCHED, TRANSFORMED, COMPILED, TRACED, ATEN_ONLY = Mode


def mode_for(tensors: list[Tensor] | tuple[Tensor, ...] = ()) -> Mode:
    """Finds what is running a call on these tensors."""
    if is_dynamo_compiling():
        return ATEN_ONLY if _compat.is_exporting() else COMPILED
    if has_jit_tracer():
        return ATEN_ONLY
    if has_dispatch_mode() or has_function_mode() or has_transform() or has_profiler():
        return _intercepted_mode(tensors)
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_neg():
            return _intercepted_mode(tensors)
    return EAGER


def _intercepted_mode(tensors: list[Tensor] | tuple[Tensor, ...]) -> Mode:
    if _compat.is_recording(tensors):
        return ATEN_ONLY if _compat.is_exporting() or _compat.is_rewriting(()) else TRACED
    return ATEN_ONLY if _compat.is_rewriting(tensors) else TRANSFORMED if has_transform() else DISPATCHED


def has_values(mode: Mode) -> bool:
    return mode is EAGER or mode is DISPATCHED or mode is TRANSFORMED


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and has_jit_tracer()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def statically_known_true(condition: object) -> bool:
    """Whether a condition on sizes holds. For symbolic sizes: whether it does without a guard."""
    if not is_dynamo_compiling():
        if condition is True or condition is False:
            return condition
        if isinstance(condition, Tensor):  # torch.jit.trace makes sizes tensors
            return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)  # type: ignore[arg-type]


def sym_min(one: int, other: int) -> int:
    """`min` without a guard. Dynamo's own is one already, and in torch 2.10 it refuses sym_min of ints."""
    return min(one, other) if is_dynamo_compiling() else cast(int, torch.sym_min(one, other))


def sym_max(one: int, other: int) -> int:
    return -sym_min(-one, -other)
