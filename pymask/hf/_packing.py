"""Finds the documents of a packed batch, in the arguments that FlashAttention would read."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import assert_on_device
from .._core.pattern import Formula
from .._core.tracing import has_values, is_capturing, mode_for
from .._patterns.documents import CrossDocuments


class Packing(NamedTuple):
    """Those arguments of one call, as it gave them."""

    position_ids: Any = None
    cu_seq_lens_q: Any = None
    cu_seq_lens_k: Any = None

    @staticmethod
    def among(arguments: dict[str, Any]) -> "Packing":
        return Packing(*[arguments.get(name) for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")])

    def boundaries(self, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """Those of the queries and of the keys, unless there is at most one document."""
        if self.cu_seq_lens_q is None:
            return None
        of_keys = self.cu_seq_lens_q if self.cu_seq_lens_k is None else self.cu_seq_lens_k
        q, k = [
            torch.as_tensor(each, device=device).flatten().long() for each in (self.cu_seq_lens_q, of_keys)
        ]
        return (q, k) if q.shape[0] > 2 else None

    def positions(self, batch: int, q_len: int, device: torch.device) -> Tensor | None:
        """`[1 or B, Q]`. Multimodal position ids have a further axis, and say nothing of documents."""
        given = self.position_ids
        if not isinstance(given, Tensor) or given.dim() not in (1, 2) or given.shape[-1] != q_len:
            return None
        rows = given.to(device).reshape(-1, q_len)
        return rows if rows.shape[0] == 1 or rows.shape[0] == batch else None


class Tokens(NamedTuple):
    """The new tokens of one call."""

    batch: int
    q_len: int
    device: torch.device
    past: int | Tensor = 0  # how many are cached
    valid: Tensor | None = None  # bool [B, N], the cached ones included

    def can_be_read(self) -> bool:
        return has_values(mode_for()) and self.device.type != "meta" and not is_capturing(self.device)

    def valid_up_to(self, length: int) -> Tensor | None:
        valid = self.valid
        if valid is None or valid.shape[0] != self.batch:
            return None
        return F.pad(valid, (0, length - valid.shape[1]))


def find_documents(packing: Packing, tokens: Tokens) -> Tensor | None:
    """Each new token's document, `[1 or B, Q]`, or None if nothing is packed or tokens are cached.

    Where values cannot be read, a row that is not packed is one document.
    """
    batch, q_len, device, past, _ = tokens
    boundaries, positions = packing.boundaries(device), packing.positions(batch, q_len, device)
    if boundaries is None and (positions is None or packing.cu_seq_lens_q is not None or q_len == 1):
        return None
    reads = tokens.can_be_read()
    if reads and isinstance(past, Tensor):
        past = int(past)
    is_cached = not isinstance(past, Tensor) and past > 0
    if boundaries is not None and (is_cached or (reads and not torch.equal(*boundaries))):
        if boundaries[0].shape[0] <= batch + 1:  # each row is one sequence
            return None
        raise misfit(
            "beside a cache that already holds tokens"
            if is_cached
            else "that differ from cu_seq_lens_k in self-attention"
        )
    if is_cached:
        return None
    if boundaries is not None:
        ids = _by_boundaries(boundaries[0], tokens)
    else:
        assert positions is not None
        ids = by_positions(positions, tokens.valid_up_to(q_len))
    return if_packed(ids * (past == 0) if isinstance(past, Tensor) else ids, tokens)


def if_packed(ids: Tensor, tokens: Tokens) -> Tensor | None:
    return None if tokens.can_be_read() and not (ids != ids[:, :1]).any() else ids


def by_positions(positions: Tensor, valid: Tensor | None) -> Tensor:
    """A document starts at each real token that has its row's least position, as in FlashAttention.

    Equal positions are a set of words. If the least occurs once, only two runs that count up are packed.
    """
    real = torch.ones_like(positions, dtype=torch.bool) if valid is None else valid
    positions = positions.expand(real.shape)
    least = torch.where(real, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    is_least, is_later = real & (positions == least), real & (real.cumsum(1) > 1)
    latest = (torch.arange(real.shape[1], device=real.device) * real).cummax(1).values
    previous = positions.gather(1, F.pad(latest, (1, 0))[:, :-1])
    jumps, recurrences = [
        each.sum(1, keepdim=True) for each in (is_later & (positions != previous + 1), is_least)
    ]
    is_packed = torch.where(recurrences > 1, recurrences < real.sum(1, keepdim=True), jumps == 1)
    return (is_least & is_later & is_packed).cumsum(1)


def _by_boundaries(boundaries: Tensor, tokens: Tokens) -> Tensor:
    """The boundaries run over the flattened batch, with its padding or without."""
    batch, q_len, device, _, _ = tokens
    total, places, valid = (
        boundaries[-1],
        torch.arange(batch * q_len, device=device),
        tokens.valid_up_to(q_len),
    )
    fits = total == batch * q_len
    if valid is not None:
        real = valid.flatten().cumsum(0)
        places = torch.where(total == real[-1], (real - 1).clamp(min=0), places)
        fits = fits | (total == real[-1])
    if tokens.can_be_read() and not fits:
        if batch != 1 or total > q_len:
            raise misfit(f"that ends at {int(total)}, for {batch} rows of {q_len} tokens")
        warnings.warn(
            f"cu_seq_lens_q ends at {int(total)}, and the row has {q_len} tokens, so pymask takes the "
            f"last {q_len - int(total)} as one more document. If tokens were put in front, such as a soft "
            "prompt, the documents are cut in the wrong places. Give boundaries that cover the row",
            stacklevel=2,
        )
    elif batch != 1:
        assert_on_device(
            fits, "cu_seq_lens_q must end at the number of tokens, with their padding or without"
        )
    return _segments(places, boundaries).view(batch, q_len)


def crossed(packing: Packing, tokens: Tokens, kv_len: int, *, must_fit: bool) -> Formula | None:
    """Each document's queries see that document's keys, if the boundaries cover both sides exactly."""
    batch, q_len, device, _, _ = tokens
    boundaries = packing.boundaries(device)
    if boundaries is None or boundaries[0].shape != boundaries[1].shape:
        return None
    fits = (boundaries[0][-1] == batch * q_len) & (boundaries[1][-1] == batch * kv_len)
    if tokens.can_be_read() and not fits:
        # Equal ones are those of self-attention, which a model hands to its cross-attention too.
        if must_fit and boundaries[0].shape[0] > batch + 1 and not torch.equal(*boundaries):
            raise misfit(f"and cu_seq_lens_k that do not cover {batch} rows of {q_len} and {kv_len} tokens")
        return None
    of_query, of_key = [
        _segments(torch.arange(batch * length, device=device), own).view(batch, length) * fits
        for length, own in ((q_len, boundaries[0]), (kv_len, boundaries[1]))
    ]
    return CrossDocuments(of_key, query_ids=of_query)


def _segments(places: Tensor, boundaries: Tensor) -> Tensor:
    return torch.searchsorted(boundaries.contiguous(), places, right=True)


def misfit(how: str) -> ValueError:
    return ValueError(
        f"pymask cannot serve cu_seq_lens_q {how}. Leave it out, or put pymask.documents into a mask for "
        "pymask.hf.mask_for"
    )
