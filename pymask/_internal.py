"""All that the public modules, such as `pymask.hf`, use beyond the public interface."""

from ._api.comparison import assert_same_mask
from ._attention.attender import Attender
from ._attention.scoring import Scoring
from ._backends.binding import Device, bind
from ._backends.native import all_nonzero
from ._backends.request import Request
from ._core.checks import FLOATS
from ._core.expression import all_of
from ._core.operands import ATTENTION_MASK, Operand
from ._core.optional import flex_attention
from ._core.pattern import Formula
from ._core.tracing import PLAIN, PORTABLE, TRACED, has_values, is_capturing, mode_for
from ._outputs.block_mask import to_block_mask
from ._outputs.dense import write
from ._outputs.scripts import load_mask_mod
from ._patterns.functions.pattern import SplitFunction
from ._patterns.functions.sides import KEY, QUERY, SAMPLE
from ._patterns.padding import Padding
from ._patterns.windows import Causal

__all__ = [
    "ATTENTION_MASK",
    "FLOATS",
    "KEY",
    "PLAIN",
    "PORTABLE",
    "QUERY",
    "SAMPLE",
    "TRACED",
    "Attender",
    "Causal",
    "Device",
    "Formula",
    "Operand",
    "Padding",
    "Request",
    "Scoring",
    "SplitFunction",
    "all_nonzero",
    "all_of",
    "assert_same_mask",
    "bind",
    "flex_attention",
    "has_values",
    "is_capturing",
    "load_mask_mod",
    "mode_for",
    "to_block_mask",
    "write",
]
