"""Attention masks for PyTorch: describe one once, and get every form that a kernel wants."""

from . import hf, legacy, testing
from ._api.attention import attention
from ._api.functions import causal_mask, padding_mask
from ._backends.extension import build_info
from ._mask import Mask
from ._outputs.varlen import Varlen
from ._patterns.documents import documents, groups
from ._patterns.heads import per_head
from ._patterns.padding import padding, prefix
from ._patterns.periodic import block_causal, chunked, dilated
from ._patterns.trees import tree
from ._patterns.windows import causal, full, sliding_window, window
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
    "per_head",
    "prefix",
    "sliding_window",
    "testing",
    "tree",
    "window",
]

# Pickles record this module, which leaves the private ones free to move. No pickle names Mask, and
# inspect finds its source by its module.
for _name in __all__:
    if callable(globals()[_name]) and _name != "Mask":
        globals()[_name].__module__ = __name__
