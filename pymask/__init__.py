"""Attention masks for PyTorch: describe one once, and get every form that a kernel wants."""

from . import flex, hf, legacy, testing
from ._api.attention import attention
from ._api.functions import causal_mask, padding_mask
from ._api.parallel import balance, merge_attention
from ._api.ragged import SharedPrompts, ragged_positions, shared_prompts
from ._backends.extension import build_info
from ._core.warnings import MaskWarning
from ._lazy.tensor import _load_lazy_mask as _load_lazy_mask
from ._mask import Mask
from ._outputs.intervals import Intervals
from ._outputs.ragged import Ragged
from ._outputs.slices import Slices
from ._outputs.varlen import Varlen
from ._patterns.documents import documents, groups
from ._patterns.functions.pattern import _on_planes as _on_planes
from ._patterns.functions.pattern import from_mask_mod
from ._patterns.grids import neighborhood
from ._patterns.heads import per_head
from ._patterns.padding import global_tokens, padding, prefix, query_padding
from ._patterns.periodic import block_causal, chunked, dilated
from ._patterns.tables import from_dense, key_ranges, selected
from ._patterns.trees import tree, tree_positions
from ._patterns.windows import causal, full, sliding_window, window
from ._version import __version__ as __version__

__all__ = [
    "Intervals",
    "Mask",
    "MaskWarning",
    "Ragged",
    "SharedPrompts",
    "Slices",
    "Varlen",
    "attention",
    "balance",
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
    "global_tokens",
    "groups",
    "hf",
    "key_ranges",
    "legacy",
    "merge_attention",
    "neighborhood",
    "padding",
    "padding_mask",
    "per_head",
    "prefix",
    "query_padding",
    "ragged_positions",
    "selected",
    "shared_prompts",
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
