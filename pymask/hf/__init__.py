"""Serves transformers' masks from pymask. `enable()` is the only line that a program needs."""

from ._registry import disable, enable, enabled, stats

__all__ = ["disable", "enable", "enabled", "stats"]
