"""Carries a mask that describes a prompt over to beams and to generated tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.expression import AllOf, Branch, Not, leaves
from .._core.geometry import as_column, as_rows
from .._core.operands import Operand
from .._core.pattern import AtPositions, Formula, Pattern
from .._core.rules import count_at_most
from .._core.selection import batches_of, selected
from .._patterns import documents, padding, tables
from .._patterns.trees import Tree
from .._patterns.windows import Causal, SlidingWindow, Window

ROW_PATTERNS = (
    padding.QueryPadding,
    documents.CrossDocuments,
    tables.KeyRanges,
    tables.Selected,
    tables.FromDense,
)


def repeated(formula: Formula, samples: int, times: int) -> Formula:
    """Gives each of the prompt's samples to `times` neighbours, as `generate` lays out its beams."""
    if times == 1:
        return formula
    for pattern in leaves(formula):
        for batch in batches_of(pattern):
            if batch != 1 and batch != samples:
                raise ValueError(
                    f"{pattern!r} must have a batch of 1, or {samples} like the prompt, got {batch}"
                )
    return selected(formula, torch.arange(samples * times, device="cpu") // times, None)


def continued(tensor: Tensor, length: int, step: int = 0) -> Tensor:
    """Cuts a token tensor to a length, or goes on from its last entry by a step."""
    if tensor.shape[-1] >= length:
        return tensor[..., :length]
    added = torch.arange(1, length - tensor.shape[-1] + 1, device=tensor.device) * step
    return torch.cat([tensor.long(), tensor[..., -1:].long() + added], -1)


def extended(pattern: Pattern, prompt: int, tokens: int) -> Formula:
    """A generated token is valid, joins the last document, and is in no group and not global."""
    if isinstance(pattern, (*ROW_PATTERNS, Tree)):
        raise ValueError(
            f"attach cannot generate under {pattern!r}, which says nothing of later tokens. Use patterns of "
            "positions and tokens, or call the model for each step with pymask.hf.mask_for"
        )
    pattern = pattern.with_explicit_samples()
    if not pattern.operands or isinstance(pattern, padding.Prefix):
        return pattern
    held = pattern.operands[0]
    tensor = held.tensor
    if isinstance(pattern, padding.PaddingLengths):
        places, lengths = torch.arange(tokens, device=tensor.device), as_column(tensor)
        return padding.Padding((places < lengths) | (places >= lengths.max().clamp(min=prompt)))
    if isinstance(pattern, (documents.DocumentBoundaries, documents.DocumentLengths)):
        ends = as_rows(tensor).long()
        ends = F.pad(ends, (1, 0)).cumsum(1) if isinstance(pattern, documents.DocumentLengths) else ends
        places, total = torch.arange(tokens, device=tensor.device)[None], ends[:, -1:]
        ids = count_at_most(ends, torch.minimum(places, total - 1))
        return documents.Groups(torch.where((places >= total) & (places < prompt), -1, ids))
    given = tensor.shape[-1]
    if given >= tokens:
        return pattern
    if given < prompt or isinstance(pattern, AtPositions):
        why = "cannot be extended" if given >= prompt else f"must cover the prompt's {prompt}"
        raise ValueError(f"{held.role.name} covers {given} of {tokens} tokens, and {why}")
    if isinstance(pattern, (documents.DocumentIds, documents.DocumentPositions)):
        longer = continued(tensor, tokens, step=int(isinstance(pattern, documents.DocumentPositions)))
    else:
        fill: dict[Any, int] = {padding.Padding: 1, padding.GlobalTokens: 0, documents.Groups: -1}
        longer = F.pad(
            tensor.long() if type(pattern) is documents.Groups else tensor,
            (0, tokens - given),
            value=fill[type(pattern)],
        )
    return pattern.with_operands(lambda _: Operand(held.role, longer))


def is_causal(formula: Formula) -> bool:
    """Whether its patterns alone show that no query sees a later key."""
    if isinstance(formula, AllOf):
        return any(is_causal(part) for part in formula.parts)
    if isinstance(formula, Branch):
        return not isinstance(formula, Not) and all(is_causal(part) for part in formula.parts)
    return isinstance(formula, (Causal, SlidingWindow)) or (
        isinstance(formula, Window) and formula.right == 0
    )
