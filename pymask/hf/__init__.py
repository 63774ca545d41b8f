"""Serves transformers' masks from pymask. `enable()` is the only line that a program needs."""

from ._mask_for import mask_for
from ._registry import disable, enable, enabled, stats

__all__ = ["disable", "enable", "enabled", "mask_for", "stats"]
