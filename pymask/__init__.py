"""Attention masks for PyTorch: describe one once, and get every form that a kernel wants."""

from . import flex, hf, legacy, testing
from ._api.attention import attention
from ._api.functions import causal_mask, padding_mask
from ._backends.extension import build_info
from ._core.warnings import MaskWarning
from ._mask import Mask
from ._outputs.intervals import Intervals
from ._outputs.varlen import Varlen
from ._patterns.documents import documents, groups
from ._patterns.functions.pattern import from_mask_mod
from ._patterns.grids import neighborhood
from ._patterns.heads import per_head
from ._patterns.padding import padding, prefix, query_padding
from ._patterns.periodic import block_causal, chunked, dilated
from ._patterns.tables import from_dense, key_ranges, selected
from ._patterns.trees import tree, tree_positions
from ._patterns.windows import causal, full, sliding_window, window
from ._version import __version__ as __version__

__all__ = [
    "Intervals",
    "Mask",
    "MaskWarning",
    "Varlen",
    "attention",
    "block_causal",
    "build_info",
    "causal",
    "causal_mask",
    "chunked",
    "dilated",
    "documents",
    "flex",
    "from_dense",
    "from_mask_mod",
    "full",
    "groups",
    "hf",
    "key_ranges",
    "legacy",
    "neighborhood",
    "padding",
    "padding_mask",
    "per_head",
    "prefix",
    "query_padding",
    "selected",
    "sliding_window",
    "testing",
    "tree",
    "tree_positions",
    "window",
]

# Pickles record this module, which leaves the private ones free to move. No pickle names Mask, and
# inspect finds its source by its module.
for _name in __all__:
    if callable(globals()[_name]) and _name != "Mask":
        globals()[_name].__module__ = __name__
