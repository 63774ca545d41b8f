"""Metadata for variable-length attention kernels, on any rows and columns."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core import checks
from .._core.checks import MAX_LENGTH
from .._core.operands import require
from .._core.pattern import text
from .._core.tracing import statically_known_true
from .sequences import Ranges, Sequences, before, cut, joined_ranges, ranges_of, under_own_window
from .varlen_terms import VarlenTerms, kernel_bound, label_tokens, real_tokens, varlen_terms

_KERNELS = ("torch", "flash_attn", "flash_attn_4")
# Past this many listed keys for each token, and this many in all, the lists would grow with the cells.
_MAX_KEYS_PER_TOKEN, _FEW_KEYS = 64, 2**20


class _Fields(NamedTuple):
    rows: Tensor | None
    """The queries, as int64 indices into the flattened `[B * Q]`, or None for all of them in order."""
    columns: Tensor | None
    """The same for the `[B * K]` keys. One may be listed twice."""
    cu_seqlens_q: Tensor
    """The int32 boundaries of the sequences among those queries."""
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    window_size: tuple[int, int]
    """`(left, right)` from each bottom right corner, where -1 is unbounded. FlashAttention 4 takes None."""


class Ragged(_Fields):
    """What a varlen kernel needs to attend under a mask. `Mask.to_ragged` makes it."""

    _sizes: tuple[int, int, int] | None = None  # B, Q and K, unless it was made from its fields

    def _check_tokens(self, name: str, batch: int, length: int, axis: int) -> None:
        """With other sizes, the flat indices would pick the tokens of other samples."""
        if self._sizes is not None and (batch != self._sizes[0] or length != self._sizes[axis]):
            raise ValueError(
                f"{name} must be [{self._sizes[0]}, H, {self._sizes[axis]}, D], got {batch} samples of "
                f"{length} tokens. Give to_ragged the lengths and the batch_size of these tensors"
            )

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Lays the inputs out as a varlen kernel takes them.

        Args:
            query, key, value: Each is `[B, H, L, D]`, with the mask's samples and lengths.

        Returns:
            Each as `[tokens, H, D]`.

        Raises:
            TypeError, ValueError: One is no tensor of that shape.
        """
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            _check_rank(name, tensor, "[B, H, L, D]")
            batch = query.shape[0] if tensor.shape[0] == 1 else tensor.shape[0]
            self._check_tokens(name, batch, tensor.shape[2], 1 if name == "query" else 2)

        def tokens(tensor: Tensor, indices: Tensor | None) -> Tensor:
            flat = tensor.expand(query.shape[0], -1, -1, -1).transpose(1, 2).flatten(0, 1)
            return flat.contiguous() if indices is None else flat.index_select(0, indices)

        return tokens(query, self.rows), tokens(key, self.columns), tokens(value, self.columns)

    def scatter(self, output: Tensor, *, like: Tensor) -> Tensor:
        """Turns a varlen kernel's result back.

        Args:
            output: `[tokens, H, D]`.
            like: The query that `gather` was given.

        Returns:
            `[B, H, Q, D]`, with zeros in the rows that were left out.

        Raises:
            TypeError, ValueError: An argument is no tensor of that rank, or `output` has other tokens.
        """
        _check_rank("output", output, "[tokens, H, D]")
        _check_rank("like", like, "[B, H, L, D]")
        batch, _, q_len, _ = like.shape
        self._check_tokens("like", batch, q_len, 1)
        tokens = batch * q_len if self.rows is None else self.rows.shape[0]
        if output.shape[0] != tokens:
            raise ValueError(f"output must have {tokens} tokens, got shape {list(output.shape)}")
        if self.rows is not None:
            output = output.new_zeros(batch * q_len, *output.shape[1:]).index_copy(0, self.rows, output)
        return torch.unflatten(output, 0, (batch, q_len)).transpose(1, 2)

    def kwargs(self, kernel: str) -> dict[str, Any]:
        """The boundaries, maxima and window, in one kernel's names and conventions.

        Args:
            kernel: "torch" for `varlen_attn`, "flash_attn" for versions 2 and 3, or "flash_attn_4".

        Returns:
            A dict of keywords.

        Raises:
            TypeError, ValueError: `kernel` is none of these.
        """
        if not isinstance(kernel, str) or kernel not in _KERNELS:
            kind = ValueError if isinstance(kernel, str) else TypeError
            raise kind(f"kernel must be one of {_KERNELS}, got {checks.describe(kernel)}")
        values, (left, right) = self[2:6], self.window_size
        if kernel == "torch":
            return {
                **dict(zip(("cu_seq_q", "cu_seq_k", "max_q", "max_k"), values, strict=True)),
                "window_size": (left, right),
            }
        unbounded = None if kernel == "flash_attn_4" else -1
        window = unbounded if left < 0 else left, unbounded if right < 0 else right
        return {
            **dict(zip(self._fields[2:6], values, strict=True)),
            "causal": right == 0,
            "window_size": window,
        }


def _check_rank(name: str, tensor: object, shape: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {checks.describe(tensor)}")
    if tensor.dim() != shape.count(",") + 1:
        raise ValueError(f"{name} must be {shape}, got shape {list(tensor.shape)}")


def terms_of(request: Request, batch: int, caller: str) -> VarlenTerms | None:
    """Checks the heads and sizes that every varlen kernel needs, and sorts the mask's tests."""
    _, heads, q_len, kv_len = request.geometry.shape()
    if heads != 1:
        raise ValueError(
            f"{caller} needs one mask for all heads, got {heads} heads. Use to_block_mask or pymask.attention"
        )
    for length in (q_len, kv_len):
        if statically_known_true(batch * length > MAX_LENGTH):
            raise ValueError(f"int32 boundaries allow at most {MAX_LENGTH} tokens, got {batch} x {length}")
    return varlen_terms(request.lowered())


def to_ragged(
    request: Request, batch: int, max_sequences: int | None = None, max_seqlen: int | None = None
) -> Ragged:
    ragged = _unchecked(request, batch, max_sequences, max_seqlen)
    ragged._sizes = batch, request.geometry.rows.length, request.geometry.columns.length
    return ragged


def _unchecked(request: Request, batch: int, max_sequences: int | None, max_seqlen: int | None) -> Ragged:
    terms = terms_of(request, batch, "to_ragged")
    if terms is None:
        raise ValueError(
            "to_ragged needs an & of padding, query_padding, documents, chunks, causal and windows, or "
            f"shared_prompts; got {text(request.formula)}. Use to_slices, to_block_mask or pymask.attention"
        )
    if max_sequences is not None:
        return fixed_size(request, terms, batch, max_sequences, max_seqlen)[0]
    if max_seqlen is not None:
        raise TypeError("to_ragged takes max_seqlen only with max_sequences")
    geometry = request.geometry
    if not geometry.may_read_values(allow_sync=True):
        raise RuntimeError(
            "to_ragged reads tensor values, so it cannot be traced or captured. Give max_sequences, or call "
            "it outside"
        )
    tokens = batch * geometry.rows.length, batch * geometry.columns.length
    if 0 in tokens:
        return nothing(geometry.device, terms.window_size())
    ranges = ranges_of(request, terms, *real_tokens(terms, geometry, batch))
    window, sequences = terms.window_size(), under_own_window(ranges, terms)
    sizes = read_sizes(ranges, sequences, tokens[1])
    if sizes.is_wrong:
        window, sequences = _under_another_window(ranges, terms)
        sizes = read_sizes(ranges, sequences, tokens[1])
    if sizes.keys > _FEW_KEYS + _MAX_KEYS_PER_TOKEN * (tokens[0] + len(ranges.columns)):
        raise ValueError(
            f"to_ragged would list {sizes.keys} keys for {sizes.rows} rows, since too few rows follow each "
            "other. If padding rows see keys, add query_padding. Otherwise use to_slices or to_block_mask"
        )
    cu_seqlens_q, cu_seqlens_k = (each[: sizes.sequences + 1] for each in sequences[:2])
    columns = None
    if not sizes.keys_in_order:
        columns = ranges.columns[
            joined_ranges(sequences.first_keys[: sizes.sequences], cu_seqlens_k.diff(), sizes.keys)
        ]
    cu_seqlens_q = cu_seqlens_q.int()
    return Ragged(
        None if sizes.rows == tokens[0] and sizes.rows_ascend else ranges.rows[: sizes.rows],
        columns,
        cu_seqlens_q,
        cu_seqlens_q if sizes.sides_agree else cu_seqlens_k.int(),
        sizes.max_seqlen_q,
        sizes.max_seqlen_k,
        window,
    )


def nothing(device: torch.device, window: tuple[int, int]) -> Ragged:
    none, boundaries = (
        torch.empty(0, dtype=torch.int64, device=device),
        torch.zeros(1, dtype=torch.int32, device=device),
    )
    return Ragged(none, none, boundaries, boundaries, 0, 0, window)


def _under_another_window(ranges: Ranges, terms: VarlenTerms) -> tuple[tuple[int, int], Sequences]:
    """Two cuts that are always exact, of which the one that lists fewer keys is taken.

    In the first, a row's last key is its diagonal. In the second, a sequence's rows all see the same keys.
    """
    low, high = ranges.low, ranges.high
    left = -1 if terms.left is None or terms.right is None else kernel_bound(terms.left + terms.right)
    slides = (high == before(high) + 1) & ((low == before(low)) | (high - low == left + 1))
    causal = cut(ranges, (left, 0), high, slides)
    full = cut(ranges, (-1, -1), high, (high == before(high)) & (low == before(low)))
    # Keys that share a position can overfill a window.
    prefers_causal = ~causal.is_wrong.any() & (causal.cu_seqlens_k[-1] < full.cu_seqlens_k[-1])
    return ((left, 0), causal) if prefers_causal else ((-1, -1), full)


class Sizes(NamedTuple):
    rows: int
    keys: int
    sequences: int
    max_seqlen_q: int
    max_seqlen_k: int
    is_wrong: int
    rows_ascend: int
    keys_in_order: int  # all of them, each once
    sides_agree: int
    has_fault: int  # of those that the caller gave


def read_sizes(ranges: Ranges, sequences: Sequences, kv_tokens: int, *faults: Tensor) -> Sizes:
    """The one sync."""
    of_rows, of_keys, first_keys, count, is_wrong = sequences
    places = torch.arange(len(ranges.columns), device=count.device)
    are_adjacent = (first_keys == of_keys[:-1]) | (of_rows.diff() == 0)
    found = [
        *(of_rows[-1], of_keys[-1], count, of_rows.diff().max(), of_keys.diff().max(), is_wrong.any()),
        ((ranges.rows > before(ranges.rows)) | ~ranges.has_keys).all(),
        (of_keys[-1] == kv_tokens) & are_adjacent.all() & (ranges.columns == places).all(),
        (of_rows == of_keys).all(),
        torch.stack([count < 0, *(fault.any() for fault in faults)]).any(),
    ]
    return Sizes(*torch.stack(found).tolist())


def fixed_size(
    request: Request, terms: VarlenTerms, batch: int, max_sequences: int, max_seqlen: int | None
) -> tuple[Ragged, Tensor]:
    """Packed self-attention, without a sync. It also gives the `[B, L]` tokens that are in a document."""
    geometry = request.geometry
    rows, columns, device = geometry.rows, geometry.columns, geometry.device
    is_square = geometry.has_int_offsets() and rows.length == columns.length and rows.offset == columns.offset
    if not is_square or terms.shared is not None:
        raise ValueError(
            "max_sequences serves packed self-attention, whose rows and columns are the same tokens and "
            "whose documents share no key. Leave it out"
        )
    length, longest = rows.length, rows.length if max_seqlen is None else max_seqlen
    has_row, has_key = real_tokens(terms, geometry, batch)
    of_rows, of_keys = label_tokens(request, terms.documents, batch).split([length, length], 1)
    is_real = has_key & (of_keys >= 0)
    labels, places = torch.where(is_real, of_keys, -1), torch.arange(length, device=device)
    is_first = labels != F.pad(labels, (1, 0), value=-2)[:, :-1]
    # How far each token is from the start of its run.
    behind = places - (places * is_first).cummax(1).values
    is_exact = has_row & (of_rows == of_keys) & (request.backend.first_indices(labels) == places - behind)
    require(
        (is_exact | ~is_real).all(),
        "max_sequences needs contiguous documents, without a hole in their padding, whose tokens are all "
        "queries too. Leave it out",
    )
    if max_seqlen is not None:
        require(((behind < longest) | ~is_real).all(), "max_seqlen must be at least the longest document")
        is_first = behind % longest == 0
    numbers = is_first.flatten().cumsum(0)
    require(is_first.sum() <= max_sequences, "max_sequences must count every document and run of padding")
    boundaries = torch.searchsorted(
        numbers, torch.arange(1, max_sequences + 2, device=device), out_int32=True
    )
    return Ragged(None, None, boundaries, boundaries, longest, longest, terms.window_size()), is_real
