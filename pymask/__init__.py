"""Attention masks for PyTorch: describe one once, and get every form that a kernel wants."""

from . import hf, legacy, testing
from ._attention import attention
from ._backend import build_info
from ._functions import causal_mask, padding_mask
from ._mask import Mask
from ._patterns import (
    block_causal,
    causal,
    chunked,
    dilated,
    documents,
    full,
    groups,
    padding,
    prefix,
    sliding_window,
    tree,
    window,
)
from ._varlen import Varlen
from ._version import __version__ as __version__

__all__ = [
    "Mask",
    "Varlen",
    "attention",
    "block_causal",
    "build_info",
    "causal",
    "causal_mask",
    "chunked",
    "dilated",
    "documents",
    "full",
    "groups",
    "hf",
    "legacy",
    "padding",
    "padding_mask",
    "prefix",
    "sliding_window",
    "testing",
    "tree",
    "window",
]

# Pickles record this module, which leaves the private ones free to move.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
