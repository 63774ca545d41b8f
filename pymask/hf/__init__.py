"""Serves transformers' masks from pymask. `enable()` is the only line that a program needs."""

from ._attach import attach
from ._calls import Hooks as _Hooks  # noqa: F401
from ._mask_for import mask_for
from ._registry import disable, enable, enabled, stats

__all__ = ["attach", "disable", "enable", "enabled", "mask_for", "stats"]
