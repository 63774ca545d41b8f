"""Finds the documents of a packed batch in the keywords that FlashAttention would read."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.expression import all_of
from .._core.operands import POSITIONS, Operand
from .._core.pattern import Formula
from .._core.tracing import has_values, is_capturing, mode_for
from .._patterns.documents import CrossDocuments, DocumentIds
from .._patterns.padding import Padding
from .._patterns.periodic import Chunked
from .._patterns.windows import Causal

KEYWORDS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")


class MaskArgs(NamedTuple):
    """What transformers asked for a mask with. A mask that the caller made has none of this."""

    valid: Tensor | None
    past: int | Tensor  # how many tokens are cached
    chunk_size: int | None


class Documents(NamedTuple):
    """The document of each query and of each key, `[1 or B, length]`."""

    of_query: Tensor
    of_key: Tensor
    is_cross: bool = False

    def formula(self) -> Formula:
        return (
            CrossDocuments(self.of_key, query_ids=self.of_query)
            if self.is_cross
            else DocumentIds(self.of_key)
        )

    def dense(self) -> Tensor:
        return self.of_query[:, None, :, None] == self.of_key[:, None, None, :]

    def in_chunks(self, size: int, valid: Tensor | None) -> Formula:
        """Chunked causal attention, whose chunks start afresh at each document's first real token."""
        places = torch.arange(self.of_key.shape[1], device=self.of_key.device)
        is_first = self.of_key != F.pad(self.of_key, (1, 0), value=-1)[:, :-1]
        parts = [Causal(), self.formula()]
        if valid is not None:
            valid = _resized(valid, places.shape[0])
            is_first = is_first | (valid & (valid.long().cumsum(1) == 1))
            parts.append(Padding(valid))
        offsets = places - (places * is_first).cummax(1).values
        return all_of(*parts, Chunked(size).at(Operand(POSITIONS, offsets)))


def find_documents(
    module: torch.nn.Module,
    query: Tensor,
    kv_len: int,
    mask_args: MaskArgs | None,
    is_from_caller: bool,
    keywords: dict[str, Any],
) -> Documents | None:
    """None if nothing is packed. Where values cannot be read, an unpacked row is one document.

    A mask that `is_from_caller` came from the caller, whose position ids may be those of a tree.
    """
    batch, _, q_len, _ = query.shape
    positions, boundaries = keywords.get("position_ids"), keywords.get("cu_seq_lens_q")
    if boundaries is None and (positions is None or is_from_caller or q_len == 1):
        return None
    reads = has_values(mode_for([query])) and not query.is_meta and not is_capturing(query.device)
    valid, past = (None, 0) if mask_args is None else (mask_args.valid, mask_args.past)
    if reads and isinstance(past, Tensor):
        past = int(past)
    if valid is not None:
        valid = _resized(valid.to(query.device), q_len) if valid.shape[0] == batch else None
    is_cached = isinstance(past, int) and past > 0
    # An empty static cache has more keys than there are queries.
    is_self = kv_len == q_len or (kv_len > q_len and is_causal(module, keywords) and not is_from_caller)

    if boundaries is not None:
        boundaries = torch.as_tensor(boundaries, device=query.device).flatten()
        of_keys = keywords.get("cu_seq_lens_k")
        of_keys = boundaries if of_keys is None else torch.as_tensor(of_keys, device=query.device).flatten()
        differ = not torch.equal(boundaries.long(), of_keys.long()) if reads else False
        if differ or (not is_self and not reads):
            if not is_causal(module, keywords):
                return _crossed(module, (batch, q_len, kv_len), boundaries, of_keys, reads)
        elif not is_self and not is_causal(module, keywords):
            return None  # cross-attention, beside the boundaries of self-attention
        if differ or is_cached or not is_self:
            if boundaries.shape[0] > batch + 1 and not is_from_caller:
                raise _misfit(module, "beside a cache that already holds tokens")
            return None
        ids = _by_boundaries(module, boundaries, batch, q_len, valid, reads)
    elif (
        positions is not None and is_self and not is_cached and _is_one_position_each(positions, batch, q_len)
    ):
        if mask_args is None and not _reads_text(module):
            return None
        ids = _by_positions(positions.to(query.device).reshape(-1, q_len), valid)
    else:
        return None
    if isinstance(past, Tensor):
        ids = ids * (past == 0)
    if reads and not (ids != ids[:, :1]).any():
        return None
    # A static cache's later slots join the last document, from which the mask hides them.
    return Documents(ids, torch.cat([ids, ids[:, -1:].expand(-1, kv_len - q_len)], 1))


def is_causal(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """As transformers' SDPA and FlashAttention functions decide it."""
    given = keywords.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _is_one_position_each(positions: object, batch: int, q_len: int) -> bool:
    """Multimodal position ids have a further axis, for time, height and width."""
    if not isinstance(positions, Tensor) or positions.dim() not in (1, 2) or positions.shape[-1] != q_len:
        return False
    return positions.dim() == 1 or positions.shape[0] == 1 or positions.shape[0] == batch


def _by_positions(positions: Tensor, valid: Tensor | None) -> Tensor:
    """As in FlashAttention, a document starts wherever the least position recurs. Padding has no say."""
    if valid is None:
        starts = positions == positions.amin(1, keepdim=True)
        return F.pad(starts[:, 1:].long(), (1, 0)).cumsum(1)
    least = torch.where(valid, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    return ((positions == least) & valid & (valid.long().cumsum(1) > 1)).long().cumsum(1)


def _by_boundaries(
    module: torch.nn.Module, boundaries: Tensor, batch: int, q_len: int, valid: Tensor | None, reads: bool
) -> Tensor:
    """The boundaries run over the flattened batch, with its padding or without."""
    total = boundaries[-1]
    places = torch.arange(batch * q_len, device=boundaries.device)
    fits = total == batch * q_len
    if valid is not None:
        real = valid.flatten().cumsum(0)
        places = torch.where(total == real[-1], (real - 1).clamp(min=0), places)
        fits = fits | (total == real[-1])
    ids = _segments(places, boundaries).view(batch, q_len)
    if not _reads_text(module):  # an image or audio encoder is also handed the text's keywords
        return ids * fits
    if reads and not (fits or (batch == 1 and total < q_len)):
        if boundaries.shape[0] > batch + 1:
            raise _misfit(module, f"that ends at {int(total)}, for {batch} rows of {q_len} tokens")
        return torch.zeros_like(ids)
    return ids


def _crossed(
    module: torch.nn.Module, shape: tuple[int, int, int], of_queries: Tensor, of_keys: Tensor, reads: bool
) -> Documents:
    """Each document's queries see that document's keys."""
    batch, q_len, kv_len = shape
    fits = (of_queries[-1] == batch * q_len) & (of_keys[-1] == batch * kv_len)
    if reads and not fits and _reads_text(module) and of_queries.shape[0] > batch + 1:
        raise _misfit(
            module, f"and cu_seq_lens_k that do not cover {batch} rows of {q_len} and {kv_len} tokens"
        )
    of_query, of_key = (
        _segments(torch.arange(batch * length, device=fits.device), boundaries).view(batch, length) * fits
        for length, boundaries in ((q_len, of_queries), (kv_len, of_keys))
    )
    return Documents(of_query, of_key, is_cross=True)


def _segments(places: Tensor, boundaries: Tensor) -> Tensor:
    return torch.searchsorted(boundaries.long().contiguous(), places, right=True)


def _reads_text(module: torch.nn.Module) -> bool:
    config = getattr(module, "config", None)
    return config is None or hasattr(config, "vocab_size")


def _resized(valid: Tensor, length: int) -> Tensor:
    return F.pad(valid, (0, length - valid.shape[1]))


def _misfit(module: torch.nn.Module, how: str) -> ValueError:
    return ValueError(
        f'attn_implementation="pymask" cannot serve cu_seq_lens_q {how}, in {type(module).__name__}. '
        "Leave it out, or describe the documents with pymask.hf.mask_for"
    )
