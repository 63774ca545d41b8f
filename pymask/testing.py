"""Helpers for testing masks and models."""

from typing import Any

import torch
from torch import Tensor

from ._api.comparison import assert_same_mask

__all__ = ["assert_same_generation", "assert_same_mask"]

assert_same_mask.__module__ = __name__


def assert_same_generation(a: Any, b: Any, *, atol: float = 1e-5, rtol: float = 1e-5) -> None:
    """Checks that two `generate` outputs have the same tokens, but for near-ties.

    Rounding can flip a near-tie, after which the two texts rightly part. So a sample may differ if,
    at its first difference, the two outputs' logits are close, and so are those of the two tokens.

    Args:
        a, b: Results of `generate(return_dict_in_generate=True, output_logits=True)`, without beams.
        atol, rtol: How close those logits must be, as in `torch.allclose`. The defaults suit float32.

    Raises:
        AssertionError: The outputs differ. The message names the sample, the step and the gap.
        TypeError: An output is a plain tensor of tokens.
        ValueError: An output has no logits, or comes from beam search.
    """
    (prompts_a, tokens_a, logits_a), (prompts_b, tokens_b, logits_b) = _parts("a", a), _parts("b", b)
    if len(tokens_a) != len(tokens_b):
        raise AssertionError(f"the outputs have {len(tokens_a)} and {len(tokens_b)} samples")
    # Generating from embeddings returns no prompt.
    if prompts_a.numel() and prompts_b.numel() and not torch.equal(prompts_a, prompts_b):
        raise AssertionError("the outputs have different prompts")
    steps = min(len(logits_a), len(logits_b))
    differs = tokens_a[:, :steps] != tokens_b[:, :steps]
    if len(logits_a) != len(logits_b) and not differs.any():
        raise AssertionError(
            f"the outputs agree for {steps} steps, but run {len(logits_a)} and {len(logits_b)}"
        )
    for sample in differs.any(1).nonzero()[:, 0].tolist():
        step = int(differs[sample].nonzero()[0])
        first, second = logits_a[step][sample].cpu().double(), logits_b[step][sample].cpu().double()
        if not torch.allclose(first, second, atol=atol, rtol=rtol):
            gap = torch.where(first == second, 0, first - second).abs().max()
            raise AssertionError(
                f"sample {sample} first differs at step {step}, token {int(tokens_a[sample, step])} against "
                f"{int(tokens_b[sample, step])}, with a gap of {gap:.3g} in the logits "
                f"(atol={atol}, rtol={rtol})"
            )
        # A penalty or the like may have made the tie, which only the processed scores show.
        ranked = (getattr(a, "scores", None) or logits_a)[step][sample].cpu().double()
        own, other = ranked[tokens_a[sample, step]], ranked[tokens_b[sample, step]]
        if not torch.isclose(own, other, atol=2 * atol, rtol=2 * rtol):  # each may be off by the tolerance
            raise AssertionError(
                f"sample {sample} first differs at step {step}, where token {int(tokens_a[sample, step])} "
                f"and token {int(tokens_b[sample, step])} are no near-tie: {own:.6g} against {other:.6g}"
            )


def _parts(name: str, output: Any) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    logits = getattr(output, "logits", None)
    if logits is None:
        logits = getattr(output, "scores", None)
    if logits is None or not hasattr(output, "sequences"):
        raise (ValueError if hasattr(output, "sequences") else TypeError)(
            f"{name} must come from generate(return_dict_in_generate=True, output_logits=True), "
            f"got a {type(output).__name__} without logits"
        )
    if getattr(output, "beam_indices", None) is not None:
        raise ValueError(f"{name} must come from greedy search or sampling, got beam search")
    sequences = output.sequences.cpu()
    prompt_length = sequences.shape[1] - len(logits)
    return sequences[:, :prompt_length], sequences[:, prompt_length:], logits
