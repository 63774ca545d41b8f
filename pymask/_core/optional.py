"""Modules that annotations name, but that are optional or slow to import."""

import importlib
from typing import TYPE_CHECKING, Any


class _OnDemand:
    """Imports its module when `typing.get_type_hints` asks for a name. Without it, the name is Any."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return getattr(importlib.import_module(self._module), name)
        except ImportError:
            return Any


if TYPE_CHECKING:
    from matplotlib import axes as axes
    from torch.nn.attention import flex_attention as flex_attention
else:
    axes = _OnDemand("matplotlib.axes")
    flex_attention = _OnDemand("torch.nn.attention.flex_attention")
