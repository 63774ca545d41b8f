"""Which of torch's operations a function is, and whether it may write. Names alone prove neither."""

import functools
from collections.abc import Callable
from types import MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import constant_when_compiled, schemas_of

UNKNOWN = "unknown "  # it starts the name of whatever is not torch's own function of that name

# These ask what kind of tensor something is, or make a new one of that kind.
READS_NO_VALUE = frozenset(
    {"get", "dim", "size", "numel", "ndimension", "is_floating_point"}
    | {"new_ones", "new_zeros", "new_full", "new_tensor", "ones_like", "zeros_like", "full_like"}
)


def _is_torchs(func: Callable[..., Any], name: str) -> bool:
    if name == "__get__":  # reading an attribute
        return isinstance(func, MethodWrapperType)
    return any(func is getattr(owner, name, None) for owner in (Tensor, torch)) or func in (F.one_hot, F.pad)


@constant_when_compiled
def name_of(func: Callable[..., Any]) -> str:
    """The name of a function of `torch` or a method of Tensor, without its double underscores."""
    return _name_of(func)


@constant_when_compiled
def is_cond(func: Callable[..., Any]) -> bool:
    """Whether it is the operator that `torch.cond` calls."""
    return func is getattr(torch.ops.higher_order, "cond", None)


@constant_when_compiled
def may_write(func: Callable[..., Any]) -> bool:
    """Whether it may change a tensor in place, when it is given no `out`."""
    return _may_write(func)


# Dynamo would look through a cache on the two above.
@functools.lru_cache(maxsize=1024)
def _name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", "")
    if not _is_torchs(func, name):
        return UNKNOWN + name
    return name[2:-2] if name.startswith("__") else name


@functools.lru_cache(maxsize=1024)
def _may_write(func: Callable[..., Any]) -> bool:
    name: str = getattr(func, "__name__", "")
    if not _is_torchs(func, name):
        schemas = schemas_of(func)
    elif name.startswith("__"):
        is_augmented = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
        return is_augmented or name in ("__setitem__", "__setstate__")
    elif name.endswith("_"):
        return True
    else:  # a few write without that mark, such as native_batch_norm
        schemas = schemas_of(getattr(torch.ops.aten, name, None)) or []
    return schemas is None or any(
        argument.alias_info is not None and argument.alias_info.is_write and not argument.is_out
        for schema in schemas
        for argument in schema.arguments
        if "Tensor" in str(argument.type)
    )
