"""Helpers for batches that are flattened into one row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.binding import check_values, common_device
from .._core.checks import MAX_LENGTH, length
from .._core.operands import Operand, Role, TensorLike, operand, require
from .._core.pattern import map_operands
from .._core.tracing import has_values, is_capturing, mode_for
from .._mask import Mask
from .._patterns.documents import check_boundaries, check_lengths, documents
from .._patterns.padding import padding
from .._patterns.windows import causal

_BOUNDARIES = [Role(name, (1,), "1-D", 2, check_boundaries) for name in ("cu_seqlens_q", "cu_seqlens_k")]
_LENGTHS = (
    Role("prompt_lengths", (1,), "[n]", 2, check_lengths),
    Role("answer_lengths", (2,), "[n, G]", 3, check_lengths),
)


def _tensors(roles: "list[Role] | tuple[Role, ...]", *given: object) -> list[Tensor]:
    """Checks arguments, and gives them as int64 on one device."""
    held = [operand(role, value) for role, value in zip(roles, given, strict=True)]
    device, _ = common_device(held, None, None)
    if has_values(mode_for([each.tensor for each in held])):
        for each in held:
            check_values(each, scan_natively=False)
    return [each.to(device).tensor.long() for each in held]


def ragged_positions(
    cu_seqlens_q: TensorLike, cu_seqlens_k: TensorLike, *, q_len: int | None = None
) -> Tensor:
    """Each query's position among the flattened keys, when every sequence's queries are its last tokens.

    That is the `q_indices` that goes with `documents(cu_seqlens=cu_seqlens_k)`.

    Args:
        cu_seqlens_q, cu_seqlens_k: The boundaries `[0, ..., total]` of the same sequences on each side.
        q_len: The number of rows. Without it, finding that syncs a GPU. Rows past the last query get -1, and
            so see nothing.

    Returns:
        An int64 `[Q]`.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: The boundaries are unsorted or differ in number, a sequence has more queries than keys,
            or `q_len` is too small. On a GPU the last two are device-side assertions.

    >>> ragged_positions([0, 1, 3], [0, 4, 7])
    tensor([3, 5, 6])
    """
    of_queries, of_keys = _tensors(_BOUNDARIES, cu_seqlens_q, cu_seqlens_k)
    if of_queries.shape != of_keys.shape or of_keys.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens_q and cu_seqlens_k must both be [0, ..., total] for the same sequences, got "
            f"{of_queries.shape[0]} and {of_keys.shape[0]} entries"
        )
    if q_len is None and (not has_values(mode_for([of_queries])) or is_capturing(of_queries.device)):
        raise RuntimeError("ragged_positions needs q_len in traced or captured code")
    rows = torch.arange(
        int(of_queries[-1]) if q_len is None else length("q_len", q_len), device=of_keys.device
    )
    require(
        (of_queries.diff() <= of_keys.diff()).all(),
        "each sequence must have at least as many keys as queries",
    )
    require(of_queries[-1] <= rows.shape[0], "q_len must be at least the total of cu_seqlens_q")
    ends = torch.searchsorted(of_queries.contiguous(), rows, right=True).clamp(max=of_keys.shape[0] - 1)
    return torch.where(rows < of_queries[-1], rows + (of_keys - of_queries)[ends], -1)


class SharedPrompts(NamedTuple):
    """One row that holds each prompt once, followed by its answers."""

    mask: Mask
    """Each answer sees its prompt and itself, causally."""
    position_ids: Tensor
    """`[1, L]`. Each answer goes on from the end of its prompt."""
    previous: Tensor
    """`[1, L]`: the token whose logits predict this one, or -1 where none does."""


def shared_prompts(prompt_lengths: TensorLike, answer_lengths: TensorLike) -> SharedPrompts:
    """Lays out prompts with several answers each, so that a prompt is computed once.

    An answer's first token is predicted from its prompt's last, and not from the token before it in the row.
    `previous` says so. Finding the row's length syncs a GPU.

    Args:
        prompt_lengths: `[n]`.
        answer_lengths: `[n, G]`. Zeros are fine, here and in `prompt_lengths`.

    Returns:
        `SharedPrompts(mask, position_ids, previous)`.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: A shape is wrong, or a length is negative.

    >>> shared = shared_prompts([2], [[1, 2]])
    >>> print(shared.mask.draw(5))
    ■····
    ■■···
    ■■■··
    ■■·■·
    ■■·■■
    >>> shared.position_ids, shared.previous
    (tensor([[0, 1, 2, 2, 3]]), tensor([[-1,  0,  1,  1,  3]]))
    """
    prompts, answers = _tensors(_LENGTHS, prompt_lengths, answer_lengths)
    if len(prompts) != len(answers):
        raise ValueError(f"answer_lengths must be [{len(prompts)}, G], got shape {list(answers.shape)}")
    pieces = torch.cat([prompts[:, None], answers], 1)
    sizes, width = pieces.flatten(), pieces.shape[1]
    total, least = torch.stack([sizes.sum(), F.pad(sizes, (0, 1)).min()]).tolist()
    if least < 0 or total > MAX_LENGTH:
        raise ValueError(f"the lengths must be at least 0, and add up to at most {MAX_LENGTH}, got {total}")
    places, starts = torch.arange(total, device=sizes.device), sizes.cumsum(0) - sizes
    piece = torch.searchsorted(sizes.cumsum(0), places, right=True)
    prompt, is_prompt, within = piece // width, piece % width == 0, places - starts[piece]
    positions = within + prompts[prompt] * ~is_prompt
    previous = torch.where(within > 0, places, starts[prompt * width] + prompts[prompt]) - 1
    mask = causal() & documents(prompt) & (padding(is_prompt) | documents(piece))
    if not any(isinstance(each, Tensor) for each in (prompt_lengths, answer_lengths)):
        mask = Mask(map_operands(mask._formula, lambda held: Operand(held.role, held.tensor, portable=True)))
    return SharedPrompts(mask, positions[None], torch.where(positions > 0, previous, -1)[None])
