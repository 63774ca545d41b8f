"""All that `pymask.hf`, `pymask.legacy` and `pymask.flex` use beyond the public interface."""

from ._attention.attender import Attender
from ._attention.scoring import Scoring
from ._backends.binding import Device, bind
from ._backends.native import all_nonzero
from ._backends.request import Request
from ._core.checks import FLOATS
from ._core.expression import all_of
from ._core.operands import ATTENTION_MASK, INTEGERS, Operand
from ._core.pattern import Formula
from ._core.tracing import PLAIN, PORTABLE, TRACED, has_values, is_capturing, larger, mode_for, surely
from ._outputs.block_mask import to_block_mask
from ._outputs.dense import write
from ._patterns.padding import Padding
from ._patterns.windows import Causal

__all__ = [
    "ATTENTION_MASK",
    "FLOATS",
    "INTEGERS",
    "PLAIN",
    "PORTABLE",
    "TRACED",
    "Attender",
    "Causal",
    "Device",
    "Formula",
    "Operand",
    "Padding",
    "Request",
    "Scoring",
    "all_nonzero",
    "all_of",
    "bind",
    "has_values",
    "is_capturing",
    "larger",
    "mode_for",
    "surely",
    "to_block_mask",
    "write",
]
