"""The two ways to attend to one block, and to get its share of the gradients.

Given the output and log-sum-exp of the whole row, a block's gradients are exact. So nothing of a
block has to be kept between the two passes.

No result of a matmul or of the fused kernel is changed in place, here or by a caller. Selective
checkpointing may have kept it, and does not always notice.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .scoring import ScoreOptions, acc_dtype, biased_scores, by_key_head, products, weighted
from .slicing import with_separate_rows


class KernelArgs(NamedTuple):
    """One block's tensors, each `[B, H, L, D]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # it broadcasts against the scores
    is_causal: bool
    seed: int  # of the block's dropout


class BackwardArgs(NamedTuple):
    """What the backward pass knows of whole rows."""

    grad_output: Tensor
    output: Tensor
    lse: Tensor  # a kernel gets 0 in place of -inf
    grad_lse: Tensor | None


class Gradients(NamedTuple):
    """Each field is the gradient of the input of that name."""

    query: Tensor
    key: Tensor
    value: Tensor
    slopes: Tensor | None = None
    sinks: Tensor | None = None


def can_use_flash(query: Tensor, value: Tensor, scoring: ScoreOptions) -> bool:
    return (
        query.is_cpu
        and scoring.softcap is None
        and scoring.dropout_p == 0
        and query.shape[3] == value.shape[3]
        and _compat.has_cpu_flash()
    )


def _for_flash(args: KernelArgs) -> tuple[Tensor, Tensor, Tensor]:
    """The query, key and value as flash needs them. It checks neither the strides nor the batch."""
    query, key, value = map(with_separate_rows, (args.query, args.key, args.value))
    batch = query.shape[0]
    if key.shape[0] != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    return query, key, value


def flash_forward(args: KernelArgs, scoring: ScoreOptions) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp. A row without keys gives zeros, and a log-sum-exp that means nothing."""
    results: tuple[Tensor, Tensor] = _compat.cpu_flash(
        *_for_flash(args), is_causal=args.is_causal, attn_mask=args.bias, scale=scoring.scale
    )
    return results


def flash_backward(args: KernelArgs, scoring: ScoreOptions, saved: BackwardArgs) -> Gradients:
    grad_output, output = map(with_separate_rows, (saved.grad_output, saved.output))
    options = {"dropout_p": 0.0, "is_causal": args.is_causal, "attn_mask": args.bias, "scale": scoring.scale}
    return Gradients(
        *_compat.cpu_flash_backward(grad_output, *_for_flash(args), output, saved.lse, **options)
    )


def _scores(args: KernelArgs, scoring: ScoreOptions, *, forward_only: bool) -> tuple[Tensor, Tensor | None]:
    scores, tanh = biased_scores(args.query, args.key, args.bias, scoring, forward_only=forward_only)
    if args.is_causal:
        scores += scores.new_full(scores.shape[2:], -math.inf).triu_(1)
    return scores, tanh


def _to_weights(scores: Tensor, offsets: Tensor) -> Tensor:
    """`exp(scores - offsets)`, in place. On the CPU exp2 is the faster, above all on -inf."""
    return scores.sub_(offsets).mul_(math.log2(math.e)).exp2_()


def _dropout_factors(like: Tensor, dropout_p: float, seed: int) -> Tensor:
    """Dropout's factors, which both passes draw alike."""
    generator = torch.Generator(like.device).manual_seed(seed)
    draws = torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device)
    return draws.ge_(dropout_p).mul_(1 / (1 - dropout_p))


def math_forward(args: KernelArgs, scoring: ScoreOptions) -> tuple[Tensor, Tensor]:
    """The output, in the type of the scores, and the log-sum-exp."""
    scores, _ = _scores(args, scoring, forward_only=True)
    row_max = scores.amax(3, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = _to_weights(scores, row_max)
    row_sum = weights.sum(3, keepdim=True)
    if scoring.dropout_p:
        weights *= _dropout_factors(weights, scoring.dropout_p, args.seed)
    # Only a row without keys has a sum below 1.
    output = weighted(weights, args.value) / row_sum.clamp(min=1)
    return output, row_sum.log_().add_(row_max).squeeze(3)


def math_backward(args: KernelArgs, scoring: ScoreOptions, saved: BackwardArgs) -> tuple[Gradients, Tensor]:
    """The gradients, and that of the bias. Autograd can differentiate all of this again."""
    dtype = acc_dtype(args.query.dtype)
    query, key, value, grad_output = (
        tensor.to(dtype) for tensor in (args.query, args.key, args.value, saved.grad_output)
    )
    scores, tanh = _scores(args, scoring, forward_only=False)
    weights = used = _to_weights(scores, saved.lse[..., None])
    grad_weights = products(grad_output, value)
    if scoring.dropout_p:
        kept = _dropout_factors(weights, scoring.dropout_p, args.seed)
        used, grad_weights = weights * kept, grad_weights * kept
    delta = (grad_output * saved.output).sum(3)
    if saved.grad_lse is not None:
        delta = delta - saved.grad_lse
    grad_bias = grad_scores = weights * (grad_weights - delta[..., None])
    if tanh is not None:
        grad_scores = torch.addcmul(grad_bias, grad_bias * tanh, tanh, value=-1)
    scale = scoring.scale_for(query)
    grad_key = by_key_head(grad_scores, key).mT @ by_key_head(query * scale, key)
    grad_value = by_key_head(used, key).mT @ by_key_head(grad_output, key)
    return Gradients(weighted(grad_scores, key) * scale, grad_key, grad_value), grad_bias
