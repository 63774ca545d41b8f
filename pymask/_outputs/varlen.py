"""Metadata for variable-length self-attention, with one list of tokens for both sides."""

from typing import NamedTuple, cast

from torch import Tensor

from .._backends.binding import Device, GeometryArgs, bind
from .._backends.request import Request
from .._core import checks
from .._core.expression import leaves
from .._core.operands import Requirement
from .._core.pattern import Formula, text
from .._core.warnings import warn_at_caller
from .ragged import nothing, read_sizes, terms_of
from .sequences import before, ranges_of, under_own_window
from .varlen_terms import real_tokens


class Varlen(NamedTuple):
    """What FlashAttention's and torch's varlen kernels need."""

    indices: Tensor
    """The real tokens, as int64 indices into the flattened `[B * L]`."""
    cu_seqlens: Tensor
    """The int32 boundaries of the sequences among those tokens."""
    max_seqlen: int
    window_size: tuple[int, int]
    """`(left, right)`, where -1 is unbounded. Causal is `(-1, 0)`. FlashAttention 4 takes None for -1."""


def to_varlen(formula: Formula, seq_len: int, batch_size: int | None, device: Device) -> Varlen:
    args = GeometryArgs(checks.length("seq_len", seq_len), device=device)
    request = bind(formula, args, batch_size=batch_size)
    if not request.geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_varlen reads tensor values, so it cannot be traced or captured. Call it outside"
        )
    requirements = [
        requirement
        for held in request.operands()
        if held.role.check_values is not None and not held.tensor.is_cpu  # `bind` has checked the others
        for requirement in held.role.check_values(held.role.name, held.tensor)
    ]
    batch = request.geometry.batch if batch_size is None else checks.length("batch_size", batch_size)
    request.fit_batch(batch, "batch_size")
    varlen = _varlen_of(request, batch, requirements)
    _warn_of_mistakes(request, None if batch == 1 and batch_size is None else batch)
    return varlen


def _warn_of_mistakes(request: Request, batch: int | None) -> None:
    """Warns as `bind` would, whose advice names arguments that to_varlen does not have."""
    seq_len = request.geometry.rows.length
    for held in request.operands():
        if held.role.must_reach and (tokens := held.tensor.shape[-1]) > seq_len:
            warn_at_caller(
                f"{held.role.name} covers {tokens} tokens, so to_varlen({tokens}) was probably meant. "
                f"If only the first {seq_len} are meant, slice the tensor"
            )
    for pattern in leaves(request.formula):
        if warning := pattern.warning(request.geometry, batch):
            warn_at_caller(warning)


def _varlen_of(request: Request, batch: int, requirements: list[Requirement]) -> Varlen:
    """The sequences in which padding is no query either. Its one sync settles `requirements` too."""
    geometry, terms = request.geometry, terms_of(request, batch, "to_varlen")
    if terms is None or not terms.has_one_list_of_tokens():
        raise ValueError(
            "to_varlen needs an & of padding, documents, chunks, causal and windows, without sinks, .at or "
            f"query_ids; got {text(request.formula)}. Use to_ragged, to_block_mask or pymask.attention"
        )
    seq_len, window = geometry.rows.length, terms.window_size()
    if batch * seq_len == 0:
        none, _, boundaries, *_ = nothing(geometry.device, window)
        return Varlen(cast(Tensor, none), boundaries, 0, window)
    has_row, has_key = real_tokens(terms, geometry, batch)
    ranges = ranges_of(request, terms, has_key, has_key)
    sequences = under_own_window(ranges, terms)
    faults = {
        _HIDDEN_QUERY: ranges.has_keys & ~has_row.flatten()[ranges.rows],
        _RECURRING: ranges.has_keys & (ranges.rows < before(ranges.rows)),
        # A varlen window counts real tokens, so across a hole it reaches further than the mask's.
        _WINDOW_ACROSS_HOLE: sequences.is_wrong,
    }
    wrong = *(requirement.wrong for requirement in requirements), *faults.values()
    sizes = read_sizes(ranges, sequences, batch * seq_len, *wrong)
    if sizes.has_fault:
        for requirement in requirements:
            requirement.enforce()
        message, rows = next((message, rows) for message, rows in faults.items() if rows.any())
        sample, position = divmod(int(ranges.rows[rows][0]), seq_len)
        raise ValueError(message.format(sample=sample, position=position))
    boundaries = sequences.cu_seqlens_q[: sizes.sequences + 1].int()
    return Varlen(ranges.rows[: sizes.rows], boundaries, sizes.max_seqlen_q, window)


_HIDDEN_QUERY = (
    "to_varlen needs query_padding to hide only tokens that padding hides as keys too, "
    "got another at position {position} of sample {sample}"
)
_RECURRING = (
    "to_varlen needs contiguous documents, got ids that recur in sample {sample}, "
    "such as those around position {position}"
)
_WINDOW_ACROSS_HOLE = (
    "to_varlen cannot keep a window across a padding hole, got one near position {position} of "
    "sample {sample}. Use to_block_mask or pymask.attention"
)
