"""All that the public modules, such as `pymask.hf`, use beyond the public interface."""

from ._api.comparison import assert_same_mask
from ._attention.attender import Attender
from ._attention.scoring import Scoring
from ._attention.snapshot import snapshot
from ._backends import opaque, reference
from ._backends.binding import Device, bind
from ._backends.native import all_nonzero
from ._backends.request import Request
from ._core.checks import FLOATS
from ._core.expression import AllOf, all_of, leaves, map_leaves
from ._core.operands import ATTENTION_MASK, POSITIONS, Operand, TensorLike, operand
from ._core.optional import flex_attention
from ._core.pattern import Formula, Pattern
from ._core.tracing import PLAIN, PORTABLE, TRACED, has_values, is_capturing, mode_for, surely
from ._mask import Mask
from ._outputs.block_mask import to_block_mask
from ._outputs.dense import write
from ._outputs.rows import count
from ._outputs.scripts import load_mask_mod
from ._patterns.block_masks import read_block_mask
from ._patterns.documents import CrossDocuments, DocumentIds
from ._patterns.functions.pattern import MaskMod, SplitFunction
from ._patterns.functions.sides import KEY, QUERY, SAMPLE
from ._patterns.padding import Padding, Prefix
from ._patterns.periodic import Chunked
from ._patterns.tables import FromDense
from ._patterns.trees import Tree
from ._patterns.windows import Causal, Full, Window

__all__ = [
    "ATTENTION_MASK",
    "FLOATS",
    "KEY",
    "PLAIN",
    "PORTABLE",
    "POSITIONS",
    "QUERY",
    "SAMPLE",
    "TRACED",
    "AllOf",
    "Attender",
    "Causal",
    "Chunked",
    "CrossDocuments",
    "Device",
    "DocumentIds",
    "Formula",
    "FromDense",
    "Full",
    "Mask",
    "MaskMod",
    "Operand",
    "Padding",
    "Pattern",
    "Prefix",
    "Request",
    "Scoring",
    "SplitFunction",
    "TensorLike",
    "Tree",
    "Window",
    "all_nonzero",
    "all_of",
    "assert_same_mask",
    "bind",
    "count",
    "flex_attention",
    "has_values",
    "is_capturing",
    "leaves",
    "load_mask_mod",
    "map_leaves",
    "mode_for",
    "opaque",
    "operand",
    "read_block_mask",
    "reference",
    "snapshot",
    "surely",
    "to_block_mask",
    "write",
]
